"""Batch normalization as a scale and a shift, from moments of a linear layer's input.

Folded into the layer's weights, it commutes with a maximum whatever the signs of its scales, and
the layer's outputs for all points or edges are never needed.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from pointcloud_manifold.nn.ranks import Ranks
from pointcloud_manifold.ops.layers.moments import mean_and_covariance
from pointcloud_manifold.ops.runtime import dispatch

#: The mean, the biased variance (or covariance matrix), and the number of samples behind them.
Moments = tuple[Tensor, Tensor, int]


def scale_and_shift(norm: nn.Module, measure: Callable[[], Moments]) -> tuple[Tensor, Tensor]:
    """Return what `norm` does to each channel; in training, to a batch with these moments."""
    assert isinstance(norm, nn.BatchNorm1d | nn.SyncBatchNorm)
    assert norm.running_mean is not None
    assert norm.running_var is not None
    assert norm.num_batches_tracked is not None
    # A copy, as a later batch may update the buffer before this one's backward pass.
    mean, variance = norm.running_mean.clone(), norm.running_var
    if norm.training:
        with dispatch.no_autocast():
            *moments, count = _over_ranks(norm, *measure())
        if count > 1:  # A lone sample has no variance, and is treated as in evaluation.
            mean, variance = moments
            norm.num_batches_tracked += 1
            share = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
            unbiased = variance.detach() * (count / (count - 1))
            norm.running_mean += share * (mean.detach() - norm.running_mean)
            norm.running_var += share * (unbiased - norm.running_var)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return scale, norm.bias - scale * mean


def _over_ranks(norm: nn.Module, mean: Tensor, variance: Tensor, count: int) -> Moments:
    """Return the moments of all ranks' batches, if `norm` has been made a synchronized one."""
    if not isinstance(norm, nn.SyncBatchNorm):
        return mean, variance, count
    if norm.process_group is not None:
        raise ValueError("SyncBatchNorm must use the default process group, got another")
    return joined_moments(mean, variance, count, synchronize=True)


def joined_moments(mean: Tensor, variance: Tensor, count: int, synchronize: bool) -> Moments:
    """Return the moments of all ranks' batches, given this rank's variances or covariances."""
    ranks = Ranks(mean.new_empty((count, 0)), seed=0, synchronize=synchronize)
    if not ranks.shared:
        return mean, variance, count
    share = count / max(ranks.size, 1)
    joint = ranks.sum(share * mean)
    offset = mean - joint
    between = offset.outer(offset) if variance.ndim == 2 else offset.square()
    return joint, ranks.sum(share * (variance + between)), ranks.size


def fold(weight: Tensor, norm: nn.Module, measure: Callable[[], Moments]) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of ``norm(x @ weight.T)``, given a way to the moments of x."""

    def measure_outputs() -> Moments:
        mean, covariance, count = measure()
        return weight @ mean, (weight @ covariance * weight).sum(dim=1).clamp_min(0), count

    scale, shift = scale_and_shift(norm, measure_outputs)
    return scale.unsqueeze(1) * weight, shift


def row_moments(rows: Tensor) -> Moments:
    """Return the mean and the variance of each of the rows ``(C, count)``."""
    mean = rows.mean(dim=1)
    return mean, (rows - mean[:, None]).square().mean(dim=1), rows.shape[1]


def point_moments(features: Tensor) -> Moments:
    """Return the moments of features ``(B, n, C)`` over all points."""
    rows = features.flatten(0, 1)
    return *mean_and_covariance(rows), len(rows)


def edge_moments(features: Tensor, rows: Tensor) -> Moments:
    """Return the moments of ``[x_j - x_i, x_i]`` over edges; `rows` ``(B n, k)`` holds the j."""
    points = features.flatten(0, 1)
    centre = points.mean(dim=0)
    points = points - centre
    ends = nn.functional.embedding_bag(rows, points, mode="mean")
    shares = torch.bincount(rows.flatten(), minlength=len(rows)).to(points.dtype) / rows.shape[1]
    own, mixed, other = (x.T @ points / len(rows) for x in (points, ends, shares[:, None] * points))
    step, cross = ends.mean(dim=0), mixed - own
    steps = other - mixed.T - cross - step.outer(step)
    covariance = torch.cat([torch.cat([steps, cross], dim=1), torch.cat([cross.T, own], dim=1)])
    return torch.cat([step, centre]), covariance, rows.numel()
