"""Bring the inputs of differentiable functions in without waiting for a device.

On the CPU, NaN and infinity are refused by name. Elsewhere, looking for them would make the host
wait, so they pass through to the result as in torch. Estimators and solvers use the strict checks
of `pointcloud_manifold._validation` instead.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._validation import as_real, as_tensor, check_cloud_shape
from pointcloud_manifold.ops.runtime.operators import torch_op

_refuse_non_finite = torch_op()(as_tensor)

#: A CUDA graph replays reads of fixed addresses, so the constants that it captured must stay alive.
_captured: dict[int, Tensor] = {}


def is_readable(tensor: Tensor) -> bool:
    """Whether a check may look at the values of `tensor`, without waiting or breaking a graph."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def as_input(value: Any, name: str) -> Tensor:
    """Return `value` as a float32 or float64 tensor, which is finite if it `is_readable`."""
    tensor = as_real(value, name)
    if is_readable(tensor):
        _refuse_non_finite(tensor, name)
    return tensor


def as_input_cloud(value: Any, name: str) -> Tensor:
    """Return `value` as `as_input` does, if it has the shape ``(..., n, D)`` of clouds."""
    cloud = as_input(value, name)
    check_cloud_shape(tuple(cloud.shape), name)
    return cloud


def constant_on(tensor: Tensor, device: torch.device) -> Tensor:
    """Return a small tensor on `device`, copying the same values from the host only once.

    A CUDA graph cannot hold a copy from ordinary host memory, but it can hold this after one call
    to warm up. Use it inside a `torch_op`, and do not write to the result.
    """
    if tensor.device == device:
        return tensor
    # Fake tensors have storage on the meta device, and no values to remember.
    if tensor.requires_grad or tensor.untyped_storage().device.type != "cpu":
        return tensor.to(device, non_blocking=device.type == "cuda")
    copy = _copy(tensor.numpy().tobytes(), tensor.dtype, device)
    if copy.is_cuda and torch.cuda.is_current_stream_capturing():
        _captured[id(copy)] = copy
    return copy.view(tensor.shape)


@functools.lru_cache(maxsize=32)
def _copy(values: bytes, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # Later calls may need to save it for a backward pass.
        tensor = torch.frombuffer(bytearray(values), dtype=dtype)
        return tensor.to(device, non_blocking=device.type == "cuda")
