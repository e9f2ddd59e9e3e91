"""The Fisher metric of a template's smooth warps, as the solvers see it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.fisher.spacing import random_subset
from pointcloud_manifold.fisher.warp import SmoothWarp

#: The rough matrix is computed on this many of the template's points.
_SAMPLE = 2048


@dataclass(frozen=True, kw_only=True)
class WarpMetric(Pullback):
    """The metric ``G = B' H B + weight I`` on the codes of a warp with the basis B.

    Warps that only slide points along the surface are nearly free under the Fisher metric H. The
    second term charges for their roughness, so that no geodesic crumples a mesh to save length.

    A warp has hundreds of dimensions, but it is linear and has no kinks. So this is also a
    `SmoothMetric`, whose solvers need only products with G and seldom the matrix.
    """

    form: FisherForm
    warp: SmoothWarp
    weight: float

    @property
    def sigma(self) -> float:
        """The least change of a code's entry that moves a point by a bandwidth."""
        return self.form.sigma / self.warp.max_gain

    @property
    def max_eigenvalue(self) -> float:
        """The size of G's largest eigenvalues."""
        return self.scale * (self.sigma**-2 + self.weight)

    def apply(self, points: Tensor, vectors: Tensor) -> Tensor:
        """Return ``G v`` for one vector ``(B, dim)`` at each point, without forming G."""
        return self.operator(points, 1)(vectors)

    def operator(self, points: Tensor, n_products: int) -> Callable[[Tensor], Tensor]:
        """Return `apply` at these points, prepared for about `n_products` calls."""
        product = fisher_operator(self.warp, points, self.form, n_products)
        return lambda vectors: self.scale * (product(vectors) + self.weight * vectors)

    def matrix(self, points: Tensor) -> Tensor:
        """Return ``G``, of shape ``(B, dim, dim)``."""
        return self._matrix(points)

    def rough_matrix(self, points: Tensor) -> Tensor:
        """Return an approximation of ``G`` that costs a twentieth as much."""
        matrices = [rough_matrix(self.warp, x, self.form, self.weight) for x in points]
        return self.scale * torch.stack(matrices).to(points)

    def segments(self, paths: Tensor, guarded: bool = False) -> Tensor:
        """Return the squared lengths ``(B, T)`` of the segments of `paths` ``(B, T + 1, dim)``."""
        middles, steps = (paths[:, 1:] + paths[:, :-1]) / 2, paths.diff(dim=1)
        clouds, moves = self._push_forward(middles.flatten(0, 1), steps.flatten(0, 1)[:, None])
        # Steps are exact however short they are, so single precision serves, and is twice as fast.
        squares = self._gram_where_defined(clouds, moves.float()).view(len(paths), -1).to(paths)
        return squares + self.scale * self.weight * steps.square().sum(2)

    def suited_to(self, starts: Tensor, ends: Tensor) -> list[tuple[Tensor, Pullback]]:
        """Return one variant for all paths."""
        return [(starts.new_ones(len(starts), dtype=torch.bool), self.fixed())]

    def suited_to_shots(self, starts: Tensor, vectors: Tensor) -> list[tuple[Tensor, Pullback]]:
        """Return one variant for all shots."""
        return self.suited_to(starts, starts)

    def time_to_encounter(self, points: Tensor, velocities: Tensor) -> Tensor:
        """Return infinite times, since neighbours never rush past each other in a smooth warp."""
        return torch.full_like(points[:, :1], torch.inf)

    def _gram(self, points: Tensor, vectors: Tensor) -> Tensor:
        return super()._gram(points, vectors) + self.scale * self.weight * vectors @ vectors.mT

    def _push_forward(self, codes: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        codes, rows = (x.to(self.warp.basis) for x in (codes, vectors.flatten(0, 1)))
        return self.warp(codes), self.warp.displacements(rows).unflatten(0, vectors.shape[:2])


def fisher_operator(
    warp: SmoothWarp, codes: Tensor, form: FisherForm, n_products: int
) -> Callable[[Tensor], Tensor]:
    """Return ``v -> B' H B v`` for one vector at each of `codes`, as in `FisherForm.operator`."""
    product = form.operator(warp(codes.to(warp.basis)), n_products)

    def apply(vectors: Tensor) -> Tensor:
        images = warp.basis.T @ product(warp.displacements(vectors.to(warp.basis)))
        return images.flatten(1).to(vectors)

    return apply


def rough_matrix(warp: SmoothWarp, code: Tensor, form: FisherForm, weight: float) -> Tensor:
    """Approximate the metric's matrix ``(dim, dim)`` at one `code`.

    A smooth warp moves neighbouring points alike. So the Fisher metric's row for a point can be
    lumped into one D x D block, which is its response to the translations: large across the
    surface, and small along it. What that misses, the change of density under stretching, is added
    from the warps' slopes. This takes D products with the metric; the exact matrix takes `dim`.
    """
    whole = warp(code.detach()[None].to(warp.basis))[0]
    cloud, basis = random_subset(whole, _SAMPLE), random_subset(warp.basis, _SAMPLE).float()
    (n_points, dim), size = cloud.shape, basis.shape[1]
    shifts = torch.eye(dim).to(basis)[None, :, None].expand(1, dim, n_points, dim)
    blocks = form.fixed().apply(cloud[None], shifts)[0].transpose(0, 1)
    values, axes = torch.linalg.eigh((blocks + blocks.mT) / 2)
    blocks = axes * values.clamp(min=0)[:, None] @ axes.mT
    matrix = cloud.new_empty((size, dim, size, dim))
    for i, j in torch.triu_indices(dim, dim).T.tolist():
        block = basis.T @ (blocks[:, i, j, None] * basis)
        matrix[:, i, :, j] = matrix[:, j, :, i] = block + (i == j) * warp.stretching
    matrix = matrix.view(warp.dim, warp.dim)
    matrix.diagonal().add_(weight)
    return matrix
