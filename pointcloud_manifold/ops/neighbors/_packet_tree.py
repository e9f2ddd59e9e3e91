"""Balanced k-d trees whose leaves are SIMD vectors, built by Numba.

Each leaf holds `LEAF` points, stored coordinate by coordinate, so that one instruction handles a
coordinate of all of them. A node is split at the median of its widest axis, rounded to whole
leaves. The shape of the tree therefore depends only on the number of points.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.runtime.jit import inline, kernel
from pointcloud_manifold.ops.runtime.simd import (
    WIDE,
    address,
    advance,
    count_less,
    full,
    highest,
    load,
    lowest,
    store,
    where_less,
    zeros,
)
from pointcloud_manifold.ops.runtime.simd_math import least, most
from pointcloud_manifold.ops.runtime.threads import parallel_for

LEAF = WIDE
#: Offsets in a node's record: the split's value and axis, then the lower and the upper corner of
#: the bounding box.
CUT, AXIS, BOX = 0, 1, 2
MAX_DEPTH = 64
#: A large tree is built in subtrees of about this many leaves, each of which is one thread's job.
_LEAVES_AT_ONCE = 2**10


class Trees(NamedTuple):
    """A tree of L leaves on each cloud: node 1 is the root, and k has children 2k and 2k + 1."""

    leaves: NDArray  #: (B, L, D, LEAF) the points, padded with the last one; D is at least 3
    rows: NDArray  #: (B, L * LEAF) their rows in the cloud
    nodes: NDArray  #: (B, 2 L, BOX + 2 D)
    spans: NDArray  #: (2 L, 2) each node's first leaf, and how many it has
    n_points: int


def build(clouds: NDArray) -> Trees:
    """Return the trees of `clouds` ``(B, n, D)``, whose squared distances must all be finite."""
    n_clouds, n_points, dim = clouds.shape
    n_leaves, dim = -(-n_points // LEAF), max(dim, 3)
    arrays = (
        np.empty((n_clouds, n_leaves, dim, LEAF), clouds.dtype),
        np.empty((n_clouds, n_leaves * LEAF), np.int32),
        np.empty((n_clouds, 2 * n_leaves, BOX + 2 * dim), clouds.dtype),
        np.empty((2 * n_leaves, 2), np.int64),
    )
    _lay_out(arrays[-1])
    clouds, per_level = np.ascontiguousarray(clouds), 1e-9 * arrays[0].size
    # Split the top levels one at a time, so that all threads have work and Ctrl-C can stop it.
    width = 1
    while width * _LEAVES_AT_ONCE < n_leaves:
        task = functools.partial(_build, clouds, *arrays, width, False)
        parallel_for(task, n_clouds * width, seconds=per_level)
        width *= 2
    task = functools.partial(_build, clouds, *arrays, width, True)
    parallel_for(task, n_clouds * width, seconds=8 * per_level)
    return Trees(*arrays, n_points)


@kernel
def _lay_out(spans: NDArray) -> None:
    """Write each node's first leaf and number of leaves."""
    n_leaves = len(spans) // 2
    for node in range(2 * n_leaves - 1, 0, -1):
        spans[node, 1] = spans[2 * node, 1] + spans[2 * node + 1, 1] if node < n_leaves else 1
    spans[1, 0] = 0
    for node in range(1, n_leaves):
        spans[2 * node, 0] = spans[node, 0]
        spans[2 * node + 1, 0] = spans[node, 0] + spans[2 * node, 1]


@inline
def _bounding_box(points: Any, n_leaves: int, dim: int, record: Any) -> int:
    """Write the bounding box of some leaves into `record`, and return its widest axis."""
    lower, upper, widest = advance(record, BOX), advance(record, BOX + dim), 0
    for axis in range(dim):
        low = high = load(points, axis * LEAF)
        for leaf in range(1, n_leaves):
            x = load(points, (leaf * dim + axis) * LEAF)
            low, high = least(low, x), most(high, x)
        lower[axis], upper[axis] = lowest(low), highest(high)
        widest = axis if upper[axis] - lower[axis] > upper[widest] - lower[widest] else widest
    return widest


@inline
def _select(keys: Any, size: int, rank: int, low: float, high: float) -> tuple[float, float]:
    """Return the `keys` of ranks `rank` - 1 and `rank`, both of which lie in [low, high].

    The interval shrinks by counting the keys below a pivot. Unlike quickselect, that moves no data
    and has no branch to mispredict.
    """
    n_below, n_up_to, like, turn = 0, size, load(keys, 0), 0
    while low < high:
        turn += 1
        share = (rank - n_below) / (n_up_to - n_below) if turn % 3 else 0.5
        middle = lowest(full(like, low + share * (high - low)))  # Rounded as the lanes are.
        pivot = full(like, middle if low < middle < high else high)
        count, floor, ceiling = 0, full(like, low), full(like, high)
        below, above = floor, ceiling
        for i in range(0, size, LEAF):
            x = load(keys, i)
            count += count_less(x, pivot)
            below = most(below, where_less(x, pivot, x, floor))
            above = least(above, where_less(x, pivot, ceiling, x))
        if count <= rank:
            low, n_below = lowest(above), count
        if count >= rank:
            high, n_up_to = highest(below), count
    return high, low


