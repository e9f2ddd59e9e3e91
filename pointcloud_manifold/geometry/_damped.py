"""The damped metric that optimizers follow."""

import dataclasses
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from pointcloud_manifold.fisher.cloud_metric import CloudMetric
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.solvers.linear import eigenvalue_bound


@dataclass(frozen=True)
class Damped:
    """The metric ``G + damping s I`` of `to_pymanopt`, as an `InnerProduct`."""

    core: CloudMetric | Pullback
    damping: float
    #: The last codes, their clouds and their matrices: optimizers ask for many products at a point.
    _last: list[tuple[Tensor, ...]] = dataclasses.field(default_factory=list, init=False)

    @property
    def batch_size(self) -> int:
        return self.core.batch_size

    @property
    def max_eigenvalue(self) -> float | None:
        return eigenvalue_bound(self.core)

    def fixed(self, rtol: float = 1.0) -> Self:
        return dataclasses.replace(self, core=self.core.fixed(rtol))

    def gram(self, points: Tensor, vectors: Tensor) -> Tensor:
        if isinstance(self.core, Pullback):
            return vectors @ self.matrix(points) @ vectors.mT
        shift = self.damping * self.core.max_eigenvalue
        return self.core.gram(points, vectors) + shift * vectors @ vectors.mT

    def apply(self, points: Tensor, vectors: Tensor) -> Tensor:
        if isinstance(self.core, Pullback):
            return (self.matrix(points) @ vectors[..., None])[..., 0]
        return self.core.apply(points, vectors) + self.damping * self.core.max_eigenvalue * vectors

    def matrix(self, points: Tensor) -> Tensor:
        if isinstance(self.core, CloudMetric):
            return _shifted(self.core.matrix(points), self.damping * self.core.max_eigenvalue)
        with self.core.held():
            # These show if the decoder has been trained since.
            clouds = self.core.decoder(torch.cat([points, points + 0.01]).detach())
            for codes, decoded, matrix in () if points.requires_grad else self._last.copy():
                if codes.equal(points) and decoded.to(clouds.device).equal(clouds):
                    return matrix
            matrix = self.core.matrix(points)
        mean = matrix.diagonal(0, 1, 2).mean(1, keepdim=True)
        matrix = _shifted(matrix, self.damping * mean.where(mean > 0, 1.0))
        self._last[:] = [(points.detach(), clouds.detach(), matrix.detach())]
        return matrix


def _shifted(matrix: Tensor, shift: Tensor | float) -> Tensor:
    return matrix.diagonal_scatter(matrix.diagonal(0, 1, 2) + shift, 0, 1, 2)
