"""The Bhattacharyya coefficients of all pairs of clouds, as one block-sparse matrix product.

On a lattice that all clouds share, the coefficient of two densities p and q is the dot product of
sqrt(p) and sqrt(q). A cloud stores only the tiles that it touches, so empty space costs nothing.
Each tile adds one dense product, among the clouds that touch it.

The roots of all clouds may not fit in memory. So a large block of rows is kept while smaller blocks
of columns pass by, and a cloud may be spread several times. All of this runs on the CPU.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.ops.lattice._grid import TILE, Grid, Tiles, label_rows
from pointcloud_manifold.ops.lattice._transfer import spread
from pointcloud_manifold.ops.runtime.jit import kernel
from pointcloud_manifold.ops.runtime.threads import for_each

#: The memory for the roots of a block of rows, and of columns. Both are far more than an ordinary
#: chunk, since the columns are spread again for each block of rows.
_ROW_BYTES, _COLUMN_BYTES = 2**29, 2**26
#: A tile's product takes this many rows at a time, which lets a symmetric one skip its lower half.
_STRIP = 192
#: This many clouds are spread side by side.
_CLOUDS_AT_ONCE = 8
#: For the progress bar: computing one density takes as long as comparing about this many pairs.
_PAIRS_PER_DENSITY = 1000


class _Block(NamedTuple):
    """The T tiles of several consecutive clouds, in the clouds' order."""

    owners: Tensor  #: (T,) the cloud of each tile
    places: Tensor  #: (T, 3) its position on the lattice
    roots: Tensor  #: (T, TILE ** D) the square roots of its nodes' masses

    def count_pairs(self, other: "_Block") -> float:
        """Return about how many pairs of clouds `_add_products` compares between both blocks."""
        counts = (int(x.owners[-1] - x.owners[0]) + 1 for x in (self, other))
        return math.prod(counts) / (2 if other is self else 1)


def bhattacharyya(
    clouds: Sequence[Tensor],
    others: Sequence[Tensor] | None,
    grid: Grid,
    negligible: float,
    dtype: torch.dtype,
) -> Tensor:
    """Return the coefficients ``(N, M)`` between float64 clouds ``(n, D)`` at unit bandwidth.

    Without `others`, they are those within `clouds`, and only the entries above the diagonal are
    valid. Each density may lose a `negligible` mass in its tails. The products within a tile are
    taken in `dtype`, and added up in float64. A cloud whose tiles would not fit in a block is left
    out, and its coefficients are NaN.
    """
    columns = clouds if others is None else others
    result = torch.zeros(len(clouds), len(columns), dtype=torch.float64)
    options = grid, negligible, dtype
    n_pairs = result.numel() / (2 if others is None else 1)
    with progress("Comparing clouds", n_pairs + _PAIRS_PER_DENSITY * len(clouds)) as bar:
        indices = bar.each(range(len(clouds)), lambda _: _PAIRS_PER_DENSITY)
        for rows in _blocks(clouds, indices, _ROW_BYTES, result, *options):
            own, first = ([rows], int(rows.owners[-1]) + 1) if others is None else ([], 0)
            rest = _blocks(columns, range(first, len(columns)), _COLUMN_BYTES, result.T, *options)
            for block in bar.each(itertools.chain(own, rest), rows.count_pairs):
                _add_products(result, rows, block)
    if others is None:
        result[:, result.diagonal().isnan()] = math.nan
    return result


