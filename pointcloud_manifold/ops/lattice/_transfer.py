"""Spread and gather: two adjoint linear maps, each the other's derivative.

*Moments* have shape ``(N, C, order + 1, order + 1, order + 1)``: for each point and channel, one
number for each product of Hermite functions up to that total degree (the rest are zero).
A *field* has shape ``(T, C, TILE ** D)``. Moving a point along an axis turns each Hermite
function of that axis into the next, so derivatives of any order need no other kernel.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.ops.lattice import _transfer_numba, _transfer_torch
from pointcloud_manifold.ops.lattice._grid import Tiles
from pointcloud_manifold.ops.lattice._stencil import MAX_ORDER
from pointcloud_manifold.ops.runtime import dispatch


def spread(clouds: Tensor, tiles: Tiles, moments: Tensor) -> Tensor:
    """Return the field that is the sum of all points' combinations of Hermite functions."""
    return _Spread.apply(clouds, tiles, moments)


def gather(clouds: Tensor, tiles: Tiles, field: Tensor, order: int) -> Tensor:
    """Return the moments that are the field's products with all points' Hermite functions."""
    return _Gather.apply(clouds, tiles, field, order)


def _implementation(clouds: Tensor, tiles: Tiles, order: int) -> ModuleType:
    if order > MAX_ORDER:
        return _transfer_torch
    if dispatch.uses_numba(clouds):
        return _transfer_numba
    # Triton's spread adds atomically, in no fixed order.
    if tiles.triton and not torch.are_deterministic_algorithms_enabled():
        from pointcloud_manifold.ops.lattice import _transfer_triton  # Triton is optional.

        return _transfer_triton
    return _transfer_torch


def _force(clouds: Tensor, moments: Tensor, higher: Tensor) -> Tensor:
    """Differentiate ``<field, spread(moments)>`` in the points, given the field's moments."""
    raised = [higher[:, :, 1:, :-1, :-1], higher[:, :, :-1, 1:, :-1], higher[:, :, :-1, :-1, 1:]]
    columns = [(moments * each).sum((1, 2, 3, 4)) for each in raised[-clouds.shape[-1] :]]
    return torch.stack(columns, -1).view(clouds.shape).to(clouds.dtype)


def _truncated(moments: Tensor, order: int) -> Tensor:
    size = order + 1
    return _transfer_torch.within_order(moments[:, :, :size, :size, :size])


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, clouds: Tensor, tiles: Tiles, moments: Tensor) -> Tensor:
        ctx.save_for_backward(clouds, moments)
        ctx.tiles = tiles
        return _implementation(clouds, tiles, moments.shape[-1] - 1).spread(tiles, moments.detach())

    @staticmethod
    def backward(ctx: Any, field: Tensor) -> tuple[Tensor | None, None, Tensor]:
        clouds, moments = ctx.saved_tensors
        order, moving = moments.shape[-1] - 1, ctx.needs_input_grad[0]
        higher = gather(clouds, ctx.tiles, field, order + moving)
        return _force(clouds, moments, higher) if moving else None, None, _truncated(higher, order)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, clouds: Tensor, tiles: Tiles, field: Tensor, order: int) -> Tensor:
        ctx.save_for_backward(clouds, field)
        ctx.tiles, ctx.order = tiles, order
        return _implementation(clouds, tiles, order).gather(tiles, field.detach(), order)

    @staticmethod
    def backward(ctx: Any, moments: Tensor) -> tuple[Tensor | None, None, Tensor | None, None]:
        clouds, field = ctx.saved_tensors
        moments, d_clouds, d_field = _truncated(moments, ctx.order), None, None
        if ctx.needs_input_grad[0]:
            d_clouds = _force(clouds, moments, gather(clouds, ctx.tiles, field, ctx.order + 1))
        if ctx.needs_input_grad[2]:
            d_field = spread(clouds, ctx.tiles, moments)
        return d_clouds, None, d_field, None
