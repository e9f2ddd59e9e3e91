"""The kernel density estimate that a point cloud stands for."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._validation import all_finite, check_choice, flatten_batches
from pointcloud_manifold.fisher.kernels import (
    COMPACT,
    KERNELS,
    log_mass,
    log_sigmoid,
    sigmoid_reach,
)
from pointcloud_manifold.fisher.placement import make_frame, transform
from pointcloud_manifold.ops.neighbors.nearest import nearest_indices
from pointcloud_manifold.ops.neighbors.pairs import Pairs, negligible_beyond
from pointcloud_manifold.ops.runtime.inputs import as_input, as_input_cloud
from pointcloud_manifold.ops.runtime.operators import torch_op


def density(x: Any, cloud: Any, bandwidth: Any, *, kernel: str = "gaussian") -> Tensor:
    r"""Evaluate a cloud's kernel density estimate.

    .. math:: p(x; X) = \frac{1}{n c \sqrt{|\Sigma|}} \sum_{i=1}^n K(r_i), \qquad
        r_i^2 = (x - x_i)^\top \Sigma^{-1} (x - x_i)

    All kernels are radial, not products over the axes, and c makes each integrate to one:

    ============ ==========================
    kernel       K(r)
    ============ ==========================
    gaussian     :math:`\exp(-r^2 / 2)`
    uniform      1 for :math:`r \le 1`
    triangular   :math:`\max(1 - r, 0)`
    epanechnikov :math:`\max(1 - r^2, 0)`
    sigmoid      :math:`2 / (e^r + e^{-r})`
    ============ ==========================

    Only terms below the sum's rounding error are skipped. Memory is linear in q and n.

    Parameters
    ----------
    x : array-like, shape (..., q, D)
        Where to evaluate the density.
    cloud : array-like, shape (..., n, D)
        Clouds, whose batch axes broadcast with those of `x`.
    bandwidth : float or array-like of shape (D, D)
        The scale :math:`\sigma`, for :math:`\Sigma = \sigma^2 I`,
        or the positive definite matrix :math:`\Sigma`.
    kernel : {"gaussian", "uniform", "triangular", "epanechnikov", "sigmoid"}

    Returns
    -------
    Tensor, shape (..., q)
        In the dtype and on the device of `x` and `cloud`; twice differentiable in all arguments
        wherever the kernel is.

    See Also
    --------
    log_density : Stays finite far from the cloud, where the density underflows.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Equation 2
    and Appendix G.

    Examples
    --------
    >>> from pointcloud_manifold.fisher import density
    >>> x, cloud = [[0.0], [1.0], [4.0]], [[0.0], [2.0]]
    >>> density(x, cloud, 1.0).numpy().round(3)
    array([0.226, 0.242, 0.027])
    >>> density(x, cloud, 1.5, kernel="uniform").numpy().round(3)
    array([0.167, 0.333, 0.   ])
    """
    values, dtype = _log_density(x, cloud, bandwidth, kernel)
    return values.exp().to(dtype)


def log_density(x: Any, cloud: Any, bandwidth: Any, *, kernel: str = "gaussian") -> Tensor:
    r"""Evaluate :math:`\log p(x; X)`, the logarithm of :func:`density`, at any distance.

    For the three compact kernels it is minus infinity outside their support, with gradient zero.

    Parameters
    ----------
    x : array-like, shape (..., q, D)
        Where to evaluate the density.
    cloud : array-like, shape (..., n, D)
        Clouds, whose batch axes broadcast with those of `x`.
    bandwidth : float or array-like of shape (D, D)
        The scale :math:`\sigma`, for :math:`\Sigma = \sigma^2 I`,
        or the positive definite matrix :math:`\Sigma`.
    kernel : {"gaussian", "uniform", "triangular", "epanechnikov", "sigmoid"}

    Returns
    -------
    Tensor, shape (..., q)
        In the dtype and on the device of `x` and `cloud`; twice differentiable in all arguments
        wherever the kernel is.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Equation 2
    and Appendix G.

    Examples
    --------
    >>> from pointcloud_manifold.fisher import log_density
    >>> log_density([[0.0], [100.0]], [[0.0]], 1.0).numpy().round(1).tolist()
    [-0.9, -5000.9]
    """
    values, dtype = _log_density(x, cloud, bandwidth, kernel)
    return values.to(dtype)


def _log_density(x: Any, cloud: Any, bandwidth: Any, kernel: str) -> tuple[Tensor, torch.dtype]:
    """Return the log-density in the device's widest float, and the dtype of the inputs."""
    check_choice(kernel, "kernel", KERNELS)
    x, cloud = as_input(x, "x"), as_input_cloud(cloud, "cloud")
    n_points, dim = cloud.shape[-2:]
    if x.ndim < 2 or x.shape[-1] != dim:
        raise ValueError(
            f"x must have shape (..., q, {dim}) to match cloud {tuple(cloud.shape)}, "
            f"got {tuple(x.shape)}"
        )
    batch, (x, cloud) = flatten_batches(x=(x, 2), cloud=(cloud, 2))
    frame = make_frame(bandwidth, dim, False, cloud.device)
    log_scale = frame.diagonal().log().sum() - math.log(n_points)
    return (_log_sums(x, cloud, frame, kernel) + log_scale).view((*batch, x.shape[1])), x.dtype


