"""Join pairs of points: Dijkstra's algorithm finds a route on a graph, which is then relaxed.

A graph is a tuple: its nodes' coordinates ``(n0, n1, n2, 3)``, the cells between two neighbours,
the steps ``(K,)`` from a node's flat index to those that it is linked to, the lengths ``(N, K)`` of
these links, and the shortest one of each node. One search serves all pairs with the same start.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.grid._field_numba import (
    ROUGHNESS,
    WIDTH,
    Vector,
    add,
    length,
    nearest,
    norm,
    row,
    sample,
    store,
    times,
)
from pointcloud_manifold.ops.grid._relax_numba import relax
from pointcloud_manifold.ops.runtime.jit import inline, jit
from pointcloud_manifold.ops.runtime.simd import zeros

#: In cells, the spacing of the midpoint rule: while a path is sought, in a reported length, and
#: while it is polished. The rule's error ripples as a path moves, which pins it at kinks.
_COARSE, _FINE, _FINEST = 2.0, 1.0, 0.25
#: A path has a segment for each this many cells, and some to spare.
_SEGMENT, _SPARE_SEGMENTS = 6.0, 6
#: An end is linked to this many nodes on either side, along each axis.
_REACH = 2
_MAX_AROUND = (2 * _REACH) ** 3
#: Paths are relaxed until a step gains less than this share; further if they are polished.
_TOLERANCE, _POLISH = 2e-4, 1e-6

#: These kernels meet no NaN, so the compiler may drop products with a constant zero.
kernel = jit(fastmath={"nnan", "nsz", "contract"})


@kernel
def measure_links(table: NDArray, starts: NDArray, ends: NDArray, lengths: NDArray) -> None:
    """Fill in the lengths of straight segments."""
    for i in range(len(starts)):
        lengths[i] = length(table, row(starts, i), row(ends, i), _FINE)


@inline
def _nodes_around(shape: Any, stride: int, x: Vector) -> NDArray:
    """Return the flat indices of the nodes that `x` is linked to."""
    i, j, k = int(x[0] / stride + 0.5), int(x[1] / stride + 0.5), int(x[2] / stride + 0.5)
    found, count = zeros((_MAX_AROUND,), np.int64), 0
    for a in range(max(0, i - _REACH), min(shape[0], i + _REACH)):
        for b in range(max(0, j - _REACH), min(shape[1], j + _REACH)):
            for c in range(max(0, k - _REACH), min(shape[2], k + _REACH)):
                found[count] = (a * shape[1] + b) * shape[2] + c
                count += 1
    return found[:count]


@kernel
def search(table: NDArray, graph: Any, start: Vector, reached: NDArray, parents: NDArray) -> None:
    """Fill in each node's distance from `start`, and the node before it on its route, or -1.

    No heap is needed. A node's distance is final if its shortest link is longer than its lag behind
    the nearest open node, and each pass closes all such nodes (Crauser, Mehlhorn, Meyer and
    Sanders, "A Parallelization of Dijkstra's Shortest Path Algorithm").
    """
    grid, stride, steps, links, shortest = graph
    nodes, around = grid.reshape(-1, 3), _nodes_around(grid.shape, stride, start)
    open_nodes, n_open = zeros((len(nodes),), np.int64), len(around)
    reached.fill(math.inf)
    for i, node in enumerate(around):
        reached[node], parents[node] = length(table, start, row(nodes, node), _COARSE), -1
        open_nodes[i] = node
    while n_open:
        least = math.inf
        for i in range(n_open):
            least = min(least, reached[open_nodes[i]])
        for i in range(n_open - 1, -1, -1):
            node = np.uint64(open_nodes[i])
            if reached[node] <= least + shortest[node]:
                n_open -= 1
                open_nodes[i], distance = open_nodes[n_open], reached[node]
                for k in range(len(steps)):  # A link that leaves the grid is infinitely long.
                    total, other = distance + links[node, k], node + np.uint64(steps[k])
                    if total < reached[min(other, np.uint64(len(nodes) - 1))]:
                        if reached[other] == math.inf:
                            open_nodes[n_open], n_open = other, n_open + 1
                        reached[other], parents[other] = total, node


@inline
def _respace(points: NDArray, marks: NDArray, out: NDArray) -> None:
    """Fill `out` with points of a polyline, evenly spaced in its increasing `marks`."""
    t = 0
    for i in range(len(out) - 1):
        mark = marks[-1] * i / (len(out) - 1)
        while t < len(points) - 2 and marks[t + 1] < mark:
            t += 1
        share = (mark - marks[t]) / (marks[t + 1] - marks[t] + 1e-300)
        store(out, i, add(row(points, t), share, add(row(points, t + 1), -1.0, row(points, t))))
    store(out, len(out) - 1, row(points, len(points) - 1))


@inline
def _report(table: NDArray, path: NDArray, n_parts: int, scores: NDArray, out: NDArray) -> None:
    """Measure a path into `scores`, and fill `out` with points of it at constant speed."""
    count = (len(path) - 1) * n_parts
    points, marks = zeros((count + 1, 3), np.float64), zeros((count + 1,), np.float64)
    blur = widths = 0.0
    for t in range(len(path) - 1):
        start = row(path, t)
        step = add((0.0, 0.0, 0.0), 1 / n_parts, add(row(path, t + 1), -1.0, start))
        for part in range(n_parts):
            i, middle = t * n_parts + part, add(start, part + 0.5, step)
            size = norm(times(sample(table, middle)[0], step))
            marks[i + 1] = marks[i] + size
            blur += size * nearest(table, middle, ROUGHNESS) ** 2
            widths += norm(step) / nearest(table, middle, WIDTH)
            store(points, i, add(start, part, step))
    store(points, count, row(path, len(path) - 1))
    scores[0], scores[1], scores[2] = marks[count], blur, widths
    if len(out):
        _respace(points, marks, out)


@inline
def _route(graph: Any, parents: NDArray, start: Vector, last: int, end: Vector) -> NDArray:
    """Return evenly spaced points of the route that leaves the graph at the node `last`."""
    count, node = 2, last
    while node >= 0:
        count, node = count + 1, parents[node]
    nodes = graph[0].reshape(-1, 3)
    route, marks = zeros((count, 3), np.float64), zeros((count,), np.float64)
    store(route, 0, start)
    store(route, count - 1, end)
    for t in range(count - 2, 0, -1):
        store(route, t, row(nodes, last))
        last = parents[last]
    for t in range(1, count):
        marks[t] = marks[t - 1] + norm(add(row(route, t), -1.0, row(route, t - 1)))
    path = zeros((int(marks[-1] / _SEGMENT) + _SPARE_SEGMENTS + 1, 3), np.float64)
    _respace(route, marks, path)
    return path


@kernel
def join(
    table: NDArray,
    graph: Any,
    tree: tuple[NDArray, NDArray],
    polish: bool,
    pairs: NDArray,
    scores: NDArray,
    ends: NDArray,
    paths: NDArray,
) -> None:
    """Find the paths between `pairs` ``(B, 2, 3)``, whose common start has the search `tree`.

    See `paths.Paths` for the results. Polishing improves `ends` and `paths`, and not `scores`.
    """
    grid, stride, (reached, parents) = graph[0], graph[1], tree
    nodes, unused = grid.reshape(-1, 3), zeros((3,), np.float64)
    for p in range(len(pairs)):
        start, end = row(pairs[p], 0), row(pairs[p], 1)
        least, last = math.inf, -1
        if norm(add(end, -1.0, start)) < 4 * _REACH * stride:
            least = length(table, start, end, _COARSE)
        for node in _nodes_around(grid.shape, stride, end):
            if reached[node] < least:
                total = reached[node] + length(table, row(nodes, node), end, _COARSE)
                least, last = (total, node) if total < least else (least, last)
        path = _route(graph, parents, start, last, end)
        size = norm(add(row(path, 1), -1.0, start))
        scores[p, 3] = relax(table, path, 1 + int(size / _COARSE), _TOLERANCE, ends[p])
        _report(table, path, 1 + int(size / _FINE), scores[p], paths[p])
        if polish:
            relax(table, path, 1 + int(size / _FINEST), _POLISH, ends[p])
            _report(table, path, 1 + int(size / _FINE), unused, paths[p])
