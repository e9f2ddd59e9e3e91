"""The base class of both manifolds, each of which is an open subset of a vector space."""

import math
from typing import Any, Self

import geomstats.backend as gs
import torch
from geomstats.geometry.manifold import Manifold
from torch import Tensor

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import (
    RandomState,
    as_generator,
    as_real,
    as_shaped,
    check_count,
    check_positive,
)
from pointcloud_manifold.geometry._backend import Array, flatten, to_backend
from pointcloud_manifold.geometry._metric import TensorMetric


class OpenSpace(Manifold):
    """A manifold whose points and tangent vectors are arrays of one shape."""

    def __init__(self, shape: tuple[int, ...], equip: bool) -> None:
        super().__init__(dim=math.prod(shape), shape=shape, intrinsic=True, equip=equip)

    def equip_with_metric(self, Metric: Any = None, **metric_kwargs: Any) -> Self:
        """Equip the space with a metric, or with a new one of a class, and return the space.

        geomstats' ``ScalarProductMetric`` is replaced by ``scale * metric``, which scales all of
        its methods.
        """
        if isinstance(getattr(Metric, "underlying_metric", None), TensorMetric):
            Metric = float(Metric.scale) * Metric.underlying_metric
        return super().equip_with_metric(Metric, **metric_kwargs)

    def belongs(self, point: Array, atol: float = gs.atol) -> Array:
        """Return, for each point of a batch, whether it has the right shape and is finite."""
        return to_backend(self._is_element(as_real(point, "point")))

    def is_tangent(self, vector: Array, base_point: Array = None, atol: float = gs.atol) -> Array:
        """Return, for each vector of a batch, whether it has the right shape and is finite."""
        valid = self._is_element(as_real(vector, "vector"))
        if base_point is not None:
            batch = as_shaped(base_point, "base_point", self.shape).shape[: -self.point_ndim]
            valid = valid & valid.new_ones(batch)
        return to_backend(valid)

    def to_tangent(self, vector: Array, base_point: Array = None) -> Array:
        """Return a copy of `vector` for each base point: every vector is tangent."""
        bases = {} if base_point is None else {"base_point": base_point}
        batch, (vector, *_) = flatten(self.shape, vector=vector, **bases)
        return batch.restore(vector.clone(), self.shape)

    def regularize(self, point: Array) -> Array:
        """Return a copy of `point`: its coordinates are kept as they are."""
        batch, (points,) = flatten(self.shape, point=point)
        return batch.restore(points.clone(), self.shape)

    def projection(self, point: Array) -> Array:
        """Return a copy of `point`: every finite array of the space's shape belongs."""
        return self.regularize(point)

    def random_point(
        self, n_samples: int = 1, bound: float = 1.0, random_state: RandomState = None
    ) -> Array:
        """Draw points whose coordinates are uniform between ``-bound`` and `bound`."""
        bound = check_positive(bound, "bound")
        size = sample_shape(n_samples, "n_samples") + self.shape
        check_sample_size(size, "n_samples")
        return gs.array(as_generator(random_state).uniform(-bound, bound, size))

    def random_tangent_vec(
        self, base_point: Array = None, n_samples: int = 1, random_state: RandomState = None
    ) -> Array:
        """Draw vectors with standard normal coordinates, a new one for each base point."""
        size: Any = sample_shape(n_samples, "n_samples") + self.shape
        check_sample_size(size, "n_samples")
        if base_point is None:
            return gs.array(as_generator(random_state).standard_normal(size))
        blank = as_real(base_point, "base_point").new_zeros(size)
        batch, (points, _) = flatten(self.shape, base_point=base_point, n_samples=blank)
        noise = as_generator(random_state).standard_normal(points.shape)
        return batch.restore(points.new_tensor(noise), self.shape)

    def _is_element(self, tensor: Tensor) -> Tensor:
        if tensor.shape[-self.point_ndim :] != self.shape:
            return tensor.new_zeros(tensor.shape[: -self.point_ndim], dtype=torch.bool)
        return tensor.flatten(-self.point_ndim).isfinite().all(-1)


def check_sample_size(shape: tuple[int, ...], name: str) -> None:
    """Refuse to draw an array of `shape` that is too large, naming the argument responsible."""
    check_size(math.prod(shape), f"coordinates that {name} asks for", advice="use several calls")


def sample_shape(count: int, name: str) -> tuple[int, ...]:
    """Return the batch shape of `count` samples: as in geomstats, one sample has none."""
    return () if check_count(count, name) == 1 else (count,)
