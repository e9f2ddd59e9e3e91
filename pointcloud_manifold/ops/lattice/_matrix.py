"""The dense matrix of the Fisher form on a lattice, from the pairs of points whose windows meet.

The block of points i and j is the sum of ``K_i u_i K_j u_j' / p`` over the nodes of i's window.
All factors but ``1 / p`` are products over the axes, so the sum is a few matrix products. They are
taken in the clouds' dtype, the widest float, which TF32 does not round.
"""

import functools
import math

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pointcloud_manifold.ops.lattice._grid import FLOOR, Grid
from pointcloud_manifold.ops.neighbors.pairs import Pairs
from pointcloud_manifold.ops.runtime import dispatch

#: Beyond about this many numbers kept for the backward pass, blocks are recomputed instead.
_MAX_KEPT = 2**24


def matrix(clouds: Tensor, grid: Grid, frame: Tensor, dtype: torch.dtype) -> Tensor:
    """Return ``H``, of shape ``(B, n D, n D)``, for directions whose rows `frame` multiplies."""
    n_clouds, n_points, dim = clouds.shape
    size, points = n_points * dim, clouds.flatten(0, 1)
    first, offset = grid.locate(points)
    # `locate` detaches the points. Adding this zero gives the offsets their gradient back.
    offset = offset + (points - points.detach())
    total = clouds.new_zeros(n_clouds * size * size, dtype=dtype)
    axes = torch.arange(dim, device=clouds.device)
    plane, kept = grid.window ** (dim - 1), 0
    reach = math.sqrt(dim) * grid.window * grid.spacing
    for i, near, padding in Pairs(clouds, clouds, reach, plane // 8 + 1, plane * grid.window):
        meet = ((first[near] - first[i, None]).abs() < grid.window).all(2) & ~padding
        # The blocks (i, j) and (j, i) are transposes, so only one is computed. The parity of i - j
        # decides which, so that each point computes about half of its blocks.
        own = meet & ((near <= i[:, None]) == ((near - i[:, None]) % 2 == 0))
        (near, real), (j, computed) = _compact(near, meet), _compact(near, own)
        function = functools.partial(_blocks, grid, first, i, near, real, j)
        kept += plane * (near.numel() + 3 * j.numel() + 2 * len(i) * grid.window)
        if kept > _MAX_KEPT and dispatch.needs_gradient(offset):
            blocks = checkpoint(function, offset, use_reentrant=False, preserve_rng_state=False)
        else:
            blocks = function(offset)
        i, j = i[:, None].expand_as(j)[computed], j[computed]
        blocks = frame @ blocks[computed] @ frame.T * grid.weight(n_points, dim)
        blocks = torch.where((i == j)[:, None, None], blocks / 2, blocks).to(dtype)
        for rows, columns, values in ((i, j, blocks), (j, i, blocks.mT)):
            corners = (rows * size + columns % n_points) * dim
            places = corners[:, None, None] + (axes[:, None] * size + axes)
            total.index_add_(0, places.flatten(), values.flatten())
    return total.view(n_clouds, size, size)


def _compact(rows: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
    """Move the `chosen` entries of each row to its front. Return the rows, and a mask of those."""
    counts = chosen.sum(1, keepdim=True)
    real = torch.arange(int(counts.max()), device=rows.device) < counts
    return rows[:, : real.shape[1]].masked_scatter(real, rows[chosen]), real


def _blocks(
    grid: Grid, first: Tensor, i: Tensor, near: Tensor, real: Tensor, j: Tensor, offset: Tensor
) -> Tensor:
    """Return the blocks ``(G, S, D, D)`` of points `i` ``(G,)`` with points `j` ``(G, S)``.

    The rows of `near` hold, where `real`, all points that reach the windows of `i`.
    """
    dim, window = offset.shape[1], grid.window
    steps = torch.arange(window, device=offset.device)

    def tabulate(points: Tensor) -> tuple[Tensor, Tensor]:
        """Return u and K of `points` along each axis of i's window, as ``(G, S, D, window)``."""
        nodes = (first[i, None] - first[points])[..., None] + steps
        u = (nodes.to(offset.dtype) - (window - 1) / 2) * grid.spacing - offset[points][..., None]
        return u, (u * u / -2).exp() * ((nodes >= 0) & (nodes < window))

    *others, last = tabulate(near)[1].unbind(2)
    across = real[..., None].to(last.dtype)
    for factor in others:
        across = (across[..., None] * factor[:, :, None]).flatten(2)
    moments = (across.mT @ last + FLOOR).reciprocal()

    # Each product turns the last axis of nodes into a leading axis of three powers of u_i.
    (u, kernel), (u_j, kernel_j) = tabulate(i[:, None]), tabulate(j)
    powers = torch.stack([kernel, kernel * u, kernel * u * u], 3)
    *others, last = (powers * kernel_j[:, :, :, None]).unbind(2)
    moments = last.flatten(1, 2) @ moments.mT
    for factor in reversed(others):
        moments = factor @ moments.view(*j.shape, -1, window).mT
    moments = moments.view(*j.shape, -1)
    units = 3 ** torch.arange(dim - 1, -1, -1, device=offset.device)
    # u_j is u_i plus the gap between both points, so u_i u_j' needs only powers of u_i.
    gaps = u_j[..., 0] - u[..., 0]
    return moments[..., units[:, None] + units] + moments[..., units, None] * gaps[:, :, None]
