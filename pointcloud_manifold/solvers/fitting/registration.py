"""Fit smooth warps of a template to clouds."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.warp import SmoothWarp
from pointcloud_manifold.fisher.warp_metric import rough_matrix
from pointcloud_manifold.solvers.fitting.density import fit_coarse_to_fine
from pointcloud_manifold.solvers.linear import DampedFactor

#: The default weight of a warp's roughness in the cost of a fit.
STIFFNESS = 3e-3
#: A warp pays, with this weight, where it compresses a direction below this share of its mean
#: stretch. That keeps it from folding the surface.
_FOLD_WEIGHT, _LEAST_STRETCH = 10.0, 0.5
#: A fit stops when a step promises less than this share of the cost.
_TOLERANCE = 1.5e-2
#: A shape that is this many times larger or smaller than expected is taken for other units.
_UNITS_RATIO = 8.0


@dataclass
class Registration:
    """Fits `warp` to clouds, with `stiffness` as the weight of its roughness."""

    warp: SmoothWarp
    stiffness: float = STIFFNESS
    _factors: dict[float, DampedFactor] = field(default_factory=dict)

    def fit(self, targets: Tensor, start: Tensor, bandwidth: float) -> Tensor:
        """Return the codes ``(B, dim)`` that fit `targets` ``(B, m, D)``, from `start`."""
        return fit_coarse_to_fine(
            self._model, self._matrix, targets, start, bandwidth, _TOLERANCE, self._factors
        )

    def _model(self, codes: Tensor) -> tuple[Tensor, Tensor]:
        stretches = self.warp.stretches(codes)
        with torch.no_grad():
            identity = torch.eye(stretches.shape[-1]).to(codes)
            least = _LEAST_STRETCH * stretches.diagonal(0, 2, 3).mean((1, 2))
            # Few points are compressed, and Cholesky finds them far sooner than eigenvalues do.
            failures = torch.linalg.cholesky_ex(stretches - least.view(-1, 1, 1, 1) * identity).info
            rows, points = failures.nonzero(as_tuple=True)
        penalty = self.stiffness * codes.square().sum(1)
        if len(rows):
            lack = (least[rows, None] - torch.linalg.eigvalsh(stretches[rows, points])).relu()
            penalty = penalty.index_add(
                0, rows, lack.square().sum(1), alpha=_FOLD_WEIGHT / failures.shape[1]
            )
        return self.warp(codes), penalty

    def _matrix(self, codes: Tensor, bandwidth: float) -> Tensor:
        """Return one rough matrix for all fits, from the Fisher metric at the template."""
        n_points, dim = self.warp.template.shape
        form = FisherForm(n_points, dim, bandwidth)
        return rough_matrix(self.warp, torch.zeros_like(codes[0]), form, self.stiffness)[None]


def check_units(ratios: Tensor, name: Callable[[int], str], than: str) -> None:
    """Refuse a shape whose size is so far from the expected one that its units must differ.

    `ratios` ``(B,)`` are the sizes over the expected ones. The error begins with the `name` of the
    shape's index, and ends with `than`: what it was compared with, and what to do.
    """
    index = int(ratios.log().abs().argmax())
    if not 1 / _UNITS_RATIO < ratios[index] < _UNITS_RATIO:
        raise ValueError(f"{name(index)} is {ratios[index]:.3g} times as large as {than}")
