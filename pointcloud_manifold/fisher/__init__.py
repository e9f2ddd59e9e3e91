"""Kernel densities of point clouds and their Fisher metric, as differentiable torch functions."""

from pointcloud_manifold.fisher._density import density, log_density
from pointcloud_manifold.fisher._med import med, med_bandwidth
from pointcloud_manifold.fisher._metric import (
    gram_matrix,
    inner_product,
    metric_matrix,
    metric_vector_product,
    squared_norm,
)

__all__ = [
    "density",
    "gram_matrix",
    "inner_product",
    "log_density",
    "med",
    "med_bandwidth",
    "metric_matrix",
    "metric_vector_product",
    "squared_norm",
]
