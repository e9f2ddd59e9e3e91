"""A decoder's latent space, with the metric of its clouds."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pointcloud_manifold._validation import (
    RandomState,
    as_cloud,
    as_shaped,
    check_choice,
    check_count,
    flatten_batches,
)
from pointcloud_manifold.decoders.probing import probed_decoder
from pointcloud_manifold.fisher.form import EuclideanForm, FisherForm
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.geometry._backend import Array, Batch, flatten, widen, with_autograd
from pointcloud_manifold.geometry._clouds import PointCloudStatisticalManifold
from pointcloud_manifold.geometry._curvature import CurvatureMixin
from pointcloud_manifold.geometry._geodesics import GeodesicMetric
from pointcloud_manifold.geometry._random import RandomMixin
from pointcloud_manifold.geometry._space import OpenSpace
from pointcloud_manifold.ops.runtime.chunks import map_chunks
from pointcloud_manifold.solvers import GeodesicSolver
from pointcloud_manifold.solvers.fitting.density import fit_coarse_to_fine

#: Temporary numbers for each point of a fit, and the accuracy of its Fisher matrix.
_ENTRIES_PER_POINT, _PRECONDITIONER_RTOL = 64, 0.1


class LatentSpace(OpenSpace):
    """The codes of a decoder, as a geomstats manifold with :class:`PulledBackLatentMetric`.

    The decoder is called in its own dtype, on its own device and in evaluation mode. Its modes,
    buffers and gradients are never changed, so another thread may go on using it. If it is trained
    further or moved, the geometry follows.

    Parameters
    ----------
    decoder : torch module or function
        Maps codes ``(B, dim)`` to clouds ``(B, n, D)``, differentiably.
    dim : int
        The length of a code.
    space : PointCloudStatisticalManifold
        The space of the decoded clouds.
    equip : bool
        Whether to equip the space with its default metric.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, default=0
        If the decoder draws random points, as AtlasNet does, the space holds them fixed for all
        codes and calls. This decides that draw.

    Examples
    --------
    A decoder to one point on the unit sphere has the sphere's geometry:

    >>> import torch
    >>> import pointcloud_manifold as pcm
    >>> def decoder(z):
    ...     point = torch.cat([z, torch.ones_like(z[:, :1])], dim=1)
    ...     return torch.nn.functional.normalize(point)[:, None]
    >>> latent = pcm.LatentSpace(decoder, 2, pcm.PointCloudStatisticalManifold(1, 3, 1.0))
    >>> round(float(latent.metric.dist([-1.0, 0.0], [1.0, 0.0])), 2)
    1.57
    """

    def __init__(
        self,
        decoder: Callable[[Tensor], Tensor],
        dim: int,
        space: PointCloudStatisticalManifold,
        equip: bool = True,
        *,
        random_state: RandomState = 0,
    ) -> None:
        if not isinstance(space, PointCloudStatisticalManifold):
            raise ValueError(f"space must be a PointCloudStatisticalManifold, got {space!r}")
        self.cloud_space = space
        self._decoder = probed_decoder(
            decoder, check_count(dim, "dim"), (space.n_points, space.ambient_dim), random_state
        )
        super().__init__((int(dim),), equip)

    @property
    def decoder(self) -> Callable[[Tensor], Tensor]:
        """The decoder, as it was given."""
        return self._decoder.function

    @staticmethod
    def default_metric() -> type["PulledBackLatentMetric"]:
        """Return the metric class that the space is equipped with by default."""
        return PulledBackLatentMetric

    def flattened(self) -> "LatentSpace":
        """Return this space: its points are flat already."""
        return self

    def decode(self, point: Array) -> Array:
        """Return the clouds ``(..., n, D)`` of the codes ``(..., dim)``."""
        batch, (codes,) = flatten(self.shape, point=point)
        return batch.restore(self._decoder(codes).to(codes.device))

    @with_autograd
    def encode(self, cloud: Array, initial: Array = None) -> Array:
        r"""Return the code whose decoded cloud fits `cloud` best, as densities.

        .. math:: z = \arg\min_z H^2(f(z), X),

        for the Hellinger distance H between Gaussian kernel densities of the cloud space's
        bandwidth. No point needs a partner, so the cloud may have any size and order, and stray
        points do little harm. The natural gradient finds a local minimum, first with wide kernels
        and then with narrower ones. The result has no gradient.

        Parameters
        ----------
        cloud : array, shape (..., m, D)
            In the pose of the decoded clouds: see :func:`~pointcloud_manifold.align`.
        initial : array, shape (..., dim), optional
            The code to start from, such as an encoder's. By default zero.

        Examples
        --------
        The radius and the height of a ring, from a ring of other points:

        >>> import torch
        >>> import pointcloud_manifold as pcm
        >>> def ring(z, n_points=40):
        ...     angles = torch.arange(n_points) * (2 * torch.pi / n_points)
        ...     x, y = z[:, :1].exp() * angles.cos(), z[:, :1].exp() * angles.sin() + z[:, 1:]
        ...     return torch.stack([x, y], 2)
        >>> space = pcm.LatentSpace(ring, 2, pcm.PointCloudStatisticalManifold(40, 2, 0.2))
        >>> space.encode(ring(torch.tensor([[0.5, 3.0]]), 77)[0].double()).round(2).tolist()
        [0.5, 3.0]
        """
        clouds, dim = as_cloud(cloud, "cloud"), self.cloud_space.ambient_dim
        if clouds.shape[-1] != dim:
            raise ValueError(f"cloud must have shape (..., m, {dim}), got {tuple(clouds.shape)}")
        start = (
            clouds.new_zeros(self.dim)
            if initial is None
            else as_shaped(initial, "initial", self.shape)
        )
        shape, given = flatten_batches(cloud=(clouds, 2), initial=(start, 1))
        targets, codes = (widen(x.detach()).clone() for x in given)
        found = self._encode(targets, codes) if len(codes) else codes
        return Batch(shape, given[0].dtype).restore(found)

    def _encode(self, targets: Tensor, start: Tensor) -> Tensor:
        size = _ENTRIES_PER_POINT * (self.cloud_space.n_points + targets.shape[1])
        return map_chunks(self._fit, targets, start, entries_each=size)

    def _fit(self, targets: Tensor, start: Tensor) -> Tensor:
        def matrix(codes: Tensor, bandwidth: Any) -> Tensor:
            n_points, dim = self._decoder.shape
            form = FisherForm(n_points, dim, bandwidth, rtol=_PRECONDITIONER_RTOL)
            return Pullback(self._decoder, form.fixed()).matrix(codes)

        def model(codes: Tensor) -> tuple[Tensor, float]:
            return self._decoder(codes), 0.0

        return fit_coarse_to_fine(model, matrix, targets, start, self.cloud_space.bandwidth)


class PulledBackLatentMetric(GeodesicMetric, CurvatureMixin, RandomMixin):
    r"""The metric of the decoded clouds, in latent coordinates.

    .. math:: G(z) = J(z)^\top H(f(z)) \, J(z),

    for the decoder :math:`f` with Jacobian :math:`J`. Choose its options by equipping the space:
    ``latent.equip_with_metric(pull_back="euclidean")``.

    Parameters
    ----------
    space : LatentSpace
    pull_back : {"fisher", "euclidean"}
        Whether :math:`H` is the Fisher metric of the cloud space, or the identity.
    solver : SecantSolver, GridSolver or SplineAdamSolver, optional
        Finds the geodesics behind `geodesic`, `log` and all distances. By default a
        :class:`~pointcloud_manifold.solvers.SecantSolver`.
    exp_rtol : float
        The largest estimated error of `exp` and of transport, as a share of the vector's norm.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data",
    Equations 7 and 8.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> space = pcm.PointCloudStatisticalManifold(1, 1, bandwidth=1.0)
    >>> latent = pcm.LatentSpace(lambda z: z.sinh()[:, None], 1, space)
    >>> latent.metric.metric_matrix([1.0]).round(2).tolist()  # cosh(1) ** 2
    [[2.38]]
    >>> round(float(latent.metric.dist([0.0], [1.0])), 2)  # sinh(1)
    1.18
    """

    def __init__(
        self,
        space: LatentSpace,
        pull_back: str = "fisher",
        solver: GeodesicSolver | None = None,
        exp_rtol: float = 1e-2,
    ) -> None:
        self.pull_back = check_choice(pull_back, "pull_back", ("fisher", "euclidean"))
        super().__init__(space, solver, exp_rtol)

    @property
    def _core(self) -> Pullback:
        if self.pull_back == "euclidean":
            return Pullback(self._space._decoder, EuclideanForm(), self.scale)
        clouds = self._space.cloud_space
        scale = self.scale * getattr(getattr(clouds, "metric", None), "scale", 1.0)
        return Pullback(self._space._decoder, clouds._form(), scale)
