r"""Smooth warps of a template cloud, as a linear decoder.

A code z holds one vector for each basis function :math:`b_j`, and moves any point x to
:math:`x + \sum_j b_j(x) z_j`. The first functions are the constant and the coordinates, so every
affine map is a warp. The others span the leading eigenfunctions of a sum of two Gaussian kernels on
the template, as in Lüthi et al., "Gaussian Process Morphable Models". They are scaled so that
:math:`|z|^2` measures a warp's roughness: the kernels' own norm, plus the mean squared slope.

Inside this module, lengths are in RMS radii of the template, measured from its centroid.
"""

import torch
from torch import Tensor

from pointcloud_manifold.fisher.spacing import random_subset, sample_spacing
from pointcloud_manifold.ops.runtime.chunks import map_chunks

#: By default there is one eigenfunction for every few points of the template, up to a limit.
_POINTS_PER_FUNCTION, _DEFAULT_FUNCTIONS = 6.7, 150
#: The most that may be asked for. The geometry factorizes matrices of D times this size.
MAX_FUNCTIONS = 2000
#: The eigenfunctions are computed on this many control points for each (the Nyström method).
_CONTROLS_PER_FUNCTION = 2
_MIN_POINTS = 16
#: The narrow kernel's width in spacings of the sample, and its weight beside the wide one's.
_NARROW_WIDTH, _NARROW_WEIGHT, _WIDE_WIDTH = 2.9, 0.3, 1.05
#: The weight of the mean squared slope in a warp's roughness.
_SLOPE_WEIGHT = 50.0
#: The factor on the affine functions. It is large, so that they hardly count as rough.
_AFFINE_SCALE = 3.0


class SmoothWarp(torch.nn.Module):
    """Maps codes ``(B, dim)`` to warped templates ``(B, n, D)``. Codes have no units.

    The four arguments define it, and `build_warp` computes them from a template.
    """

    template: Tensor  #: (n, D) in the user's units
    controls: Tensor  #: (c, D) the centres of the kernels
    weights: Tensor  #: (1 + D + c, r) the basis functions, in terms of 1, x and the kernels
    spacing: Tensor  #: () of a sample of the template that just resolves the basis
    center: Tensor
    radius: Tensor
    basis: Tensor  #: (n, r) the basis functions at the template's points, in the user's units
    slopes: Tensor  #: (c, D, r) their gradients at the control points
    stretching: Tensor  #: (r, r) the mean products of those, along one axis

    @torch.inference_mode(False)  # Backward passes keep the basis, wherever it was built.
    def __init__(self, template: Tensor, controls: Tensor, weights: Tensor, spacing: Tensor):
        super().__init__()
        self.register_buffer("template", template)
        self.register_buffer("controls", controls)
        self.register_buffer("weights", weights)
        self.register_buffer("spacing", spacing)
        center, radius = _center_and_radius(template)
        self.register_buffer("center", center, persistent=False)
        self.register_buffer("radius", radius, persistent=False)
        self.register_buffer("basis", self.basis_at(template), persistent=False)
        self.register_buffer("slopes", _slopes(controls, spacing) @ weights, persistent=False)
        rows = self.slopes.flatten(0, 1)
        self.register_buffer("stretching", rows.T @ rows / len(rows), persistent=False)
        #: The RMS move of the template under the strongest basis function, which is the constant.
        self.max_gain = _AFFINE_SCALE * float(radius)

    @property
    def dim(self) -> int:
        """The length of a code."""
        return self.weights.shape[1] * self.template.shape[1]

    @property
    def bandwidth(self) -> float:
        """The narrowest bandwidth at which the template is a smooth surface, for this basis."""
        return float(self.spacing * self.radius) / 2

    def forward(self, codes: Tensor) -> Tensor:
        """Return the warped templates."""
        return self.template + self.displacements(codes)

    def displacements(self, codes: Tensor) -> Tensor:
        """Return how the warps move the template's points. This map is linear."""
        return _combine(self.basis, codes)

    def carry(self, codes: Tensor, points: Tensor) -> Tensor:
        """Return where the warps ``(B, dim)`` take other `points` ``(m, D)``: ``(B, m, D)``."""

        def move(part: Tensor) -> Tensor:
            return (part + _combine(self.basis_at(part), codes)).transpose(0, 1)

        return map_chunks(move, points, entries_each=len(self.weights)).transpose(0, 1)

    def then_affine(self, codes: Tensor, matrices: Tensor, shifts: Tensor) -> Tensor:
        """Return the codes of warps followed by ``x -> matrix @ x + shift``; all are batches."""
        changes = matrices - torch.eye(matrices.shape[-1]).to(matrices)
        affine = torch.cat(
            [((changes @ self.center + shifts) / self.radius)[:, None], changes.mT], 1
        )
        vectors = codes.unflatten(1, (self.basis.shape[1], -1)) @ matrices.mT
        vectors[:, : affine.shape[1]] += affine / _AFFINE_SCALE
        return vectors.flatten(1)

    def basis_at(self, points: Tensor) -> Tensor:
        """Return the basis functions ``(m, r)`` at `points` ``(m, D)``, in the user's units."""

        def evaluate(part: Tensor) -> Tensor:
            features = _features((part - self.center) / self.radius, self.controls, self.spacing)
            return self.radius * (features @ self.weights)

        return map_chunks(evaluate, points, entries_each=len(self.weights), in_cache=True)

    def stretches(self, codes: Tensor) -> Tensor:
        """Return the symmetric parts ``(B, c, D, D)`` of the warps' Jacobians at the controls.

        Where they are positive definite, a warp neither folds a surface nor turns it over.
        """
        slopes = _combine(self.slopes.flatten(0, 1), codes).unflatten(1, self.controls.shape)
        return (slopes + slopes.mT) / 2 + torch.eye(slopes.shape[-1]).to(slopes)


