r"""Linear systems with a metric's matrix G, which turn a covector p into a vector v.

G is often nearly singular, because many motions of a cloud hardly change its density. So the
systems are damped, as in the Levenberg-Marquardt method:

.. math:: G v + D (v - \mathrm{guess}) = p.

Along directions in which G is far below the diagonal matrix D, the solution stays at the guess.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.fisher.cloud_metric import CloudMetric
from pointcloud_manifold.ops.runtime.chunks import map_chunks
from pointcloud_manifold.solvers.protocol import InnerProduct

#: Up to this dimension, factorizing the matrix is faster than iterating.
SMALL_DIM = 200
#: Up to this one, a cloud's is faster even than iterating with an earlier factor as preconditioner.
_SMALL_CLOUD_DIM = 640
#: The most entries of the factors that a solver keeps: those of one cloud of 2,048 points in 3-D.
_MAX_FACTOR_ENTRIES = 6144**2
#: By default, conjugate gradients stop at this relative residual.
RESIDUAL = 1e-6
#: The limits on their iterations: with an earlier factor, before it is renewed; without one, when
#: they have cost as much as a factorization; and for a matrix that is too large to factorize.
_PRECONDITIONED_ITERATIONS, _PLAIN_ITERATIONS, _MAX_ITERATIONS = 24, 200, 20_000
#: About how many of them reduce the residual tenfold, without a factor.
_ITERATIONS_PER_DECADE = 10


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot products ``(B, 1)`` of the rows of two batches ``(B, dim)``."""
    return torch.linalg.vecdot(a, b)[:, None]


def norm(metric: InnerProduct, points: Tensor, vectors: Tensor) -> Tensor:
    """Return the norms ``(B,)`` of one vector ``(B, dim)`` at each point."""
    return metric.gram(points, vectors[:, None]).flatten().sqrt()


def factors_fit(points: Tensor) -> bool:
    """Tell whether the Cholesky factors at all of `points` ``(B, dim)`` may be kept at once."""
    return points.numel() * points.shape[1] <= _MAX_FACTOR_ENTRIES


def eigenvalue_bound(metric: InnerProduct) -> float | None:
    """Return the bound on the eigenvalues of the metric on clouds, or None for a pull-back."""
    return getattr(metric, "max_eigenvalue", None)


def damping_diagonal(matrices: Tensor, damping: float) -> Tensor:
    """Return D's diagonal ``(B, dim)`` for a pull-back, whose coordinates may differ in scale.

    It is `damping` times G's diagonal. A coordinate that the decoder ignores gets the mean entry.
    """
    diagonal = matrices.diagonal(0, 1, 2)
    mean = diagonal.mean(1, keepdim=True)
    return damping * diagonal.where(diagonal > 0, mean.where(mean > 0, 1.0))


