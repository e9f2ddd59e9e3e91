"""The Hausdorff distance and its average."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold.distances._common import (
    as_pairs,
    check_power,
    lengths_of,
    nearest_gaps,
    power_sum,
)


def hausdorff(a: Tensor | ArrayLike, b: Tensor | ArrayLike) -> Tensor:
    r"""Return the largest distance from a point of either cloud to the other cloud.

    .. math:: \max\left(\max_i \min_j |a_i - b_j|, \; \max_j \min_i |a_i - b_j|\right)

    The paper's formula is the square of this. Memory is linear in ``n + m``.

    Parameters
    ----------
    a : array-like, shape (..., n, D)
    b : array-like, shape (..., m, D)
        Clouds. Their batch axes broadcast.

    Returns
    -------
    Tensor, shape (...)
        In units of length, with the inputs' device and wider dtype. Only the farthest pair
        carries gradient; pairs that tie share it.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Appendix A.1.

    Examples
    --------
    >>> from pointcloud_manifold.distances import hausdorff
    >>> float(hausdorff([[0.0, 0.0]], [[1.0, 0.0], [3.0, 0.0]]))
    3.0
    """
    batch, a, b = as_pairs(a, b)
    return lengths_of(torch.cat(nearest_gaps(a, b), 1)).amax(1).reshape(batch)


def averaged_hausdorff(a: Tensor | ArrayLike, b: Tensor | ArrayLike, *, power: float = 2) -> Tensor:
    r"""Return the Hausdorff distance with means in place of maxima, which outliers sway less.

    .. math::

        \left(\frac1n \sum_i \min_j |a_i - b_j|^p + \frac1m \sum_j \min_i |a_i - b_j|^p\right)^{1/p}

    The paper's formula is the square of this at p = 2, which is :func:`chamfer`. The triangle
    inequality does not hold. Memory is linear in ``n + m``.

    Parameters
    ----------
    a : array-like, shape (..., n, D)
    b : array-like, shape (..., m, D)
        Clouds. Their batch axes broadcast.
    power : float
        The exponent p, at least 1. As it grows, the result tends to :func:`hausdorff`.

    Returns
    -------
    Tensor, shape (...)
        In units of length, with the inputs' device and wider dtype. Differentiable; points that
        coincide with their neighbour get the gradient zero.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Appendix A.1.

    Examples
    --------
    >>> from pointcloud_manifold.distances import averaged_hausdorff
    >>> float(averaged_hausdorff([[0.0, 0.0]], [[2.0, 0.0], [4.0, 0.0]], power=1))
    5.0
    """
    batch, a, b = as_pairs(a, b)
    return power_sum(nearest_gaps(a, b), check_power(power)).reshape(batch)
