"""The sliced Wasserstein distance: of pairs, and as Euclidean features."""

import math

from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold._validation import RandomState, as_cloud, flatten_batches
from pointcloud_manifold.distances._common import as_pairs
from pointcloud_manifold.distances._quantiles import check_kept, paired
from pointcloud_manifold.distances.directions import directions_for
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.transforms import opaque
from pointcloud_manifold.ops.transport.slicing import sorted_projections


@opaque
def sliced_wasserstein(
    a: Tensor | ArrayLike,
    b: Tensor | ArrayLike,
    n_projections: int = 300,
    *,
    directions: Tensor | ArrayLike | None = None,
    random_state: RandomState = 0,
) -> Tensor:
    r"""Return the sliced Wasserstein distance :math:`SW_2`, not its square.

    .. math:: SW_2^2 = \frac1L \sum_{l=1}^L \int_0^1 (A_l(q) - B_l(q))^2 \, dq,

    where :math:`A_l` and :math:`B_l` are the quantile functions of the two clouds' projections on
    direction l. Each cloud has mass one, shared equally among its points. The integral is exact.

    Parameters
    ----------
    a : array-like, shape (..., n, D)
    b : array-like, shape (..., m, D)
        Clouds. Their batch axes broadcast.
    n_projections : int, default=300
        The number L of :func:`slicing_directions`, which all pairs share.
    directions : array-like, shape (L, D), optional
        In place of those. They are scaled to length one.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=0
        By default every call has the same directions. In a loss, pass a generator.

    Returns
    -------
    Tensor, shape (...)
        In units of length, with the inputs' device and wider dtype. Derivatives are exact away
        from ties, and zero where the distance is. They keep all ``L (n + m)`` projections of each
        pair, at most 2**31 in all; without gradient, memory is linear in ``n + m``.

    References
    ----------
    Rabin, Peyré, Delon and Bernot, "Wasserstein Barycenter and Its Application to Texture Mixing".

    Examples
    --------
    A shift by v has the distance :math:`|v| / \sqrt{D}`:

    >>> from pointcloud_manifold.distances import sliced_wasserstein
    >>> round(float(sliced_wasserstein([[0, 0], [5, 0]], [[6, 1], [1, 1]])), 6)
    1.0
    """
    batch, a, b = as_pairs(a, b)
    directions = directions_for(a, n_projections, directions, random_state)
    if dispatch.needs_gradient(a, b, directions):
        check_kept(len(a), (a.shape[1] + b.shape[1]) * len(directions))
    return paired(a, b, directions).reshape(batch)


@opaque
def sliced_features(
    clouds: Tensor | ArrayLike,
    n_projections: int = 300,
    *,
    directions: Tensor | ArrayLike | None = None,
    random_state: RandomState = 0,
) -> Tensor:
    r"""Return vectors whose Euclidean distance is :func:`sliced_wasserstein` of their clouds.

    They are the sorted projections, divided by :math:`\sqrt{n L}`. Compare only those of clouds
    of one size, on the same directions.

    Parameters
    ----------
    clouds : array-like, shape (..., n, D)
    n_projections, directions, random_state
        As for :func:`sliced_wasserstein`.

    Returns
    -------
    Tensor, shape (..., n L)
        Of at most 2**31 numbers.

    Examples
    --------
    >>> from pointcloud_manifold.distances import sliced_features
    >>> a, b = sliced_features([[[0, 0], [5, 0]], [[6, 1], [1, 1]]], 10)
    >>> len(a), round(float((a - b).norm()), 6)
    (20, 1.0)
    """
    batch, (clouds,) = flatten_batches(clouds=(as_cloud(clouds, "clouds"), 2))
    directions = directions_for(clouds, n_projections, directions, random_state)
    features = quantile_features(clouds, directions)
    return features.reshape(*batch, features.shape[1])


def quantile_features(clouds: Tensor, directions: Tensor) -> Tensor:
    """Return :func:`sliced_features` of clouds ``(B, n, D)`` on unit directions."""
    width = clouds.shape[1] * len(directions)
    check_kept(len(clouds), width)
    return sorted_projections(clouds, directions / math.sqrt(width)).flatten(1)
