"""Parallel transport along a solved geodesic."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.solvers.initial_value.rolling import Plane
from pointcloud_manifold.solvers.initial_value.stepping import (
    DAMPING,
    MAX_STEPS,
    StepControl,
    doublings,
    expected_steps,
)
from pointcloud_manifold.solvers.linear import DampedSolver, norm
from pointcloud_manifold.solvers.paths import even_times, interpolate, locate
from pointcloud_manifold.solvers.protocol import (
    Metric,
    PullbackMetric,
    SmoothMetric,
    is_smooth,
    shot_groups,
    solving,
)
from pointcloud_manifold.solvers.result import ConvergenceError

_FIRST_STEPS = 8


def _with_norms(metric: Metric, points: Tensor, vectors: Tensor, norms: Tensor) -> Tensor:
    """Rescale `vectors` to these `norms` ``(B,)``, unless their own norm is zero."""
    return vectors * (norms / norm(metric, points, vectors)).nan_to_num(1.0, 1.0)[:, None]


def _split(metric: Metric, points: Tensor, vectors: Tensor, along: Tensor) -> tuple[Tensor, Tensor]:
    """Return each vector's coefficient on `along`, and its part orthogonal to `along`."""
    gram = metric.gram(points, torch.stack([vectors, along], 1))
    share = (gram[:, 0, 1:] / gram[:, 1, 1:]).nan_to_num(0.0, 0.0, 0.0)
    return share, vectors - share * along


def _connection(
    segments: Callable[[Tensor], Tensor], points: Tensor, steps: Tensor, vectors: Tensor
) -> Tensor:
    """Return the lowered Christoffel symbols, applied to `steps` and `vectors`.

    For a straight path through a point, the gradient of the energy at that point is proportional to
    the covariant acceleration. That is quadratic in the path's direction, so two paths give the
    bilinear form by polarization.
    """
    ratio = (steps.norm(dim=1) / vectors.norm(dim=1)).nan_to_num(0.0, 0.0)[:, None]
    reach = torch.cat([steps + ratio * vectors, steps - ratio * vectors]) / 2
    middles = points.repeat(2, 1)
    with torch.enable_grad():
        paths = torch.stack([middles - reach, middles, middles + reach], 1).requires_grad_()
        gradients = torch.autograd.grad(segments(paths).sum(), paths)[0][:, 1]
    return (torch.sub(*gradients.chunk(2)) / (-2 * ratio)).where(ratio > 0, 0.0)


def _by_midpoint_rule(
    metric: SmoothMetric, vectors: Tensor, nodes: Tensor, times: Tensor, n_steps: int
) -> tuple[Tensor, int]:
    """Return the transported `vectors`, NaN if the steps ran out, and the number of steps."""
    point, rates = nodes[:, 0], torch.zeros_like(vectors)
    solve = DampedSolver(metric, DAMPING, repeated=True)
    velocity = (nodes[:, 1] - point) / times[:, 1:2]
    control = StepControl(metric, velocity, n_steps)
    with progress("Transporting", 1) as bar:
        for step in range(-1, MAX_STEPS):  # Step -1 is a trial that finds the initial rates.
            running = control.time < 1
            bar.reach(float(control.time.where(running, 1.0).min()))
            if bar.done == 1:
                break
            h = control.step(vectors, rates, metric.time_to_encounter(point, velocity))
            ahead = interpolate(nodes, locate(times, control.time + h))[:, 0]
            middle, halfway = torch.lerp(point, ahead, 0.5), vectors.addcmul(h, rates, value=0.5)
            lowered = _connection(metric.segments, middle, ahead - point, halfway)
            change = solve(middle, lowered)
            rates = (-change / h).where(running, 0.0)
            if step >= 0:
                velocity = ((ahead - point) / h).where(running, 0.0)
                point, control.time, vectors = ahead, control.time + h, vectors.addcmul(h, rates)
    return vectors.masked_fill(control.time < 1, torch.nan), step + 1


