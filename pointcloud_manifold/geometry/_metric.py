"""The base class of both metrics: geomstats' inner products and norms, computed in torch."""

import abc
import copy
import numbers
from typing import Any, Self

import torch
from geomstats.geometry.riemannian_metric import RiemannianMetric
from torch import Tensor

from pointcloud_manifold._validation import check_positive
from pointcloud_manifold.geometry._backend import Array, Batch, flatten, with_autograd
from pointcloud_manifold.solvers.protocol import InnerProduct

#: geomstats' ``ScalarProductMetric`` copies the methods that `dir` lists, and can only multiply
#: their results by five fixed powers of its scale. These methods follow none of them.
_NOT_SCALED_BY_GEOMSTATS = {"log_volume_element", "random_walk", "solve_geodesic", "volume_element"}


class TensorMetric(RiemannianMetric):
    """A geomstats metric that computes in torch, whichever backend is active.

    Batch axes broadcast. Results have the dtype of the arguments.
    """

    #: The factor on all inner products; ``2.0 * metric`` is a copy with twice the scale.
    scale = 1.0

    def __mul__(self, scalar: float) -> Self:
        if not isinstance(scalar, numbers.Real):
            return NotImplemented
        return self._replace(scale=self.scale * check_positive(scalar, "a metric's factor"))

    def __dir__(self) -> set[str]:
        return set(super().__dir__()) - _NOT_SCALED_BY_GEOMSTATS

    def _replace(self, **attributes: Any) -> Self:
        duplicate = copy.copy(self)
        duplicate.__dict__.update(attributes)
        duplicate._bind()
        return duplicate

    def _bind(self) -> None:
        """Rebuild the attributes that refer back to this metric."""

    @property
    @abc.abstractmethod
    def _core(self) -> InnerProduct:
        """The metric on flat batches of tensors."""

    def _flatten(self, **named: Array) -> tuple[Batch, list[Tensor]]:
        return flatten(self._space.shape, **named)

    @with_autograd
    def metric_matrix(self, base_point: Array = None) -> Array:
        """Return the metric's matrix ``(..., dim, dim)``, for row-major coordinates."""
        batch, (points,) = self._flatten(base_point=base_point)
        return batch.restore(self._core.matrix(points))

    @with_autograd
    def inner_product(
        self, tangent_vec_a: Array, tangent_vec_b: Array, base_point: Array = None
    ) -> Array:
        """Return the inner product ``(...)`` of two tangent vectors, without forming a matrix.

        Examples
        --------
        Near points that move apart hardly change their density:

        >>> import pointcloud_manifold as pcm
        >>> metric = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=0.5).metric
        >>> apart = [[-1.0], [1.0]]
        >>> metric.inner_product(apart, apart, [[[0.0], [9.0]], [[0.0], [0.2]]]).round(1).tolist()
        [4.0, 0.3]
        """
        batch, (a, b, points) = self._flatten(
            tangent_vec_a=tangent_vec_a, tangent_vec_b=tangent_vec_b, base_point=base_point
        )
        return batch.restore(self._core.gram(points, torch.stack([a, b], 1))[:, 0, 1])

    @with_autograd
    def squared_norm(self, vector: Array, base_point: Array = None) -> Array:
        """Return the squared norm ``(...)`` of a tangent vector."""
        batch, (vectors, points) = self._flatten(vector=vector, base_point=base_point)
        return batch.restore(self._core.gram(points, vectors[:, None]), ())

    @with_autograd
    def norm(self, vector: Array, base_point: Array = None) -> Array:
        """Return the norm ``(...)`` of a tangent vector. Its gradient at norm zero is zero."""
        batch, (vectors, points) = self._flatten(vector=vector, base_point=base_point)
        squares = self._core.gram(points, vectors[:, None])
        return batch.restore(squares.where(squares > 0, 0.0).sqrt(), ())

    @with_autograd
    def normalize(self, vector: Array, base_point: Array = None) -> Array:
        """Return the vector divided by its norm; one of norm zero stays as it is."""
        batch, (vectors, points) = self._flatten(vector=vector, base_point=base_point)
        squares = self._core.gram(points, vectors[:, None])[:, 0]
        return batch.restore(vectors / squares.where(squares > 0, 1.0).sqrt(), self._space.shape)


def native_metric(space: Any) -> TensorMetric:
    """Return the metric that `space` is equipped with, which must be one of this package's."""
    if not isinstance(metric := getattr(space, "metric", None), TensorMetric):
        raise ValueError(
            "space must be equipped with an InfoRiemannianMetric or a PulledBackLatentMetric, "
            f"got {metric!r}"
        )
    return metric
