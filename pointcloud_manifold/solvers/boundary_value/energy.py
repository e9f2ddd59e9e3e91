"""Minimize the discrete energy of paths ``(B, T + 1, dim)`` on one time grid.

The variables of L-BFGS are all of a path's nodes. Its fixed ends stay where they are because the
preconditioner never moves them.
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool1d, pad

from pointcloud_manifold.ops.runtime.dispatch import from_host
from pointcloud_manifold.solvers.lbfgs import Limits, Minimum, minimize
from pointcloud_manifold.solvers.paths import energy, even_times, interpolate
from pointcloud_manifold.solvers.protocol import Metric, PullbackMetric

#: The least and the most damping of the metric. In many dimensions its weak directions turn
#: along the path, and a preconditioner that trusts them takes several times the steps.
_DAMPING, _MAX_DAMPING = 1e-3, 0.1
#: Among many kinks they turn at every step. The damping for each dimension then, and the most.
_KINKED_DAMPING, _MAX_KINKED_DAMPING = 1 / 64, 0.5
#: Beyond this, one matrix costs as much as many evaluations of the energy.
_MANY_DIMENSIONS = 128
#: Up to this many nodes, a product with a dense matrix is quicker than running sums along a path.
_FEW_NODES = 65
#: A step between codes may grow freely to this many times the longest that began near it.
_REACH = 2.0
#: The test for a saddle bends a path by enough to add this share to its energy in a flat space.
_BEND = 0.03
#: It then descends for at most this many evaluations.
_TEST_BUDGET = 6
#: A path has no symmetry if it swerves by this share of its chord in every direction.
_SWERVE = 3e-3


@dataclass(frozen=True)
class _Springs:
    """The energy's Hessian with the metric frozen along each path: that of a chain of springs.

    That matrix is block-tridiagonal, and its inverse is two running sums: the tension falls by
    the force at each node, and the springs' stretches add up to the move of the ends. (Rygaard and
    Hauberg, "GEORCE: A Fast New Control Algorithm for Computing Geodesics", iterate the same
    recursion.) A matrix of size one stands for a multiple of the identity.
    """

    compliance: Tensor  #: (B, K, dim, dim): of one segment, in each of K equal parts of the path
    stiffness: Tensor  #: (B, dim, dim): of the whole chain

    @classmethod
    def of(cls, inverses: Tensor, n_segments: int) -> "_Springs":
        """Return the chain for the result of `_inverse_matrices`."""
        return cls(inverses / (2 * n_segments), 2 * _inverse(inverses.mean(1)))

    def load(self, forces: Tensor) -> tuple[Tensor, Tensor]:
        """Return the stretches under `forces` on the nodes, and the pull on a fixed start."""
        tension = forces[:, :-1].cumsum(1).neg_()
        stretches = _times(tension.unflatten(1, (self.compliance.shape[1], -1)), self.compliance)
        return stretches, _times(stretches.sum((1, 2))[:, None], self.stiffness)

    def moves(self, stretches: Tensor, pull: Tensor, start: Tensor | None = None) -> Tensor:
        """Return the moves of all nodes, if the start takes up `pull` and moves by `start`."""
        stretches = (stretches - _times(pull[:, None], self.compliance)).flatten(1, 2)
        moves = pad(stretches[:, :-1].cumsum(1), (0, 0, 1, 1))
        if start is not None:
            moves[:, :-1] += start
        return moves


def _matrices(metric: Metric, paths: Tensor) -> Tensor:
    """Return the metric's rough matrices ``(B, K, dim, dim)`` in K equal parts of each path."""
    n_segments, dim = paths.shape[1] - 1, paths.shape[2]
    # Neighbouring segments share a matrix, so that all cost about one evaluation of the energy.
    n_parts, fewest = n_segments, 1 if dim > _MANY_DIMENSIONS else 4
    while n_parts % 2 == 0 and n_parts > max(fewest, n_segments // dim):
        n_parts //= 2
    middles = interpolate(paths, even_times(paths, 2 * n_parts)[:, 1::2])
    blocks = metric.rough_matrix(middles.flatten(0, 1)).unflatten(0, (len(paths), n_parts))
    return blocks.nan_to_num(0.0, 0.0, 0.0)  # Outside the domain only the damping is left.


def _damped_inverse(blocks: Tensor, damping: float) -> Tensor:
    """Invert the result of `_matrices`, after adding a share of its diagonal in place."""
    diagonal = blocks.diagonal(0, 2, 3)
    typical = diagonal.mean(1, keepdim=True)
    typical = typical + 1e-6 * typical.mean(2, keepdim=True)
    diagonal += damping * (diagonal + torch.where(typical > 0, typical, 1.0))
    return _inverse(blocks)


def _inverse_matrices(metric: Metric, paths: Tensor) -> Tensor:
    blocks = _matrices(metric, paths)
    return _damped_inverse(blocks, min(_MAX_DAMPING, _DAMPING * max(1, blocks.shape[3] / 3) ** 2))


def _inverse(matrices: Tensor) -> Tensor:
    return torch.linalg.inv_ex(matrices).inverse  # Unlike inv, it does not wait for the device.


def _times(rows: Tensor, matrices: Tensor) -> Tensor:
    return rows * matrices if matrices.shape[-1] == 1 else rows @ matrices


def _penalize_jumps(paths: Tensor, reach: Tensor, values: Tensor, gradient: Tensor) -> None:
    """Raise the energies and their gradient in place, where a step of the codes exceeds `reach`.

    Two distant codes can decode to one shape, with its points slid along. The secant between them
    is nearly free whatever lies between, so a search would hide much of the path in one segment.
    """
    steps = paths.diff(dim=1)
    sizes = steps.norm(dim=2, keepdim=True).maximum(reach)
    excess = sizes / reach - 1
    factor = 1 + excess.square().sum(1, keepdim=True)
    tension = steps * (2 * values[:, None, None] * excess / (reach * sizes))
    gradient.mul_(factor).sub_(pad(tension, (0, 0, 1, 1)).diff(dim=1))
    values.mul_(factor.flatten())


class PathEnergy:
    """The energy of each path between its two fixed ends, as a batch of problems for L-BFGS.

    The `inverses` of a problem on a coarser grid save computing the metric's matrices again. The
    paths are `spaced` if their segments already have about equal lengths.
    """

    def __init__(
        self, metric: Metric, paths: Tensor, inverses: Tensor | None = None, spaced: bool = False
    ) -> None:
        self.metric, self.paths, self.reach = metric, paths, None
        if spaced and isinstance(metric, PullbackMetric):
            self.reach = _REACH * max_pool1d(paths.diff(dim=1).norm(dim=2), 5, 1, 2)[..., None]
        self.inverses = _inverse_matrices(metric, paths) if inverses is None else inverses
        self.springs = _Springs.of(self.inverses, paths.shape[1] - 1)

    def minimize(self, limits: Limits, test_saddles: bool = False) -> Minimum:
        """Return the minimum that is reached from the paths. Its points are whole paths.

        Descent keeps any symmetry that a path starts with, and so can end on a saddle, such as the
        way over the top of a round hill. With `test_saddles`, each result is bent in a fixed
        direction without symmetry, and descends for a few steps. If that takes it below where it
        was, it descends to the end. Otherwise the result stays exactly as it was. A path that is
        seen to have no symmetry needs no test.
        """
        found = self._descend(self.paths, limits)
        if not test_saddles or not (suspect := self._may_be_symmetric(found.points)).any():
            return found
        # The test ends early once the path has sprung back: when far less is left to gain than one
        # unstable coordinate would hold of the bend.
        least = _BEND / min(10 * self.paths.shape[2], 1000)
        test = Limits(least / 2, 0.0, math.inf, torch.where(suspect, _TEST_BUDGET, 1))
        trial = self._descend(found.points + self._bend(found.values), test)
        found.evaluations += trial.evaluations * suspect
        lower = suspect & found.converged & (trial.values < (1 - _BEND / 1000) * found.values)
        if not lower.any():
            return found
        # The other paths get a budget of one evaluation, which leaves them as they are.
        budget = (limits.budget - found.evaluations).where(lower, 1)
        paths = trial.points.where(lower[:, None, None], found.points)
        again = self._descend(paths, dataclasses.replace(limits, budget=budget))
        converged = again.converged.where(lower, found.converged)
        return Minimum(
            again.points, again.values, converged, found.evaluations + again.evaluations * lower
        )

    def evaluate(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the energies, and their gradients at the inner nodes."""
        values, gradient = energy(self.metric, self._unflatten(points), guarded=True)
        if self.reach is not None:
            _penalize_jumps(self._unflatten(points), self.reach[rows], values, gradient)
        gradient[:, :: gradient.shape[1] - 1] = 0
        return values, gradient.flatten(1)

    def preconditioner(self, rows: Tensor, points: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the inverse of the Hessian with the metric frozen along the paths `points`."""
        inverses = _inverse_matrices(self.metric, self._unflatten(points))
        return self._solver(_Springs.of(inverses, self.paths.shape[1] - 1))

    def _solver(self, springs: _Springs) -> Callable[[Tensor, Tensor], Tensor]:
        n_nodes, stiffness = self.paths.shape[1], springs.stiffness
        if stiffness.shape[-1] == 1 and n_nodes <= _FEW_NODES:
            # All coordinates respond alike, so one small matrix replaces the running sums.
            units = torch.eye(n_nodes, dtype=stiffness.dtype, device=stiffness.device)
            responses = springs.moves(*springs.load(units.expand(len(stiffness), -1, -1)))
            return lambda subset, forces: responses[subset].bmm(self._unflatten(forces)).flatten(1)

        def solve(subset: Tensor, forces: Tensor) -> Tensor:
            own = springs
            if len(subset) < len(stiffness):
                own = _Springs(springs.compliance[subset], stiffness[subset])
            return own.moves(*own.load(self._unflatten(forces))).flatten(1)

        return solve

    def _descend(self, paths: Tensor, limits: Limits) -> Minimum:
        found = minimize(self, self._flatten(paths), limits, self._solver(self.springs))
        return dataclasses.replace(found, points=self._unflatten(found.points))

    def _may_be_symmetric(self, paths: Tensor) -> Tensor:
        """Mark the paths that a reflection or rotation might map onto themselves.

        Average such a path with its reverse. The result lies, with the chord, in a subspace. A few
        nodes can only rule that out in a few dimensions.
        """
        if paths.shape[2] > paths.shape[1] // 2:
            return torch.ones_like(paths[:, 0, 0], dtype=torch.bool)
        folded, chords = (paths + paths.flip(1)) / 2, paths[:, -1:] - paths[:, :1]
        swerves = torch.linalg.svdvals(torch.cat([chords, folded - folded[:, :1]], 1).cpu())
        return from_host(swerves[:, -1] < _SWERVE * swerves[:, 0], paths.device)

    def _bend(self, energies: Tensor) -> Tensor:
        """Return an arch for each path, which puts the same energy into each coordinate."""
        dim, times = self.paths.shape[2], even_times(self.paths)[..., None]
        noise = from_host(torch.from_numpy(np.random.default_rng(0).normal(size=dim)), times.device)
        # An arch ``v t (1 - t)`` has the energy |v|^2 / 3, and the stiffness is twice the metric.
        sizes = 6 * _BEND * energies[:, None] / self.springs.stiffness.diagonal(0, 1, 2)
        return (sizes.sqrt() * (noise / noise.norm()).to(times))[:, None] * self._arch(times)

    def _arch(self, times: Tensor) -> Tensor:
        return times * (1 - times)

    def _flatten(self, paths: Tensor) -> Tensor:
        return paths.flatten(1)

    def _unflatten(self, points: Tensor) -> Tensor:
        return points.view(-1, *self.paths.shape[1:])


class KinkedEnergy(PathEnergy):
    """The same for paths that cross kinks all along.

    There the metric at one point says little about the next. So all springs of a path share the
    mean of its matrices, which is damped so much that a new one would gain nothing.
    """

    def __init__(
        self, metric: Metric, paths: Tensor, inverses: Tensor | None = None, spaced: bool = False
    ) -> None:
        # What is left to gain on a refined path lies in its wiggles, which kinks make stiffer.
        compliance = paths.new_full((len(paths), 1, 1, 1), 0.5 if spaced else 1.0)
        super().__init__(metric, paths, compliance, spaced)
        if inverses is None:
            damping = min(_MAX_KINKED_DAMPING, _KINKED_DAMPING * paths.shape[2])
            inverses = _damped_inverse(_matrices(metric, paths).mean(1, keepdim=True), damping)
        self.inverses = inverses

    def preconditioner(self, rows: Tensor, points: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
        """Return the first preconditioner again."""
        solve = self._solver(self.springs)
        return lambda subset, forces: solve(rows[subset], forces)

    def _solver(self, springs: _Springs) -> Callable[[Tensor, Tensor], Tensor]:
        along_path = super()._solver(springs)

        def solve(rows: Tensor, forces: Tensor) -> Tensor:
            own = self.inverses if len(rows) == len(self.inverses) else self.inverses[rows]
            return along_path(rows, self._unflatten(forces).bmm(own[:, 0]).flatten(1))

        return solve


class StarEnergy(PathEnergy):
    """The weighted energy of paths from one free centre to fixed ends: a single problem.

    Each path holds a copy of the centre, and the preconditioner moves all copies alike.
    """

    def __init__(self, metric: Metric, paths: Tensor, weights: Tensor) -> None:
        super().__init__(metric, paths)
        self.weights = weights[:, None, None]

    def evaluate(self, rows: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the energy, and its gradient at the centre and the inner nodes."""
        values, gradient = energy(self.metric, self._unflatten(points), guarded=True)
        gradient[:, -1] = 0
        return values @ self.weights[:, 0], self._flatten(gradient * self.weights)

    def _solver(self, springs: _Springs) -> Callable[[Tensor, Tensor], Tensor]:
        compliance = _inverse((self.weights * springs.stiffness).sum(0))

        def solve(subset: Tensor, vectors: Tensor) -> Tensor:
            forces = self._unflatten(vectors)
            stretches, pull = springs.load(forces / self.weights)
            shift = _times(-(self.weights * pull).sum(0), compliance)
            pull = pull + _times(shift, springs.stiffness)
            return self._flatten(springs.moves(stretches, pull, shift))

        return solve

    def _may_be_symmetric(self, paths: Tensor) -> Tensor:
        """Mark the star in any case, since a symmetry may exchange its paths."""
        return paths.new_ones(1, dtype=torch.bool)

    def _bend(self, energies: Tensor) -> Tensor:
        """Return half an arch for each path, with its top at the centre."""
        return super()._bend(energies).mean(0)

    def _arch(self, times: Tensor) -> Tensor:
        return (1 - times.square()) / 2

    def _flatten(self, paths: Tensor) -> Tensor:
        return paths.reshape(1, -1)
