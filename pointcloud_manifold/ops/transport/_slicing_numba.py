"""Project points on directions and sort the results, one direction in each SIMD lane."""

import numpy as np

from pointcloud_manifold.ops.runtime.jit import inline, kernel
from pointcloud_manifold.ops.runtime.simd import WIDE, address, full, load, store, where_less, zeros


@kernel
def project_and_sort(
    clouds: np.ndarray, tiles: np.ndarray, first: int, stop: int, out: np.ndarray, order: np.ndarray
) -> None:
    """Fill `out` ``(B, n, L)`` and, unless it is empty, `order` with each value's point.

    `tiles` ``(T, D, WIDE)`` holds the directions, padded. A job is one tile of one cloud, and
    those from `first` to `stop` are done.
    """
    n_points, dim = clouds.shape[1:]
    ordered = order.size > 0
    keys = zeros((n_points, WIDE), clouds.dtype)
    rows = zeros((n_points if ordered else 0, WIDE), np.int32)
    for job in range(first, stop):
        cloud, tile = divmod(job, len(tiles))
        directions = address(tiles[tile])
        for i in range(n_points):
            total = load(directions, 0) * clouds[cloud, i, 0]
            for axis in range(1, dim):
                total += load(directions, axis * WIDE) * clouds[cloud, i, axis]
            store(address(keys), i * WIDE, total)
        for i in range(len(rows)):
            store(address(rows), i * WIDE, full(load(address(rows), 0), i))
        _merge_exchange(keys, rows, tiles.shape[2])
        _copy_tile(keys, out[cloud], tile * WIDE)
        if ordered:
            _copy_tile(rows, order[cloud], tile * WIDE)


@inline
def _copy_tile(tile: np.ndarray, out: np.ndarray, start: int) -> None:
    source, target, stride = address(tile), address(out), out.shape[1]
    for i in range(len(tile)):
        if start + WIDE <= stride:
            store(target, i * stride + start, load(source, i * WIDE))
        else:
            for lane in range(stride - start):
                target[i * stride + start + lane] = source[i * WIDE + lane]


@inline
def _merge_exchange(keys: np.ndarray, rows: np.ndarray, width: int) -> None:
    """Sort each column of `keys`, and move `rows` along unless it is empty.

    This is Batcher's network for any length (Knuth, The Art of Computer Programming, Algorithm
    5.2.2M). What it compares does not depend on the values, so all lanes run in step.

    `width` is `WIDE`, unknown to the compiler. If it saw a store go to the address of a load, it
    would make that a masked store, which is several times slower on AMD processors.
    """
    count, ordered = len(keys), len(rows) > 0
    values, labels = address(keys), address(rows)
    top = 1
    while 2 * top < count:
        top *= 2
    run = top
    while run:
        limit, offset, gap = top, 0, run
        while gap:
            i, done = offset, 0
            while i < count - gap:
                x, y = load(values, i * WIDE), load(values, (i + gap) * WIDE)
                store(values, i * width, where_less(y, x, y, x))
                store(values, (i + gap) * width, where_less(y, x, x, y))
                if ordered:
                    u, v = load(labels, i * WIDE), load(labels, (i + gap) * WIDE)
                    store(labels, i * width, where_less(y, x, v, u))
                    store(labels, (i + gap) * width, where_less(y, x, u, v))
                done += 1
                i = offset + done + (done & -run)  # Every other run is skipped.
            limit, offset, gap = limit // 2, run, limit - run
        run //= 2


@kernel
def unsort(values: np.ndarray, order: np.ndarray, out: np.ndarray) -> None:
    """Write ``out[b, order[b, i, l], l] = values[b, i, l]``."""
    n_points, stride = values.shape[1:]
    for cloud in range(len(values)):
        source, rows, target = address(values[cloud]), address(order[cloud]), address(out[cloud])
        for i in range(n_points):
            for lane in range(stride):
                target[rows[i * stride + lane] * stride + lane] = source[i * stride + lane]
