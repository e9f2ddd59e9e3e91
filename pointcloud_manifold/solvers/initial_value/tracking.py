"""Solve with the metric at points that move by small steps."""

import torch
from torch import Tensor

from pointcloud_manifold.ops.linalg import conjugate_gradients
from pointcloud_manifold.solvers.protocol import Smooth

#: Smaller matrices are factorized anew for each solve, and larger batches of them never.
_MIN_DIM, _MAX_ENTRIES = 120, 2**25
#: A factor that needs more iterations than this, for this relative residual, is renewed.
_MAX_ITERATIONS, _RESIDUAL = 24, 1e-6


class Tracker:
    """Does what ``metric.solve`` does, with the factor of an earlier point as preconditioner."""

    def __init__(self, metric: Smooth, damping: float) -> None:
        self._metric, self._damping = metric, damping
        self._factor: Tensor | None = None

    def __call__(self, points: Tensor, covectors: Tensor, guess: Tensor) -> Tensor:
        """Return v with ``G v + damping ceiling (v - guess) = covectors``."""
        if points.shape[1] < _MIN_DIM or points.numel() * points.shape[1] > _MAX_ENTRIES:
            return self._metric.solve(points, covectors, guess, self._damping)
        shift = self._damping * self._metric.ceiling
        if self._factor is not None:
            vectors, unfinished = self._iterate(self._factor, points, covectors, guess, shift)
            if len(unfinished) == 0:
                return vectors
        matrix = self._metric.matrix(points)
        matrix.diagonal(0, 1, 2).add_(shift)
        self._factor = torch.linalg.cholesky(matrix)
        targets = covectors.add(guess, alpha=shift)
        return torch.cholesky_solve(targets[..., None], self._factor)[..., 0]

    def _iterate(
        self, factor: Tensor, points: Tensor, covectors: Tensor, guess: Tensor, shift: float
    ) -> tuple[Tensor, Tensor]:
        def whitened(lower: Tensor, x: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(lower, x[..., None], upper=False)[..., 0]

        def restored(lower: Tensor, x: Tensor) -> Tensor:
            return torch.linalg.solve_triangular(lower.mT, x[..., None], upper=True)[..., 0]

        def apply(rows: Tensor, x: Tensor) -> Tensor:
            lower = factor if len(rows) == len(factor) else factor[rows]
            x = restored(lower, x)
            return whitened(lower, self._metric.apply(points[rows], x).add_(x, alpha=shift))

        targets = whitened(factor, covectors - self._metric.apply(points, guess))
        sizes = torch.maximum(whitened(factor, covectors).norm(dim=1), targets.norm(dim=1))
        steps, unfinished = conjugate_gradients(apply, targets, _RESIDUAL * sizes, _MAX_ITERATIONS)
        return guess + restored(factor, steps), unfinished
