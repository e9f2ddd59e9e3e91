"""The earth mover's distance, by exact optimal transport."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold._limits import MAX_MATCHED_POINTS, check_size
from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import as_tensor
from pointcloud_manifold.distances._common import as_pairs, check_power, power_sum
from pointcloud_manifold.ops.runtime.operators import torch_op
from pointcloud_manifold.ops.transport.assignment import assign
from pointcloud_manifold.ops.transport.exact import transport

#: Beyond this power, the costs of near pairs are lost in the rounding errors of far ones.
_MAX_POWER = 8


def earth_movers(a: Tensor | ArrayLike, b: Tensor | ArrayLike, *, power: float = 2) -> Tensor:
    r"""Return the earth mover's, or Wasserstein, distance: by default :math:`W_2`.

    .. math:: W_p = \min_\phi \left(\frac1n \sum_i |a_i - b_{\phi(i)}|^p\right)^{1/p}

    over all permutations :math:`\phi`. The paper's formula is :math:`n W_2^2`. The Fisher distance
    between two clouds is at most :math:`W_2 / \sigma`.

    Clouds of unequal sizes carry equal mass, and a point's mass may be split. Then :math:`W_p^p` is
    the least :math:`\sum_{ij} \pi_{ij} |a_i - b_j|^p` over all :math:`\pi \ge 0` whose rows sum to
    1/n and columns to 1/m. Both problems are solved exactly on the CPU, the second by POT.
    Memory grows as n m.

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
    power = check_power(power)
    if power > _MAX_POWER:
        raise ValueError(f"power must be at most {_MAX_POWER}, got {power:g}")
    advice = "thin it with pcm.datasets.resample, or use sliced_wasserstein"
    check_size(max(a.shape[1], b.shape[1]), "points in a cloud", MAX_MATCHED_POINTS, advice)
    rows, columns, masses = _optimal_plans(a.detach(), b.detach(), power)
    gaps = a.take_along_dim(rows[..., None], 1) - b.take_along_dim(columns[..., None], 1)
    # power_sum takes the mean over the pairs, so each gap is scaled by its share of the mass.
    weights = (masses.shape[1] * masses[..., None]) ** (1 / power)
    return power_sum([weights * gaps], power).reshape(batch)


def _empty_plans(a: Tensor, b: Tensor, power: float) -> tuple[Tensor, ...]:
    """Return zeros for the rows, columns and masses of as many pairs as a plan can need."""
    n, m = a.shape[1], b.shape[1]
    shape = len(a), n if n == m else n + m - 1
    return tuple(a.new_zeros(shape, dtype=kind) for kind in (torch.int64, torch.int64, a.dtype))


@torch_op(_empty_plans)
def _optimal_plans(a: Tensor, b: Tensor, power: float) -> tuple[Tensor, ...]:
    """Return the matched rows of `a` and of `b`, and each pair's mass, padded with zeros."""
    (n, m), device = (a.shape[1], b.shape[1]), a.device
    a, b = as_tensor(a.cpu(), "a"), as_tensor(b.cpu(), "b")
    plans = _empty_plans(a, b, power)
    with progress("Matching points", len(a)) as bar:
        for index, (x, y) in enumerate(bar.each(zip(a.numpy(), b.numpy(), strict=True))):
            if n == m:
                plan = np.arange(n), assign(x, y, power), np.full(n, 1 / n)
            else:
                plan = transport(x, y, power)
            for padded, values in zip(plans, plan, strict=True):
                padded.numpy()[index, : len(values)] = values
    return tuple(x.to(device) for x in plans)
