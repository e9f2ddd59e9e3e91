"""Normalization layers from plain operations, whose derivatives of every order are right.

From the third derivative on, torch's fused layers silently treat their mean and variance as
constants. The gradient of a Jacobian-vector product is such a derivative.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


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


def normalize_channels(
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize by the given statistics, or else by those of each instance's own channels.

    This is instance or batch normalization in evaluation mode, with the arguments of the former.
    """
    shape = (-1,) + (1,) * (input.ndim - 2)
    weight, bias = (None if x is None else x.view(shape) for x in (weight, bias))
    if running_mean is None:
        return _layer_norm(input, input.shape[2:], weight, bias, eps)
    # Autograd saves neither buffer here, so a later training pass may update them in place.
    return _rescale(input - running_mean.view(shape), running_var.view(shape), weight, bias, eps)


#: Torch's functions, and what to call in their place.
PLAIN_NORMALIZATIONS: dict[Any, Callable[..., Tensor]] = {
    functional.instance_norm: normalize_channels,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    torch.layer_norm: _layer_norm,
    torch.rms_norm: _rms_norm,
}
