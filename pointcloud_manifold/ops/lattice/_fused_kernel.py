"""Numba: spread, integrate and gather one block of lattice while it is in the cache.

Channel 0 holds the density ``p``, and channel ``a + 1`` its rate of change ``q_a`` along direction
``a``. Both lack the normalizing constant. If `pull` is true, the kernel also pulls the gradient
back from the nodes to the points.

A tile stores its channels in pairs, called *planes*, since one wide vector holds a row of two
channels. With 8 nodes a side, ``node >> 3`` is a node's tile and ``node & 7`` its place there.

A nonzero `split` selects the Hellinger distance. The two channels then hold the densities of the
points before that row and of the rest, and the integrand is the squared difference of their roots.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.lattice._grid import FLOOR, PHASE, TILE
from pointcloud_manifold.ops.lattice._stencil import (
    CUBE_SIZE,
    WEIGHTS_SIZE,
    at,
    gather_point,
    pair,
    set_weights,
    spread_point,
)
from pointcloud_manifold.ops.runtime.jit import inline, kernel
from pointcloud_manifold.ops.runtime.simd import (
    LANES,
    WIDE,
    address,
    advance,
    full,
    load,
    load_narrow,
    stack,
    store,
    sums,
    zeros,
)
from pointcloud_manifold.ops.runtime.simd_math import sqrt

#: A job whose bounding box has more tiles than this is left undone, to be cut into blocks.
_MAX_BOX = 2**18
#: Added to an integrand before squaring it: processors are slow on subnormal numbers.
_SMALL = 1e-12


@inline
def _number_tiles(first: Any, slots: Any, low: Any, box: Any, shape: Any, tile_size: int) -> int:
    """Allocate the tiles under the windows that begin at the nodes `first`, and count them.

    `slots` receives the offsets of each window's tiles in the field. The job's box begins at the
    tile `low` and has the sides `box`. Tiles outside it, or that no window touches, share offset 0.
    """
    directory = zeros((box[0] * box[1] * box[2],), np.int64)
    (windows, spans), n_tiles = shape, 1
    for entry in range(len(first)):
        slot = 0
        ends = (
            min(box[0], ((first[entry, 0] + windows[0] + 7) >> 3) - low[0]),
            min(box[1], ((first[entry, 1] + windows[1] + 7) >> 3) - low[1]),
            min(box[2], ((first[entry, 2] + windows[2] + 7) >> 3) - low[2]),
        )
        for di in range(spans[0]):
            i = (first[entry, 0] >> 3) - low[0] + di
            for dj in range(spans[1]):
                j = (first[entry, 1] >> 3) - low[1] + dj
                for dk in range(spans[2]):
                    k = (first[entry, 2] >> 3) - low[2] + dk
                    place = 0
                    if 0 <= i < ends[0] and 0 <= j < ends[1] and 0 <= k < ends[2]:
                        key = np.uint64((i * box[1] + j) * box[2] + k)
                        if directory[key] == 0:
                            directory[key] = n_tiles * tile_size
                            n_tiles += 1
                        place = directory[key]
                    slots[entry, slot] = place
                    slot += 1
    return n_tiles


@inline
def _find_homes(first: NDArray, home: Any, sides: Any) -> tuple[NDArray, NDArray, NDArray]:
    """Group the entries by their first tile, which lies in a box of these `sides` from `home` on.

    Returns each entry's group, each group's highest first node, and the entries sorted by group.
    In that order, consecutive points touch the same tiles, which are still in the cache.
    """
    count, n_homes = len(first), 0
    directory = zeros((sides[0] * sides[1] * sides[2],), np.int64)
    homes, order = zeros((count,), np.int64), zeros((count,), np.int64)
    furthest, ends = zeros((count, 3), np.int64), zeros((count + 1,), np.int64)
    for entry in range(count):
        key = 0
        for axis in range(3):
            key = key * sides[axis] + (first[entry, axis] >> 3) - home[axis]
        if directory[key] == 0:
            for axis in range(3):
                furthest[n_homes, axis] = first[entry, axis]
            n_homes += 1
            directory[key] = n_homes
        homes[entry] = group = np.uint64(directory[key] - 1)
        ends[directory[key]] += 1
        for axis in range(3):
            furthest[group, axis] = max(furthest[group, axis], first[entry, axis])
    for index in range(n_homes):
        ends[index + 1] += ends[index]
    for entry in range(count):
        group = np.uint64(homes[entry])
        order[ends[group]] = entry
        ends[group] += 1
    return homes, furthest[:n_homes], order


@inline
def _channel(tile: Any, channel: int, n_rows: int) -> Any:
    """Return a pointer to a channel's first row in a tile."""
    return advance(tile, (channel >> 1) * n_rows * WIDE + (channel & 1) * LANES)


