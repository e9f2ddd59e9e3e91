"""The exponential map: follow geodesics with ever shorter steps, until their ends converge."""

from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.solvers.initial_value.rolling import roll
from pointcloud_manifold.solvers.initial_value.stepping import (
    DAMPING,
    MAX_STEPS,
    Shot,
    doublings,
    expected_steps,
    leapfrog,
)
from pointcloud_manifold.solvers.linear import DampedSolver, dot, eigenvalue_bound, norm
from pointcloud_manifold.solvers.paths import (
    even_times,
    interpolate,
    locate,
    measure,
    within_rounding,
)
from pointcloud_manifold.solvers.protocol import Metric, is_smooth, shot_groups, solving
from pointcloud_manifold.solvers.result import ConvergenceError

_FIRST_STEPS = 8
#: A geodesic that diverges twice in a row is given up, once it has had a number of steps in this
#: range. High dimensions, whose steps are expensive, get the fewest.
_PATIENCE = 32, 256
#: From this many steps on, it is also given up if its error, extrapolated to `MAX_STEPS`, stays
#: above the tolerance. Over kinks, that assumes first order from the second number on.
_TELLING_STEPS, _ASYMPTOTIC_STEPS = 256, 1024
#: Two results can agree by chance, so the gap of a cruder pair must be within this many tolerances.
_SLACK = 5
#: The relative size of the finite difference in the backward pass.
_DIFFERENCE = 1e-2


