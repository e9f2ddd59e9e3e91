"""Ways to compute a function's values together with its Jacobian-vector products."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from pointcloud_manifold.ops.runtime import dispatch

type Function = Callable[[Tensor], Tensor]


@torch.enable_grad()
@dispatch.no_autocast()
def by_two_backward_passes(
    function: Function, codes: Tensor, directions: Tensor, create_graph: bool = True
) -> tuple[Tensor, Tensor]:
    """Differentiate the backward pass ``u -> J' u``, which is linear in u, to get ``J v``."""
    values, vjp, cotangent = _pull_back(function, codes)
    return values, _grad(vjp, cotangent, directions, create_graph)


@torch.enable_grad()
@dispatch.no_autocast()
def by_batched_backward_passes(
    function: Function, codes: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the values, and ``J v`` for `directions` ``(B, m, dim)``, without a graph.

    All m directions share the forward pass and the first backward pass, and ``torch.vmap`` batches
    their second one.
    """
    values, vjp, cotangent = _pull_back(function, codes)
    push = torch.vmap(lambda rows: torch.autograd.grad(vjp, cotangent, rows)[0], 1, 1)
    return values.detach(), push(directions)


def by_transforms(function: Function, codes: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Take the two backward passes with ``torch.func``, which ``torch.compile`` can trace."""
    with _RefuseUntraceable():
        values, pull_back = torch.func.vjp(function, codes)[:2]
    push = torch.func.vjp(pull_back, torch.zeros_like(values))[1]
    return values, push((directions,))[0]


class _RefuseUntraceable(TorchFunctionMode):
    """Stop the compiler at the parts of a decoder that it would silently differentiate wrongly.

    The compiler takes the second derivative of an ``autograd.Function`` to be zero. Such a function
    is recognized by its operations, which run with gradients off. Inside an activation checkpoint
    the compiler ignores our other torch function modes, so dropout would be on.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if not torch.is_grad_enabled() or "checkpoint" in getattr(func, "__name__", ""):
            raise NotImplementedError(
                "under torch.compile(fullgraph=True), the decoder must use no custom "
                "autograd.Function, no checkpoint and no block without gradients"
            )
        return func(*args, **(kwargs or {}))


def by_forward_mode(function: Function, codes: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Compute ``J v`` in one pass, with dual numbers.

    Torch has one level of forward mode for the whole process, so callers must hold a lock.
    """
    _load_forward_mode()
    with forward_ad.dual_level():
        values, images = forward_ad.unpack_dual(function(forward_ad.make_dual(codes, directions)))
    if images is None:
        raise NotImplementedError("the output has no forward-mode derivative")
    return values, images


def _pull_back(function: Function, codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the values, ``J' u`` with its graph, and the placeholder u."""
    # Differentiate by a copy, so that the derivative does not pass through batch statistics that
    # were computed from the same codes.
    codes = codes.clone().requires_grad_()
    values = function(codes)
    cotangent = torch.zeros_like(values, requires_grad=True)
    hooks = _watch_custom_functions(values, codes)
    vjp = _grad(values, codes, cotangent, create_graph=True)
    for hook in hooks:
        hook.remove()
    return values, vjp, cotangent


def _grad(output: Tensor, input: Tensor, cotangent: Tensor, create_graph: bool) -> Tensor:
    """Take a backward pass, and say what the decoder lacks if autograd cannot."""
    try:
        return torch.autograd.grad(output, input, cotangent, create_graph=create_graph)[0]
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise ValueError(
            f"decoder must be twice differentiable, and must not ignore its codes: {error}"
        ) from error


def _watch_custom_functions(values: Tensor, codes: Tensor) -> list[Any]:
    """Add hooks that raise if a custom backward pass between `values` and `codes` leaves no graph.

    If a skip connection bypasses such a layer, autograd raises no error, and the layer's term is
    missing from the Jacobian-vector product.
    """
    seen: set[Any] = {None, codes.grad_fn}
    nodes: list[Any] = [values.grad_fn]
    while nodes:
        if (node := nodes.pop()) not in seen:
            seen.add(node)
            nodes.extend(source for source, _ in node.next_functions)
    return [
        node.register_hook(functools.partial(_check_graph, type(node).__name__))  # type: ignore[attr-defined]
        for node in seen
        if isinstance(node, BackwardCFunction)
    ]


def _check_graph(name: str, results: tuple[Tensor | None, ...], _: object) -> None:
    """Raise if none of the `results` of a custom backward pass can be differentiated."""
    given = [x for x in results if x is not None]
    # The results of once_differentiable do have a graph, but its only node raises an error.
    if given and not any(x.requires_grad and type(x.grad_fn).__name__ != "Error" for x in given):
        raise RuntimeError(f"{name} has no derivative of its own")


@functools.cache
def _load_forward_mode() -> None:
    """Load torch's forward-mode formulas, hiding the warnings about its own use of TorchScript."""
    with warnings.catch_warnings(), forward_ad.dual_level():
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        forward_ad.make_dual(torch.zeros(1), torch.zeros(1))
