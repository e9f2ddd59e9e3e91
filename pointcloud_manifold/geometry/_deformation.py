"""The smooth warps of a template, as a latent space that needs no training."""

from typing import Any, Self

import torch
from torch import Tensor

from pointcloud_manifold._limits import check_length, check_size
from pointcloud_manifold._validation import as_cloud, as_shaped, check_count, check_positive
from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.fisher.warp import MAX_FUNCTIONS, SmoothWarp, build_warp
from pointcloud_manifold.fisher.warp_metric import WarpMetric
from pointcloud_manifold.geometry._backend import Array, flatten
from pointcloud_manifold.geometry._clouds import PointCloudStatisticalManifold
from pointcloud_manifold.geometry._latent import LatentSpace, PulledBackLatentMetric
from pointcloud_manifold.solvers.fitting.density import center_and_radius
from pointcloud_manifold.solvers.fitting.registration import STIFFNESS, Registration, check_units

#: Roughness weighs this much more in the metric than in a fit, where the data hold a warp in place.
_METRIC_STIFFNESS = 10
#: A cloud up to this many times larger or smaller than the template is fitted as it is.
_DIRECT_RATIO = 2.0


class DeformationSpace(LatentSpace):
    r"""The smooth warps of one cloud, with the Fisher metric of the warped clouds.

    A code z moves every point x to :math:`x + \sum_j b_j(x) z_j`, for smooth basis functions
    :math:`b_j` that include all affine maps. Code zero is the template. Since neighbouring points
    move together, geodesics, means and walks in this space stay surfaces, and meshes and landmarks
    can be carried along. Nothing is trained: the defaults follow from the template's size and
    sampling, in any units. :meth:`encode` takes a cloud that is turned like the template and lies
    anywhere. It refuses one that is eight times larger or smaller, as being in other units.

    Parameters
    ----------
    template : array-like, shape (n, D)
        Points that cover a curve or a surface about evenly, in two or three dimensions. For a mesh,
        pass about a thousand from :func:`~pointcloud_manifold.datasets.sample_mesh`.
    n_functions : int, optional
        The most basis functions besides the affine ones; a code has D numbers for each. More give
        finer warps, at a cost that grows as their square. By default one for every seven points,
        up to 150.
    bandwidth : float, optional
        That of the Fisher metric. By default just wide enough to blur the template's points into a
        surface, and no narrower than the warps can resolve.
    stiffness : float
        The weight of a warp's roughness :math:`|z|^2`, in :meth:`encode` and in the metric
        :math:`G = J^\top H J + 10 \, \mathrm{stiffness} \, I`. More gives smoother, looser fits.
    equip : bool
        Whether to equip the space with its default metric.

    References
    ----------
    Lüthi, Gerig, Jud and Vetter, "Gaussian Process Morphable Models".

    Examples
    --------
    Fit a circle to an ellipse, and see where its rightmost point goes:

    >>> import numpy as np
    >>> import pointcloud_manifold as pcm
    >>> angles = np.linspace(0, 2 * np.pi, 100, endpoint=False)
    >>> circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    >>> space = pcm.DeformationSpace(circle)
    >>> code = space.encode(circle * [1.3, 0.8])
    >>> abs(space.warp(code, [[1.0, 0.0]])).round(1).tolist()
    [[1.3, 0.0]]
    """

    def __init__(
        self,
        template: Any,
        n_functions: int | None = None,
        bandwidth: float | None = None,
        stiffness: float = STIFFNESS,
        equip: bool = True,
    ) -> None:
        points = as_cloud(template, "template").detach().double()
        if points.ndim != 2 or points.shape[1] not in (2, 3):
            raise ValueError(
                f"template must have shape (n, 2) or (n, 3), got {tuple(points.shape)}"
            )
        check_length(float(points.std(0, correction=0).norm()), "the template's radius")
        if n_functions is not None:
            check_count(n_functions, "n_functions", minimum=0, maximum=MAX_FUNCTIONS)
            check_size(n_functions * len(points), "values of basis functions")
        self._set_up(build_warp(points, n_functions), bandwidth, stiffness, equip)

    @classmethod
    def _from_warp(cls, warp: SmoothWarp, bandwidth: float, stiffness: float) -> Self:
        space = cls.__new__(cls)
        space._set_up(warp, bandwidth, stiffness, equip=True)
        return space

    def _set_up(
        self, warp: SmoothWarp, bandwidth: float | None, stiffness: float, equip: bool
    ) -> None:
        bandwidth = warp.bandwidth if bandwidth is None else check_positive(bandwidth, "bandwidth")
        self._registration = Registration(warp, check_positive(stiffness, "stiffness"))
        n_points, dim = warp.template.shape
        clouds = PointCloudStatisticalManifold(n_points, dim, bandwidth)
        super().__init__(warp, warp.dim, clouds, equip)

    @staticmethod
    def default_metric() -> type[PulledBackLatentMetric]:
        """Return the metric class that the space is equipped with by default."""
        return _DeformationMetric

    def warp(self, code: Array, points: Array) -> Array:
        """Return where the warps ``(..., dim)`` take other `points` ``(m, D)``: ``(..., m, D)``.

        The points lie on or near the template: a mesh's vertices, or landmarks.
        """
        batch, (codes,) = flatten(self.shape, code=code)
        warp = self._registration.warp
        given = as_shaped(points, "points", (self.cloud_space.ambient_dim,))
        moved = warp.carry(
            codes.to(warp.template), given.reshape(-1, given.shape[-1]).to(warp.template)
        )
        return batch.restore(moved.to(codes.device), tuple(given.shape))

    def _encode(self, targets: Tensor, start: Tensor) -> Tensor:
        warp = self._registration.warp
        clouds, codes = targets.to(warp.template), start.to(warp.template)
        (centers, radii), (goals, sizes) = map(center_and_radius, (warp(codes), clouds))
        ratios = sizes / radii
        check_units(
            ratios.flatten(),
            lambda index: f"cloud {index}",
            "the template: convert it to the template's units",
        )
        # A long shift counts as roughness, and a much larger cloud has gaps between its kernels.
        # So such a cloud is fitted in the start's place and size, and its code is moved back.
        far = (goals - centers).norm(dim=2, keepdim=True) > sizes
        far |= ratios.maximum(1 / ratios) > _DIRECT_RATIO
        scales, shifts = ratios.where(far, 1.0), far * (goals - ratios * centers)
        codes = super()._encode((clouds - shifts) / scales, codes)
        matrices = scales * torch.eye(clouds.shape[2]).to(codes)
        return warp.then_affine(codes, matrices, shifts[:, 0]).to(start)

    def _fit(self, targets: Tensor, start: Tensor) -> Tensor:
        return self._registration.fit(targets, start, self.cloud_space.bandwidth)


class _DeformationMetric(PulledBackLatentMetric):
    """The pulled-back metric, plus a multiple of the identity for the warps' roughness."""

    @property
    def _core(self) -> Pullback:
        core, fit = super()._core, self._space._registration
        if not isinstance(core.form, FisherForm):
            return core
        return WarpMetric(
            core.decoder,
            form=core.form,
            scale=core.scale,
            warp=fit.warp,
            weight=_METRIC_STIFFNESS * fit.stiffness,
        )
