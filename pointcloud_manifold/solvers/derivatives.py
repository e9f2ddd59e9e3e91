"""Derivatives of a smooth metric g at points ``(B, dim)``, for constant vector fields."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import all_finite
from pointcloud_manifold.solvers.protocol import InnerProduct

#: Graphs of higher derivatives are large, so their batches are this many times smaller.
_GRAPH_COST = 4096


def _differentiating(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Call ``function(metric, *tensors)`` on a few rows at a time, as leaves of a new graph."""

    @functools.wraps(function)
    def wrapper(metric: InnerProduct, *tensors: Tensor) -> Tensor:
        size, parts = max(1, metric.batch_size // _GRAPH_COST), []
        pieces = list(zip(*(tensor.split(size) for tensor in tensors), strict=True))
        with torch.enable_grad(), progress("Differentiating the metric", len(pieces)) as bar:
            for rows in bar.each(pieces):
                leaves = (row.detach().requires_grad_() for row in rows)
                parts.append(function(metric, *leaves).detach())
        result = torch.cat(parts)
        if not all_finite(result):
            raise ValueError(
                "the metric's derivatives are NaN or infinite at base_point: expected a decoder "
                "that is smooth there, and vectors whose products do not overflow"
            )
        return result

    return wrapper


def _gradient(values: Tensor, leaf: Tensor, create_graph: bool = False) -> Tensor:
    """Return the gradient of the sum of `values`; zero if they do not depend on `leaf`."""
    if not values.requires_grad:
        return torch.zeros_like(leaf)
    return torch.autograd.grad(
        values.sum(), leaf, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


def _slope(
    metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor, create_graph: bool
) -> Tensor:
    """Return the covector ``w -> d_w g(a, b)``."""
    vectors = a[:, None] if a is b else torch.stack([a, b], 1)
    return _gradient(metric.gram(points, vectors)[:, 0, -1], points, create_graph)


@_differentiating
def metric_gradient(metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return the covectors ``w -> d_w g(a, b)``."""
    return _slope(metric, points, a, b, create_graph=False)


@_differentiating
def hessians(metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return the second derivatives ``(B, dim, dim)`` of ``g(a, b)``."""
    slope = _slope(metric, points, a, b, create_graph=True)
    return torch.stack([_gradient(column, points) for column in slope.unbind(1)], 1)


@_differentiating
def koszul_terms(metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return ``d_a g(b, .)``, ``d_b g(a, .)`` and ``d_. g(a, b)``, of shape ``(B, 3, dim)``."""
    slope = _slope(metric, points, a, b, create_graph=True)
    along_a, along_b = (_gradient(slope * x.detach(), x) for x in (a, b))
    return torch.stack([along_a, along_b, slope], 1)


@_differentiating
def square_terms(metric: InnerProduct, points: Tensor, q: Tensor, *directions: Tensor) -> Tensor:
    """Return ``d_. g(q, q)``, then ``d_r g(q, .)`` and ``d_r d_. g(q, q)`` for each direction r.

    These terms involve the one vector q, which takes half the time and memory of two.
    """
    terms = [slope := _slope(metric, points, q, q, create_graph=True)]
    for direction in directions:
        pair: tuple[Tensor, ...] = torch.zeros_like(q), torch.zeros_like(q)
        if slope.requires_grad:
            pair = torch.autograd.grad(
                slope, (q, points), direction.detach(), retain_graph=True, materialize_grads=True
            )
        terms += [pair[0] / 2, pair[1]]
    return torch.stack(terms, 1)


@_differentiating
def second_order(metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Return the second derivatives in ``<R(a, b) c, .>``.

    They are half of ``d_c t(w) - d_w t(c)``, for the form ``t(w) = d_a g(b, w) - d_b g(a, w)``.
    """
    a, b = a.detach(), b.detach()
    form = _slope(metric, points, b, c, True) * a - _slope(metric, points, a, c, True) * b
    slope = _gradient(form, points, create_graph=True)
    return (_gradient(slope * c.detach(), c) - slope) / 2
