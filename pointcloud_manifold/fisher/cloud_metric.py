"""The Fisher metric on flattened clouds, as the solvers see it."""

import dataclasses
import functools
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.matching import match_rows
from pointcloud_manifold.ops.linalg import conjugate_gradients
from pointcloud_manifold.ops.runtime import dispatch

#: Points that are evaluated at once.
_POINTS_AT_ONCE = 2**17
#: A system is solved to this relative residual.
_RESIDUAL = 1e-6
#: Systems up to the first size are factorized at once; up to the second, if iterating is too slow.
_SMALL, _MEDIUM = 200, 6144
_MAX_ITERATIONS = 20_000
#: Forming and factorizing a matrix costs up to about this many products.
_MATRIX_COST = 200
#: Entries of the matrices that are factorized at once.
_MATRIX_ENTRIES = 2**24
#: The quadrature of shots and short paths, whose forces amplify a lattice's ripple.
_SHOT_RTOL = 1e-3
#: A path is short if no point moves by more bandwidths than this, beside the cloud's mean move.
_SHORT = 1.5
_SHORT_RTOL = 2e-3
#: A path is vast if a point moves by more than this, and kernels at its ends overlap by less.
_VAST, _OVERLAP = 256, 5e-3
#: A move of more bandwidths than this can skip a meeting of two points. If its kernels do not
#: overlap, the forces on it are only the lattice's ripple.
_UNRESOLVED = 16
#: Points meet if they pass within this many bandwidths. So many pairs are looked at together.
_MEETING, _PAIRS_AT_ONCE = 8, 2**18
#: The midpoint rule errs by about this times the fourth power of a move in bandwidths.
_GUARD = 1 / 48
#: Solvers keep some vectors in float32.
_MAX_SIGMA = 1e20