@inline
def _misplaced(keys: Any, size: int, n_left: int, last: float, cut: float, places: Any) -> int:
    """List places to swap, ``places[i]`` with ``places[n_left + i]``, and return their number.

    Afterwards the first `n_left` keys are at most `last`, and the others at least `cut`.
    """
    right, n_high, n_low = advance(places, n_left), 0, 0
    for first in range(0, n_left, LEAF):
        for i in range(first, first + LEAF):
            places[n_high] = i
            n_high += keys[i] > last  # A branch here would be mispredicted half the time.
    for first in range(n_left, size, LEAF):
        for i in range(first, first + LEAF):
            right[n_low] = i
            n_low += keys[i] < cut
    # Keys equal to the cut may lie on either side, so they fill up the shorter list.
    i = 0 if n_high < n_low else n_left
    while n_high < n_low:
        places[n_high] = i
        n_high, i = n_high + (keys[i] == cut), i + 1
    while n_low < n_high:
        right[n_low] = i
        n_low, i = n_low + (keys[i] == cut), i + 1
    return n_high


@inline
def _swap(points: Any, labels: Any, left: Any, right: Any, count: int, dim: int) -> None:
    for pair in range(count):
        i, j = left[pair], right[pair]
        labels[i], labels[j] = labels[j], labels[i]
        x = advance(points, (i & -LEAF) * dim + (i & (LEAF - 1)))
        y = advance(points, (j & -LEAF) * dim + (j & (LEAF - 1)))
        for axis in range(0, dim * LEAF, LEAF):
            x[axis], y[axis] = y[axis], x[axis]


@inline
def _fill(cloud: NDArray, points: Any, labels: Any, n_leaves: int, dim: int) -> None:
    """Copy a cloud into the leaves in its own order, padding missing coordinates with zeros."""
    for leaf in range(n_leaves):
        for lane in range(LEAF):
            labels[leaf * LEAF + lane] = min(leaf * LEAF + lane, len(cloud) - 1)
        for axis in range(dim):
            values = advance(points, (leaf * dim + axis) * LEAF)
            for lane in range(LEAF):
                row = np.uint32(labels[leaf * LEAF + lane])
                values[lane] = cloud[row, axis] if axis < cloud.shape[1] else 0


@kernel
def _build(
    clouds: NDArray,
    leaves: NDArray,
    rows: NDArray,
    nodes: NDArray,
    spans: NDArray,
    width: int,
    descend: bool,
    begin: int,
    end: int,
) -> None:
    """Split nodes of the level that has `width` nodes, and with `descend` their subtrees too."""
    _, n_leaves, dim, _ = leaves.shape
    room = spans[width, 1] * LEAF
    spare, spare_places = zeros((room,), leaves.dtype), zeros((room,), np.int32)
    keys, places = address(spare), address(spare_places)
    for job in range(begin, end):
        cloud, node = job // width, width + job % width
        all_points, all_labels = address(leaves[cloud]), address(rows[cloud])
        records, top = address(nodes[cloud]), node
        if top == 1:
            _fill(clouds[cloud], all_points, all_labels, n_leaves, dim)
        while True:
            first, count = spans[node, 0], spans[node, 1]
            points = advance(all_points, first * dim * LEAF)
            record = advance(records, node * (BOX + 2 * dim))
            axis = _bounding_box(points, count, dim, record)
            if node < n_leaves:
                for leaf in range(count):
                    store(keys, leaf * LEAF, load(points, (leaf * dim + axis) * LEAF))
                size, n_left = count * LEAF, spans[2 * node, 1] * LEAF
                low, high = record[BOX + axis], record[BOX + dim + axis]
                last, cut = _select(keys, size, n_left, low, high)
                record[CUT], record[AXIS] = cut, axis
                n_pairs = _misplaced(keys, size, n_left, last, cut, places)
                labels, right = advance(all_labels, first * LEAF), advance(places, n_left)
                _swap(points, labels, places, right, n_pairs, dim)
                if descend:
                    node *= 2
                    continue
            while node != top and node % 2:
                node //= 2
            if node == top:
                break
            node += 1
    spare[0], spare_places[0] = 0, 0  # Or Numba frees them while the pointers are in use.
