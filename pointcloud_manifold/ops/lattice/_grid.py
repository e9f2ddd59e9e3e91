"""The lattice, and the tiles of it that a batch of clouds touches.

Coordinates are in bandwidths. Node ``j`` of an axis lies at ``(j - PHASE) * spacing``, and a
point reaches the `window` nodes nearest to it on each axis. Nodes are stored in tiles of
`TILE` a side. Clouds of fewer than three dimensions get leading axes that are one node wide.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime import dispatch

TILE = 8
#: Keeps round coordinates, the origin above all, away from the places where a window jumps.
PHASE = 0.2718281828
#: Added to the kernel sum before dividing by it: far below every node that matters.
FLOOR = 1e-30


class Grid(NamedTuple):
    """The spacing of the nodes, and how many a point reaches along an axis."""

    spacing: float
    window: int

    def windows(self, dim: int) -> tuple[int, ...]:
        """Return the window on each of the three axes."""
        return (1,) * (3 - dim) + (self.window,) * dim

    def spans(self, dim: int) -> tuple[int, ...]:
        """Return the most tiles that a window overlaps on each of the three axes."""
        return tuple((window + 2 * TILE - 2) // TILE for window in self.windows(dim))

    def weight(self, n_points: int, dim: int) -> float:
        """Return a node's volume times the density's normalizing constant."""
        return (self.spacing / math.sqrt(2 * math.pi)) ** dim / n_points

    def locate(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return each point's first node, and its offset from the middle of its window."""
        position = points.detach() / self.spacing + (PHASE + 1 - self.window / 2)
        first = position.floor()
        return first.long(), (position - first - 0.5) * self.spacing


def _box(rows: Tensor, margin: int = 0) -> tuple[Tensor, list[int]]:
    """Return the corner and the sides of a box around `rows`. This waits for the device."""
    low, high = rows.aminmax(dim=0)
    return low, (high - low + (margin + 1)).tolist()


def label_rows(rows: Tensor, box: tuple[Tensor, list[int]] | None = None) -> tuple[Tensor, Tensor]:
    """Return the distinct rows of an integer matrix, sorted, and each row's index among them.

    This is ``torch.unique(dim=0)``, which compares rows one by one, at the speed of a sort.
    """
    low, sizes = box or _box(rows)
    key, n_keys = rows.new_zeros(len(rows)), 1
    for column, size in zip((rows - low).T, sizes, strict=True):
        if n_keys * size >= 2**63:
            key, column = (x.unique(return_inverse=True)[1] for x in (key, column))
            n_keys = size = len(rows)
        key, n_keys = column.add(key, alpha=size), n_keys * size
    keys, labels = key.unique(return_inverse=True)
    return rows.new_empty((len(keys), rows.shape[1])).index_copy_(0, labels, rows), labels


@dataclass(frozen=True)
class Tiles:
    """Where the ``N`` points of a batch of clouds lie among the ``T`` tiles that they touch."""

    grid: Grid
    dim: int
    n_clouds: int
    start: Tensor  #: (N, 3) the window's first node within its first tile
    offset: Tensor  #: (N, 3) the point's offset from the middle of its window
    slots: Tensor  #: (N, prod(spans)) the tiles under the window
    owner: Tensor  #: (T,) the cloud that each tile belongs to
    triton: bool  #: settled here, since a backward pass runs later and on another thread

    @functools.cached_property
    def positions(self) -> Tensor:
        """The places ``(window,)`` of a window's nodes about its middle."""
        spacing, window = self.grid
        steps = torch.arange(window, dtype=self.offset.dtype, device=self.offset.device)
        return (steps - (window - 1) / 2) * spacing

    def by_cloud(self, values: Tensor) -> Tensor:
        """Sum `values` ``(T, ...)`` over each cloud's tiles."""
        return values.new_zeros((self.n_clouds, *values.shape[1:])).index_add(0, self.owner, values)

    @classmethod
    def under(cls, clouds: Tensor, grid: Grid, dtype: torch.dtype) -> "Tiles":
        """Find the tiles under `clouds`, of shape ``(B, n, D)``."""
        n_clouds, n_points, dim = clouds.shape
        first, offset = (
            torch.nn.functional.pad(x, (3 - dim, 0)) for x in grid.locate(clouds.flatten(0, 1))
        )
        owner = torch.arange(n_clouds * n_points, device=clouds.device) // n_points
        rows = torch.column_stack([owner, first // TILE])
        box = _box(rows, margin=max(grid.spans(dim)))
        homes, home = label_rows(rows, box)
        steps = torch.cartesian_prod(
            *(torch.arange(span, device=clouds.device) for span in (1, *grid.spans(dim)))
        )
        tiles, slots = label_rows((homes[:, None] + steps).flatten(0, 1), box)
        slots = slots.view(len(homes), -1)[home]
        triton = dispatch.uses_triton(clouds)
        return cls(grid, dim, n_clouds, first % TILE, offset.to(dtype), slots, tiles[:, 0], triton)
