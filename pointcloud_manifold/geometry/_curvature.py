"""geomstats' methods for the connection, the curvature, the cometric and the volume."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import as_shaped, as_tensor
from pointcloud_manifold.fisher.form import WideForm
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.geometry._backend import Array, Batch, widen, with_autograd
from pointcloud_manifold.geometry._metric import TensorMetric
from pointcloud_manifold.ops.runtime.chunks import map_chunks
from pointcloud_manifold.solvers import curvature as levi_civita
from pointcloud_manifold.solvers.inverse import Inverse, accurate_inverse
from pointcloud_manifold.solvers.linear import factors_fit

#: The loosest quadrature tolerances for derivatives and inverses: up to 2-D, and from 3-D on, where
#: a tight one is expensive.
_PLANAR_RTOL, _SOLID_RTOL = 1e-6, 1e-4
#: The most entries, over a whole batch, of a tensor with three or four indices.
_MAX_TENSOR_ENTRIES = 2**24
#: The work at one point needs as much memory as about this many Jacobians of its cloud.
_JACOBIANS = 16


def for_inverting(core: Any) -> Any:
    """Return the variant of `core` whose weak directions are accurate for any decoder's dtype."""
    if type(core) is not Pullback:
        return core
    wide: Any = WideForm(core.form)
    return dataclasses.replace(core, form=wide)


