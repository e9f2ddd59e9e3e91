"""Shorten a polyline ``(T + 1, 3)`` under a tabulated metric, with its ends fixed.

With the metric frozen, a path is a chain of springs, and their equilibrium is a Gauss-Newton step.
Two running sums give it, as in `solvers.boundary_value.energy`.
"""

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.grid._field_numba import (
    TOO_LONG,
    ZERO,
    Symmetric,
    Vector,
    add,
    add_matrix,
    dot,
    norm,
    row,
    sample,
    store,
    times,
)
from pointcloud_manifold.ops.runtime.jit import inline
from pointcloud_manifold.ops.runtime.simd import zeros

#: The damping of the metric: a share of its trace, and of the table's typical entry, which is one.
_DAMPING, _FLOOR = 1e-3, 1e-8
_IDENTITY = (1.0, 0.0, 0.0, 1.0, 0.0, 1.0)
#: A step is accepted if it gains this share of what its slope predicts (Armijo's condition).
_ARMIJO = 0.05
_MAX_EVALUATIONS = 60


@inline
def _inverse(s: Symmetric) -> Symmetric:
    top = s[3] * s[5] - s[4] * s[4], s[2] * s[4] - s[1] * s[5], s[1] * s[4] - s[2] * s[3]
    rest = s[0] * s[5] - s[2] * s[2], s[1] * s[2] - s[0] * s[4], s[0] * s[3] - s[1] * s[1]
    return add_matrix(ZERO + ZERO, 1 / dot((s[0], s[1], s[2]), top), top + rest)


@inline
def _damped_inverse_square(s: Symmetric) -> Symmetric:
    a, b, c = (s[0], s[1], s[2]), (s[1], s[3], s[4]), (s[2], s[4], s[5])
    g = dot(a, a), dot(a, b), dot(a, c), dot(b, b), dot(b, c), dot(c, c)
    return _inverse(add_matrix(g, _DAMPING * (g[0] + g[3] + g[5]) + _FLOOR, _IDENTITY))


@inline
def _evaluate(table: NDArray, path: NDArray, n_parts: int, gradient: NDArray) -> float:
    """Return the length, with `n_parts` midpoints in each segment, and fill in its gradient."""
    total, carried = 0.0, ZERO
    for t in range(len(path) - 1):
        start = row(path, t)
        step = add(ZERO, 1 / n_parts, add(row(path, t + 1), -1.0, start))
        at_start, at_end = carried, ZERO
        for part in range(n_parts):
            s, first, second, third = sample(table, add(start, part + 0.5, step))
            image = times(s, step)
            size = norm(image)
            unit, share = add(ZERO, 1 / (size + 1e-300), image), (part + 0.5) / n_parts
            slope = (
                dot(unit, times(first, step)),
                dot(unit, times(second, step)),
                dot(unit, times(third, step)),
            )
            pull = times(s, unit)
            at_start = add(add(at_start, 1 - share, slope), -1 / n_parts, pull)
            at_end = add(add(at_end, share, slope), 1 / n_parts, pull)
            total += size
        store(gradient, t, at_start)
        carried = at_end
    store(gradient, len(path) - 1, carried)
    return total


@inline
def _compliance(springs: NDArray, t: int) -> Symmetric:
    return row(springs, 2 * t) + row(springs, 2 * t + 1)


@inline
def _newton_step(
    springs: NDArray, stiffness: Symmetric, gradient: NDArray, moves: NDArray
) -> float:
    """Fill in the moves at which the springs balance the gradient; return their slope's size."""
    tension, stretch = ZERO, ZERO
    for t in range(1, len(moves) - 1):
        tension = add(tension, 1.0, row(gradient, t))
        stretch = add(stretch, 1.0, times(_compliance(springs, t), tension))
    tension, move, slope = add(ZERO, -1.0, times(stiffness, stretch)), ZERO, 0.0
    for t in range(1, len(moves) - 1):
        move = add(move, 1.0, times(_compliance(springs, t - 1), tension))
        tension = add(tension, 1.0, row(gradient, t))
        store(moves, t, move)
        slope -= dot(move, row(gradient, t))
    return slope


