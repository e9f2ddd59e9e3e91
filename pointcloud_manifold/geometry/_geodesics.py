"""geomstats' methods that follow geodesics, on top of the solvers."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from geomstats.numerics.geodesic import ExpSolver, LogSolver
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import as_shaped, as_tensor, check_positive
from pointcloud_manifold.geometry._backend import (
    Array,
    Batch,
    to_backend,
    widen,
    with_autograd,
    without_derivative,
)
from pointcloud_manifold.geometry._metric import TensorMetric
from pointcloud_manifold.ops.runtime.chunks import chunk_size
from pointcloud_manifold.ops.runtime.dispatch import needs_gradient
from pointcloud_manifold.solvers import (
    ConvergenceError,
    GeodesicResult,
    GeodesicSolver,
    GridSolver,
    SecantSolver,
    Status,
)
from pointcloud_manifold.solvers.boundary_value import ends as at_ends
from pointcloud_manifold.solvers.grid import queries as grid
from pointcloud_manifold.solvers.grid.exponential import invert_log
from pointcloud_manifold.solvers.initial_value.shooting import exponential, shoot
from pointcloud_manifold.solvers.initial_value.transport import transport
from pointcloud_manifold.solvers.mean import frechet_mean
from pointcloud_manifold.solvers.paths import even_times, interpolate
from pointcloud_manifold.solvers.protocol import Metric

#: Numbers that the solver holds for each coordinate of a pair: its path and working arrays.
_ENTRIES_PER_COORDINATE = 512
#: The same for `GridSolver`, which keeps no paths for distances.
_GRID_ENTRIES_PER_COORDINATE = 8


class GeodesicMetric(TensorMetric):
    """A metric whose geodesics come from its `solver`."""

    def __init__(
        self, space: Any, solver: GeodesicSolver | None = None, exp_rtol: float = 1e-2
    ) -> None:
        super().__init__(space)
        if not isinstance(solver, GeodesicSolver | None):
            raise ValueError(f"solver must be a solver from pcm.solvers, or None, got {solver!r}")
        if isinstance(solver, GridSolver):
            solver._cache.check_suits(self._core)
        self.solver = solver or SecantSolver()
        self.exp_rtol = check_positive(exp_rtol, "exp_rtol")
        self._bind()

    @property
    @abc.abstractmethod
    def _core(self) -> Metric:
        """The metric on flat batches of tensors."""

    def _bind(self) -> None:
        self.log_solver, self.exp_solver = _LogAdapter(self), _ExpAdapter(self)

    @with_autograd
    def solve_geodesic(self, initial_point: Array, end_point: Array) -> GeodesicResult:
        """Return the geodesic's nodes and length, with the solver's status and iterations.

        Raises
        ------
        ConvergenceError
            If any pair of the batch fails. Its ``result`` holds all pairs.

        Examples
        --------
        >>> import pointcloud_manifold as pcm
        >>> metric = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=0.5).metric
        >>> result = metric.solve_geodesic([[0.0], [9.0]], [[1.0], [10.0]])
        >>> round(float(result.length), 2), result.nodes.shape
        (2.0, (33, 2, 1))
        """
        joined = _Joined(self, *self._flatten(initial_point=initial_point, end_point=end_point))
        return joined.restore(joined.result)

    @with_autograd
    def dist(self, point_a: Array, point_b: Array) -> Array:
        r"""Return the length ``(...)`` of the geodesic. Under torch it has a first derivative.

        .. math:: d(a, b) = \min_\gamma \int_0^1 \|\dot\gamma\|_\gamma \, dt,

        a local minimum among the paths from a to b.
        """
        if not isinstance(self.log_solver, _LogAdapter):
            return self.norm(self.log(point_b, point_a), point_a)
        batch, points = self._flatten(point_a=point_a, point_b=point_b)
        joined = _Joined(self, batch, points, paths=needs_gradient(*points))
        return batch.restore(at_ends.distance(joined.core, joined.result, *joined.points))

    def squared_dist(self, point_a: Array, point_b: Array) -> Array:
        """Return the square of :meth:`dist`."""
        return self.dist(point_a, point_b) ** 2

    def dist_broadcast(self, point_a: Array, point_b: Array) -> Array:
        """Return the distances from each point of one batch to each point of the other."""
        shape = self._space.shape
        a, b = as_shaped(point_a, "point_a", shape), as_shaped(point_b, "point_b", shape)
        batch = (*a.shape[: -len(shape)], *b.shape[: -len(shape)])
        a, b = a.reshape(-1, *shape), b.reshape(-1, *shape)
        pairs = torch.cartesian_prod(*(torch.arange(len(x), device=x.device) for x in (a, b))).T
        return to_backend(self._distances(a, b, pairs).reshape(batch))

    def dist_pairwise(self, points: Array, n_jobs: int = 1, **joblib_kwargs: Any) -> Array:
        """Return the symmetric matrix ``(N, N)`` of distances, solving many pairs at once.

        The work is threaded already, so `n_jobs` and `joblib_kwargs` have no effect.

        Examples
        --------
        >>> import pointcloud_manifold as pcm
        >>> metric = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=0.5).metric
        >>> metric.dist_pairwise([[[0], [9]], [[1], [10]], [[9], [0]]]).round(2).tolist()
        [[0.0, 2.0, 0.0], [2.0, 0.0, 2.0], [0.0, 2.0, 0.0]]
        """
        points = self._as_list(points)
        matrix = points.new_zeros((len(points), len(points)))
        pairs = torch.triu_indices(len(points), len(points), 1, device=points.device)
        matrix[*pairs] = self._distances(points, points, pairs)
        return to_backend(matrix + matrix.T)

    @with_autograd
    def parallel_transport(
        self,
        tangent_vec: Array,
        base_point: Array,
        direction: Array = None,
        end_point: Array = None,
    ) -> Array:
        """Carry a tangent vector along the geodesic that has a `direction`, or an `end_point`.

        The result is tangent at ``exp(direction, base_point)``, or at `end_point`, in its order.

        Examples
        --------
        Where the decoder stretches more, the same motion has smaller coordinates:

        >>> import pointcloud_manifold as pcm
        >>> space = pcm.PointCloudStatisticalManifold(1, 1, bandwidth=1.0)
        >>> latent = pcm.LatentSpace(lambda z: z.sinh()[:, None], 1, space)
        >>> latent.metric.parallel_transport([1.0], [0.0], end_point=[1.0]).round(2).tolist()
        [0.65]
        """
        if (direction is None) == (end_point is None):
            raise ValueError("expected either a direction or an end_point, got both or neither")
        goal = {"end_point": end_point} if direction is None else {"direction": direction}
        batch, given = self._flatten(tangent_vec=tangent_vec, base_point=base_point, **goal)
        (vectors, starts, goals), core = (widen(x.detach()) for x in given), self._core
        if direction is None:
            joined = _Joined(self, batch, [starts, goals])
            result = at_ends.polish(core, joined.result)
            first, backwards = (at_ends.velocity(core, result, end) for end in (0, 1))
            path = result.nodes, even_times(result.nodes), (first, -backwards)
            vectors = transport(core, vectors.gather(1, joined.orders[0]), *path, self.exp_rtol)
            vectors = joined.in_order_of(1, vectors)
        else:
            shot = shoot(core, starts, goals, self.exp_rtol)
            path = shot.nodes, shot.times, (goals, shot.velocity)
            vectors = transport(core, vectors, *path, self.exp_rtol)
        return batch.restore(without_derivative(vectors, given), self._space.shape)

    @with_autograd
    def frechet_mean(self, points: Array, weights: Array = None) -> Array:
        r"""Return the point :math:`\mu` that minimizes :math:`\sum_i w_i d(\mu, x_i)^2`.

        The mean and its paths to all points are solved as one problem, which is far faster than
        geomstats' ``FrechetMean``. It is a local minimum, found from the average of the points. It
        does not depend on their order, nor on that of a cloud's rows; the rows of a mean cloud are
        listed like their partners in the first cloud of the largest weight.

        Parameters
        ----------
        points : array, shape ``(N, *shape)``
        weights : array, shape (N,), optional
            Not negative, and not all zero.

        Examples
        --------
        >>> import pointcloud_manifold as pcm
        >>> metric = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=0.5).metric
        >>> metric.frechet_mean([[[0], [9]], [[13], [4]]], weights=[3, 1]).round(2).tolist()
        [[1.0], [10.0]]
        """
        given = self._as_list(points)
        flat = widen(given.detach()).flatten(1)
        shares = flat.new_ones(len(flat))
        if weights is not None:
            shares = as_tensor(weights, "weights").detach().to(flat)
        if shares.shape != (len(flat),) or (shares < 0).any() or not shares.any():
            raise ValueError(
                "expected at least one point and a weight for each, none negative and not all "
                f"zero, got {len(flat)} points and the weights {shares.tolist()}"
            )
        solver = self.solver
        if not isinstance(solver, SecantSolver | GridSolver):
            solver = SecantSolver()
        mean = frechet_mean(self._core, flat[shares > 0], shares[shares > 0], solver)
        return Batch((), given.dtype).restore(without_derivative(mean, [given]), self._space.shape)

    def _distances(self, a: Tensor, b: Tensor, pairs: Tensor) -> Tensor:
        """Return the distances between the points of `a` and `b` with the indices ``(2, P)``."""
        parts, entries = [], _ENTRIES_PER_COORDINATE
        if isinstance(self.solver, GridSolver) and not needs_gradient(a, b):
            entries = _GRID_ENTRIES_PER_COORDINATE
            self.solver._cache.get(self._core, widen(a))  # This has a progress bar of its own.
        batches = pairs.split(chunk_size(entries * self._space.dim, a.device), dim=1)
        with progress("Distances", pairs.shape[1]) as bar:
            for i, j in bar.each(batches, lambda batch: batch.shape[1]):
                try:  # Only the lengths of each batch are kept.
                    parts.append(torch.as_tensor(self.dist(to_backend(a[i]), to_backend(b[j]))))
                except ConvergenceError as error:
                    if isinstance(error.result, GeodesicResult):  # It counts this batch's pairs.
                        k = torch.as_tensor(error.result.status > Status.UNCHECKED).nonzero()[0, 0]
                        error.add_note(f"Pair {k} is the matrix's entry ({i[k]}, {j[k]}).")
                    raise
        return torch.cat(parts).to(a.device)

    def _as_list(self, points: Array) -> Tensor:
        points = as_shaped(points, "points", self._space.shape)
        if points.ndim != self._space.point_ndim + 1:
            raise ValueError(f"points must have one batch axis, got shape {tuple(points.shape)}")
        return points


class _Joined:
    """Solves the geodesics between two batches ``(B, dim)``, after pairing the rows of clouds.

    `points` and `result` have their coordinates in the order of that pairing, which `orders` gives.
    A solver may save time if the `paths` are not wanted, or if the `logs` at their starts are.
    """

    def __init__(
        self,
        metric: GeodesicMetric,
        batch: Batch,
        given: list[Tensor],
        paths: bool = True,
        logs: bool = False,
    ) -> None:
        self.core, self._batch, self._shape = metric._core, batch, metric._space.shape
        self.orders = self.core.match(*given)
        self.points = [widen(x).gather(1, i) for x, i in zip(given, self.orders, strict=True)]
        core, solver, ends = self.core, metric.solver, [x.detach() for x in self.points]
        try:
            if isinstance(solver, GridSolver):
                pairs = torch.stack(ends, 1)
                self.result, self.logs = grid.join(core, solver._cache, pairs, paths, logs)
            else:
                self.result = solver.solve(core, *ends)
                if logs:
                    self.logs = at_ends.velocity(core, at_ends.polish(core, self.result), 0)
        except ConvergenceError as error:
            error.result = self.restore(error.result)
            raise

    def in_order_of(self, end: int, values: Tensor) -> Tensor:
        """Return `values` ``(B, ..., dim)`` in the order in which the `end` 0 or 1 was given."""
        back = self.orders[end].argsort(1)
        return values.take_along_dim(back if values.ndim == 2 else back[:, None], -1)

    def restore(self, result: GeodesicResult) -> GeodesicResult:
        """Return `result` as the caller's arrays, with rows in the order of the starts."""
        nodes = self.in_order_of(0, result.nodes).unflatten(2, self._shape)
        return dataclasses.replace(result, nodes=nodes).map(self._batch.restore)


