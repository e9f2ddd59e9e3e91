"""Check the inputs of differentiable functions without waiting for a device.

On the CPU, NaN and infinity are refused by name. Elsewhere, looking for them would make the host
wait, so they pass through to the result as in torch. Estimators and solvers use the strict checks
of `pointcloud_manifold._validation` instead.
"""

from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._validation import as_real, as_tensor, check_cloud_shape
from pointcloud_manifold.ops.runtime.operators import torch_op

_refuse_non_finite = torch_op()(as_tensor)


def as_input(value: Any, name: str) -> Tensor:
    """Return `value` as a float32 or float64 tensor, which is finite if it is on the CPU."""
    tensor = as_real(value, name)
    if tensor.is_cpu and not torch.compiler.is_compiling():
        _refuse_non_finite(tensor.detach(), name)
    return tensor


def as_input_cloud(value: Any, name: str) -> Tensor:
    """Return `value` as `as_input` does, if it has the shape ``(..., n, D)`` of clouds."""
    cloud = as_input(value, name)
    check_cloud_shape(tuple(cloud.shape), name)
    return cloud
