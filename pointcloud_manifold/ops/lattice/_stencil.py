"""Numba: spread one point onto its window, or gather one from it.

The basis is ``He_a(u) He_b(v) He_c(w) exp(-(u^2 + v^2 + w^2) / 2)`` for Hermite polynomials
of total degree up to `order`, at the node's position relative to the point. A *cube* holds one
wide vector for each ``(a, b, c)``. Channels go in pairs: one wide vector is a row of a tile
for two channels, so every access is aligned. All of this is inlined into its callers; where
they pass a constant order, the loops unroll and the cubes live in registers.
"""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.lattice._grid import TILE, Grid
from pointcloud_manifold.ops.runtime.jit import inline
from pointcloud_manifold.ops.runtime.simd import (
    WIDE,
    advance,
    full,
    join,
    load,
    load_narrow,
    stack,
    store,
)

MAX_ORDER = 6
#: The longest stretch of whole tiles that a window may overlap, in nodes.
MAX_STRETCH = 128
_DEGREES = MAX_ORDER + 1
#: The numbers that one axis takes in a point's weights, and one row in a `window_table`.
_AXIS = _DEGREES * MAX_STRETCH
_TABLE = TILE + MAX_STRETCH
#: The sizes of scratch arrays on the stack. A *square* is a cube that has been summed over one
#: axis, and a *line* one that has been summed over two.
_ROWS_SIZE = MAX_STRETCH // TILE * MAX_STRETCH
WEIGHTS_SIZE = 3 * _AXIS
_LINE_SIZE = _DEGREES * WIDE
_SQUARE_SIZE = _DEGREES * _LINE_SIZE
CUBE_SIZE = _DEGREES * _SQUARE_SIZE
#: The Taylor coefficients of the exponential.
_TAYLOR = tuple(1 / math.factorial(k) for k in range(14))


@functools.lru_cache(maxsize=64)
def window_table(grid: Grid, dim: int, dtype: np.dtype) -> NDArray:
    """Return each axis's node positions about the window's middle, and their Gaussian.

    Zeros on both sides mask the nodes that share a tile with the window but lie outside it.
    """
    table = np.zeros((3, 2, _TABLE), dtype)
    for axis, window in enumerate(grid.windows(dim)):
        nodes = (np.arange(window) - (window - 1) / 2) * grid.spacing
        table[axis, :, TILE : TILE + window] = nodes, np.exp(-(nodes**2) / 2)
    return table


@inline
def at(a: int, b: int, c: int) -> int:
    """Return where a cube keeps the degrees ``(a, b, c)``."""
    return a * _SQUARE_SIZE + b * _LINE_SIZE + c * WIDE


@inline
def pair(like: Any, low: float, high: float) -> Any:
    """Return the wide vector of one scalar for each channel; `like` is any readable pointer."""
    narrow = load_narrow(like, 0)
    return join(full(narrow, low), full(narrow, high))


@inline
def set_weights(
    weights: Any, table: Any, start: Any, offset: Any, spans: Any, order: int, itemsize: int
) -> None:
    """Tabulate a point's Hermite functions over the tiles under it, for each axis."""
    terms = 7 if itemsize == 4 else 13
    for axis in range(3):
        shift = offset[axis]
        for node in range(0, spans[axis] * TILE, WIDE):
            source = axis * 2 * _TABLE + TILE - start[axis] + node
            position = load(table, source)
            # exp(-(x - s)^2 / 2) = exp(-x^2 / 2) exp(s (x - s / 2) / 16)^16: a short series.
            small = (position - shift * 0.5) * (shift * 0.0625)
            value = full(small, _TAYLOR[terms])
            for term in range(terms - 1, -1, -1):
                value = value * small + _TAYLOR[term]
            for _ in range(4):
                value *= value
            value *= load(table, source + _TABLE)
            before = full(value, 0.0)
            for degree in range(order + 1):
                store(weights, axis * _AXIS + degree * MAX_STRETCH + node, value)
                value, before = value * (position - shift) - before * degree, value


@inline
def _lane_weights(weights: Any, degree: int, tile: int) -> Any:
    """Return the weights along the last axis within one tile, repeated for both channels."""
    narrow = load_narrow(weights, 2 * _AXIS + degree * MAX_STRETCH + tile * TILE)
    return join(narrow, narrow)


