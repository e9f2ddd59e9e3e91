"""The sorted projections of clouds, which are their quantile functions along directions."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime import blocks, dispatch, threads
from pointcloud_manifold.ops.runtime.simd import WIDE
from pointcloud_manifold.ops.transport import _slicing_numba

#: On more points, the sorting network outgrows the caches.
_MAX_NETWORK = 2**15


@dispatch.uncompiled
def sorted_projections(clouds: Tensor, directions: Tensor) -> Tensor:
    """Return ``(clouds @ directions.T).sort(dim=1).values``, with derivatives of every order.

    Parameters
    ----------
    clouds : Tensor, shape (B, n, D)
        In float32 or float64, which autocast does not lower.
    directions : Tensor, shape (L, D)
        Of the same dtype.

    Returns
    -------
    Tensor, shape (B, n, L)
    """
    if fewest_directions(clouds) == 1:
        with dispatch.no_autocast():
            values = (directions @ clouds.mT).contiguous()
        return (_sort_rows(values) if dispatch.uses_numba(clouds) else values.sort().values).mT
    if dispatch.needs_gradient(clouds, directions):
        return _Sorted.apply(clouds, directions)
    return _sort(clouds, directions, ordered=False)[0]


def block_size(clouds: Tensor) -> int:
    """Return how many projections of `clouds` are best sorted and used at once."""
    return blocks.CACHED * torch.get_num_threads() if dispatch.uses_numba(clouds) else 2**24


def fewest_directions(clouds: Tensor) -> int:
    """Return the number of directions below which sorting `clouds` takes no less time."""
    in_lanes = dispatch.uses_numba(clouds) and clouds.shape[1] <= _MAX_NETWORK
    return WIDE if in_lanes else 1


def _sort_rows(values: Tensor) -> Tensor:
    """Sort the last axis by NumPy, which is several times faster than torch; it may be in place."""
    rows = values.detach().view(-1, values.shape[2]).numpy()
    order = np.empty(rows.shape if values.requires_grad else 0, np.int64)

    def task(start: int, stop: int) -> None:
        if order.size:
            order[start:stop] = rows[start:stop].argsort()
        else:
            rows[start:stop].sort()

    threads.parallel_for(task, len(rows), seconds=3e-8 * rows.size)
    if not values.requires_grad:
        return values
    return values.gather(2, torch.from_numpy(order).view(values.shape))


def _sort(clouds: Tensor, directions: Tensor, ordered: bool) -> tuple[Tensor, Tensor]:
    n_clouds, n_points, dim = clouds.shape
    out = clouds.new_empty((n_clouds, n_points, len(directions)))
    order = clouds.new_empty(out.shape if ordered else (0, 0, 0), dtype=torch.int32)
    padded = torch.nn.functional.pad(directions, (0, 0, 0, -len(directions) % WIDE))
    tiles = padded.reshape(-1, WIDE, dim).mT
    inputs = [x.detach().contiguous().numpy() for x in (clouds, tiles)]
    outputs = out.numpy(), order.numpy()

    def task(start: int, stop: int) -> None:
        _slicing_numba.project_and_sort(inputs[0], inputs[1], start, stop, *outputs)

    seconds = 4e-11 * out.numel() * math.log2(2 * n_points) ** 2
    threads.parallel_for(task, n_clouds * len(tiles), seconds)
    return out, order


def _unsort(values: Tensor, order: Tensor) -> Tensor:
    if torch.is_grad_enabled():  # This pass is to be differentiated in turn.
        return torch.zeros_like(values).scatter(1, order.long(), values)
    out = values.new_empty(values.shape)
    arrays = values.detach().contiguous().numpy(), order.numpy(), out.numpy()

    def task(start: int, stop: int) -> None:
        _slicing_numba.unsort(*(array[start:stop] for array in arrays))

    threads.parallel_for(task, len(out), seconds=1e-9 * out.numel())
    return out


class _Sorted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, clouds: Tensor, directions: Tensor) -> Tensor:
        out, order = _sort(clouds, directions, ordered=True)
        ctx.save_for_backward(clouds, directions, order)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        clouds, directions, order = ctx.saved_tensors
        by_point, needed = _unsort(gradient, order), ctx.needs_input_grad
        with dispatch.no_autocast():
            return (
                by_point @ directions if needed[0] else None,
                by_point.flatten(0, 1).T @ clouds.flatten(0, 1) if needed[1] else None,
            )
