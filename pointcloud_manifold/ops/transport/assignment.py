"""The optimal assignment between two clouds of one size.

An auction (Bertsekas) finds prices at which each point's partner is almost its best buy. Shortest
augmenting paths (Jonker and Volgenant) then make the assignment exact. SciPy takes those paths
from prices of zero, which makes them long, and it does not stop at Ctrl-C. Points on one line
or at very different scales can drag the bidding out, and are handed to `transport`.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from pointcloud_manifold.ops.runtime.simd import WIDE
from pointcloud_manifold.ops.transport._assignment_numba import BUDGET, augment, bid
from pointcloud_manifold.ops.transport._costs import (
    NEGLIGIBLE,
    at_unit_size,
    pair_costs,
    reduced_costs,
)
from pointcloud_manifold.ops.transport.exact import transport

#: The most points that callers should pass: the costs of all pairs are held in float64.
MAX_POINTS = 10_000
#: SciPy is as quick up to this size.
_FEW_POINTS = 128
_SHORTLIST = 64
#: Prices are capped whenever the best cost so far has fallen by this factor.
_SLACK = 100
#: Each round of the auction divides its step by this.
_REFINEMENT = 5
#: The auction's last step, in mean costs.
_LAST_STEP = 1e-6
#: The passes over the costs that auction and paths may take: about the time that `transport` needs.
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
    rows, columns, masses = transport(a, b, power)
    return columns[masses > 0][np.argsort(rows[masses > 0])]


def _pair_by_rank(a: NDArray, b: NDArray) -> NDArray:
    rows = np.empty(len(a), np.int64)
    rows[np.argsort(a, kind="stable")] = np.argsort(b, kind="stable")
    return rows


def _solve(points: NDArray, bidders: NDArray, targets: NDArray, power: float) -> NDArray | None:
    """Return a row of `targets` for each of ``points[bidders]``, or None if that takes long."""
    costs, copies = reduced_costs(points, targets, power, WIDE), np.bincount(bidders)
    allowance = iter(range(1 + _MAX_PASSES * len(bidders) ** 2 // BUDGET))
    if (prices := _Auction(costs, bidders).run(allowance)) is None:
        return None
    owners, waiting, n_waiting = np.full(len(bidders), -1), bidders.copy(), len(bidders)
    while n_waiting := augment(costs, prices, owners, waiting, n_waiting, copies):
        if next(allowance, None) is None:
            return None
    return _pair_by_rank(bidders, owners)


class _Auction:
    """Rounds of bidding in ever smaller steps, each starting from the last one's prices."""

    def __init__(self, costs: NDArray, bidders: NDArray) -> None:
        self._costs, self._bidders, shape = costs, bidders, (len(costs), _SHORTLIST)
        self._prices, self._owners = np.zeros(costs.shape[1]), bidders.copy()
        self._counts = np.zeros(len(costs), np.int64)
        self._lists = np.empty(shape, np.int32), np.empty(shape), self._counts, np.empty(len(costs))
        #: The least cost of an assignment so far, and what that was when prices were last capped.
        self._total = self._cap = self._cost()
        self._step = self._total / len(bidders)

    def run(self, allowance: Iterator[int]) -> NDArray | None:
        """Return the last prices. Each call that leaves bidders waiting draws on `allowance`."""
        prices, owners, size = self._prices, self._owners, len(self._owners)
        while True:
            total = self._total = min(self._total, self._cost())
            if total < self._cap / _SLACK:
                # No price need exceed an assignment's cost, and larger ones round costs away.
                # Small steps would take for ever to mend capped prices, so the steps start anew.
                self._cap, self._step = total, min(self._step, total)
                if prices.max() > total:
                    prices[:size] = np.minimum(prices[:size] - prices[:size].min(), total)
                    self._counts[:], self._step = 0, total
            if self._step <= _LAST_STEP * total / size or total < NEGLIGIBLE:
                return prices
            self._step /= _REFINEMENT
            owners[:], waiting, n_waiting = -1, self._bidders.copy(), size
            while n_waiting := bid(
                self._costs, prices, owners, waiting, n_waiting, self._lists, self._step, total
            ):
                if next(allowance, None) is None:
                    return None

    def _cost(self) -> float:
        return self._costs[self._owners, np.arange(len(self._owners))].sum()
