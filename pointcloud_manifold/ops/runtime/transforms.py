"""Let ``torch.func``, forward mode and ``torch.compile`` pass over code that they cannot enter.

Such code sizes its arrays by their values, or hands them to Numba. All it needs here is a backward
pass that is itself differentiable: the derivative of an opaque function is another one.
"""

import functools
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree

from pointcloud_manifold._validation import RandomState, as_generator
from pointcloud_manifold.ops.runtime import dispatch

Function = Callable[..., Sequence[Tensor]]
_P = ParamSpec("_P")


def opaque[**P](function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """Show `function` only plain tensors, whatever transforms its caller is under."""

    @functools.wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        transforms = [x.key().name for x in torch._C._functorch.get_interpreter_stack() or ()]
        if not transforms and forward_ad._current_level < 0:
            return function(*args, **kwargs)
        # Tensors within lists count too: their derivatives must not be dropped in silence.
        values, layout = _pytree.tree_flatten((args, kwargs))
        given = {index: value for index, value in enumerate(values) if isinstance(value, Tensor)}
        if not transforms and all(forward_ad.unpack_dual(x)[1] is None for x in given.values()):
            return function(*args, **kwargs)
        if transforms.count("Jvp") > 1:  # torch would take the outer derivative to be zero.
            raise NotImplementedError(
                f"{function.__name__} takes forward mode once, got it nested: "
                "use torch.func.hessian, or jacrev for all derivatives but one"
            )
        seed, state = {}, cast(RandomState, kwargs.get("random_state", 0))
        if not isinstance(state, numbers.Integral):
            # Each derivative runs the function again, and must see the same draw.
            seed["random_state"] = as_generator(state).integers(2**63)

        def plain(*tensors: Tensor) -> tuple[Tensor]:
            new = dict(enumerate(values)) | dict(zip(given, tensors, strict=True))
            positional, named = _pytree.tree_unflatten(new.values(), layout)
            return (function(*positional, **named | seed),)

        return _Opaque.apply(plain, *given.values())[0]

    return dispatch.uncompiled(run)


def pull_back(function: Function, n_inputs: int, wanted: Sequence[int]) -> Function:
    """Return the function from inputs and cotangents to the `wanted` inputs' gradients."""

    def pulled_back(*tensors: Tensor) -> Sequence[Tensor]:
        nested = torch.is_grad_enabled()  # Only inside a higher derivative.
        with torch.inference_mode(False), torch.enable_grad():
            tensors = tuple(x.clone() if x.is_inference() else x for x in tensors)
            leaves = [tensors[index].requires_grad_() for index in wanted]
            pairs = zip(function(*tensors[:n_inputs]), tensors[n_inputs:], strict=True)
            live = [(result, cotangent) for result, cotangent in pairs if result.requires_grad]
            if not live:
                return [torch.zeros_like(leaf) for leaf in leaves]
            values, cotangents = zip(*live, strict=True)
            return torch.autograd.grad(
                values, leaves, cotangents, create_graph=nested, materialize_grads=True
            )

    return pulled_back


class _Opaque(torch.autograd.Function):
    @staticmethod
    def forward(function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.clone() for result in function(*(x.detach() for x in tensors)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.function, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.save_for_forward(*tensors)
        ctx.outputs = [(x.shape, x.dtype, x.device) for x in output]

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad
        wanted = [index for index, need in enumerate(needed[1:]) if need]
        function = pull_back(ctx.function, len(inputs), wanted)
        gradients = iter(_Opaque.apply(function, *inputs, *cotangents))
        return tuple(next(gradients) if need else None for need in needed)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor) -> tuple[Tensor, ...]:
        # The backward pass is linear in its cotangents, and its own backward pass is the product.
        inputs = ctx.saved_tensors
        moving = [index for index, x in enumerate(inputs) if x.is_floating_point()]
        slots = [torch.zeros(size, dtype=dtype, device=on) for size, dtype, on in ctx.outputs]
        count = len(inputs) + len(slots)
        backward = pull_back(ctx.function, len(inputs), moving)
        function = pull_back(backward, count, range(len(inputs), count))
        return _Opaque.apply(function, *inputs, *slots, *(tangents[index] for index in moving))

    @staticmethod
    def vmap(info: Any, axes: tuple[int | None, ...], function: Function, *tensors: Tensor) -> Any:
        if info.batch_size == 0:
            raise ValueError("vmap got an empty axis, expected one entry or more: use a batch axis")
        columns = [
            [x] * info.batch_size if axis is None else x.unbind(axis)
            for x, axis in zip(tensors, axes[1:], strict=True)
        ]
        rows = [_Opaque.apply(function, *row) for row in zip(*columns, strict=True)]
        return tuple(map(torch.stack, zip(*rows, strict=True))), 0