@inline
def _add_powers(powers: Any, channel: int, total: Any, squares: Any, scale: float) -> None:
    """Add up the sum of a field, and the sum of the squares of `scale` times that field."""
    powers[0, channel] += sums(total)[0] * scale
    powers[1, channel] += sums(squares)[0]


@inline
def _integrate_tile(
    tile: Any, n_rows: int, m: int, ratios: Any, totals: Any, mix: Any, pull: bool
) -> None:
    """Add the tile's ``q_a q_b / p`` to the Gram matrix, and sum its integrands and their squares.

    If `pull`, overwrite the tile with the derivatives of ``trace(mix gram)`` in p and q.
    """
    gram, powers, scales = totals
    size = n_rows * LANES
    zero = full(load_narrow(tile, 0), 0.0)
    for a in range(m):
        ratio, q = advance(ratios, a * size), _channel(tile, a + 1, n_rows)
        scale = full(zero, scales[a])
        total = squares = p_total = p_squares = zero
        for row in range(n_rows):
            p, rate = load_narrow(tile, row * WIDE) + FLOOR, load_narrow(q, row * WIDE)
            quotient = rate / p
            store(ratio, row * LANES, quotient)
            product = quotient * rate
            scaled, p = product * scale + _SMALL, p + _SMALL
            total, squares = total + product, squares + scaled * scaled
            p_total, p_squares = p_total + p, p_squares + p * p
        gram[a, a] += sums(total)[0]
        _add_powers(powers, a + 1, total, squares, scales[a])
        if a == 0:
            _add_powers(powers, 0, p_total, p_squares, 1.0)
        for b in range(a):
            q, total = _channel(tile, b + 1, n_rows), zero
            for row in range(n_rows):
                total += load_narrow(ratio, row * LANES) * load_narrow(q, row * WIDE)
            gram[a, b] += sums(total)[0]
            gram[b, a] = gram[a, b]
    if pull:
        for row in range(n_rows):
            square = zero
            for a in range(m):
                mixed = zero
                for b in range(m):
                    mixed += load_narrow(ratios, b * size + row * LANES) * mix[a, b]
                square -= mixed * load_narrow(ratios, a * size + row * LANES)
                store(_channel(tile, a + 1, n_rows), row * WIDE, mixed * 2.0)
            store(tile, row * WIDE, square)


@inline
def _compare_tile(tile: Any, n_rows: int, gram: Any, powers: Any, weight: float) -> None:
    """Add the tile's ``(sqrt p - sqrt q)^2`` to `gram`, and leave `weight` times its derivative."""
    total = squares = p_total = p_squares = full(load_narrow(tile, 0), 0.0)
    for row in range(0, n_rows * WIDE, WIDE):
        p, q = sqrt(load_narrow(tile, row) + FLOOR), sqrt(load_narrow(tile, row + LANES) + FLOOR)
        gap, density = (p - q) * (p - q), p * p + q * q + _SMALL
        total, squares = total + gap, squares + (gap + _SMALL) * (gap + _SMALL)
        p_total, p_squares = p_total + density, p_squares + density * density
        factor = (p - q) * weight / (p * q)
        store(tile, row, factor * q)
        store(tile, row + LANES, factor * p * -1.0)
    gram[0, 0] += sums(total)[0]
    _add_powers(powers, 0, p_total, p_squares, 1.0)
    _add_powers(powers, 1, total, squares, 1.0)


