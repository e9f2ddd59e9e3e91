"""Either space as a pymanopt manifold, whose gradient is the natural gradient."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from pymanopt.manifolds.manifold import Manifold
from torch import Tensor

from pointcloud_manifold._validation import (
    RandomState,
    all_finite,
    as_generator,
    as_real,
    as_shaped,
    check_not_negative,
    check_positive,
)
from pointcloud_manifold.fisher.cloud_metric import CloudMetric
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.geometry._backend import with_autograd
from pointcloud_manifold.geometry._curvature import for_inverting
from pointcloud_manifold.geometry._metric import native_metric
from pointcloud_manifold.geometry._space import OpenSpace
from pointcloud_manifold.solvers.curvature import connection_transposed
from pointcloud_manifold.solvers.inverse import MIN_EIGENVALUE_RATIO, Inverse
from pointcloud_manifold.solvers.linear import RESIDUAL, dot, eigenvalue_bound

#: A step out of a decoder's domain is halved up to this many times.
_MAX_HALVINGS = 60
#: The loosest default for `rtol`, and the tightest `rtol` that the coarse lattice serves.
_MAX_DEFAULT_RTOL, _COARSE_RTOL = 0.1, 0.01


def to_pymanopt(
    space: OpenSpace,
    damping: float = 1e-2,
    random_state: RandomState = None,
    *,
    rtol: float | None = None,
) -> "PymanoptManifold":
    r"""Return `space` as a pymanopt manifold, on which optimizers follow the natural gradient.

    Its inner product, gradient and Hessian are all those of the damped metric

    .. math:: M = G + \mathrm{damping} \cdot s \, I,

    where :math:`s` is the bound :math:`1 / (n \sigma^2)` on the eigenvalues of :math:`G` for
    clouds, and their mean at the point for a latent space. Its ``exp``, ``log`` and ``dist`` are
    those of ``space.metric``, which is not damped.

    Parameters
    ----------
    space : PointCloudStatisticalManifold or LatentSpace
        It may be flattened. The manifold keeps the metric that the space is equipped with now.
    damping : float
        At least zero. Less gives a more natural gradient, and slower solves for large clouds.
    random_state : int, NumPy generator or None
        For the manifold's random points and vectors.
    rtol : float, optional
        The relative residual of the natural gradient on clouds of over 200 coordinates, which is
        found by iteration. By default it is the damping, from 1e-6 to 0.1, so that the error is no
        larger than the change that the damping makes. From 0.01 on, G also comes from a coarser
        lattice. Pass 1e-6 to check a gradient by finite differences.

    Returns
    -------
    pymanopt.manifolds.manifold.Manifold
        Points and vectors are single float64 NumPy arrays of shape ``space.shape``, under either
        backend of geomstats. ``decode(point)`` gives a point's cloud as a tensor, for costs.

    Examples
    --------
    >>> import numpy as np
    >>> import pymanopt
    >>> import pointcloud_manifold as pcm
    >>> manifold = pcm.to_pymanopt(pcm.PointCloudStatisticalManifold(2, 1, bandwidth=1.0))
    >>> @pymanopt.function.pytorch(manifold)
    ... def cost(cloud):
    ...     return (cloud[0, 0] + 1) ** 2 + (cloud[1, 0] - 2) ** 2
    >>> optimizer = pymanopt.optimizers.TrustRegions(verbosity=0)
    >>> start = np.array([[0.0], [1.0]])
    >>> optimizer.run(pymanopt.Problem(manifold, cost), initial_point=start).point.round(3).tolist()
    [[-1.0], [2.0]]
    """
    if not isinstance(space, OpenSpace):
        raise ValueError(
            f"space must be a PointCloudStatisticalManifold or a LatentSpace, got {space!r}"
        )
    damping = check_not_negative(damping, "damping")
    if rtol is None:
        rtol = min(max(damping, RESIDUAL), _MAX_DEFAULT_RTOL)
    elif check_positive(rtol, "rtol") >= 1:
        raise ValueError(f"rtol must be below 1, got {rtol!r}")
    return PymanoptManifold(space, damping, rtol, as_generator(random_state))


@dataclasses.dataclass
class _DampedMetric:
    """The metric M of `to_pymanopt`, with the solvers' `InnerProduct` interface."""

    core: CloudMetric | Pullback
    damping: float
    #: The last code, its clouds and its matrix. Optimizers ask for many products at a point.
    _cache: tuple[Tensor, Tensor, Tensor] | None = dataclasses.field(default=None, init=False)
    #: The last two clouds, each with its `operator`. Conjugate gradients look one step back.
    _operators: list[tuple[Tensor, Callable[[Tensor], Tensor]]] = dataclasses.field(
        default_factory=list, init=False
    )

    def __post_init__(self) -> None:
        self.batch_size, self.max_eigenvalue = self.core.batch_size, eigenvalue_bound(self.core)

    def fixed(self, rtol: float = 1.0) -> Self:
        return self if rtol == 1 else dataclasses.replace(self, core=self.core.fixed(rtol))

    def gram(self, points: Tensor, vectors: Tensor) -> Tensor:
        if self.max_eigenvalue is None:
            return vectors @ self.matrix(points) @ vectors.mT
        shift = self.damping * self.max_eigenvalue
        return self.core.gram(points, vectors) + shift * vectors @ vectors.mT

    def inner_product(self, points: Tensor, a: Tensor, b: Tensor) -> float:
        """Return ``a' M b`` at one point, from the `operator` there if it is at hand."""
        if product := self._kept_operator(points):
            return dot(a, product(b)).item()
        return self.gram(points, torch.stack([a] if a is b else [a, b], 1))[0, 0, -1].item()

    def apply(self, points: Tensor, vectors: Tensor) -> Tensor:
        return self.operator(points, 1)(vectors)

    def operator(self, points: Tensor, n_products: int) -> Callable[[Tensor], Tensor]:
        """Return ``v -> M v``. The solvers use a decoder's metric only through its matrix."""
        if product := self._kept_operator(points):
            return product
        core: Any = self.core
        undamped, shift = core.operator(points, n_products), self.damping * core.max_eigenvalue
        self._operators = [
            (points, lambda v: undamped(v).add_(v, alpha=shift)),
            *self._operators[:1],
        ]
        return self._operators[0][1]

    def _kept_operator(self, points: Tensor) -> Callable[[Tensor], Tensor] | None:
        return next((product for at, product in self._operators if at.equal(points)), None)

    def matrix(self, points: Tensor) -> Tensor:
        if isinstance(self.core, CloudMetric) or points.requires_grad:
            return self._form_matrix(points)
        # The clouds at the code and next to it show whether the decoder was trained in between.
        clouds, cache = self.core.decoder(torch.cat([points, points + 0.01])), self._cache
        if not (cache and cache[0].equal(points) and cache[1].to(clouds.device).equal(clouds)):
            cache = self._cache = points, clouds, self._form_matrix(points)
        return cache[2]

    def _form_matrix(self, points: Tensor) -> Tensor:
        matrix = self.core.matrix(points)
        diagonal = matrix.diagonal(0, 1, 2)
        mean = diagonal.mean(1, keepdim=True)
        shift = self.damping * (self.max_eigenvalue or mean.where(mean > 0, 1.0))
        return matrix.diagonal_scatter(diagonal + shift, 0, 1, 2)


