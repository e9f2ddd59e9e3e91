"""Whether a kernel can stand in for torch's operations without anyone noticing."""

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from pointcloud_manifold.ops.runtime import dispatch


def is_traced() -> bool:
    """Whether torch is compiling, exporting or tracing this call, to run it on other input."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def are_plain(*tensors: Tensor) -> bool:
    """Whether these are floats of one dtype on the CPU, which nothing traces or transforms."""
    if is_traced() or torch.is_autocast_enabled("cpu") or torch._C._len_torch_dispatch_stack():
        return False
    if torch._C._are_functorch_transforms_active() or torch.overrides.has_torch_function(tensors):
        return False
    return {x.dtype for x in tensors} in ({torch.float32}, {torch.float64}) and all(
        # A batch of gradients has no storage.
        dispatch.uses_numba(x) and torch._C._has_storage(x) and unpack_dual(x).tangent is None
        for x in tensors
    )
