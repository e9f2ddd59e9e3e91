"""Move clouds into the coordinates in which the quadrature rules work."""

import functools
import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.fisher._bandwidth import whitening
from pointcloud_manifold.ops.runtime import dispatch

#: In bandwidths: clouds further out than this are moved back, and wider ones are refused.
_FAR = 2.0**16
_MAX_EXTENT = 2.0**60


def make_frame(bandwidth: Any, dim: int, tilted: bool) -> Tensor:
    """Return the matrix A such that ``x @ A`` has unit bandwidth, `tilted` to suit a lattice."""
    frame = whitening(bandwidth, dim, torch.device("cpu"))
    return frame @ torch.from_numpy(_rotation(dim)) if tilted else frame


@functools.cache
def _rotation(dim: int) -> NDArray:
    """Return a fixed rotation that lines no lattice axis up with a simple direction.

    Made shapes have faces and rows along the axes. On an upright lattice their aliasing errors
    add up, to several per cent; on a tilted one they cancel.
    """
    skew = torch.tensor(
        [[0, -0.37, 0.83], [0.37, 0, -0.52], [-0.83, 0.52, 0]], dtype=torch.float64, device="cpu"
    )
    return torch.linalg.matrix_exp(skew[:dim, :dim]).numpy()


def place(cloud: Tensor, frame: Tensor) -> Tensor:
    """Return clouds ``(B, n, D)`` in bandwidths, in the widest float, and near the origin."""
    cloud = cloud.to(dispatch.widest_float(cloud.device))
    placed = transform(cloud, frame)
    if not _extent(placed) < _FAR:
        # Whole steps of a power of two are subtracted exactly, and stay put as the cloud moves.
        step = 2.0 ** math.ceil(math.log2(2 * _FAR / _extent(frame)))
        centre = (cloud.detach().median(1, keepdim=True).values / step).round() * step
        placed = transform(cloud - centre, frame)
        if not _extent(placed) < _MAX_EXTENT:
            raise ValueError(
                f"bandwidth is too small for the cloud, which spans {_extent(placed):.3g} "
                f"bandwidths: expected at most {_MAX_EXTENT:.3g}"
            )
    return placed


def transform(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return ``rows @ matrix``, taken in the widest float so that TF32 settings cannot blur it."""
    wide = dispatch.widest_float(rows.device)
    matrix = dispatch.from_host(matrix.to(wide), rows.device)
    return (rows.to(wide) @ matrix).to(rows.dtype)


def _extent(tensor: Tensor) -> float:
    low, high = torch.stack(tensor.detach().aminmax()).tolist()
    return math.inf if math.isnan(low) else max(-low, high)
