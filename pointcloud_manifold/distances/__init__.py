"""Differentiable distances between clouds taken as sets."""

from pointcloud_manifold.distances._chamfer import chamfer
from pointcloud_manifold.distances._earth_movers import earth_movers
from pointcloud_manifold.distances._hausdorff import averaged_hausdorff, hausdorff
from pointcloud_manifold.distances._hellinger import hellinger
from pointcloud_manifold.distances._nearest import nearest_distances
from pointcloud_manifold.distances._pairwise import pairwise
from pointcloud_manifold.distances._pairwise_sliced import pairwise_sliced_wasserstein
from pointcloud_manifold.distances.directions import slicing_directions
from pointcloud_manifold.distances.sliced import sliced_features, sliced_wasserstein

__all__ = [
    "averaged_hausdorff",
    "chamfer",
    "earth_movers",
    "hausdorff",
    "hellinger",
    "nearest_distances",
    "pairwise",
    "pairwise_sliced_wasserstein",
    "sliced_features",
    "sliced_wasserstein",
    "slicing_directions",
]
