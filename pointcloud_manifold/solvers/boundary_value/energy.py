"""The discrete energy of paths, as problems for L-BFGS."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pointcloud_manifold.solvers.paths import energy, interpolate
from pointcloud_manifold.solvers.protocol import Metric

#: The least and the most damping of the metric. In many dimensions its weak directions turn at
#: every kink, and a preconditioner that trusts them takes several times the steps.
_DAMPING, _MAX_DAMPING = 1e-3, 0.1
#: Beyond this, one matrix costs as much as many evaluations of the energy.
_MANY_DIMENSIONS = 128


@dataclass(frozen=True)
class _Chains:
    """The energy's Hessian with the metric frozen along each path: a chain of springs.

    That matrix is block-tridiagonal, and its inverse is two running sums: the tension falls by
    the force at each node, and the springs' stretches add up to the move of the ends. (Rygaard and
    Hauberg, "GEORCE: A Fast New Control Algorithm for Computing Geodesics", iterate the same
    recursion.) A matrix of size one stands for a multiple of the identity.
    """

    softness: Tensor  #: (B, K, dim, dim) of each segment in K equal stretches of the path
    stiffness: Tensor  #: (B, dim, dim) of the whole chain

    @classmethod
    def along(cls, metric: Metric, paths: Tensor) -> "_Chains":
        n_paths, n_nodes, dim = paths.shape
        n_segments = n_knots = n_nodes - 1
        # Neighbouring segments share a matrix, so that all cost about one evaluation of the energy.
        fewest = 1 if dim > _MANY_DIMENSIONS else 4
        while n_knots % 2 == 0 and n_knots > max(fewest, n_segments // dim):
            n_knots //= 2
        knots = interpolate(paths, (torch.arange(n_knots).to(paths) + 0.5) / n_knots)
        blocks = metric.rough_matrix(knots.flatten(0, 1)).unflatten(0, (n_paths, n_knots))
        diagonal = blocks.diagonal(0, 2, 3)
        typical = diagonal.mean(1, keepdim=True)
        typical = typical + 1e-6 * typical.mean(2, keepdim=True)
        damping = min(_MAX_DAMPING, _DAMPING * max(1, blocks.shape[-1] / 8) ** 2)
        diagonal += damping * (diagonal + torch.where(typical > 0, typical, 1.0))
        softness = torch.linalg.inv(blocks) / (2 * n_segments)
        return cls(softness, torch.linalg.inv(softness.sum(1) * (n_segments // n_knots)))

    def load(self, forces: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stretches under `forces` on the inner nodes, and the pull on a held start."""
        tension = -torch.nn.functional.pad(forces, (0, 0, 1, 0)).cumsum(1)
        stretches = _times(tension.unflatten(1, (self.softness.shape[1], -1)), self.softness)
        return stretches, _times(stretches.sum((1, 2))[:, None], self.stiffness)

    def moves(self, stretches: Tensor, pull: Tensor) -> Tensor:
        """Return the inner nodes' moves relative to the start, when that takes up `pull`."""
        return (stretches - _times(pull[:, None], self.softness)).flatten(1, 2)[:, :-1].cumsum(1)


def _times(rows: Tensor, matrices: Tensor) -> Tensor:
    return rows * matrices if matrices.shape[-1] == 1 else rows @ matrices


@dataclass(frozen=True)
class PathEnergy:
    """The energy of each of the `paths` ``(B, T + 1, dim)``, as a function of its inner nodes."""

    metric: Metric
    paths: Tensor

    @property
    def start(self) -> Tensor:
        """The variables of `paths`."""
        return self.paths[:, 1:-1].flatten(1)

    def nodes(self, rows: Tensor | slice, points: Tensor) -> Tensor:
        """Return the whole paths for the variables `points`."""
        inner = points.view(len(points), -1, self.paths.shape[2])
        return torch.cat([self.paths[rows, :1], inner, self.paths[rows, -1:]], 1)

    def evaluate(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the energies and their gradients."""
        value, gradient = energy(self.metric, self.nodes(rows, points), guarded=True)
        return value, gradient[:, 1:-1].flatten(1)

    def preconditioner(self, rows: Tensor, points: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the inverse of the Hessian with the metric frozen."""
        chains = _Chains.along(self.metric, self.nodes(rows, points))

        def inverse(subset: Tensor, vectors: Tensor) -> Tensor:
            own = chains
            if len(subset) < len(rows):
                own = _Chains(chains.softness[subset], chains.stiffness[subset])
            forces = vectors.view(len(subset), -1, self.paths.shape[2])
            return own.moves(*own.load(forces)).flatten(1)

        return inverse


@dataclass(frozen=True)
class StarEnergy:
    """The weighted energy of `paths` from one free centre to fixed ends: a single problem."""

    metric: Metric
    paths: Tensor
    weights: Tensor

    @property
    def start(self) -> Tensor:
        """The variables of `paths`: the centre, then all inner nodes."""
        return torch.cat([self.paths[0, 0], self.paths[:, 1:-1].flatten()])[None]

    def nodes(self, points: Tensor) -> Tensor:
        """Return the whole paths for the variables `points`."""
        centre, inner = self._split(points)
        return torch.cat([centre.expand(len(inner), 1, -1), inner, self.paths[:, -1:]], 1)

    def evaluate(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the energy and its gradient."""
        value, gradient = energy(self.metric, self.nodes(points), guarded=True)
        gradient *= self.weights[:, None, None]
        gradient = torch.cat([gradient[:, 0].sum(0), gradient[:, 1:-1].flatten()])
        return (value @ self.weights)[None], gradient[None]

    def preconditioner(self, rows: Tensor, points: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the inverse of the Hessian with the metric frozen."""
        chains, weights = (
            _Chains.along(self.metric, self.nodes(points)),
            self.weights[:, None, None],
        )
        softness = torch.linalg.inv((weights * chains.stiffness).sum(0))

        def inverse(subset: Tensor, vectors: Tensor) -> Tensor:
            on_centre, forces = self._split(vectors)
            stretches, pull = chains.load(forces / weights)
            shift = _times(on_centre - (weights * pull).sum(0), softness)
            moves = shift + chains.moves(stretches, pull + _times(shift, chains.stiffness))
            return torch.cat([shift, moves.view(1, -1)], 1)

        return inverse

    def _split(self, points: Tensor) -> tuple[Tensor, Tensor]:
        n_paths, _, dim = self.paths.shape
        return points[:, :dim], points[0, dim:].view(n_paths, -1, dim)