class PymanoptManifold(Manifold):
    """What `to_pymanopt` returns. As in pymanopt, points come before vectors."""

    def __init__(
        self, space: OpenSpace, damping: float, rtol: float, generator: np.random.Generator
    ) -> None:
        super().__init__(f"{type(space).__name__} of shape {space.shape}", space.dim)
        self._space, self._metric, self._generator = space, native_metric(space), generator
        core: Any = self._metric._core
        # Solves need a quadrature that is exactly bilinear.
        core = core.fixed(strict=rtol < _COARSE_RTOL)
        if damping <= MIN_EIGENVALUE_RATIO[torch.float32]:
            core = for_inverting(core)
        self._damped, self._rtol = _DampedMetric(core, damping), rtol
        #: The inverse metric at the last point, with the Euclidean and natural gradients there.
        self._last: tuple[Inverse, Tensor, Tensor] | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is kept of the last points, which cannot be pickled."""
        return vars(self) | {"_last": None, "_damped": dataclasses.replace(self._damped)}

    @property
    def damping(self) -> float:
        """The damping, as it was given."""
        return self._damped.damping

    def decode(self, point: Any) -> Tensor:
        """Return the cloud ``(n, D)`` of one point, as a differentiable tensor of its dtype.

        A decoder's parameters stay out of the graph: pymanopt cannot evaluate a cost that has them.
        """
        core, tensor = self._damped.core, self._one(point, "point")
        if isinstance(core, CloudMetric):
            return tensor.reshape(core.shape)
        # Detach the saved tensors, or a second derivative would track the parameters again.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            return core.decoder(tensor[None])[0].to(tensor)

    @with_autograd
    def inner_product(self, point: Any, tangent_vector_a: Any, tangent_vector_b: Any) -> np.float64:
        """Return ``a' M b``; NaN for the step 0 / 0, so that TrustRegions rejects it."""
        vectors = {"tangent_vector_a": tangent_vector_a}
        if tangent_vector_b is not tangent_vector_a:
            vectors["tangent_vector_b"] = tangent_vector_b
        if any(_is_undefined(vector, name) for name, vector in vectors.items()):
            return np.float64(math.nan)
        points, *rows = self._rows(point=point, **vectors)
        # pymanopt divides by this value, and a Python float would raise where it is zero.
        return np.float64(self._damped.inner_product(points, rows[0], rows[-1]))

    def norm(self, point: Any, tangent_vector: Any) -> np.float64:
        """Return ``sqrt(v' M v)``."""
        return np.sqrt(np.maximum(self.inner_product(point, tangent_vector, tangent_vector), 0))

    @with_autograd
    def euclidean_to_riemannian_gradient(self, point: Any, euclidean_gradient: Any) -> np.ndarray:
        """Return the natural gradient, the solution u of ``M u = euclidean_gradient``."""
        return self._array(self._natural_gradient(point, euclidean_gradient, reuse=False)[1])

    @with_autograd
    def euclidean_to_riemannian_hessian(
        self, point: Any, euclidean_gradient: Any, euclidean_hessian: Any, tangent_vector: Any
    ) -> np.ndarray:
        r"""Return the Hessian along v, for the connection :math:`\Gamma` of M.

        .. math:: \langle \mathrm{Hess} f [v], w \rangle
            = \partial_v \partial_w f - \langle \Gamma(v, w), \mathrm{grad} f \rangle
        """
        second, v = self._rows(euclidean_hessian=euclidean_hessian, tangent_vector=tangent_vector)
        inverse, gradient = self._natural_gradient(point, euclidean_gradient, reuse=True)
        return self._array(inverse(second - connection_transposed(inverse, v, gradient)))

    @with_autograd
    def retraction(self, point: Any, tangent_vector: Any) -> np.ndarray:
        """Return ``point + tangent_vector``, a retraction of first order.

        pymanopt's line searches accept a NaN cost. So a step out of a decoder's domain is halved
        until it is inside, and the step 0 / 0, which they take at a minimum, stays at `point`.
        """
        (points,), core = self._rows(point=point), self._damped.core
        if _is_undefined(tangent_vector, "tangent_vector"):
            return self._array(points)
        (step,) = self._rows(tangent_vector=tangent_vector)
        for _ in range(_MAX_HALVINGS):
            if isinstance(core, CloudMetric) or all_finite(core.decoder(points + step)):
                return self._array(points + step)
            step = step / 2
        return self._array(points)

    def projection(self, point: Any, vector: Any) -> np.ndarray:
        """Return a copy of `vector`: every vector is tangent."""
        return self._array(self._one(vector, "vector"))

    to_tangent_space = projection

    def transport(self, point_a: Any, point_b: Any, tangent_vector_a: Any) -> np.ndarray:
        """Return a copy of the vector, which is its image under the retraction's differential."""
        return self._array(self._one(tangent_vector_a, "tangent_vector_a"))

    def zero_vector(self, point: Any) -> np.ndarray:
        """Return zeros of the space's shape."""
        return np.zeros(self._space.shape)

    def random_point(self) -> np.ndarray:
        """Draw a point as the space does."""
        return self._array(self._space.random_point(random_state=self._generator))

    def random_tangent_vector(self, point: Any) -> np.ndarray:
        """Draw a vector of unit norm whose direction is uniform in the coordinates."""
        vector = self._array(self._generator.standard_normal(self.dim))
        return vector / self.norm(point, vector)

    def exp(self, point: Any, tangent_vector: Any) -> np.ndarray:
        """Return the end of the undamped geodesic that leaves `point` with that velocity."""
        vector, base = self._one(tangent_vector, "tangent_vector"), self._one(point, "point")
        return self._array(self._metric.exp(vector, base))

    def log(self, point_a: Any, point_b: Any) -> np.ndarray:
        """Return the velocity at `point_a` of the undamped geodesic to `point_b`."""
        a, b = self._one(point_a, "point_a"), self._one(point_b, "point_b")
        return self._array(self._metric.log(b, a))

    def dist(self, point_a: Any, point_b: Any) -> float:
        """Return the undamped geodesic distance."""
        return float(
            self._metric.dist(self._one(point_a, "point_a"), self._one(point_b, "point_b"))
        )

    def pair_mean(self, point_a: Any, point_b: Any) -> np.ndarray:
        """Return the middle of the undamped geodesic."""
        a, b = self._one(point_a, "point_a"), self._one(point_b, "point_b")
        return self._array(self._metric.geodesic(a, b)(0.5))

    def _natural_gradient(self, point: Any, gradient: Any, reuse: bool) -> tuple[Inverse, Tensor]:
        """Return the inverse metric and the natural gradient, which Hessians can `reuse`."""
        points, covector = self._rows(point=point, euclidean_gradient=gradient)
        last = self._last
        if not (reuse and last and last[0].points.equal(points) and last[1].equal(covector)):
            min_ratio = MIN_EIGENVALUE_RATIO[points.dtype]
            inverse = Inverse(self._damped, points)
            if self.damping <= min_ratio:  # Otherwise the damping keeps M regular.
                inverse.check_conditioning(min_ratio, lambda _: "point")
            gradient = inverse.solver(points, covector, residual=self._rtol)
            last = self._last = inverse, covector, gradient
        return last[0], last[2]

    def _one(self, value: Any, name: str) -> Tensor:
        tensor, shape = as_shaped(value, name, self._space.shape), self._space.shape
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {shape}, got {tuple(tensor.shape)}")
        return tensor

    def _rows(self, **named: Any) -> list[Tensor]:
        """Return float64 copies of shape ``(1, dim)``."""
        tensors = (self._one(value, name).detach() for name, value in named.items())
        return [tensor.to(torch.float64, copy=True).reshape(1, -1) for tensor in tensors]

    def _array(self, value: Any) -> np.ndarray:
        array = as_real(value, "result").numpy(force=True)
        return array.astype(np.float64).reshape(self._space.shape)


def _is_undefined(vector: Any, name: str) -> bool:
    """Tell whether this is the all-NaN step that pymanopt derives from a zero gradient."""
    return bool(as_real(vector, name).isnan().all())
