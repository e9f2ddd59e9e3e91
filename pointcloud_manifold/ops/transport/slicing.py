"""The sorted projections of clouds, which are their quantile functions along directions."""

import math

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime import dispatch, threads
from pointcloud_manifold.ops.runtime.chunks import chunk_size
from pointcloud_manifold.ops.runtime.operators import torch_op
from pointcloud_manifold.ops.runtime.simd import WIDE
from pointcloud_manifold.ops.transport import _slicing_numba

#: On more points, the sorting network outgrows the caches.
_MAX_NETWORK = 2**15


@torch_op(lambda clouds, directions: clouds.new_empty(*clouds.shape[:2], len(directions)))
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
    if fewest_directions(clouds) > 1:
        return _by_network(clouds, directions)
    return _by_library_sort(clouds, directions)


def block_size(clouds: Tensor) -> int:
    """Return how many projections of `clouds` are best sorted and used at once."""
    if dispatch.uses_numba(clouds):
        return chunk_size(1, in_cache=True) * torch.get_num_threads()
    return chunk_size(4, clouds.device)  # A sort also holds its input, and 64-bit indices.


def fewest_directions(clouds: Tensor) -> int:
    """Return how many directions are sorted side by side: fewer take just as long."""
    in_lanes = dispatch.uses_numba(clouds) and clouds.shape[1] <= _MAX_NETWORK
    return WIDE if in_lanes else 1


def _by_library_sort(clouds: Tensor, directions: Tensor) -> Tensor:
    with dispatch.no_autocast():
        values = (directions @ clouds.mT).contiguous()
    if not dispatch.uses_numba(clouds):
        return values.sort().values.mT
    # NumPy sorts several times faster than torch. Without a gradient, it sorts in place.
    rows = values.detach().view(-1, values.shape[2]).numpy()
    order = np.empty(rows.shape if values.requires_grad else 0, np.int64)

    def task(start: int, stop: int) -> None:
        if order.size:
            order[start:stop] = rows[start:stop].argsort()
        else:
            rows[start:stop].sort()

    threads.parallel_for(task, len(rows), seconds=3e-8 * rows.size)
    if values.requires_grad:
        values = values.gather(2, torch.from_numpy(order).view(values.shape))
    return values.mT


def _backward(gradient: Tensor, saved: tuple[Tensor], clouds: Tensor, directions: Tensor) -> tuple:
    by_point = gradient.new_empty(gradient.shape)
    arrays = gradient.detach().contiguous().numpy(), saved[0].numpy(), by_point.numpy()

    def task(start: int, stop: int) -> None:
        _slicing_numba.unsort(*(array[start:stop] for array in arrays))

    threads.parallel_for(task, len(by_point), seconds=1e-9 * by_point.numel())
    with dispatch.no_autocast():
        return (
            by_point @ directions if clouds.requires_grad else None,
            by_point.flatten(0, 1).T @ clouds.flatten(0, 1) if directions.requires_grad else None,
        )


@torch_op(backward=_backward, definition=_by_library_sort)
def _by_network(clouds: Tensor, directions: Tensor) -> tuple[Tensor, tuple[Tensor]]:
    """Sort `WIDE` directions at a time. If a gradient is wanted, keep each value's point too."""
    n_clouds, n_points, dim = clouds.shape
    out = clouds.new_empty((n_clouds, n_points, len(directions)))
    wanted = clouds.requires_grad or directions.requires_grad
    order = clouds.new_empty(out.shape if wanted else (0, 0, 0), dtype=torch.int32)
    padded = torch.nn.functional.pad(directions, (0, 0, 0, -len(directions) % WIDE))
    points, tiles = (
        x.detach().contiguous().numpy() for x in (clouds, padded.reshape(-1, WIDE, dim).mT)
    )
    outputs = out.numpy(), order.numpy()

    def task(start: int, stop: int) -> None:
        _slicing_numba.project_and_sort(points, tiles, start, stop, *outputs)

    seconds = 4e-11 * out.numel() * math.log2(2 * n_points) ** 2
    threads.parallel_for(task, n_clouds * len(tiles), seconds)
    return out, (order,)
