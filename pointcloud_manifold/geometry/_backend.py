"""Convert between the arrays of geomstats' active backend and flat batches of tensors."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import geomstats.backend as gs
import torch
from torch import Tensor

from pointcloud_manifold._validation import as_shaped, flatten_batches
from pointcloud_manifold.ops.runtime import dispatch

#: An array of the active backend.
Array = Any


def to_backend(tensor: Tensor) -> Array:
    """Return `tensor` as an array of the active backend."""
    return tensor if gs.__name__.endswith("pytorch") else tensor.detach().cpu().numpy()[()]


def with_autograd[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """Run `method` outside autocast and inference mode, so that it can differentiate a decoder."""

    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        enabled = torch.is_grad_enabled()  # Leaving inference mode would switch gradients on.
        with torch.inference_mode(False), torch.set_grad_enabled(enabled), dispatch.no_autocast():
            return method(*args, **kwargs)

    return wrapper


@dataclass(frozen=True)
class Batch:
    """The batch shape and dtype of a call's arguments, which its results get back."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def restore(self, tensor: Tensor, shape: tuple[int, ...] | None = None) -> Array:
        """Return results ``(B, ...)`` as the caller's arrays, each of `shape` if that is given."""
        tensor = tensor.reshape((*self.shape, *(tensor.shape[1:] if shape is None else shape)))
        return to_backend(tensor.to(self.dtype) if tensor.is_floating_point() else tensor)


def flatten(shape: tuple[int, ...], /, **named: Array) -> tuple[Batch, list[Tensor]]:
    """Check and broadcast points or vectors of `shape` to tensors ``(B, prod(shape))``."""
    for name, value in named.items():
        if value is None:
            raise ValueError(f"{name} is needed: the metric differs from point to point")
    batch, tensors = flatten_batches(
        **{name: (as_shaped(value, name, shape), len(shape)) for name, value in named.items()}
    )
    tensors = [(x.clone() if x.is_inference() else x).flatten(1) for x in tensors]
    return Batch(batch, tensors[0].dtype), tensors


def widen(tensor: Tensor) -> Tensor:
    """Return `tensor` in the precision in which solvers keep their state."""
    return tensor.to(dispatch.widest_float(tensor.device))


def without_derivative(result: Tensor, arguments: Sequence[Tensor]) -> Tensor:
    """Return `result`, such that differentiating it fails rather than silently giving zero."""
    return _NoDerivative.apply(result, *arguments)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *arguments: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> NoReturn:
        raise NotImplementedError(
            "of the methods that solve geodesics, only dist and exp have a gradient"
        )
