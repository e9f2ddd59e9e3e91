"""Clouds up to rotations and translations, through geomstats' quotients.

A scalar bandwidth makes rigid motions isometries of the Fisher metric. Scaling is none, since the
bandwidth does not scale with the cloud, so it has no quotient.
"""

import itertools
from typing import Any

import numpy as np
import torch
from geomstats.geometry.fiber_bundle import FiberBundle
from geomstats.geometry.manifold import register_quotient
from geomstats.geometry.quotient_metric import QuotientMetric
from torch import Tensor

from pointcloud_manifold._validation import as_real, as_shaped
from pointcloud_manifold.geometry._backend import Array, flatten, to_backend, widen, with_autograd
from pointcloud_manifold.geometry._clouds import InfoRiemannianMetric, PointCloudStatisticalManifold
from pointcloud_manifold.solvers.fitting.alignment import find_poses
from pointcloud_manifold.solvers.fitting.motions import (
    best_rotations,
    free_parameters,
    velocity_fields,
)

#: A rigid motion that costs less than this share of the dearest one, as the spin of a ring does,
#: is left in a tangent vector, since the metric cannot tell how much of it there is.
_FREE = 1e-4
#: A mean is taken this many times, each time after aligning the points to the last one.
_MEAN_ROUNDS = 3


class RigidMotionBundle(FiberBundle):
    """The bundle whose fibres are the poses of one cloud."""

    def __init__(self, total_space: PointCloudStatisticalManifold) -> None:
        action = total_space.group_action
        rotations = "rotations" in action
        if rotations and np.ndim(total_space.bandwidth):
            raise ValueError("rotations are isometries only for a scalar bandwidth, got a matrix")
        if rotations and total_space.ambient_dim not in (2, 3):
            raise ValueError(f"rotations need 2 or 3 dimensions, got {total_space.ambient_dim}")
        super().__init__(total_space)
        self._rotations, self._translations = rotations, "translations" in action
        self._shape = total_space.n_points, total_space.ambient_dim

    @staticmethod
    def lift(point: Array) -> Array:
        """Return a copy of `point` as an array of the active backend."""
        return to_backend(as_real(point, "point").clone())

    @with_autograd
    def align(self, point: Array, base_point: Array) -> Array:
        """Return `point` in the pose in which it fits `base_point` best."""
        space = self._total_space
        batch, given = flatten(space.shape, point=point, base_point=base_point)
        clouds, targets = (x.detach().cpu().double().unflatten(1, self._shape) for x in given)
        centered, goals = clouds - self._pivots(clouds), self._pivots(targets)
        if not self._rotations:
            moved = centered + goals
        elif space.landmarks:
            moved = centered @ best_rotations(targets.mT @ centered).mT + goals
        else:
            moved = find_poses(clouds, targets, translate=self._translations).apply(clouds)
        return batch.restore(moved.to(given[0].device), space.shape)

    @with_autograd
    def vertical_projection(self, tangent_vec: Array, base_point: Array) -> Array:
        """Return the rigid motion that is nearest to `tangent_vec` under the Fisher metric."""
        space = self._total_space
        batch, given = flatten(space.shape, tangent_vec=tangent_vec, base_point=base_point)
        vectors, points = map(widen, given)
        clouds = points.unflatten(1, self._shape)
        centered = clouds - self._pivots(clouds)
        # At unit radius, turns and shifts move the points about equally far.
        radii = centered.square().sum(2).mean(1).sqrt().view(-1, 1, 1)
        free = free_parameters(space.ambient_dim, self._rotations, self._translations)
        motions = velocity_fields(centered / radii.where(radii > 0, 1.0))[:, free].flatten(2)
        gram = space.metric._core.fixed().gram(points, torch.cat([motions, vectors[:, None]], 1))
        inverse = torch.linalg.pinv(gram[:, :-1, :-1], rtol=_FREE, hermitian=True)
        return batch.restore(gram[:, -1:, :-1] @ inverse @ motions, space.shape)

    def _pivots(self, clouds: Tensor) -> Tensor:
        """Return the centres of rotation: the centroids if the clouds may move, and else zero."""
        return clouds.mean(1, keepdim=True) * self._translations


class RigidQuotientMetric(QuotientMetric):
    """The Fisher metric between clouds that are aligned first."""

    def dist_pairwise(self, points: Array, n_jobs: int = 1, **joblib_kwargs: Any) -> Array:
        """Return the symmetric matrix ``(N, N)`` of distances, solving a row at a time."""
        points = as_shaped(points, "points", self._space.shape)
        matrix = points.new_zeros((len(points), len(points)))
        for row in range(len(points) - 1):
            aligned = self._fiber_bundle.align(points[row + 1 :], points[row])
            matrix[row, row + 1 :] = torch.as_tensor(
                self._total_space.metric.dist(points[row], aligned)
            )
        return to_backend(matrix + matrix.T)

    def frechet_mean(self, points: Array, weights: Array = None) -> Array:
        """Return the mean of the points, each aligned to that mean. Its own pose is arbitrary."""
        points = as_shaped(points, "points", self._space.shape)
        clouds = points.reshape(len(points), self._space.n_points, -1)
        # Start from the cloud of median size, which depends on neither order nor pose.
        mean = points[clouds.var(1).sum(1).median(0).indices]
        for _ in range(_MEAN_ROUNDS):
            aligned = self._fiber_bundle.align(points, mean)
            mean = self._total_space.metric.frechet_mean(aligned, weights)
        return mean


for _action in (
    "rotations",
    "translations",
    *itertools.permutations(["rotations", "translations"]),
):
    register_quotient(
        PointCloudStatisticalManifold,
        InfoRiemannianMetric,
        _action,
        RigidMotionBundle,
        RigidQuotientMetric,
    )
