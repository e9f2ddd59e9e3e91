"""The gaps between the points of two clouds ``(B, n, D)`` and ``(B, m, D)`` and their matches."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.jit import kernel
from pointcloud_manifold.ops.runtime.operators import torch_op
from pointcloud_manifold.ops.runtime.threads import parallel_for


def matched_gaps(a: Tensor, b: Tensor, to_b: Tensor, to_a: Tensor) -> list[Tensor]:
    """Return the vectors to the points of `a`, and of `b`, from their matches in the other cloud.

    `to_b` ``(B, n)`` and `to_a` ``(B, m)`` hold the rows of those matches.
    """
    return [
        queries - targets.gather(1, rows[..., None].expand_as(queries))
        for queries, targets, rows in [(a, b, to_b), (b, a, to_a)]
    ]


def mean_squares(a: Tensor, b: Tensor, to_b: Tensor, to_a: Tensor) -> Tensor:
    """Return the sum ``(B,)`` of the mean squared lengths of both `matched_gaps`.

    On the CPU, one kernel computes the value and its gradient together.
    """
    return (_fused if dispatch.uses_numba(a) else _by_definition)(a, b, to_b, to_a)


def _by_definition(a: Tensor, b: Tensor, to_b: Tensor, to_a: Tensor) -> Tensor:
    there, back = (x.square().sum((1, 2)) / x.shape[1] for x in matched_gaps(a, b, to_b, to_a))
    return there + back


def _backward(weights: Tensor, gradients: tuple[Tensor, ...], *inputs: Tensor) -> tuple:
    pairs = zip(gradients, inputs[:2], strict=True)
    return tuple(g * weights[:, None, None] if x.requires_grad else None for g, x in pairs)


@torch_op(lambda a, *_: a.new_empty(len(a)), backward=_backward, definition=_by_definition)
def _fused(a: Tensor, b: Tensor, to_b: Tensor, to_a: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
    x, y, i, j = (t.detach().contiguous().numpy() for t in (a, b, to_b, to_a))
    total, dx, dy = (np.zeros(shape, x.dtype) for shape in (len(x), x.shape, y.shape))

    def task(start: int, stop: int) -> None:
        _add_one_way(x, y, i, dx, dy, total, start, stop)
        _add_one_way(y, x, j, dy, dx, total, start, stop)

    parallel_for(task, len(x), seconds=1.5e-9 * (x.size + y.size))
    return torch.from_numpy(total), (torch.from_numpy(dx), torch.from_numpy(dy))


@kernel
def _add_one_way(
    queries: NDArray,
    targets: NDArray,
    rows: NDArray,
    d_queries: NDArray,
    d_targets: NDArray,
    total: NDArray,
    start: int,
    stop: int,
) -> None:
    _, n_points, dim = queries.shape
    share = 1 / n_points
    for cloud in range(start, stop):
        mean = 0.0
        for i in range(n_points):
            j, square = rows[cloud, i], 0.0
            for axis in range(dim):
                gap = queries[cloud, i, axis] - targets[cloud, j, axis]
                slope = gap * share
                square += gap * slope
                d_queries[cloud, i, axis] += 2 * slope
                d_targets[cloud, j, axis] -= 2 * slope
            mean += square
        total[cloud] += mean