@inline
def _set_rows(rows: Any, slots: Any, start: Any, shape: Any, tile: int) -> None:
    """List the offsets in the field of the window's rows, in one `tile` along the last axis.

    A *layer* is one tile thick along the first axis. The offsets are those in its first plane.
    """
    windows, spans = shape
    for layer in range(spans[0]):
        for step in range(windows[1]):
            j = start[1] + step
            slot = slots[(layer * spans[1] + (j >> 3)) * spans[2] + tile]
            rows[layer * windows[1] + step] = slot + (j & 7) * WIDE


@inline
def spread_point(
    field: Any, slots: Any, start: Any, shape: Any, weights: Any, cube: Any, order: int
) -> None:
    """Add the combination `cube` of the basis to `field`; `slots` are its tiles' offsets."""
    windows, spans = shape
    square, line = stack(field, _SQUARE_SIZE), stack(field, _LINE_SIZE)
    rows, zero = stack(slots, _ROWS_SIZE), full(load(weights, 0), 0.0)
    across = advance(weights, _AXIS + start[1])
    for tile in range(spans[2]):
        if tile and tile * TILE >= start[2] + windows[2]:
            break
        _set_rows(rows, slots, start, shape, tile)
        for a in range(order + 1):
            for b in range(order + 1 - a):
                total = zero
                for c in range(order + 1 - a - b):
                    total += load(cube, at(a, b, c)) * _lane_weights(weights, c, tile)
                store(square, at(0, a, b), total)
        for i in range(start[0], start[0] + windows[0]):
            plane, layer = (
                advance(field, (i & 7) * TILE * WIDE),
                advance(rows, (i >> 3) * windows[1]),
            )
            for b in range(order + 1):
                total = zero
                for a in range(order + 1 - b):
                    total += load(square, at(0, a, b)) * weights[a * MAX_STRETCH + i]
                store(line, b * WIDE, total)
            for step in range(windows[1]):
                row = layer[step]
                total = load(plane, row)
                for b in range(order + 1):
                    total += load(line, b * WIDE) * across[b * MAX_STRETCH + step]
                store(plane, row, total)


@inline
def gather_point(
    field: Any, slots: Any, start: Any, shape: Any, weights: Any, cube: Any, order: int
) -> None:
    """Fill `cube` with the products of `field` and the basis, still to be summed over lanes."""
    windows, spans = shape
    square, line = stack(field, _SQUARE_SIZE), stack(field, _LINE_SIZE)
    rows, zero = stack(slots, _ROWS_SIZE), full(load(weights, 0), 0.0)
    across = advance(weights, _AXIS + start[1])
    for a in range(order + 1):
        for b in range(order + 1 - a):
            for c in range(order + 1 - a - b):
                store(cube, at(a, b, c), zero)
    for tile in range(spans[2]):
        if tile and tile * TILE >= start[2] + windows[2]:
            break
        _set_rows(rows, slots, start, shape, tile)
        for a in range(order + 1):
            for b in range(order + 1 - a):
                store(square, at(0, a, b), zero)
        for i in range(start[0], start[0] + windows[0]):
            plane, layer = (
                advance(field, (i & 7) * TILE * WIDE),
                advance(rows, (i >> 3) * windows[1]),
            )
            for b in range(order + 1):
                store(line, b * WIDE, zero)
            for step in range(windows[1]):
                values = load(plane, layer[step])
                for b in range(order + 1):
                    term = values * across[b * MAX_STRETCH + step]
                    store(line, b * WIDE, load(line, b * WIDE) + term)
            for a in range(order + 1):
                for b in range(order + 1 - a):
                    term = load(line, b * WIDE) * weights[a * MAX_STRETCH + i]
                    store(square, at(0, a, b), load(square, at(0, a, b)) + term)
        for a in range(order + 1):
            for b in range(order + 1 - a):
                for c in range(order + 1 - a - b):
                    term = load(square, at(0, a, b)) * _lane_weights(weights, c, tile)
                    store(cube, at(a, b, c), load(cube, at(a, b, c)) + term)
