"""Keep TF32 out of a decoder's products, without touching torch's process-wide settings.

On GPUs torch rounds the inputs of float32 convolutions to 10 bits by default, and those of matrix
products if the user allows it. Paths are measured by differences between nearby clouds, which that
rounding ruins. Float64 products are never rounded, and nor are their backward passes.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pointcloud_manifold.decoders.context import map_leaves
from pointcloud_manifold.ops.runtime import dispatch

# fmt: off
CONVOLUTIONS = frozenset({
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "convolution",
})
_PRODUCTS = frozenset({
    "addbmm", "addmm", "baddbmm", "bilinear", "bmm", "cdist", "einsum", "inner", "linalg_matmul",
    "linalg_multi_dot", "linear", "matmul", "mm", "multi_head_attention_forward",
    "scaled_dot_product_attention", "tensordot", "__matmul__", "__rmatmul__",
})
# fmt: on


def rounded_functions(codes: Tensor, has_convolutions: bool) -> frozenset[str]:
    """Return the names of the functions that torch would now compute in TF32 or bfloat16."""
    backends: Any = torch.backends
    settings = {backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision}
    names: frozenset[str] = frozenset() if settings <= {"ieee", "none"} else _PRODUCTS
    return names | CONVOLUTIONS if has_convolutions and _convolutions_are_rounded(codes) else names


def _convolutions_are_rounded(codes: Tensor) -> bool:
    backends: Any = torch.backends
    if not codes.is_cpu:
        return backends.cudnn.conv.fp32_precision == "tf32"
    # On the CPU, try one: that needs no synchronization, and is right for any backend.
    values = codes.new_full((2, 1, 16), 1 + 2**-20, dtype=torch.float32)
    return not functional.conv1d(values, values.new_ones((1, 1, 1))).equal(values)


class FullPrecision(TorchFunctionMode):
    """Compute the functions whose names are in `rounded` in float64, if they get float32."""

    def __init__(self, rounded: frozenset[str]) -> None:
        super().__init__()
        self._rounded = rounded

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "conv1d" and name in self._rounded and not kwargs and _is_pointwise(*args):
            # Most decoders use only pointwise convolutions. Written as matrix products they are not
            # rounded by default, and so avoid float64, which is slow on many GPUs.
            func, name = _pointwise_convolution, "linear"
        if name in self._rounded:
            return _in_float64(func, args, kwargs)
        return func(*args, **(kwargs or {}))


def _is_pointwise(input: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> bool:
    """Whether `conv1d` has a kernel of size 1, and the default stride, padding and groups."""
    return weight.shape[2] == 1 and options in ((), ((1,), (0,), (1,), 1))


def _pointwise_convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any
) -> Tensor:
    product = weight[:, :, 0].expand(*input.shape[:-2], -1, -1) @ input
    return product if bias is None else product + bias[:, None]


def _in_float64(func: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
    """Call `func` on float64 copies of its float32 arguments, and return float32 results."""
    widened = []

    def widen(value: Any) -> Any:
        if getattr(value, "dtype", None) != torch.float32:
            return value
        widened.append(value)
        return value.to(dispatch.widest_float(value.device))

    args, kwargs = map_leaves(widen, (args, kwargs or {}))
    result = func(*args, **kwargs)
    return map_leaves(lambda x: x if x is None else x.float(), result) if widened else result
