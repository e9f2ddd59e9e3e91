"""The optimal transport between two clouds of equal mass and any sizes, by POT's simplex method.

POT stops when no pivot gains more than a rounding error of the largest cost. Between clouds that
almost coincide, all the costs that matter are smaller than that. So when a plan uses only tiny
costs, the large ones are capped and the problem is solved again.
"""

import math
import sys

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.transport._costs import at_unit_size, reduced_costs

#: The problem is solved again only if a cap lowers the largest cost by at least this factor.
_MIN_GAIN = 100
_POT_OPTIMAL = 1

type Plan = tuple[NDArray, NDArray, NDArray]


def transport(a: NDArray, b: NDArray, power: float = 2.0) -> Plan:
    """Return the plan for which ``sum(masses * |a[rows] - b[columns]| ** power)`` is least.

    Parameters
    ----------
    a : ndarray, shape (n, D)
    b : ndarray, shape (m, D)
        Finite points. Each cloud has mass one, shared equally among its points.
    power : float
        At least 1.

    Returns
    -------
    rows, columns : ndarray of int64, shape (k,)
    masses : ndarray of float64, shape (k,)
        All are positive, and k is below n + m.
    """
    if a.shape[1] == 1:
        return _in_sorted_order(a[:, 0], b[:, 0])
    costs = reduced_costs(*at_unit_size(a, b, power), power)
    while True:
        costs /= costs.max() or 1  # POT's tolerance suits costs of about 1.
        rows, columns, masses = _solve(costs)
        # Another plan differs from this one by cycles, each of which saves at most min(n, m) of the
        # costs used here. So no optimal plan uses a larger cost than their sum, capped or not.
        cap = 2 * min(costs.shape) * costs[rows, columns].max()
        if not 0 < cap < 1 / _MIN_GAIN:
            return rows, columns, masses
        np.minimum(costs, cap, out=costs)


def _in_sorted_order(a: NDArray, b: NDArray) -> Plan:
    """Return the optimal plan on a line, which matches the quantiles of both clouds."""
    n, m = len(a), len(b)
    starts = np.union1d(np.arange(n) * m, np.arange(m) * n)
    masses = np.diff(starts, append=n * m) / (n * m)
    return a.argsort(kind="stable")[starts // m], b.argsort(kind="stable")[starts // n], masses


def _solve(costs: NDArray) -> Plan:
    """Return POT's plan for a matrix of costs."""
    import ot  # The import takes seconds, and most programs never get here.

    # With whole numbers as masses the flows are exact, so no rounding error lands on a costly pair.
    (n, m), total = costs.shape, math.lcm(*costs.shape)
    supply, demand = np.full(n, total / n), np.full(m, total / m)
    flows, log = ot.emd(supply, demand, costs, numItermax=sys.maxsize, log=True)
    if log["result_code"] != _POT_OPTIMAL:
        raise RuntimeError(f"POT found no optimal transport plan: {log['warning']}")
    rows, columns = flows.nonzero()
    return rows, columns, flows[rows, columns] / total
