"""The earth mover's distance, by exact optimal transport."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold.distances._common import as_pairs, check_power, power_sum
from pointcloud_manifold.ops.runtime.transforms import opaque
from pointcloud_manifold.ops.transport.assignment import MAX_POINTS, assign
from pointcloud_manifold.ops.transport.exact import transport

#: Beyond this power, the costs of near pairs vanish beside those of far ones.
_MAX_POWER = 8


@opaque
def earth_movers(a: Tensor | ArrayLike, b: Tensor | ArrayLike, *, power: float = 2) -> Tensor:
    r"""Return the earth mover's, or Wasserstein, distance: by default :math:`W_2`.

    .. math:: W_p = \min_\phi \left(\frac1n \sum_i |a_i - b_{\phi(i)}|^p\right)^{1/p}

    over all permutations :math:`\phi`. The paper's formula is :math:`n W_2^2`. The Fisher distance
    between two clouds is at most :math:`W_2 / \sigma`.

    Clouds of unequal sizes carry equal mass, and a point's mass may be split. Then :math:`W_p^p` is
    the least :math:`\sum_{ij} \pi_{ij} |a_i - b_j|^p` over all :math:`\pi \ge 0` whose rows sum to
    1/n and columns to 1/m. Either is solved exactly on the CPU, in memory n m.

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
        If n or m is above 10,000.

    References
    ----------
    Rubner, Tomasi and Guibas, "The Earth Mover's Distance as a Metric for Image Retrieval".
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Appendix A.1.

    Examples
    --------
    >>> from pointcloud_manifold.distances import earth_movers
    >>> float(earth_movers([[0.0, 0.0], [5.0, 0.0]], [[5.0, 2.0], [0.0, 2.0]]))
    2.0
    >>> round(float(earth_movers([[0], [6]], [[0], [3], [6]], power=1)), 6)
    1.0
    """
    batch, a, b = as_pairs(a, b)
    power, n, m = check_power(power), a.shape[1], b.shape[1]
    if power > _MAX_POWER:
        raise ValueError(f"power must be at most {_MAX_POWER}, got {power:g}")
    if max(n, m) > MAX_POINTS:
        raise ValueError(
            f"a and b have {n} and {m} points, expected at most {MAX_POINTS} each: "
            "thin them with pcm.datasets.resample, or take sliced_wasserstein"
        )
    pairs = enumerate(zip(a.detach().cpu(), b.detach().cpu(), strict=True))
    if n == m:
        rows = np.empty((len(a), n), np.int64)
        for index, (x, y) in pairs:
            rows[index] = assign(x.numpy(), y.numpy(), power)
        return power_sum([a - _take(b, rows)], power).reshape(batch)
    size = n + m - 1
    (rows, columns), masses = np.empty((2, len(a), size), np.int64), np.empty((len(a), size))
    for index, (x, y) in pairs:
        rows[index], columns[index], masses[index] = transport(x.numpy(), y.numpy(), power)
    weights = torch.from_numpy((size * masses[..., None]) ** (1 / power)).to(a)
    gaps = (_take(a, rows) - _take(b, columns)).masked_fill(weights == 0, 0)  # It may be infinite.
    return power_sum([weights * gaps], power).reshape(batch)


def _take(clouds: Tensor, rows: np.ndarray) -> Tensor:
    return clouds.take_along_dim(torch.from_numpy(rows).to(clouds.device)[..., None], 1)
