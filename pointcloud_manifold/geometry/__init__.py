"""The geomstats manifolds and metrics. Importing this imports geomstats."""

from pointcloud_manifold.geometry import _quotient  # noqa: F401  # It registers the quotients.
from pointcloud_manifold.geometry._clouds import InfoRiemannianMetric, PointCloudStatisticalManifold
from pointcloud_manifold.geometry._deformation import DeformationSpace
from pointcloud_manifold.geometry._latent import LatentSpace, PulledBackLatentMetric
from pointcloud_manifold.geometry._pymanopt import to_pymanopt

__all__ = [
    "DeformationSpace",
    "InfoRiemannianMetric",
    "LatentSpace",
    "PointCloudStatisticalManifold",
    "PulledBackLatentMetric",
    "to_pymanopt",
]
