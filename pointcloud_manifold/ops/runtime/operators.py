"""The one way to expose a kernel to torch: the decorator `torch_op`.

A kernel is a function that torch cannot see into. It hands arrays to Numba or Triton, or it
branches on their values. `torch_op` lets it run in each of three settings:

* In an ordinary call it runs directly, and autograd records it as usual.
* Under ``torch.func`` or forward mode it runs inside `_Opaque`, an ``autograd.Function`` that
  shows it only plain tensors. Each derivative is another opaque function, which runs the kernel
  again and asks ordinary autograd. So a kernel needs no ``jvp`` or ``vmap`` rule of its own.
* Under ``torch.compile`` the same `_Opaque` calls it through a ``torch.library.custom_op``, which
  the compiler treats as one node. See `_compiled`.

A bare custom operator would not do. Its forward-mode derivative is silently zero, and its first
call imports the compiler, which takes seconds.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

type Function = Callable[..., Any]

#: The differentiable function and the fake implementation of each kernel, by its full name.
KERNELS: dict[str, tuple[Function, Function | None]] = {}


def torch_op(
    fake: Function | None = None,
    *,
    backward: Function | None = None,
    definition: Function | None = None,
) -> Callable[[Function], Function]:
    """Make a module-level function work under autograd, ``torch.func`` and ``torch.compile``.

    The function takes tensors and options, all by position and no tensor inside a container. It
    returns a tensor, or a tuple of several. It must be repeatable, since derivatives may run it
    again: draw random numbers outside it, or pass a seed.

    Without `backward`, its derivatives are whatever autograd records inside it. It may call other
    kernels. Pass detached tensors to a kernel that has no derivative, such as a search.

    Parameters
    ----------
    fake : callable, optional
        ``fake(*args)`` returns empty tensors like the results, from shapes alone. The options
        must then be numbers, strings, None or tuples of those. Without it they may be anything,
        and ``torch.compile`` breaks its graph, unless the call is inside another kernel.
    backward : callable, optional
        A hand-written first derivative. The function then returns ``(results, saved)``, where
        `saved` is a tuple of tensors, and its callers get only the results.
        ``backward(*cotangents, saved, *args)`` takes one cotangent for each result, and returns
        a tuple with the gradients of the leading arguments. In both functions, an argument's
        ``requires_grad`` says whether its gradient is wanted; if not, that may be None.
    definition : callable, optional
        ``definition(*args)`` gives the same results by differentiable operations, and may leave
        out trailing ones that have no derivative. Higher derivatives come from it. Without it,
        `backward` must itself be differentiable.
    """

    def decorate(function: Function) -> Function:
        name, direct = f"{function.__module__}:{function.__name__}", function
        if backward is not None:
            direct = functools.partial(_with_backward, function, backward, definition)
        KERNELS[name] = direct, fake

        @functools.wraps(function)
        def run(*args: Any) -> Any:
            if torch.compiler.is_compiling():
                from pointcloud_manifold.ops.runtime import _compiled  # Imports the compiler.

                return _compiled.in_graph(name, *args) if fake else _compiled.outside(run, *args)
            return direct(*args) if is_plain(*args) else apply_opaque(Call, name, args)

        return run

    return decorate


def is_plain(*values: Any) -> bool:
    """Whether no ``torch.func`` transform is running, and no tensor is dual or batched."""
    try:
        _Probe.apply()
        # The gradients of ``autograd.grad(is_grads_batched=True)`` have no storage.
        return all(
            x.untyped_storage() is not None and forward_ad.unpack_dual(x).tangent is None
            for x in values
            if isinstance(x, Tensor)
        )
    except RuntimeError:
        return False


class _Probe(torch.autograd.Function):
    """Raises under any ``torch.func`` transform, as all functions without `setup_context` do."""

    @staticmethod
    def forward(ctx: Any) -> None:
        pass


def _as_tuple(results: Any) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def _split(args: Sequence[Any]) -> tuple[tuple[Any, ...], list[Tensor]]:
    """Return `args` with an ellipsis in place of each tensor, and the tensors."""
    options = tuple(... if isinstance(x, Tensor) else x for x in args)
    return options, [x for x in args if isinstance(x, Tensor)]


def _join(options: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """Undo `_split`."""
    remaining = iter(tensors)
    return [next(remaining) if x is ... else x for x in options]


def _gradients(
    results: Any, cotangents: Sequence[Tensor], inputs: Sequence[Tensor], create_graph: bool
) -> tuple[Tensor, ...]:
    """Return ``autograd.grad``, with zeros for the inputs on which no result depends."""
    live = [(x, c) for x, c in zip(_as_tuple(results), cotangents, strict=False) if x.requires_grad]
    if not live:
        return tuple(map(torch.zeros_like, inputs))
    values, weights = zip(*live, strict=True)
    return torch.autograd.grad(
        values, inputs, weights, create_graph=create_graph, materialize_grads=True
    )


def pull_back(function: Function, n_inputs: int, wanted: Sequence[int]) -> Function:
    """Return the function from inputs and cotangents to the `wanted` inputs' gradients."""

    def pulled_back(*tensors: Tensor) -> tuple[Tensor, ...]:
        nested = torch.is_grad_enabled()  # True only inside a higher derivative.
        # Leaving inference mode also turns autograd back on inside a custom operator.
        with torch.inference_mode(False), torch.enable_grad():
            tensors = tuple(x.clone() if x.is_inference() else x for x in tensors)
            leaves = [tensors[index].requires_grad_() for index in wanted]
            return _gradients(function(*tensors[:n_inputs]), tensors[n_inputs:], leaves, nested)

    return pulled_back