@inline
def _set_pair(cube: Any, vectors: Any, point: Any, plane: int, split: int, dim: int) -> None:
    """Write the coefficients of a point's channels ``2 plane`` and ``2 plane + 1``."""
    m, n_points, _ = vectors.shape
    low, high = 1.0 if plane == 0 else 0.0, 0.0
    if split:
        low, high = (1 / split, 0.0) if point < split else (0.0, 1 / (n_points - split))
    store(cube, 0, pair(cube, low, high))
    for axis in range(3):
        column = axis + dim - 3
        low = vectors[2 * plane - 1, point, column] if column >= 0 and plane > 0 else 0.0
        high = vectors[2 * plane, point, column] if column >= 0 and 2 * plane < m else 0.0
        store(cube, at(axis == 0, axis == 1, axis == 2), pair(cube, low, high))


@inline
def _add_gradients(cube: Any, moments: Any, plane: int, entry: Any, outputs: Any, dim: int) -> None:
    """Add a point's gradients: moving it along an axis raises that axis's Hermite degree."""
    d_cloud, d_vectors = outputs
    for axis in range(3):
        column, unit = axis + dim - 3, at(axis == 0, axis == 1, axis == 2)
        if column >= 0:
            total = load(cube, 0) * load(moments, unit)
            for other in (at(1, 0, 0), at(0, 1, 0), at(0, 0, 1)):
                total += load(cube, other) * load(moments, unit + other)
            low, high = sums(total)
            d_cloud[entry, column] += low + high
            low, high = sums(load(moments, unit))
            if plane > 0:
                d_vectors[2 * plane - 1, entry, column] = low
            if 2 * plane < len(d_vectors):
                d_vectors[2 * plane, entry, column] = high