@inline
def relax(table: NDArray, path: NDArray, n_parts: int, tolerance: float, ends: NDArray) -> bool:
    """Move the nodes by conjugate gradients, until a step gains under `tolerance` of the length.

    `ends` gets the unit velocities with which the path leaves its two ends. Return whether the
    table's border, or that of the metric's domain, stood in the way.
    """
    n_nodes = len(path)
    work = zeros((7, n_nodes, 3), np.float64)
    gradient, moves, direction, trial, trial_gradient = work[0], work[1], work[2], work[3], work[4]
    springs, total = work[5:].reshape(-1, 3), ZERO + ZERO
    value = _evaluate(table, path, n_parts, gradient)
    if value > TOO_LONG or value == 0:
        return value > 0
    for t in range(n_nodes - 1):
        step = add(row(path, t + 1), -1.0, row(path, t))
        s = sample(table, add(row(path, t), 0.5, step))[0]
        size = norm(times(s, step)) + 0.01 * value / n_nodes + _FLOOR * norm(step)
        compliance = add_matrix(ZERO + ZERO, size, _damped_inverse_square(s))
        store(springs, 2 * t, compliance[:3])
        store(springs, 2 * t + 1, compliance[3:])
        total = add_matrix(total, 1.0, compliance)
    stiffness = _inverse(total)

    blocked, accepted, share, slope, squared, memory, small = False, True, 1.0, 0.0, 1.0, 0.0, 0
    for _ in range(_MAX_EVALUATIONS):
        if accepted:  # Polak and Ribiere's direction, or the plain one if that is too flat.
            before, squared = squared, _newton_step(springs, stiffness, gradient, moves)
            turn, slope = max(0.0, squared - memory) / before, 0.0
            for t in range(1, n_nodes - 1):
                slope -= dot(row(direction, t), row(gradient, t))
            turn = turn if turn * slope > -squared / 2 else 0.0
            slope = squared + turn * slope
            for t in range(1, n_nodes - 1):
                store(direction, t, add(row(moves, t), turn, row(direction, t)))
        if share * slope <= tolerance * value / 4:
            break
        clamped = False
        for t in range(n_nodes):
            for axis in range(table.ndim - 1):
                free = path[t, axis] + share * direction[t, axis]
                trial[t, axis] = min(max(free, 0.0), table.shape[axis] - 1.0)
                clamped |= trial[t, axis] != free
        gain = value - _evaluate(table, trial, n_parts, trial_gradient)
        blocked |= (clamped and gain > 0) or gain < -TOO_LONG
        accepted = gain >= _ARMIJO * share * slope
        # The next share is at the minimum of the parabola through what is known.
        best = 0.5 / max(1 - gain / (share * slope), 0.25)
        share *= best if best > 0.2 else 0.2
        if accepted:
            value, memory = value - gain, 0.0
            for t in range(n_nodes):
                memory -= dot(row(moves, t), row(trial_gradient, t))
                store(path, t, row(trial, t))
                store(gradient, t, row(trial_gradient, t))
            small = small + 1 if gain < tolerance * value else 0
            if small == 2:
                break
    for end in range(2):
        t, following = (0, 1) if end == 0 else (n_nodes - 1, n_nodes - 2)
        store(ends, end, _velocity(table, row(path, t), row(path, following), row(gradient, t)))
    return blocked


@inline
def _velocity(table: NDArray, end: Vector, following: Vector, gradient: Vector) -> Vector:
    """Solve ``G v = -gradient``. Where G is singular, v follows the segment."""
    s, step = sample(table, end)[0], add(following, -1.0, end)
    guess = add(ZERO, 1 / (norm(times(s, step)) + _FLOOR * norm(step) + 1e-300), step)
    residual = add(gradient, 1.0, times(s, times(s, guess)))
    return add(guess, -1.0, times(_damped_inverse_square(s), residual))
