"""Nearest neighbours by the trees of `_packet_tree`.

Both clouds get a tree. A leaf of the queries' tree is a *packet* of close points, which walks the
targets' tree as one: it enters a box if any of its lanes could find a nearer point there.
The same two trees serve the opposite direction.

Bounding boxes prune poorly when all targets are about equally far, as from an untrained decoder's
blob to a surface around it. If the queries lie in a ball around c that holds no target, there is a
second lower bound. With u = q - c and s = t - c, the squared distance is ``|s|^2 + u.(u - 2 s)``.
Each node stores its smallest ``|s|^2``, its *clearance*, and its box bounds the small second term.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.neighbors._packet_tree import (
    AXIS,
    BOX,
    CUT,
    LEAF,
    MAX_DEPTH,
    Trees,
)
from pointcloud_manifold.ops.runtime.jit import inline, kernel
from pointcloud_manifold.ops.runtime.simd import (
    address,
    advance,
    count_less,
    full,
    load,
    lowest,
    stack,
    store,
    where_less,
)
from pointcloud_manifold.ops.runtime.simd_math import least, most
from pointcloud_manifold.ops.runtime.threads import parallel_for

#: The most coordinate differences in one call of the kernel, even if no box can be pruned. Python
#: notices Ctrl-C only between calls.
_WORST_CASE = 2**31
#: Up to this many targets, clearances save too little to be worth compiling their kernel.
_FEW_TARGETS = 2048


def search(queries: Trees, targets: Trees) -> NDArray:
    """Return the row ``(B, n)`` of the nearest target for each query."""
    n_clouds, n_packets, dim, _ = queries.leaves.shape
    nearest = np.empty((n_clouds, queries.n_points), np.int64)
    centres = np.empty((n_clouds, dim), queries.leaves.dtype)
    clearances = np.zeros(targets.nodes.shape[:2], centres.dtype)
    if targets.n_points > _FEW_TARGETS:
        shrink = 1 - 8 * dim * float(np.finfo(centres.dtype).eps)  # More than the bound's rounding.
        _find_clearances(queries.nodes, targets.leaves, targets.spans, shrink, centres, clearances)
    other_dim = None if dim == 3 else dim  # None compiles a variant whose loops are unrolled.
    step = max(1, _WORST_CASE // (LEAF * targets.leaves[0].size))

    def task(start: int, stop: int) -> None:
        for begin in range(start, stop, step):
            end = min(begin + step, stop)
            _search(queries[:4], targets[:4], centres, clearances, nearest, other_dim, begin, end)

    parallel_for(task, n_clouds * n_packets, seconds=1e-8 * dim * nearest.size)
    return nearest


@kernel
def _find_clearances(
    query_nodes: NDArray,
    leaves: NDArray,
    spans: NDArray,
    shrink: float,
    centres: NDArray,
    clearances: NDArray,
) -> None:
    """Write the queries' centres, and each node's least squared distance from there.

    The root gets zero if a target lies within the queries' ball, which turns this bound off.
    """
    n_clouds, n_leaves, dim, _ = leaves.shape
    for cloud in range(n_clouds):
        box, points, radius = query_nodes[cloud, 1, BOX:], address(leaves[cloud]), 0.0
        for axis in range(dim):
            centres[cloud, axis] = (box[axis] + box[dim + axis]) / 2
            side = box[dim + axis] - box[axis]
            radius += side * side / 4
        for node in range(2 * n_leaves - 1, 0, -1):
            if node < n_leaves:
                squared = min(clearances[cloud, 2 * node], clearances[cloud, 2 * node + 1])
            else:
                total = full(load(points, 0), 0)
                for axis in range(dim):
                    gap = load(points, (spans[node, 0] * dim + axis) * LEAF) - centres[cloud, axis]
                    total += gap * gap
                squared = shrink * lowest(total)
            clearances[cloud, node] = squared
            if squared <= radius:
                clearances[cloud, 1] = 0
                break


@inline
def _to_box(own: Any, box: Any, dim: int) -> Any:
    """Return the squared distances from the points of the packet `own` to a box."""
    total = full(load(own, 0), 0)
    for axis in range(dim):
        x = load(own, axis * LEAF)
        gap = x - least(most(x, full(x, box[axis])), full(x, box[dim + axis]))
        total += gap * gap
    return total


@inline
def _from_centre(own: Any, box: Any, centre: Any, clearance: float, dim: int) -> Any:
    """Return the second lower bound on the squared distances from a packet to a node."""
    total = full(load(own, 0), clearance)
    for axis in range(dim):
        u = load(own, axis * LEAF) - centre[axis]
        low, high = box[axis] - centre[axis], box[dim + axis] - centre[axis]
        total += least(u * (u - (low + low)), u * (u - (high + high)))
    return total


@inline
def _scan_leaf(own: Any, leaf: Any, labels: Any, best: Any, found: Any, dim: int) -> Any:
    """Return a packet's `best` squared distances and the rows `found`, after one more leaf."""
    for lane in range(0, LEAF, 2):
        x = load(own, 0)
        a, b = x - leaf[lane], x - leaf[lane + 1]
        first, second = a * a, b * b
        for start in range(LEAF, dim * LEAF, LEAF):
            x = load(own, start)
            a, b = x - leaf[start + lane], x - leaf[start + lane + 1]
            first, second = first + a * a, second + b * b
        found = where_less(first, best, full(found, labels[lane]), found)
        best = least(first, best)
        found = where_less(second, best, full(found, labels[lane + 1]), found)
        best = least(second, best)
    return best, found


