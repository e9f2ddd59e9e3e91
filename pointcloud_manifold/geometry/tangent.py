"""The metric of a tangent space, as products with many vectors, for statistics."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.geometry._backend import with_autograd
from pointcloud_manifold.geometry._latent import LatentSpace
from pointcloud_manifold.geometry._metric import native_metric


def metric_at(space: Any) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the function from a point and vectors ``(m, dim)`` to their products with the metric.

    A quotient's vectors must be horizontal, as its logarithms are.
    """
    total_space = getattr(getattr(space, "metric", None), "_total_space", space)
    metric = native_metric(total_space)._core.fixed()

    @with_autograd
    @torch.no_grad()
    def multiply(point: Tensor, vectors: Tensor) -> Tensor:
        point = point.view(1, -1)
        if isinstance(space, LatentSpace):
            return vectors @ metric.matrix(point)[0].to(vectors)
        return metric.apply(point.expand(len(vectors), -1), vectors.to(point)).to(vectors)

    return multiply
