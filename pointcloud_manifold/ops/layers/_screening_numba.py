"""The maximum of a linear layer over a cloud's points, screened in 16-bit integers.

AVX2 multiplies twice as many 16-bit integers at once as floats. The centred points and the weights
are scaled to a length of at most `_LENGTH` and rounded, which moves an inner product of F terms by
less than ``sqrt(F) * _LENGTH + F / 4``. Only points within twice that of the highest rounded score
can win. Those few are scored again in floating point, so the result is that of the plain product.
"""

from typing import Any

import numpy as np

from pointcloud_manifold.ops.runtime.jit import inline, jit
from pointcloud_manifold.ops.runtime.simd import WIDE, address, advance, full, load, store, zeros
from pointcloud_manifold.ops.runtime.simd_integer import (
    add_pair_products,
    bits_at_most,
    integer_zeros,
    lowest_bit,
)
from pointcloud_manifold.ops.runtime.simd_math import most

#: Channels and points of the tile of scores that is kept in registers.
_PANEL, _ROWS = WIDE, 5
_LENGTH = 32_000.0


@jit(fastmath={"contract", "reassoc"})
def round_weights(weight: np.ndarray) -> np.ndarray:
    """Return finite weights ``(C, F)`` as int16 pairs, ``(C / 16, F / 2, 16)`` in int32."""
    n_channels, width = weight.shape
    panels = zeros((-(-n_channels // _PANEL), -(-width // 2), _PANEL), np.int32)
    rounded = zeros((2 * panels.shape[1],), np.int16)
    pairs = rounded.view(np.int32)
    for c in range(n_channels):
        squared = 0.0
        for f in range(width):
            squared += np.float64(weight[c, f]) ** 2
        scale = _LENGTH / np.sqrt(squared) if squared > 0 else 0.0
        for f in range(width):
            rounded[f] = np.int32(np.rint(scale * weight[c, f]))
        panel = panels[c // _PANEL]
        for pair in range(len(pairs)):
            panel[pair, c % _PANEL] = pairs[pair]
    return panels


@inline
def _round_points(points: np.ndarray, rounded: np.ndarray) -> bool:
    """Write the int16 form of `points`, or return False if their spread is not finite or near 0."""
    n_points, width = points.shape
    mean = zeros((width,), np.float32)
    for i in range(n_points):
        for f in range(width):
            mean[f] += points[i, f]
    for f in range(width):
        mean[f] /= n_points
    largest = total = np.float32(0)
    for i in range(n_points):
        squared = np.float32(0)
        for f in range(width):
            squared += (points[i, f] - mean[f]) ** 2
        largest, total = max(largest, squared), total + squared
    if not 1e-20 < total < np.inf:
        return False
    scale = np.float32(_LENGTH / np.sqrt(largest))
    for i in range(n_points):
        for f in range(width):
            rounded[i, f] = np.int32(np.rint(scale * (points[i, f] - mean[f])))
    return True


@inline
def _score_panel(points: Any, n_rows: int, n_pairs: int, panel: Any, scores: Any) -> None:
    """Write the integer products of all rounded points with one panel of channels."""
    for first in range(0, n_rows, _ROWS):
        x = advance(points, first * n_pairs)
        a = b = c = d = e = integer_zeros(load(panel, 0))
        for pair in range(n_pairs):
            weights = load(panel, pair * _PANEL)
            a = add_pair_products(a, weights, full(weights, x[pair]))
            b = add_pair_products(b, weights, full(weights, x[pair + n_pairs]))
            c = add_pair_products(c, weights, full(weights, x[pair + 2 * n_pairs]))
            d = add_pair_products(d, weights, full(weights, x[pair + 3 * n_pairs]))
            e = add_pair_products(e, weights, full(weights, x[pair + 4 * n_pairs]))
        for row, score in enumerate((a, b, c, d, e)):
            store(scores, (first + row) * _PANEL, score)


@jit(fastmath={"contract", "reassoc"})
def pool_screened(
    points: np.ndarray, weight: np.ndarray, panels: np.ndarray, best: np.ndarray,
    winners: np.ndarray,
) -> bool:  # fmt: skip
    """Write the maxima of ``points @ weight.T`` and their rows. Return False if rounding fails."""
    n_points, width = points.shape
    n_rows, n_pairs = n_points + -n_points % _ROWS, panels.shape[1]
    rounded = zeros((n_rows, 2 * n_pairs), np.int16)
    if not _round_points(points, rounded):
        return False
    pairs, scores = rounded.view(np.int32), zeros((n_rows, _PANEL), np.int32)
    floors = zeros((_PANEL,), np.int32)
    margin = np.int32(2.1 * (np.sqrt(width) * _LENGTH + width / 4))  # 0.1 for the floats' rounding
    best[:], winners[:] = -np.inf, 0
    for index in range(len(panels)):
        _score_panel(address(pairs), n_rows, n_pairs, address(panels[index]), address(scores))
        highest = load(address(scores), 0)
        for i in range(1, n_points):
            highest = most(highest, load(address(scores), i * _PANEL))
        store(address(floors), 0, highest)
        for lane in range(_PANEL):
            floors[lane] -= margin
        floor, first = load(address(floors), 0), index * _PANEL
        present = (1 << min(_PANEL, len(weight) - first)) - 1
        for i in range(n_points):
            bits = bits_at_most(floor, load(address(scores), i * _PANEL)) & present
            while bits:
                channel, score = first + lowest_bit(bits), np.float32(0)
                for f in range(width):
                    score += points[i, f] * weight[channel, f]
                if score > best[channel]:
                    best[channel], winners[channel] = score, i
                bits &= bits - 1
    return True
