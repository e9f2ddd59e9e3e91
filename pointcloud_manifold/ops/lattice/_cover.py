"""The cells of a lattice that lie near a cloud."""

import math

import torch
from torch import Tensor

from pointcloud_manifold.ops.lattice._grid import label_rows
from pointcloud_manifold.ops.neighbors.nearest import nearest_indices


def cover(points: Tensor, width: float, reach: float) -> Tensor:
    """Return the multiples ``(T, D)`` of `width` that lie within `reach` of `points` ``(n, D)``."""
    points = points.detach().nan_to_num(0, 0, 0)
    cells = label_rows((points / width).round().long())[0]
    most = math.floor(reach / width + 0.5)
    steps = torch.arange(-most, most + 1, device=points.device)[:, None]
    # Widen the occupied cells along one axis at a time, and then drop those that are too far.
    for axis in torch.eye(points.shape[1], dtype=torch.int64, device=points.device):
        cells = label_rows((cells[:, None] + steps * axis).flatten(0, 1))[0]
    centres = cells.to(points.dtype) * width
    gaps = centres - points[nearest_indices(centres[None], points[None])[0]]
    return centres[gaps.square().sum(1) <= reach**2]
