"""The optimal assignment between two clouds of one size.

An auction (Bertsekas) finds prices at which each point's partner is almost its cheapest target.
Shortest augmenting paths (Jonker and Volgenant) then make the assignment exact. SciPy searches for
those paths from prices of zero, which makes them several times longer. On points that lie on a line
or at very different scales the auction converges slowly, and `transport` takes over.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from pointcloud_manifold.ops.runtime.simd import WIDE
from pointcloud_manifold.ops.transport._assignment_numba import BUDGET, augment, bid
from pointcloud_manifold.ops.transport._costs import (
    at_unit_size,
    pair_costs,
    reduced_costs,
)
from pointcloud_manifold.ops.transport.exact import transport

#: SciPy is as quick up to this size.
_FEW_POINTS = 128
#: How many of its cheapest targets each bidder remembers.
_SHORTLIST = 64
#: Prices are capped whenever the best cost so far has fallen by this factor.
_SLACK = 100
#: Each round of the auction divides its step by this.
_REFINEMENT = 5
#: The auction's last step, as a share of the mean cost of a pair.
_LAST_STEP = 1e-6
#: `transport` takes over after the work of this many passes over the matrix of costs.
_MAX_PASSES = 100


def assign(a: NDArray, b: NDArray, power: float = 2.0) -> NDArray:
    """Return the order `rows` for which ``sum(|a - b[rows]| ** power)`` is least.

    Parameters
    ----------
    a, b : ndarray, shape (n, D)
        Finite points.
    power : float
        At least 1.

    Returns
    -------
    ndarray of int64, shape (n,)
    """
    if a.shape[1] == 1:
        return _pair_by_rank(a[:, 0], b[:, 0])
    a, b = at_unit_size(a, b, power)
    if len(a) <= _FEW_POINTS:
        return linear_sum_assignment(pair_costs(a, b, power))[1].astype(np.int64)
    # Copies of a point bid as one, so the cloud with more of them does the bidding.
    (x, of_a), (y, of_b) = (np.unique(c, axis=0, return_inverse=True) for c in (a, b))
    if len(y) < len(x):
        if (rows := _solve(y, of_b.ravel(), a, power)) is not None:
            return np.argsort(rows)
    elif (rows := _solve(x, of_a.ravel(), b, power)) is not None:
        return rows
    rows, columns, _ = transport(a, b, power)
    return columns[np.argsort(rows)]


def _pair_by_rank(a: NDArray, b: NDArray) -> NDArray:
    """Return, for each value of `a`, the index of the value of the same rank in `b`."""
    rows = np.empty(len(a), np.int64)
    rows[np.argsort(a, kind="stable")] = np.argsort(b, kind="stable")
    return rows


def _solve(points: NDArray, bidders: NDArray, targets: NDArray, power: float) -> NDArray | None:
    """Return a row of `targets` for each of ``points[bidders]``, or None if that takes long."""
    costs, copies = reduced_costs(points, targets, power, WIDE), np.bincount(bidders)
    # Each kernel call that leaves work undone takes one item from this.
    allowance = iter(range(1 + _MAX_PASSES * len(bidders) ** 2 // BUDGET))
    if (prices := _auction(costs, bidders, allowance)) is None:
        return None
    owners, waiting, n_waiting = np.full(len(bidders), -1), bidders.copy(), len(bidders)
    while n_waiting := augment(costs, prices, owners, waiting, n_waiting, copies):
        if next(allowance, None) is None:
            return None
    return _pair_by_rank(bidders, owners)


def _auction(costs: NDArray, bidders: NDArray, allowance: Iterator[int]) -> NDArray | None:
    """Return the prices after rounds of bidding in ever smaller steps, or None if that takes long.

    Each round starts from the prices of the last (Bertsekas' epsilon-scaling).
    """
    size, shape = len(bidders), (len(costs), _SHORTLIST)
    prices, owners, targets = np.zeros(costs.shape[1]), bidders.copy(), np.arange(size)
    counts = np.zeros(len(costs), np.int64)
    shortlists = np.empty(shape, np.int32), np.empty(shape), counts, np.empty(len(costs))
    # The cost of the best assignment so far, and what it was when the prices were last capped.
    best = cap = costs[owners, targets].sum()
    step = best / size
    while step > _LAST_STEP * best / size:
        step /= _REFINEMENT
        owners[:], waiting, n_waiting = -1, bidders.copy(), size
        while n_waiting := bid(costs, prices, owners, waiting, n_waiting, shortlists, step, best):
            if next(allowance, None) is None:
                return None
        best = min(best, costs[owners, targets].sum())
        if best < cap / _SLACK:
            cap, step = best, min(step, best)
            # No price needs to exceed the cost of an assignment, and adding a larger one rounds
            # the small costs away. Small steps would take long to correct the capped prices, so
            # the step grows again.
            if prices.max() > best:
                prices[:size] = np.minimum(prices[:size] - prices[:size].min(), best)
                counts[:], step = 0, best
    return prices