class DampedFactor:
    """The Cholesky factors of ``G + D``, for `matrices` G ``(B, dim, dim)``.

    For `damping` and `bound`, see `DampedSolver` and `eigenvalue_bound`.

    Attributes
    ----------
    diagonal : Tensor of shape (B, dim), or float
        That of D.
    lower : Tensor of shape (B, dim, dim)
        NaN where ``G + D`` is not positive definite.
    """

    def __init__(self, matrices: Tensor, damping: float, bound: float | None = None) -> None:
        self.diagonal = damping * bound if bound else damping_diagonal(matrices, damping)
        matrices = matrices.diagonal_scatter(matrices.diagonal(0, 1, 2) + self.diagonal, 0, 1, 2)
        lower, failed = torch.linalg.cholesky_ex(matrices)
        self.lower = lower.masked_fill(failed[:, None, None] > 0, torch.nan)

    def solve(self, covectors: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return v with ``(G + D) v = covectors``, both ``(b, dim)``, for these `rows` of G.

        A single matrix serves all covectors.
        """
        shared = len(self.lower) == 1
        lower = self.lower[0] if shared else self.lower[rows]
        columns = covectors.T if shared else covectors[..., None]
        columns = torch.linalg.solve_triangular(lower, columns, upper=False)
        columns = torch.linalg.solve_triangular(lower.mT, columns, upper=True)
        return columns.mT.reshape(covectors.shape)


class DampedSolver:
    """Solves ``G v + D (v - guess) = p``, once or many times, at fixed or slowly moving points.

    Small systems and pull-backs are solved by Cholesky factorization. Large clouds are solved by
    conjugate gradients, and factorized only if those converge slowly. The last factor is kept: it
    solves further systems at the same tensor of points, and preconditions those at other points.

    Parameters
    ----------
    metric : InnerProduct
    damping : float
        On clouds, D is this times the bound on G's eigenvalues. For a pull-back it is this times
        G's diagonal, and should exceed the dimension times the decoder's rounding error.
    repeated : bool
        Whether many solves will follow, so that it pays to factorize at the first one.
    """

    def __init__(self, metric: InnerProduct, damping: float, repeated: bool = False) -> None:
        self._bound, self._damping, self._repeated = eigenvalue_bound(metric), damping, repeated
        # Conjugate gradients need products that are exactly linear.
        self._metric: Any = metric.fixed() if self._bound else metric
        #: The last factor, and the points at which it was computed.
        self._factor: DampedFactor | None = None
        self._points: Tensor | None = None

    def __call__(
        self,
        points: Tensor,
        covectors: Tensor,
        guess: Tensor | None = None,
        residual: float = RESIDUAL,
    ) -> Tensor:
        """Return v. All shapes are ``(B, dim)``, and the default guess is zero.

        An iterative solve stops at the relative `residual`.
        """
        guess = torch.zeros_like(covectors) if guess is None else guess
        if points is self._points or factors_fit(points):
            return self._solve(points, covectors, guess, residual)

        def solve_alone(points: Tensor, covectors: Tensor, guess: Tensor) -> Tensor:
            solver = DampedSolver(self._metric, self._damping)
            return solver._solve(points, covectors, guess, residual)

        return map_chunks(solve_alone, points, covectors, guess, entries_each=points.shape[1] ** 2)

    def factorize(self, points: Tensor) -> DampedFactor:
        """Factorize ``G + D`` at `points` now, whatever its size, and return the factor."""
        self._factor = DampedFactor(self._metric.matrix(points), self._damping, self._bound)
        self._points = points
        return self._factor

    def _solve(self, points: Tensor, covectors: Tensor, guess: Tensor, residual: float) -> Tensor:
        factor = self._factor
        if factor is None or points is not self._points:
            if (steps := self._iterate(points, covectors, guess, residual)) is not None:
                return guess + steps
            factor = self.factorize(points)
        return factor.solve(covectors + factor.diagonal * guess)

    def _iterate(
        self, points: Tensor, covectors: Tensor, guess: Tensor, residual: float
    ) -> Tensor | None:
        """Return ``v - guess`` by conjugate gradients, or None if it is quicker to factorize."""
        if not (max_iterations := self._iterations_worth_trying(points)):
            return None
        expected = min(max_iterations // 2, round(-_ITERATIONS_PER_DECADE * math.log10(residual)))
        product = self._metric.operator(points, expected)
        shift = self._damping * (self._bound or 0.0)
        steps = _conjugate_gradients(
            lambda x: product(x).add_(x, alpha=shift),
            (lambda x: x) if self._factor is None else self._factor.solve,
            covectors - product(guess),
            covectors,
            residual,
            max_iterations,
        )
        if steps is None and max_iterations == _MAX_ITERATIONS:
            raise ValueError(
                f"the metric on {points.shape[1]:,} coordinates is too close to singular to "
                "invert: use a smaller bandwidth, or fewer points"
            )
        return steps

    def _iterations_worth_trying(self, points: Tensor) -> int:
        """Return how many conjugate-gradient iterations to try before factorizing."""
        dim = points.shape[1]
        if not self._bound:  # Each product with a pull-back forms its matrix anyway.
            return 0
        if not factors_fit(points[:1]):
            return _MAX_ITERATIONS
        if self._factor is not None:
            small = _SMALL_CLOUD_DIM if isinstance(self._metric, CloudMetric) else SMALL_DIM
            return _PRECONDITIONED_ITERATIONS if dim > small else 0
        return 0 if self._repeated or dim <= SMALL_DIM else min(dim // 6, _PLAIN_ITERATIONS)


def _conjugate_gradients(
    apply: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    targets: Tensor,
    reference: Tensor,
    residual: float,
    max_iterations: int,
) -> Tensor | None:
    """Solve the positive definite systems ``apply(x) = targets``; return None if any is too slow.

    Residuals are measured against `targets` or `reference`, whichever is larger. The test for
    convergence is the only point in an iteration at which the host waits for a device.
    """
    solutions, residuals, directions = torch.zeros_like(targets), targets, precondition(targets)
    squares = dot(residuals, directions)
    goals = residual**2 * squares.maximum(dot(reference, precondition(reference)))
    with progress("Inverting the metric", -2 * math.log(residual)) as bar:
        for _ in range(max_iterations):
            if (excess := float((squares / goals).nan_to_num(0.0).max())) <= 1:
                return solutions
            bar.reach(bar.total - math.log(excess))
            running = squares > goals
            directions = directions.where(running, 0.0)
            images = apply(directions)
            steps = (squares / dot(directions, images)).where(running, 0.0)
            solutions = solutions.addcmul(steps, directions)
            residuals = residuals.addcmul(steps, images, value=-1)
            preconditioned, previous = precondition(residuals), squares
            squares = dot(residuals, preconditioned)
            directions = preconditioned.addcmul(squares / previous, directions)
    return None
