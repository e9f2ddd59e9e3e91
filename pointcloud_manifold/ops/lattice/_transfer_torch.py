"""Spread and gather of any order, in plain torch for any device.

The short sums over degrees and nodes are written without matrix products, which TF32 would round.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from pointcloud_manifold.ops.lattice._grid import TILE, Tiles
from pointcloud_manifold.ops.runtime.chunks import chunks


def _windows(tiles: Tiles, order: int, n_channels: int) -> Iterator[tuple[slice, Tensor, list]]:
    """Yield chunks of points, with their nodes' indices and each axis's Hermite functions."""
    grid, dim, windows = tiles.grid, tiles.dim, tiles.grid.windows(tiles.dim)
    steps = torch.arange(grid.window, device=tiles.start.device)
    positions = (steps.to(tiles.offset.dtype) - (grid.window - 1) / 2) * grid.spacing
    for chunk in chunks(len(tiles.start), max(n_channels, 4) * grid.window**dim, steps.device):
        u = positions - tiles.offset[chunk, :, None]
        u[:, : 3 - dim].zero_()
        hermite = [torch.exp(u * u / -2)]
        for degree in range(order):
            raised = u * hermite[-1]
            hermite.append(raised.sub_(hermite[-2], alpha=degree) if degree else raised)
        table = torch.stack(hermite, 2)
        functions = [table[:, axis, :, :window] for axis, window in enumerate(windows)]
        nodes = tiles.start[chunk, 3 - dim :, None] + steps
        slots = tiles.slots[chunk].gather(1, _flat_indices(nodes // TILE, grid.spans(dim)[-1]))
        yield (
            chunk,
            _flat_indices(nodes % TILE, TILE).add_(slots, alpha=TILE**dim).view(-1),
            functions,
        )


def _flat_indices(indices: Tensor, side: int) -> Tensor:
    """Combine each axis's `indices` ``(n, D, W)`` into those ``(n, W ** D)`` of a cube."""
    flat, *others = indices.unbind(1)
    for other in others:
        flat = other[:, None].add(flat[..., None], alpha=side).flatten(1)
    return flat


def within_order(moments: Tensor) -> Tensor:
    """Zero the entries whose total degree is above the order."""
    degree = torch.arange(moments.shape[-1], device=moments.device)
    return moments * (degree[:, None, None] + degree[:, None] + degree < len(degree))


def spread(tiles: Tiles, moments: Tensor) -> Tensor:
    """See `_transfer.spread`."""
    n_channels, order = moments.shape[1], moments.shape[-1] - 1
    field = moments.new_zeros((n_channels, len(tiles.owner) * TILE**tiles.dim))
    moments = within_order(moments).transpose(0, 1).contiguous()
    for chunk, nodes, functions in _windows(tiles, order, n_channels):
        values = moments[:, chunk]
        for function in functions:  # (C, n, a, b, c) becomes (C, n, b, c, node).
            terms = zip(
                values[..., None].unbind(2), function[:, :, None, None].unbind(1), strict=True
            )
            values = torch.mul(*next(terms))
            for term in terms:
                values.addcmul_(*term)
        field.index_add_(1, nodes, values.flatten(1))
    return field.view(n_channels, len(tiles.owner), -1).transpose(0, 1)


def gather(tiles: Tiles, field: Tensor, order: int) -> Tensor:
    """See `_transfer.gather`."""
    flat, parts = field.transpose(0, 1).flatten(1), []
    for _, nodes, functions in _windows(tiles, order, len(flat)):
        values = flat.index_select(1, nodes).view(len(flat), -1, *tiles.grid.windows(tiles.dim))
        for function in functions:  # (C, n, node, j, k) becomes (C, n, j, k, degree).
            rows = function[..., None, None].unbind(1)
            values = torch.stack([(values * row).sum(2) for row in rows], -1)
        parts.append(values.transpose(0, 1))
    return within_order(torch.cat(parts))
