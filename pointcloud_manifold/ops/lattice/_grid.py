"""The lattice, and the tiles of it that a batch of clouds touches.

Coordinates are in bandwidths. Node ``j`` of an axis lies at ``(j - PHASE) * spacing``, and a
point reaches the `window` nodes nearest to it on each axis. Nodes are stored in tiles of
`TILE` a side. Clouds of fewer than three dimensions get leading axes that are one node wide.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

TILE = 8
#: Shifts the lattice, so that no window changes its nodes at a round coordinate such as zero.
PHASE = 0.2718281828
#: Added to the density before dividing by it. It is far below the density at any node that matters.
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


def label_rows(rows: Tensor, static: bool = False) -> tuple[Tensor, Tensor]:
    """Return the distinct rows of an integer matrix, and each row's index among them.

    This is ``torch.unique(dim=0)`` at the speed of a sort. If `static`, the host reads no value
    from the device, and the distinct rows are padded with zeros to the length of `rows`.
    """
    keys = rows
    if not static:  # One sort is enough if a row fits in one integer.
        low, high = rows.aminmax(dim=0)
        sizes = [b - a + 1 for a, b in zip(low.tolist(), high.tolist(), strict=True)]
        if math.prod(sizes) < 2**63:
            strides = rows.new_tensor([math.prod(sizes[:axis]) for axis in range(len(sizes))])
            keys = ((rows - low) * strides).sum(1, keepdim=True)
    order = keys[:, 0].argsort(stable=True)
    for column in keys.T[1:]:
        order = order[column[order].argsort(stable=True)]
    ordered = keys[order]
    ranks = ordered.diff(dim=0, prepend=ordered[:1]).any(1).cumsum(0)
    labels = torch.empty_like(ranks).index_copy_(0, order, ranks)
    distinct = rows.new_zeros((len(rows) if static else int(ranks[-1]) + 1, rows.shape[1]))
    return distinct.index_copy_(0, labels, rows), labels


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
    places: Tensor  #: (T, 3) each tile's position on the lattice

    def by_cloud(self, values: Tensor) -> Tensor:
        """Sum `values` ``(T, ...)`` over each cloud's tiles."""
        return values.new_zeros((self.n_clouds, *values.shape[1:])).index_add(0, self.owner, values)

    @classmethod
    def under(cls, clouds: Tensor, grid: Grid, dtype: torch.dtype, static: bool = False) -> "Tiles":
        """Find the tiles under `clouds` ``(B, n, D)``.

        If `static`, empty tiles pad their number to the most that ``B n`` points can touch.
        """
        n_clouds, n_points, dim = clouds.shape
        first, offset = (
            torch.nn.functional.pad(x, (3 - dim, 0)) for x in grid.locate(clouds.flatten(0, 1))
        )
        owner = torch.arange(n_clouds * n_points, device=clouds.device) // n_points
        # Points whose windows begin in the same tile, their home, touch the same tiles.
        homes, home = label_rows(torch.column_stack([owner, first // TILE]), static)
        steps = torch.cartesian_prod(
            *(torch.arange(span, device=clouds.device) for span in (1, *grid.spans(dim)))
        )
        tiles, slots = label_rows((homes[:, None] + steps).flatten(0, 1), static)
        slots = slots.view(len(homes), -1)[home]
        return cls(
            grid, dim, n_clouds, first % TILE, offset.to(dtype), slots, tiles[:, 0], tiles[:, 1:]
        )
