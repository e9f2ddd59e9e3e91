"""Heat maps of pairwise distances."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from pointcloud_manifold.plot._canvas import as_array, canvas
from pointcloud_manifold.plot._colors import name_classes


def distance_map(
    distances: Any,
    labels: Any = None,
    ax: Axes | None = None,
    *,
    class_names: Sequence[str] | None = None,
    colorbar: str | None = "distance",
    **style: Any,
) -> Axes:
    """Draw a matrix of pairwise distances, grouped by class.

    Parameters
    ----------
    distances : array-like of shape (N, N)
        Such as ``metric.dist_pairwise(clouds)``, or ``scipy.spatial.distance.cdist(codes, codes)``.
    labels : array-like of shape (N,), optional
        Rows and columns are sorted by them, and each class with 2% of the rows or more is named.
    ax : Axes, optional
        Flat axes; by default those of a new figure.
    class_names : sequence of str, optional
        Names that the labels are indices into.
    colorbar : str or None
        The colour bar's label, or None for no bar.
    **style
        Passed to ``imshow``.

    Returns
    -------
    Axes

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Figure 7.

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from pointcloud_manifold.plot import distance_map
    >>> sizes = np.array([1.0, 5.0, 1.2, 5.5])
    >>> ax = distance_map(abs(sizes[:, None] - sizes), ["cup", "bed", "cup", "bed"])
    >>> [label.get_text() for label in ax.get_xticklabels()]
    ['bed', 'cup']
    >>> plt.close(ax.figure)
    """
    distances = as_array(distances, "distances")
    if distances.ndim != 2 or not 0 < len(distances) == distances.shape[1]:
        raise ValueError(f"distances must have shape (N, N) with N >= 1, got {distances.shape}")
    if labels is not None:
        classes, names = name_classes(labels, len(distances), class_names)
        order = classes.argsort(kind="stable")
        distances = distances[np.ix_(order, order)]
    with canvas(ax) as ax:
        image = ax.imshow(distances, **style)
        if labels is None:
            ax.locator_params(integer=True)
        else:
            sizes, many = np.bincount(classes), len(names) > 5
            edges = sizes.cumsum() - 0.5
            named = sizes >= len(distances) / 50
            ticks, names = (edges - sizes / 2)[named], np.array(names)[named].tolist()
            size = "x-small" if many else None
            ax.set_xticks(ticks, names, rotation=90 * many, fontsize=size)
            ax.set_yticks(ticks, names, fontsize=size)
            ax.tick_params(length=0)
            for lines in (ax.hlines, ax.vlines):
                lines(edges[:-1], -0.5, edges[-1], color="white", linewidth=0.3 if many else 1)
        if colorbar is not None:
            ax.figure.colorbar(image, cax=ax.inset_axes((1.03, 0, 0.04, 1)), label=colorbar)
        return ax
