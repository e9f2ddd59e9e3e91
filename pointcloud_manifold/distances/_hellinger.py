"""The Hellinger distance between the kernel densities of two clouds."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from pointcloud_manifold.distances._chamfer import chamfer
from pointcloud_manifold.distances._common import as_pairs, root
from pointcloud_manifold.fisher.placement import make_frame, place
from pointcloud_manifold.fisher.quadrature.lattice_rule import (
    DEFAULT_RTOL,
    aliasing_cancels,
    check_rtol,
    device_grid,
    grid_for,
    refine_until_accurate,
    starts_coarse,
)
from pointcloud_manifold.fisher.quadrature.node_rules import NodeRule, sampled_rule
from pointcloud_manifold.ops import lattice
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.operators import torch_op

#: A lattice is chosen by two numbers of decades: how far H^2 may lie below one, and how far below
#: its value for lone points that move as much. Below 10^-24, H^2 is rounding error.
_FIRST_DECADES, _LAST_DECADES = (2, 2), (24, 10)
#: The error in H that single precision may cause.
_SINGLE_ERROR = 2e-6
#: Large clouds start on a coarse lattice, as in the metric. The bounds on its aliasing and on the
#: mass that it cuts off are this many times larger, since only a few points come near them.
_COARSE_ALIASING, _COARSE_TRUNCATION = 8.4, 400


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
        is sampled, as the metric's is, and this is an empirical target. On other devices than the
        CPU it holds for H down to 1e-3 in float32, and 1e-6 in float64.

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
    frame = make_frame(bandwidth, a.shape[2], a.shape[2] <= 3, a.device)
    squared = _squared(torch.cat([a, b], 1), frame, a.shape[1], check_rtol(rtol))
    return root(squared.clamp(max=1)).reshape(batch)


@torch_op(lambda both, *_: both.new_empty(len(both)))
def _squared(both: Tensor, frame: Tensor, n_first: int, rtol: float) -> Tensor:
    """Return H^2 between the first `n_first` points of `both` ``(B, n + m, D)`` and the rest."""
    (n_pairs, n_points, dim), dtype = both.shape, both.dtype
    if n_pairs == 0:
        return both.sum((1, 2))
    with dispatch.no_autocast():
        placed = place(both, frame)
        if dim > 3:
            return _at_nodes(n_first, sampled_rule(dim, n_points, rtol), placed).to(dtype)
        if not dispatch.may_wait(both):
            return _on_device(n_first, rtol, dtype, placed)
        attempt = functools.partial(_attempt, n_first, rtol, dtype)
        first = starts_coarse(min(n_first, n_points - n_first), dim), *_FIRST_DECADES
        return refine_until_accurate(attempt, first, placed).to(dtype)


def _attempt(
    n_first: int, rtol: float, dtype: torch.dtype, setting: tuple[int, ...], both: Tensor
) -> tuple[Tensor, NDArray]:
    """Return H^2 on the lattice for `setting`, and the setting that each value needs.

    A setting says whether the lattice is coarse, and then gives the two numbers of decades.

    Cutting a mass e off the kernels changes H by up to sqrt(e), so small values need a wide window.
    Values far below what the points' moves could give need a fine spacing, as in the metric.
    """
    coarse, *decades = setting
    aliasing = rtol * 10 ** (1 - decades[1] / 2) * (_COARSE_ALIASING if coarse else 1)
    grid = grid_for(aliasing, rtol**2 / 10 ** decades[0] * (_COARSE_TRUNCATION if coarse else 1))
    # Values of more decades than this need double precision.
    single = max(_FIRST_DECADES[0], int(2 * np.log10(rtol / _SINGLE_ERROR)))
    dtype = dtype if decades[0] <= single else both.dtype
    values, nodes = lattice.hellinger_with_nodes(both, n_first, grid, dtype)
    found, both = values.detach().double().numpy(), both.detach()
    bounds = np.ones((len(both), 2))
    if found.min() < 10.0 ** -decades[1]:
        # Lone points that move by d have H^2 = d^2 / 8, and a Chamfer distance of 2 d^2.
        bounds[:, 1] = (chamfer(both[:, :n_first], both[:, n_first:]) / 16).clamp(max=1).numpy()
    below = np.log10(
        np.maximum(bounds / np.maximum(found, torch.finfo(dtype).eps ** 2)[:, None], 1)
    )
    # Clouds with the same points are cut off alike, and need only be redone in double precision.
    limits = np.where(bounds[:, 1:] > 0, _LAST_DECADES, np.maximum(decades, (single + 1, 2)))
    needed = np.clip(np.ceil(below).astype(int), decades, limits)

    def agrees(moved: Tensor, rows: NDArray, change: float) -> NDArray:
        again = lattice.squared_hellinger(moved, n_first, grid, dtype).numpy()
        return np.isclose(again, found[rows], 2 * change * rtol, 0)

    stays = np.zeros(len(both), bool)
    if coarse:
        final = (needed == decades).all(1)
        stays = aliasing_cancels(both, grid, nodes[:, 0].detach().numpy(), final, agrees)
    return values, np.column_stack([stays, needed])


def _on_device(n_first: int, rtol: float, dtype: torch.dtype, both: Tensor) -> Tensor:
    """Return H^2 on one lattice for all values. Double precision resolves smaller ones."""
    grid = device_grid(rtol, both.shape[2], wide=dtype == torch.float64)
    squared = lattice.squared_hellinger(both, n_first, grid, dtype)
    # Equal densities differ by rounding, since their terms are added in no fixed order.
    return squared.masked_fill(squared < (16 * torch.finfo(dtype).eps) ** 2, 0)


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
