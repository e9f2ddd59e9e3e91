"""The manifold of point clouds, with its Fisher metric."""

import copy
from typing import Any, Self

import geomstats.backend as gs
import numpy as np
import torch
from scipy.spatial import KDTree

from pointcloud_manifold._validation import (
    as_cloud,
    as_real,
    check_cloud_shape,
    check_count,
    check_flag,
)
from pointcloud_manifold.fisher import med_bandwidth
from pointcloud_manifold.fisher.cloud_metric import CloudMetric
from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.quadrature.lattice_rule import DEFAULT_RTOL
from pointcloud_manifold.geometry._backend import Array, flatten, to_backend
from pointcloud_manifold.geometry._curvature import CurvatureMixin
from pointcloud_manifold.geometry._geodesics import GeodesicMetric
from pointcloud_manifold.geometry._metric import native_metric
from pointcloud_manifold.geometry._random import RandomMixin
from pointcloud_manifold.geometry._space import OpenSpace

#: `projection` moves coincident points apart by about this many bandwidths.
_SEPARATION = 1e-3


class PointCloudStatisticalManifold(OpenSpace):
    r"""Clouds of n distinct points, each standing for its kernel density.

    Points and tangent vectors have shape ``(..., n_points, ambient_dim)``. A cloud with coincident
    points lies on the manifold's boundary: it does not belong, but inner products and distances
    work.

    Parameters
    ----------
    n_points, ambient_dim : int
    bandwidth : float or array-like of shape (ambient_dim, ambient_dim)
        The kernel's standard deviation :math:`\sigma`, or its covariance :math:`\Sigma`.
    quadrature : {"integral", "points"}
    rtol : float
    kernel : {"gaussian", "sigmoid"}
        As for :func:`pointcloud_manifold.fisher.inner_product`.
    landmarks : bool
        Whether row i of each cloud is the same landmark. Geodesics then join equal rows. By
        default clouds are sets, whose rows are first matched by an optimal assignment.
    equip : bool
        Whether to equip the space with :class:`InfoRiemannianMetric`.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Section 3.

    Examples
    --------
    >>> import numpy as np
    >>> import pointcloud_manifold as pcm
    >>> cloud = np.array([[0.0, 0.0], [9.0, 0.0]])
    >>> space = pcm.PointCloudStatisticalManifold(2, 2, bandwidth=0.5)
    >>> round(float(space.metric.squared_norm(np.ones((2, 2)), cloud)), 2)
    8.0
    """

    def __init__(
        self,
        n_points: int,
        ambient_dim: int,
        bandwidth: Any,
        *,
        quadrature: str = "integral",
        rtol: float = DEFAULT_RTOL,
        kernel: str = "gaussian",
        landmarks: bool = False,
        equip: bool = True,
    ) -> None:
        self.n_points = check_count(n_points, "n_points")
        self.ambient_dim = check_count(ambient_dim, "ambient_dim")
        check_cloud_shape((self.n_points, self.ambient_dim), "(n_points, ambient_dim)")
        self.bandwidth, self.quadrature, self.rtol = bandwidth, quadrature, rtol
        self.kernel, self.landmarks = kernel, check_flag(landmarks, "landmarks")
        self._form()
        super().__init__((self.n_points, self.ambient_dim), equip)

    @classmethod
    def from_clouds(cls, clouds: Array, k: float = 0.5, **options: Any) -> Self:
        """Return the space of `clouds` ``(..., n, D)``, with `k` times their mean MED as bandwidth.

        Other keywords go to the constructor.

        Examples
        --------
        >>> import pointcloud_manifold as pcm
        >>> pcm.PointCloudStatisticalManifold.from_clouds([[0, 0], [3, 0], [3, 3]], k=0.5).bandwidth
        1.5
        """
        clouds = as_cloud(clouds, "clouds")
        return cls(clouds.shape[-2], clouds.shape[-1], med_bandwidth(clouds, k), **options)

    @staticmethod
    def default_metric() -> type["InfoRiemannianMetric"]:
        """Return the metric class that the space is equipped with by default."""
        return InfoRiemannianMetric

    def belongs(self, point: Array, atol: float = gs.atol) -> Array:
        """Return, for each cloud, whether it is finite and its points are over `atol` apart."""
        clouds = as_real(point, "point").detach()
        valid = self._is_element(clouds)
        for index in np.ndindex(valid.shape):
            if valid[index]:
                valid[index] = not _crowded(self._rows(clouds[index]), atol).any()
        return to_backend(valid)

    def projection(self, point: Array) -> Array:
        """Return the clouds with coincident points moved a thousandth of a bandwidth apart."""
        batch, (points,) = flatten(self.shape, point=point)
        clouds = self._rows(points).reshape(-1, self.n_points, self.ambient_dim)
        separated, generator = clouds.copy(), np.random.default_rng(0)
        for cloud in separated:
            step = _SEPARATION * self._form().sigma
            while (rows := _crowded(cloud, gs.atol)).any():
                cloud[rows] += step * generator.standard_normal(cloud[rows].shape)
                step *= 2  # in case the cloud's precision is too coarse for the step
        moved = torch.from_numpy(separated != clouds).to(points.device).flatten(1)
        return batch.restore(
            points.new_tensor(separated).flatten(1).where(moved, points), self.shape
        )

    def new(self, equip: bool = True) -> Self:
        """Return a fresh space with the same arguments and shape, as geomstats' quotients need."""
        options = {
            name: getattr(self, name) for name in ("quadrature", "rtol", "kernel", "landmarks")
        }
        space = type(self)(self.n_points, self.ambient_dim, self.bandwidth, **options, equip=equip)
        return space.flattened() if self.point_ndim == 1 else space

    def flattened(self) -> Self:
        """Return the same space and metric, with points of shape ``(n_points * ambient_dim,)``.

        Several of geomstats' estimators take only such points.

        Examples
        --------
        >>> import pointcloud_manifold as pcm
        >>> pcm.PointCloudStatisticalManifold(8, 3, bandwidth=0.1).flattened().shape
        (24,)
        """
        flat = copy.copy(self)
        flat.shape, flat.point_ndim = (self.dim,), 1
        if hasattr(self, "metric"):
            # geomstats takes a metric object only if the present metric belongs to the same space.
            flat.equip_with_metric().equip_with_metric(native_metric(self)._replace(_space=flat))
        return flat

    def _rows(self, clouds: torch.Tensor) -> np.ndarray:
        return clouds.detach().cpu().numpy().reshape(-1, self.ambient_dim)

    def _form(self) -> FisherForm:
        return FisherForm(
            self.n_points, self.ambient_dim, self.bandwidth, self.quadrature, self.rtol, self.kernel
        )


