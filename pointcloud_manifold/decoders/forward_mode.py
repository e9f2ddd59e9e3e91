"""Forward-mode derivatives for the layers that most decoders are made of.

Forward mode takes half the time of two backward passes. But torch cannot take the gradient of all
its forward-mode formulas, and it reports that only later, in the user's backward pass. So only
operations that are known to work are let through.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import make_dual, unpack_dual
from torch.overrides import TorchFunctionMode

# fmt: off
_ALLOWED = frozenset({
    "add", "addcmul", "addmm", "baddbmm", "bmm", "cat", "clone", "contiguous", "conv1d", "conv2d",
    "cos", "div", "dropout", "einsum", "elu", "flatten", "gelu", "group_norm", "leaky_relu",
    "leaky_relu_", "linear", "matmul", "mean", "mul", "neg", "pow", "relu", "relu_", "repeat",
    "reshape", "rsqrt", "sigmoid", "silu", "sin", "softplus", "square", "stack", "sub", "sum",
    "tanh", "to", "_make_dual", "_unpack_dual", "__rsub__",
    # These only rearrange a tensor. Properties such as `mT` are all named `__get__`.
    "broadcast_to", "chunk", "expand", "expand_as", "movedim", "narrow", "permute", "reshape_as",
    "select", "split", "squeeze", "swapaxes", "t", "transpose", "unbind", "unflatten", "unsqueeze",
    "view", "view_as", "__get__", "__getitem__",
})
# fmt: on


class QuickForwardMode(TorchFunctionMode):
    """Raise NotImplementedError if a tangent passes through an operation that is not allowed."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        is_linear = func is torch.nn.functional.linear and not kwargs
        if is_linear and _has_tangent(args[0]) and not any(map(_has_tangent, args[1:])):
            return _linear(*args)
        result, name = func(*args, **(kwargs or {})), getattr(func, "__name__", "")
        if name not in _ALLOWED:
            # Assignment changes its first argument; other work in place returns that argument.
            outputs = args[:1] if name == "__setitem__" else result
            if any(map(_has_tangent, outputs if isinstance(outputs, tuple | list) else [outputs])):
                raise NotImplementedError(name)
        return result


def _has_tangent(value: Any) -> bool:
    """Whether `value` carries a forward-mode derivative."""
    return isinstance(value, Tensor) and unpack_dual(value).tangent is not None


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Differentiate a linear layer by its input alone, without torch's terms for its weights."""
    linear, (values, tangents) = torch.nn.functional.linear, tuple[Any, ...](unpack_dual(rows))
    if not rows.is_cpu or weight.ndim != 2 or weight.numel() < 2 * values.numel():
        return make_dual(linear(values, weight, bias), linear(tangents, weight))
    # On the CPU, a large layer spends its time reading its weights and writing their gradient, so
    # values and tangents share one product. Other devices are faster with fewer operations.
    # `linear` would give the weights' gradient as a transposed view, to which autograd cannot add
    # the reconstruction's gradient in place.
    both = (weight @ torch.stack([values, tangents]).flatten(0, -2).T).T.contiguous()
    values, tangents = (x.view(*rows.shape[:-1], -1) for x in both.chunk(2))
    # The copies let the next layer work in place.
    return make_dual(values.clone() if bias is None else values + bias, tangents.clone())
