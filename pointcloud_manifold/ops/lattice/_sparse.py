"""The Fisher form as a sparse matrix, for many products at the same clouds on the CPU.

A product on the lattice visits every node of every point's window. The matrix has one small block
for each pair of points whose windows meet, and forming it costs as much as a few such products.
It gives the same sums, in float64, and has no derivative.
"""

import functools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import bsr_array, sparray
from torch import Tensor

from pointcloud_manifold.ops.lattice._grid import Grid
from pointcloud_manifold.ops.lattice._sparse_numba import count_blocks, fill_blocks
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.operators import is_plain
from pointcloud_manifold.ops.runtime.simd import LANES
from pointcloud_manifold.ops.runtime.threads import parallel_for

#: Setting the matrix up can pay from this many products on, or from fewer that visit this many
#: nodes for each point. It also takes this many points in all.
_MIN_PRODUCTS, _MIN_NODES, _MIN_POINTS = 20, 2**15, 64
#: The most blocks, which take up to 230 bytes each, and the most points of a cloud. For more, the
#: search for pairs costs what the matrix saves.
_MAX_BLOCKS, _MAX_POINTS = 2**21, 2**14
#: The time that the blocks take is estimated from about this many points of each cloud.
_SAMPLE = 16


class SparseMatrix:
    """The matrices H of float64 `clouds` ``(B, n, D)`` at unit bandwidth.

    Given a `frame`, they are those for directions whose rows it multiplies. They are stored as
    ``H = L + L'``, with the blocks of L in compressed rows.
    """

    def __init__(self, clouds: Tensor, grid: Grid, frame: Tensor | None = None) -> None:
        self._shape = _, n_points, dim = clouds.shape
        counts, search, points, offset = _count_blocks(clouds, grid)
        bounds = np.concatenate([[0], counts.cumsum()])
        self._lower = bounds, np.empty(bounds[-1], np.int64), np.empty((bounds[-1], dim, dim))
        arguments = search, grid.windows(dim), points.numpy(), _tables(offset, grid, dim)
        task = functools.partial(fill_blocks, *arguments, self._lower)
        parallel_for(task, len(points), bounds[-1] * _block_seconds(grid, dim))
        turn = np.eye(dim) if frame is None else frame.detach().numpy()
        entries = self._lower[2].reshape(-1, dim * dim)
        entries[:] = entries @ (grid.weight(n_points, dim) * np.kron(turn, turn).T)

    @staticmethod
    def serves(clouds: Tensor, *others: Tensor) -> bool:
        """Whether these tensors are on the CPU, and need no derivatives."""
        if not dispatch.uses_numba(clouds) or dispatch.needs_gradient(clouds, *others):
            return False
        return is_plain(clouds, *others)

    @staticmethod
    def pays(n_products: int, clouds: Tensor, grid: Grid, otherwise: Grid) -> bool:
        """Whether it beats `n_products` on the lattice `otherwise`, within bounded memory."""
        n_clouds, n_points, dim = clouds.shape
        few = n_products < _MIN_PRODUCTS and n_products * otherwise.window**dim < _MIN_NODES
        if few or n_clouds * n_points < _MIN_POINTS or n_points > _MAX_POINTS:
            return False
        sample = clouds[:, :: 1 + n_points // _SAMPLE]
        meet = torch.cdist(sample, clouds, p=math.inf) < (grid.window - 0.5) * grid.spacing
        blocks_per_point = int(meet.count_nonzero()) / (2 * n_clouds * sample.shape[1])
        seconds = blocks_per_point * (_block_seconds(grid, dim) + 4e-9 * n_products)
        if seconds >= n_products * (1e-7 + 2e-9 * otherwise.window**dim):
            return False
        # The sample can miss a dense part of a cloud, so it cannot bound the memory.
        all_pairs = n_clouds * n_points**2 / 2
        return all_pairs <= _MAX_BLOCKS or int(_count_blocks(clouds, grid)[0].sum()) <= _MAX_BLOCKS

    def gram(self, vectors: Tensor) -> Tensor:
        """Return the inner products ``(B, m, m)`` of the directions ``(B, m, n, D)``."""
        rows, lower = vectors.detach().flatten(2).double(), self._halves[0]
        columns = rows.mT.flatten(0, 1).numpy()
        images = np.empty(columns.shape)

        def multiply(start: int, stop: int) -> None:
            images[:, start:stop] = lower @ columns[:, start:stop]

        parallel_for(multiply, rows.shape[1], 3e-10 * rows.shape[1] * lower.nnz)
        half = rows @ torch.from_numpy(images).view(rows.mT.shape)
        return (half + half.mT).to(vectors.dtype)

    def apply(self, vectors: Tensor) -> Tensor:
        """Return ``H v`` for one direction ``(B, n, D)`` at each cloud."""
        flat, (lower, upper) = vectors.detach().double().flatten().numpy(), self._halves
        images = lower @ flat + upper @ flat
        return torch.from_numpy(images).view(vectors.shape).to(vectors.dtype)

    @functools.cached_property
    def _halves(self) -> tuple[sparray, sparray]:
        """L and L' by single entries, which SciPy multiplies faster than small blocks."""
        lower = bsr_array(self._lower[::-1], shape=(math.prod(self._shape),) * 2).tocsr()
        return lower, lower.T

    def dense(self, dtype: torch.dtype) -> Tensor:
        """Return H, of shape ``(B, n D, n D)``."""
        (n_clouds, n_points, dim), (bounds, j, blocks) = self._shape, self._lower
        i = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
        total = torch.zeros((n_clouds, n_points * dim, n_points * dim), dtype=dtype, device="cpu")
        entries = total.numpy().reshape(-1, dim, n_points, dim)
        entries[i, :, j % n_points], entries[j, :, i % n_points] = blocks, blocks.mT
        own = i[i == j]
        entries[own, :, own % n_points] += blocks[i == j]
        return total


def _block_seconds(grid: Grid, dim: int) -> float:
    return 2e-7 + 2e-10 * grid.window**dim


def _count_blocks(clouds: Tensor, grid: Grid) -> tuple[NDArray, tuple, Tensor, NDArray]:
    """Return each point's number of blocks, the `_sweep`, the flat points and their offsets."""
    (_, n_points, dim), points = clouds.shape, clouds.detach().flatten(0, 1).contiguous()
    first, offset = (np.pad(x.numpy(), ((0, 0), (3 - dim, 0))) for x in grid.locate(points))
    search, counts = _sweep(first, n_points, grid.window), np.zeros(len(first), np.int64)
    task = functools.partial(count_blocks, search, grid.window, counts)
    parallel_for(task, len(first), 1e-9 * np.diff(search[3]).sum())
    return counts, search, points, offset


def _sweep(first: NDArray, n_points: int, window: int) -> tuple[NDArray, ...]:
    """Sort each cloud along the last axis, so that each point's partners lie in one slab.

    Returns `first`, the order of the points, `first` in that order, and each point's slab in it.
    """
    keys = first[:, 2].reshape(-1, n_points)
    keys = keys - keys.min(1, keepdims=True)
    spans = keys.max(1, keepdims=True) + window
    keys = (keys + (spans.cumsum(0) - spans)).ravel()
    order = keys.argsort()
    slabs = keys[order].searchsorted(keys[:, None] + [1 - window, window])
    return first, order, first[order], slabs


def _tables(offset: NDArray, grid: Grid, dim: int) -> NDArray:
    """Return the tables of `fill_blocks`. An axis that the clouds lack has one node, at u = 0."""
    tables = np.zeros((len(offset), 3, 3, grid.window + 2 * LANES))
    for axis, window in enumerate(grid.windows(dim)):
        u = (np.arange(window) - (window - 1) / 2) * grid.spacing - offset[:, axis, None]
        values = np.exp(u * u / -2)
        tables[:, axis, :, LANES : LANES + window] = np.stack(
            [values, values * u, values * u * u], 1
        )
    return tables
