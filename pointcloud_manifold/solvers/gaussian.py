"""Gaussian vectors whose covariance is the inverse of a damped metric."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.ops.lanczos import inverse_square_root
from pointcloud_manifold.solvers.protocol import InnerProduct
from pointcloud_manifold.solvers.result import ConvergenceError

#: Matrices are factorized up to this many rows for each vector drawn, and never past the second.
_DENSE_ROWS, _MAX_DENSE_ROWS = 64, 3072
#: Entries of the dense matrices, and of the iterated vectors, that are held at once.
_MATRIX_ENTRIES, _VECTOR_ENTRIES = 2**22, 2**15
#: The error of an iterated vector, in the damped metric's norm.
_RTOL = 0.01
_MAX_ITERATIONS = 1500
#: The largest damping, which leaves white noise, and the dampings tried in each decade below it.
_WHITE, _PER_DECADE = 100.0, 12


@dataclass(frozen=True)
class DampedGaussian:
    """The distribution with covariance ``inverse(G / scale + damping I)``.

    Attributes
    ----------
    floor : float
        The least damping.
    quotient : float
        The damping is raised until ``E[v' G v] >= quotient scale E[v' v]``, or the noise is white.
    ceiling : float or None
        The scale, where a bound on the eigenvalues is known. Otherwise it is G's largest
        eigenvalue, and G is always formed.
    """

    floor: float
    quotient: float = 0.0
    ceiling: float | None = None

    def draw(
        self, metric: InnerProduct, points: Tensor, count: int, generator: np.random.Generator
    ) -> Tensor:
        """Return `count` vectors ``(B, count, dim)`` at each of `points` ``(B, dim)``."""
        n_points, dim = points.shape
        noise = points.new_tensor(generator.standard_normal((n_points, count, dim)))
        if n_points == 0:
            return noise
        metric = metric.fixed()
        if self.ceiling is None or dim <= min(_DENSE_ROWS * count, _MAX_DENSE_ROWS):
            size = max(1, _MATRIX_ENTRIES // dim**2)
            parts = zip(points.split(size), noise.split(size), strict=True)
            return torch.cat([self._factorize(metric.matrix(x), white) for x, white in parts])
        size = max(1, _VECTOR_ENTRIES // dim)
        owners = torch.arange(n_points, device=points.device).repeat_interleave(count)
        # The tolerance is wide, and float32 vectors halve the time and the memory.
        parts = zip(owners.split(size), noise.flatten(0, 1).float().split(size), strict=True)
        vectors = [self._iterate(metric, self.ceiling, points[rows], x) for rows, x in parts]
        return torch.cat(vectors).to(noise).view_as(noise)

    def _factorize(self, matrices: Tensor, noise: Tensor) -> Tensor:
        eigenvalues, axes = torch.linalg.eigh(matrices)
        largest = eigenvalues[:, -1:]
        eigenvalues = eigenvalues.clamp(min=0) / (self.ceiling or largest.where(largest > 0, 1.0))
        eigenvalues = eigenvalues + self._damping(eigenvalues, torch.ones_like(eigenvalues))
        return (noise @ axes * eigenvalues.rsqrt()[:, None]) @ axes.mT

    def _iterate(self, metric: InnerProduct, scale: float, points: Tensor, noise: Tensor) -> Tensor:
        vectors, errors = inverse_square_root(
            lambda x: metric.apply(points, x) / scale, noise, self._damping, _RTOL, _MAX_ITERATIONS
        )
        if not (errors <= _RTOL).all():
            raise ConvergenceError(
                f"a random direction still had an error of {float(errors.max()):.2g} after "
                f"{_MAX_ITERATIONS} products with the metric, expected at most {_RTOL}",
                vectors,
            )
        return vectors

    def _damping(self, eigenvalues: Tensor, weights: Tensor) -> Tensor:
        """Return the dampings ``(B, 1)`` for weighted spectra ``(B, m)`` of ``G / scale``."""
        n_trials = 1 + math.ceil(_PER_DECADE * math.log10(_WHITE / self.floor))
        trials = eigenvalues.new_tensor(np.geomspace(self.floor, _WHITE, n_trials))
        excess = (weights * (eigenvalues - self.quotient))[:, None]
        # The quotient grows with the damping, so the trials that fall short come first.
        short = (excess / (eigenvalues[:, None] + trials[:-1, None])).sum(2) < 0
        return trials[short.sum(1, keepdim=True)]
