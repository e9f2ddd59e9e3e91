"""How far apart the roots of two kernel densities lie, summed on a lattice."""

import functools

import torch
from torch import Tensor

from pointcloud_manifold.ops.lattice._fused import fused_pass
from pointcloud_manifold.ops.lattice._grid import FLOOR, Grid, Tiles
from pointcloud_manifold.ops.lattice._transfer import spread
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.fused_forms import FusedForm


def squared_hellinger(both: Tensor, split: int, grid: Grid) -> Tensor:
    """Return H^2 ``(B,)`` between the first `split` points of `both` ``(B, n, D)`` and the rest."""
    definition = functools.partial(_definition, split, grid)
    if dispatch.uses_numba(both):
        form = FusedForm(functools.partial(fused_pass, grid=grid, split=split), definition, None)
        sums = form.gram(both, torch.zeros_like(both[:, None]))[0]
    else:
        sums = definition(both)
    return sums.flatten() * (grid.weight(1, both.shape[2]) / 2)


def masses(both: Tensor, split: int) -> Tensor:
    """Return each point's mass ``(n, 2)`` in the first density and in the second."""
    result = both.new_zeros((both.shape[1], 2))
    result[:split, 0], result[split:, 1] = 1 / split, 1 / (len(result) - split)
    return result


def squared_gap(p: Tensor, q: Tensor) -> Tensor:
    """Return ``(sqrt p - sqrt q)^2``, with finite derivatives at zero."""
    return ((p + FLOOR).sqrt() - (q + FLOOR).sqrt()).square()


def _definition(split: int, grid: Grid, both: Tensor, *_: Tensor) -> Tensor:
    tiles = Tiles.under(both, grid, both.dtype)
    moments = masses(both, split).repeat(len(both), 1)[..., None, None, None]
    sums = squared_gap(*spread(both, tiles, moments).unbind(1)).sum(1)
    return tiles.by_cloud(sums)[:, None, None]
