"""The earth mover's distance, by optimal assignment."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold.distances._common import as_pairs, check_power, power_sum
from pointcloud_manifold.ops.assignment import MAX_POINTS, assign

#: Beyond this power, the costs of near pairs vanish beside those of far ones.
_MAX_POWER = 8


def earth_movers(a: Tensor | ArrayLike, b: Tensor | ArrayLike, *, power: float = 2) -> Tensor:
    r"""Return the earth mover's, or Wasserstein, distance: by default :math:`W_2`.

    .. math:: W_p = \min_\phi \left(\frac1n \sum_i |a_i - b_{\phi(i)}|^p\right)^{1/p}

    over all permutations :math:`\phi`. The paper's formula is :math:`n W_2^2`. The Fisher distance
    between two clouds is at most :math:`W_2 / \sigma`.

    The assignment is exact, and found on the CPU in quadratic memory and mostly quadratic time.
    Clouds of unequal sizes carry equal mass, and are repeated up to their least common multiple.

    Parameters
    ----------
    a : array-like, shape (..., n, D)
    b : array-like, shape (..., m, D)
        Clouds. Their batch axes broadcast.
    power : float
        The exponent p, from 1 to 8.

    Returns
    -------
    Tensor, shape (...)
        In units of length, with the inputs' device and wider dtype. The matched pairs are
        differentiated, which is exact away from ties; pairs that coincide get the gradient zero.

    Raises
    ------
    ValueError
        If the least common multiple of n and m is above 10,000.

    References
    ----------
    Rubner, Tomasi and Guibas, "The Earth Mover's Distance as a Metric for Image Retrieval".
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Appendix A.1.

    Examples
    --------
    >>> float(earth_movers([[0.0, 0.0], [5.0, 0.0]], [[5.0, 2.0], [0.0, 2.0]]))
    2.0
    """
    batch, a, b = as_pairs(a, b)
    power, size = check_power(power), math.lcm(a.shape[1], b.shape[1])
    if power > _MAX_POWER:
        raise ValueError(f"power must be at most {_MAX_POWER}, got {power:g}")
    if size > MAX_POINTS:
        raise ValueError(
            f"a and b have {a.shape[1]} and {b.shape[1]} points, which needs an assignment of "
            f"{size} (their least common multiple), expected at most {MAX_POINTS}: "
            "bring them to one size with pcm.datasets.resample"
        )
    a, b = (x.repeat(1, size // x.shape[1], 1) for x in (a, b))
    rows = np.empty((len(a), size), np.int64)
    for index, (x, y) in enumerate(zip(a.detach().cpu(), b.detach().cpu(), strict=True)):
        rows[index] = assign(x.numpy(), y.numpy(), power)
    partners = b.take_along_dim(torch.from_numpy(rows).to(b.device)[..., None], 1)
    return power_sum([a - partners], power).reshape(batch)
