"""The quantile functions of clouds' projections, and the distance between those of a pair."""

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.distances._common import root
from pointcloud_manifold.ops.runtime.scaling import magnitude
from pointcloud_manifold.ops.transport.slicing import block_size, sorted_projections

#: The most numbers in a matrix of distances, or among sorted projections that are kept.
MAX_RESULT_SIZE = 2**31
#: Directions in a block, for small clouds and for large ones.
_USUAL_DIRECTIONS, _FEW_DIRECTIONS = 64, 16


class Quantiles:
    """The intervals on which the quantile functions of n and of m points are both constant."""

    def __init__(self, n: int, m: int, like: Tensor) -> None:
        #: The number of intervals, and the sum of their squared weights.
        self.size, self.total = n, n
        self._rows: dict[int, Tensor] = {}
        if n != m:
            starts = np.union1d(np.arange(n) * m, np.arange(m) * n)
            self.size, self.total = len(starts), n * m
            self._rows = {
                k: torch.from_numpy(starts // (n * m // k)).to(like.device) for k in (n, m)
            }
            self._weights = torch.from_numpy(np.diff(starts, append=n * m) ** 0.5).to(like)

    def of(self, clouds: Tensor, directions: Tensor) -> Tensor:
        """Return the quantiles ``(B, size, L)``, each times the root of its interval's length."""
        values = sorted_projections(clouds, directions)
        if not self._rows:
            return values
        return values.index_select(1, self._rows[clouds.shape[1]]) * self._weights[:, None]


def paired(a: Tensor, b: Tensor, directions: Tensor) -> Tensor:
    """Return the distances ``(B,)`` of clouds ``(B, n, D)`` and ``(B, m, D)``."""
    # Far from the origin, projections would round away the gaps.
    centre = torch.minimum(*(x.detach().amin(1, keepdim=True) for x in (a, b)))
    a, b = halved_from(centre, a), halved_from(centre, b)
    unit = torch.maximum(magnitude(a), magnitude(b))
    quantiles, sums = Quantiles(a.shape[1], b.shape[1], a), []
    step, width = block_size(a) // (quantiles.size * _USUAL_DIRECTIONS), _USUAL_DIRECTIONS
    if not step:
        step, width = 1, _FEW_DIRECTIONS
    for x, y in zip((a / unit).split(step), (b / unit).split(step), strict=True):
        gaps = (quantiles.of(x, some) - quantiles.of(y, some) for some in directions.split(width))
        sums.append(torch.stack([(gap * gap).sum((1, 2)) for gap in gaps]).sum(0))
    return root(torch.cat(sums) / (quantiles.total * len(directions))) * unit.flatten() * 2


def halved_from(centre: Tensor, clouds: Tensor) -> Tensor:
    """Return ``(clouds - centre) / 2``, which cannot overflow."""
    return torch.add(centre / -2, clouds, alpha=0.5)


def check_kept(n_clouds: int, width: int) -> None:
    """Refuse to keep `width` sorted projections of each of `n_clouds`, if they are too many."""
    if n_clouds * width > MAX_RESULT_SIZE:
        raise ValueError(
            f"the sorted projections to keep, as features or for a gradient, must be at most "
            f"{MAX_RESULT_SIZE:,} numbers, got {width:,} for each of {n_clouds:,} clouds: "
            "lower n_projections, or take fewer at a time"
        )
