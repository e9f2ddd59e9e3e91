"""Numba: the blocks of the Fisher form's sparse matrix.

All arrays are float64, and have three axes of space as in `_grid`. The points of all clouds are
numbered through. A point's *partners* are those of its cloud whose windows meet its own.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.lattice._grid import FLOOR
from pointcloud_manifold.ops.runtime.jit import inline, kernel
from pointcloud_manifold.ops.runtime.simd import (
    LANES,
    address,
    advance,
    full,
    load_narrow,
    store,
    sums,
)


@inline
def _find_partners(i: int, search: Any, window: int, partners: NDArray) -> int:
    """Write the partners of point i, and return their number."""
    first, order, sorted_first, slabs = search
    count = 0
    for rank in range(slabs[i, 0], slabs[i, 1]):
        gap = max(
            abs(sorted_first[rank, 0] - first[i, 0]), abs(sorted_first[rank, 1] - first[i, 1])
        )
        partners[count] = order[rank]
        count += gap < window
    return count


@kernel
def count_blocks(search: Any, window: int, counts: NDArray, begin: int, end: int) -> None:
    """Count the partners j <= i of the points i from `begin` to `end`."""
    partners = np.empty(len(counts), np.int64)
    for i in range(begin, end):
        for index in range(_find_partners(i, search, window, partners)):
            counts[i] += partners[index] <= i


@inline
def _overlap(first: Any, i: int, j: int, axis: int, windows: Any) -> tuple[int, int, int]:
    """Return the range of i's nodes that j reaches, and where i's first node is in j's table."""
    shift = first[3 * j + axis] - first[3 * i + axis]
    return max(0, shift), windows[axis] + min(0, shift), LANES - shift


@inline
def _add_kernel(field: Any, strides: Any, table: Any, size: int, box: Any) -> None:
    """Add a point's kernel to the nodes of `field` within `box`."""
    (x0, x1, dx), (y0, y1, dy), (z0, z1, dz) = box
    for z in range(z0 - z0 % LANES, z1, LANES):
        along = load_narrow(table, 6 * size + z + dz)
        for x in range(x0, x1):
            plane, scaled = advance(field, x * strides[0] + z), along * table[x + dx]
            for y in range(y0, y1):
                row = y * strides[1]
                store(plane, row, load_narrow(plane, row) + scaled * table[3 * size + y + dy])


@inline
def _moments(field: Any, strides: Any, table: Any, size: int, box: Any) -> Any:
    """Return the sums of `field` times a point's ``K u``, and times its ``K u u'``."""
    (x0, x1, dx), (y0, y1, dy), (z0, z1, dz) = box
    zero = full(load_narrow(table, 0), 0.0)
    mx = my = mz = xx = xy = xz = yy = yz = zz = zero
    for z in range(z0 - z0 % LANES, z1, LANES):
        s = sx = sy = sxx = sxy = syy = zero
        for x in range(x0, x1):
            plane, t = advance(field, x * strides[0] + z), zero
            ty = tyy = zero
            for y in range(y0, y1):
                values, at = load_narrow(plane, y * strides[1]), 3 * size + y + dy
                t += values * table[at]
                ty += values * table[at + size]
                tyy += values * table[at + 2 * size]
            k, ku, kuu = table[x + dx], table[size + x + dx], table[2 * size + x + dx]
            s, sx, sxx = s + t * k, sx + t * ku, sxx + t * kuu
            sy, sxy, syy = sy + ty * k, sxy + ty * ku, syy + tyy * k
        at = 6 * size + z + dz
        w, wu = load_narrow(table, at), load_narrow(table, at + size)
        mx, my, mz = mx + sx * w, my + sy * w, mz + s * wu
        xx, xy, yy = xx + sxx * w, xy + sxy * w, yy + syy * w
        xz, yz, zz = xz + sx * wu, yz + sy * wu, zz + s * load_narrow(table, at + 2 * size)
    a, b, c = sums(xy)[0], sums(xz)[0], sums(yz)[0]
    second = (sums(xx)[0], a, b, a, sums(yy)[0], c, b, c, sums(zz)[0])
    return (sums(mx)[0], sums(my)[0], sums(mz)[0]), second


@inline
def _box(first: Any, i: int, j: int, windows: Any) -> Any:
    return (
        _overlap(first, i, j, 0, windows),
        _overlap(first, i, j, 1, windows),
        _overlap(first, i, j, 2, windows),
    )


@kernel
def fill_blocks(
    search: Any, windows: Any, points: NDArray, tables: NDArray, matrix: Any, begin: int, end: int
) -> None:
    """Write the rows `begin` to `end` of the matrix's lower half, with half of its diagonal.

    The block of i and j sums ``K_i u_i K_j u_j' / p``, where u is a node's position relative to a
    point. `tables` ``(N, 3, 3, size)`` holds K, K u and K u^2 on each axis of each point's window,
    between `LANES` zeros on both sides.
    """
    (bounds, columns, blocks), first, size = matrix, address(search[0]), tables.shape[3]
    dim, length = blocks.shape[1], -(-windows[2] // LANES) * LANES
    strides = windows[1] * length, length
    nodes, partners = np.empty(windows[0] * strides[0]), np.empty(len(points), np.int64)
    field, table = address(nodes), address(tables)
    for i in range(begin, end):
        count, own = _find_partners(i, search, windows[2], partners), advance(table, 9 * size * i)
        for node in range(len(nodes)):
            nodes[node] = FLOOR
        for j in partners[:count]:
            other = advance(table, 9 * size * j)
            _add_kernel(field, strides, other, size, _box(first, i, j, windows))
        # The density p becomes K_i / p.
        for x in range(windows[0]):
            for y in range(windows[1]):
                row = advance(field, x * strides[0] + y * strides[1])
                across = own[LANES + x] * own[3 * size + LANES + y]
                for z in range(0, length, LANES):
                    along = load_narrow(own, 6 * size + LANES + z)
                    store(row, z, along * across / load_narrow(row, z))
        entry = bounds[i]
        for j in partners[:count]:
            if j <= i:
                other, share = advance(table, 9 * size * j), 0.5 if i == j else 1.0
                linear, quadratic = _moments(
                    field, strides, other, size, _box(first, i, j, windows)
                )
                block, low = advance(address(blocks), entry * dim * dim), 3 - dim
                for a in range(3):
                    for b in range(3):
                        if a >= low and b >= low:
                            gap = points[j, a - low] - points[i, a - low]  # This is u_i - u_j.
                            total = quadratic[3 * a + b] + gap * linear[b]
                            block[(a - low) * dim + b - low] = share * total
                columns[entry] = j
                entry += 1
        nodes[0] = 0  # This last use keeps `nodes` alive until here.
