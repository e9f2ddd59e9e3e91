"""Run a user's decoder in evaluation mode without changing it, even for a moment.

Another thread may be training the same modules, so their flags cannot be switched and put back.
A module is therefore called through `call_copy`. The modules that a plain function calls
cannot be reached, so `EvaluationMode` changes the torch functions that they call instead. A torch
function mode affects only the thread that entered it.
"""

import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pointcloud_manifold.decoders.context import map_leaves
from pointcloud_manifold.decoders.draws import HELD
from pointcloud_manifold.decoders.normalization import PLAIN_NORMALIZATIONS, normalize_channels

#: Chooses a batch normalization's mean and variance. It gets the call's position in the decoder,
#: the input, the running mean and variance, and whether the layer asked for batch statistics.
type Statistics = Callable[[int, Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]
#: Gives the values of a random draw. It gets the draw's position in the decoder, and its tensor.
type Sampler = Callable[[int, Tensor], Tensor]

#: The GPU tests also run on images with an older torch. Its compiler cannot trace the copy, so
#: `EvaluationMode` does all the work there.
_COPY_IS_TRACEABLE = torch.__version__ >= "2.16"


def call_copy(function: Callable[..., Any], inputs: tuple, frozen: bool) -> Any:
    """Call a module, or its method, on a private copy in evaluation mode.

    The copy shares all tensors with the original. It is made anew for each call, and so follows a
    module that is trained further or moved. If `frozen`, a module's parameters get no gradient.
    Any other function is called as it is.
    """
    if not _COPY_IS_TRACEABLE and torch.compiler.is_compiling():
        return function(*inputs)
    return _evaluation_copy(function, {}, frozen)(*inputs)


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the module inside the wrappers of DDP and of ``torch.compile``."""
    is_wrapper = type(module).__name__ in ("DistributedDataParallel", "OptimizedModule")
    return unwrapped(next(module.children())) if is_wrapper else module


def _evaluation_copy(value: Any, copies: dict[nn.Module, nn.Module], frozen: bool) -> Any:
    """Return `value` with a copy in place of each module; `copies` holds those made so far."""
    if type(value) in (dict, OrderedDict):  # A module keeps its layers, tensors and hooks in these.
        return {key: _evaluation_copy(x, copies, frozen) for key, x in value.items()}
    if isinstance(value, types.MethodType) and isinstance(value.__self__, nn.Module):
        return value.__func__.__get__(_evaluation_copy(value.__self__, copies, frozen))
    if not isinstance(value, nn.Module):
        return _detach_parameter(value) if frozen else value
    # Calling DDP's wrapper would synchronize the ranks, and a compiled graph has no second
    # derivative.
    value = unwrapped(value)
    if value not in copies:
        # copy.copy would refuse parametrized modules. This state leaves out `Module.compile`.
        copies[value] = copy = object.__new__(type(value))
        state = _evaluation_copy(nn.Module.__getstate__(value), copies, frozen)
        copy.__dict__.update(state, training=False)
    return copies[value]


class EvaluationMode(TorchFunctionMode):
    """Make torch's layers act as in evaluation mode, with correct derivatives of every order.

    Dropout is off, and batch normalization updates nothing. It uses its running statistics, or
    those that `statistics` chooses. Normalization and attention avoid torch's fused kernels.
    Random draws get their values from `sampler`, unless they name a generator of their own.
    """

    def __init__(self, statistics: Statistics | None, sampler: Sampler) -> None:
        super().__init__()
        self._statistics, self._sampler = statistics, sampler
        self._n_norms = self.n_draws = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.batch_norm:
            return self._batch_norm(*args, **kwargs)
        if func in HELD and kwargs.get("generator") is None:
            options = {name: x for name, x in kwargs.items() if x is not None}
            return HELD[func](self._draw, *args, **options)
        if getattr(func, "__name__", "") == "unflatten":
            func = torch.unflatten  # The compiler of torch 2.11 cannot trace the method in a mode.
        return _REPLACEMENTS.get(func, func)(*args, **kwargs)

    def _draw(self, like: Tensor) -> Tensor:
        self.n_draws += 1
        return self._sampler(self.n_draws - 1, like)

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if running_mean is None or running_var is None:
            raise ValueError(
                "decoder must decode each code on its own, but it normalizes over the batch even "
                "in evaluation mode: give its batch normalization running statistics"
            )
        moments = running_mean, running_var
        if self._statistics is not None:
            moments = self._statistics(self._n_norms, input, *moments, training)
        self._n_norms += 1
        return normalize_channels(input, *moments, weight, bias, eps=eps)


def _no_dropout(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return input


def _hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """Compute it from a clamp, since torch's own has no second derivative."""
    return (input / 6 + 0.5).clamp(0, 1)


def _add_unless_counting(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Add in place, but not to an integer scalar, such as batch normalization's batch counter."""
    is_counter = tensor.ndim == 0 and tensor.dtype == torch.int64
    return tensor if is_counter else tensor.add_(*args, **kwargs)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    # The fused kernels have no second derivative. They accept at most four axes, so two more
    # select the plain formula. Torch's own switch for that would affect every thread.
    inputs = query[None, None], key[None, None], value[None, None]
    return functional.scaled_dot_product_attention(*inputs, attn_mask, 0.0, *args, **kwargs)[0, 0]


def _multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    # Asking for the attention weights selects the plain formula.
    options = {**kwargs, "training": False, "need_weights": True}
    return functional.multi_head_attention_forward(*args, **options)


def _refuse_synchronized_norm(*args: Any, **kwargs: Any) -> None:
    raise ValueError(
        "decoder must be a module if it holds a SyncBatchNorm in training mode, got a function"
    )


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    **PLAIN_NORMALIZATIONS,
    functional.dropout: _no_dropout,
    functional.dropout1d: _no_dropout,
    functional.dropout2d: _no_dropout,
    functional.dropout3d: _no_dropout,
    functional.alpha_dropout: _no_dropout,
    functional.feature_alpha_dropout: _no_dropout,
    functional.hardsigmoid: _hardsigmoid,
    functional.scaled_dot_product_attention: _attention,
    functional.multi_head_attention_forward: _multi_head_attention,
    Tensor.add_: _add_unless_counting,
    torch.batch_norm_stats: _refuse_synchronized_norm,
}


class KeepActivations(TorchFunctionMode):
    """Turn activation checkpoints off, by saving each operation's tensors as usual.

    A checkpoint would run its layers again during the backward pass, outside `EvaluationMode`.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return func(*args, **(kwargs or {}))


class FrozenParameters(TorchFunctionMode):
    """Detach every parameter that a torch function is given, so that it gets no gradient."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = map_leaves(_detach_parameter, (args, kwargs or {}))
        return func(*args, **kwargs)


def _detach_parameter(value: Any) -> Any:
    return value.detach() if isinstance(value, nn.Parameter) else value
