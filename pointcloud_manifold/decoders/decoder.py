"""The wrapper through which the geometry and the regularizer call a user's decoder."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pointcloud_manifold.decoders import draws, jacobian
from pointcloud_manifold.decoders.context import select_rows
from pointcloud_manifold.decoders.evaluation import (
    EvaluationMode,
    FrozenParameters,
    KeepActivations,
    Statistics,
    call_copy,
)
from pointcloud_manifold.decoders.forward_mode import QuickForwardMode
from pointcloud_manifold.decoders.precision import FullPrecision, rounded_functions
from pointcloud_manifold.ops.runtime import dispatch

#: From this many directions at each code, `push_many` is faster than decoding once for each.
MANY_DIRECTIONS = 8
#: Serializes the use of forward mode, of which torch has one level for the whole process.
_FORWARD_MODE_LOCK = threading.RLock()
#: Activation checkpoints install hooks on saved tensors. We detect them by forbidding such hooks,
#: which makes torch raise an error with this message.
_CHECKPOINT_MESSAGE = "the decoder hooks its saved tensors"


@dataclass(eq=False)
class Decoder:
    """Calls and differentiates `function`, which maps codes ``(B, dim)`` to clouds ``(B, n, D)``.

    It runs in evaluation mode and without autocast, and is never changed. Codes may have any dtype
    and device; clouds come back as the decoder makes them. No call waits for a device.

    The fields from `tensors` on say which precautions the decoder needs. The defaults are right but
    slow, so `probing.probed_decoder` sets them for a decoder that will be called many times.
    """

    function: Callable[..., Tensor]
    dim: int
    #: The shape ``(n, D)`` that the clouds must have, if it is known.
    shape: tuple[int, ...] = ()
    #: Whether this is a training step: the weights get gradients, and TF32 is left as it is set.
    trainable: bool = False
    #: What batch normalization uses in place of its running statistics.
    statistics: Statistics | None = None
    #: The second argument of a conditional decoder.
    context: Any = None
    #: For each code of a call, its row in the context. The caller sets this before the call.
    context_rows: Any = None
    #: Decides the decoder's random draws.
    key: Tensor | int = 0
    #: The shape of each random draw for one code, measured at the first draw. An empty list means
    #: that the draws cannot be repeated across the batch, so each row gets values of its own.
    row_shapes: list[draws.Shape] | None = None

    #: For a plain function, its parameters, or a tensor of the dtype and device that it takes.
    tensors: tuple[Tensor, ...] = ()
    #: Whether it may call modules that `call_copy` cannot reach, as a plain function does.
    calls_other_modules: bool = True
    #: Whether it draws random numbers or applies dropout, even in evaluation mode.
    has_draws: bool = True
    has_convolutions: bool = True
    uses_checkpoints: bool = False
    #: Whether ``torch.vmap`` can take its second backward pass.
    supports_vmap: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise ValueError(f"decoder must be a torch module or function, got {self.function!r}")

    @property
    def module(self) -> nn.Module | None:
        """The module that the decoder is, or is a method of."""
        owner = self.function
        if not isinstance(owner, nn.Module):
            owner = getattr(owner, "__self__", owner)
        return owner if isinstance(owner, nn.Module) else None

    @property
    def eps(self) -> float:
        """The machine epsilon of the least precise dtype among the decoder's weights."""
        dtypes = {torch.float64, *(x.dtype for x in self._weights())}
        return max(torch.finfo(dtype).eps for dtype in dtypes)

    def _weights(self) -> Iterator[Tensor]:
        """Yield the decoder's floating-point tensors; codes are converted to match the first."""
        module = self.module
        own = () if module is None else itertools.chain(module.parameters(), module.buffers())
        return (x for x in itertools.chain(own, self.tensors) if x.is_floating_point())

    def convert(self, codes: Tensor) -> Tensor:
        """Return the codes in the decoder's dtype and on its device.

        They are always copied, since a decoder may work in place.
        """
        return codes.to(next(self._weights(), codes), copy=True)

    def __call__(self, codes: Tensor, higher_derivatives: bool = False) -> Tensor:
        """Return the clouds; they may hold NaN where the codes are outside the domain.

        With `higher_derivatives`, fused layers give way to ones that can be differentiated again.
        """
        if len(codes) == 1 and not self.trainable:  # A decoder may squeeze a batch of one.
            return self(codes.expand(2, -1), higher_derivatives)[:1]
        if torch.compiler.is_compiling() or self.uses_checkpoints:
            return self._decode(codes, higher_derivatives)
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks(_CHECKPOINT_MESSAGE):
                return self._decode(codes, higher_derivatives)
        except RuntimeError as error:
            if _CHECKPOINT_MESSAGE not in str(error):
                raise
        self.uses_checkpoints = True
        return self._decode(codes, higher_derivatives)

    def differ(self, clouds: Tensor, others: Tensor, rtol: float) -> Tensor:
        """Whether two decoded batches differ by more than rounding and `rtol` of their extent."""
        clouds, others = clouds.detach().nan_to_num(), others.detach().nan_to_num()
        extent = (clouds - clouds.mean((0, 1))).abs().amax()
        rounding = 30 * max(self.eps, torch.finfo(clouds.dtype).eps) * clouds.abs().amax()
        return (clouds - others).abs().amax() > rtol * extent + rounding

    def is_random(self, codes: Tensor) -> bool:
        """Whether the decoder makes draws that are not held. This waits for the device."""
        return bool(self.differ(self(codes), self(codes), rtol=1e-4)) or self.row_shapes == []

    def _decode(self, codes: Tensor, higher_derivatives: bool) -> Tensor:
        rows, fixed = self.convert(codes), not self.trainable
        # A torch function mode slows every operation and turns off our networks' fused kernels, so
        # each is entered only if it is needed.
        rounded = fixed and rounded_functions(rows, self.has_convolutions)
        evaluating = higher_derivatives or self.calls_other_modules or self.has_draws
        sampler = functools.partial(self._draw, codes)
        frozen = fixed and torch.is_grad_enabled()
        unused = contextlib.nullcontext()
        with (
            dispatch.no_autocast(),
            FullPrecision(rounded) if rounded else unused,
            FrozenParameters() if frozen and self.calls_other_modules else unused,
            EvaluationMode(self.statistics, sampler) if evaluating else unused,
            KeepActivations() if self.uses_checkpoints else unused,
        ):
            clouds = self._call(rows, self.context_rows, frozen)
        self._check_output(rows, clouds)
        return clouds

    def _call(self, codes: Tensor, context_rows: Any, frozen: bool) -> Any:
        if self.context is None:
            return call_copy(self.function, (codes,), frozen)
        context = select_rows(self.context, context_rows, codes)
        return call_copy(self.function, (codes, context), frozen)

    def _draw(self, codes: Tensor, position: int, like: Tensor) -> Tensor:
        """Return the values that replace the decoder's random draw at `position`."""
        if self.row_shapes is None:
            shapes = [self._shapes_of_draws(codes, n_codes) for n_codes in (2, 3)]
            self.row_shapes = draws.shapes_of_one_row(*shapes)
        return draws.held_values(self.key, self.row_shapes, position, like)

    def _shapes_of_draws(self, codes: Tensor, n_codes: int) -> list[draws.Shape]:
        """Return the shapes of the draws that the decoder makes for a batch of this size."""
        shapes, first = [], codes.new_zeros(n_codes, dtype=torch.int64)

        def record(position: int, like: Tensor) -> Tensor:
            shapes.append(tuple(like.shape))
            return draws.held_values(self.key, [], position, like)

        with EvaluationMode(None, record):
            self._call(self.convert(codes.detach()[first]), first, frozen=False)
        return shapes

    def _check_output(self, codes: Tensor, clouds: Tensor) -> None:
        found = tuple(clouds.shape) if isinstance(clouds, Tensor) else ()
        if len(found) != 3 or found != (len(codes), *(self.shape or found[1:])):
            expected = (len(codes), *self.shape) if self.shape else f"({len(codes)}, n_points, D)"
            hint = " (it looks transposed)" if found == (len(codes), *self.shape[::-1]) else ""
            raise ValueError(
                f"decoder must map codes of shape {tuple(codes.shape)} to clouds of shape "
                f"{expected}, got {found or type(clouds).__name__}{hint if self.shape else ''}"
            )
        if not self.trainable and clouds.dtype not in (torch.float32, torch.float64):
            raise ValueError(
                f"decoder must return float32 or float64 clouds, got {clouds.dtype}, "
                "which is too coarse to differentiate: use decoder.float()"
            )

    def push_forward(self, codes: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the clouds ``(B, n, D)`` and the images ``(B, m, n, D)`` of m latent vectors."""
        n_codes, m, _ = vectors.shape
        keep_graph = (
            torch.is_grad_enabled() if self.trainable else dispatch.needs_gradient(codes, vectors)
        )
        vectors = vectors.to(codes)
        if self.supports_vmap and m >= MANY_DIRECTIONS and not keep_graph:
            return self.push_many(codes.detach(), vectors.detach())
        rows, vectors = codes if m == 1 else codes.repeat_interleave(m, 0), vectors.flatten(0, 1)
        if torch.compiler.is_compiling():
            clouds, images = jacobian.by_transforms(self._unfused, rows, vectors)
        elif self.trainable:
            clouds, images = self._push_in_training(rows, vectors, keep_graph)
        else:
            clouds, images = jacobian.by_two_backward_passes(
                self._unfused, rows, vectors, keep_graph
            )
        if not keep_graph:
            clouds, images = clouds.detach(), images.detach()
        return clouds if m == 1 else clouds[::m], images.unflatten(0, (n_codes, m))

    def push_many(self, codes: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `push_forward` does, but without a graph, and decode each code only once."""
        if len(codes) > 1:
            return jacobian.by_batched_backward_passes(self._unfused, codes, vectors)
        # `__call__` would decode a single code twice anyway, so each copy gets half the directions.
        m = vectors.shape[1]
        halves = nn.functional.pad(vectors, (0, 0, 0, m % 2)).reshape(2, -1, self.dim)
        clouds, images = self.push_many(codes.repeat(2, 1), halves)
        return clouds[:1], images.flatten(0, 1)[None, :m]

    def _unfused(self, codes: Tensor) -> Tensor:
        return self(codes, higher_derivatives=True)

    def _push_in_training(
        self, codes: Tensor, vectors: Tensor, keep_graph: bool
    ) -> tuple[Tensor, Tensor]:
        """Use forward mode if the decoder's layers allow it, and else two backward passes."""
        # A function may call compiled code, which has no second derivative.
        with _FORWARD_MODE_LOCK, torch.compiler.set_stance("force_eager"):
            with contextlib.suppress(NotImplementedError), QuickForwardMode():
                return jacobian.by_forward_mode(self._unfused, codes, vectors)
            return jacobian.by_two_backward_passes(self._unfused, codes, vectors, keep_graph)
