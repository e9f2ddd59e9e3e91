"""The inverse of a metric: differentiable, integrated finely enough, and refused if singular."""

import functools
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.solvers.derivatives import slopes
from pointcloud_manifold.solvers.protocol import InnerProduct

#: Up to this dimension the metric's matrix is factorized once for all solves.
MAX_FACTORIZED_DIM = 200
#: Up to this one a factorized matrix has its eigenvalues computed, not estimated.
_MAX_DIAGONALIZED_DIM = 600
#: Matrices are also factorized up to this many entries, if too ill-conditioned to iterate on.
_MAX_FALLBACK_ENTRIES = 2**25
#: The least ratio of the smallest eigenvalue to the largest, by the precision of the metric.
FLOORS = {torch.float64: 1e-10, torch.float32: 3e-5}
#: The relative error to which the weakest direction is integrated, and the limit of the effort.
_AGREEMENT, _TIGHTEST = 1e-3, 1e-8
#: Differences of up to this many roundings are noise.
ROUNDINGS = 16


class Inverse:
    """The inverse of the metric at `points`, which is refused where it is singular.

    Singular means that the smallest eigenvalue is under `floor` times the largest. Unless `dense`,
    no matrix is formed above `MAX_FACTORIZED_DIM`, and one extra solve estimates that ratio;
    a `floor` of zero saves it.
    """

    def __init__(self, metric: InnerProduct, points: Tensor, floor: float, dense: bool = False):
        self.metric, self.points, self._floor = metric, points, floor
        self._factor: Tensor | None = None
        if dense or points.shape[1] <= MAX_FACTORIZED_DIM:
            matrix = metric.matrix(points)
            self._factor, failed = torch.linalg.cholesky_ex(matrix)
            ratios = (failed == 0).to(points)
            if points.shape[1] <= _MAX_DIAGONALIZED_DIM:
                values = torch.linalg.eigvalsh(matrix.detach())
                ratios *= values[:, 0] / values[:, -1]
            elif not failed.any():
                ratios = self._estimate_ratios()
            self.ratios = self._check(ratios)
        elif floor > 0:
            self.ratios = self._check(self._estimate_ratios())

    def __call__(self, covectors: Tensor) -> Tensor:
        """Return v with ``G v = covectors``, both ``(B, dim)``."""
        if self._factor is not None:
            return torch.cholesky_solve(covectors[..., None], self._factor)[..., 0]
        return _Solve.apply(self.points, covectors, self.metric, self._floor / 10_000)

    def matrix(self) -> Tensor:
        """Return the inverse matrices ``(B, dim, dim)``, if `dense`."""
        assert self._factor is not None
        return torch.cholesky_inverse(self._factor)

    def log_volume(self) -> Tensor:
        """Return ``log sqrt(det G)``, of shape ``(B,)``, if `dense`."""
        assert self._factor is not None
        return self._factor.diagonal(0, 1, 2).log().sum(1)

    @torch.no_grad()
    def disagreement(self, other: InnerProduct) -> Tensor:
        """Return about the largest relative change ``(B,)`` of a squared norm under `other`."""
        if self._factor is None or self.points.shape[1] > MAX_FACTORIZED_DIM:
            weak = self._probe[:, :1]
            ours, theirs = (metric.gram(self.points, weak) for metric in (self.metric, other))
            return (theirs / ours - 1).abs().flatten()
        half = torch.linalg.solve_triangular(self._factor, other.matrix(self.points), upper=False)
        whitened = torch.linalg.solve_triangular(self._factor, half.mT, upper=False)
        return (torch.linalg.eigvalsh(whitened) - 1).abs().amax(1)

    @functools.cached_property
    def _probe(self) -> Tensor:
        """A generic vector's image, which weak directions fill, and itself: ``(B, 2, dim)``."""
        generator = torch.Generator().manual_seed(0)
        generic = torch.randn(self.points.shape[1], generator=generator, dtype=torch.float64)
        generic = generic.to(self.points).expand_as(self.points)
        return torch.stack([self(generic), generic], 1)

    @torch.no_grad()
    def _estimate_ratios(self) -> Tensor:
        squares = self.metric.gram(self.points, self._probe).diagonal(0, 1, 2)
        weak, generic = (squares / self._probe.square().sum(2)).unbind(1)
        return weak / generic

    def _check(self, ratios: Tensor) -> Tensor:
        if not (regular := ratios > self._floor).all():
            row = int((~regular).nonzero()[0])
            raise ValueError(
                f"the metric is singular at base_point {row} of {len(ratios)}: its smallest "
                f"eigenvalue is {max(0.0, float(ratios[row])):.1e} of its largest, expected over "
                f"{self._floor:.1e}. Causes are points that nearly coincide, a large bandwidth, "
                "quadrature='points', and a decoder that ignores some direction"
            )
        return ratios


def accurate_inverse(
    metric: InnerProduct, points: Tensor, rtol: float, precision: torch.dtype, dense: bool
) -> Inverse:
    """Invert a `metric` computed in `precision`, on a quadrature at least as tight as `rtol`.

    A quadrature's error is relative to the strong directions, and the inverse is ruled by the weak
    ones. So it is tightened until those hold too.
    """
    while True:
        inverse = Inverse(metric.fixed(rtol), points, FLOORS[precision], dense)
        if rtol <= _TIGHTEST:
            return inverse
        errors = inverse.disagreement(metric.fixed(max(rtol / 10, _TIGHTEST)))
        excess = errors / (_AGREEMENT + ROUNDINGS * torch.finfo(precision).eps / inverse.ratios)
        if (excess <= 1).all():
            return inverse
        rtol = max(rtol / (2 * float(excess.max())), _TIGHTEST)
        dense = dense or points.numel() * points.shape[1] <= _MAX_FALLBACK_ENTRIES


class _Solve(torch.autograd.Function):
    """The metric's own solve, differentiated implicitly."""

    @staticmethod
    def forward(
        ctx: Any, points: Tensor, covectors: Tensor, metric: InnerProduct, damping: float
    ) -> Tensor:
        vectors = metric.solve(points, covectors, torch.zeros_like(covectors), damping)
        ctx.save_for_backward(points, vectors)
        ctx.options = metric, damping
        return vectors

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (points, vectors), (metric, damping) = ctx.saved_tensors, ctx.options
        adjoints = metric.solve(points, cotangents, torch.zeros_like(cotangents), damping)
        return -slopes(metric, points, adjoints, vectors), adjoints, None, None
