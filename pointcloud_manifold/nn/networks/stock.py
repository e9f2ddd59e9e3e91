"""Whether a fused kernel may compute a layer's output from its weights, without calling it.

torch has no public way to ask whether a module has hooks. This is the only file that reads the
private attributes, and ``tests/nn/test_torch_tools.py`` fails if torch changes them.
"""

from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def is_stock(layer: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether `layer` is an unmodified `kind`: not replaced, quantized, pruned or hooked."""
    if type(layer) is not kind or "forward" in vars(layer):
        return False
    return not any(getattr(layer, x) or getattr(nn.modules.module, f"_global{x}") for x in _HOOKS)