@inline
def _visit(
    field: Any,
    placed: Any,
    shape: Any,
    table: NDArray,
    sources: Any,
    split: int,
    outputs: Any,
    gathering: bool,
) -> None:
    """Spread all of a job's points onto `field`, or gather their gradients into `outputs`."""
    (first, offset, homes, slots, order), (points, vectors) = placed, sources
    weights = stack(field, WEIGHTS_SIZE)
    cube, moments = stack(field, CUBE_SIZE), stack(field, CUBE_SIZE)
    dim = 1 + (shape[0][0] > 1) + (shape[0][1] > 1)  # This is a constant if `shape` is.
    plane_size = WIDE << 3 * (dim - 1)
    for index in order:
        entry, point = np.uint64(index), np.uint64(points[index])  # Unsigned indices are quicker.
        start = (first[entry, 0] & 7, first[entry, 1] & 7, first[entry, 2] & 7)
        shift = (offset[entry, 0], offset[entry, 1], offset[entry, 2])
        under = advance(address(slots), homes[entry] * slots.shape[1])
        set_weights(weights, address(table), start, shift, shape[1], 1 + gathering, table.itemsize)
        for plane in range(len(vectors) // 2 + 1):
            channels = advance(field, plane * plane_size)
            if gathering:
                gather_point(channels, under, start, shape, weights, moments, 2)
                _set_pair(cube, vectors, point, plane, split, dim)
                _add_gradients(cube, moments, plane, entry, outputs, dim)
            else:
                _set_pair(cube, vectors, point, plane, split, dim)
                spread_point(channels, under, start, shape, weights, cube, 1)


@inline
def _run_job(job: int, inputs: Any, lattice: Any, jobs: Any, outputs: Any) -> None:
    """Place a job's points among the tiles, then spread, integrate and gather."""
    clouds, vectors, scales, mix, pull, split = inputs
    spacing, shape, table, max_bytes = lattice
    owners, bounds, sources, entries, lows, highs = jobs
    done, gram, powers, d_cloud, d_vectors = outputs
    windows, spans = shape
    _, m, _, dim = vectors.shape
    n_rows = 1 << 3 * (dim - 1)
    tile_size = (m // 2 + 1) * n_rows * WIDE
    owner, count = owners[job], bounds[job + 1] - bounds[job]
    points = entries[sources[job] : sources[job] + count]
    first, offset = zeros((count, 3), np.int64), zeros((count, 3), table.dtype)
    # Two boxes of tiles, each as its lowest corner and its sides. The first holds the tiles in
    # which the windows begin, and the second all tiles of the job.
    home, sides = stack(address(first), 3), stack(address(first), 3)
    low, box, volume = stack(address(first), 3), stack(address(first), 3), 1.0
    for axis in range(3):
        home[axis], sides[axis], low[axis], box[axis] = 0, 1, 0, 1
    for axis in range(3 - dim, 3):
        least, most = 2**62, -(2**62)
        for entry in range(count):  # This is `Grid.locate`.
            position = clouds[owner, points[entry], axis + dim - 3] / spacing
            position += PHASE + 1 - windows[axis] / 2
            node = math.floor(position)
            first[entry, axis], offset[entry, axis] = node, (position - node - 0.5) * spacing
            least, most = min(least, node), max(most, node)
        home[axis], sides[axis] = least >> 3, (most >> 3) - (least >> 3) + 1
        low[axis] = max(least >> 3, lows[job, axis])
        box[axis] = min((most >> 3) + spans[axis], highs[job, axis]) - low[axis]
        volume *= box[axis]
    if volume > _MAX_BOX:
        return
    homes, furthest, order = _find_homes(first, home, sides)
    slots = zeros((len(furthest), spans[0] * spans[1] * spans[2]), np.int64)
    n_tiles = _number_tiles(furthest, slots, low, box, shape, tile_size)
    if n_tiles * tile_size * table.itemsize > max_bytes:
        return

    # One more tile at the end is scratch space for the ratios q / p.
    memory = zeros(((n_tiles + 1) * tile_size,), table.dtype)
    field, ratios = address(memory), advance(address(memory), n_tiles * tile_size)
    placed = (first, offset, homes, slots, order)
    results = (d_cloud[bounds[job] :], d_vectors[:, bounds[job] :])
    given = (points, vectors[owner])
    # The coarse lattice's sizes are passed as constants, for which the compiler unrolls the loops.
    usual, unrolled = windows[0] == TILE, ((TILE, TILE, TILE), (2, 2, 2))
    if usual:
        _visit(field, placed, unrolled, table, given, split, results, False)
    else:
        _visit(field, placed, shape, table, given, split, results, False)
    for index in range(tile_size):  # Tile 0 took what fell outside the job's box.
        field[index] = 0
    totals, weights = (gram[job], powers[job], scales[owner]), mix[owner]
    for tile in range(1, n_tiles):
        here = advance(field, tile * tile_size)
        if split:
            _compare_tile(here, n_rows, totals[0], totals[1], weights[0, 0])
        elif m == 1:  # As a constant, it removes the inner loops.
            _integrate_tile(here, n_rows, 1, ratios, totals, weights, pull)
        else:
            _integrate_tile(here, n_rows, m, ratios, totals, weights, pull)
    if pull and usual:
        _visit(field, placed, unrolled, table, given, split, results, True)
    elif pull:
        _visit(field, placed, shape, table, given, split, results, True)
    done[job] = len(memory) > 0  # This last use keeps `memory` alive until here.


@kernel
def run_jobs(inputs: Any, lattice: Any, jobs: Any, outputs: Any, begin: int, end: int) -> None:
    """Run the jobs `begin` to `end` of a `Jobs`, and mark those that fit in memory as done.

    `_fused._run` assembles the arguments. The outputs are, for each job, a Gram matrix and the sums
    of its scaled integrands and of their squares, and both gradients for each of its entries.
    """
    for job in range(begin, end):
        _run_job(job, inputs, lattice, jobs, outputs)
