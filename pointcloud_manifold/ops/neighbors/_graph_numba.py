"""Select each point's k nearest points from one row of distances at a time, without a heap.

The row is split into interleaved groups. The k-th smallest of the groups' minima bounds the k-th
smallest distance, and few entries besides the wanted ones lie under it. Those are ordered by
counting, for each, how many are smaller. Nearly all of this is vectorized and free of branches.
"""

from typing import Any

import numpy as np

from pointcloud_manifold.ops.runtime.jit import inline, jit, kernel
from pointcloud_manifold.ops.runtime.simd import WIDE, address, full, load, store, zeros
from pointcloud_manifold.ops.runtime.simd_integer import (
    bits_at_most,
    count_bits,
    integer_zeros,
    lowest_bit,
    tally_less,
)
from pointcloud_manifold.ops.runtime.simd_math import least

#: The comparisons of this many entries are the bits of one integer.
_WORD = 64
#: Counting takes quadratic time, so more candidates than this are sorted.
_MAX_COUNTED = 512


@jit(fastmath={"contract"})
def from_coordinates(columns: np.ndarray, first: int, graph: np.ndarray) -> None:
    """Fill `graph` ``(B, m, k)`` for the points from `first` on of clouds ``(B, D, n)``."""
    n_points = columns.shape[2]
    row, floats, integers, n_groups = _workspace(columns, n_points, graph.shape[2])
    for cloud in range(len(graph)):
        for i in range(graph.shape[1]):
            xs, x = columns[cloud, 0], columns[cloud, 0, first + i]
            for j in range(n_points):
                row[j] = (xs[j] - x) * (xs[j] - x)
            for axis in range(1, columns.shape[1]):
                xs, x = columns[cloud, axis], columns[cloud, axis, first + i]
                for j in range(n_points):
                    row[j] += (xs[j] - x) * (xs[j] - x)
            _select(row, n_points, first + i, graph[cloud, i], floats, integers, n_groups)


@kernel
def from_products(products: np.ndarray, halves: np.ndarray, first: int, graph: np.ndarray) -> None:
    """Fill `graph` likewise from inner products ``(B, m, n)`` and halved squared norms."""
    n_points = halves.shape[1]
    row, floats, integers, n_groups = _workspace(products, n_points, graph.shape[2])
    for cloud in range(len(graph)):
        for i in range(graph.shape[1]):
            for j in range(n_points):
                row[j] = halves[cloud, j] - products[cloud, i, j]
            _select(row, n_points, first + i, graph[cloud, i], floats, integers, n_groups)


@inline
def _workspace(like: np.ndarray, n_points: int, k: int) -> tuple[Any, Any, Any, int]:
    """Return a row padded to whole words and groups, scratch space, and the number of groups."""
    n_groups = 2 * WIDE
    while 4 * n_groups < 5 * k:
        n_groups *= 2
    size = n_points + -n_points % max(n_groups, _WORD)
    row, spare = zeros((size,), like.dtype), size + _WORD
    for j in range(n_points, size):
        row[j] = np.inf
    return row, zeros((spare,), like.dtype), zeros((3, spare), np.int32), n_groups


@inline
def _count_smaller(values: Any, count: int, ranks: Any) -> None:
    """Write, for each of `count` values, how many of them are smaller."""
    for start in range(0, count, WIDE):
        these = load(values, start)
        smaller = integer_zeros(these)
        for j in range(count):
            smaller = tally_less(smaller, full(these, values[j]), these)
        store(ranks, start, smaller)


@inline
def _bound(row: Any, size: int, k: int, minima: Any, ranks: Any, n_groups: int) -> Any:
    """Return a value that at least k entries of the row do not exceed, unless some are NaN."""
    for group in range(0, n_groups, 2 * WIDE):
        low = high = full(load(row, 0), np.inf)
        for start in range(group, size, n_groups):
            these, those = load(row, start), load(row, start + WIDE)
            low, high = least(these, low), least(those, high)
        store(minima, group, low)
        store(minima, group + WIDE, high)
    _count_smaller(minima, n_groups, ranks)
    # Equal minima share a rank, and leave the next ones vacant.
    rank = np.int32(0)
    for group in range(n_groups):
        rank = max(rank, np.int32(ranks[group] if ranks[group] < k else 0))
    found = 0
    for group in range(n_groups):
        found = group if ranks[group] == rank else found
    return minima[found]


@inline
def _candidates(row: Any, size: int, bound: Any, places: Any) -> int:
    """Write where the row is at most `bound`, and return how often it is."""
    limit, count = full(load(row, 0), bound), 0
    for start in range(0, size, _WORD):
        bits = 0
        for shift in range(0, _WORD, WIDE):
            bits |= bits_at_most(load(row, start + shift), limit) << shift
        at = count
        count += count_bits(bits)
        while True:  # Four at a time, to make the branch predictable. Extras are overwritten.
            for step in range(4):
                places[at + step] = start + lowest_bit(bits)
                bits &= bits - 1
            at += 4
            if bits == 0:
                break
    return count


@inline
def _sort(values: Any, places: Any, count: int) -> None:
    """Shellsort `values`, and move `places` along. Numba takes seconds to compile its own sort."""
    gap = count
    while gap > 1:
        gap = gap // 3 + 1 if gap > 2 else 1
        for j in range(gap, count):
            value, place, i = values[j], places[j], j
            while i >= gap and values[i - gap] > value:
                values[i], places[i] = values[i - gap], places[i - gap]
                i -= gap
            values[i], places[i] = value, place


@inline
def _select(
    scores: np.ndarray,
    n_points: int,
    own: int,
    nearest: np.ndarray,
    floats: np.ndarray,
    integers: np.ndarray,
    n_groups: int,
) -> None:
    """Fill `nearest` with the places of the smallest `scores` in order, starting with `own`."""
    row, values, k = address(scores), address(floats), len(nearest)
    places, ranks, taken = address(integers[0]), address(integers[1]), address(integers[2])
    row[own] = -np.inf
    bound = _bound(row, len(scores), k, values, ranks, n_groups)
    count = _candidates(row, len(scores), bound, places)
    while places[count - 1] >= n_points:  # The padding passes an infinite bound.
        count -= 1
    for j in range(count):
        values[j], taken[j] = row[places[j]], 0
    if count < k:  # The row holds NaN. Any valid rows will do.
        for j in range(k):
            nearest[j] = (own + j) % n_points
    elif count > _MAX_COUNTED:
        _sort(values, places, count)
        for j in range(k):
            nearest[j] = places[j]
    else:
        _count_smaller(values, count, ranks)
        for j in range(count):
            rank = ranks[j]
            ranks[j] = rank + taken[rank]
            taken[rank] += 1
        for j in range(count):
            taken[ranks[j]] = places[j]
        for j in range(k):
            nearest[j] = taken[j]
