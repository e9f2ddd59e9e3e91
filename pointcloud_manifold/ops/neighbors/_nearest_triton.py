"""An exhaustive nearest-neighbour scan in Triton, which keeps the pairs in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

#: The pairs that a program compares in one step.
_BLOCK = {"n_queries": 64, "n_targets": 32}


@triton.jit
def scan_kernel(  # type: ignore[no-untyped-def]  # Triton reads the annotations
    queries,
    targets,
    nearest,
    n,
    m,
    dim,
    n_queries: tl.constexpr,
    n_targets: tl.constexpr,
):
    """Match a block of queries ``(B, D, n)`` to their cloud of targets ``(B, D, m)``."""
    n_blocks = (n + n_queries - 1) // n_queries
    cloud = (tl.program_id(0) // n_blocks).to(tl.int64)
    rows = tl.program_id(0) % n_blocks * n_queries + tl.arange(0, n_queries)
    lanes = tl.arange(0, n_targets)
    best = tl.full((n_queries, n_targets), float("inf"), queries.dtype.element_ty)
    found = tl.full((n_queries, n_targets), 0, tl.int32)
    for start in range(0, m, n_targets):
        # Lanes past the end of either cloud repeat its last point.
        columns = tl.minimum(start + lanes, m - 1)
        squared = tl.full((n_queries, n_targets), 0, queries.dtype.element_ty)
        for axis in range(dim):
            x = tl.load(queries + (cloud * dim + axis) * n + tl.minimum(rows, n - 1))
            y = tl.load(targets + (cloud * dim + axis) * m + columns)
            gaps = x[:, None] - y[None, :]
            squared += gaps * gaps
        found = tl.where(squared < best, columns[None, :], found)
        best = tl.minimum(squared, best)
    first = tl.min(tl.where(best == tl.min(best, 1)[:, None], found, m - 1), 1)
    tl.store(nearest + cloud * n + rows, first.to(tl.int64), mask=rows < n)


def scan(queries: Tensor, targets: Tensor) -> Tensor:
    """Return the row ``(B, n)`` of the nearest of `targets` ``(B, m, D)`` for each query."""
    n_clouds, n, dim = queries.shape
    nearest = queries.new_empty((n_clouds, n), dtype=torch.int64)
    columns = queries.mT.contiguous(), targets.mT.contiguous()
    programs = (n_clouds * triton.cdiv(n, _BLOCK["n_queries"]),)
    with torch.cuda.device_of(queries):
        scan_kernel[programs](*columns, nearest, n, targets.shape[1], dim, **_BLOCK)
    return nearest
