"""Two ReLU layers and a linear one, updated incrementally along a path of close points.

While the same units of the first layer are on, the second layer's input is an affine map M of the
point: the sum, over those units u, of ``w_u a_u'``, where a_u holds the unit's own four
coefficients and w_u its weights in the second layer. From one point to the next only a few units
switch, and each adds or removes its term. The backward pass visits the same switches.

The second layer's channels are split into *panels* of one cache line each (see `simd.LINE`), so
that a panel's part of M stays in registers.
"""

from typing import Any

import numpy as np

from pointcloud_manifold.ops.runtime.jit import inline, jit, kernel
from pointcloud_manifold.ops.runtime.simd import (
    LINE,
    address,
    advance,
    full,
    load_line,
    store,
    where_less,
    zeros,
)
from pointcloud_manifold.ops.runtime.simd_integer import bits_at_most, lowest_bit

#: The on and off states of this many units are the bits of one integer.
WORD = 64


@inline
def _switches(
    points: np.ndarray, first: np.ndarray, ends: np.ndarray, switched: np.ndarray
) -> None:
    """List the units of `first` ``(4, H)`` that switch on the way to each of `points` ``(n, 4)``.

    Unit u is written as ``2 u`` if it goes on, and as ``2 u + 1`` if it goes off. The list for
    point i ends at ``ends[i + 1]``. A NaN counts as on, and so reaches the output.
    """
    width, lanes, rows = first.shape[1], LINE // first.itemsize, address(first)
    are_on, count = zeros((width // WORD,), np.int64), 0
    zero = full(load_line(rows, 0), 0)
    ends[0] = 0
    for i in range(len(points)):
        x, y, z = points[i, 0], points[i, 1], points[i, 2]
        for word in range(len(are_on)):
            off = 0
            for shift in range(0, WORD, lanes):
                at = advance(rows, word * WORD + shift)
                value = load_line(at, 3 * width) + load_line(at, 0) * x
                value = value + load_line(at, width) * y + load_line(at, 2 * width) * z
                off |= bits_at_most(value, zero) << shift
            changed, are_on[word] = ~off ^ are_on[word], ~off
            while changed:
                bit = lowest_bit(changed)
                switched[count] = 2 * (word * WORD + bit) + (off >> bit & 1)
                count += 1
                changed &= changed - 1
        ends[i + 1] = count


@inline
def _workspace(points: np.ndarray, first: np.ndarray) -> tuple[Any, Any, Any, Any]:
    """Allocate the outputs of `_switches` and `_with_both_signs`, and three lines per point."""
    n_points, width = points.shape[1], first.shape[2]
    ends, switched = zeros((n_points + 1,), np.uint32), np.empty(n_points * width, np.uint32)
    lines = zeros((n_points, 3, LINE // points.itemsize), points.dtype)
    return ends, switched, zeros((2 * width, 4), points.dtype), lines


@inline
def _with_both_signs(first: np.ndarray, signed: np.ndarray) -> None:
    """Write unit u's coefficients to row ``2 u``, and their negatives to row ``2 u + 1``."""
    for unit in range(first.shape[1]):
        for axis in range(4):
            signed[2 * unit, axis] = first[axis, unit]
            signed[2 * unit + 1, axis] = -first[axis, unit]


@inline
def _switch(
    m: Any, start: int, stop: int, switched: Any, signed: Any, panel: Any, lanes: int
) -> Any:
    """Return the four columns `m` of M after these switches."""
    x, y, z, one = m
    for index in range(start, stop):
        code = np.intp(switched[index])
        line, a = load_line(panel, (code >> 1) * lanes), advance(signed, 4 * code)
        x, y, z, one = x + line * a[0], y + line * a[1], z + line * a[2], one + line * a[3]
    return x, y, z, one


@inline
def _add(target: Any, index: int, line: Any) -> None:
    store(target, index, load_line(target, index) + line)


@jit(fastmath={"reassoc"})
def _sum_lines(lines: np.ndarray, out: np.ndarray) -> None:
    """Write the sums over the last axis of `lines` to the first columns of `out`."""
    for i in range(len(lines)):
        for axis in range(lines.shape[1]):
            total = lines.dtype.type(0)
            for lane in range(lines.shape[2]):
                total += lines[i, axis, lane]
            out[i, axis] = total


@kernel
def fold(
    points: np.ndarray, first: np.ndarray, panels: np.ndarray, out: np.ndarray, start: int,
    stop: int,
) -> None:  # fmt: skip
    """Fill `out` ``(paths, n, 3)`` for these paths of `points` ``(paths, n, 4)``.

    `first` ``(B, 4, H)`` holds each cloud's first layer, and all clouds have equally many paths.
    Each of `panels` has H rows of weights, then the bias, then the output layer's three rows.
    """
    width, lanes = first.shape[2], LINE // points.itemsize
    ends, switched, signed, lines = _workspace(points, first)
    for path in range(start, stop):
        own = first[path * len(first) // len(points)]
        _switches(points[path], own, ends, switched)
        _with_both_signs(own, signed)
        lines[:] = 0
        for index in range(len(panels)):
            panel = address(panels[index])
            rest = advance(panel, width * lanes)
            zero = full(load_line(rest, 0), 0)
            m = zero, zero, zero, load_line(rest, 0)
            for i in range(points.shape[1]):
                m = _switch(
                    m, ends[i], ends[i + 1], address(switched), address(signed), panel, lanes
                )
                p = advance(address(points), (path * points.shape[1] + i) * 4)
                value = m[3] + m[0] * p[0] + m[1] * p[1] + m[2] * p[2]
                value = where_less(value, zero, zero, value)
                for axis in range(3):
                    term = value * load_line(rest, (1 + axis) * lanes)
                    _add(address(lines), (3 * i + axis) * lanes, term)
        _sum_lines(lines, out[path])
    switched[0], signed[0, 0] = 0, 0  # Or Numba frees them while their pointers are in use.


@kernel
def fold_backward(
    points: np.ndarray, first: np.ndarray, panels: np.ndarray, gradient: np.ndarray,
    grad_points: np.ndarray, grad_first: np.ndarray, grad_panels: np.ndarray, start: int,
    stop: int,
) -> None:  # fmt: skip
    """Write the gradients of :func:`fold`, or in the case of `grad_panels` add them.

    `grad_first` is ``(paths, H, 4)``.
    """
    n_points, width, lanes = points.shape[1], first.shape[2], LINE // points.itemsize
    ends, switched, signed, lines = _workspace(points, first)
    grad_values = zeros((n_points, lanes), points.dtype)
    grad_terms = zeros((width, 4, lanes), points.dtype)
    grad_units = zeros((width, 4, lanes), points.dtype)
    for path in range(start, stop):
        own = first[path * len(first) // len(points)]
        _switches(points[path], own, ends, switched)
        _with_both_signs(own, signed)
        lines[:], grad_units[:] = 0, 0
        for index in range(len(panels)):
            panel, grad_panel = address(panels[index]), address(grad_panels[index])
            rest, grad_rest = advance(panel, width * lanes), advance(grad_panel, width * lanes)
            zero = full(load_line(rest, 0), 0)
            m = zero, zero, zero, load_line(rest, 0)
            for i in range(n_points):
                m = _switch(
                    m, ends[i], ends[i + 1], address(switched), address(signed), panel, lanes
                )
                p = advance(address(points), (path * n_points + i) * 4)
                given = advance(address(gradient), (path * n_points + i) * 3)
                value = m[3] + m[0] * p[0] + m[1] * p[1] + m[2] * p[2]
                value, passed = where_less(value, zero, zero, value), zero
                for axis in range(3):
                    _add(grad_rest, (1 + axis) * lanes, value * given[axis])
                    passed += load_line(rest, (1 + axis) * lanes) * given[axis]
                passed = where_less(zero, value, passed, zero)
                store(address(grad_values), i * lanes, passed)
                for axis in range(3):
                    _add(address(lines), (3 * i + axis) * lanes, passed * m[axis])
            # A switch changes M for all later points, so its gradient is a sum over those.
            x = y = z = one = zero
            for i in range(n_points - 1, -1, -1):
                p = advance(address(points), (path * n_points + i) * 4)
                passed = load_line(address(grad_values), i * lanes)
                x, y, z, one = x + passed * p[0], y + passed * p[1], z + passed * p[2], one + passed
                for place in range(ends[i], ends[i + 1]):
                    code = np.intp(switched[place])
                    term, sign = (
                        advance(address(grad_terms), (code >> 1) * 4 * lanes),
                        1 - 2 * (code & 1),
                    )
                    _add(term, 0, x * sign)
                    _add(term, lanes, y * sign)
                    _add(term, 2 * lanes, z * sign)
                    _add(term, 3 * lanes, one * sign)
            _add(grad_rest, 0, one)
            for unit in range(width):
                line, total = load_line(panel, unit * lanes), zero
                for axis in range(4):
                    at = (4 * unit + axis) * lanes
                    grad_term = load_line(address(grad_terms), at)
                    store(address(grad_terms), at, zero)
                    _add(address(grad_units), at, grad_term * line)
                    total += grad_term * signed[2 * unit, axis]
                _add(grad_panel, unit * lanes, total)
        _sum_lines(lines, grad_points[path])
        _sum_lines(grad_units, grad_first[path])
    # Or Numba frees them while their pointers are in use.
    grad_values[0, 0], grad_terms[0, 0, 0] = 0, 0
