"""Whether a layer's call may be skipped for quicker arithmetic on its weights."""

from torch import nn

from pointcloud_manifold.ops.runtime.eager import is_traced

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_stock(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `layer` is torch's own `kind`: not replaced, quantized, pruned or watched."""
    if is_traced() or type(layer) is not kind or "forward" in vars(layer):
        return False
    return not any(getattr(layer, x) or getattr(nn.modules.module, f"_global{x}") for x in _HOOKS)
