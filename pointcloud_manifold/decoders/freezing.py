"""Hold a user's modules in evaluation mode for the length of a call, and put them back."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator

from torch import nn

#: Gives calls to users' modules their turns: these may switch settings of the whole process.
TURN = threading.RLock()
#: The calls that keep a flag switched off, by its owner's id. The last to leave puts it back.
_HOLDERS: dict[int, set[object]] = {}


def _modules_in(function: object, depth: int = 2) -> list[nn.Module]:
    """Return the modules that a callable is, is bound to, or names."""
    if isinstance(function, nn.Module):
        return [function]
    parts: list[object] = []
    if isinstance(function, functools.partial):
        parts = [function.func, *function.args, *function.keywords.values()]
    elif inspect.ismethod(function):
        parts = [function.__self__]
    elif inspect.isfunction(function):
        parts = [function.__globals__.get(name) for name in function.__code__.co_names]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The cell is empty.
                parts.append(cell.cell_contents)
    return [module for part in parts for module in _modules_in(part, depth - 1)] if depth else []


@contextlib.contextmanager
def frozen(function: Callable, gradients: bool = False) -> Iterator[dict[nn.Module, bool]]:
    """Do as `kept_frozen` does, while other threads wait for their `TURN`."""
    with TURN, kept_frozen(function, gradients) as modes:
        yield modes


@contextlib.contextmanager
def kept_frozen(function: Callable, gradients: bool = False) -> Iterator[dict[nn.Module, bool]]:
    """Put the modules of `function` in evaluation mode; only with `gradients` do they get any.

    Yields the modules with their former modes, in a mapping that grows as more are called.
    Threads may overlap in this context.
    """
    modes: dict[nn.Module, bool] = {}
    flags: list[tuple[object, str]] = []
    thread, call = threading.get_ident(), object()

    def switch_off(owner: object, flag: str) -> None:
        if getattr(owner, flag) or id(owner) in _HOLDERS:
            flags.append((owner, flag))
            _HOLDERS.setdefault(id(owner), set()).add(call)
            setattr(owner, flag, False)

    def freeze(root: nn.Module, _: object = None) -> None:
        if root not in modes and threading.get_ident() == thread:
            with TURN:
                for module in root.modules():
                    modes.setdefault(module, module.training)
                    switch_off(module, "training")
                for parameter in () if gradients else root.parameters():
                    switch_off(parameter, "requires_grad")

    def thaw() -> None:
        with TURN:
            for owner, flag in flags:
                if (holders := _HOLDERS.get(id(owner))) is not None:
                    holders.discard(call)
                    if not holders:
                        setattr(owner, flag, True)
                        del _HOLDERS[id(owner)]

    try:
        with contextlib.ExitStack() as hooks:
            for root in _modules_in(function):
                freeze(root)
            if not isinstance(function, nn.Module):  # Others show themselves by being called.
                hooks.enter_context(nn.modules.module.register_module_forward_pre_hook(freeze))
            yield modes
    finally:
        try:
            thaw()
        except KeyboardInterrupt:
            thaw()
            raise