@dataclass(frozen=True)
class CloudMetric:
    """The metric on points ``(B, n D)``, which are clouds of `shape` ``(n, D)``."""

    form: FisherForm
    shape: tuple[int, int]
    scale: float = 1.0
    #: Whether paths are so long that points can pass each other.
    far: bool = False
    #: Whether they are vast: all but straight, and too long for steps below a bandwidth.
    capped: bool = False
    rtol: float = 1e-2

    @property
    def batch_size(self) -> int:
        """The number of clouds to evaluate at once."""
        return max(8, _POINTS_AT_ONCE // self.shape[0])

    @property
    def max_eigenvalue(self) -> float:
        """The upper bound ``scale / (n sigma^2)`` of the metric's eigenvalues."""
        return self.scale / (self.shape[0] * self.sigma**2)

    @functools.cached_property
    def sigma(self) -> float:
        """The least distance over which the metric changes."""
        sigma = self.form.sigma
        if not 1 / _MAX_SIGMA < sigma < _MAX_SIGMA:
            raise ValueError(
                f"bandwidth must lie between {1 / _MAX_SIGMA:g} and {_MAX_SIGMA:g} for the "
                f"solvers, got {sigma:g}: change the clouds' unit"
            )
        return sigma

    def fixed(self, rtol: float = 1.0, strict: bool = False) -> "CloudMetric":
        """Return the metric on one quadrature for all directions, at least as tight as `rtol`."""
        return dataclasses.replace(self, form=self.form.fixed(rtol, strict))

    def gram(self, points: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products ``(B, m, m)`` of `vectors` ``(B, m, n D)``."""
        fields = vectors.reshape(*vectors.shape[:2], *self.shape)
        return self._scaled(self.form.gram(points.reshape(-1, *self.shape), fields))

    def apply(self, points: Tensor, vectors: Tensor) -> Tensor:
        """Return ``H v`` for one vector ``(B, n D)`` at each point."""
        fields = vectors.reshape(-1, 1, *self.shape)
        return self._scaled(self.form.apply(points.reshape(-1, *self.shape), fields).flatten(1))

    def matrix(self, points: Tensor) -> Tensor:
        """Return ``H``, of shape ``(B, n D, n D)``."""
        return self._scaled(self.form.matrix(points.reshape(-1, *self.shape)))

    @torch.no_grad()
    def solve(self, points: Tensor, covectors: Tensor, guess: Tensor, damping: float) -> Tensor:
        """Return v with ``H v + damping ceiling (v - guess) = covectors``."""
        metric, size, shift = self.fixed(), points.shape[1], damping * self.max_eigenvalue
        if size <= _SMALL and len(points) * size**2 <= _MATRIX_ENTRIES:
            matrix = metric.matrix(points)
            matrix.diagonal(0, 1, 2).add_(shift)
            return torch.linalg.solve(matrix, covectors.add(guess, alpha=shift))
        targets = covectors - metric.apply(points, guess)
        budget = min(size // 6, _MATRIX_COST) if size <= _MEDIUM else _MAX_ITERATIONS
        steps, rows = conjugate_gradients(
            lambda rows, x: metric.apply(points[rows], x) + shift * x,
            targets,
            _RESIDUAL * torch.maximum(covectors.norm(dim=1), targets.norm(dim=1)),
            0 if size <= _SMALL else budget,
        )
        if size > _MEDIUM and len(rows):
            raise ValueError(
                f"the metric is too near singular to invert for {self.shape[0]} points: "
                "expected a smaller bandwidth, or fewer points"
            )
        for some in rows.split(max(1, _MATRIX_ENTRIES // size**2)) if len(rows) else ():
            matrix = metric.matrix(points[some])
            matrix.diagonal(0, 1, 2).add_(shift)
            steps[some] = torch.linalg.solve(matrix, targets[some])
        return guess + steps

    def segments(self, paths: Tensor, guarded: bool = False) -> Tensor:
        """Return the squared lengths ``(B, T)`` of the segments of `paths` ``(B, T + 1, n D)``."""
        steps = paths.diff(dim=1)
        clouds = torch.add(paths[:, :-1], steps, alpha=0.5).view(-1, *self.shape)
        moves = steps.view(-1, 1, *self.shape)
        # The tolerance of far paths is wide, and float32 is twice as fast.
        squares = self.form.gram(clouds, moves.float() if self.far else moves).flatten().to(paths)
        if paths.requires_grad and float(steps.detach().abs().max()) > _UNRESOLVED * self.sigma:
            alone = self._alone(moves)
            flat = (alone > _UNRESOLVED**2) & ((squares - alone).abs() <= _OVERLAP * alone)
            squares = (squares.detach() + (alone - alone.detach())).where(flat, squares)
        if guarded and self.far:
            squares = squares + _GUARD * self._squared_moves(moves[:, 0]).square().mean(1)
            if self.capped:  # No segment is longer than if all its points stood alone.
                squares = squares.minimum(self._alone(moves))
        return self._scaled(squares.view(len(paths), -1))

    def time_to_encounter(self, points: Tensor, velocities: Tensor) -> Tensor:
        """Return the times ``(B, 1)`` to or since the nearest meeting of two fast points.

        They include the time in which those two move by a bandwidth against each other.
        """
        times, frame = torch.full_like(points[:, :1], torch.inf), self.form.frame.to(points)
        clouds, fields = (x.unflatten(1, self.shape) for x in (points, velocities))
        size = max(1, _PAIRS_AT_ONCE // self.shape[0])
        for row in (self._squared_moves(fields).amax(1) > _UNRESOLVED**2).nonzero()[:, 0]:
            places, paces = clouds[row] @ frame, fields[row] @ frame
            for start in range(0, len(places), size):
                gaps, rates = (x[start : start + size, None] - x[start:] for x in (places, paces))
                speeds = rates.norm(dim=2)
                closest = -torch.linalg.vecdot(gaps, rates) / speeds.square()
                meet = gaps.addcmul_(closest[..., None], rates).norm(dim=2) < _MEETING
                least = (closest.abs() + 1 / speeds).where(meet, torch.inf).min()
                times[row] = times[row].minimum(least)
        return times

    ceiling, leeway = max_eigenvalue, time_to_encounter

    def held(self) -> AbstractContextManager[None]:
        """Return the context in which to differentiate `segments`."""
        return dispatch.no_autocast()

    def rough_matrix(self, points: Tensor) -> Tensor:
        """Return the ceiling, as matrices of size one."""
        return points.new_full((len(points), 1, 1), self.max_eigenvalue)

    def match(self, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Return the orders of both clouds' coordinates that pair their rows optimally."""
        n_points, dim = self.shape
        clouds = (x.detach().cpu().numpy().reshape(-1, *self.shape) for x in (starts, ends))
        frame = self.form.frame.detach().numpy()
        rows = np.array([match_rows(a, b, frame) for a, b in zip(*clouds, strict=True)], np.int64)
        orders = (rows[..., None] * dim + np.arange(dim)).reshape(len(starts), 2, n_points * dim)
        first, second = torch.from_numpy(orders).to(starts.device).unbind(1)
        return first, second

    def suited_to(self, starts: Tensor, ends: Tensor) -> list[tuple[Tensor, "CloudMetric"]]:
        """Split pairs into long paths, and short ones, which are cheap to solve precisely."""
        self._check_has_geodesics()
        moves = self._squared_moves((ends - starts).unflatten(1, self.shape)).amax(1)
        short, vast = moves <= _SHORT**2, moves > _VAST**2
        for points in (starts, ends) if vast.any() else ():
            chords = (ends - starts)[:, None]
            alone = self.scale * self._alone(chords.unflatten(2, self.shape))
            vast &= self.gram(points, chords).flatten() >= (1 - _OVERLAP) * alone
        return [
            (short, dataclasses.replace(self.fixed(_SHOT_RTOL), rtol=_SHORT_RTOL)),
            (~short & ~vast, dataclasses.replace(self, far=True)),
            (vast, dataclasses.replace(self, far=True, capped=True)),
        ]

    def suited_to_shots(
        self, starts: Tensor, vectors: Tensor
    ) -> list[tuple[Tensor, "CloudMetric"]]:
        """Return one variant for all shots."""
        self._check_has_geodesics()
        return [(starts.new_ones(len(starts), dtype=torch.bool), self.fixed(_SHOT_RTOL))]

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.scale == 1 else values * self.scale

    def _check_has_geodesics(self) -> None:
        _ = self.sigma  # It refuses a bandwidth that is out of range.
        if self.form.quadrature == "points":
            raise ValueError(
                "geodesics between clouds need quadrature='integral', got 'points', under which "
                "most motions have no length"
            )

    def _alone(self, moves: Tensor) -> Tensor:
        """Return the mean squares ``(B,)`` of `moves` ``(B, 1, n, D)``, in bandwidths."""
        return (moves @ self.form.frame.to(moves)).square().sum(3).mean((1, 2))

    def _squared_moves(self, moves: Tensor) -> Tensor:
        """Return each point's squared move ``(B, n)`` in bandwidths, beside the mean move."""
        return ((moves - moves.mean(1, keepdim=True)) @ self.form.frame.to(moves)).square().sum(2)
