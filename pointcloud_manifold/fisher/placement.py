"""Change to coordinates in which the bandwidth is one, where the quadrature rules work.

The change is a matrix, the *frame*: a cloud's rows times the frame are in units of the bandwidth.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold._limits import MAX_EXTENT, check_length
from pointcloud_manifold._validation import as_real, as_tensor, check_positive
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.inputs import constant_on, is_readable
from pointcloud_manifold.ops.runtime.operators import torch_op

CPU = torch.device("cpu")
#: A cloud that lies more bandwidths than this from the origin is moved back towards it.
_FAR = 2.0**16
#: The asymmetry of a bandwidth matrix, relative to its diagonal, that float32 rounding may cause.
_SYMMETRY_TOLERANCE = 1e-5


def make_frame(bandwidth: Any, dim: int, tilted: bool, device: torch.device = CPU) -> Tensor:
    """Return the matrix A on `device` such that ``x @ A`` has unit bandwidth.

    A is upper triangular, unless it is `tilted` to suit a lattice. It is differentiable in
    `bandwidth`. A bandwidth that is a tensor on a `device` other than the CPU is not checked, and
    gives NaN unless it is positive definite.
    """
    if isinstance(bandwidth, bool | np.bool_):
        raise ValueError(f"bandwidth must be a positive, finite number, got {bandwidth!r}")
    if isinstance(bandwidth, float | int):
        return _frame(check_positive(bandwidth, "bandwidth"), dim, tilted, str(device))
    bandwidth = as_real(bandwidth, "bandwidth")
    if bandwidth.shape not in ((), (dim, dim)):
        raise ValueError(
            f"bandwidth must be a number or a matrix of shape ({dim}, {dim}), "
            f"got shape {tuple(bandwidth.shape)}"
        )
    return _frame(bandwidth, dim, tilted, str(device))


def _fake_frame(bandwidth: float | Tensor, dim: int, tilted: bool, device: str) -> Tensor:
    return torch.empty(dim, dim, dtype=dispatch.widest_float(torch.device(device)), device=device)


@torch_op(_fake_frame)
def _frame(bandwidth: float | Tensor, dim: int, tilted: bool, device_name: str) -> Tensor:
    device, rotation = torch.device(device_name), _tilt(dim) if tilted else np.eye(dim)
    dtype = dispatch.widest_float(device)
    if not isinstance(bandwidth, Tensor):
        check_length(bandwidth, "bandwidth")
        return constant_on(torch.from_numpy(rotation / bandwidth).to(dtype), device)
    bandwidth = (bandwidth if bandwidth.device == device else bandwidth.cpu()).to(dtype)
    if is_readable(bandwidth):
        _check_bandwidth(as_tensor(bandwidth.detach(), "bandwidth"))
    frame = constant_on(torch.from_numpy(rotation).to(dtype), bandwidth.device)
    if bandwidth.ndim == 0:
        return constant_on(frame / bandwidth.where(bandwidth > 0, math.nan), device)
    factor, failed = torch.linalg.cholesky_ex((bandwidth + bandwidth.T) / 2)
    frame = torch.linalg.solve_triangular(factor.T, frame, upper=True)
    return constant_on(frame.masked_fill(failed > 0, math.nan), device)


def _check_bandwidth(bandwidth: Tensor) -> None:
    if bandwidth.ndim == 0:
        return check_length(check_positive(float(bandwidth), "bandwidth"), "bandwidth")
    scales = bandwidth.diagonal().abs().sqrt()
    if ((bandwidth - bandwidth.T).abs() > _SYMMETRY_TOLERANCE * scales.outer(scales)).any():
        raise ValueError(f"bandwidth must be a symmetric matrix, got {bandwidth.tolist()}")
    if torch.linalg.cholesky_ex((bandwidth + bandwidth.T) / 2).info:
        raise ValueError(
            "bandwidth must be positive definite, got a matrix whose smallest eigenvalue is "
            f"{float(torch.linalg.eigvalsh(bandwidth)[0]):.3g}"
        )
    for scale in scales.tolist():
        check_length(scale, "bandwidth")


@functools.cache
def _tilt(dim: int) -> NDArray:
    """Return a fixed rotation that aligns no lattice axis with a simple direction.

    Man-made shapes have faces and rows along the coordinate axes. On an upright lattice their
    aliasing errors add up to several per cent, whereas on a tilted one they cancel.
    """
    skew = np.array([[0, -0.37, 0.83], [0.37, 0, -0.52], [-0.83, 0.52, 0]])[:dim, :dim]
    # The matrix exponential, by its series.
    return np.sum([np.linalg.matrix_power(skew, k) / math.factorial(k) for k in range(20)], axis=0)


def place(cloud: Tensor, frame: Tensor) -> Tensor:
    """Return clouds ``(B, n, D)`` in bandwidths, in the device's widest float.

    On the CPU, distant clouds are moved near the origin, and too wide ones are refused.
    """
    cloud = cloud.to(dispatch.widest_float(cloud.device))
    placed = transform(cloud, frame)
    if is_readable(placed) and not _largest(placed) < _FAR:
        # A multiple of a power of two is subtracted exactly, and does not follow small motions.
        step = 2.0 ** math.ceil(math.log2(2 * _FAR / _largest(frame)))
        centre = (cloud.detach().median(1, keepdim=True).values / step).round() * step
        placed = transform(cloud - centre, frame)
        if not (extent := _largest(placed)) < MAX_EXTENT:
            raise ValueError(
                f"bandwidth is too small for the cloud, which spans {extent:.3g} bandwidths: "
                f"expected finite points within {MAX_EXTENT:.3g}"
            )
    return placed


def transform(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return ``rows @ matrix``, computed in the widest float so that TF32 cannot round it."""
    wide = dispatch.widest_float(rows.device)
    return (rows.to(wide) @ constant_on(matrix.to(wide), rows.device)).to(rows.dtype)


def _largest(tensor: Tensor) -> float:
    """Return the largest absolute value, or NaN if there is one."""
    low, high = tensor.detach().aminmax()
    return max(-float(low), float(high))
