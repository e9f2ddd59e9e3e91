"""Geodesics from a point and a velocity, in ever shorter steps until their ends hold."""

from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.solvers.initial_value.rolling import roll
from pointcloud_manifold.solvers.initial_value.stepping import (
    DAMPING,
    MAX_STEPS,
    Shot,
    leapfrog,
)
from pointcloud_manifold.solvers.linear import DampedSolver, dot
from pointcloud_manifold.solvers.paths import (
    even_times,
    interpolate,
    locate,
    measure,
    within_rounding,
)
from pointcloud_manifold.solvers.protocol import Metric, PullbackMetric, shot_groups, solving
from pointcloud_manifold.solvers.result import ConvergenceError

_FIRST_STEPS = 8
#: A geodesic that is lost on two grids in a row is given up from the second count on, and in many
#: dimensions, whose steps are dear, from the first.
_LOST_STEPS = 32, 256
#: From here it is also given up if an error of first order would be too large at `MAX_STEPS`.
_HOPELESS_STEPS = 1024
#: Two grids can agree by chance, so the two before must have come this near to the tolerance.
_EARLIER = 5
#: The relative size of the finite difference in a derivative.
_PROBE = 1e-2


def _refine(
    metric: Metric, starts: Tensor, velocities: Tensor, rtol: float
) -> list[tuple[Tensor, Shot]]:
    """Halve the steps until the ends hold; return the shots, each with its rows."""
    integrate: Any = roll if isinstance(metric, PullbackMetric) else leapfrog
    rows, n_steps, parts = torch.arange(len(starts), device=starts.device), _FIRST_STEPS, []
    speeds = metric.gram(starts, velocities[:, None]).flatten().sqrt()
    patience = min(max(MAX_STEPS // starts.shape[1], _LOST_STEPS[0]), _LOST_STEPS[1])
    coarse = integrate(metric, starts, velocities, n_steps)
    earlier, was_lost = torch.zeros_like(speeds), torch.zeros_like(speeds, dtype=torch.bool)
    while len(rows):
        n_steps *= 2
        fine = integrate(metric, starts[rows], velocities[rows], n_steps)
        gaps, taken = fine.at(coarse.times) - coarse.nodes, fine.nodes.shape[1] - 1
        lost, error = ~gaps[:, -1].sum(1).isfinite(), torch.full_like(earlier, torch.inf)
        error[~lost] = metric.gram(fine.nodes[~lost, -1], gaps[~lost, -1:]).flatten().sqrt()
        # Smooth paths can cheaply be held to more.
        allowed = rtol * min(1, max(0.3, n_steps / 128)) * speeds[rows]
        done = (error <= allowed) & (earlier <= _EARLIER * allowed)
        # Where the metric fades, ends that are far apart look close; but the length falls short.
        shortfall = 1 - measure(metric, fine.nodes[done], 1).sum(1) / speeds[rows][done]
        lost[done] = shortfall.abs() > 0.05 + rtol
        lost |= error > speeds[rows].maximum(allowed)
        done &= ~lost
        failed = lost & was_lost & (taken >= patience)
        failed |= ~(error <= allowed * MAX_STEPS / taken) & (taken >= _HOPELESS_STEPS)
        if failed.any() or (taken >= MAX_STEPS and not done.all()):
            raise ConvergenceError(
                f"{int((~done).sum())} of {len(starts)} geodesics could not be followed in "
                f"{taken} steps: one leaves the metric's domain, or is too sensitive to its "
                f"start. Shorten the tangent vector, or raise the metric's exp_rtol from {rtol}.",
                fine.nodes[~done],
            )
        better = Shot(  # Richardson's extrapolation
            fine.nodes + interpolate(gaps, locate(coarse.times, fine.times)) / 3,
            fine.times,
            fine.velocity + (fine.velocity - coarse.velocity) / 3,
            fine.momentum + (fine.momentum - coarse.momentum) / 3,
        )
        parts.append((rows[done], better.select(done)))
        rows, coarse = rows[~done], fine.select(~done)
        earlier, was_lost = error[~done], lost[~done]
    return parts


@solving
def shoot(metric: Metric, starts: Tensor, velocities: Tensor, rtol: float) -> Shot:
    """Return the geodesics from `starts` with `velocities`, both of shape ``(B, dim)``."""
    moving = ~within_rounding(metric, starts, velocities)
    x, v = starts[~moving], velocities[~moving]
    lines = torch.stack([x, x + v], 1)
    rest = Shot(lines, even_times(lines), v, metric.apply(x, v))
    parts, rows = [((~moving).nonzero()[:, 0], rest)], moving.nonzero()[:, 0]
    for group, variant in shot_groups(metric, starts[rows], velocities[rows]):
        some = rows[group]
        parts += [(some[i], x) for i, x in _refine(variant, starts[some], velocities[some], rtol)]
    index = torch.arange(max(x.nodes.shape[1] for _, x in parts), device=starts.device)
    order, columns = torch.cat([rows for rows, _ in parts]).argsort(), []
    for _, shot in parts:
        padded = index.clamp(max=shot.nodes.shape[1] - 1)
        columns.append((shot.nodes[:, padded], shot.times[:, padded], shot.velocity, shot.momentum))
    return Shot(*(torch.cat(column)[order] for column in zip(*columns, strict=True)))


def exponential(metric: Metric, starts: Tensor, velocities: Tensor, rtol: float) -> Tensor:
    """Return the geodesics' ends, with a first derivative in `starts` and `velocities`."""
    return _Exponential.apply(metric, starts, velocities, rtol)


class _Exponential(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, metric: Metric, starts: Tensor, velocities: Tensor, rtol: float
    ) -> Tensor:
        ctx.metric, ctx.rtol = metric, rtol
        ctx.shot = shoot(metric, starts.detach(), velocities.detach(), rtol)
        ctx.save_for_backward(starts, velocities)
        return ctx.shot.nodes[:, -1].clone()

    @staticmethod
    def backward(ctx: Any, covectors: Tensor) -> tuple[Tensor | None, ...]:
        # The flow is symplectic: its transposed derivative is its derivative run backwards,
        # for a change of the final momentum by the covector.
        if torch.is_grad_enabled():
            raise NotImplementedError("exp has a first derivative only")
        metric, shot, (starts, velocities) = ctx.metric, ctx.shot, ctx.saved_tensors
        ends = shot.nodes[:, -1]
        nudge = DampedSolver(metric, DAMPING)(ends, covectors)
        size = _PROBE * (dot(shot.velocity, shot.momentum) / dot(nudge, covectors)).sqrt()
        live = size.isfinite() & (size > 0)
        size = size.where(live, 0.0)
        probes = torch.cat([size * nudge - shot.velocity, -size * nudge - shot.velocity])
        back = shoot(metric, ends.repeat(2, 1), probes, ctx.rtol)
        d_starts, d_momenta = (
            torch.sub(*x.chunk(2)) / (2 * size) for x in (back.momentum, back.nodes[:, -1])
        )
        with torch.enable_grad():
            inputs = [starts.detach().requires_grad_(), velocities.detach().requires_grad_()]
            pair = torch.stack([inputs[1], d_momenta.where(live, 0.0)], 1)
            more, d_velocities = torch.autograd.grad(
                metric.gram(inputs[0], pair)[:, 0, 1].sum(), inputs
            )
        return (
            None,
            (d_starts + more).where(live, covectors),
            d_velocities.where(live, covectors),
            None,
        )
