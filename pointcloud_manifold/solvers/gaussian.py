r"""Draw Gaussian vectors whose covariance is the inverse of a damped metric.

A draw is :math:`(G + \epsilon I)^{-1/2} \xi` for white noise :math:`\xi`. A small G is
diagonalized. For a large cloud, the Lanczos process first reduces G to a small tridiagonal matrix,
from products with G alone. Either way the damping is chosen once the spectrum is known.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import map_chunks
from pointcloud_manifold.solvers.linear import dot, eigenvalue_bound
from pointcloud_manifold.solvers.protocol import InnerProduct
from pointcloud_manifold.solvers.result import ConvergenceError

#: G is diagonalized if it has at most this many rows for each vector drawn, and this many in all.
_DENSE_ROWS_PER_VECTOR, _MAX_DENSE_ROWS = 64, 3072
#: The relative error of a Lanczos draw, in the damped metric's norm, and the limit on iterations.
_RTOL, _MAX_ITERATIONS = 0.01, 1500
#: About how many iterations a draw takes.
_USUAL_ITERATIONS = 24
#: The Krylov space is exhausted when less than this share of a product lies outside it.
_BREAKDOWN = 100 * torch.finfo(torch.float32).eps
#: The largest damping, which leaves white noise, and how many smaller ones are tried per decade.
_MAX_DAMPING, _TRIALS_PER_DECADE = 100.0, 12


def white_noise(generator: np.random.Generator, shape: tuple[int, ...], like: Tensor) -> Tensor:
    """Return standard normal numbers with the dtype and device of `like`."""
    noise = torch.from_numpy(generator.standard_normal(shape)).to(like.dtype)
    return dispatch.from_host(noise, like.device)


@dataclass(frozen=True)
class DampedGaussian:
    """The distribution with covariance ``inverse(G / scale + damping I)``.

    The scale is the bound on G's eigenvalues for clouds, and the largest one for a pull-back.

    Attributes
    ----------
    min_damping : float
    min_quotient : float
        The damping is raised until the Rayleigh quotient ``E[v' G v] / (scale E[v' v])`` reaches
        this, or until the noise is white.
    """

    min_damping: float
    min_quotient: float = 0.0

    def draw(
        self, metric: InnerProduct, points: Tensor, count: int, generator: np.random.Generator
    ) -> Tensor:
        """Return `count` vectors ``(B, count, dim)`` at each of `points` ``(B, dim)``."""
        metric, (n_points, dim) = metric.fixed(), points.shape
        noise, bound = (
            white_noise(generator, (n_points, count, dim), points),
            eigenvalue_bound(metric),
        )
        if not bound or dim <= min(_DENSE_ROWS_PER_VECTOR * count, _MAX_DENSE_ROWS):
            return map_chunks(
                lambda *chunk: self._diagonalize(metric, *chunk), points, noise, entries_each=dim**2
            )
        # The tolerance is wide, and float32 vectors halve the time and the memory.
        vectors = map_chunks(
            lambda *chunk: self._lanczos(metric, bound, *chunk),
            points.repeat_interleave(count, 0),
            noise.flatten(0, 1).float(),
            entries_each=128 * dim,  # Each iteration keeps one vector.
        )
        return vectors.to(noise).view_as(noise)

    def _diagonalize(self, metric: InnerProduct, points: Tensor, noise: Tensor) -> Tensor:
        eigenvalues, axes = torch.linalg.eigh(metric.matrix(points))
        largest = eigenvalues[:, -1:]
        eigenvalues = eigenvalues / (eigenvalue_bound(metric) or largest.where(largest > 0, 1.0))
        return (noise @ axes * self._damp(eigenvalues, 1.0).rsqrt()[:, None]) @ axes.mT

    def _lanczos(self, metric: Any, scale: float, points: Tensor, noise: Tensor) -> Tensor:
        """Draw one vector for each row. All dampings share the Krylov space of G and the noise."""
        norms = noise.norm(dim=1, keepdim=True)
        basis, betas = [torch.zeros_like(noise), noise / norms], [0 * norms]
        alphas: list[Tensor] = []
        product = metric.operator(points, _USUAL_ITERATIONS)
        while len(alphas) < _MAX_ITERATIONS:
            for _ in range(max(4, len(alphas) // 6)):
                image = product(basis[-1]) / scale
                rest = image - betas[-1] * basis[-2]
                alphas.append(dot(rest, basis[-1]))
                rest = rest - alphas[-1] * basis[-1]
                beta = rest.norm(dim=1, keepdim=True)
                betas.append(beta * (beta > _BREAKDOWN * image.norm(dim=1, keepdim=True)))
                basis.append((rest / beta).where(betas[-1] > 0, 0.0))
            subdiagonal = torch.cat(betas, 1)[:, 1:-1].diag_embed(-1)
            eigenvalues, axes = torch.linalg.eigh(torch.cat(alphas, 1).diag_embed() + subdiagonal)
            first, last = axes[:, 0], axes[:, -1]
            # The Ritz values, with these weights, are a Gauss quadrature of G's spectrum.
            eigenvalues = self._damp(eigenvalues, first.square())
            # The relative residual of the damped linear system bounds the error of the draw.
            if ((betas[-1] * first * last / eigenvalues).sum(1).abs() <= _RTOL).all():
                weights = norms * (axes @ (first * eigenvalues.rsqrt())[..., None])[..., 0]
                terms = (w[:, None] * x for w, x in zip(weights.T, basis[1:-1], strict=True))
                return sum(terms, start=basis[0])
        raise ConvergenceError(
            f"a random direction did not reach an error of {_RTOL} in {len(alphas)} products with "
            "the metric"
        )

    def _damp(self, eigenvalues: Tensor, weights: Tensor | float) -> Tensor:
        """Add the least sufficient damping to the weighted spectra ``(B, m)`` of ``G / scale``."""
        eigenvalues = eigenvalues.clamp(min=0)
        low, high = math.log10(self.min_damping), math.log10(_MAX_DAMPING)
        count = 1 + round(_TRIALS_PER_DECADE * (high - low))
        trials = 10 ** torch.linspace(
            low, high, count, dtype=eigenvalues.dtype, device=eigenvalues.device
        )
        excess = (weights * (eigenvalues - self.min_quotient))[:, None]
        # The quotient grows with the damping, so the trials that are too small come first.
        too_small = (excess / (eigenvalues[:, None] + trials[:-1, None])).sum(2) < 0
        return eigenvalues + trials[too_small.sum(1, keepdim=True)]


class RoughGaussian(DampedGaussian):
    """The same for a smooth metric whose rough matrix is far cheaper than its exact one."""

    def draw(
        self, metric: Any, points: Tensor, count: int, generator: np.random.Generator
    ) -> Tensor:
        """Return `count` vectors ``(B, count, dim)`` at each of `points` ``(B, dim)``."""
        noise = white_noise(generator, (len(points), count, points.shape[1]), points)
        for vectors, point in zip(noise, points, strict=True):
            matrix = metric.rough_matrix(point[None])[0] / metric.max_eigenvalue
            matrix.diagonal().add_(self.min_damping)
            factor = torch.linalg.cholesky(matrix)
            vectors[:] = torch.linalg.solve_triangular(factor, vectors, upper=False, left=False)
        return noise
