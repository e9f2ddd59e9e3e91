"""Preconditioned L-BFGS for a batch of independent problems.

Each iteration evaluates one trial point for every unfinished problem. A problem whose trial is
accepted takes a new direction, and one whose trial is rejected shortens its step, so that none
waits for another's line search. These choices are made by masks on the points' device. The host
reads one thing in an iteration: which problems are unfinished.

Inside this module a problem's vectors are rows ``(B, 1, N)``, and its scalars ``(B, 1, 1)``.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from pointcloud_manifold._progress import Bar, progress

#: How many past steps shape the next direction.
_MEMORY = 10
#: A step is accepted if it gains this share of what its slope predicts (Armijo's condition).
_ARMIJO = 1e-4
#: A Gauss-Newton preconditioner misses curvature, so its full first step would overshoot.
_FIRST_SCALE = 0.5
#: The preconditioner is computed again at this iteration, and then at each threefold of it.
_RENEWAL = 12
#: The progress bar expects half as many iterations again as have passed, and at least this many.
_FEW_MORE = 10


class Problem(Protocol):
    """Non-negative objectives of points ``(B, N)``; `rows` says which problems these are."""

    def evaluate(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values ``(B,)`` and the gradients ``(B, N)``."""

    def preconditioner(self, rows: Tensor, points: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return an approximate inverse Hessian at `points`, as a function.

        The function takes sorted indices into `rows`, and one vector for each of those problems.
        """


@dataclass
class Limits:
    """When to stop. Each limit is one number, or a tensor with an entry for each problem."""

    #: A problem has converged if the next step would gain less than this share of its value.
    tolerance: Tensor | float
    #: It has also converged if the later half of the iterations gained less than this share. That
    #: is how a search ends at a kink, where the gradient stays large.
    stall: Tensor | float
    #: The later half must hold this many accepted steps before it counts as stalled.
    patience: Tensor | float
    #: The most evaluations.
    budget: Tensor | float
    #: If the later half is longer than this many iterations, only these last ones count.
    window: int | None = None


@dataclass
class Minimum:
    """Where each problem ended. One that is NaN or infinite at its start has not converged."""

    points: Tensor
    values: Tensor
    converged: Tensor
    evaluations: Tensor


class _History:
    """The last steps s, and the changes y of the gradient over them, in a ring buffer.

    The two-loop recursion solves two systems with the triangular matrix ``s_i . y_j``, for i no
    later than j. Keeping its inverse turns the loops into matrix products (Byrd, Nocedal and
    Schnabel, "Representations of Quasi-Newton Matrices and Their Use in Limited Memory Methods").
    """

    def __init__(self, points: Tensor) -> None:
        self.steps, self.changes = points.new_zeros((2, len(points), _MEMORY, points.shape[2]))
        self.inverse = points.new_zeros((len(points), _MEMORY, _MEMORY))
        self.curvatures = points.new_zeros((len(points), 1, _MEMORY))

    def keep(self, rows: Tensor) -> None:
        """Drop all other problems."""
        vars(self).update({name: field[rows] for name, field in vars(self).items()})

    def add(self, slot: int, step: Tensor, change: Tensor, least: Tensor) -> Tensor:
        """Store a step, and return its curvature ``s . y``. Only one above `least` is used."""
        at = slice(slot, slot + 1)
        self.steps[:, at], self.changes[:, at] = step, change
        products = change.bmm(self.steps.mT)
        curvature = self.curvatures[..., at] = products[..., at]
        weight = curvature.reciprocal().masked_fill_(curvature <= least, 0)
        self.inverse[:, at].zero_()
        column = self.inverse[..., at].zero_()
        column.addcmul_(self.inverse.bmm(products.mT), weight, value=-1)
        self.inverse[:, at, at] = weight
        return curvature

    def solve(self, gradient: Tensor, initial: Callable[[Tensor], Tensor]) -> Tensor:
        """Return `gradient` times the inverse Hessian, which the history updates from `initial`."""
        factors = gradient.bmm(self.steps.mT).bmm(self.inverse.mT)
        result = initial(gradient.baddbmm(factors, self.changes, alpha=-1))
        rest = (self.curvatures * factors).baddbmm(result, self.changes.mT, alpha=-1)
        return result.baddbmm(rest.bmm(self.inverse), self.steps)


def minimize(
    problem: Problem,
    points: Tensor,
    limits: Limits,
    preconditioner: Callable[[Tensor, Tensor], Tensor] | None = None,
) -> Minimum:
    """Minimize each problem, starting from its row of `points` ``(B, N)``.

    A `preconditioner` that is already at hand saves computing the first one.
    """
    with progress("Minimizing", 1) as bar:
        return _minimize(problem, points, limits, preconditioner, bar)


def _minimize(
    problem: Problem,
    points: Tensor,
    limits: Limits,
    preconditioner: Callable[[Tensor, Tensor], Tensor] | None,
    bar: Bar,
) -> Minimum:
    rows = subset = torch.arange(len(points), device=points.device)
    best = Minimum(points.clone(), points.new_empty(len(rows)), rows < 0, rows.clone())

    def evaluate(points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and gradients. A gradient that is not finite makes its value NaN."""
        value, gradient = problem.evaluate(rows, points[:, 0])
        value = value + 0 * gradient.sum(1)
        return value.view(-1, 1, 1), gradient.nan_to_num(0.0, 0.0, 0.0)[:, None]

    def precondition(vectors: Tensor) -> Tensor:
        return scale * inverse(subset, vectors[:, 0])[:, None]

    inverse, points = preconditioner or problem.preconditioner(rows, points), points[:, None]
    value, gradient = evaluate(points)
    slope, step, history = torch.zeros_like(value), torch.zeros_like(points), _History(points)
    tolerance, stall, patience, budget = (
        (slope.flatten() + limit).view_as(slope)
        for limit in (limits.tolerance, limits.stall, limits.patience, limits.budget)
    )
    # `accepted` is 1 or 0. `shrink` is the factor on a rejected step, and 0 for an accepted one.
    scale, accepted, shrink = slope + _FIRST_SCALE, slope + 1, slope
    # The value, and the number of accepted steps, after each iteration.
    past_values, past_counts = value, slope
    iteration, renewal = 1, _RENEWAL

    while True:
        direction = history.solve(gradient, precondition)
        predicted = gradient.bmm(direction.mT)
        # The objective cannot fall below zero, so no step may predict that it does.
        share = (value / predicted.abs()).nan_to_num_(0.0).clamp_(max=1.0).mul_(accepted).neg_()
        step = (share * direction).addcmul_(shrink, step)
        slope = (share * predicted).addcmul_(shrink, slope)

        middle = max((iteration - 1) // 2, iteration - 1 - (limits.window or iteration))
        stalled = past_values[:, middle, None] - value <= stall * value
        stalled &= past_counts[:, -1:] - past_counts[:, middle, None] >= patience
        converged = stalled | (slope.abs() <= 2 * tolerance * value)
        finite = (value + slope).isfinite()
        left = (finite & ~converged & (budget > iteration)).nonzero()[:, 0]
        if len(left) < len(rows):
            best.points[rows], best.values[rows] = points[:, 0], value.flatten()
            best.converged[rows] = (converged & finite).flatten()
            best.evaluations.index_fill_(0, rows, iteration)
            if len(left) == 0:
                return best
            rows, subset, points, value, gradient, step, slope, scale = (
                x[left] for x in (rows, subset, points, value, gradient, step, slope, scale)
            )
            past_values, past_counts, tolerance, stall, patience, budget = (
                x[left] for x in (past_values, past_counts, tolerance, stall, patience, budget)
            )
            history.keep(left)

        bar.total = bar.done + len(rows) * (1 + max(_FEW_MORE, iteration / 2))
        bar.update(len(rows))

        trial_value, trial_gradient = evaluate(points + step)
        gain = value - trial_value
        enough = gain >= -_ARMIJO * slope
        value, accepted = trial_value.where(enough, value), enough.to(value)
        points, change = points.addcmul(accepted, step), (trial_gradient - gradient).mul_(accepted)
        gradient, least = gradient + change, -1e-3 * slope
        curvature = history.add((iteration - 1) % _MEMORY, step, change, least)
        iteration += 1
        if iteration == renewal:
            inverse = problem.preconditioner(rows, points[:, 0])
            subset, renewal = torch.arange(len(rows), device=rows.device), 3 * renewal

        # The preconditioner is scaled to the curvature that the step met, or doubled if the step
        # met none. A rejected step shrinks to the minimum of the parabola through what is known.
        scale = scale * (curvature / change.bmm(precondition(change).mT)).where(
            curvature > least, 1 + accepted
        )
        shrink = (slope / (2 * (gain + slope))).nan_to_num_().clamp_(0.1, 0.5)
        shrink.masked_fill_(enough, 0)
        past_values = torch.cat([past_values, value], 1)
        past_counts = torch.cat([past_counts, past_counts[:, -1:] + accepted], 1)
