"""Spread and gather of any order, by Numba."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.ops.lattice._grid import TILE, Tiles
from pointcloud_manifold.ops.lattice._stencil import (
    CUBE_SIZE,
    WEIGHTS_SIZE,
    at,
    gather_point,
    pair,
    set_weights,
    spread_point,
    window_table,
)
from pointcloud_manifold.ops.runtime.jit import kernel
from pointcloud_manifold.ops.runtime.simd import LANES, address, advance, load, stack, store, sums
from pointcloud_manifold.ops.runtime.threads import parallel_for


@kernel
def _transfer(
    field: NDArray,
    moments: NDArray,
    gathering: bool,
    placed: Any,
    shape: Any,
    table: NDArray,
    begin: int,
    end: int,
) -> None:
    """Add the `moments` of the points `begin` to `end` to `field`, or gather them from it."""
    first, offset, slots = placed
    order = moments.shape[2] - 1
    weights, cube = stack(address(field), WEIGHTS_SIZE), stack(address(field), CUBE_SIZE)
    for point in range(begin, end):
        start = (first[point, 0], first[point, 1], first[point, 2])
        shift = (offset[point, 0], offset[point, 1], offset[point, 2])
        under = advance(address(slots), point * slots.shape[1])
        set_weights(weights, address(table), start, shift, shape[1], order, table.itemsize)
        for low in range(0, moments.shape[1], 2):
            channels = advance(address(field), low * field.shape[2] * LANES)
            if gathering:
                gather_point(channels, under, start, shape, weights, cube, order)
            for a in range(order + 1):
                for b in range(order + 1 - a):
                    for c in range(order + 1 - a - b):
                        one, two = (point, low, a, b, c), (point, low + 1, a, b, c)
                        if gathering:
                            moments[one], moments[two] = sums(load(cube, at(a, b, c)))
                        else:
                            store(cube, at(a, b, c), pair(cube, moments[one], moments[two]))
            if not gathering:
                spread_point(channels, under, start, shape, weights, cube, order)


def _run(tiles: Tiles, field: Tensor, moments: Tensor, gathering: bool) -> None:
    grid, dim, nodes = tiles.grid, tiles.dim, field.numpy()
    placed = tuple(x.numpy() for x in (tiles.start, tiles.offset, tiles.slots * field[0].numel()))
    shape, table = (grid.windows(dim), grid.spans(dim)), window_table(grid, dim, nodes.dtype)
    args = (nodes, moments.numpy(), gathering, placed, shape, table)
    # Points of one cloud share tiles, so only whole clouds can be spread side by side.
    size = 1 if gathering else len(moments) // tiles.n_clouds
    seconds = moments[..., 0, 0].numel() * grid.window**dim * 2e-10
    parallel_for(lambda i, j: _transfer(*args, i * size, j * size), len(moments) // size, seconds)


def _in_pairs(tensor: Tensor) -> Tensor:
    """Pad axis 1, the channels, to an even length."""
    odd = tensor.shape[1] % 2
    return torch.cat([tensor, torch.zeros_like(tensor[:, :1])], 1) if odd else tensor


def spread(tiles: Tiles, moments: Tensor) -> Tensor:
    """See `_transfer.spread`."""
    paired = _in_pairs(moments).contiguous()
    n_planes, n_rows = paired.shape[1] // 2, TILE ** (tiles.dim - 1)
    field = moments.new_zeros((len(tiles.owner), n_planes, n_rows, 2, TILE))
    _run(tiles, field, paired, gathering=False)
    return field.transpose(2, 3).reshape(len(field), 2 * n_planes, -1)[:, : moments.shape[1]]


def gather(tiles: Tiles, field: Tensor, order: int) -> Tensor:
    """See `_transfer.gather`."""
    paired = _in_pairs(field)
    moments = field.new_zeros((len(tiles.start), paired.shape[1], *[order + 1] * 3))
    paired = paired.reshape(len(field), paired.shape[1] // 2, 2, -1, TILE).transpose(2, 3)
    _run(tiles, paired.contiguous(), moments, gathering=True)
    return moments[:, : field.shape[1]]
