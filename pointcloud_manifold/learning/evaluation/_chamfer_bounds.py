"""Lower bounds on the Chamfer distances between all pairs of two sets, by matrix products.

Each cloud is described on one coarse grid in two ways: by its squared distance d(c) from each node
c, and by its points spread over the nodes with multilinear weights w.

The function ``d(x) - |x|^2`` is a minimum of linear functions, and so is concave. Over the corners
of the cell around a point x, therefore ``d(x) >= sum w d(c) - sum w |c - x|^2``. The mean of this
over the points of a second cloud bounds one half of their Chamfer distance. It is the inner product
of the first cloud's distances with the second's weights, less a number that the second decides.
"""

import itertools
import math

import torch
from torch import Tensor

from pointcloud_manifold.ops.neighbors.nearest import nearest_indices
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunks

_NODES_PER_POINT = 12
#: The grid is coarsened so that the references' distances and weights have at most this many
#: float32 entries each.
_MAX_ENTRIES = 2**26
#: Bounds are lowered by this share, so that they still hold after rounding.
_MARGIN = 1e-3


class ChamferBounds:
    """Bounds the distances to the `references` ``(N, m, D)`` from below."""

    def __init__(self, references: Tensor) -> None:
        low, high = references.amin((0, 1)), references.amax((0, 1))
        # The grid spans the three widest axes. Dropping the others can only shorten distances.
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
        #: The temporary numbers that a call needs for each cloud.
        self.entries_each = len(self._nodes) + len(references)

    def __call__(self, clouds: Tensor) -> Tensor:
        """Return bounds ``(B, N)`` for `clouds` ``(B, n, D)``."""
        fields, weights, excess = self._describe(clouds)
        their_fields, their_weights, their_excess = self._references
        with dispatch.no_autocast():
            products = torch.addmm(weights @ their_fields.T, fields, their_weights.T)
        bounds = (1 - _MARGIN) * products - excess[:, None] - their_excess - _MARGIN
        # A cloud far outside the grid may overflow float32. Its bounds then rule nothing out.
        return bounds.nan_to_num(-1.0, -1.0).to(clouds.dtype) * self._spacing**2

    def _describe(self, clouds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return d and w at the nodes, each ``(B, nodes)``, and the mean of ``sum w |c - x|^2``."""
        fields, weights = self._nodes.new_zeros((2, len(clouds), len(self._nodes)))
        excess = self._nodes.new_empty(len(clouds))
        for part in chunks(len(clouds), len(self._nodes), clouds.device, in_cache=True):
            points = ((clouds[part][..., self._axes] - self._low) / self._spacing).float()
            nearest = nearest_indices(self._nodes.expand(len(points), -1, -1), points)
            for axis, ticks in enumerate(self._nodes.T):
                fields[part] += (points[..., axis].gather(1, nearest) - ticks).square_()
            # All references lie in the grid's box, so clamping to it shortens distances to them.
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
