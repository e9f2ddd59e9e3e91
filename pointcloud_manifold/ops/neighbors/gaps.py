"""The gaps between the points of two clouds ``(B, n, D)`` and ``(B, m, D)`` and their matches."""

from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.definition import backward_with_graph
from pointcloud_manifold.ops.runtime.jit import jit
from pointcloud_manifold.ops.runtime.threads import parallel_for


def matched_gaps(a: Tensor, b: Tensor, to_b: Tensor, to_a: Tensor) -> list[Tensor]:
    """Return the vectors to each point of `a`, and of `b`, from its row in the other cloud."""
    # Gathering is several times faster along the last axis. Unlike a transpose, stacking hands the
    # gradient back in the clouds' own layout.
    x, y = (torch.stack(clouds.unbind(2), 1) for clouds in (a, b))
    return [
        (queries - targets.gather(2, rows[:, None].expand_as(queries))).mT
        for queries, targets, rows in [(x, y, to_b), (y, x, to_a)]
    ]


def mean_squares(a: Tensor, b: Tensor, to_b: Tensor, to_a: Tensor) -> Tensor:
    """Return the sum ``(B,)`` of the mean squared lengths of both `matched_gaps`.

    On the CPU, the value and first derivatives take a short cut through one kernel.
    """
    return (_Fused.apply if dispatch.uses_numba(a) else _by_definition)(a, b, to_b, to_a)


def _by_definition(*inputs: Tensor) -> Tensor:
    # Dividing first keeps the sum finite whenever the mean is.
    there, back = ((x * (x / x.shape[1])).sum((1, 2)) for x in matched_gaps(*inputs))
    return there + back


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, to_b: Tensor, to_a: Tensor) -> Tensor:
        outputs = a.new_zeros(a.shape), b.new_zeros(b.shape), a.new_zeros(len(a))
        x, y, i, j, dx, dy, total = (
            t.detach().contiguous().numpy() for t in (a, b, to_b, to_a, *outputs)
        )

        def task(start: int, stop: int) -> None:
            _add_one_way(x, y, i, dx, dy, total, start, stop)
            _add_one_way(y, x, j, dy, dx, total, start, stop)

        parallel_for(task, len(x), seconds=1.5e-9 * (x.size + y.size))
        ctx.save_for_backward(a, b, to_b, to_a)
        ctx.slopes = outputs[:2]
        return outputs[2]

    @staticmethod
    def backward(ctx: Any, weights: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return backward_with_graph(_by_definition, ctx.saved_tensors, weights)
        pairs = zip(ctx.slopes, ctx.needs_input_grad[:2], strict=True)
        return *(x * weights[:, None, None] if needed else None for x, needed in pairs), None, None


@jit()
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