@torch_op(lambda x, cloud, frame, kernel: frame.new_empty(x.shape[0] * x.shape[1]))
def _log_sums(x: Tensor, cloud: Tensor, frame: Tensor, kernel: str) -> Tensor:
    """Return the logarithm ``(B q,)`` of the sum of normalized kernels, at unit bandwidth."""
    (n_points, dim), precision = cloud.shape[1:], cloud.dtype
    # Centring first keeps the change of units from rounding away the detail of a distant cloud.
    centre = cloud.detach().median(dim=1, keepdim=True).values.to(frame.dtype)
    x, cloud = transform(x - centre, frame), transform(cloud - centre, frame)
    if not (all_finite(x) and all_finite(cloud)):  # The search for pairs needs this on any device.
        raise ValueError("x and cloud must be finite in units of the bandwidth")

    def over_pairs(block: Callable, profile: Callable[[Tensor], Tensor], reach: float) -> Tensor:
        return Pairs(x, cloud, reach, cost=dim).map(
            functools.partial(block, profile),
            [("target", x.flatten(0, 1).T), ("source", cloud.flatten(0, 1).T)],
            [("target", (x.shape[0] * x.shape[1],))],
        )[0]

    if kernel == "gaussian":
        logs = over_pairs(_log_sum, lambda r2: r2 / -2, negligible_beyond(n_points, precision))
    elif kernel == "sigmoid":
        reach = sigmoid_reach(_farthest(x.detach(), cloud.detach()), n_points, precision)
        logs = over_pairs(_log_sum, log_sigmoid, reach)
    else:
        sums = over_pairs(_sum, COMPACT[kernel], 1.0)
        logs = sums.masked_fill(sums == 0, 1).log().masked_fill(sums == 0, -math.inf)
    return logs - log_mass(kernel, dim)


def _farthest(x: Tensor, cloud: Tensor) -> float:
    """Return the largest distance from a query to its cloud."""
    if x.numel() == 0:
        return 0.0
    nearest = cloud.take_along_dim(nearest_indices(x, cloud)[..., None], 1)
    return float(torch.linalg.vector_norm(x - nearest, dim=2).max())


def _sum(profile: Callable, padding: Tensor, x: Tensor, points: Tensor) -> tuple[Tensor]:
    return (profile((points - x[..., None]).square().sum(0)).masked_fill(padding, 0).sum(-1),)


def _log_sum(log_profile: Callable, padding: Tensor, x: Tensor, points: Tensor) -> tuple[Tensor]:
    exponents = log_profile((points - x[..., None]).square().sum(0)).masked_fill(padding, -math.inf)
    # torch.logsumexp would do, but its gradient loses accuracy when the exponents are huge.
    largest = exponents.detach().amax(-1).clamp(min=torch.finfo(x.dtype).min)
    return ((exponents - largest[:, None]).exp().sum(-1).log() + largest,)
