"""A user's decoder as a fixed function, whatever its dtype and mode."""

import contextlib
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from pointcloud_manifold.decoders.freezing import TURN, kept_frozen
from pointcloud_manifold.decoders.jacobian import (
    by_forward_mode,
    by_shared_passes,
    by_two_backward_passes,
)
from pointcloud_manifold.ops.runtime import dispatch

_N_PROBES = 12
#: From this many directions at each code, sharing passes among them is worth its overhead.
_MANY_DIRECTIONS = 8
#: Its attribute `decoder` is the one that this thread holds.
_HELD = threading.local()


class Decoder:
    """Calls `function`, which maps codes ``(B, dim)`` to clouds ``(B, *shape)``.

    Codes may have any dtype and device; clouds come back as the decoder makes them.
    """

    forward_mode = _shares_passes = False

    def __init__(self, function: Callable[[Tensor], Tensor], dim: int, shape: tuple[int, ...]):
        if not callable(function):
            raise ValueError(f"decoder must be a torch module or function, got {function!r}")
        self.function, self.dim, self.shape = function, dim, shape
        with torch.inference_mode(False), torch.enable_grad():
            self._tensors = self._find_tensors()
            self._check_is_a_function()
            self._choose_mode()
            self._shares_passes = dim >= _MANY_DIRECTIONS and self._can_share_passes()

    @property
    def eps(self) -> float:
        """The rounding error of the coarsest numbers that the decoder is known to compute with."""
        return max(torch.finfo(dtype).eps for dtype in {x.dtype for x in self._tensors})

    def held(self) -> contextlib.AbstractContextManager[None]:
        """Keep the decoder frozen: for a run of calls, or a backward pass that runs it again."""
        return contextlib.nullcontext() if getattr(_HELD, "decoder", None) is self else self._hold()

    @contextlib.contextmanager
    def _hold(self) -> Iterator[None]:
        outer = getattr(_HELD, "decoder", None)
        with kept_frozen(self.function), dispatch.no_autocast():
            try:
                _HELD.decoder = self
                yield
            finally:
                _HELD.decoder = outer

    def __call__(self, codes: Tensor) -> Tensor:
        """Return the clouds; they may hold NaN where the codes are outside the domain."""
        with self.held(), TURN:
            # The copy is for decoders that work in place; the twin, for those that squeeze.
            rows = codes.expand(2, -1) if len(codes) == 1 else codes
            clouds = self.function(rows.to(self._tensors[0], copy=True))
        expected = (len(rows), *self.shape)
        if not isinstance(clouds, Tensor) or clouds.shape != expected:
            found = tuple(clouds.shape) if isinstance(clouds, Tensor) else type(clouds).__name__
            hint = " (it looks transposed)" if found == (len(rows), *self.shape[::-1]) else ""
            raise ValueError(
                f"decoder must map codes of shape {tuple(rows.shape)} to clouds of shape "
                f"{expected}, got {found}{hint}"
            )
        if clouds.dtype not in (torch.float32, torch.float64):
            raise ValueError(
                f"decoder must return float32 or float64 clouds, got {clouds.dtype}, "
                "which is too coarse to differentiate: use decoder.float()"
            )
        return clouds[:1] if len(codes) == 1 else clouds

    def push_forward(self, codes: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the clouds ``(B, n, D)`` and the images ``(B, m, n, D)`` of m latent vectors."""
        wanted = dispatch.needs_gradient(codes, vectors)
        n_codes, m, _ = vectors.shape
        if self._shares_passes and m >= _MANY_DIRECTIONS and not wanted:
            return self._push_many(codes.detach(), vectors.detach().to(codes))
        copies, directions = codes.repeat_interleave(m, 0), vectors.flatten(0, 1).to(codes)
        with self._differentiating():
            if self.forward_mode:
                clouds, images = by_forward_mode(self, copies, directions)
                if wanted and not codes.requires_grad:  # Then one plain backward pass will do.
                    moved = self(copies + (directions - directions.detach()))
                    clouds, images = clouds.detach(), images.detach() + (moved - moved.detach())
            else:
                clouds, images = by_two_backward_passes(self, copies, directions, wanted)
        if not wanted:
            clouds, images = clouds.detach(), images.detach()
        return clouds[::m], images.unflatten(0, (n_codes, m))

    def _push_many(self, codes: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        if len(codes) > 1:
            with self._differentiating():
                return by_shared_passes(self, codes, vectors)
        # A lone code is decoded twice in any case, so its twin takes half of the directions.
        m = vectors.shape[1]
        halves = nn.functional.pad(vectors, (0, 0, 0, m % 2)).reshape(2, -1, self.dim)
        clouds, images = self._push_many(codes.repeat(2, 1), halves)
        return clouds[:1], images.flatten(0, 1)[None, :m]

    @contextlib.contextmanager
    def _differentiating(self) -> Iterator[None]:
        # The fused attention kernels have no second derivative.
        with self.held(), TURN, sdpa_kernel(SDPBackend.MATH), torch.enable_grad():
            yield

    def _probe(self) -> Tensor:
        values = torch.linspace(0.05, 0.3, _N_PROBES * self.dim, dtype=torch.float64, device="cpu")
        return values.view(_N_PROBES, self.dim)

    def _find_tensors(self) -> list[Tensor]:
        """Return tensors of the decoder's precisions; the first is of the kind that it takes.

        They are its own parameters if it has any, so that a later ``.to()`` is followed.
        """
        for dtype in (torch.float64, torch.float32):
            called: dict[nn.Module, None] = {}
            with (
                self.held(),
                TURN,
                nn.modules.module.register_module_forward_pre_hook(
                    lambda module, _, called=called: called.setdefault(module)
                ),
                contextlib.suppress(RuntimeError, IndexError, ValueError),  # It is reported later.
            ):
                worked = False
                self.function(self._probe().to(dtype))
                worked = True
            modules = [self.function] if isinstance(self.function, nn.Module) else list(called)
            tensors = itertools.chain(
                *(x.parameters() for x in modules), *(x.buffers() for x in modules)
            )
            if found := [tensor for tensor in tensors if tensor.is_floating_point()]:
                return found
            if worked:
                break
        return [torch.empty(0, dtype=dtype, device="cpu")]

    def _check_is_a_function(self) -> None:
        codes = self._probe().requires_grad_()
        try:
            clouds, again = self(codes), self(codes[:-3])
        except (RuntimeError, IndexError) as error:
            raise ValueError(
                f"decoder failed on codes of shape {tuple(codes.shape)}; "
                f"is its latent dimension {self.dim}? It said: {error}"
            ) from error
        if not clouds.requires_grad:
            raise ValueError("decoder must be differentiable, but its output has no gradient")
        clouds, again = clouds.detach().nan_to_num()[:-3], again.detach().nan_to_num()
        size = (clouds - clouds.mean((0, 1))).abs().max()
        if (clouds - again).abs().max() > 2e-3 * size + 30 * self.eps * clouds.abs().max():
            raise ValueError(
                "decoder must give the same cloud for the same code, but it is random or depends "
                "on the rest of the batch; if it has a training mode, call its .eval()"
            )

    def _choose_mode(self) -> None:
        """Take products by two backward passes, as most layers allow, or else in forward mode."""
        codes = self._probe()[:2]
        for self.forward_mode in (False, True):
            try:
                self.push_forward(codes, codes[:, None])
            except (RuntimeError, NotImplementedError) as error:
                failure = error
            else:
                return
        raise ValueError(
            f"decoder must have a second backward pass or a forward-mode derivative: {failure}"
        ) from failure

    def _can_share_passes(self) -> bool:
        """Tell whether ``torch.vmap`` takes all of the second backward pass without a warning."""
        with self._differentiating(), warnings.catch_warnings(action="error"):
            try:
                by_shared_passes(self, self._probe()[:2], self._probe()[:4].view(2, 2, -1))
            except (RuntimeError, NotImplementedError, Warning):
                return False
        return not self.forward_mode
