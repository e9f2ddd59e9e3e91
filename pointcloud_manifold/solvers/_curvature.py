r"""The Levi-Civita connection and its curvature, from derivatives of inner products.

Vectors are constant fields in the coordinates, and points are ``(B, dim)``. Everything follows from

.. math::
    \langle \Gamma(a, b), w \rangle = \tfrac12 (\partial_a g(b, w) + \partial_b g(a, w)
        - \partial_w g(a, b)),

    \langle R(a, b) c, w \rangle = S(a, c; b, w) - S(b, c; a, w),

    S(a, b; c, d) = \tfrac12 (\partial_c \partial_d g(a, b) + \partial_a \partial_b g(c, d))
        + \langle \Gamma(a, b), \Gamma(c, d) \rangle.

The metric must be smooth: see `InnerProduct.fixed`. Results carry no gradient, except those of
`Inverse`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.solvers._protocol import InnerProduct

#: Up to this dimension the metric's matrix is factorized once for all solves.
MAX_FACTORIZED_DIM = 200
#: Up to this one a factorized matrix has its eigenvalues computed, not estimated.
_MAX_DIAGONALIZED_DIM = 600
#: Matrices are also factorized up to this many entries, if too ill-conditioned to iterate on.
_MAX_FALLBACK_ENTRIES = 2**25
#: The graph of a higher derivative holds this many times the memory of a value.
_GRAPH_COST = 4096
#: The least ratio of the smallest eigenvalue to the largest, by the precision of the metric.
FLOORS = {torch.float64: 1e-10, torch.float32: 3e-5}
#: The relative error to which the weakest direction is integrated, and the limit of the effort.
_AGREEMENT, _TIGHTEST = 1e-3, 1e-8
#: Differences of up to this many roundings are noise.
_ROUNDINGS = 16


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
        excess = errors / (_AGREEMENT + _ROUNDINGS * torch.finfo(precision).eps / inverse.ratios)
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
        return -_slopes(metric, points, adjoints, vectors), adjoints, None, None


def _differentiating(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Call ``function(metric, *tensors)`` on a few rows at a time, as leaves of a new graph."""

    @functools.wraps(function)
    def wrapper(metric: InnerProduct, *tensors: Tensor) -> Tensor:
        size, parts = max(1, metric.batch_size // _GRAPH_COST), []
        with torch.enable_grad():
            for rows in zip(*(tensor.split(size) for tensor in tensors), strict=True):
                leaves = (row.detach().requires_grad_() for row in rows)
                parts.append(function(metric, *leaves).detach())
        result = torch.cat(parts)
        if not result.isfinite().all():
            raise ValueError(
                "the metric's derivatives are NaN or infinite at base_point: expected vectors "
                "whose products do not overflow, and a decoder that is smooth there"
            )
        return result

    return wrapper


def _gradient(values: Tensor, leaf: Tensor, more: bool = False) -> Tensor:
    """Return the gradient of the sum of `values`, with a graph if `more` derivatives follow."""
    if not values.requires_grad:
        return torch.zeros_like(leaf)
    (gradient,) = torch.autograd.grad(
        values.sum(), leaf, retain_graph=True, create_graph=more, allow_unused=True
    )
    return torch.zeros_like(leaf) if gradient is None else gradient


def _slope(metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor, more: bool) -> Tensor:
    """Return the covector ``w -> d_w g(a, b)``."""
    vectors = a[:, None] if a is b else torch.stack([a, b], 1)
    return _gradient(metric.gram(points, vectors)[:, 0, -1], points, more)


@_differentiating
def _slopes(metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return _slope(metric, points, a, b, more=False)


@_differentiating
def _hessians(metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor) -> Tensor:
    slope = _slope(metric, points, a, b, more=True)
    return torch.stack([_gradient(column, points) for column in slope.unbind(1)], 1)


@_differentiating
def _koszul_terms(metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return ``d_a g(b, .)``, ``d_b g(a, .)`` and ``d_. g(a, b)``, of shape ``(B, 3, dim)``."""
    slope = _slope(metric, points, a, b, more=True)
    along_a, along_b = (_gradient(slope * x.detach(), x) for x in (a, b))
    return torch.stack([along_a, along_b, slope], 1)


@_differentiating
def _square_terms(metric: InnerProduct, points: Tensor, q: Tensor, *directions: Tensor) -> Tensor:
    """Return ``d_. g(q, q)``, then ``d_r g(q, .)`` and ``d_r d_. g(q, q)`` for each direction r.

    One vector takes half the time and memory of two.
    """
    terms = [slope := _slope(metric, points, q, q, more=True)]
    for direction in directions:
        pair = torch.zeros_like(q), torch.zeros_like(q)
        if slope.requires_grad:
            pair = torch.autograd.grad(
                slope, (q, points), direction.detach(), retain_graph=True, materialize_grads=True
            )
        terms += [pair[0] / 2, pair[1]]
    return torch.stack(terms, 1)


@_differentiating
def _second_order(metric: InnerProduct, points: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Return the second derivatives in ``<R(a, b) c, .>``.

    They are half of ``d_c t(w) - d_w t(c)``, for the form ``t(w) = d_a g(b, w) - d_b g(a, w)``.
    """
    a, b = a.detach(), b.detach()
    twist = _slope(metric, points, b, c, True) * a - _slope(metric, points, a, c, True) * b
    slope = _gradient(twist, points, more=True)
    return (_gradient(slope * c.detach(), c) - slope) / 2


def connection(inverse: Inverse, a: Tensor, b: Tensor) -> Tensor:
    """Return the vectors ``Gamma(a, b)``."""
    if torch.equal(a, b):
        slope, along, _ = _square_terms(inverse.metric, inverse.points, a, a).unbind(1)
        return inverse(along - slope / 2)
    along_a, along_b, slope = _koszul_terms(inverse.metric, inverse.points, a, b).unbind(1)
    return inverse((along_a + along_b - slope) / 2)


def connection_transposed(inverse: Inverse, a: Tensor, u: Tensor) -> Tensor:
    """Return the covectors ``w -> <Gamma(a, w), u>``, which need no solve."""
    along_a, along_u, slope = _koszul_terms(inverse.metric, inverse.points, a, u).unbind(1)
    return (along_a - along_u + slope) / 2


def lowered_curvature(inverse: Inverse, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Return the covectors ``w -> <R(a, b) c, w>``."""
    return (
        _second_order(inverse.metric, inverse.points, a, b, c)
        + connection_transposed(inverse, b, connection(inverse, a, c))
        - connection_transposed(inverse, a, connection(inverse, b, c))
    )


def sectional_curvature(inverse: Inverse, a: Tensor, b: Tensor, rounding: float) -> Tensor:
    """Return the curvatures ``(B,)`` of the planes of a and b; zero if they are parallel."""
    # A well-conditioned basis of the plane keeps the area from being a small difference.
    tiny = torch.finfo(a.dtype).tiny
    unit = functools.partial(torch.nn.functional.normalize, dim=1, eps=tiny)
    a, b = unit(a), unit(b)
    b = b - (a * b).sum(1, keepdim=True) * a
    spans = a.any(1) & (b.norm(dim=1) > _ROUNDINGS * rounding)
    b = unit(b)
    metric, points = inverse.metric, inverse.points
    gram = metric.gram(points, torch.stack([a, b], 1))
    # Mixed terms come from those of a + b, in which neither may drown the other.
    norms = gram.diagonal(0, 1, 2).sqrt()
    norms = norms.where(norms > 0, 1.0)
    a, b, area = a / norms[:, :1], b / norms[:, 1:], 1 - (gram[:, 0, 1] / norms.prod(1)).square()
    slope_aa, a_ga, a_slope_aa, b_ga, b_slope_aa = _square_terms(metric, points, a, a, b).unbind(1)
    slope_bb, a_gb, a_slope_bb, b_gb, _ = _square_terms(metric, points, b, a, b).unbind(1)
    slope_sum, _, a_slope_sum = _square_terms(metric, points, a + b, a).unbind(1)
    second = (a_slope_sum - a_slope_aa - a_slope_bb - b_slope_aa) * b - a_slope_bb * a
    mixed = (a_gb + b_ga - (slope_sum - slope_aa - slope_bb) / 2) / 2
    products = mixed * inverse(mixed) - (a_ga - slope_aa / 2) * inverse(b_gb - slope_bb / 2)
    return ((second / 2 + products).sum(1) / area).where(spans, 0.0)


def _for_all_entries(
    derivative: Callable[..., Tensor], metric: InnerProduct, points: Tensor
) -> Tensor:
    """Return a derivative of each entry of the metric's matrix, as ``(B, dim, dim, ...)``."""
    n_points, dim = points.shape
    rows, columns = torch.triu_indices(dim, dim, device=points.device)
    units = torch.eye(dim, dtype=points.dtype, device=points.device)
    upper = derivative(
        metric,
        points.repeat_interleave(len(rows), 0),
        units[rows].repeat(n_points, 1),
        units[columns].repeat(n_points, 1),
    ).unflatten(0, (n_points, len(rows)))
    result = upper.new_empty((n_points, dim, dim, *upper.shape[2:]))
    result[:, rows, columns] = result[:, columns, rows] = upper
    return result


def metric_derivative(metric: InnerProduct, points: Tensor) -> Tensor:
    """Return ``d_k g_ij`` at ``[:, i, j, k]``."""
    return _for_all_entries(_slopes, metric, points)


def lowered_christoffels(metric: InnerProduct, points: Tensor) -> Tensor:
    """Return ``<Gamma(e_i, e_j), e_k>`` at ``[:, i, j, k]``."""
    slopes = metric_derivative(metric, points)
    along_first = torch.einsum("bjki->bijk", slopes)
    return (along_first + along_first.transpose(1, 2) - slopes) / 2


def covariant_riemann(inverse: Inverse) -> Tensor:
    """Return ``<R(e_k, e_l) e_j, e_i>`` at ``[:, i, j, k, l]``, with its symmetries to rounding."""
    lowered = lowered_christoffels(inverse.metric, inverse.points)
    total = _for_all_entries(_hessians, inverse.metric, inverse.points)
    total += torch.einsum("bijm,bmn,bkln->bijkl", lowered, inverse.matrix(), lowered)
    for order in ((0, 2, 1, 3, 4), (0, 1, 2, 4, 3), (0, 3, 4, 1, 2)):
        total = (total + total.permute(order)) / 2
    return torch.einsum("bkjli->bijkl", total) - torch.einsum("bljki->bijkl", total)