def _with_backward(
    function: Function, backward: Function, definition: Function | None, *args: Any
) -> Any:
    if not any(isinstance(x, Tensor) and x.requires_grad for x in args):
        return function(*args)[0]
    if torch.is_grad_enabled():
        return _HandWritten.apply(function, backward, definition, *args)
    return function(*(x.detach() if isinstance(x, Tensor) else x for x in args))[0]


class _HandWritten(torch.autograd.Function):
    """A kernel with its own first derivative, on plain tensors."""

    @staticmethod
    def forward(
        ctx: Any, function: Function, backward: Function, definition: Function | None, *args: Any
    ) -> Any:
        results, saved = function(*args)
        options, tensors = _split(args)
        ctx.save_for_backward(*tensors, *saved)
        ctx.parts = backward, definition, options, len(tensors)
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        backward, definition, options, n_tensors = ctx.parts
        tensors, nested, needed = ctx.saved_tensors, torch.is_grad_enabled(), ctx.needs_input_grad
        if definition is None or (not nested and is_plain(*cotangents)):
            found = backward(*cotangents, tensors[n_tensors:], *_join(options, tensors))
            return None, None, None, *found, *[None] * (len(options) - len(found))
        with torch.enable_grad():
            # Aliases keep the derivatives partial when one input was computed from another.
            args = _join(options, [x.view_as(x) for x in tensors[:n_tensors]])
            wanted = [x for x, need in zip(args, needed[3:], strict=True) if need]
            gradients = iter(_gradients(definition(*args), cotangents, wanted, nested))
        return tuple(next(gradients) if need else None for need in needed)


@dataclasses.dataclass(frozen=True)
class Call:
    """A kernel with its options, or a derivative of one, as a function of tensors alone."""

    name: str
    #: The kernel's arguments, with an ellipsis in place of each tensor.
    options: tuple[Any, ...]
    #: The arguments of each `pull_back` that is applied to it, innermost first.
    derivatives: tuple[tuple[int, tuple[int, ...]], ...] = ()

    def pulled_back(self, n_inputs: int, wanted: Sequence[int]) -> "Call":
        """Return the call that `pull_back` makes of this one."""
        derivatives = *self.derivatives, (n_inputs, tuple(wanted))
        return dataclasses.replace(self, derivatives=derivatives)

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return the results, in new contiguous tensors without a graph."""

        def function(*inputs: Tensor) -> Any:
            return KERNELS[self.name][0](*_join(self.options, inputs))

        derivative: Function = function
        for n_inputs, wanted in self.derivatives:
            derivative = pull_back(derivative, n_inputs, wanted)
        with torch.no_grad():
            found = derivative(*(x.detach() for x in tensors))
            return [x.clone(memory_format=torch.contiguous_format) for x in _as_tuple(found)]

    def fake(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Return empty tensors like those of `run`."""
        if self.derivatives:
            found = [tensors[index] for index in self.derivatives[-1][1]]
        else:
            found = KERNELS[self.name][1](*_join(self.options, tensors))  # type: ignore[misc]
        return [x.new_empty(x.shape) for x in _as_tuple(found)]


def apply_opaque(kind: type[Call], name: str, args: Sequence[Any]) -> Any:
    """Call a kernel in a way that every transform understands."""
    options, tensors = _split(args)
    results = _Opaque.apply(kind(name, options), *tensors)
    return results[0] if len(results) == 1 else results


class _Opaque(torch.autograd.Function):
    """A `Call` under transforms. Its derivatives are applications of this same class."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(call.run(tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.outputs = [(x.shape, x.dtype, x.device) for x in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad
        wanted = [index for index, need in enumerate(needed[1:]) if need]
        call = ctx.call.pulled_back(len(inputs), wanted)
        gradients = iter(_Opaque.apply(call, *inputs, *cotangents))
        return tuple(next(gradients) if need else None for need in needed)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor | None, ...]:
        # The backward pass is linear in its cotangents, so its own backward pass with respect to
        # them is the Jacobian-vector product, at any value of theirs.
        inputs = ctx.saved_tensors
        zeros = [torch.zeros(size, dtype=dtype, device=on) for size, dtype, on in ctx.outputs]
        moving = [index for index, x in enumerate(inputs) if x.is_floating_point()]
        moved = [index for index, x in enumerate(zeros, len(inputs)) if x.is_floating_point()]
        backward = ctx.call.pulled_back(len(inputs), moving)
        call = backward.pulled_back(len(inputs) + len(zeros), moved)
        products = iter(_Opaque.apply(call, *inputs, *zeros, *(tangents[i] for i in moving)))
        return tuple(next(products) if x.is_floating_point() else None for x in zeros)

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], call: Call, *tensors: Tensor) -> Any:
        if info.batch_size == 0:
            raise ValueError("vmap got an empty axis, expected one entry or more: use a batch axis")
        columns = [
            [x] * info.batch_size if axis is None else x.unbind(axis)
            for x, axis in zip(tensors, axes[1:], strict=True)
        ]
        rows = [_Opaque.apply(call, *row) for row in zip(*columns, strict=True)]
        return tuple(map(torch.stack, zip(*rows, strict=True))), 0
