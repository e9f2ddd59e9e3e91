"""Try a decoder on a few codes, to learn how to call it, and refuse one that defines no metric."""

import contextlib
import functools
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pointcloud_manifold._validation import RandomState
from pointcloud_manifold.decoders import draws
from pointcloud_manifold.decoders.context import map_leaves
from pointcloud_manifold.decoders.decoder import MANY_DIRECTIONS, Decoder
from pointcloud_manifold.decoders.evaluation import EvaluationMode, call_copy
from pointcloud_manifold.decoders.jacobian import Function
from pointcloud_manifold.decoders.precision import CONVOLUTIONS
from pointcloud_manifold.decoders.random_numbers import make_key
from pointcloud_manifold.ops.runtime import dispatch

_N_CODES = 12
_ONE_CONDITION = (
    "A conditional decoder needs one condition for any number of codes, as in "
    "lambda z: decoder(z, c[:1].repeat_interleave(len(z), 0)); only the regularizer takes context="
)


def probed_decoder(
    function: Function, dim: int, shape: tuple[int, ...], random_state: RandomState = 0
) -> Decoder:
    """Return `function` as a fixed map from codes ``(B, dim)`` to clouds ``(B, *shape)``.

    `random_state` decides the one draw at which a decoder that samples its points is held.
    """
    decoder = Decoder(function, dim, shape, key=make_key(random_state))
    with torch.inference_mode(False), torch.enable_grad(), dispatch.no_autocast():
        codes = torch.linspace(0.05, 0.3, _N_CODES * dim, dtype=torch.float64, device="cpu")
        codes = codes.view(_N_CODES, dim)
        _record_a_call(decoder, codes)
        _check_is_a_function(decoder, codes.clone().requires_grad_())
        decoder.push_forward(codes[:2], codes[:2, None])  # Raise early if this cannot be done.
        if dim >= MANY_DIRECTIONS:
            # Where vmap has no rule for an operation, it warns and takes a slow loop. That counts
            # as a failure here.
            with (
                contextlib.suppress(RuntimeError, Warning),
                warnings.catch_warnings(action="error"),
            ):
                decoder.push_many(codes[:2], codes[:4].view(2, 2, dim))
                decoder.supports_vmap = True
    return decoder


class _Recorder(TorchFunctionMode):
    """Note which torch functions are called, and the parameters and devices that they meet."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()
        self.parameters: dict[Tensor, None] = {}
        self.device = torch.device("cpu")
        self.has_dropout = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        self.names.add(name)
        self.has_dropout |= "dropout" in name and bool(kwargs.get("training"))
        if func is not Tensor.detach:  # That is how `call_copy` freezes a module's own parameters.
            map_leaves(self._note, (args, kwargs))
        return func(*args, **kwargs)

    def _note(self, value: Any) -> Any:
        if isinstance(value, nn.Parameter) and value.is_floating_point():
            self.parameters[value] = None
        if isinstance(value, Tensor) and not value.is_cpu:
            self.device = value.device
        return value


def _record_a_call(decoder: Decoder, codes: Tensor) -> None:
    """Find the dtype and the device that the decoder takes, and which kinds of layers it has.

    A plain function's tensors can be found only by watching a call. The first attempt passes
    float64 codes on the CPU. If it fails, the next ones use the dtype and device of the parameters
    that it met, or else the device of the other tensors, in float64 and then in float32.
    """
    recorder = _Recorder()
    for dtype in (torch.float64, torch.float64, torch.float32):
        example = torch.empty(0, dtype=dtype, device=recorder.device)
        decoder.tensors = tuple(recorder.parameters) or (example,)
        rows = decoder.convert(codes)
        mode = EvaluationMode(None, functools.partial(draws.held_values, decoder.key, []))
        # If all attempts fail, `_check_is_a_function` reports the error.
        with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError), mode, recorder:
            call_copy(decoder.function, (rows,), frozen=True)
            break
    decoder.tensors = tuple(recorder.parameters) or (example,)
    decoder.calls_other_modules = bool(recorder.parameters) or decoder.module is None
    decoder.has_convolutions = not recorder.names.isdisjoint(CONVOLUTIONS)
    decoder.has_draws = mode.n_draws > 0 or recorder.has_dropout


def _check_is_a_function(decoder: Decoder, codes: Tensor) -> None:
    """Refuse a decoder unless each cloud is a differentiable function of its own code alone."""
    try:
        clouds, again = decoder(codes), decoder(codes[3:])
    except (RuntimeError, IndexError, TypeError) as error:
        raise ValueError(
            f"decoder failed on {decoder.convert(codes).type()} codes of shape "
            f"{tuple(codes.shape)}: {error}; is its latent dimension {decoder.dim}? "
            f"{_ONE_CONDITION}"
        ) from error
    if not clouds.requires_grad:
        raise ValueError("decoder must be differentiable, but its output has no gradient")
    if decoder.differ(clouds[3:], again, rtol=2e-3):
        raise ValueError(
            f"decoder must give the same cloud for the same code, but it is random. {draws.ADVICE}"
            if decoder.is_random(codes)
            else "decoder must give the same cloud for the same code, but it depends on the rest "
            f"of the batch or on the code's row. {_ONE_CONDITION}"
        )
