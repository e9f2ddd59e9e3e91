"""The Hellinger distance between the kernel densities of two clouds."""

import functools
import math
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold.distances._chamfer import chamfer
from pointcloud_manifold.distances._common import as_pairs, root
from pointcloud_manifold.fisher.placement import make_frame, place
from pointcloud_manifold.fisher.quadrature.lattice_rule import DEFAULT_RTOL, check_rtol, grid_for
from pointcloud_manifold.fisher.quadrature.node_rules import NodeRule, sampled_rule
from pointcloud_manifold.ops import lattice
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.transforms import opaque

#: Points that are spread at once, which bounds the memory of a batch without gradient.
_POINTS_AT_ONCE = 2**13
#: The first lattice serves H^2 down to 10^-4, and down to 10^-2 of what the points' moves allow.
_FIRST_DECADES = (4, 2)
#: Below 10^-24, H^2 is rounding error; and spacing is refined as far as for the metric.
_LAST_DECADES = (24, 10)


@opaque
def hellinger(
    a: Tensor | ArrayLike, b: Tensor | ArrayLike, bandwidth: Any, *, rtol: float = DEFAULT_RTOL
) -> Tensor:
    r"""Return the Hellinger distance between the Gaussian kernel densities of two clouds.

    .. math:: H^2 = \frac12 \int \left(\sqrt{p_a} - \sqrt{p_b}\right)^2 dx = 1 - BC,

    where :math:`BC = \int \sqrt{p_a p_b} \, dx` is the Bhattacharyya coefficient. The Fisher length
    of any path between the clouds is at least :math:`2 \arccos BC = 4 \arcsin(H / \sqrt2)`, and
    that of a short step tends to :math:`\sqrt8 H`.

    The first form is the one integrated, so small distances keep their relative accuracy.
    Time and memory are linear in ``n + m``.

    Parameters
    ----------
    a : array-like, shape (..., n, D)
    b : array-like, shape (..., m, D)
        Clouds. Their batch axes broadcast.
    bandwidth : float or array-like of shape (D, D)
        The kernel's standard deviation :math:`\sigma`, or its covariance :math:`\Sigma`.
    rtol : float
        The error relative to H itself, for H down to 1e-12. Above three dimensions the integral
        is sampled, as the metric's is, and this is an empirical target.

    Returns
    -------
    Tensor, shape (...)
        In [0, 1], with the inputs' device and wider dtype. Differentiable in `a`, `b` and
        `bandwidth`; the gradient is zero where the distance is.

    References
    ----------
    Hellinger's distance, for the densities of Lee, Kim, Choi and Park, "A Statistical Manifold
    Framework for Point Cloud Data", Equation 2.

    Examples
    --------
    Two lone points at distance d have :math:`H^2 = 1 - \exp(-d^2 / 8 \sigma^2)`:

    >>> from pointcloud_manifold.distances import hellinger
    >>> round(float(hellinger([[0.0, 0.0]], [[2.0, 0.0]], 1.0)), 3)
    0.627
    """
    batch, a, b = as_pairs(a, b)
    rtol, both = check_rtol(rtol), torch.cat([a, b], 1)
    (_, n_points, dim), n_first = both.shape, a.shape[1]
    frame = make_frame(bandwidth, dim, tilted=dim <= 3)
    if dim <= 3:
        integrate = functools.partial(_on_lattice, n_first, rtol)
    else:
        integrate = functools.partial(_at_nodes, n_first, sampled_rule(dim, n_points, rtol))
    if len(both) == 0:
        return both.sum((1, 2)).reshape(batch)
    with dispatch.no_autocast():
        parts = place(both, frame).split(max(1, _POINTS_AT_ONCE // n_points))
        squared = torch.cat([integrate(part) for part in parts])
    return root(squared.clamp(max=1)).to(a.dtype).reshape(batch)


# Below, `both` (B, n + m, D) holds the two clouds of each pair, at unit bandwidth.


def _on_lattice(n_first: int, rtol: float, both: Tensor) -> Tensor:
    """Return H^2, integrating each pair again until its lattice suits its value.

    Cutting a mass e off the kernels changes H by up to sqrt(e), so small values need a wide window.
    Values far below what the points' moves could give need a fine spacing, as in the metric.
    """
    # Lone points that move by d have H^2 = d^2 / 8, and a Chamfer distance of 2 d^2.
    moves = (chamfer(both.detach()[:, :n_first], both.detach()[:, n_first:]) / 16).clamp(max=1)
    result = both.new_zeros(len(both))
    pending = {_FIRST_DECADES: list(range(len(both)))}
    while pending:
        decades = min(pending)
        rows = torch.tensor(pending.pop(decades), device=both.device)
        grid = grid_for(rtol * 10 ** (1 - decades[1] / 2), rtol**2 / 10 ** decades[0])
        values = lattice.squared_hellinger(both[rows], n_first, grid)
        result = result.index_copy(0, rows, values)
        for row, value, move in torch.stack([rows, values.detach(), moves[rows]], 1).tolist():
            needed = _decades(value, move, decades)
            if needed != decades:
                pending.setdefault(needed, []).append(int(row))
    return result


def _decades(value: float, move: float, so_far: tuple[int, int]) -> tuple[int, int]:
    """Return by how many powers of ten `value` lies below one, and below `move`."""
    if value == 0 or move == 0:
        return so_far
    window, spacing = (
        min(last, max(least, math.ceil(math.log10(bound) - math.log10(value))))
        for bound, least, last in zip((1, move), so_far, _LAST_DECADES, strict=True)
    )
    return window, spacing


def _at_nodes(n_first: int, rule: NodeRule, both: Tensor) -> Tensor:
    """Return H^2 as the mean of ``(sqrt p - sqrt q)^2 / (p + q)`` under ``(p + q) / 2``."""
    n_clouds, n_points, dim = both.shape
    masses = lattice.masses(both, n_first)
    columns = masses.T.repeat(1, n_clouds)
    shares = rule.total(_block, both, columns, ("target", ()), both.dtype, dim)
    return shares.view(n_clouds, n_points) @ masses.sum(1) * (n_points / 2)


def _block(
    offsets: Tensor, weights: Tensor, shares: Tensor, steps: Tensor, masses: Tensor
) -> tuple[Tensor]:
    p, q = (shares @ masses.permute(1, 2, 0)).unbind(-1)
    return ((lattice.squared_gap(p, q) / (p + q)) @ weights,)
