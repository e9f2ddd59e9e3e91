"""How closely a shape is sampled, as the scale for fitting it."""

import numpy as np
from scipy.spatial import KDTree
from torch import Tensor


def random_subset(cloud: Tensor, count: int) -> Tensor:
    """Return at most `count` rows of clouds ``(..., n, D)``. The rows depend on n alone."""
    if (n_points := cloud.shape[-2]) <= count:
        return cloud
    return cloud[..., np.random.default_rng(0).choice(n_points, count, replace=False), :]


def sample_spacing(cloud: Tensor, count: int = 1024) -> float:
    """Return the median distance to the fourth neighbour, among at most `count` distinct points.

    Unlike the distance to the nearest neighbour, it is about the same for random and even samples.
    Kernels of half this width merge into a smooth curve or surface.
    """
    points = random_subset(cloud.detach(), count).cpu().numpy()
    points = np.unique(points, axis=0)
    return float(np.median(KDTree(points).query(points, k=[min(5, len(points))])[0]))
