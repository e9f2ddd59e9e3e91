"""Spread and gather: two adjoint linear maps, each the other's derivative.

*Moments* have shape ``(N, C, order + 1, order + 1, order + 1)``: for each point and channel, one
number for each product of Hermite functions up to that total degree (the rest are zero).
A *field* has shape ``(T, C, TILE ** D)``. Moving a point along an axis turns each Hermite
function of that axis into the next, so derivatives of any order need no other kernel.
"""

from types import ModuleType

import torch
from torch import Tensor

from pointcloud_manifold.ops.lattice import _transfer_numba, _transfer_torch
from pointcloud_manifold.ops.lattice._grid import Tiles
from pointcloud_manifold.ops.lattice._stencil import MAX_ORDER
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.operators import torch_op


def _implementation(clouds: Tensor, order: int) -> ModuleType:
    in_numba = dispatch.uses_numba(clouds) and order <= MAX_ORDER
    return _transfer_numba if in_numba else _transfer_torch


def force(clouds: Tensor, moments: Tensor, higher: Tensor) -> Tensor:
    """Return the gradient of ``<field, spread(moments)>`` in the points.

    `higher` is the field, gathered at an order one above that of `moments`.
    """
    raised = [higher[:, :, 1:, :-1, :-1], higher[:, :, :-1, 1:, :-1], higher[:, :, :-1, :-1, 1:]]
    columns = [(moments * each).sum((1, 2, 3, 4)) for each in raised[-clouds.shape[-1] :]]
    return torch.stack(columns, -1).view(clouds.shape).to(clouds.dtype)


def _truncated(moments: Tensor, order: int) -> Tensor:
    size = order + 1
    return _transfer_torch.within_order(moments[:, :, :size, :size, :size])


def _spread_backward(
    field: Tensor, _: tuple, clouds: Tensor, tiles: Tiles, moments: Tensor
) -> tuple[Tensor | None, ...]:
    order, moving = moments.shape[-1] - 1, clouds.requires_grad
    higher = gather(clouds, tiles, field, order + moving)
    return force(clouds, moments, higher) if moving else None, None, _truncated(higher, order)


@torch_op(backward=_spread_backward)
def spread(clouds: Tensor, tiles: Tiles, moments: Tensor) -> tuple[Tensor, tuple]:
    """Return the field that is the sum of all points' combinations of Hermite functions."""
    return _implementation(clouds, moments.shape[-1] - 1).spread(tiles, moments.detach()), ()


def _gather_backward(
    moments: Tensor, _: tuple, clouds: Tensor, tiles: Tiles, field: Tensor, order: int
) -> tuple[Tensor | None, ...]:
    moments, d_clouds = _truncated(moments, order), None
    if clouds.requires_grad:
        d_clouds = force(clouds, moments, gather(clouds, tiles, field, order + 1))
    return d_clouds, None, spread(clouds, tiles, moments) if field.requires_grad else None


@torch_op(backward=_gather_backward)
def gather(clouds: Tensor, tiles: Tiles, field: Tensor, order: int) -> tuple[Tensor, tuple]:
    """Return the moments that are the field's products with all points' Hermite functions."""
    return _implementation(clouds, order).gather(tiles, field.detach(), order), ()
