"""The axes to draw on, and the camera that projects 3-D points onto 2-D axes."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from pointcloud_manifold._validation import as_tensor

#: The camera's elevation and azimuth, in degrees.
VIEW = (20.0, -60.0)


def as_array(value: Any, name: str) -> np.ndarray:
    """Return `value` as a finite float64 array."""
    return as_tensor(value, name).detach().cpu().double().numpy()


def as_points(value: Any, name: str, axes: tuple[str, ...] = ("n",)) -> np.ndarray:
    """Return `value` as points in two or three dimensions, after the named `axes`."""
    points = as_array(value, name)
    if points.ndim != len(axes) + 1 or points.size == 0 or points.shape[-1] not in (2, 3):
        raise ValueError(
            f"{name} must have shape ({', '.join(axes)}, 2 or 3) and not be empty, "
            f"got {points.shape}"
        )
    return points


def as_like(value: Any, name: str, *shapes: tuple[int, ...]) -> np.ndarray:
    """Return `value` as an array of one of `shapes`."""
    array = as_array(value, name)
    if array.shape not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {expected}, got {array.shape}")
    return array


@contextlib.contextmanager
def new_figure(**options: Any) -> Iterator[Any]:
    """Yield the axes of a new pyplot figure, which is closed again if drawing fails."""
    figure, axes = plt.subplots(layout="constrained", **options)
    try:
        yield axes
    except BaseException:
        plt.close(figure)
        raise


def canvas(ax: Axes | None, solid: bool = False) -> contextlib.AbstractContextManager[Any]:
    """Return a context that yields `ax`, or else new axes: 3-D ones if `solid`."""
    if ax is None:
        return new_figure(subplot_kw={"projection": "3d" if solid else None})
    if not isinstance(ax, Axes):
        raise ValueError(f"ax must be one matplotlib Axes, got {type(ax).__name__}")
    if is_solid(ax) and not solid:
        raise ValueError("ax must be flat for this picture, got 3-D axes")
    return contextlib.nullcontext(ax)


def is_solid(ax: Axes) -> bool:
    """Whether `ax` are 3-D axes."""
    return ax.name == "3d"


def box(points: np.ndarray) -> np.ndarray:
    """Return the lowest and highest coordinates ``(2, D)`` of `points` ``(..., D)``."""
    points = points.reshape(-1, points.shape[-1])
    return np.stack([points.min(0), points.max(0)])


def include(ax: Any, points: np.ndarray) -> None:
    """Widen the limits of `ax` to hold `points`, with one scale on all axes."""
    low, high = box(points)
    if is_solid(ax):
        half = (high - low).max() / 2 or 1.0
        ax.auto_scale_xyz(*((low + high)[:, None] / 2 + [-half, half]), had_data=True)
    else:
        least = (high - low).max() / 20  # Even a straight line gets a panel of some height.
        ax.update_datalim([low, high, (low + high) / 2 - least, (low + high) / 2 + least])
        ax.autoscale_view()
    ax.set_aspect("equal")


class Camera:
    """An orthographic view of points with `dim` coordinates, as matplotlib's 3-D axes take it."""

    def __init__(self, dim: int, up_axis: int | None, view: Any) -> None:
        up_axis = 2 if up_axis is None else up_axis
        if np.ndim(up_axis) or up_axis not in range(3):
            raise ValueError(f"up_axis must be 0, 1 or 2, got {up_axis!r}")
        self.up_axis: int = int(up_axis)
        self.view: np.ndarray = as_like(view, "view", (2,))
        (cos_e, cos_a), (sin_e, sin_a) = (f(np.radians(self.view)) for f in (np.cos, np.sin))
        right, towards = [-sin_a, cos_a, 0], [cos_e * cos_a, cos_e * sin_a, sin_e]
        rows = np.roll([right, np.cross(towards, right), towards], self.up_axis - 2, axis=1)
        #: Its rows point to the right, upwards and, in three dimensions, at the viewer.
        self.basis: np.ndarray = rows if dim == 3 else np.eye(2)

    def project(self, points: np.ndarray, ax: Axes | None = None) -> np.ndarray:
        """Return the coordinates at which `points` are drawn on `ax`, by default flat axes."""
        return points if ax is not None and is_solid(ax) else points @ self.basis[:2].T

    def as_frame(self, frame: Any) -> np.ndarray:
        """Return the argument `frame` as points ``(k, D)``."""
        points, dim = as_array(frame, "frame"), len(self.basis)
        if points.size == 0 or points.shape[-1:] != (dim,):
            raise ValueError(f"frame must be points of shape (..., {dim}), got {points.shape}")
        return points.reshape(-1, dim)

    def outline(self, points: np.ndarray, ax: Axes) -> np.ndarray:
        """Return a few points that need the same limits on `ax` as all of `points`."""
        basis = np.eye(3) if is_solid(ax) else self.basis
        return np.array(list(itertools.product(*box(points @ basis.T).T))) @ basis

    def show(self, ax: Any, points: np.ndarray) -> None:
        """Aim `ax` at `points`, and hide its ticks and frame."""
        if is_solid(ax):
            ax.view_init(*self.view, vertical_axis="xyz"[self.up_axis])
        include(ax, self.project(points, ax))
        if is_solid(ax):  # With no frame, the cloud can fill the panel.
            ax.set_box_aspect(np.ptp(np.reshape(ax.get_w_lims(), (3, 2)), axis=1), zoom=1.2)
        ax.set_axis_off()
