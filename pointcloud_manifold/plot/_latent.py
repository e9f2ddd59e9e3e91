"""Maps of latent spaces with two or three dimensions."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cbook import normalize_kwargs
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D

from pointcloud_manifold._validation import check_count, check_positive
from pointcloud_manifold.learning.evaluation.distortion import latent_dim, metric_matrices
from pointcloud_manifold.ops.neighbors.sampling import farthest_points
from pointcloud_manifold.plot._canvas import as_like, as_points, canvas, include, is_solid
from pointcloud_manifold.plot._colors import as_palette, name_classes

_MAX_LEGEND_ENTRIES = 10


def latent_map(
    codes: Any,
    labels: Any = None,
    ax: Axes | None = None,
    *,
    class_names: Sequence[str] | None = None,
    palette: Any = None,
    legend: bool = True,
    **style: Any,
) -> Axes:
    """Draw codes in the colours of their classes, with one scale on all axes.

    Parameters
    ----------
    codes : array-like of shape (N, 2) or (N, 3)
        Project longer codes first, for instance with scikit-learn's ``PCA``.
    labels : array-like of shape (N,), optional
    ax : Axes, optional
        With as many dimensions as the codes; by default those of a new figure.
    class_names : sequence of str, optional
        Names that the labels are indices into.
    palette : sequence of colours, optional
        One for each class, in the order of ``numpy.unique(labels)``.
    legend : bool
        Whether to add a legend, if there are 2 to 10 classes. ``ax.legend()`` makes one later,
        with any labelled paths.
    **style
        Passed to ``scatter``.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from pointcloud_manifold.plot import latent_map
    >>> codes = np.random.default_rng(0).normal(size=(100, 2))
    >>> ax = latent_map(codes, np.where(codes[:, 0] < 0, "west", "east"))
    >>> ax.get_legend_handles_labels()[1]
    ['east', 'west']
    >>> plt.close(ax.figure)
    """
    codes = as_points(codes, "codes", ("N",))
    classes, names = np.zeros(len(codes), int), [""]
    if labels is not None:
        classes, names = name_classes(labels, len(codes), class_names)
    colors, listed = as_palette(palette, len(names)), 1 < len(names) <= _MAX_LEGEND_ENTRIES
    style = {"s": 12, "alpha": 0.7, "linewidth": 0} | normalize_kwargs(style, PathCollection)
    with _latent_axes(ax, codes) as ax:
        for index, (name, color) in enumerate(zip(names, colors, strict=True)):
            own = {"label": name if listed else None} | ({} if "c" in style else {"color": color})
            ax.scatter(*codes[classes == index].T, **own | style)
        ax.set(**{f"{'xyz'[k]}label": f"$z_{k + 1}$" for k in range(codes.shape[1])})
        if legend and listed:
            beside = None if is_solid(ax) else (1, 1)
            ax.legend(loc="upper left", bbox_to_anchor=beside, frameon=False, markerscale=1.5)
        return ax


def latent_path(codes: Any, ax: Axes | None = None, **style: Any) -> Axes:
    """Draw a path or a walk on a latent map, with dots at its ends.

    Parameters
    ----------
    codes : array-like of shape (T, 2) or (T, 3)
    ax : Axes, optional
        As for :func:`latent_map`.
    **style
        Passed to ``plot``, such as `color`, `linestyle` and `label`.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from pointcloud_manifold.plot import latent_map, latent_path
    >>> codes = np.random.default_rng(0).normal(size=(100, 2))
    >>> ax = latent_path(np.linspace(codes[0], codes[1], 9), latent_map(codes), label="straight")
    >>> plt.close(ax.figure)
    """
    codes = as_points(codes, "codes", ("T",))
    defaults = {"color": "black", "marker": "o", "markersize": 5, "markevery": [0, len(codes) - 1]}
    style = defaults | normalize_kwargs(style, Line2D)
    with _latent_axes(ax, codes) as ax:
        # The line and its dots are drawn apart, since in the legend a dot would hide the dashes.
        ax.plot(*codes.T, **style | {"marker": "none"})
        ax.plot(*codes.T, **style | {"linestyle": "none", "label": None})
        return ax


def geodesic(latent: Any, start: Any, end: Any, ax: Axes | None = None, **style: Any) -> Axes:
    """Solve for the geodesic between two codes, and draw it with :func:`latent_path`.

    Parameters
    ----------
    latent : LatentSpace
        Of dimension 2 or 3.
    start, end : array-like of shape (dim,)
    ax, **style
        As for :func:`latent_path`.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import pointcloud_manifold as pcm
    >>> from pointcloud_manifold.plot import geodesic
    >>> space = pcm.PointCloudStatisticalManifold(1, 2, 1.0)
    >>> latent = pcm.LatentSpace(lambda z: (z + 0.1 * z**3)[:, None], 2, space)
    >>> ax = geodesic(latent, [0, 0], [1, 0.5], color="C1")
    >>> plt.close(ax.figure)
    """
    shape = (_drawable_dim(latent),)
    ends = np.stack([as_like(start, "start", shape), as_like(end, "end", shape)])
    with _latent_axes(ax, ends) as ax:
        return latent_path(latent.metric.geodesic(*ends)(np.linspace(0, 1, 129)), ax, **style)


def metric_ellipses(
    latent: Any,
    codes: Any,
    ax: Axes | None = None,
    *,
    n_shown: int = 30,
    radius: float | None = None,
    **style: Any,
) -> Axes:
    r"""Draw the ellipse :math:`v^\top G(z) v = r^2` of equally long steps around codes z.

    An ellipse is narrow in the direction in which the decoded cloud changes fastest. Equal circles
    mean no distortion. In three dimensions each ellipsoid is drawn by its principal sections.

    Parameters
    ----------
    latent : LatentSpace
        Of dimension 2 or 3.
    codes : array-like of shape (N, dim)
    ax : Axes, optional
        As for :func:`latent_map`.
    n_shown : int
        Of more codes, this many are chosen to lie far apart.
    radius : float, optional
        The length r. By default one that suits the map and the number shown. Where G is near
        singular, an ellipse is cut to the width of the map, or to ten typical ellipses if wider.
    **style
        Passed to ``plot``.

    Returns
    -------
    Axes

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Figure 7.

    Examples
    --------
    A decoder that doubles all steps has circles of half the radius:

    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> import pointcloud_manifold as pcm
    >>> from pointcloud_manifold.plot import metric_ellipses
    >>> space = pcm.PointCloudStatisticalManifold(1, 2, 1.0)
    >>> latent = pcm.LatentSpace(lambda z: 2 * z[:, None], 2, space)
    >>> ax = metric_ellipses(latent, [[0, 0]], radius=1)
    >>> round(float(np.nanmax(ax.lines[0].get_xdata())), 1)
    0.5
    >>> plt.close(ax.figure)
    """
    codes = as_points(codes, "codes", ("N",))
    codes = as_like(codes, "codes", (len(codes), _drawable_dim(latent)))
    if len(codes) > (n_shown := check_count(n_shown, "n_shown")):
        codes = codes[np.sort(farthest_points(codes, n_shown, least=1e-15 * np.ptp(codes) or 1))]
    with _latent_axes(ax, codes) as ax:
        values, directions = np.linalg.eigh(metric_matrices(latent, codes))
        if not values.any():
            raise ValueError("latent has no ellipses at these codes: its metric is zero there")
        regular = values > 1e-7 * values[:, -1:]
        lengths = np.where(regular, values, np.nan) ** -0.5
        typical = np.nanquantile(np.fmax.reduce(lengths, axis=1), 0.75)
        width = np.ptp(codes, axis=0).max() or 1.0
        if ax.has_data():
            width = max(np.ptp(ax.get_xlim()), np.ptp(ax.get_ylim()))
        if radius is None:
            radius = min(0.05, 0.2 / len(codes) ** 0.5) * width / typical
        longest = max(width / 2, 10 * check_positive(radius, "radius") * typical)
        return _draw_ellipses(
            ax, codes, directions * np.fmin(radius * lengths, longest)[:, None], style
        )


def mixture_ellipses(
    mixture: Any, ax: Axes | None = None, *, n_std: float = 2.0, **style: Any
) -> Axes:
    """Draw an ellipse around each component of a Gaussian mixture.

    Parameters
    ----------
    mixture : sklearn.mixture.GaussianMixture
        Fitted in 2 or 3 dimensions with full covariances, like that of
        :func:`~pointcloud_manifold.learning.gmm_clustering`.
    ax : Axes, optional
        As for :func:`latent_map`.
    n_std : float
        The ellipses' size in standard deviations.
    **style
        Passed to ``plot``.

    Returns
    -------
    Axes

    Examples
    --------
    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from sklearn.mixture import GaussianMixture
    >>> from pointcloud_manifold.plot import latent_map, mixture_ellipses
    >>> codes = np.random.default_rng(0).normal(size=(100, 2))
    >>> ax = mixture_ellipses(GaussianMixture(2, random_state=0).fit(codes), latent_map(codes))
    >>> plt.close(ax.figure)
    """
    if getattr(mixture, "covariance_type", None) != "full" or not hasattr(mixture, "means_"):
        raise ValueError(f"mixture must be fitted, with full covariances, got {mixture!r}")
    means = as_points(mixture.means_, "mixture's means", ("n_components",))
    values, directions = np.linalg.eigh(mixture.covariances_)
    semi_axes = check_positive(n_std, "n_std") * directions * values[:, None] ** 0.5
    with _latent_axes(ax, means) as ax:
        return _draw_ellipses(ax, means, semi_axes, style)


@contextlib.contextmanager
def _latent_axes(ax: Axes | None, codes: np.ndarray) -> Iterator[Any]:
    """Yield axes with the codes' dimension, and afterwards fit their limits to the codes."""
    with canvas(ax, solid=codes.shape[1] == 3) as ax:
        if codes.shape[1] == 3 and not is_solid(ax):
            raise ValueError("ax must have projection='3d' for codes of length 3, got flat axes")
        yield ax
        include(ax, codes)


def _drawable_dim(latent: Any) -> int:
    if (dim := latent_dim(latent)) not in (2, 3):
        raise ValueError(f"latent must have dimension 2 or 3 to be drawn, got {dim}")
    return dim


def _draw_ellipses(
    ax: Axes, centres: np.ndarray, semi_axes: np.ndarray, style: dict[str, Any]
) -> Axes:
    """Draw the ellipse of each pair of columns of `semi_axes` ``(N, dim, dim)``, as one line."""
    angles = np.append(np.linspace(0, 2 * np.pi, 65), np.nan)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    pairs = itertools.combinations(range(centres.shape[1]), 2)
    rings = [centres[:, None] + circle @ semi_axes[..., pair].swapaxes(1, 2) for pair in pairs]
    defaults: dict[str, Any] = {"color": "0.3", "linewidth": 1}
    style = defaults | normalize_kwargs(style, Line2D)
    ax.plot(*np.reshape(rings, (-1, centres.shape[1])).T, **style)
    return ax
