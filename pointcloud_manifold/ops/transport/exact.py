"""The optimal transport between two clouds of equal mass and any sizes.

This is the network simplex method (Ahuja, Magnanti and Orlin, "Network Flows"). POT's does not stop
at Ctrl-C, holds five times the memory, and loses small costs beside large ones.
"""

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.transport._costs import (
    NEGLIGIBLE,
    at_unit_size,
    reduced_costs,
    row_blocks,
)
from pointcloud_manifold.ops.transport._simplex_numba import Tree, improve, set_potentials

#: The largest cost, once rounded. Sums along a path of 2**15 nodes stay within int64.
_TOP = 2**47
#: Costs are rounded anew if the plan's mean cost is below this.
_COARSE = 2**32
#: They are then capped at this many times the largest that the plan uses.
_HEADROOM = 16


def transport(a: NDArray, b: NDArray, power: float = 2.0) -> tuple[NDArray, NDArray, NDArray]:
    """Return the plan for which ``sum(masses * |a[rows] - b[columns]| ** power)`` is least.

    Parameters
    ----------
    a : ndarray, shape (n, D)
    b : ndarray, shape (m, D)
        Finite points, with n + m at most 2**15. Each cloud shares the mass one among its points.
    power : float
        At least 1.

    Returns
    -------
    rows, columns : ndarray of int64, shape (n + m - 1,)
    masses : ndarray of float64, shape (n + m - 1,)
        Some may be zero.
    """
    if len(a) > len(b):  # Each pivot takes the best of a row, so long rows make for fewer.
        columns, rows, masses = transport(b, a, power)
        return rows, columns, masses
    a, b = at_unit_size(a, b, power)
    axis = np.ptp(np.concatenate([a, b]), axis=0).argmax()
    first, second = (np.argsort(x[:, axis], kind="stable") for x in (a, b))
    tree = _staircase(len(a), len(b))
    if a.shape[1] > 1:
        _optimize(tree, a[first], b[second], power)
    rows, columns, masses = _plan(tree, len(a), len(b))
    return first[rows], second[columns], masses


def _staircase(n: int, m: int) -> Tree:
    """Return the tree that fills the columns in order from the rows in order.

    Each row has a trifle more to give, which the last column takes. Then no arc of any tree is
    empty, so every pivot lowers the cost and none can cycle.
    """
    unit, nodes = 2 * n + 1, np.arange(n + m)
    of_rows, of_columns = np.arange(n) * (m * unit + 1), np.arange(m) * (n * unit)
    starts = np.concatenate([of_rows, of_columns])
    order = np.argsort(starts, kind="stable")
    places = np.argsort(order)
    parents = np.concatenate([n + of_rows // (n * unit), of_columns // (m * unit + 1)])
    parents[0] = -1
    flows = np.diff(starts[order], append=n * (m * unit + 1))[places]
    return Tree(parents, flows, np.where(np.isin(nodes, parents), n + m - places, 1), order, places)


def _plan(tree: Tree, n: int, m: int) -> tuple[NDArray, NDArray, NDArray]:
    """Return the tree's arcs, and their masses without the trifles."""
    rows, columns = np.sort([np.arange(1, n + m), tree.parents[1:]], axis=0)
    return rows, columns - n, (tree.flows[1:] + n) // (2 * n + 1) / (n * m)


def _optimize(tree: Tree, a: NDArray, b: NDArray, power: float) -> None:
    """Pivot on rounded costs, capped ever lower until those in use have enough digits.

    A plan that is optimal under a cap and uses no capped cost is optimal without it.
    """
    cap, least_cap = np.inf, NEGLIGIBLE
    while True:
        costs, cap = _rounded(reduced_costs(a, b, power), cap)
        potentials, row, n_idle = np.empty_like(tree.order), 0, 0
        set_potentials(costs, tree, potentials)
        while n_idle < len(a):
            row, n_idle = improve(costs, tree, potentials, row, n_idle)
        rows, columns, masses = _plan(tree, len(a), len(b))
        used = costs[rows, columns] * (masses > 0)
        del costs
        lower = max(least_cap, cap * _HEADROOM * (used.max() / _TOP))
        if used.max() > _TOP:
            cap = least_cap = cap * _HEADROOM
        elif 0 < used @ masses < _COARSE and lower < cap / _HEADROOM:
            cap = lower
        else:
            return


def _rounded(costs: NDArray, cap: float) -> tuple[NDArray, float]:
    """Round up in place, so that `cap` or the largest cost is `_TOP`, and capped ones one more."""
    cap, whole = max(min(cap, costs.max()), NEGLIGIBLE), costs.view(np.int64)
    for rows in row_blocks(costs):
        whole[rows] = np.ceil(costs[rows] / cap * _TOP).clip(max=_TOP + 1)
    return whole, cap
