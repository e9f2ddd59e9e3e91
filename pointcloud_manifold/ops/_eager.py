"""Whether a kernel can stand in for torch's operations without anyone noticing."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from pointcloud_manifold.ops import dispatch


def are_plain(*tensors: Tensor) -> bool:
    """Whether these are floats of one dtype on the CPU, which nothing traces or transforms."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.is_autocast_enabled("cpu"):
        return False
    if torch._C._are_functorch_transforms_active() or torch.overrides.has_torch_function(tensors):
        return False
    return {x.dtype for x in tensors} in ({torch.float32}, {torch.float64}) and all(
        # A batch of gradients has no storage.
        dispatch.uses_numba(x) and torch._C._has_storage(x) and unpack_dual(x).tangent is None
        for x in tensors
    )