class _LogAdapter(LogSolver):
    """The solver behind geomstats' `log`, and behind its `geodesic` to an end point."""

    def __init__(self, metric: GeodesicMetric) -> None:
        super().__init__(solves_bvp=True)
        self._metric = metric

    @with_autograd
    def log(self, point: Array, base_point: Array) -> Array:
        batch, points = self._metric._flatten(base_point=base_point, point=point)
        joined = _Joined(self._metric, batch, points, paths=False, logs=True)
        velocity = joined.in_order_of(0, joined.logs)
        return batch.restore(without_derivative(velocity, points), self._metric._space.shape)

    @with_autograd
    def geodesic_bvp(self, point: Array, base_point: Array) -> Callable[[Array], Array]:
        batch, points = self._metric._flatten(initial_point=base_point, end_point=point)
        joined = _Joined(self._metric, batch, points)
        nodes = without_derivative(joined.in_order_of(0, joined.result.nodes), points)

        def path(t: Array) -> Array:
            times = as_tensor(t, "t").flatten()
            if ((times - 0.5).abs() > 0.5 + 1e-6).any():
                raise ValueError(
                    f"t must lie in [0, 1], got {times.min():g} to {times.max():g}: to go beyond "
                    "the end point, give the geodesic an initial_tangent_vec"
                )
            return batch.restore(
                interpolate(nodes, times), (len(times), *self._metric._space.shape)
            )

        return path