def build_warp(template: Tensor, n_functions: int | None = None) -> SmoothWarp:
    """Return the warps of a float64 `template` ``(n, D)``, with up to `n_functions` not affine."""
    if n_functions is None:
        n_functions = min(_DEFAULT_FUNCTIONS, round(len(template) / _POINTS_PER_FUNCTION))
    center, radius = _center_and_radius(template)
    unit = (template - center) / radius
    n_resolving = max(_MIN_POINTS, round(n_functions * _POINTS_PER_FUNCTION))
    spacing = unit.new_tensor(sample_spacing(unit, n_resolving))
    controls = random_subset(unit, max(_MIN_POINTS, n_functions * _CONTROLS_PER_FUNCTION))
    n_affine = 1 + template.shape[1]
    affine, kernel = _features(controls, controls, spacing).tensor_split([n_affine], 1)

    # The eigenfunctions are made orthogonal to the affine ones, so that no warp has two codes.
    regression = torch.linalg.pinv(affine, rtol=1e-6)
    residual = kernel - affine @ (regression @ kernel)
    values, vectors = torch.linalg.eigh(residual - (residual @ regression.T) @ affine.T)
    kept = (values > 1e-8 * len(controls)).nonzero()[:, 0].flip(0)[:n_functions]
    mixes = vectors[:, kept] / values[kept].sqrt()
    weights = torch.cat([-regression @ (kernel @ mixes), mixes])

    # Now the kernels' norm is the identity. Add the squared slope, and whiten the sum.
    slopes = (_slopes(controls, spacing) @ weights).flatten(0, 1)
    roughness = torch.eye(len(kept)).to(slopes) + _SLOPE_WEIGHT / len(controls) * slopes.T @ slopes
    factor = torch.linalg.cholesky(roughness, upper=True)
    weights = torch.linalg.solve_triangular(factor, weights, upper=True, left=False)
    first = _AFFINE_SCALE * torch.eye(len(weights), n_affine).to(weights)
    return SmoothWarp(template, controls, torch.cat([first, weights], 1), spacing)


def _center_and_radius(cloud: Tensor) -> tuple[Tensor, Tensor]:
    variances, center = torch.var_mean(cloud, 0, correction=0)
    return center, variances.sum().sqrt()


def _kernels(points: Tensor, controls: Tensor, spacing: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return the squared width of each Gaussian kernel, and its values ``(m, c)``."""
    squares = torch.cdist(points, controls).square()
    widths = (_NARROW_WIDTH * spacing) ** 2, spacing.new_tensor(_WIDE_WIDTH**2)
    # The clamp keeps denormal numbers, which are slow, out of the products that follow.
    return [
        (width, weight * (squares / -width).clamp(min=-60).exp())
        for width, weight in zip(widths, (_NARROW_WEIGHT, 1), strict=True)
    ]


def _features(points: Tensor, controls: Tensor, spacing: Tensor) -> Tensor:
    """Return the constant, the coordinates, and the kernel of each control: ``(m, 1 + D + c)``."""
    (_, narrow), (_, wide) = _kernels(points, controls, spacing)
    return torch.cat([torch.ones_like(points[:, :1]), points, narrow + wide], 1)


def _slopes(controls: Tensor, spacing: Tensor) -> Tensor:
    """Return the gradients ``(c, D, 1 + D + c)`` of the features at the control points."""
    count, dim = controls.shape
    narrow, wide = (2 * values / width for width, values in _kernels(controls, controls, spacing))
    affine = torch.eye(1 + dim)[1:].to(controls).expand(count, -1, -1)
    return torch.cat([affine, (controls.T - controls[..., None]) * (narrow + wide)[:, None]], 2)


def _combine(basis: Tensor, codes: Tensor) -> Tensor:
    """Return the sums ``(B, m, D)`` of `basis` ``(m, r)``, by one matrix product for all codes."""
    vectors = codes.unflatten(1, (basis.shape[1], -1))
    return torch.einsum("mr,brd->bmd", basis, vectors)
