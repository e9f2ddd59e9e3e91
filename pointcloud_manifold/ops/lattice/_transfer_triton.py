"""Spread and gather of any order, in Triton.

A program takes a few points and one channel, with a lane for each node under their windows. Indices
and weights are computed in registers, so only the moments and the field pass through memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pointcloud_manifold.ops.lattice._grid import TILE, Tiles
from pointcloud_manifold.ops.runtime import dispatch

#: A program's lanes, and the most that one point gets.
_LANES = 512
_MAX_NODES = 128


@triton.jit
def _along(  # type: ignore[no-untyped-def]  # Triton reads the annotations
    start, offset, positions, points, steps, axis: tl.constexpr, dim: tl.constexpr
):
    """Return, on one axis, the nodes within the points' tiles and their places beside them."""
    nodes = tl.load(start + 3 * points + axis).to(tl.int32)[:, None] + steps[None, :]
    places = tl.load(positions + steps)[None, :] - tl.load(offset + 3 * points + axis)[:, None]
    if axis < 3 - dim:
        places = places * 0
    return nodes, places


@triton.jit
def transfer_kernel(  # type: ignore[no-untyped-def]
    field,
    moments,
    start,
    offset,
    slots,
    positions,
    n_points,
    n_channels,
    gathering: tl.constexpr,
    size: tl.constexpr,
    padded_cube: tl.constexpr,
    dim: tl.constexpr,
    window: tl.constexpr,
    span: tl.constexpr,
    tile: tl.constexpr,
    n_together: tl.constexpr,
    n_nodes: tl.constexpr,
):
    """Add the moments' functions to the field or, if `gathering`, write the field's moments."""
    channel = tl.program_id(0) % n_channels
    points = (tl.program_id(0) // n_channels).to(tl.int64) * n_together + tl.arange(0, n_together)
    real = points < n_points
    points = tl.minimum(points, n_points - 1)
    cubes = moments + (points * n_channels + channel)[:, None] * size**3
    entries = tl.arange(0, padded_cube)[None, :]
    totals = tl.full((n_together, padded_cube), 0, field.dtype.element_ty)
    for first in range(0, window**dim, n_nodes):
        flat = first + tl.arange(0, n_nodes)
        live = real[:, None] & (flat < window**dim)[None, :]
        flat = tl.minimum(flat, window**dim - 1)
        i, u = _along(start, offset, positions, points, flat // window**2, 0, dim)
        j, v = _along(start, offset, positions, points, flat // window % window, 1, dim)
        k, w = _along(start, offset, positions, points, flat % window, 2, dim)
        under = (i // tile * span + j // tile) * span + k // tile
        slot = tl.load(slots + points[:, None] * span**dim + under)
        node = (i % tile * tile + j % tile) * tile + k % tile
        nodes = field + (slot * n_channels + channel) * tile**dim + node

        # The recurrence He_{a+1} = u He_a - a He_{a-1} is linear, so it carries any factor along.
        ha = tl.exp((u * u + v * v + w * w) * -0.5)
        if gathering:
            ha *= tl.load(nodes, mask=live, other=0)
        values = tl.full((n_together, n_nodes), 0, field.dtype.element_ty)
        ha_last = ha
        for a in tl.static_range(size):
            hb, hb_last = ha, ha
            for b in tl.static_range(size - a):
                hc, hc_last = hb, hb
                for c in tl.static_range(size - a - b):
                    if gathering:
                        here = entries == (a * size + b) * size + c
                        totals += tl.where(here, tl.sum(hc, 1)[:, None], 0)
                    else:
                        values += hc * tl.load(cubes + ((a * size + b) * size + c))
                    hc, hc_last = w * hc - hc_last * c, hc
                hb, hb_last = v * hb - hb_last * b, hb
            ha, ha_last = u * ha - ha_last * a, ha
        if not gathering:
            tl.atomic_add(nodes, values, mask=live, sem="relaxed")
    if gathering:
        tl.store(cubes + entries, totals, mask=real[:, None] & (entries < size**3))


@dispatch.uncompiled
def _run(tiles: Tiles, field: Tensor, moments: Tensor, gathering: bool) -> None:
    grid, dim = tiles.grid, tiles.dim
    n_points, n_channels, size = moments.shape[:3]
    n_nodes = min(_MAX_NODES, triton.next_power_of_2(grid.window**dim))
    n_together = _LANES // n_nodes
    placed = (x.contiguous() for x in (tiles.start, tiles.offset, tiles.slots))
    with torch.cuda.device_of(field):
        transfer_kernel[(triton.cdiv(n_points, n_together) * n_channels,)](
            field,
            moments,
            *placed,
            tiles.positions,
            n_points,
            n_channels,
            gathering=gathering,
            size=size,
            padded_cube=triton.next_power_of_2(size**3),
            dim=dim,
            window=grid.window,
            span=grid.spans(dim)[-1],
            tile=TILE,
            n_together=n_together,
            n_nodes=n_nodes,
        )


def spread(tiles: Tiles, moments: Tensor) -> Tensor:
    """See `_transfer.spread`."""
    field = moments.new_zeros((len(tiles.owner), moments.shape[1], TILE**tiles.dim))
    _run(tiles, field, moments.contiguous(), gathering=False)
    return field


def gather(tiles: Tiles, field: Tensor, order: int) -> Tensor:
    """See `_transfer.gather`."""
    moments = field.new_empty((len(tiles.start), field.shape[1], *[order + 1] * 3))
    _run(tiles, field.contiguous(), moments, gathering=True)
    return moments
