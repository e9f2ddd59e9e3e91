"""Farthest-point sampling in a k-d tree of `_packet_tree`.

A point's *gap* is its distance from the nearest chosen point. Each node stores which of its points
has the widest gap, so a new point needs to visit only the boxes that are nearer than that gap.
Sums are taken in order and without fused operations, so every processor breaks ties alike.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.neighbors._packet_tree import BOX, LEAF
from pointcloud_manifold.ops.runtime.jit import inline, kernel
from pointcloud_manifold.ops.runtime.simd import zeros

#: How many coordinates one call may read. Python notices Ctrl-C only between calls.
_BUDGET = 2**25


@inline
def _is_wider(place: int, other: int, gaps: NDArray, rows: NDArray) -> bool:
    return (gaps[place] > gaps[other]) | (gaps[place] == gaps[other]) & (rows[place] < rows[other])


@inline
def _update_widest(
    node: int, spans: NDArray, rows: NDArray, gaps: NDArray, widest: NDArray
) -> None:
    if node < len(spans) // 2:
        best, other = widest[2 * node], widest[2 * node + 1]
        widest[node] = other if _is_wider(other, best, gaps, rows) else best
    else:
        best = spans[node, 0] * LEAF
        for place in range(best + 1, best + LEAF):
            best = place if _is_wider(place, best, gaps, rows) else best
        widest[node] = best


@kernel
def pick(
    tree: Any, gaps: NDArray, widest: NDArray, least: float, chosen: NDArray, count: int
) -> tuple[int, bool]:
    """Fill `chosen` from `count` on. Return the new count, and whether more can follow.

    `gaps` are squared, in the order of the leaves. `widest` holds each node's index into them.
    """
    leaves, rows, nodes, spans = tree
    n_leaves, dim, _ = leaves.shape
    visited = zeros((2 * n_leaves,), np.int64)
    point, squared = zeros((dim,), np.float64), zeros((LEAF,), np.float64)
    if count == 0:
        for node in range(2 * n_leaves - 1, 0, -1):
            _update_widest(node, spans, rows, gaps, widest)
    work = 0
    while count < len(chosen) and gaps[widest[1]] >= least:
        if work > _BUDGET:
            return count, True
        chosen[count] = row = rows[widest[1]]
        for axis in range(dim):
            point[axis] = leaves[widest[1] // LEAF, axis, widest[1] % LEAF]
        visited[0], n_visited, index = 1, 1, 0
        while index < n_visited:
            parent = visited[index]
            index += 1
            for child in range(2 * parent, 2 * parent + 2 * (parent < n_leaves)):
                to_box = 0.0
                for axis in range(dim):
                    low, high = nodes[child, BOX + axis], nodes[child, BOX + dim + axis]
                    to_box += (min(max(point[axis], low), high) - point[axis]) ** 2
                visited[n_visited] = child
                n_visited += to_box <= gaps[widest[child]]
        for node in visited[n_visited - 1 :: -1]:
            if node >= n_leaves:
                leaf = spans[node, 0]
                for lane in range(LEAF):
                    squared[lane] = 0
                for axis in range(dim):
                    x = point[axis]
                    for lane in range(LEAF):
                        squared[lane] += (leaves[leaf, axis, lane] - x) ** 2
                for lane in range(LEAF):
                    place = leaf * LEAF + lane
                    gaps[place] = -1 if rows[place] == row else min(gaps[place], squared[lane])
            _update_widest(node, spans, rows, gaps, widest)
        count, work = count + 1, work + n_visited * LEAF * dim
    return count, False
