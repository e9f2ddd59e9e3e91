"""Which implementation serves a tensor, and in what precision.

Numba serves the CPU, and Triton serves CUDA. Plain torch serves every other device, and CUDA when
Triton is missing, switched off or found faulty.
"""

import contextlib
import functools
import importlib.util
import pkgutil
import warnings
from collections.abc import Callable, Iterator
from contextvars import ContextVar

import torch
from torch import Tensor

from pointcloud_manifold._validation import check_flag

type Kernel = Callable[..., tuple[Tensor, ...]]

_wants_triton = ContextVar("wants_triton", default=True)
#: The variants of Triton kernels that passed their check, and the devices where one failed.
_checked: set[tuple] = set()
_faulty: set[torch.device] = set()
#: The clouds of the check have more points than a kernel takes at a time, so that its loops repeat.
#: They fill a cube with this diagonal, so that they have near neighbours in any dimension.
_CHECK_POINTS, _CHECK_DIAGONAL = 70, 10


def uses_numba(tensor: Tensor) -> bool:
    """Whether the Numba kernels serve `tensor`."""
    return tensor.device.type == "cpu"


def may_wait(tensor: Tensor) -> bool:
    """Whether the choice of a lattice may depend on values. Reading them would stall a GPU."""
    return tensor.device.type == "cpu"


def uses_triton(tensor: Tensor) -> bool:
    """Whether the Triton kernels serve `tensor`. A fake tensor has no data for them."""
    if not (tensor.is_cuda and _wants_triton.get() and _has_triton()):
        return False
    # The kernels add atomically, in no fixed order.
    in_any_order = not torch.are_deterministic_algorithms_enabled()
    return in_any_order and tensor.untyped_storage().device.type == "cuda"


def run_triton(name: str, options: tuple, plain: Kernel, *tensors: Tensor) -> tuple[Tensor, ...]:
    """Return ``kernel(*tensors, *options)``, for the Triton kernel of this `name` within `ops`.

    ``plain(*tensors)`` computes the same in torch. Triton compiles a variant of the kernel for each
    dtype, dimension and choice of options. The first use of a variant compares the two on a small
    case. If that fails, a warning says so, and the device takes the torch path from then on.
    """
    device = tensors[0].device
    variant = name, options, device, *((x.dtype, x.shape[-1]) for x in tensors)

    def fused(*inputs: Tensor) -> tuple[Tensor, ...]:
        with torch.cuda.device_of(inputs[0]):
            kernel = pkgutil.resolve_name(f"pointcloud_manifold.ops.{name}")
            return kernel(*(x.detach().contiguous() for x in inputs), *options)

    if variant not in _checked and device not in _faulty:
        generator = torch.Generator().manual_seed(0)
        side = _CHECK_DIAGONAL / tensors[0].shape[-1] ** 0.5
        shapes = [(*[2] * (x.ndim - 2), _CHECK_POINTS, x.shape[-1]) for x in tensors]
        draws = (side * torch.rand(shape, generator=generator, device="cpu") for shape in shapes)
        small = [draw.to(x) for draw, x in zip(draws, tensors, strict=True)]
        expected = plain(*small)
        try:
            for ours, theirs in zip(fused(*small), expected, strict=True):
                torch.testing.assert_close(
                    ours, theirs, rtol=0, atol=1e-3 * theirs.abs().max().item()
                )
            _checked.add(variant)
        except Exception as error:  # Triton and the C compiler that it calls raise many kinds.
            _faulty.add(device)
            warnings.warn(
                f"the Triton kernel {name} failed its check on {device}, so that device now takes "
                f"the slower torch path. {type(error).__name__}: {error}",
                RuntimeWarning,
                stacklevel=2,
            )
    return (plain if device in _faulty else fused)(*tensors)


@functools.cache
def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


@contextlib.contextmanager
def use_triton(enabled: bool = True) -> Iterator[None]:
    """Choose between the Triton kernels and plain torch for CUDA tensors, in this block and thread.

    The kernels are the default wherever Triton is installed. They serve the metric, the Hellinger
    distance and the search for nearest neighbours. A backward pass takes the path that its value
    took. Other devices are not affected.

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
