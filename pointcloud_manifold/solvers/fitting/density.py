r"""Fit a parametric model of clouds to given clouds, by their kernel densities.

The cost is :math:`4 H^2`, for the Hellinger distance :math:`H` between the two densities, so no
point needs a partner and the clouds may have any sizes. The map :math:`p \mapsto 2 \sqrt p` is an
isometry from the Fisher metric into :math:`L^2`. The cost's Gauss-Newton matrix is therefore twice
the model's Fisher matrix, and preconditioning L-BFGS with it follows the natural gradient.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import all_finite
from pointcloud_manifold.distances import hellinger
from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.placement import make_frame, place
from pointcloud_manifold.fisher.quadrature.lattice_rule import grid_for
from pointcloud_manifold.ops import lattice
from pointcloud_manifold.solvers.lbfgs import Limits, Minimum, minimize
from pointcloud_manifold.solvers.linear import DampedFactor

#: The first bandwidth is about this share of the target's radius.
_COARSEST = 0.25
#: Each bandwidth is this many times the next.
_RATIO = 3.5
#: The Fisher matrix is damped by this share of its diagonal for each dimension, which exceeds what
#: rounding in single precision can take from its eigenvalues.
_DAMPING = 2e-7
#: A fit stops when a step promises less than this share of the cost; at coarse levels, sooner.
TOLERANCE, _ROUGH_TOLERANCE = 5e-4, 4e-2
_MAX_EVALUATIONS = 100


@dataclass(frozen=True)
class DensityFit:
    """A batch of fits at one bandwidth, as problems for L-BFGS.

    The two functions take the indices ``(b,)`` of some of the fits, and their parameters
    ``(b, dim)``. The Hellinger distance is summed on one coarse lattice, which keeps it smooth.
    """

    #: Returns the model's clouds ``(b, n, D)``, and a penalty ``(b,)`` on the parameters.
    model: Callable[[Tensor, Tensor], tuple[Tensor, Tensor | float]]
    #: Returns the `gauss_newton_factor` of each fit, or one for all.
    factor: Callable[[Tensor, Tensor], DampedFactor]
    targets: Tensor
    bandwidth: float | Tensor

    def solve(self, start: Tensor, tolerance: float = TOLERANCE) -> Minimum:
        """Return the local minima that are reached from the parameters `start` ``(B, dim)``."""
        with torch.no_grad():
            return minimize(self, start, Limits(tolerance, tolerance, 3, _MAX_EVALUATIONS))

    def evaluate(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the costs and their gradients. The cost of a cloud that is not finite is NaN."""
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            clouds, penalty = self.model(rows, points)
            clouds = clouds.to(self.targets)
            sums = clouds.detach().sum((1, 2))
            squares = squared_hellinger(
                clouds.nan_to_num(0, 0, 0), self.targets[rows], self.bandwidth
            )
            costs = 4 * squares.to(points) + penalty
            (gradients,) = torch.autograd.grad(costs.sum(), points)
        return costs.detach().where(sums.isfinite(), torch.nan), gradients

    def preconditioner(self, rows: Tensor, points: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the damped inverse of the Gauss-Newton matrix."""
        factor = self.factor(rows, points)
        return lambda some, vectors: factor.solve(vectors, some)


def gauss_newton_factor(matrices: Tensor) -> DampedFactor:
    """Factorize Fisher `matrices` ``(b, dim, dim)``, which include half the penalty's Hessian."""
    return DampedFactor(2 * matrices, _DAMPING * matrices.shape[1])


def squared_hellinger(clouds: Tensor, targets: Tensor, bandwidth: float | Tensor) -> Tensor:
    """Return the squared Hellinger distances ``(B,)``, roughly and at a fixed cost."""
    n_points, dim = clouds.shape[1:]
    if dim > 3:
        return hellinger(clouds, targets, bandwidth, rtol=0.05).square()
    both = place(torch.cat([clouds, targets], 1), make_frame(bandwidth, dim, tilted=True))
    return lattice.squared_hellinger(
        both, n_points, grid_for(aliasing=1.0, truncation=1e-3), torch.float32
    ).to(clouds)


def center_and_radius(clouds: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centroids ``(B, 1, D)`` and RMS radii ``(B, 1, 1)``, without far stray points."""
    distances = (clouds - clouds.median(1, keepdim=True).values).norm(dim=2, keepdim=True)
    typical = distances.kthvalue(math.ceil(0.8 * clouds.shape[1]), 1, keepdim=True).values
    weights = (distances <= 3 * typical).to(clouds.dtype)
    weights /= weights.sum(1, keepdim=True)
    center = (weights * clouds).sum(1, keepdim=True)
    return center, (weights * (clouds - center).square()).sum((1, 2), keepdim=True).sqrt()


@torch.inference_mode(False)
def fit_coarse_to_fine(
    model: Callable[[Tensor], tuple[Tensor, Tensor | float]],
    matrix: Callable[[Tensor, Any], Tensor],
    targets: Tensor,
    start: Tensor,
    bandwidth: Any,
    tolerance: float = TOLERANCE,
    factors: dict[Any, DampedFactor] | None = None,
) -> Tensor:
    """Return the parameters ``(B, dim)`` that fit `targets`, by ever narrower kernels.

    A narrow kernel sees only nearby points, so each fit begins with one that is wide enough to
    join its cloud at `start` with its target. It ends at `bandwidth`.

    The `model` is that of `DensityFit`, as a function of the parameters alone. From those and the
    present bandwidth, `matrix` gives the argument of `gauss_newton_factor`. If it depends on the
    bandwidth alone, `factors` can keep its factors from one call to the next.
    """
    with torch.no_grad():
        clouds = model(start)[0].to(targets)
    if not all_finite(clouds):
        raise ValueError("the decoder is NaN or infinite at the initial code: pass another")
    (center, radius), (goal, size) = center_and_radius(clouds), center_and_radius(targets)
    gap = (center - goal).norm(dim=2, keepdim=True) + (radius - size).abs()
    widest = torch.maximum(_COARSEST * size, gap / 2).flatten()
    sigma = FisherForm(clouds.shape[1], clouds.shape[2], bandwidth).sigma
    levels = ((widest / sigma).clamp(min=1).log() / math.log(_RATIO)).round()

    def factor(kernel: Any, _: Tensor, points: Tensor) -> DampedFactor:
        if factors is not None and kernel in factors:
            return factors[kernel]
        found = gauss_newton_factor(matrix(points, kernel).to(points))
        return found if factors is None else factors.setdefault(kernel, found)

    points, power = start.clone(), 2 if np.ndim(bandwidth) else 1  # A matrix is a covariance.
    with progress("Fitting", float((levels + 1).sum())) as bar:
        for level in bar.each(range(int(levels.max()), -1, -1), lambda x: int((levels >= x).sum())):
            rows, kernel = levels >= level, bandwidth * _RATIO ** (power * level)
            fit = DensityFit(lambda _, x: model(x), partial(factor, kernel), targets[rows], kernel)
            points[rows] = fit.solve(points[rows], _ROUGH_TOLERANCE if level else tolerance).points
    return points
