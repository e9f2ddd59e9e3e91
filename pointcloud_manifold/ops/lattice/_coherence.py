"""Whether a cloud's points keep step with a lattice, as those of a grid or of flat faces can.

A point has the phase ``exp(2 pi i x / spacing)`` along each axis. Over a block of space, the
phases' squared sum is the number of points plus the cosines of all their pairs. Small blocks show
points that drift out of step across the cloud, and large ones points that lie far apart. Two
close faces in opposite phases hide each other, so large blocks also sum the phases' squares.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.jit import jit

#: Places within a cell are rounded to 2^4 phases. The smallest blocks have 2^2 cells a side.
_PHASES, _BLOCK_SHIFT = 16, 6
_TURNS = np.arange(_PHASES) * (2 * math.pi / _PHASES)
_CIRCLE = np.exp(1j * np.outer(_TURNS, [1, 2])).view(float).astype(np.float32)
#: A block sums a row of the circle for each axis, and then its points.
_COLUMNS = 13
#: Blocks repeat after eight, and are numbered so that each run of eight forms a larger block.
_ORDER = np.array([0, 1, 8, 9, 64, 65, 72, 73])
_SIZES = 4
#: Points in step exceed random ones by this many standard deviations, and by this share of pairs.
_DEVIATIONS, _SHARE = 4.0, 0.05**2


@dispatch.uncompiled
def keeps_step(clouds: Tensor, spacing: float) -> Tensor:
    """Return, for clouds ``(B, n, 3)``, whether neighbours share a place between lattice planes."""
    squares: Any
    if dispatch.uses_numba(clouds):
        squares = np.zeros((len(clouds), _SIZES, _COLUMNS))
        _square_sums(clouds.contiguous().numpy(), _PHASES / spacing, squares)
    else:
        squares = _square_sums_in_torch(clouds, _PHASES / spacing)
    cosines = squares[..., :-1:2] + squares[..., 1::2] - clouds.shape[1]
    cosines[:, :2, 1::2] *= 0
    pairs = squares[..., -1:] - clouds.shape[1]
    in_step = (cosines > _DEVIATIONS * pairs**0.5 + 1) & (cosines > _SHARE * pairs)
    return torch.as_tensor(in_step.any(2).any(1), device=clouds.device)


def _square_sums_in_torch(clouds: Tensor, scale: float) -> Tensor:
    """Return the squares of the blocks' sums, added up as ``(B, _SIZES, _COLUMNS)``."""
    places = (clouds * scale).floor().long()
    circle, order = (
        dispatch.from_host(torch.from_numpy(table), clouds.device) for table in (_CIRCLE, _ORDER)
    )
    x, y, z = order[(places >> _BLOCK_SHIFT) & 7].split(1, 2)
    terms = torch.nn.functional.pad(circle[places & (_PHASES - 1)].flatten(2), (0, 1), value=1)
    sums = terms.new_zeros((len(clouds), 8 ** (_SIZES - 1), _COLUMNS))
    sums.scatter_add_(1, (x + 2 * y + 4 * z).expand_as(terms), terms)
    merged = (sums.unflatten(1, (-1, 8**size)).sum(2) for size in range(_SIZES))
    return torch.stack([part.square().sum(1) for part in merged], 1)


@jit(no_cfunc_wrapper=True)
def _square_sums(clouds: NDArray, scale: float, squares: NDArray) -> None:
    """Add the same to `squares`."""
    sums, phases = np.zeros((8 ** (_SIZES - 1), _COLUMNS)), np.empty(3, np.uint64)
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
        for size in range(_SIZES):
            for block in range(len(sums) >> 3 * size):
                for column in range(_COLUMNS if sums[block, _COLUMNS - 1] else 0):
                    value, sums[block, column] = sums[block, column], 0
                    squares[cloud, size, column] += value * value
                    sums[block >> 3, column] += value if size < _SIZES - 1 else 0