class CurvatureMixin(TensorMetric):
    """The connection and curvature, in geomstats' conventions.

    Vectors have the space's shape. An index of a dense tensor runs over the ``dim`` row-major
    coordinates, as in `metric_matrix`, and such a tensor may have up to 2**24 entries in a batch.
    A method that inverts the metric raises a ValueError where it is singular. The cometric and the
    volume are differentiable under the pytorch backend; the other results carry no gradient.
    """

    @with_autograd
    def cometric_matrix(self, base_point: Array = None) -> Array:
        """Return the inverse ``(..., dim, dim)`` of the metric's matrix."""
        batch, matrices = self._with_inverse(Inverse.matrix, base_point, dense=True)
        return batch.restore(matrices)

    @with_autograd
    def inner_coproduct(
        self, cotangent_vec_a: Array, cotangent_vec_b: Array, base_point: Array = None
    ) -> Array:
        r"""Return the inner product :math:`a^\top G^{-1} b` ``(...)`` of two covectors."""
        batch, products = self._with_inverse(
            lambda inverse, a, b: (a * inverse(b)).sum(1),
            base_point,
            cotangent_vec_a=cotangent_vec_a,
            cotangent_vec_b=cotangent_vec_b,
        )
        return batch.restore(products)

    def hamiltonian(self, state: Array) -> Array:
        r"""Return the energy :math:`p^\top G(q)^{-1} p / 2` ``(...)`` of the pair ``(q, p)``."""
        if not hasattr(state, "__len__") or len(state) != 2:
            found = f"{len(state)} items" if hasattr(state, "__len__") else repr(state)
            raise ValueError(f"state must be a pair (position, momentum), got {found}")
        position, momentum = state
        return self.inner_coproduct(momentum, momentum, position) / 2

    def normal_basis(self, basis: Array, base_point: Array = None) -> Array:
        """Return the vectors ``(m, *shape)`` of `basis` at unit norm; their angles are kept."""
        return self.normalize(as_shaped(basis, "basis", self._space.shape), base_point)

    @with_autograd
    def log_volume_element(self, base_point: Array = None) -> Array:
        r"""Return :math:`\log \sqrt{\det G}`, of shape ``(...)``."""
        batch, logs = self._with_inverse(Inverse.log_volume, base_point, dense=True)
        return batch.restore(logs)

    @with_autograd
    def volume_element(self, base_point: Array = None) -> Array:
        r"""Return :math:`\sqrt{\det G}` ``(...)``, the volume of a unit cube of coordinates.

        Raises
        ------
        ValueError
            If it overflows or underflows, as it does for all but small clouds. Then use
            `log_volume_element`.
        """
        batch, logs = self._with_inverse(Inverse.log_volume, base_point, dense=True)
        volumes, limits = logs.exp(), torch.finfo(batch.dtype)
        if (outside := (volumes < limits.tiny) | (volumes > limits.max)).any():
            raise ValueError(
                f"the volume element at base_point is exp({logs[outside][0].item():.6g}), "
                f"expected a value that {batch.dtype} can hold: use log_volume_element"
            )
        return batch.restore(volumes)

    @with_autograd
    @torch.no_grad()
    def inner_product_derivative_matrix(self, base_point: Array = None) -> Array:
        r"""Return :math:`\partial_k g_{ij}` at ``[..., i, j, k]``."""
        self._check_tensor_size(base_point, 3)
        batch, (points,) = self._flatten(base_point=base_point)
        return batch.restore(
            levi_civita.metric_derivative(self._core.fixed(self._smooth_rtol), widen(points))
        )

    @with_autograd
    @torch.no_grad()
    def christoffels(self, base_point: Array = None) -> Array:
        r"""Return the Christoffel symbols, with :math:`\Gamma^k_{ij}` at ``[..., k, i, j]``.

        .. math:: \Gamma^k_{ij}
            = \tfrac12 g^{kl} (\partial_i g_{jl} + \partial_j g_{il} - \partial_l g_{ij})
        """
        self._check_tensor_size(base_point, 3)
        batch, symbols = self._with_inverse(levi_civita.christoffels, base_point, dense=True)
        return batch.restore(symbols)

    @with_autograd
    @torch.no_grad()
    def geodesic_equation(self, state: Array) -> Array:
        r"""Return the rate :math:`(v, -\Gamma(v, v))` of :math:`(x, v)`, with no dense tensor.

        Both have shape ``(..., 2, *shape)``.
        """
        shape = self._space.shape
        position, velocity = as_shaped(state, "state", (2, *shape)).unbind(-1 - len(shape))
        batch, rates = self._with_inverse(
            lambda inverse, v: torch.stack([v, -levi_civita.connection(inverse, v, v)], 1),
            position,
            state=velocity,
        )
        return batch.restore(rates, (2, *shape))

    @with_autograd
    @torch.no_grad()
    def curvature(
        self,
        tangent_vec_a: Array,
        tangent_vec_b: Array,
        tangent_vec_c: Array,
        base_point: Array = None,
    ) -> Array:
        r"""Return the vector :math:`R(a, b) c`, of shape ``(..., *shape)``, with no dense tensor.

        .. math:: R(a, b) c = \nabla_a \nabla_b c - \nabla_b \nabla_a c - \nabla_{[a, b]} c
        """
        batch, vectors = self._with_inverse(
            levi_civita.curvature,
            base_point,
            tangent_vec_a=tangent_vec_a,
            tangent_vec_b=tangent_vec_b,
            tangent_vec_c=tangent_vec_c,
        )
        return batch.restore(vectors, self._space.shape)

    def directional_curvature(
        self, tangent_vec_a: Array, tangent_vec_b: Array, base_point: Array = None
    ) -> Array:
        """Return the tidal force :math:`R(b, a) b`, of shape ``(..., *shape)``."""
        self._flatten(tangent_vec_a=tangent_vec_a, tangent_vec_b=tangent_vec_b)
        return self.curvature(tangent_vec_b, tangent_vec_a, tangent_vec_b, base_point)

    @with_autograd
    @torch.no_grad()
    def sectional_curvature(
        self, tangent_vec_a: Array, tangent_vec_b: Array, base_point: Array = None
    ) -> Array:
        r"""Return the curvature ``(...)`` of the plane of two vectors, with no dense tensor.

        .. math:: K = \frac{\langle R(a, b) b, a \rangle}{|a|^2 |b|^2 - \langle a, b \rangle^2}

        As in geomstats, it is zero for parallel vectors, which span no plane.

        Examples
        --------
        >>> import torch
        >>> import pointcloud_manifold as pcm
        >>> def sphere(z):  # in stereographic coordinates
        ...     square = z.square().sum(1, keepdim=True)
        ...     return (torch.cat([2 * z, square - 1], 1) / (1 + square))[:, None]
        >>> latent = pcm.LatentSpace(sphere, 2, pcm.PointCloudStatisticalManifold(1, 3, 1.0))
        >>> round(float(latent.metric.sectional_curvature([1, 0], [0, 1], [0.3, 0.2])), 2)
        1.0
        """
        rounding = max(
            torch.finfo(as_tensor(vector, "tangent_vec").dtype).eps
            for vector in (tangent_vec_a, tangent_vec_b)
        )
        batch, curvatures = self._with_inverse(
            functools.partial(levi_civita.sectional_curvature, rounding=rounding),
            base_point,
            tangent_vec_a=tangent_vec_a,
            tangent_vec_b=tangent_vec_b,
        )
        return batch.restore(curvatures)

    def covariant_riemann_tensor(self, base_point: Array = None) -> Array:
        r"""Return :math:`\langle R(e_k, e_l) e_j, e_i \rangle` at ``[..., i, j, k, l]``."""
        return self._contract_riemann(base_point, "bijkl->bijkl")

    def riemann_tensor(self, base_point: Array = None) -> Array:
        """Return the coordinate l of :math:`R(e_j, e_k) e_i` at ``[..., i, j, k, l]``."""
        return self._contract_riemann(base_point, "bmijk,bml->bijkl")

    def ricci_tensor(self, base_point: Array = None) -> Array:
        r"""Return the trace of :math:`v \mapsto R(v, e_j) e_i` at ``[..., i, j]``."""
        return self._contract_riemann(base_point, "bmikj,bmk->bij")

    def scalar_curvature(self, base_point: Array = None) -> Array:
        r"""Return :math:`g^{ij} \mathrm{Ric}_{ij}` ``(...)``: on a surface, twice Gauss' K."""
        return self._contract_riemann(base_point, "bmikj,bmk,bij->b")

    @with_autograd
    @torch.no_grad()
    def _contract_riemann(self, base_point: Array, equation: str) -> Array:
        """Return an einsum of the covariant Riemann tensor with copies of the cometric."""
        self._check_tensor_size(base_point, 4)

        def contract(inverse: Inverse) -> Tensor:
            cometrics = [inverse.matrix()] * equation.count(",")
            return torch.einsum(equation, levi_civita.covariant_riemann(inverse), *cometrics)

        batch, tensors = self._with_inverse(contract, base_point, dense=True)
        return batch.restore(tensors)

    def _with_inverse(
        self,
        function: Callable[..., Tensor],
        base_point: Array,
        dense: bool = False,
        **vectors: Array,
    ) -> tuple[Batch, Tensor]:
        """Return the batch and ``function(inverse, *vectors)``, for a few points at a time.

        It gets the `Inverse` of the smooth metric at those points, and their flat vectors.
        """
        batch, tensors = self._flatten(**vectors, base_point=base_point)
        *flat, points = map(widen, tensors)
        core, clouds = for_inverting(self._core), self._cloud_space
        # The lattice forms these matrices quickly.
        on_lattice = clouds is self._space and clouds.kernel == "gaussian"
        dense = dense or (on_lattice and clouds.ambient_dim <= 3 and factors_fit(points[:1]))

        def at(some: Tensor, rows: Tensor, *own: Tensor) -> Tensor:
            def name(row: int) -> str:
                return f"base_point {int(rows[row])} of {len(points)}"

            inverse = accurate_inverse(core, some, self._smooth_rtol, dense, name)
            return function(inverse, *own)

        rows, entries = torch.arange(len(points)), _JACOBIANS * clouds.dim * points.shape[1]
        return batch, map_chunks(at, points, rows, *flat, entries_each=entries)

    @property
    def _cloud_space(self) -> Any:
        return getattr(self._space, "cloud_space", self._space)

    @property
    def _smooth_rtol(self) -> float:
        return _PLANAR_RTOL if self._cloud_space.ambient_dim < 3 else _SOLID_RTOL

    def _check_tensor_size(self, base_point: Array, rank: int) -> None:
        _, (points,) = self._flatten(base_point=base_point)
        check_size(
            len(points) * points.shape[1] ** rank,
            f"entries in dense tensors with {rank} indices of size {points.shape[1]}",
            _MAX_TENSOR_ENTRIES,
            "use geodesic_equation, curvature or sectional_curvature, which need no such tensor",
        )