def _by_rolling(
    metric: PullbackMetric, vectors: Tensor, nodes: Tensor, times: Tensor, n_steps: int
) -> tuple[Tensor, int]:
    """Do the same for a pull-back. The rolling plane leaves only the clouds' own connection."""
    moves = interpolate(nodes, locate(times, even_times(times, n_steps))).diff(dim=1)
    plane, vectors = Plane(metric, nodes[:, 0]), vectors[..., None]
    change = torch.zeros_like(vectors)
    with progress("Transporting", n_steps) as bar:
        for move in bar.each(moves.unbind(1)):
            plane.advance(move[..., None])
            (old, new), halfway = plane.jacobians, vectors - change
            rolled = plane.inverses[1].mT @ plane.carry(halfway)
            images = (halfway.mT @ old + rolled.mT @ new)[:, 0] / 2
            lowered = _connection(metric.image_segments, plane.middle, plane.secant[:, 0], images)
            before, change = (
                x.mT @ (x @ (jacobian @ lowered[..., None])) / 2
                for x, jacobian in zip(plane.inverses, plane.jacobians, strict=True)
            )
            vectors = plane.inverses[1].mT @ plane.carry(vectors - before) - change
    return vectors[..., 0].masked_fill(plane.lost[:, None], torch.nan), n_steps


@solving
def transport(
    metric: Metric,
    vectors: Tensor,
    nodes: Tensor,
    times: Tensor,
    velocities: tuple[Tensor, Tensor],
    rtol: float,
) -> Tensor:
    """Carry `vectors` along paths with `nodes` at `times`, and with `velocities` at their ends.

    The component along the path follows the velocity. The orthogonal one is transported with ever
    shorter steps until it converges to `rtol`. Exact transport would keep it orthogonal and keep
    its norm, so both are restored at the end.
    """
    (first, last), starts, ends = velocities, nodes[:, 0], nodes[:, -1]
    last = _with_norms(metric, ends, last, norm(metric, starts, first))
    share, rest = _split(metric, starts, vectors, first)
    length, allowed = norm(metric, starts, rest), rtol * norm(metric, starts, vectors)
    carried, coarse = torch.full_like(vectors, torch.nan), torch.full_like(vectors, torch.nan)
    follow: Any = _by_midpoint_rule if is_smooth(metric) else _by_rolling

    def corrected(rows: Tensor, rests: Tensor) -> Tensor:
        _, rests = _split(metric, ends[rows], rests, last[rows])
        return _with_norms(metric, ends[rows], rests, length[rows])

    def refine(rows: Tensor, variant: Metric) -> None:
        # Transport needs fewer steps than finding its path did.
        n_first = max(_FIRST_STEPS, round(0.25 / float(times[rows].diff().amax(1).min())))
        with progress("Transporting", 4 * n_first) as bar:
            for n_steps in doublings(bar, n_first):
                fine, taken = follow(variant, rest[rows], nodes[rows], times[rows], n_steps)
                known = fine.isfinite().all(1, keepdim=True)
                fine = corrected(rows, fine.where(known, 0.0))
                gaps, coarse[rows] = fine - coarse[rows], fine.where(known, torch.nan)
                compared, gaps = known[:, 0] & gaps.isfinite().all(1), gaps.nan_to_num()
                error = norm(metric, ends[rows], gaps).where(compared, torch.inf)
                better = corrected(rows, fine + gaps / 3)  # Richardson extrapolation
                carried[rows] = (share[rows] * last[rows] + better).where(known, torch.nan)
                bar.total = expected_steps(n_steps, error / allowed[rows])
                if len(rows := rows[~(error <= allowed[rows])]) == 0:
                    return
                if 2 * taken > MAX_STEPS:
                    raise ConvergenceError(
                        f"{len(rows)} of {len(vectors)} transports still changed at {taken} steps: "
                        "the path is too rough. Shorten it, or raise the metric's exp_rtol from "
                        f"{rtol}.",
                        carried,
                    )

    with progress("Transporting", len(vectors)) as bar:
        for group in bar.each(shot_groups(metric, starts, first), lambda group: len(group[0])):
            refine(*group)
    return carried