class _ExpAdapter(ExpSolver):
    """The solver behind geomstats' `exp`, and behind its `geodesic` from a velocity."""

    def __init__(self, metric: GeodesicMetric) -> None:
        super().__init__(solves_ivp=True)
        self._metric = metric

    @with_autograd
    def exp(self, tangent_vec: Array, base_point: Array) -> Array:
        metric = self._metric
        batch, given = metric._flatten(base_point=base_point, tangent_vec=tangent_vec)
        starts, vectors = map(widen, given)
        if isinstance(metric.solver, GridSolver) and not needs_gradient(*given):
            ends = invert_log(metric._core, metric.solver._cache, starts, vectors, metric.exp_rtol)
        else:
            ends = exponential(metric._core, starts, vectors, metric.exp_rtol)
        return batch.restore(ends, metric._space.shape)

    def geodesic_ivp(self, tangent_vec: Array, base_point: Array) -> Callable[[Array], Array]:
        batch, given = self._metric._flatten(
            initial_point=base_point, initial_tangent_vec=tangent_vec
        )

        @with_autograd
        def path(t: Array) -> Array:
            starts, vectors = (widen(x.detach()) for x in given)
            times = as_tensor(t, "t").flatten().to(starts)
            points = starts[:, None].repeat(1, len(times), 1)
            for side in (times > 0, times < 0):  # One shot each way, to the furthest time.
                if side.any():
                    last = times[side][times[side].abs().argmax()]
                    shot = shoot(self._metric._core, starts, last * vectors, self._metric.exp_rtol)
                    points[:, side] = shot.at((times[side] / last).expand(len(starts), -1))
            shape = (len(times), *self._metric._space.shape)
            return batch.restore(without_derivative(points, given), shape)

        return path
