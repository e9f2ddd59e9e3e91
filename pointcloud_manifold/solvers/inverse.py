"""The undamped inverse of a metric, for curvature, volumes and natural gradients."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.solvers.derivatives import metric_gradient
from pointcloud_manifold.solvers.linear import (
    SMALL_DIM,
    DampedSolver,
    eigenvalue_bound,
    factors_fit,
)
from pointcloud_manifold.solvers.protocol import InnerProduct

#: A metric counts as singular if the ratio of its smallest eigenvalue to its largest is below
#: this, for the precision in which it is computed.
MIN_EIGENVALUE_RATIO = {torch.float64: 1e-10, torch.float32: 3e-5}
#: Relative differences of up to this many machine epsilons count as rounding error.
ROUNDINGS = 16
#: Up to this dimension, a factorized matrix has its eigenvalues computed rather than estimated.
_MAX_DIAGONALIZED_DIM = 600
#: The relative error allowed in the weakest direction, and the tightest quadrature that is tried.
_WEAK_DIRECTION_RTOL, _TIGHTEST_RTOL = 1e-3, 1e-8


class Inverse:
    """The differentiable inverse of the metric at `points` ``(B, dim)``.

    The metric's matrix is factorized if `dense` is set, or if that is cheap. Otherwise each solve
    is iterative.
    """

    def __init__(self, metric: InnerProduct, points: Tensor, dense: bool = False) -> None:
        self.metric, self.points, self.solver = metric, points, DampedSolver(metric, damping=0.0)
        dense = dense or points.shape[1] <= SMALL_DIM or not eigenvalue_bound(metric)
        self._factor = self.solver.factorize(points).lower if dense else None

    def __call__(self, covectors: Tensor) -> Tensor:
        """Return v with ``G v = covectors``, both ``(B, dim)``."""
        if self._factor is not None:
            return self.solver(self.points, covectors)
        return _IterativeSolve.apply(self.points, covectors, self)

    def matrix(self) -> Tensor:
        """Return the inverse matrices ``(B, dim, dim)``. This needs `dense`."""
        return torch.cholesky_inverse(self._factor)  # type: ignore[arg-type]

    def log_volume(self) -> Tensor:
        """Return ``log sqrt(det G)``, of shape ``(B,)``. This needs `dense`."""
        return self._factor.diagonal(0, 1, 2).log().sum(1)  # type: ignore[union-attr]

    @torch.no_grad()
    def check_conditioning(self, min_ratio: float, name: Callable[[int], str]) -> Tensor:
        """Return the ratios ``(B,)`` of the extreme eigenvalues, or `name` a singular row."""
        if self._factor is not None and self.points.shape[1] <= _MAX_DIAGONALIZED_DIM:
            factor = self._factor.nan_to_num()
            eigenvalues = torch.linalg.eigvalsh(factor @ factor.mT)
            ratios = eigenvalues[:, 0] / eigenvalues[:, -1]
        else:  # Estimate them by Rayleigh quotients.
            squares = self.metric.gram(self.points, self._probes).diagonal(0, 1, 2)
            ratios = torch.div(*(squares / self._probes.square().sum(2)).unbind(1))
        if not (regular := ratios > min_ratio).all():
            row = int((~regular).nonzero()[0])
            raise ValueError(
                f"the metric is singular at {name(row)}: its smallest "
                f"eigenvalue is {max(0.0, float(ratios[row])):.1e} of its largest, expected over "
                f"{min_ratio:.1e}. Causes are points that nearly coincide, a large bandwidth, "
                "quadrature='points', and a decoder that ignores some direction"
            )
        return ratios

    @torch.no_grad()
    def disagreement(self, other: InnerProduct) -> Tensor:
        """Estimate the largest relative change ``(B,)`` of any squared norm under `other`."""
        if self._factor is None or self.points.shape[1] > SMALL_DIM:
            ours, theirs = (x.gram(self.points, self._probes[:, :1]) for x in (self.metric, other))
            return (theirs / ours - 1).abs().flatten()
        half = torch.linalg.solve_triangular(self._factor, other.matrix(self.points), upper=False)
        whitened = torch.linalg.solve_triangular(self._factor, half.mT, upper=False)
        return (torch.linalg.eigvalsh(whitened) - 1).abs().amax(1)

    @functools.cached_property
    def _probes(self) -> Tensor:
        """A weak direction, from one step of inverse iteration, and its start: ``(B, 2, dim)``."""
        generator = torch.Generator().manual_seed(0)
        start = torch.randn(self.points.shape[1], generator=generator, dtype=torch.float64)
        start = start.to(self.points).expand_as(self.points)
        return torch.stack([self(start).nan_to_num(0.0, 0.0, 0.0), start], 1)


def accurate_inverse(
    metric: InnerProduct,
    points: Tensor,
    rtol: float,
    dense: bool,
    name: Callable[[int], str],
) -> Inverse:
    """Invert `metric` at `points`, or `name` a row where it is singular.

    A quadrature's error is relative to the metric's strong directions, but the weak ones dominate
    the inverse. So the quadrature is tightened, from `rtol` on, until those are accurate too.
    """
    while True:
        inverse = Inverse(metric.fixed(rtol), points, dense)
        ratios = inverse.check_conditioning(MIN_EIGENVALUE_RATIO[points.dtype], name)
        if rtol <= _TIGHTEST_RTOL:
            return inverse
        errors = inverse.disagreement(metric.fixed(max(rtol / 10, _TIGHTEST_RTOL)))
        rounding = ROUNDINGS * torch.finfo(points.dtype).eps / ratios
        excess = errors / (_WEAK_DIRECTION_RTOL + rounding)
        if (excess <= 1).all():
            return inverse
        rtol = max(rtol / (2 * float(excess.max())), _TIGHTEST_RTOL)
        dense = dense or factors_fit(points)  # Iterating is slow on an ill-conditioned metric.


class _IterativeSolve(torch.autograd.Function):
    """A solve whose gradient comes from the implicit function theorem, not from its iterations."""

    @staticmethod
    def forward(ctx: Any, points: Tensor, covectors: Tensor, inverse: Inverse) -> Tensor:
        ctx.inverse, vectors = inverse, inverse.solver(points, covectors)
        ctx.save_for_backward(vectors)
        return vectors

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor, Tensor, None]:
        metric, points = ctx.inverse.metric, ctx.inverse.points
        adjoints = ctx.inverse.solver(points, cotangents)
        return -metric_gradient(metric, points, adjoints, *ctx.saved_tensors), adjoints, None
