"""Normalization layers from plain operations, whose derivatives of every order are right.

torch's fused ones hold their mean and variance fixed from the third derivative on, without a
word. The gradient of a Jacobian-vector product is such a derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class PlainNormalization(TorchFunctionMode):
    """Within this context, and on this thread, normalization is made of plain operations."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _PLAIN.get(func, func)(*args, **(kwargs or {}))


def _rescale(
    values: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    factor = (variance + eps).rsqrt()
    values = values * (factor if weight is None else factor * weight)
    return values if bias is None else values + bias


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    axes = tuple(range(-len(normalized_shape), 0))
    centred = input - input.mean(axes, keepdim=True)
    return _rescale(centred, centred.square().mean(axes, keepdim=True), weight, bias, eps)


def _rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    squares = input.square().mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    return _rescale(
        input, squares, weight, None, torch.finfo(input.dtype).eps if eps is None else eps
    )


def _channel_norm(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    shape = (-1,) + (1,) * (input.ndim - 2)
    weight, bias = (None if x is None else x.view(shape) for x in (weight, bias))
    if use_input_stats:
        return _layer_norm(input, input.shape[2:], weight, bias, eps)
    # This graph holds neither buffer, so a later training pass may update them.
    return _rescale(input - running_mean.view(shape), running_var.view(shape), weight, bias, eps)


def _batch_norm(
    input: Tensor, running_mean: Any, running_var: Any, *, training: bool = False, **options: Any
) -> Tensor:
    if training:
        raise ValueError(
            "decoder must decode each code on its own, but it normalizes over the batch even in "
            "evaluation mode: give its batch normalization running statistics"
        )
    return _channel_norm(input, running_mean, running_var, use_input_stats=False, **options)


_PLAIN: dict[Any, Callable[..., Tensor]] = {
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _channel_norm,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    torch.layer_norm: _layer_norm,
    torch.rms_norm: _rms_norm,
}
