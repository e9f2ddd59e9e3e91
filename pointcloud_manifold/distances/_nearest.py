"""The distance from each point of one cloud to another cloud."""

from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold.distances._common import as_pairs, lengths_of
from pointcloud_manifold.ops.neighbors.nearest import nearest_indices


def nearest_distances(a: Tensor | ArrayLike, b: Tensor | ArrayLike) -> Tensor:
    r"""Return the distance from each point of `a` to its nearest point of `b`.

    .. math:: d_i = \min_j |a_i - b_j|

    Painted on `a`, these are a map of its errors. Memory is linear in ``n + m``.

    Parameters
    ----------
    a : array-like, shape (..., n, D)
    b : array-like, shape (..., m, D)
        Clouds. Their batch axes broadcast.

    Returns
    -------
    Tensor, shape (..., n)
        In units of length, with the inputs' device and wider dtype. Differentiable in both clouds;
        points that coincide with their neighbour get the gradient zero.

    Examples
    --------
    >>> from pointcloud_manifold.distances import nearest_distances
    >>> nearest_distances([[0, 0], [4, 4]], [[1, 0], [4, 1], [9, 9]]).tolist()
    [1.0, 3.0]
    """
    batch, a, b = as_pairs(a, b)
    rows = nearest_indices(a.detach(), b.detach())
    return lengths_of(a - b.gather(1, rows[..., None].expand_as(a))).reshape(*batch, a.shape[1])
