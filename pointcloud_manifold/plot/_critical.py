"""The points of a cloud that decide its code."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pointcloud_manifold.plot._canvas import as_like, as_points, canvas
from pointcloud_manifold.plot._clouds import cloud

#: The marker areas of the point with the largest count, and of a point that is not critical.
_LARGEST, _SMALLEST = 60, 4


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
