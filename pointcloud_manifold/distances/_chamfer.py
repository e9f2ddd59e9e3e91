"""The Chamfer distance."""

from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold.distances._common import as_pairs
from pointcloud_manifold.ops.neighbors.gaps import mean_squares
from pointcloud_manifold.ops.neighbors.nearest import nearest_both_ways


def chamfer(a: Tensor | ArrayLike, b: Tensor | ArrayLike) -> Tensor:
    r"""Return the mean squared nearest distance, summed over both directions.

    .. math::

        \frac{1}{n} \sum_i \min_j |a_i - b_j|^2 + \frac{1}{m} \sum_j \min_i |a_i - b_j|^2

    Neighbours are found without gradient and only the matched pairs are differentiated, so
    memory is linear in ``n + m``. Derivatives of every order are exact away from ties.

    Parameters
    ----------
    a : array-like, shape (..., n, D)
    b : array-like, shape (..., m, D)
        Clouds. Their batch axes broadcast.

    Returns
    -------
    Tensor, shape (...)
        In squared units of length, with the inputs' device and wider dtype.

    References
    ----------
    Fan, Su and Guibas, "A Point Set Generation Network for 3D Object Reconstruction from a
    Single Image", with means in place of sums.

    Examples
    --------
    >>> from pointcloud_manifold.distances import chamfer
    >>> float(chamfer([[0.0, 0.0]], [[1.0, 0.0], [3.0, 0.0]]))
    6.0
    """
    batch, a, b = as_pairs(a, b)
    return mean_squares(a, b, *nearest_both_ways(a, b)).reshape(batch)