@inline
def _walk(own: Any, box: Any, tree: Any, ball: Any, n_leaves: int, dim: int) -> Any:
    """Return the rows of the nearest targets to the packet `own`, with bounding box `box`."""
    (points, labels, records, spans), (centre, clear) = tree, ball
    best, found = full(load(own, 0), np.inf), load(labels, 0)
    pending, apart = stack(spans, MAX_DEPTH), clear[1] > 0
    pending[0], depth = 1, 1
    while depth:
        depth -= 1
        node = pending[depth]
        while True:
            record = advance(records, node * (BOX + 2 * dim))
            other = advance(record, BOX)
            if not count_less(_to_box(own, other, dim), best):
                break
            if apart and not count_less(_from_centre(own, other, centre, clear[node], dim), best):
                break
            if node >= n_leaves:
                start = spans[2 * node] * LEAF
                leaf, rows = advance(points, start * dim), advance(labels, start)
                best, found = _scan_leaf(own, leaf, rows, best, found, dim)
                break
            # The child on the packet's side of the cut comes first, and its sibling waits.
            axis = int(record[AXIS])
            node = 2 * node + (box[axis] + box[dim + axis] > record[CUT] + record[CUT])
            pending[depth] = node ^ 1
            depth += 1
    return found


@inline
def _repeats(box: Any, dim: int) -> bool:
    """Whether this leaf and the previous one hold only copies of one and the same point."""
    before = advance(box, -BOX - 2 * dim)
    for axis in range(dim):
        if not box[axis] == box[dim + axis] == before[axis] == before[dim + axis]:
            return False
    return True


@kernel
def _search(
    queries: Any,
    targets: Any,
    centres: NDArray,
    clearances: NDArray,
    nearest: NDArray,
    other_dim: int | None,
    begin: int,
    end: int,
) -> None:
    """Fill `nearest` for the packets from `begin` to `end`, which count through all clouds."""
    (packets, query_rows, query_nodes, query_spans), (leaves, rows, nodes, spans) = queries, targets
    n_leaves, n_packets = leaves.shape[1], packets.shape[1]
    dim = 3 if other_dim is None else other_dim
    lanes, record = stack(address(rows), LEAF), BOX + 2 * dim
    for job in range(begin, end):
        cloud, packet = job // n_packets, n_packets + job % n_packets
        first = query_spans[packet, 0]
        own = advance(address(packets), (cloud * n_packets + first) * dim * LEAF)
        box = advance(address(query_nodes), (2 * n_packets * cloud + packet) * record + BOX)
        # Copies of one point share their answer, which `lanes` still holds.
        if not (job > begin and packet > n_packets and _repeats(box, dim)):
            tree = (
                advance(address(leaves), cloud * n_leaves * dim * LEAF),
                advance(address(rows), cloud * n_leaves * LEAF),
                advance(address(nodes), 2 * n_leaves * cloud * record),
                address(spans),
            )
            centre = advance(address(centres), cloud * dim)
            ball = centre, advance(address(clearances), 2 * n_leaves * cloud)
            store(lanes, 0, _walk(own, box, tree, ball, n_leaves, dim))
        for lane in range(LEAF):
            nearest[cloud, query_rows[cloud, first * LEAF + lane]] = lanes[lane]
