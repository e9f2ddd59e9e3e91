r"""Linear systems with a metric's matrix G, which turn a covector p into a vector v.

G is often nearly singular, because many motions of a cloud hardly change its density. So the
systems are damped, as in the Levenberg-Marquardt method:

.. math:: G v + D (v - \mathrm{guess}) = p.

Along directions in which G is far below the diagonal matrix D, the solution stays at the guess.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime.chunks import map_chunks
from pointcloud_manifold.solvers.protocol import InnerProduct

#: Up to this dimension, factorizing the matrix is faster than iterating.
SMALL_DIM = 200
#: Up to this one it is faster even than iterating with an earlier factor as preconditioner.
_TINY_DIM = 120
#: The most entries of the factors that a solver keeps: those of one cloud of 2,048 points in 3-D.
_MAX_FACTOR_ENTRIES = 6144**2
#: Conjugate gradients stop at this relative residual.
_RESIDUAL = 1e-6
#: The limits on their iterations: with an earlier factor, before it is renewed; without one, when
#: they have cost as much as a factorization; and for a matrix that is too large to factorize.
_PRECONDITIONED_ITERATIONS, _PLAIN_ITERATIONS, _MAX_ITERATIONS = 24, 200, 20_000


def dot(a: Tensor, b: Tensor) -> Tensor:
    """Return the dot products ``(B, 1)`` of the rows of two batches ``(B, dim)``."""
    return torch.linalg.vecdot(a, b)[:, None]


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

    Attributes
    ----------
    factor : Tensor of shape (B, dim, dim), or None
        The last lower Cholesky factor of ``G + D``. It is NaN where that is not positive definite.
    """

    def __init__(self, metric: InnerProduct, damping: float, repeated: bool = False) -> None:
        self._bound, self._damping, self._repeated = eigenvalue_bound(metric), damping, repeated
        # Conjugate gradients need products that are exactly linear.
        self._metric = metric.fixed() if self._bound else metric
        self._diagonal: Tensor | float = damping * (self._bound or 0.0)
        self._points: Tensor | None = None
        self.factor: Tensor | None = None

    def __call__(self, points: Tensor, covectors: Tensor, guess: Tensor | None = None) -> Tensor:
        """Return v. All shapes are ``(B, dim)``, and the default guess is zero."""
        guess = torch.zeros_like(covectors) if guess is None else guess
        if points is self._points or factors_fit(points):
            return self._solve(points, covectors, guess)
        return map_chunks(
            lambda *chunk: DampedSolver(self._metric, self._damping)._solve(*chunk),
            points,
            covectors,
            guess,
            entries_each=points.shape[1] ** 2,
        )

    def factorize(self, points: Tensor) -> Tensor:
        """Factorize ``G + D`` at `points` now, whatever its size, and return the factor."""
        matrix = self._metric.matrix(points)
        if not self._bound:
            self._diagonal = damping_diagonal(matrix, self._damping)
        matrix = matrix.diagonal_scatter(matrix.diagonal(0, 1, 2) + self._diagonal, 0, 1, 2)
        factor, failed = torch.linalg.cholesky_ex(matrix)
        self._points, self.factor = points, factor.masked_fill(failed[:, None, None] > 0, torch.nan)
        return self.factor

    def substitute(self, covectors: Tensor) -> Tensor:
        """Apply the inverse of the last factorized matrix to ``(B, dim)`` or ``(B, m, dim)``."""
        assert self.factor is not None, "factorize comes first"
        columns = covectors[..., None] if covectors.ndim == 2 else covectors.mT
        columns = torch.linalg.solve_triangular(self.factor, columns, upper=False)
        columns = torch.linalg.solve_triangular(self.factor.mT, columns, upper=True)
        return columns.mT.reshape(covectors.shape)

    def _solve(self, points: Tensor, covectors: Tensor, guess: Tensor) -> Tensor:
        if points is not self._points:
            if max_iterations := self._iterations_worth_trying(points):
                steps = _conjugate_gradients(
                    lambda x: self._metric.apply(points, x) + self._diagonal * x,
                    (lambda x: x) if self.factor is None else self.substitute,
                    covectors - self._metric.apply(points, guess),
                    covectors,
                    max_iterations,
                )
                if steps is not None:
                    return guess + steps
                if max_iterations == _MAX_ITERATIONS:
                    raise ValueError(
                        f"the metric on {points.shape[1]:,} coordinates is too close to singular "
                        "to invert: use a smaller bandwidth, or fewer points"
                    )
            self.factorize(points)
        return self.substitute(covectors + self._diagonal * guess)

    def _iterations_worth_trying(self, points: Tensor) -> int:
        """Return how many conjugate-gradient iterations to try before factorizing."""
        dim = points.shape[1]
        if not self._bound:  # Each product with a pull-back forms its matrix anyway.
            return 0
        if not factors_fit(points[:1]):
            return _MAX_ITERATIONS
        if self.factor is not None:
            return _PRECONDITIONED_ITERATIONS if dim >= _TINY_DIM else 0
        return 0 if self._repeated or dim <= SMALL_DIM else min(dim // 6, _PLAIN_ITERATIONS)


def _conjugate_gradients(
    apply: Callable[[Tensor], Tensor],
    precondition: Callable[[Tensor], Tensor],
    targets: Tensor,
    reference: Tensor,
    max_iterations: int,
) -> Tensor | None:
    """Solve the positive definite systems ``apply(x) = targets``; return None if any is too slow.

    Residuals are measured against `targets` or `reference`, whichever is larger. The test for
    convergence is the only point in an iteration at which the host waits for a device.
    """
    solutions, residuals, directions = torch.zeros_like(targets), targets, precondition(targets)
    squares = dot(residuals, directions)
    goals = _RESIDUAL**2 * squares.maximum(dot(reference, precondition(reference)))
    for _ in range(max_iterations):
        if not (running := squares > goals).any():
            return solutions
        directions = directions.where(running, 0.0)
        images = apply(directions)
        steps = (squares / dot(directions, images)).where(running, 0.0)
        solutions, residuals = solutions + steps * directions, residuals - steps * images
        preconditioned, previous = precondition(residuals), squares
        squares = dot(residuals, preconditioned)
        directions = preconditioned + squares / previous * directions
    return None
