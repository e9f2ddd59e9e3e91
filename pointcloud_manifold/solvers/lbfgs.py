"""Preconditioned L-BFGS for a batch of independent problems.

Each round evaluates one trial point for every unfinished problem. One that is accepted moves on
to a new direction, one that is not shortens its step, so no problem waits for another's search.
The few numbers that steer each problem are NumPy arrays, whose operations cost far less to call.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_MEMORY = 10
_ARMIJO = 1e-4
#: A Gauss-Newton preconditioner misses curvature, and its full first step overshoots.
_FIRST_SCALE = 0.5
#: The preconditioner is first renewed after this many rounds, then ever more rarely.
_RENEWAL = 12


class Problem(Protocol):
    """Non-negative objectives of points ``(B, N)``; `rows` says which problems these are."""

    def evaluate(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values and gradients."""

    def preconditioner(self, rows: Tensor, points: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a rough inverse Hessian, as a function of a sorted subset and its vectors."""


@dataclass
class Limits:
    """When to stop; each tensor has an entry for each problem."""

    #: Converged, if the next step promises less than this share of the value.
    tolerance: float
    #: Or, as happens at kinks, if the later half of the rounds gained less than this share,
    stall: Tensor
    #: in at least this many accepted steps.
    patience: Tensor
    #: The most evaluations.
    budget: Tensor


@dataclass
class Minimum:
    """Where each problem ended."""

    points: Tensor
    values: Tensor
    converged: Tensor
    evaluations: Tensor


class _Memory:
    """The last steps s and their changes y of the gradient, in a ring.

    The two-loop recursion solves two systems with the triangle ``s_i . y_j``, for i no later than
    j. Keeping its inverse turns the loops into products (Byrd, Nocedal and Schnabel,
    "Representations of Quasi-Newton Matrices and Their Use in Limited Memory Methods").
    """

    def __init__(self, points: Tensor) -> None:
        self.steps, self.changes = points.new_empty((2, len(points), _MEMORY, points.shape[1]))
        self.inverse = np.zeros((len(points), _MEMORY, _MEMORY))
        self.curvatures, self.count = np.zeros((len(points), _MEMORY)), 0

    def keep(self, rows: NDArray) -> None:
        self.steps, self.changes = self.steps[rows], self.changes[rows]
        self.inverse, self.curvatures = self.inverse[rows], self.curvatures[rows]

    def add(self, step: Tensor, change: Tensor, least: NDArray) -> NDArray:
        """Return the curvatures ``s . y``; a problem skips a step whose is not above `least`."""
        slot, self.count = self.count % _MEMORY, self.count + 1
        self.steps[:, slot], self.changes[:, slot] = step, change
        products = _products(self.steps[:, : self.count], change)
        curvature = self.curvatures[:, slot] = products[:, slot]
        weight = np.where(curvature > least, 1 / curvature, 0.0)
        inverse = self.inverse[:, : self.count, : self.count]
        inverse[:, slot] = inverse[:, :, slot] = 0
        inverse[:, :, slot] = -weight[:, None] * np.einsum("bij,bj->bi", inverse, products)
        inverse[:, slot, slot] = weight
        return curvature

    def solve(self, gradient: Tensor, initial: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the inverse Hessian, updated from `initial`, times `gradient`."""
        if self.count == 0:
            return initial(gradient)
        steps, changes = self.steps[:, : self.count], self.changes[:, : self.count]
        inverse = self.inverse[:, : self.count, : self.count]
        factors = np.einsum("bij,bj->bi", inverse, _products(steps, gradient))
        result = initial(_combined(gradient, -factors, changes))
        rest = self.curvatures[:, : self.count] * factors - _products(changes, result)
        return _combined(result, np.einsum("bji,bj->bi", inverse, rest), steps)


def _host(values: Tensor) -> NDArray:
    return values.cpu().numpy()


def _column(values: NDArray, like: Tensor) -> Tensor:
    return torch.from_numpy(values[:, None]).to(like)


def _dot(a: Tensor, b: Tensor) -> NDArray:
    return _host(torch.linalg.vecdot(a, b))


def _products(vectors: Tensor, other: Tensor) -> NDArray:
    return _host(torch.bmm(other[:, None], vectors.mT))[:, 0]


def _combined(base: Tensor, factors: NDArray, vectors: Tensor) -> Tensor:
    return torch.baddbmm(base[:, None], _column(factors, base), vectors)[:, 0]


def _where(mask: NDArray, a: Tensor, b: Tensor) -> Tensor:
    return a if mask.all() else a.where(torch.from_numpy(mask[:, None]).to(a.device), b)


def minimize(problem: Problem, points: Tensor, limits: Limits) -> Minimum:
    """Minimize each problem, from its row of `points`."""
    rows = torch.arange(len(points), device=points.device)
    values, gradient = problem.evaluate(rows, points)
    best = Minimum(points.clone(), values.clone(), values <= 0, torch.ones_like(rows))
    rows = rows[(values > 0) & values.isfinite() & gradient.sum(1).isfinite()]
    if len(rows) == 0:
        return best
    points, value, gradient = points[rows], _host(values[rows]), gradient[rows]
    stall, patience, budget = (
        _host(x[rows]) for x in (limits.stall, limits.patience, limits.budget)
    )
    inverse, subset = problem.preconditioner(rows, points), torch.arange(len(rows)).to(rows)
    past, steps_taken = value[:, None], np.zeros((len(rows), 1), int)
    scale, accepted = np.full_like(value, _FIRST_SCALE), np.ones_like(value, bool)
    memory, step, slope = _Memory(points), torch.zeros_like(points), np.zeros_like(value)
    rounds, renewal = 1, _RENEWAL

    while True:
        with np.errstate(all="ignore"):
            if accepted.any():
                fresh = memory.solve(gradient, lambda x: _column(scale, x) * inverse(subset, x))  # noqa: B023
                promise = _dot(gradient, fresh)
                # The objective cannot fall below zero, so no step may promise that it does.
                share = -np.minimum(value / abs(promise), 1.0)
                step = _where(accepted, fresh * _column(share, fresh), step)
                slope = np.where(accepted, share * promise, slope)
        middle = (rounds - 1) // 2
        stalled = past[:, middle] - value <= stall * value
        stalled &= steps_taken[:, -1] - steps_taken[:, middle] >= patience
        converged = stalled | (-slope <= 2 * limits.tolerance * value)
        finished = converged | (rounds >= budget)
        if finished.any():
            ended, left = rows[finished], ~finished
            best.points[ended], best.evaluations[ended] = points[finished], rounds
            best.values[ended] = best.values.new_tensor(value[finished])
            best.converged[ended] = best.converged.new_tensor(converged[finished])
            if not left.any():
                return best
            rows, subset, points, gradient, step = (
                x[left] for x in (rows, subset, points, gradient, step)
            )
            value, slope, scale, past, steps_taken, stall, patience, budget = (
                x[left] for x in (value, slope, scale, past, steps_taken, stall, patience, budget)
            )
            memory.keep(left)

        trial_points, rounds = points + step, rounds + 1
        values, trial_gradient = problem.evaluate(rows, trial_points)
        trial = _host(values)
        accepted = (trial <= value + _ARMIJO * slope) & np.isfinite(_host(trial_gradient.sum(1)))
        points, before = _where(accepted, trial_points, points), gradient
        gradient = _where(accepted, trial_gradient, gradient)
        if rounds >= renewal:
            inverse, subset = problem.preconditioner(rows, points), torch.arange(len(rows)).to(rows)
            renewal *= 3

        with np.errstate(all="ignore"):
            change, least = gradient - before, -1e-3 * slope
            curvature = memory.add(step, change, least)
            secant_scale = curvature / _dot(change, inverse(subset, change))
            scale = np.where(curvature > least, secant_scale, scale * (1 + accepted))
            if not accepted.all():
                # A rejected step shrinks to the minimum of the parabola through what is known.
                shrink = np.nan_to_num(-slope / (2 * (trial - value - slope))).clip(0.1, 0.5)
                step, slope = step * _column(shrink, step), slope * shrink
        value = np.where(accepted, trial, value)
        past = np.column_stack([past, value])
        steps_taken = np.column_stack([steps_taken, steps_taken[:, -1] + accepted])
