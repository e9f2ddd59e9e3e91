"""What the points of a cloud say about its surface: how closely it is sampled, and its planes."""

import functools

import numpy as np
import torch
from torch import Tensor

# SciPy's spatial module is slow to import, so the functions that need it import it themselves.

#: The neighbours that give a point its tangent plane.
_NEIGHBORS = 10
#: A distance along the surface counts about this much of one across it, in its square.
_TANGENT_WEIGHT = 0.05


def random_subset(cloud: Tensor, count: int) -> Tensor:
    """Return at most `count` rows of clouds ``(..., n, D)``. The rows depend on n alone."""
    if (n_points := cloud.shape[-2]) <= count:
        return cloud
    return cloud[..., _random_rows(n_points, count), :]


@functools.lru_cache(maxsize=64)
def _random_rows(n_points: int, count: int) -> np.ndarray:
    return np.random.default_rng(0).choice(n_points, count, replace=False)


def distinct_rows(points: np.ndarray) -> np.ndarray:
    """Return each of `points` ``(n, D)`` once, in sorted order."""
    points = points[np.lexsort(points.T)]
    return points[np.r_[True, (points[1:] != points[:-1]).any(axis=1)]]


def sample_spacing(cloud: Tensor, count: int = 1024) -> float:
    """Return the median distance to the fourth neighbour, among at most `count` distinct points.

    Unlike the distance to the nearest neighbour, it is about the same for random and even samples.
    Kernels of half this width merge into a smooth curve or surface.
    """
    from scipy.spatial import KDTree

    points = distinct_rows(random_subset(cloud.detach(), count).cpu().numpy())
    tree = KDTree(points, balanced_tree=False)
    return float(np.median(tree.query(points, k=[min(5, len(points))])[0]))


def surface_weights(cloud: Tensor) -> Tensor:
    """Return matrices W ``(n, D, D)`` such that ``|gap @ W|`` counts mainly across the surface."""
    from scipy.spatial import KDTree

    points, count = cloud.numpy(), min(_NEIGHBORS, len(cloud))
    near = cloud[KDTree(points, balanced_tree=False).query(points, np.arange(count) + 1)[1]]
    near = (near - near.mean(1, keepdim=True)).float()
    spread = near.mT @ near / near.square().sum((1, 2), keepdim=True).clamp(min=1e-36)
    identity = torch.eye(cloud.shape[1]).to(spread)
    factors = torch.linalg.cholesky(identity + 2 / _TANGENT_WEIGHT * spread, upper=True)
    return torch.linalg.solve_triangular(factors, identity, upper=True)
