r"""Quadratures for the Fisher metric of the sigmoid kernel, :math:`K(u) = \mathrm{sech} |u|`.

The kernel is not separable, so its sums run over pairs of nodes and points, as in `NodeRule`.
A sum of such kernels has neither poles nor zeros within :math:`\pi / 2` of the real axes. So the
trapezoid rule of frequency :math:`w = 2 \pi / h` errs by about :math:`2 w^2 \exp(-\pi w / 2)`
of the upper bound ``|V| ** 2 / n``, which is its error for a lone point on a line.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.fisher.kernels import log_mass, sigmoid_and_slope, sigmoid_reach
from pointcloud_manifold.fisher.quadrature.lattice_rule import SHARES, LatticeRule
from pointcloud_manifold.fisher.quadrature.node_rules import NodeRule
from pointcloud_manifold.ops import lattice

#: Nodes along a side of a tile, in one, two and three dimensions. A tile's nodes share neighbours.
_TILE = {1: 8, 2: 6, 3: 4}
#: Spacings are multiples of this, so that the tiles' positions are exact far from the origin.
_QUANTUM = 2.0**-6


@dataclass(frozen=True, eq=False)
class SigmoidNodes(NodeRule):
    """Nodes around each point of the cloud, which are a sample of the sigmoid kernel."""

    _sigmoid: ClassVar = True

    @classmethod
    def like(cls, gaussian: NodeRule) -> "SigmoidNodes":
        """Move the nodes of a Gaussian rule along their rays, and recompute their weights."""
        from scipy.special import gammaincc, gammainccinv  # Slow to import, and only needed here.

        if gaussian.offsets is None:
            return cls(None, gaussian.weights)
        dim, old = gaussian.offsets.shape[1], np.linalg.norm(gaussian.offsets, axis=1)
        # These radii sample exp(-r), and sech r is 2 exp(-r) / (1 + exp(-2 r)).
        new = gammainccinv(dim, gammaincc(dim / 2, old**2 / 2))
        weights = gaussian.weights / (1 + np.exp(-2 * new))
        return cls(gaussian.offsets * (new / old)[:, None], weights / weights.sum())

    def _anchors(self, cloud: Tensor, precision: torch.dtype) -> tuple[Tensor, float]:
        return cloud, 2 * self._radius + sigmoid_reach(0, cloud.shape[1], precision)

    def _shares(self, offsets: Tensor | None, padding: Tensor, steps: Tensor) -> Tensor:
        sums, slopes = _sums_and_slopes(offsets, padding, steps)
        return slopes / sums


@dataclass(frozen=True, eq=False)
class _Tiles(NodeRule):
    """The nodes of a lattice within `reach` of one cloud, in tiles of `width`."""

    width: float
    reach: float
    _sigmoid: ClassVar = True
    _power: ClassVar = 1

    def _anchors(self, cloud: Tensor, precision: torch.dtype) -> tuple[Tensor, float]:
        return lattice.cover(cloud[0], self.width, self.reach)[None], self.reach

    def _shares(self, offsets: Tensor | None, padding: Tensor, steps: Tensor) -> Tensor:
        # These nodes are not drawn from p, so each of a product's two scores carries sqrt(p).
        sums, slopes = _sums_and_slopes(offsets, padding, steps)
        return slopes * sums.rsqrt()


def _sums_and_slopes(
    offsets: Tensor | None, padding: Tensor, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each node's sum of kernels (G, M, 1), and each neighbour's ``-K' / r`` (G, M, S)."""
    squared = steps.square().sum(0)[:, None]
    if offsets is not None:
        squared = squared + offsets.square().sum(1, keepdim=True)
        squared.baddbmm_(offsets.expand(len(padding), -1, -1), steps.transpose(0, 1), alpha=2)
    values, slopes = sigmoid_and_slope(squared)
    real = (~padding).to(steps.dtype)
    return values @ real[..., None], slopes * real[:, None]


@functools.lru_cache(maxsize=64)
def _tiles(dim: int, error: float) -> _Tiles:
    """Return the cheapest lattice that errs by `error` of the upper bound."""
    from scipy.special import gammainccinv  # Slow to import, and only needed here.

    frequency = 10.0
    for _ in range(4):
        frequency = 2 / math.pi * math.log(2 * frequency**2 / error)
    spacing = _QUANTUM * math.floor(2 * math.pi / frequency / _QUANTUM)
    side = (np.arange(_TILE[dim]) - (_TILE[dim] - 1) / 2) * spacing
    offsets = np.array(list(itertools.product(side, repeat=dim)))
    weights = np.full(len(offsets), spacing**dim / math.exp(log_mass("sigmoid", dim)))
    reach = float(gammainccinv(dim, error)) + spacing * _TILE[dim] / 4
    return _Tiles(offsets, weights, spacing * _TILE[dim], reach)


class SigmoidLatticeRule(LatticeRule):
    """The trapezoid rule for the sigmoid kernel, for D <= 3."""

    #: The number of its nodes depends on the cloud, so the host waits for the device in any case.
    _never_waits: ClassVar = False
    _has_matrix: ClassVar = False

    def _starts_coarse(self, cloud: Tensor) -> bool:
        return False

    def _evaluate(
        self, cloud: Tensor, vectors: Tensor, gram: bool, coarse: bool, level: int
    ) -> tuple[Tensor, ...]:
        rule = _tiles(cloud.shape[2], self.rtol * float(SHARES[level]))
        parts = map(rule.gram if gram else rule.apply, cloud.split(1), vectors.split(1))
        return (torch.cat(list(parts)),)
