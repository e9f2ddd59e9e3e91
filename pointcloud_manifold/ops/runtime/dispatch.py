"""Which implementation serves a tensor, and in what precision."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from pointcloud_manifold._validation import check_flag

#: Whether CUDA tensors take the Triton kernels outside of `use_triton`, if Triton is installed.
TRITON_BY_DEFAULT = False
_TRITON_DEVICE = "cuda"
_wants_triton = ContextVar("wants_triton", default=TRITON_BY_DEFAULT)

_P = ParamSpec("_P")
_R = TypeVar("_R")


def uses_numba(tensor: Tensor) -> bool:
    """Whether the Numba kernels serve `tensor`."""
    return tensor.device.type == "cpu"


def uses_triton(tensor: Tensor) -> bool:
    """Whether the Triton kernels serve `tensor`. Plain torch serves what neither kind does."""
    return tensor.device.type == _TRITON_DEVICE and _wants_triton.get() and _has_triton()


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@contextlib.contextmanager
def use_triton(enabled: bool = True) -> Iterator[None]:
    """Send CUDA tensors through the Triton kernels, in this block and this thread.

    The kernels serve the metric's lattice and the search for nearest neighbours. Derivatives take
    the path that their value took, whenever they are asked for. Other devices are not affected.

    Parameters
    ----------
    enabled : bool
        False selects plain torch instead.

    Raises
    ------
    ImportError
        If `enabled` is true and Triton is not installed.

    Examples
    --------
    >>> import torch
    >>> import pointcloud_manifold as pcm
    >>> device = "cuda" if torch.cuda.is_available() else "cpu"
    >>> a, b = torch.zeros(1, 3, device=device), torch.ones(1, 3, device=device)
    >>> with pcm.use_triton(False):
    ...     float(pcm.distances.chamfer(a, b))
    6.0
    """
    enabled = check_flag(enabled, "enabled")
    if enabled and not _has_triton():
        raise ImportError("use_triton needs the package triton: pip install triton")
    token = _wants_triton.set(enabled)
    try:
        yield
    finally:
        _wants_triton.reset(token)


def uncompiled[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make ``torch.compile`` step around `function`: it fails on tracing into Numba."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        # Disabling imports the compiler, which takes seconds. Without it, nothing is compiling.
        loaded = "torch._dynamo" in sys.modules
        return (torch.compiler.disable(function) if loaded else function)(*args, **kwargs)

    # The compiler counts recompilations by code object, and warns after a few.
    run.__code__ = run.__code__.replace(co_name=function.__name__)  # type: ignore[attr-defined]
    return run


def needs_gradient(*tensors: Tensor) -> bool:
    """Whether a result computed from `tensors` will have a graph."""
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def from_host(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `tensor` on `device`. CUDA buffers a copy from the host, so it is not waited for."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64 wherever the device has it."""
    return torch.float32 if device.type == "mps" else torch.float64


@contextlib.contextmanager
def no_autocast() -> Iterator[None]:
    """Switch autocast off on all devices, for this thread."""
    with contextlib.ExitStack() as stack:
        for kind in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
