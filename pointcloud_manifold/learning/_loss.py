"""The reconstruction loss."""

import torch
from torch import Tensor

from pointcloud_manifold.ops.neighbors.gaps import matched_gaps
from pointcloud_manifold.ops.neighbors.nearest import nearest_both_ways


def reconstruction_loss(decoded: Tensor, clouds: Tensor, evenness: float) -> Tensor:
    r"""Return the batch's mean Chamfer distance, with extra weight where points are lacking.

    .. math::

        \frac{1}{m} \sum_j \min_i |y_j - x_i|^2
        + \frac{1}{n} \sum_i (1 + e\, c_i) \min_j |y_j - x_i|^2

    Here y is `decoded`, ``(B, m, D)``; x is `clouds`, ``(B, n, D)``; e is `evenness`; and c_i
    counts the other points of x that have the same nearest y as x_i. The Chamfer distance (e = 0)
    hardly minds clumps of decoded points. The weights draw them to where one stands in for many.
    """
    to_clouds, to_decoded = nearest_both_ways(decoded, clouds)
    served = clouds.new_zeros(decoded.shape[:2])
    served.scatter_add_(1, to_decoded, torch.ones_like(clouds[..., 0]))
    weights = 1 + evenness * (served.gather(1, to_decoded) - 1)
    stray, missed = ((x * x).sum(2) for x in matched_gaps(decoded, clouds, to_clouds, to_decoded))
    return stray.mean() + (weights * missed).mean()