def _crowded(cloud: np.ndarray, atol: float) -> np.ndarray:
    """Mark the points that repeat an earlier one, or lie within `atol` of a different one."""
    distinct, first = np.unique(cloud, axis=0, return_index=True)
    crowded = np.ones(len(cloud), bool)
    crowded[first] = KDTree(distinct).query(distinct, k=[2])[0][:, 0] <= atol
    return crowded


class InfoRiemannianMetric(GeodesicMetric, CurvatureMixin, RandomMixin):
    r"""The Fisher information metric of the clouds' kernel densities.

    .. math:: \langle U, V \rangle = \int \frac{\partial_U p \; \partial_V p}{p} \, dx.

    See :func:`pointcloud_manifold.fisher.inner_product`. The bandwidth and quadrature are those of
    the space. Unless the space has `landmarks`, clouds are sets: two are joined after an optimal
    assignment of their rows, so `dist` ignores row order, and `geodesic` and `log` follow the rows
    of the initial point.

    Parameters
    ----------
    space : PointCloudStatisticalManifold
    solver : SecantSolver, optional
        Finds the geodesics behind `geodesic`, `log` and all distances.
    exp_rtol : float
        The largest estimated error of `exp` and of transport, as a share of the vector's norm.

    Examples
    --------
    Points that are far apart move straight, each to its nearest partner:

    >>> import pointcloud_manifold as pcm
    >>> metric = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=0.5).metric
    >>> start, end = [[0.0], [9.0]], [[10.0], [1.0]]
    >>> round(float(metric.dist(start, end)), 2)
    2.0
    >>> metric.geodesic(start, end)(0.5).round(2).tolist()
    [[[0.5], [9.5]]]
    >>> metric.exp(metric.log(end, start), start).round(2).tolist()
    [[1.0], [10.0]]
    """

    @property
    def _core(self) -> CloudMetric:
        space = self._space
        shape = space.n_points, space.ambient_dim
        return CloudMetric(space._form(), shape, self.scale, space.landmarks)

    def log(self, point: Array, base_point: Array) -> Array:
        """Return the initial velocity of the geodesic from `base_point`, in its row order."""
        self._check_distinct(base_point=base_point)
        return super().log(point, base_point)

    def parallel_transport(
        self,
        tangent_vec: Array,
        base_point: Array,
        direction: Array = None,
        end_point: Array = None,
    ) -> Array:
        """Carry a tangent vector along the geodesic that has a `direction`, or an `end_point`.

        The result is tangent at ``exp(direction, base_point)``, or at `end_point`, in its order.
        """
        self._check_distinct(base_point=base_point, end_point=end_point)
        return super().parallel_transport(tangent_vec, base_point, direction, end_point)

    def _check_distinct(self, **clouds: Array) -> None:
        for name, cloud in clouds.items():
            if cloud is not None:
                self._flatten(**{name: cloud})
                if not self._space.belongs(cloud, atol=0.0).all():
                    raise ValueError(
                        f"{name} has repeated points, which a geodesic would split at infinite "
                        "speed: separate them first, with the space's projection or "
                        "datasets.resample"
                    )
