"""A few rows times a large matrix of weights."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pointcloud_manifold.ops.layers import _skinny_numba
from pointcloud_manifold.ops.runtime import threads
from pointcloud_manifold.ops.runtime.eager import are_plain, is_traced

#: The kernel beats BLAS for so many rows, and from so many weights on.
_MIN_ROWS, _MAX_ROWS, _MIN_WEIGHTS = 4, 16, 2**21
#: The kernel writes columns in multiples of this.
_COLUMNS = 16
#: Rows of the weights that are read side by side, where they are summed over.
_STREAMS = 8


def skinny_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return ``linear(rows, weight, bias)``, with all its derivatives.

    On processors with AVX2 but no wider registers, a kernel serves a batch of a few `rows`.
    """
    if is_traced() or not (_suits(rows, weight) and are_plain(rows, weight)):
        return functional.linear(rows, weight, bias)
    products = _Skinny.apply(rows.reshape(-1, weight.shape[1]), weight)
    products = products.view(*rows.shape[:-1], len(weight))
    return products if bias is None else products + bias


def _suits(rows: Tensor, weight: Tensor) -> bool:
    return (
        weight.numel() >= _MIN_WEIGHTS
        and _MIN_ROWS <= rows.shape[:-1].numel() <= _MAX_ROWS
        and weight.shape[1:] == rows.shape[-1:]
        and weight.shape[1] % _COLUMNS == 0
        and weight.is_contiguous()
        and torch.backends.cpu.get_cpu_capability() == "AVX2"
    )


def _product(left: Tensor, right: Tensor, by_rows: bool) -> Tensor:
    """Return ``left @ right``. The weights are `left` if `by_rows`, and otherwise `right`."""
    out = left.new_empty((len(left), right.shape[1]))
    arrays = [x.detach().contiguous().numpy() for x in (left, right, out)]
    n_rows, n_columns = out.shape

    def task(start: int, stop: int) -> None:
        if by_rows:
            _skinny_numba.multiply(*arrays, len(right), start, stop, 0, n_columns)
        else:
            _skinny_numba.multiply(*arrays, _STREAMS, 0, n_rows, start * _COLUMNS, stop * _COLUMNS)

    n_jobs = n_rows if by_rows else n_columns // _COLUMNS
    threads.parallel_for(task, n_jobs, seconds=2e-11 * out.numel() * len(right))
    return out


class _Skinny(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows, weight)
        columns = functional.pad(rows.T, (0, -len(rows) % _COLUMNS))
        products = _product(weight, columns, by_rows=True)[:, : len(rows)].T
        return products.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        of_rows = None
        if ctx.needs_input_grad[0]:
            quick = are_plain(gradient) and not torch.is_grad_enabled()
            of_rows = _product(gradient, weight, by_rows=False) if quick else gradient @ weight
        return of_rows, gradient.T @ rows if ctx.needs_input_grad[1] else None
