"""One Triton kernel that visits all pairs of points in tiles, without storing any pair.

It finds nearest neighbours, and takes the two passes of the paper's estimator of the metric. That
estimator is the mean of ``s_i ** 2``, for the scores ``s_i = q_i / p_i`` with ``p_i = sum_j K_ij``
and ``q_i = sum_j K_ij (x_i - x_j) . v_j``.
"""

# Triton reads a kernel's annotations, so only compile-time constants have one.
# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

#: The rows and columns of a tile of pairs. Double precision takes half the columns.
_TILES = {"nearest": (64, 32), "scores": (64, 32), "gradients": (32, 32)}


@triton.jit(do_not_specialize=["n", "m", "n_directions"])
def pairs_kernel(
    queries,
    targets,
    vectors,
    sums,
    first_output,
    second_output,
    n,
    m,
    n_directions,
    task: tl.constexpr,
    dim: tl.constexpr,
    n_rows: tl.constexpr,
    n_columns: tl.constexpr,
):
    """Reduce a block of `queries` ``(B, n, D)`` over all their `targets` ``(B, m, D)``.

    The task "nearest" writes the nearest target's row. The task "scores" writes ``s`` and ``1 / p``
    for each direction in `vectors`. The task "gradients" reads those from `sums`, and writes the
    component ``program_id(1)`` of the estimator's gradients in the points and in the direction.
    """
    dtype: tl.constexpr = vectors.dtype.element_ty
    n_blocks = tl.cdiv(n, n_rows)
    direction = (tl.program_id(0) // n_blocks).to(tl.int64)
    cloud = direction // n_directions
    # Lanes past the end of either cloud repeat its last point.
    rows = tl.minimum(tl.program_id(0) % n_blocks * n_rows + tl.arange(0, n_rows), n - 1)
    own = (direction * n + rows)[:, None]
    x = queries + (cloud * n + rows)[:, None] * dim
    first = tl.full((n_rows, n_columns), float("inf") if task == "nearest" else 0, dtype)
    second = tl.zeros((n_rows, n_columns), tl.int32 if task == "nearest" else dtype)
    for start in range(0, m, n_columns):
        lanes = (start + tl.arange(0, n_columns))[None, :]
        columns = tl.minimum(lanes, m - 1)
        other, y = direction * m + columns, targets + (cloud * m + columns) * dim
        squared = tl.zeros((n_rows, n_columns), dtype)
        along_own, along_other, step = squared, squared, squared
        for axis in tl.static_range(dim):
            gap = (tl.load(x + axis) - tl.load(y + axis)).to(dtype)
            squared += gap * gap
            if task != "nearest":
                along_own += gap * tl.load(vectors + own * dim + axis)
                along_other += gap * tl.load(vectors + other * dim + axis)
                step = tl.where(axis == tl.program_id(1), gap, step)
        kernel = tl.where(lanes < m, tl.exp(squared * -0.5), 0)
        if task == "nearest":
            second = tl.where(squared < first, columns, second)
            first = tl.minimum(squared, first)
        elif task == "scores":
            first += kernel
            second += kernel * along_other
        else:
            # A point enters its own score, and is a neighbour in the score of every other point.
            s_own, s_other = tl.load(sums + 2 * own), tl.load(sums + 2 * other)
            here = kernel * (s_own * tl.load(sums + 2 * own + 1))
            there = kernel * (s_other * tl.load(sums + 2 * other + 1))
            first -= there * step
            second += here * tl.load(vectors + other * dim + tl.program_id(1))
            second -= there * tl.load(vectors + own * dim + tl.program_id(1))
            second += step * (here * (s_own - along_other) + there * (s_other + along_own))

    place = direction * n + rows
    if task == "nearest":
        best = first == tl.min(first, 1)[:, None]
        tl.store(first_output + place, tl.min(tl.where(best, second, m - 1), 1))
    elif task == "scores":
        inverse = 1 / tl.sum(first, 1)
        tl.store(sums + 2 * place, tl.sum(second, 1) * inverse)
        tl.store(sums + 2 * place + 1, inverse)
    else:
        tl.store(first_output + place * dim + tl.program_id(1), 2 * tl.sum(second, 1) / n)
        tl.store(second_output + place * dim + tl.program_id(1), 2 * tl.sum(first, 1) / n)


def _launch(task: str, queries: Tensor, targets: Tensor, m: int, *tensors: Any) -> None:
    (n_clouds, n_queries, dim), (n_rows, n_columns) = queries.shape, _TILES[task]
    programs = n_clouds * m * triton.cdiv(n_queries, n_rows), dim if task == "gradients" else 1
    pairs_kernel[programs](
        *(queries, targets, *tensors, n_queries, targets.shape[1], m),
        *(task, dim, n_rows, n_columns * 4 // tensors[0].element_size()),
        enable_fp_fusion=True,
    )


def nearest(queries: Tensor, targets: Tensor) -> tuple[Tensor]:
    """Return the row ``(B, n)`` of each query's nearest target."""
    rows = queries.new_empty(queries.shape[:2], dtype=torch.int64)
    _launch("nearest", queries, targets, 1, queries, None, rows, None)
    return (rows,)


def estimate(clouds: Tensor, vectors: Tensor, pull: bool) -> tuple[Tensor, ...]:
    """Be the `DeviceForm.kernel` of the paper's estimator."""
    sums = vectors.new_empty((*vectors.shape[:3], 2))
    gradients = vectors.new_empty((2, *vectors.shape)).unbind() if pull else ()
    _launch("scores", clouds, clouds, vectors.shape[1], vectors, sums, None, None)
    if pull:
        _launch("gradients", clouds, clouds, vectors.shape[1], vectors, sums, *gradients)
    return sums[..., 0].square().mean(2), *gradients
