"""What a solved geodesic says at its ends: its velocity, and the gradient of its length."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.solvers.boundary_value.energy import KinkedEnergy, PathEnergy
from pointcloud_manifold.solvers.boundary_value.secant import FEWER_SEGMENTS, SECOND_SEGMENTS
from pointcloud_manifold.solvers.lbfgs import Limits
from pointcloud_manifold.solvers.linear import DampedSolver
from pointcloud_manifold.solvers.paths import energy, groups, kink_groups, resample
from pointcloud_manifold.solvers.protocol import Metric, is_deep, is_kinked, solving
from pointcloud_manifold.solvers.result import GeodesicResult, Status

#: The most evaluations for polishing a path, plus one for each dimension up to the second figure.
_POLISH_BUDGET, _POLISH_DIMENSIONS = 40, 400
#: Among many kinks in many dimensions the direction never settles, so this many must do.
_KINKED_BUDGET = 20
#: Along directions that the metric weighs less than this share of its scale, the momentum says
#: little, and a logarithm follows the path's first segment.
_DAMPING = 1e-4


def _groups(metric: Metric, result: GeodesicResult) -> Iterator[tuple[Tensor, Metric]]:
    pairs = result.nodes[:, :: result.nodes.shape[1] - 1]
    return groups(metric, pairs, result.n_segments > 0)


def _end_segment(result: GeodesicResult, end: int) -> Tensor:
    """Return the segment ``(B, 2, dim)`` that leaves the `end` 0 or 1, on each path's own grid."""
    nodes = result.nodes.flip(1) if end else result.nodes
    stride = (nodes.shape[1] - 1) // result.n_segments
    return torch.cat([nodes[:, :1], nodes.take_along_dim(stride[:, None, None], 1)], 1)


@solving
def momentum(metric: Metric, result: GeodesicResult, end: int) -> Tensor:
    """Return ``G v`` ``(B, dim)`` at the `end` 0 or 1, for the velocity v towards the other end.

    This is minus half the energy's gradient there. It is exact to second order in the time step,
    and accounts for a kink within the segment.
    """
    segments = _end_segment(result, end)
    gradient = torch.empty_like(segments[:, 0])
    for rows, variant in _groups(metric, result):
        gradient[rows] = energy(variant, segments[rows])[1][:, 0]
    return gradient * result.n_segments[:, None] / -2


@solving
def velocity(metric: Metric, result: GeodesicResult, end: int) -> Tensor:
    """Return the logarithm ``(B, dim)`` at the `end` 0 or 1, whose norm is the length."""
    points, following = _end_segment(result, end).unbind(1)
    guess = (following - points) * result.n_segments[:, None]
    momenta, vectors = momentum(metric, result, end), torch.empty_like(guess)
    for rows, variant in _groups(metric, result):
        vectors[rows] = DampedSolver(variant, _DAMPING)(points[rows], momenta[rows], guess[rows])
    speed = metric.gram(points, vectors[:, None])[:, 0].sqrt()
    return torch.where(speed > 0, vectors * (result.length[:, None] / speed), guess)


@solving
def polish(metric: Metric, result: GeodesicResult) -> GeodesicResult:
    """Converge the nodes further, for uses that need a path's direction.

    An error in the direction changes the length only by its square, so the solver leaves it.
    """
    budget = _POLISH_BUDGET + min(result.nodes.shape[2], _POLISH_DIMENSIONS)
    return _descend(metric, result, lambda rtol: Limits(60 * rtol**4, 100 * rtol**3, 8, budget))


def _descend(
    metric: Metric, result: GeodesicResult, limits_for: Callable[[float], Limits]
) -> GeodesicResult:
    """Minimize each converged path further, within the limits for the metric's `rtol`."""
    # A few segments will do for the length, but more of them improve the direction.
    counts = result.n_segments.masked_fill(result.n_segments == FEWER_SEGMENTS, SECOND_SEGMENTS)
    finest = result.nodes.shape[1] - 1
    finest = SECOND_SEGMENTS if finest == FEWER_SEGMENTS else finest
    nodes = resample(result.nodes, finest).clone()
    result = dataclasses.replace(result, nodes=nodes, n_segments=counts)
    counts, batches = counts.where(result.status == Status.CONVERGED, 1), []
    for group, suited in _groups(metric, result):
        split = [(torch.arange(len(group), device=group.device), suited)]
        if is_deep(suited, nodes.shape[2]):
            split = kink_groups(suited, nodes[group, ::finest])
        for some, variant in split:
            limits, rows = limits_for(suited.rtol), group[some]
            limits.budget = _KINKED_BUDGET if is_kinked(variant) else limits.budget
            sizes = set(counts[rows].tolist()) - {1}
            batches += [(rows[counts[rows] == n], n, variant, limits) for n in sizes]
    with progress("Polishing geodesics", sum(len(rows) for rows, *_ in batches)) as bar:
        for rows, n_segments, variant, limits in bar.each(batches, lambda batch: len(batch[0])):
            kind = KinkedEnergy if is_kinked(variant) else PathEnergy
            problem = kind(variant, nodes[rows, :: finest // n_segments], spaced=True)
            nodes[rows] = resample(problem.minimize(limits).points, finest)
    return result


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
        metric, result = ctx.metric, ctx.result
        # On these paths the solver converged only the length.
        if is_deep(metric, result.nodes.shape[2]) or (result.n_segments == FEWER_SEGMENTS).any():
            result = solving(_descend)(
                metric, result, lambda rtol: Limits(rtol**2 / 8, rtol / 4, 8, _POLISH_BUDGET)
            )
        factor = torch.where(result.length > 0, -weight / result.length, 0.0)[:, None]
        return None, None, *(factor * momentum(metric, result, end) for end in (0, 1))
