"""Detect clouds whose points are aligned with a lattice, as those of a grid or flat faces can be.

The lattice's aliasing errors cancel between points that lie at random places within its cells, and
add up between points that lie at the same place. So this is a test of phase coherence. A point has
the phase ``exp(2 pi i x / spacing)`` along each axis. Over a block of space, the squared sum of the
phases is the number of points plus the cosines of all their pairs. Small blocks detect alignment
that drifts across the cloud, and large ones alignment between distant points. Two close faces in
opposite phases cancel in that sum, so large blocks also sum the squared phases.
"""

import math

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.ops.runtime.jit import kernel
from pointcloud_manifold.ops.runtime.simd import zeros

#: Places within a cell are rounded to 2^4 phases. The smallest blocks have 2^2 cells a side.
_PHASES, _BLOCK_SHIFT = 16, 6
_TURNS = np.arange(_PHASES) * (2 * math.pi / _PHASES)
#: Each row holds the real and imaginary parts of one phase, and of its square.
_CIRCLE = np.exp(1j * np.outer(_TURNS, [1, 2])).view(float).astype(np.float32)
#: A block has four sums for each axis (the phase and its square, real and imaginary), and a count.
_COLUMNS = 13
#: Space wraps around after eight blocks on each axis. Blocks are numbered in Morton order, with
#: these bits for a place on one axis, so that each run of eight forms a block of the next size.
_ORDER = np.array([0, 1, 8, 9, 64, 65, 72, 73])
_SIZES, _BLOCKS = 4, 8**3
#: Aligned points exceed random ones by this many standard deviations, and by this share of pairs.
_DEVIATIONS, _SHARE = 4.0, 0.05**2


def is_aligned(clouds: Tensor, spacing: float) -> NDArray:
    """Return, for CPU clouds ``(B, n, 3)``, whether neighbours have the same phase on some axis."""
    squares = np.zeros((len(clouds), _SIZES, _COLUMNS))
    _square_sums(clouds.contiguous().numpy(), _PHASES / spacing, squares)
    cosines = squares[..., :-1:2] + squares[..., 1::2] - clouds.shape[1]
    cosines[:, :2, 1::2] *= 0  # The squared phases count only in the two larger sizes.
    pairs = squares[..., -1:] - clouds.shape[1]
    aligned = (cosines > _DEVIATIONS * pairs**0.5 + 1) & (cosines > _SHARE * pairs)
    return np.asarray(aligned.any((1, 2)))


@kernel
def _square_sums(clouds: NDArray, scale: float, squares: NDArray) -> None:
    """Add the squares of the blocks' sums to `squares` ``(B, _SIZES, _COLUMNS)``."""
    sums, phases = zeros((_BLOCKS, _COLUMNS), np.float64), zeros((3,), np.uint64)
    for cloud in range(len(clouds)):
        for point in range(clouds.shape[1]):
            block = 0
            for axis in range(3):
                place = math.floor(clouds[cloud, point, axis] * scale)
                block += _ORDER[(place >> _BLOCK_SHIFT) & 7] << axis
                phases[axis] = place & (_PHASES - 1)
            row = sums[np.uint64(block)]
            for column in range(_COLUMNS - 1):
                row[column] += _CIRCLE[phases[column >> 2], column & 3]
            row[_COLUMNS - 1] += 1
        for size in range(_SIZES):  # Empty each block into the next larger one.
            for block in range(len(sums) >> 3 * size):
                for column in range(_COLUMNS if sums[block, _COLUMNS - 1] else 0):
                    value, sums[block, column] = sums[block, column], 0
                    squares[cloud, size, column] += value * value
                    sums[block >> 3, column] += value if size < _SIZES - 1 else 0
