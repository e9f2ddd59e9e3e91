"""The pivots of the network simplex method, in whole numbers.

Nodes are the rows of `costs` and then its columns. Mass flows from rows to columns, along the arcs
of a spanning tree. On those, the cost is the row's potential less the column's.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.runtime.jit import jit

#: The entries and nodes that one call may visit: a few hundredths of a second.
_BUDGET = 2**25


class Tree(NamedTuple):
    """A spanning tree with the root 0. Each node and all below it are a run of `order`."""

    parents: NDArray
    flows: NDArray  #: between each node and its parent
    sizes: NDArray  #: the length of each node's run
    order: NDArray
    places: NDArray  #: where each node stands in `order`


@jit()
def set_potentials(costs: NDArray, tree: Tree, potentials: NDArray) -> None:
    """Write the potentials that belong to `tree`."""
    n, potentials[0] = len(costs), 0
    for node in tree.order[1:]:
        parent = tree.parents[node]
        step = costs[node, parent - n] if node < n else -costs[parent, node - n]
        potentials[node] = potentials[parent] + step


@jit()
def _push(tree: Tree, row: int, column: int, n: int) -> tuple[int, int, int]:
    """Send all that can go round the cycle which the arc from `row` to `column` closes.

    Returns the amount, the node whose arc runs dry, and the top of the cycle.
    """
    parents, flows, sizes = tree.parents, tree.flows, tree.sizes
    amount, dry, top, other = np.iinfo(np.int64).max, 0, row, column
    while top != other:
        if sizes[top] < sizes[other]:
            if top < n and flows[top] < amount:
                amount, dry = flows[top], top
            top = parents[top]
        else:
            if other >= n and flows[other] < amount:
                amount, dry = flows[other], other
            other = parents[other]
    for node, change in ((row, -amount), (column, amount)):
        while node != top:
            flows[node] += change if node < n else -change
            node = parents[node]
    return amount, dry, top


@jit()
def _regraft(
    tree: Tree, node: int, parent: int, flow: int, dry: int, top: int, branch: NDArray
) -> int:
    """Cut the tree above `dry`, and hang that branch from `parent` by its `node`.

    Returns the number of nodes that change their place. `branch` gets the branch's new order.
    """
    parents, flows, sizes, order, places = tree
    size, old, anchor = sizes[dry], places[dry], places[parent]
    for above, change in ((parents[dry], -size), (parent, size)):
        while above != top:
            sizes[above] += change
            above = parents[above]
    # The path from node to dry is reversed. Each on it brings its run, less that of the last.
    count, inner = 0, places[node]
    while parent != dry:
        start, stop = places[node], places[node] + sizes[node]
        sizes[node] = size - count
        for run in (order[start:inner], order[inner + count : stop]):
            for index in range(len(run)):
                branch[np.uint32(count + index)] = run[index]
            count += len(run)
        inner, flow, flows[node] = start, flows[node], flow
        following, parents[node] = parents[node], parent
        parent, node = node, following
    new = anchor + 1 - (size if old < anchor else 0)
    for place in range(old, new):
        _put(order, places, place, order[np.uint32(place + size)])
    for place in range(old - 1, new - 1, -1):
        _put(order, places, place + size, order[np.uint32(place)])
    for index in range(size):
        _put(order, places, new + index, branch[index])
    return size + abs(new - old)


@jit(inline="always")
def _put(order: NDArray, places: NDArray, place: int, node: int) -> None:
    order[np.uint32(place)], places[np.uint32(node)] = node, place  # Unsigned, they cannot wrap.


@jit()
def improve(costs: NDArray, tree: Tree, potentials: NDArray, row: int, n_idle: int) -> tuple:
    """From `row` on, let each row's best arc enter the tree if that lowers the total cost.

    Returns the next `row`, and `n_idle`: how many before it had no such arc. Once that is all of
    them, the tree is optimal.
    """
    n, m = costs.shape
    of_columns, branch, work = potentials[n:], np.empty_like(tree.order), 0
    while n_idle < n and work < _BUDGET:
        own, least = costs[row], potentials[row]
        for column in range(m):
            least = min(least, own[column] + of_columns[column])
        gain, n_idle, work = potentials[row] - least, n_idle + 1, work + m
        if gain:
            for column in range(m):
                if own[column] + of_columns[column] == least:
                    break
            amount, dry, top = _push(tree, row, n + column, n)
            node, parent, change = (row, n + column, -gain) if dry < n else (n + column, row, gain)
            for below in tree.order[tree.places[dry] : tree.places[dry] + tree.sizes[dry]]:
                potentials[np.uint32(below)] += change
            work += 2 * _regraft(tree, node, parent, amount, dry, top, branch)
            n_idle = 0
        row = (row + 1) % n
    return row, n_idle
