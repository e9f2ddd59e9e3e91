"""Nearest neighbours in up to three dimensions, by k-d trees whose leaves are SIMD vectors.

Both clouds get a tree. A leaf of the queries' tree is a *packet* of close points, which walks the
targets' tree as one: it enters a box if any of its lanes could find a nearer point there.
The same two trees serve the opposite direction.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import njit
from numpy.typing import NDArray

from pointcloud_manifold.ops._jit import jit
from pointcloud_manifold.ops._simd import (
    LANES,
    address,
    advance,
    count_less,
    full,
    highest,
    load,
    lowest,
    stack,
    store,
    where_less,
)
from pointcloud_manifold.ops._threads import parallel_for

_LEAF = 2 * LANES
#: A node's record: the lower and upper corners of its box, then where it is cut and on which axis.
_UPPER, _CUT, _AXIS, _RECORD = 3, 6, 7, 8
_MAX_DEPTH = 64

_inline = njit(forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True)
_kernel = jit(error_model="numpy", no_cfunc_wrapper=True)


class Trees(NamedTuple):
    """A tree of L leaves on each cloud: node 1 is the root, and k has children 2k and 2k + 1."""

    columns: NDArray  #: (B, 3, L * _LEAF) the points leaf by leaf, filled up with repeats
    rows: NDArray  #: (B, L * _LEAF) their rows in the cloud
    nodes: NDArray  #: (B, 2 L, _RECORD)
    spans: NDArray  #: (2 L, 2) where each node's points start, and how many they are
    n_points: int


def build(clouds: NDArray) -> Trees:
    """Return the trees of `clouds` ``(B, n, D)``, whose squared distances must all be finite."""
    n_clouds, n_points, _ = clouds.shape
    n_leaves = -(-n_points // _LEAF)
    arrays = (
        np.empty((n_clouds, 3, n_leaves * _LEAF), clouds.dtype),
        np.empty((n_clouds, n_leaves * _LEAF), np.int32),
        np.empty((n_clouds, 2 * n_leaves, _RECORD), clouds.dtype),
        np.empty((2 * n_leaves, 2), np.int64),
    )
    _lay_out(arrays[-1])
    task = functools.partial(_build, np.ascontiguousarray(clouds), *arrays)
    parallel_for(task, n_clouds, seconds=2e-8 * n_clouds * n_points)
    return Trees(*arrays, n_points)


def search(queries: Trees, targets: Trees) -> NDArray:
    """Return the row ``(B, n)`` of the nearest target for each query."""
    nearest = np.empty((len(queries.rows), queries.n_points), np.int64)
    task = functools.partial(_search, queries[:4], targets[:4], nearest)
    parallel_for(task, queries.rows.size // _LEAF, seconds=3e-8 * nearest.size)
    return nearest


@_kernel
def _lay_out(spans: NDArray) -> None:
    n_leaves = len(spans) // 2
    for node in range(2 * n_leaves - 1, 0, -1):
        spans[node, 1] = spans[2 * node, 1] + spans[2 * node + 1, 1] if node < n_leaves else _LEAF
    spans[1, 0] = 0
    for node in range(1, n_leaves):
        spans[2 * node, 0] = spans[node, 0]
        spans[2 * node + 1, 0] = spans[node, 0] + spans[2 * node, 1]


@_inline
def _least(a: Any, b: Any) -> Any:
    return where_less(a, b, a, b)


@_inline
def _most(a: Any, b: Any) -> Any:
    return where_less(b, a, a, b)


@_inline
def _select(values: Any, size: int, rank: int, low: float, high: float) -> tuple[float, int]:
    """Return the value of `rank` among `values` in ``[low, high]``, and how many are smaller.

    This bisects the range by counting, which moves nothing and has no branch to mispredict.
    """
    n_smaller, like = 0, load(values, 0)
    while low < high:
        middle = lowest(full(like, (low + high) / 2))  # Rounded as the lanes are.
        pivot = full(like, middle if middle > low else high)
        count, floor, ceiling = 0, full(like, low), full(like, high)
        below, above = floor, ceiling
        for i in range(0, size, _LEAF):
            x = load(values, i)
            count += count_less(x, pivot)
            below = _most(below, where_less(x, pivot, x, floor))
            above = _least(above, where_less(x, pivot, ceiling, x))
        if count <= rank:
            low, n_smaller = lowest(above), count
        if count >= rank:
            high = highest(below)
    return low, n_smaller


@_inline
def _destinations(keys: Any, size: int, cut: float, n_left: int, n_ties: int, places: Any) -> None:
    """Give the keys below `cut`, and `n_ties` equal to it, the first `n_left` places."""
    left = 0
    for i in range(size):
        goes_left = int(keys[i] < cut)
        if n_ties and keys[i] == cut:
            goes_left, n_ties = 1, n_ties - 1
        right = n_left + i - left
        places[i] = right + ((left - right) & -goes_left)  # A branch would be a coin toss.
        left += goes_left


@_inline
def _permute(values: Any, size: int, places: Any, spare: Any) -> None:
    for first in range(0, size, _LEAF):
        for i in range(_LEAF):
            spare[places[first + i]] = values[first + i]
    for i in range(0, size, _LEAF):
        store(values, i, load(spare, i))


@_kernel
def _build(
    clouds: NDArray,
    columns: NDArray,
    rows: NDArray,
    nodes: NDArray,
    spans: NDArray,
    begin: int,
    end: int,
) -> None:
    _, n_points, dim = clouds.shape
    stride, n_leaves = rows.shape[1], len(spans) // 2
    spare = np.empty(stride, clouds.dtype)
    spare_rows, places = np.empty(stride, np.int32), np.empty(stride, np.int32)
    for cloud in range(begin, end):
        for i in range(stride):
            row = rows[cloud, i] = min(i, n_points - 1)
            for axis in range(3):
                columns[cloud, axis, i] = clouds[cloud, row, axis] if axis < dim else 0
        for node in range(1, 2 * n_leaves):
            start, size = spans[node, 0], spans[node, 1]
            points = advance(address(columns), 3 * cloud * stride + start)
            record = advance(address(nodes), (2 * n_leaves * cloud + node) * _RECORD)
            widest = 0
            for axis in range(3):
                low = high = load(points, axis * stride)
                for i in range(_LEAF, size, _LEAF):
                    x = load(points, axis * stride + i)
                    low, high = _least(low, x), _most(high, x)
                record[axis], record[_UPPER + axis] = lowest(low), highest(high)
                if record[_UPPER + axis] - record[axis] > record[_UPPER + widest] - record[widest]:
                    widest = axis
            if node >= n_leaves:
                continue
            keys, n_left = advance(points, widest * stride), spans[2 * node, 1]
            cut, n_smaller = _select(keys, size, n_left, record[widest], record[_UPPER + widest])
            record[_CUT], record[_AXIS] = cut, widest
            _destinations(keys, size, cut, n_left, n_left - n_smaller, address(places))
            labels = advance(address(rows), cloud * stride + start)
            _permute(labels, size, address(places), address(spare_rows))
            for axis in range(3):
                _permute(advance(points, axis * stride), size, address(places), address(spare))
    spare[:1], spare_rows[:1], places[:1] = 0, 0, 0  # Keeps them alive behind their pointers.


@_inline
def _gap(x: Any, record: Any, axis: int) -> Any:
    return x - _least(_most(x, full(x, record[axis])), full(x, record[_UPPER + axis]))


@_inline
def _repeats(record: Any) -> bool:
    """Whether this leaf and the one before it hold a single point between them."""
    before, same = advance(record, -_RECORD), True
    for axis in range(3):
        same &= record[axis] == record[_UPPER + axis] == before[axis] == before[_UPPER + axis]
    return same


@_kernel
def _search(queries: Any, targets: Any, nearest: NDArray, begin: int, end: int) -> None:
    columns, rows, nodes, spans = targets
    stride, n_leaves, n_packets = rows.shape[1], len(spans) // 2, len(queries[3]) // 2
    pending, lanes = stack(address(spans), _MAX_DEPTH), stack(address(rows), _LEAF)
    for job in range(begin, end):
        cloud, packet = job // n_packets, n_packets + job % n_packets
        first, step = queries[3][packet, 0], n_packets * _LEAF
        own = advance(address(queries[0]), 3 * cloud * step + first)
        box = advance(address(queries[2]), (2 * n_packets * cloud + packet) * _RECORD)
        x, y, z = load(own, 0), load(own, step), load(own, 2 * step)
        points = advance(address(columns), 3 * cloud * stride)
        labels = advance(address(rows), cloud * stride)
        records = advance(address(nodes), 2 * n_leaves * cloud * _RECORD)
        best, found = full(x, np.inf), load(labels, 0)
        pending[0], depth = 1, 1
        if job > begin and packet > n_packets and _repeats(box):
            found, depth = load(lanes, 0), 0
        while depth:
            depth -= 1
            node = pending[depth]
            while True:
                record = advance(records, node * _RECORD)
                dx, dy, dz = _gap(x, record, 0), _gap(y, record, 1), _gap(z, record, 2)
                if not count_less(dx * dx + dy * dy + dz * dz, best):
                    break
                if node >= n_leaves:
                    for j in range(spans[node, 0], spans[node, 0] + _LEAF):
                        dx, dy = x - points[j], y - points[stride + j]
                        dz = z - points[2 * stride + j]
                        squared = dx * dx + dy * dy + dz * dz
                        found = where_less(squared, best, full(found, labels[j]), found)
                        best = _least(squared, best)
                    break
                axis = int(record[_AXIS])
                node = 2 * node + (box[axis] + box[_UPPER + axis] > record[_CUT] + record[_CUT])
                pending[depth] = node ^ 1
                depth += 1
        store(lanes, 0, found)
        for lane in range(_LEAF):
            nearest[cloud, queries[1][cloud, first + lane]] = lanes[lane]