def _blocks(
    clouds: Sequence[Tensor],
    indices: Iterable[int],
    n_bytes: int,
    result: Tensor,
    grid: Grid,
    negligible: float,
    dtype: torch.dtype,
) -> Iterator[_Block]:
    """Yield the clouds with these `indices`, in blocks. Each block overwrites the one before it.

    The rows of `result` whose clouds are left out are filled with NaN.
    """
    n_nodes = TILE ** clouds[0].shape[1]
    roots = torch.empty(n_bytes // (n_nodes * dtype.itemsize), n_nodes, dtype=dtype)
    labels: list[Tensor] = []
    used = 0

    def block() -> _Block:
        joined = torch.cat(labels)
        return _Block(joined[:, 0], joined[:, 1:], roots[:used])

    for index, tiles in _spread_all(clouds, indices, grid, negligible, dtype):
        if tiles is None:
            result[index] = math.nan
            continue
        places, masses = tiles
        if used + len(masses) > len(roots):
            yield block()
            labels, used = [], 0
        torch.sqrt(masses, out=roots[used : used + len(masses)])
        labels.append(torch.nn.functional.pad(places, (1, 0), value=index))
        used += len(masses)
    if used:
        yield block()


def _spread_all(
    clouds: Sequence[Tensor], indices: Iterable[int], *options: Any
) -> Iterator[tuple[int, tuple[Tensor, Tensor] | None]]:
    """Yield each of the `indices` with the `_masses` of its cloud, computed on all threads."""
    found = {}

    def task(index: int) -> None:
        found[index] = _masses(clouds[index], *options)

    for batch in itertools.batched(indices, _CLOUDS_AT_ONCE):
        for_each(task, batch, multiplications=1e5 * sum(len(clouds[i]) for i in batch))
        yield from ((index, found.pop(index)) for index in batch)


def _masses(
    cloud: Tensor, grid: Grid, negligible: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    """Return the places of the tiles that matter to a density, and their nodes' masses.

    Return None if the tiles would not fit in a block.
    """
    tiles = Tiles.under(cloud[None], grid, dtype)
    if len(tiles.owner) * TILE**tiles.dim * dtype.itemsize > _COLUMN_BYTES:
        return None
    field = spread(cloud[None], tiles, tiles.offset.new_ones((len(cloud), 1, 1, 1, 1)))[:, 0]
    sums = field.sum(1).double()
    kept = (sums > negligible * sums.mean()).nonzero()[:, 0]
    masses = field.index_select(0, kept).div_(sums.sum())
    # Processors are slow on subnormal numbers, so no product of two roots may come near one.
    torch.threshold_(masses, math.sqrt(torch.finfo(masses.dtype).tiny), 0)
    return tiles.places[kept], masses


def _add_products(result: Tensor, rows: _Block, columns: _Block) -> None:
    """Add the dot products between two blocks to `result`; within one, those of its upper half."""
    distinct, labels = label_rows(torch.cat([rows.places, columns.places]))
    sides = labels[: len(rows.places)], labels[len(rows.places) :]
    orders = [side.argsort(stable=True) for side in sides]
    counts = torch.stack([side.bincount(minlength=len(distinct)) for side in sides], 1)
    ends, symmetric = counts.cumsum(0), rows is columns
    # A tile adds nothing unless two different clouds touch it.
    shared = counts.amin(1) > symmetric
    out, left_owners, right_owners = (
        x.numpy() for x in (result, rows.owners[orders[0]], columns.owners[orders[1]])
    )
    spans = torch.cat([ends - counts, ends], 1)[shared].tolist()
    with progress("Comparing clouds", len(spans)) as bar:
        for i, j, i_end, j_end in bar.each(spans):
            right = columns.roots.index_select(0, orders[1][j:j_end])
            left = right if symmetric else rows.roots.index_select(0, orders[0][i:i_end])
            for top in range(0, len(left), _STRIP):
                skip = top if symmetric else 0
                products = torch.mm(left[top : top + _STRIP], right[skip:].T)
                _add_at(out, left_owners[i + top :], right_owners[j + skip :], products.numpy())


@kernel
def _add_at(out: NDArray, rows: NDArray, columns: NDArray, values: NDArray) -> None:
    for i in range(values.shape[0]):
        row = out[rows[i]]
        for j in range(values.shape[1]):
            row[np.uint64(columns[j])] += values[i, j]
