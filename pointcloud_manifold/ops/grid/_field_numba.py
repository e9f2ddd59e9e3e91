"""Read a table ``(n0, n1, 8)`` or ``(n0, n1, n2, 8)`` between its cells, and measure with it.

A cell holds the values at its centre. Its first six numbers are the upper triangle of S, the
metric's symmetric root, so that a step v has the length ``|S v|``. Vectors and matrices are tuples,
which stay in registers. They have three dimensions; for a plane, the compiler drops the third.
"""

import math

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.runtime.jit import inline

type Vector = tuple[float, float, float]
type Symmetric = tuple[float, float, float, float, float, float]

#: Where a cell holds its other two numbers, which `solvers.grid.table` explains.
ROUGHNESS, WIDTH = 6, 7
ZERO = (0.0, 0.0, 0.0)
#: Outside the metric's domain, S is the first figure times the identity. So a path that is longer
#: than the second has left the domain.
WALL, TOO_LONG = 1e30, 1e12


@inline
def row(array: NDArray, index: int) -> Vector:
    return array[index, 0], array[index, 1], array[index, 2]


@inline
def store(array: NDArray, index: int, v: Vector) -> None:
    array[index, 0], array[index, 1], array[index, 2] = v


@inline
def add(u: Vector, factor: float, v: Vector) -> Vector:
    """Return ``u + factor v``."""
    return u[0] + factor * v[0], u[1] + factor * v[1], u[2] + factor * v[2]


@inline
def dot(u: Vector, v: Vector) -> float:
    return u[0] * v[0] + u[1] * v[1] + u[2] * v[2]


@inline
def norm(v: Vector) -> float:
    return math.sqrt(dot(v, v))


@inline
def times(s: Symmetric, v: Vector) -> Vector:
    return dot((s[0], s[1], s[2]), v), dot((s[1], s[3], s[4]), v), dot((s[2], s[4], s[5]), v)


@inline
def add_matrix(s: Symmetric, factor: float, t: Symmetric) -> Symmetric:
    """Return ``s + factor t``."""
    first = add((s[0], s[1], s[2]), factor, (t[0], t[1], t[2]))
    return first + add((s[3], s[4], s[5]), factor, (t[3], t[4], t[5]))


@inline
def _entry(table: NDArray, i: int, j: int, k: int) -> Symmetric:
    u, v, w = np.uint64(i), np.uint64(j), np.uint64(k)  # These need no test of their sign.
    if table.ndim == 3:
        a, b, d = table[u, v, 0], table[u, v, 1], table[u, v, 3]
        return np.float64(a), np.float64(b), 0.0, np.float64(d), 0.0, 0.0
    a, b, c = table[u, v, w, 0], table[u, v, w, 1], table[u, v, w, 2]
    d, e, f = table[u, v, w, 3], table[u, v, w, 4], table[u, v, w, 5]
    return np.float64(a), np.float64(b), np.float64(c), np.float64(d), np.float64(e), np.float64(f)


@inline
def _bilinear(table: NDArray, x: Vector, k: int) -> tuple[Symmetric, Symmetric, Symmetric]:
    """Return S in the layer k, and its derivatives along the first two axes."""
    i, j = min(int(x[0]), table.shape[0] - 2), min(int(x[1]), table.shape[1] - 2)
    low, high = _entry(table, i, j, k), _entry(table, i + 1, j, k)
    low_slope = add_matrix(_entry(table, i, j + 1, k), -1.0, low)
    high_slope = add_matrix(_entry(table, i + 1, j + 1, k), -1.0, high)
    low, high = add_matrix(low, x[1] - j, low_slope), add_matrix(high, x[1] - j, high_slope)
    first, twist = add_matrix(high, -1.0, low), add_matrix(high_slope, -1.0, low_slope)
    return add_matrix(low, x[0] - i, first), first, add_matrix(low_slope, x[0] - i, twist)


@inline
def sample(table: NDArray, x: Vector) -> tuple[Symmetric, Symmetric, Symmetric, Symmetric]:
    """Return S at a point within the table, and its derivatives along the three axes."""
    k = max(0, min(int(x[2]), table.shape[2] - 2))
    s, first, second = _bilinear(table, x, k)
    if table.ndim == 3:
        return s, first, second, ZERO + ZERO
    above, first_above, second_above = _bilinear(table, x, k + 1)
    third, share = add_matrix(above, -1.0, s), x[2] - k
    first = add_matrix(first, share, add_matrix(first_above, -1.0, first))
    second = add_matrix(second, share, add_matrix(second_above, -1.0, second))
    return add_matrix(s, share, third), first, second, third


@inline
def nearest(table: NDArray, x: Vector, channel: int) -> float:
    if table.ndim == 3:
        return table[int(x[0] + 0.5), int(x[1] + 0.5), channel]
    return table[int(x[0] + 0.5), int(x[1] + 0.5), int(x[2] + 0.5), channel]


@inline
def length(table: NDArray, start: Vector, end: Vector, spacing: float) -> float:
    """Measure a segment by the midpoint rule, in parts of at most `spacing` cells."""
    step = add(end, -1.0, start)
    n_parts, total = 1 + int(norm(step) / spacing), 0.0
    for part in range(n_parts):
        total += norm(times(sample(table, add(start, (part + 0.5) / n_parts, step))[0], step))
    return total / n_parts