def _refine(
    metric: Metric, starts: Tensor, velocities: Tensor, rtol: float
) -> list[tuple[Tensor, Shot]]:
    """Halve the steps until the ends converge. Return groups of rows, with their geodesics."""
    integrate: Any = leapfrog if is_smooth(metric) else roll
    rows, speeds = torch.arange(len(starts), device=starts.device), norm(metric, starts, velocities)
    patience = min(max(MAX_STEPS // starts.shape[1], _PATIENCE[0]), _PATIENCE[1])
    previous, had_diverged = torch.zeros_like(speeds), torch.zeros_like(speeds, dtype=torch.bool)
    parts, estimate = [], torch.full_like(starts, torch.nan)
    with progress("Following geodesics", 8 * _FIRST_STEPS) as bar:
        levels = doublings(bar, _FIRST_STEPS)
        coarse = integrate(metric, starts, velocities, next(levels))
        _give_up_if(_cannot_be_refined(coarse), coarse, len(starts), rtol)
        for n_steps in levels:
            fine = integrate(metric, starts[rows], velocities[rows], n_steps)
            gaps, taken = fine.at(coarse.times) - coarse.nodes, fine.count_steps()
            extrapolated = Shot(  # Richardson extrapolation, for a method of second order
                fine.nodes + interpolate(gaps, locate(coarse.times, fine.times)) / 3,
                fine.times,
                fine.velocity + (fine.velocity - coarse.velocity) / 3,
                fine.momentum + (fine.momentum - coarse.momentum) / 3,
            )
            error = _distance(metric, fine.nodes[:, -1], coarse.nodes[:, -1])
            drift = _distance(metric, extrapolated.nodes[:, -1], estimate)
            # While the steps are few, a tighter tolerance costs little.
            allowed = rtol * min(1, max(0.3, n_steps / 128)) * speeds[rows]
            done = (error <= allowed) & (previous <= _SLACK * allowed)
            # Where the metric is smooth, two extrapolations agree sooner than two integrations.
            done |= (2 * drift <= allowed) & (error <= _SLACK * allowed)
            diverged = error > speeds[rows].maximum(allowed)
            # Where the metric fades away, distant ends look close. But then the path is too short.
            lengths = measure(metric, fine.nodes[done], 1).sum(1)
            diverged[done] = (lengths / speeds[rows][done] - 1).abs() > 0.05 + rtol
            done &= ~diverged
            both_nan = fine.nodes[:, -1, 0].isnan() & coarse.nodes[:, -1, 0].isnan()
            failed = (diverged & had_diverged | both_nan) & (taken >= patience)
            order = 1 if integrate is roll and n_steps >= _ASYMPTOTIC_STEPS else 2
            at_limit = error.nan_to_num(0.0, 0.0) * (taken / MAX_STEPS) ** order
            failed |= (taken >= _TELLING_STEPS) & (at_limit > rtol * speeds[rows])
            _give_up_if(failed | ~done & _cannot_be_refined(fine), fine, len(starts), rtol)
            finished, left = done.nonzero()[:, 0], (~done).nonzero()[:, 0]
            parts.append((rows[finished], extrapolated.select(finished)))
            if len(left) == 0:
                break
            bar.total = expected_steps(n_steps, error / allowed)
            rows, coarse, estimate = rows[left], fine.select(left), extrapolated.nodes[left, -1]
            previous, had_diverged = error[left], diverged[left]
    return parts


def _distance(metric: Metric, points: Tensor, others: Tensor) -> Tensor:
    """Return the distances ``(B,)`` between nearby points; infinite if either is not finite."""
    gaps = others - points
    finite, distances = gaps.sum(1).isfinite(), torch.full_like(gaps[:, 0], torch.inf)
    distances[finite] = norm(metric, points[finite], gaps[finite])
    return distances


def _cannot_be_refined(shot: Shot) -> Tensor:
    """Mark the geodesics whose pace so far, at half the step, would take over `MAX_STEPS`."""
    return 2 * shot.count_steps() > MAX_STEPS * shot.times[:, -1]


def _give_up_if(failed: Tensor, shot: Shot, n_geodesics: int, rtol: float) -> None:
    if failed.any():
        raise ConvergenceError(
            f"{int(failed.sum())} of {n_geodesics} geodesics would not converge in {MAX_STEPS} "
            "steps: one leaves the metric's domain, or is too sensitive to its start. "
            f"Shorten the tangent vector, or raise the metric's exp_rtol from {rtol}.",
            shot.nodes[failed],
        )


@solving
def shoot(metric: Metric, starts: Tensor, velocities: Tensor, rtol: float) -> Shot:
    """Return the geodesics from `starts` with `velocities`, both of shape ``(B, dim)``."""
    moving = ~within_rounding(metric, starts, velocities)
    x, v = starts[~moving], velocities[~moving]
    lines = torch.stack([x, x + v], 1)
    straight = Shot(lines, even_times(lines), v, metric.apply(x, v))
    parts, rows = [((~moving).nonzero()[:, 0], straight)], moving.nonzero()[:, 0]
    with progress("Following geodesics", len(rows)) as bar:
        groups = shot_groups(metric, starts[rows], velocities[rows])
        for group, variant in bar.each(groups, lambda group: len(group[0])):
            some = rows[group]
            found = _refine(variant, starts[some], velocities[some], rtol)
            parts += [(some[i], shot) for i, shot in found]
    # Pad all geodesics to one number of nodes, and put them back in order.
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
        # The geodesic flow is symplectic. So its transposed derivative is the derivative of the
        # reversed flow, when the final momentum changes by the covector: two shots give it.
        if torch.is_grad_enabled():
            raise NotImplementedError("exp has a first derivative only")
        metric, shot, (starts, velocities) = ctx.metric, ctx.shot, ctx.saved_tensors
        ends = shot.nodes[:, -1]
        # A decoder's rounding errors can make its singular matrix indefinite.
        rounding = 0 if eigenvalue_bound(metric) else ends.shape[1] * torch.finfo(torch.float32).eps
        nudge = DampedSolver(metric, max(DAMPING, rounding))(ends, covectors)
        size = _DIFFERENCE * (dot(shot.velocity, shot.momentum) / dot(nudge, covectors)).sqrt()
        # Where the velocity or the covector vanishes, exp is a sum to first order.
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
