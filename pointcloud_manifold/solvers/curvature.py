r"""The Levi-Civita connection and its curvature, from derivatives of inner products.

Vectors are constant fields in the coordinates, and points are ``(B, dim)``. Everything follows from

.. math::
    \langle \Gamma(a, b), w \rangle = \tfrac12 (\partial_a g(b, w) + \partial_b g(a, w)
        - \partial_w g(a, b)),

    \langle R(a, b) c, w \rangle = S(a, c; b, w) - S(b, c; a, w),

    S(a, b; c, d) = \tfrac12 (\partial_c \partial_d g(a, b) + \partial_a \partial_b g(c, d))
        + \langle \Gamma(a, b), \Gamma(c, d) \rangle.

The metric must be smooth: see `InnerProduct.fixed`. Results carry no gradient.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from pointcloud_manifold.solvers.derivatives import (
    hessians,
    koszul_terms,
    metric_gradient,
    second_order,
    square_terms,
)
from pointcloud_manifold.solvers.inverse import ROUNDINGS, Inverse
from pointcloud_manifold.solvers.protocol import InnerProduct


def connection(inverse: Inverse, a: Tensor, b: Tensor) -> Tensor:
    """Return the vectors ``Gamma(a, b)``."""
    if torch.equal(a, b):
        slope, along, _ = square_terms(inverse.metric, inverse.points, a, a).unbind(1)
        return inverse(along - slope / 2)
    along_a, along_b, slope = koszul_terms(inverse.metric, inverse.points, a, b).unbind(1)
    return inverse((along_a + along_b - slope) / 2)


def connection_transposed(inverse: Inverse, a: Tensor, u: Tensor) -> Tensor:
    """Return the covectors ``w -> <Gamma(a, w), u>``, which need no solve."""
    along_a, along_u, slope = koszul_terms(inverse.metric, inverse.points, a, u).unbind(1)
    return (along_a - along_u + slope) / 2


def curvature(inverse: Inverse, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Return the vectors ``R(a, b) c``."""
    return inverse(
        second_order(inverse.metric, inverse.points, a, b, c)
        + connection_transposed(inverse, b, connection(inverse, a, c))
        - connection_transposed(inverse, a, connection(inverse, b, c))
    )


def sectional_curvature(inverse: Inverse, a: Tensor, b: Tensor, rounding: float) -> Tensor:
    """Return the curvatures ``(B,)`` of the planes of a and b.

    They are zero where a and b are parallel up to their relative `rounding` error. In the names
    below, ``slope_aa`` is ``d_. g(a, a)``, ``b_ga`` is ``d_b g(a, .)``, and ``b_slope_aa`` is
    ``d_b d_. g(a, a)``.
    """
    # An orthonormal basis of the plane avoids cancellation in its area.
    unit = functools.partial(torch.nn.functional.normalize, dim=1, eps=torch.finfo(a.dtype).tiny)
    a, b = unit(a), unit(b)
    b = b - (a * b).sum(1, keepdim=True) * a
    spans = a.any(1) & (b.norm(dim=1) > ROUNDINGS * rounding)
    b = unit(b)
    metric, points = inverse.metric, inverse.points
    gram = metric.gram(points, torch.stack([a, b], 1))
    # Mixed terms come from polarizing a + b, so a and b need the same norm under the metric.
    norms = gram.diagonal(0, 1, 2).sqrt()
    norms = norms.where(norms > 0, 1.0)
    a, b, area = a / norms[:, :1], b / norms[:, 1:], 1 - (gram[:, 0, 1] / norms.prod(1)).square()
    slope_aa, a_ga, a_slope_aa, b_ga, b_slope_aa = square_terms(metric, points, a, a, b).unbind(1)
    slope_bb, a_gb, a_slope_bb, b_gb, _ = square_terms(metric, points, b, a, b).unbind(1)
    slope_sum, _, a_slope_sum = square_terms(metric, points, a + b, a).unbind(1)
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
    return _for_all_entries(metric_gradient, metric, points)


def lowered_christoffels(metric: InnerProduct, points: Tensor) -> Tensor:
    """Return ``<Gamma(e_i, e_j), e_k>`` at ``[:, i, j, k]``."""
    derivative = metric_derivative(metric, points)
    along_first = torch.einsum("bjki->bijk", derivative)
    return (along_first + along_first.transpose(1, 2) - derivative) / 2


def christoffels(inverse: Inverse) -> Tensor:
    """Return the coordinate k of ``Gamma(e_i, e_j)`` at ``[:, k, i, j]``."""
    lowered = lowered_christoffels(inverse.metric, inverse.points)
    return torch.einsum("bkl,bijl->bkij", inverse.matrix(), lowered)


def covariant_riemann(inverse: Inverse) -> Tensor:
    """Return ``<R(e_k, e_l) e_j, e_i>`` at ``[:, i, j, k, l]``, with its symmetries to rounding."""
    lowered = lowered_christoffels(inverse.metric, inverse.points)
    total = _for_all_entries(hessians, inverse.metric, inverse.points)
    total += torch.einsum("bijm,bmn,bkln->bijkl", lowered, inverse.matrix(), lowered)
    for order in ((0, 2, 1, 3, 4), (0, 1, 2, 4, 3), (0, 3, 4, 1, 2)):
        total = (total + total.permute(order)) / 2
    return torch.einsum("bkjli->bijkl", total) - torch.einsum("bljki->bijkl", total)
