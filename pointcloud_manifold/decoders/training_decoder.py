"""Differentiate a user's decoder in the middle of training, and leave no trace on it."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from pointcloud_manifold._validation import as_cloud, as_tensor
from pointcloud_manifold.decoders.forward_mode import QuickForwardMode
from pointcloud_manifold.decoders.freezing import frozen
from pointcloud_manifold.decoders.jacobian import Function, by_forward_mode, by_two_backward_passes
from pointcloud_manifold.decoders.normalization import PlainNormalization
from pointcloud_manifold.ops.runtime import dispatch

_HOOKED = "the decoder hooks its saved tensors"


def unwrapped(decoder: Function) -> Function:
    """Return the decoder without DDP's wrapper, whose every call starts a round of messages."""
    if not callable(decoder):
        raise ValueError(f"decoder must be a torch module or function, got {decoder!r}")
    return decoder.module if isinstance(decoder, nn.parallel.DistributedDataParallel) else decoder


@contextlib.contextmanager
def evaluating(decoder: Function) -> Iterator[list[nn.Module]]:
    """Run `decoder` in evaluation mode, uncompiled and without autocast; yield its modules."""
    with contextlib.ExitStack() as stack:
        modules = stack.enter_context(frozen(decoder, gradients=True))
        stack.enter_context(dispatch.no_autocast())
        # Neither compiled graphs nor the fused attention kernels have second derivatives.
        stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield list(modules)


def push_forward(decoder: Function, codes: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the clouds ``(B, n, D)`` of codes ``(B, m)``, and the images of their directions.

    Both are float32 or float64, and differentiable in the codes and the decoder's weights.
    """
    with evaluating(decoder) as modules:
        decode = _checked(decoder, modules, codes)
        try:
            with QuickForwardMode(), torch.autograd.graph.disable_saved_tensors_hooks(_HOOKED):
                clouds, images = by_forward_mode(decode, codes, directions)
        except RuntimeError as error:
            if not isinstance(error, NotImplementedError) and _HOOKED not in str(error):
                raise
            clouds, images = _by_backward_passes(decode, codes, directions)
    return as_cloud(clouds, "the decoder's output"), as_tensor(images, "the decoder's derivative")


def decode_once(decoder: Function, codes: Tensor) -> Tensor:
    """Return the clouds of `codes` as :func:`push_forward` does, without any images."""
    with evaluating(decoder) as modules, PlainNormalization(), _KeepActivations():
        return _checked(decoder, modules, codes)(codes)


def _checked(decoder: Function, modules: list[nn.Module], codes: Tensor) -> Function:
    """Return `decoder`, taking codes of any dtype and with its output's shape checked."""
    weights = (x for module in modules for x in module.parameters() if x.is_floating_point())
    dtype = next(weights, codes).dtype

    def decode(rows: Tensor) -> Tensor:
        clouds = decoder(rows.to(dtype, copy=True))  # The copy is for work in place.
        if not isinstance(clouds, Tensor) or clouds.ndim != 3 or len(clouds) != len(rows):
            found = tuple(clouds.shape) if isinstance(clouds, Tensor) else type(clouds).__name__
            raise ValueError(
                f"decoder must map codes of shape {tuple(rows.shape)} to clouds of shape "
                f"({len(rows)}, n_points, D), got {found}"
            )
        return clouds

    return decode


def _by_backward_passes(
    decode: Function, codes: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    def without_checkpoints(rows: Tensor) -> Tensor:
        with _KeepActivations():
            return decode(rows)

    wanted = torch.is_grad_enabled()
    with torch.enable_grad():
        # A node of their own, on which no batch statistics depend.
        codes = codes.clone() if codes.requires_grad else codes.detach()
        try:
            clouds, images = by_two_backward_passes(without_checkpoints, codes, directions, wanted)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise ValueError(
                f"decoder must be twice differentiable: {error} (nor may it ignore its codes)"
            ) from error
    return clouds if wanted else clouds.detach(), images


class _KeepActivations(TorchFunctionMode):
    """Save activations past a checkpoint, which would compute them again in training mode."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return func(*args, **(kwargs or {}))
