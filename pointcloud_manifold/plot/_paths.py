"""Paths and walks of clouds, as a row of panels or as an animation."""

import contextlib
from collections.abc import Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.animation import PillowWriter
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from pointcloud_manifold._validation import PathLike, as_path, check_count, check_positive
from pointcloud_manifold.plot._canvas import VIEW, Camera, as_like, as_points, canvas, new_figure
from pointcloud_manifold.plot._clouds import cloud
from pointcloud_manifold.plot._colors import as_colors

#: A GIF counts time in hundredths of a second, and viewers slow down frames that last only one.
_MAX_FPS = 50


def strip(
    path: Any,
    axes: Sequence[Axes] | np.ndarray | None = None,
    *,
    n_shown: int = 8,
    color: Any = "C0",
    values: Any = None,
    **style: Any,
) -> np.ndarray:
    """Draw evenly spaced clouds of a path side by side, at one scale, from its first to its last.

    Parameters
    ----------
    path : array-like of shape (T, n, 2) or (T, n, 3)
        A geodesic, a walk, or any stack of clouds.
    axes : sequence or array of Axes, optional
        One for each cloud to show, at most T. By default a new row of flat axes.
    n_shown : int
        The length of that new row, if the path has as many clouds.
    color : colour, or T colours
        Such as :func:`class_colors` gives.
    values : array-like of shape (n,) or (T, n), optional
        Numbers to colour the points by instead, on one colour scale for the whole path.
    **style
        Passed to :func:`cloud`, such as `frame`, `up_axis`, `view` and `cmap`.

    Returns
    -------
    ndarray of Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from pointcloud_manifold.plot import strip
    >>> points = np.random.default_rng(0).normal(size=(100, 3))
    >>> axes = strip(np.linspace(points, points * [2, 2, 0.5], 20), n_shown=3)
    >>> len(axes)
    3
    >>> plt.close(axes[0].figure)
    """
    frames = _Frames(path, color, values, style)
    panels: contextlib.AbstractContextManager[Any] = contextlib.nullcontext(axes)
    if axes is None:
        count = min(check_count(n_shown, "n_shown"), len(frames.path))
        panels = new_figure(ncols=count, figsize=(1.7 * count, 1.9), squeeze=False)
    with panels as given:
        row = np.ravel(given)
        if not 0 < len(row) <= len(frames.path) or not all(isinstance(ax, Axes) for ax in row):
            raise ValueError(
                f"axes must be 1 to {len(frames.path)} matplotlib Axes, one for each cloud shown, "
                f"got {len(row)} of type {', '.join({type(ax).__name__ for ax in row})}"
            )
        frames.fit_limits(row[0])
        for ax, index in zip(row, frames.spaced(len(row)), strict=True):
            frames.draw(index, ax)
        return row


def gif(
    path: Any,
    file: PathLike,
    ax: Axes | None = None,
    *,
    fps: float = 20,
    max_frames: int = 200,
    color: Any = "C0",
    values: Any = None,
    **style: Any,
) -> Axes:
    """Write a path of clouds as a looping GIF.

    Parameters
    ----------
    path : array-like of shape (T, n, 2) or (T, n, 3)
    file : str or path
        Ends in ".gif". It is written only once all frames are drawn.
    ax : Axes, optional
        Each frame shows their whole figure, with what is already on it. The last stays drawn.
        By default a figure of 400 x 400 pixels that pyplot does not manage.
    fps : float
        Frames per second, up to 50.
    max_frames : int
        Of a longer path, this many evenly spaced clouds are shown. Frames are held in memory.
    color, values, **style
        As for :func:`strip`.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import numpy as np
    >>> import os, tempfile
    >>> from pointcloud_manifold.plot import gif
    >>> points = np.random.default_rng(0).normal(size=(100, 3))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     ax = gif(np.linspace(points, 2 * points, 3), f"{folder}/growth.gif", fps=5)
    ...     os.listdir(folder)
    ['growth.gif']
    """
    frames, file = _Frames(path, color, values, style), as_path(file, "file")
    if file.suffix.lower() != ".gif" or not file.parent.is_dir():
        raise ValueError(f"file must end in '.gif' and lie in a folder that exists, got '{file}'")
    if check_positive(fps, "fps") > _MAX_FPS:
        raise ValueError(f"fps must be at most {_MAX_FPS}, got {fps!r}")
    shown = frames.spaced(min(check_count(max_frames, "max_frames"), len(frames.path)))
    if ax is None:
        ax = Figure(figsize=(4, 4), dpi=100).add_axes((0, 0, 1, 1))
    # Frames must be opaque and of one size, whatever the user's settings for saving.
    settings: Any = {"savefig.bbox": None, "savefig.transparent": False}
    with canvas(ax, solid=frames.path.shape[2] == 3) as ax, mpl.rc_context(settings):
        writer = PillowWriter(fps)  # type: ignore[arg-type]
        writer.setup(ax.figure.figure, file)
        frames.fit_limits(ax)
        for count, index in enumerate(shown):
            if count:
                ax.collections[-1].remove()
            frames.draw(index, ax)
            writer.grab_frame()
        writer.finish()
        return ax


class _Frames:
    """The clouds of a path, with the limits and the colour scale that they share."""

    def __init__(self, path: Any, color: Any, values: Any, style: dict[str, Any]) -> None:
        self.path, self.style, self.values = as_points(path, "path", ("T", "n")), style, None
        length, n_points, dim = self.path.shape
        self.camera = Camera(dim, style.get("up_axis"), style.get("view", VIEW))
        self.colors = as_colors(color, "color", length)
        if values is not None:
            values = as_like(values, "values", (n_points,), (length, n_points))
            self.values = np.broadcast_to(values, (length, n_points))
            # This turns a name such as "log" into one norm object, which all frames then share.
            scale = ScalarMappable(style.get("norm"))
            scale.set_clim(style.pop("vmin", None), style.pop("vmax", None))
            scale.norm.autoscale_None(values)
            style["norm"] = scale.norm

    def spaced(self, count: int) -> np.ndarray:
        """Return `count` evenly spaced indices."""
        return np.linspace(0, len(self.path) - 1, count).round().astype(int)

    def fit_limits(self, ax: Axes) -> None:
        """Give all frames limits that hold the whole path, on axes of the kind of `ax`."""
        points = self.path.reshape(-1, self.path.shape[2])
        if self.style.get("frame") is not None:
            points = np.r_[points, self.camera.as_frame(self.style["frame"])]
        self.style["frame"] = self.camera.outline(points, ax)

    def draw(self, index: int, ax: Axes) -> None:
        """Draw the cloud at `index` on `ax`."""
        values = None if self.values is None else self.values[index]
        cloud(self.path[index], ax, color=self.colors[index], values=values, **self.style)
