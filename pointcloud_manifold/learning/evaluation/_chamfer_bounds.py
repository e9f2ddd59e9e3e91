"""Lower bounds on the Chamfer distances between all pairs of two sets, by matrix products.

The squared distance d(x) from x to a cloud, less ``|x|^2``, is a minimum of linear functions, and
so concave. With the multilinear weights w of the corners c of the grid cell around x, therefore
``d(x) >= sum w d(c) - sum w |c - x|^2``. Averaged over another cloud's points, that is the inner
product of this cloud's distance field with the other's weights, less a constant.
"""

import itertools
import math

import torch
from torch import Tensor

from pointcloud_manifold.ops.neighbors.nearest import nearest_indices
from pointcloud_manifold.ops.runtime import dispatch

_NODES_PER_POINT = 12
#: The references' fields and weights have at most about this many float32 entries each.
_MAX_ENTRIES = 2**26
_ENTRIES_AT_ONCE = 2**17
#: The share of a product that is given up, to stay below the truth after rounding.
_MARGIN = 1e-3


class ChamferBounds:
    """Bounds the distances to the `references` ``(N, m, D)`` from below."""

    def __init__(self, references: Tensor) -> None:
        low, high = references.amin((0, 1)), references.amax((0, 1))
        # Dropping coordinates only shortens distances.
        self._axes = (high - low).argsort(descending=True)[:3]
        self._low, extent = low[self._axes], (high - low)[self._axes]
        n_nodes = min(_NODES_PER_POINT * references.shape[1], _MAX_ENTRIES // len(references))
        n_cells = max(1, round(n_nodes ** (1 / len(extent))) - 1)
        self._spacing = float(extent[0]) / n_cells or 1.0
        self._cells = (extent / self._spacing).ceil().clamp(1, n_cells).float()
        ticks = [torch.arange(int(n) + 1).to(self._cells) for n in self._cells]
        self._nodes = torch.cartesian_prod(*ticks).view(-1, len(ticks))
        self._strides = [math.prod(map(len, ticks[axis + 1 :])) for axis in range(len(ticks))]
        self._references = self._describe(references)

    def __call__(self, clouds: Tensor) -> Tensor:
        """Return bounds ``(B, N)`` for `clouds` ``(B, n, D)``."""
        fields, weights, excess = self._describe(clouds)
        their_fields, their_weights, their_excess = self._references
        with dispatch.no_autocast():
            products = torch.addmm(weights @ their_fields.T, fields, their_weights.T)
        bounds = (1 - _MARGIN) * products - excess[:, None] - their_excess - _MARGIN
        # A product that overflows bounds nothing.
        return bounds.nan_to_num(-1.0, -1.0).to(clouds.dtype) * self._spacing**2

    def _describe(self, clouds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the fields and weights ``(B, nodes)``, and the mean of ``sum w |c - x|^2``."""
        fields, weights = self._nodes.new_zeros((2, len(clouds), len(self._nodes)))
        excess = self._nodes.new_empty(len(clouds))
        size = max(1, _ENTRIES_AT_ONCE // len(self._nodes))
        for start in range(0, len(clouds), size):
            part = slice(start, start + size)
            points = ((clouds[part][..., self._axes] - self._low) / self._spacing).float()
            nearest = nearest_indices(self._nodes.expand(len(points), -1, -1), points)
            for axis, ticks in enumerate(self._nodes.T):
                fields[part] += (points[..., axis].gather(1, nearest) - ticks).square_()
            # All references lie in the grid's box, so moving a point into it brings it no farther.
            points = points.clamp(min=0).minimum(self._cells)
            corners = points.floor().minimum(self._cells - 1)
            offsets = points - corners
            excess[part] = (offsets * (1 - offsets)).sum(2).mean(1)
            sides = [
                ((index * stride, 1 - offset), ((index + 1) * stride, offset))
                for index, offset, stride in zip(
                    corners.long().unbind(2), offsets.unbind(2), self._strides, strict=True
                )
            ]
            for corner in itertools.product(*sides):
                steps, factors = zip(*corner, strict=True)
                weights[part].scatter_add_(1, sum(steps), math.prod(factors))
        return fields, weights.div_(clouds.shape[1]), excess
