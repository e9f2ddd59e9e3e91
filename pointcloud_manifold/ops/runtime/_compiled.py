"""What `torch_op` does under ``torch.compile``. Importing this loads the compiler.

All kernels and their derivatives share one custom operator. Its first argument is a `Call` written
as a Python literal, so a graph names what it runs and may be cached between processes.
"""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime.operators import Call, Function, apply_opaque


@functools.lru_cache(maxsize=256)
def _parse(text: str) -> Call:
    return Call(*ast.literal_eval(text))


# The tag keeps the operator out of the CUDA graphs that the compiler records by itself: some
# kernels read the device, and others keep constants, which must not live in a graph's memory pool.
@torch.library.custom_op(
    "pointcloud_manifold::kernel", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
def _operator(call: str, tensors: list[Tensor]) -> list[Tensor]:
    return _parse(call).run(tensors)


@_operator.register_fake
def _fake(call: str, tensors: list[Tensor]) -> list[Tensor]:
    return _parse(call).fake(tensors)


class _CallByOperator(Call):
    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return _operator(_literal((self.name, self.options, self.derivatives)), list(tensors))


def _literal(value: Any) -> str:
    """Return source code for `value`. A symbolic number is fixed at its present value."""
    if isinstance(value, tuple):
        return "(" + "".join(f"{_literal(item)}," for item in value) + ")"
    plain = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
    value = plain[type(value)](value) if type(value) in plain else value
    return "..." if value is ... else repr(value)


@torch.compiler.allow_in_graph  # The compiler's front end refuses a Function that has a jvp.
def in_graph(name: str, *args: Any) -> Any:
    """Call a kernel as one node of the graph."""
    return apply_opaque(_CallByOperator, name, args)


@torch.compiler.disable
def outside(function: Function, *args: Any) -> Any:
    """Break the graph, and call `function` uncompiled."""
    return function(*args)
