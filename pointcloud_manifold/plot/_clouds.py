"""Pictures of one cloud: its points, their velocities, or its critical points."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.collections import PathCollection

from pointcloud_manifold._validation import check_positive
from pointcloud_manifold.plot._canvas import VIEW, Camera, as_like, as_points, canvas, is_solid
from pointcloud_manifold.plot._colors import as_colors

#: Clouds with more points go into PDF and SVG files as pixels.
_MAX_VECTOR_POINTS = 10_000
#: The marker areas of the point with the largest count, and of a point that is not critical.
_LARGEST, _SMALLEST = 60, 4


def cloud(
    points: Any,
    ax: Axes | None = None,
    *,
    color: Any = "C0",
    values: Any = None,
    frame: Any = None,
    up_axis: int | None = 2,
    view: tuple[float, float] = VIEW,
    **style: Any,
) -> Axes:
    """Draw a cloud, with one scale on all axes and without ticks.

    Parameters
    ----------
    points : array-like of shape (n, 2) or (n, 3)
    ax : Axes, optional
        By default those of a new figure, in 3-D for a 3-D cloud. On flat axes a 3-D cloud is
        projected, its far points smaller and fainter.
    color : colour, or n colours
    values : array-like of shape (n,), optional
        Numbers to colour the points by instead, through `cmap`, `vmin` and `vmax`.
    frame : array-like of shape (..., D), optional
        More points for the limits to hold. Panels with the same frame have the same scale.
    up_axis : {0, 1, 2} or None
        The coordinate of a 3-D cloud that points up; None is 2.
    view : (float, float)
        The camera's elevation and azimuth in degrees, as for matplotlib's ``view_init``.
    **style
        Passed to ``scatter``. The size `s` by default suits the panel and the number of points.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from pointcloud_manifold.plot import cloud
    >>> points = np.random.default_rng(0).normal(size=(100, 3))
    >>> ax = cloud(points, values=points[:, 2], cmap="plasma")
    >>> ax.name
    '3d'
    >>> plt.close(ax.figure)
    """
    if "c" in style:
        raise ValueError("c is not supported: pass colours as color, or numbers as values")
    points = as_points(points, "points")
    camera, n_points = Camera(points.shape[1], up_axis, view), len(points)
    held = points if frame is None else np.r_[points, camera.as_frame(frame)]
    colors = as_colors(color, "color", n_points)
    shades = colors if values is None else as_like(values, "values", (n_points,))
    with canvas(ax, solid=points.shape[1] == 3) as ax:
        panel = 72 * min(ax.bbox.size) / ax.figure.dpi
        defaults = {"linewidth": 0, "rasterized": n_points > _MAX_VECTOR_POINTS}
        style = defaults | normalize_kwargs(style, PathCollection)
        size = style.pop("s", np.clip(0.2 * panel**2 / n_points, 0.5, 25))
        sizes = np.broadcast_to(as_like(size, "s", (), (n_points,)), n_points)
        if sizes.min() < 0:
            raise ValueError(f"s must not be negative, got {sizes.min():g}")
        order = np.arange(n_points)
        if points.shape[1] == 3 and not is_solid(ax):
            nearness = points @ camera.basis[2]
            order = nearness.argsort()
            farness = (nearness.max() - nearness) / (np.ptp(nearness) or 1)
            sizes = sizes * (1 - 0.5 * farness)
            if values is None:
                shades = np.c_[colors[:, :3], colors[:, 3] * (1 - 0.7 * farness)]
        ax.scatter(*camera.project(points[order], ax).T, s=sizes[order], c=shades[order], **style)
        camera.show(ax, held)
        return ax


def velocity(
    points: Any,
    vectors: Any,
    ax: Axes | None = None,
    *,
    scale: float | None = None,
    color: Any = "black",
    frame: Any = None,
    up_axis: int | None = 2,
    view: tuple[float, float] = VIEW,
    **style: Any,
) -> Axes:
    """Draw a cloud with an arrow at each point.

    Parameters
    ----------
    points, vectors : array-like of shape (n, 2) or (n, 3)
    ax : Axes, optional
        As for :func:`cloud`.
    scale : float, optional
        Arrows end at ``points + scale * vectors``. By default the longest spans 15% of the cloud:
        give a scale to compare panels.
    color : colour
    frame, up_axis, view
        As for :func:`cloud`.
    **style
        Passed to ``quiver``.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from pointcloud_manifold.plot import velocity
    >>> points = np.random.default_rng(0).normal(size=(100, 3))
    >>> ax = velocity(points, np.cross([0, 0, 1], points), color="C1")  # a spin about z
    >>> plt.close(ax.figure)
    """
    points = as_points(points, "points")
    vectors = as_like(vectors, "vectors", points.shape)
    camera = Camera(points.shape[1], up_axis, view)
    if scale is None:
        longest = np.linalg.norm(vectors, axis=1).max()
        scale = 0.15 * (np.ptp(points, axis=0).max() or 1) / (longest or 1)
    arrows = check_positive(scale, "scale") * vectors
    with canvas(ax, solid=points.shape[1] == 3) as ax:
        cloud(points, ax, color=color, frame=frame, up_axis=up_axis, view=view, s=8)
        flat = {"angles": "xy", "scale_units": "xy", "scale": 1, "width": 0.004}
        style = ({"linewidth": 0.8} if is_solid(ax) else flat) | style
        ax.quiver(
            *camera.project(points, ax).T, *camera.project(arrows, ax).T, color=color, **style
        )
        camera.show(ax, np.r_[points, points + arrows])
        return ax


def critical_points(
    points: Any, counts: Any, ax: Axes | None = None, *, color: Any = "C3", **style: Any
) -> Axes:
    """Draw a cloud in grey, and over it the critical points, larger where their count is.

    Parameters
    ----------
    points : array-like of shape (n, 2) or (n, 3)
    counts : array-like of shape (n,)
        From :meth:`pointcloud_manifold.learning.WassersteinEmbedding.critical_points`.
    ax : Axes, optional
        As for :func:`cloud`.
    color : colour
        Of the critical points.
    **style
        Passed to :func:`cloud`, such as `frame`, `up_axis` and `view`.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from pointcloud_manifold.plot import critical_points
    >>> points = np.random.default_rng(0).normal(size=(100, 3))
    >>> winners = (points @ np.c_[np.eye(3), -np.eye(3)]).argmax(0)  # of six linear features
    >>> ax = critical_points(points, np.bincount(winners, minlength=100))
    >>> plt.close(ax.figure)
    """
    points = as_points(points, "points")
    counts = as_like(counts, "counts", (len(points),))
    if counts.min() < 0:
        raise ValueError(f"counts must not be negative, got {counts.min():g}")
    with canvas(ax, solid=points.shape[1] == 3) as ax:
        small: dict[str, Any] = {"s": _SMALLEST}
        cloud(points, ax, color="silver", **small | style)
        if (critical := counts > 0).any():
            sizes = _SMALLEST + (_LARGEST - _SMALLEST) * np.sqrt(counts[critical] / counts.max())
            cloud(points[critical], ax, color=color, **{"s": sizes, "frame": points} | style)
        return ax
