"""What a solved geodesic says at its ends: its velocity, and the gradient of its length."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.solvers.boundary_value.energy import PathEnergy
from pointcloud_manifold.solvers.lbfgs import Limits, minimize
from pointcloud_manifold.solvers.paths import energy, resample
from pointcloud_manifold.solvers.protocol import Metric, solving
from pointcloud_manifold.solvers.result import GeodesicResult, Status

#: Evaluations for polishing a path, beside one for each dimension.
_POLISH_BUDGET = 40


def _outer_segments(result: GeodesicResult) -> Tensor:
    """Return the first and last segments ``(B, 2, 2, dim)``, each starting at the path's end."""
    last = result.nodes.shape[1] - 1
    stride = last // result.n_segments
    index = torch.stack([0 * stride, stride, 0 * stride + last, last - stride], 1)
    return result.nodes.take_along_dim(index[..., None], 1).unflatten(1, (2, 2))


@solving
def momenta(metric: Metric, result: GeodesicResult) -> Tensor:
    """Return ``G v`` at both ends ``(B, 2, dim)``, for the velocity v towards the other end.

    This is minus half the energy's gradient there, which is exact to second order in the time
    step, and knows of a kink within the segment.
    """
    segments = _outer_segments(result)
    out = torch.zeros_like(segments[:, :, 0])
    for mask, variant in metric.suited_to(result.nodes[:, 0], result.nodes[:, -1]):
        out[mask] = energy(variant, segments[mask].flatten(0, 1))[1][:, 0].unflatten(0, (-1, 2))
    return out * (result.n_segments / -2)[:, None, None]


@solving
def velocity(metric: Metric, result: GeodesicResult, end: int) -> Tensor:
    """Return the logarithm ``(B, dim)`` at the `end` 0 or 1, whose norm is the length."""
    points, following = _outer_segments(result)[:, end].unbind(1)
    guess = (following - points) * result.n_segments[:, None]
    covectors, vectors = momenta(metric, result)[:, end], torch.empty_like(guess)
    for mask, variant in metric.suited_to(result.nodes[:, 0], result.nodes[:, -1]):
        vectors[mask] = variant.solve(points[mask], covectors[mask], guess[mask], damping=1e-4)
    speed = metric.gram(points, vectors[:, None])[:, 0].sqrt()
    return torch.where(speed > 0, vectors * (result.length[:, None] / speed), guess)


@solving
def polish(metric: Metric, result: GeodesicResult) -> GeodesicResult:
    """Settle the nodes further: an error in a path's direction shows in its length only squared."""
    nodes, (_, n_nodes, dim) = result.nodes.clone(), result.nodes.shape
    for mask, variant in metric.suited_to(nodes[:, 0], nodes[:, -1]):
        mask = mask & (result.status == Status.CONVERGED) & (result.n_segments > 1)
        for n_segments in result.n_segments[mask].unique().tolist():
            rows = mask & (result.n_segments == n_segments)
            problem = PathEnergy(variant, nodes[rows, :: (n_nodes - 1) // n_segments])
            ones, rtol = torch.ones_like(result.length[rows]), variant.rtol
            budget = (_POLISH_BUDGET + min(dim, 400)) * ones
            limits = Limits(rtol**4 * 60, rtol**3 * 100 * ones, 8 * ones, budget)
            settled = problem.nodes(slice(None), minimize(problem, problem.start, limits).points)
            nodes[rows] = resample(settled, n_nodes - 1)
    return dataclasses.replace(result, nodes=nodes)


def distance(metric: Metric, result: GeodesicResult, starts: Tensor, ends: Tensor) -> Tensor:
    """Return the lengths, with their gradient in `starts` and `ends`; it is zero at length zero."""
    return _Distance.apply(metric, result, starts, ends)


class _Distance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, metric: Metric, result: GeodesicResult, *_: Tensor) -> Tensor:
        ctx.metric, ctx.result = metric, result
        return result.length.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a geodesic distance has a first derivative only")
        factor = torch.where(ctx.result.length > 0, -weight / ctx.result.length, 0.0)
        return None, None, *(momenta(ctx.metric, ctx.result) * factor[:, None, None]).unbind(1)
