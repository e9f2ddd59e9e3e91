"""Check a kernel bandwidth, and change to coordinates in which it is one."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold._validation import as_tensor, check_positive
from pointcloud_manifold.ops.runtime import dispatch

#: Asymmetry of a bandwidth matrix, relative to its diagonal, that passes for float32 rounding.
_SYMMETRY_TOLERANCE = 1e-5


def as_bandwidth(bandwidth: Any, dim: int) -> Tensor:
    """Return a 0-d sigma, or the lower Cholesky factor of a ``(dim, dim)`` bandwidth matrix.

    The result is float64, on the CPU, and keeps the autograd graph of `bandwidth`.
    """
    if isinstance(bandwidth, bool | np.bool_):
        raise ValueError(f"bandwidth must be a positive, finite number, got {bandwidth!r}")
    if isinstance(bandwidth, float | int):
        sigma = check_positive(bandwidth, "bandwidth")
        return torch.scalar_tensor(sigma, dtype=torch.float64, device="cpu")
    value = as_tensor(bandwidth, "bandwidth").cpu().double()
    if value.ndim == 0:
        check_positive(float(value.detach()), "bandwidth")
        return value
    if value.shape != (dim, dim):
        raise ValueError(
            f"bandwidth must be a number or a matrix of shape ({dim}, {dim}), "
            f"got shape {tuple(value.shape)}"
        )
    matrix = value.detach()
    scale = matrix.diagonal().abs().sqrt()
    if ((matrix - matrix.T).abs() > _SYMMETRY_TOLERANCE * scale.outer(scale)).any():
        raise ValueError(f"bandwidth must be a symmetric matrix, got {matrix.tolist()}")
    factor, failed = torch.linalg.cholesky_ex((value + value.T) / 2)
    if failed:
        raise ValueError(
            "bandwidth must be positive definite, got a matrix whose smallest eigenvalue is "
            f"{float(torch.linalg.eigvalsh(matrix)[0]):.3g}"
        )
    return factor


def whitening(bandwidth: Any, dim: int, device: torch.device) -> Tensor:
    """Return the upper triangular matrix A such that ``x @ A`` has unit bandwidth."""
    factor = as_bandwidth(bandwidth, dim)
    identity = torch.eye(dim, dtype=factor.dtype, device=factor.device)
    if factor.ndim == 0:
        matrix = identity / factor
    else:
        matrix = torch.linalg.solve_triangular(factor.T, identity, upper=True)
    if not math.isfinite(matrix.detach().sum()):
        raise ValueError(f"bandwidth is too small: got {bandwidth}, whose inverse overflows")
    return matrix.to(dispatch.widest_float(device)).to(device)
