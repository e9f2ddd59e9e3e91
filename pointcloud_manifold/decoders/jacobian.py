"""Ways to a function's values and its Jacobian-vector products."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from pointcloud_manifold.decoders.normalization import PlainNormalization

Function = Callable[[Tensor], Tensor]


def by_two_backward_passes(
    function: Function, codes: Tensor, directions: Tensor, create_graph: bool = True
) -> tuple[Tensor, Tensor]:
    """Differentiate the backward pass, which is linear in the gradient that it is given."""
    values, pulled, slot = _pull_back(function, codes)
    return values, torch.autograd.grad(pulled, slot, directions, create_graph=create_graph)[0]


def by_shared_passes(
    function: Function, codes: Tensor, directions: Tensor
) -> tuple[Tensor, Tensor]:
    """Do the same for `directions` ``(B, m, dim)``, without a graph; only one pass is repeated."""
    values, pulled, slot = _pull_back(function, codes)
    push = torch.vmap(lambda rows: torch.autograd.grad(pulled, slot, rows)[0], 1, 1)
    return values.detach(), push(directions)


def _pull_back(function: Function, codes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    with PlainNormalization():
        values = function(codes.requires_grad_())
    slot = torch.zeros_like(values, requires_grad=True)
    with _watching_custom_functions(values, codes):
        (pulled,) = torch.autograd.grad(values, codes, slot, create_graph=True)
    return values, pulled, slot


def by_forward_mode(function: Function, codes: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Carry the directions along with the codes, in one pass."""
    _load_forward_mode()
    with forward_ad.dual_level(), PlainNormalization():
        values, images = forward_ad.unpack_dual(function(forward_ad.make_dual(codes, directions)))
    if images is None:
        raise NotImplementedError("the output has no forward-mode derivative")
    return values, images


@contextlib.contextmanager
def _watching_custom_functions(values: Tensor, codes: Tensor) -> Iterator[None]:
    """Refuse a custom backward pass that leaves no graph.

    Beside a skip connection, autograd would leave its share out of the product without a word.
    """
    with contextlib.ExitStack() as hooks:
        seen: set[Any] = {None, codes.grad_fn}
        nodes: list[Any] = [values.grad_fn]
        while nodes:
            if (node := nodes.pop()) not in seen:
                seen.add(node)
                nodes.extend(source for source, _ in node.next_functions)
                if isinstance(node, BackwardCFunction):
                    check = functools.partial(_check_graph, type(node).__name__)
                    hooks.enter_context(node.register_hook(check))  # type: ignore[attr-defined]
        yield


def _check_graph(name: str, results: tuple[Tensor | None, ...], _: object) -> None:
    given = [x for x in results if x is not None]
    # The results of once_differentiable have a graph, which is only an error.
    if given and not any(x.requires_grad and type(x.grad_fn).__name__ != "Error" for x in given):
        raise RuntimeError(f"{name} has no derivative of its own")


@functools.cache
def _load_forward_mode() -> None:
    """Let torch load its formulas, and keep from users its warning about its own use of JIT."""
    with warnings.catch_warnings(), forward_ad.dual_level():
        warnings.filterwarnings("ignore", ".*torch.jit.script")
        forward_ad.make_dual(torch.zeros(1), torch.zeros(1))
