"""Batch normalization that is folded into the weights of the linear layer before it.

The mean and variance of a linear layer's outputs follow from the mean and covariance of its inputs.
So the outputs for all points or edges are never formed, and the fused kernels can take the maximum
of the normalized layer, whatever the signs of its scales.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pointcloud_manifold.nn.ranks import Ranks
from pointcloud_manifold.ops.runtime import dispatch

#: The mean, the biased variance (or covariance matrix), and the number of samples behind them.
Moments = tuple[Tensor, Tensor, int]


def scale_and_shift(norm: Any, measure: Callable[[], Moments]) -> tuple[Tensor, Tensor]:
    """Return the scale and shift that a ``BatchNorm1d`` or ``SyncBatchNorm`` gives each channel.

    In training, `measure` supplies the batch's moments, and the running statistics are updated.
    """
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
    """Return the weight and bias of ``norm(x @ weight.T)``, where `measure` gives x's moments."""

    def measure_outputs() -> Moments:
        mean, covariance, count = measure()
        return weight @ mean, (weight @ covariance * weight).sum(dim=1).clamp_min(0), count

    scale, shift = scale_and_shift(norm, measure_outputs)
    return scale.unsqueeze(1) * weight, shift


def up_to_last_layer(
    features: Tensor, layers: Iterable[Any], norms: Iterable[nn.Module], synchronize: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Pass `features` ``(B, n, F)`` through all but the last of `layers`, each with norm and ReLU.

    Returns the last layer's input, and its weight and bias with its norm folded in. `synchronize`
    joins the batches of all ranks.
    """

    def folded(layer: nn.Linear, norm: nn.Module, inputs: Tensor) -> tuple[Tensor, Tensor]:
        def measure() -> Moments:
            return joined_moments(*point_moments(inputs.to(layer.weight.dtype)), synchronize)

        return fold(layer.weight, norm, measure)

    *hidden, last = zip(layers, norms, strict=True)
    for layer, norm in hidden:
        rows = nn.functional.linear(features.flatten(0, 1), *folded(layer, norm, features))
        features = rows.relu_().unflatten(0, features.shape[:2])
    return features, *folded(*last, features)


def row_moments(rows: Tensor) -> Moments:
    """Return the mean and the variance of each of the rows ``(C, count)``."""
    mean = rows.mean(dim=1)
    return mean, (rows - mean[:, None]).square().mean(dim=1), rows.shape[1]


def point_moments(features: Tensor) -> Moments:
    """Return the moments of features ``(B, n, C)`` over all points."""
    rows = features.flatten(0, 1)
    mean = rows.mean(dim=0)
    centred = rows - mean
    return mean, centred.T @ centred / len(rows), len(rows)


def edge_moments(features: Tensor, rows: Tensor) -> Moments:
    """Return the moments of ``[x_j - x_i, x_i]`` over edges; `rows` ``(B n, k)`` holds the j."""
    points = features.flatten(0, 1)
    centre = points.mean(dim=0)
    points = points - centre
    # Sums over edges need only each point's mean neighbour, and how often it is a neighbour itself.
    ends = nn.functional.embedding_bag(rows, points, mode="mean")
    shares = torch.bincount(rows.flatten(), minlength=len(rows)).to(points.dtype) / rows.shape[1]
    own, mixed, other = (x.T @ points / len(rows) for x in (points, ends, shares[:, None] * points))
    step, cross = ends.mean(dim=0), mixed - own
    steps = other - mixed.T - cross - step.outer(step)
    covariance = torch.cat([torch.cat([steps, cross], dim=1), torch.cat([cross.T, own], dim=1)])
    return torch.cat([step, centre]), covariance, rows.numel()
