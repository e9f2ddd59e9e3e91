"""The Fisher metric on flattened clouds, as the solvers see it."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.matching import match_rows
from pointcloud_manifold.fisher.placement import transform
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunk_size, chunks

#: Temporary numbers for each point of a cloud in an evaluation of the metric.
_ENTRIES_PER_POINT = 32
#: The quadrature's tolerance for shots and short paths, whose forces amplify the lattice's error.
_SHOT_RTOL = 1e-3
#: A path is short if no point moves by more bandwidths than this; its tolerance is the second.
_SHORT, _SHORT_RTOL = 1.5, 2e-3
#: A path is vast if a point moves by more bandwidths than this relative to the cloud's centroid,
#: and the overlap of kernels at its ends takes less than the second figure off its squared length.
_VAST, _OVERLAP = 256, 5e-3
#: A step of more bandwidths than this can skip an encounter of two points.
_LONG_STEP = 16
#: Two points have an encounter if they pass within this many bandwidths.
_ENCOUNTER = 8
#: The midpoint rule errs by about this times the fourth power of a move in bandwidths.
_GUARD = 1 / 48


@dataclass(frozen=True)
class CloudMetric:
    """The metric on points ``(B, n D)``, which are clouds of `shape` ``(n, D)``.

    It implements `solvers.protocol.SmoothMetric`. The fields after `landmarks` are set by
    `suited_to` and `suited_to_shots`.
    """

    form: FisherForm
    shape: tuple[int, int]
    scale: float = 1.0
    #: Whether row i of one cloud always joins row i of another.
    landmarks: bool = False
    #: Whether paths are so long that points can pass each other.
    far: bool = False
    #: Whether they are nearly straight, and too long to be cut into steps below a bandwidth.
    vast: bool = False
    #: Whether one step may move a point by many bandwidths.
    long_steps: bool = False
    rtol: float = 1e-2

    @property
    def batch_size(self) -> int:
        """The number of clouds to evaluate at once."""
        return max(8, chunk_size(_ENTRIES_PER_POINT * self.shape[0]))

    @property
    def max_eigenvalue(self) -> float:
        """The upper bound ``scale / (n sigma^2)`` of the metric's eigenvalues."""
        return self.scale / (self.shape[0] * self.sigma**2)

    @functools.cached_property
    def sigma(self) -> float:
        """The least distance over which the metric changes."""
        return self.form.sigma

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

    def operator(self, points: Tensor, n_products: int) -> Callable[[Tensor], Tensor]:
        """Return `apply` at these points, prepared for about `n_products` calls."""
        product = self.form.operator(points.reshape(-1, *self.shape), n_products)
        return lambda vectors: self._scaled(product(vectors.reshape(-1, *self.shape)).flatten(1))

    def matrix(self, points: Tensor) -> Tensor:
        """Return ``H``, of shape ``(B, n D, n D)``."""
        return self._scaled(self.form.matrix(points.reshape(-1, *self.shape)))

    def segments(self, paths: Tensor, guarded: bool = False) -> Tensor:
        """Return the squared lengths ``(B, T)`` of the segments of `paths` ``(B, T + 1, n D)``."""
        steps = paths.diff(dim=1)
        clouds = torch.add(paths[:, :-1], steps, alpha=0.5).view(-1, *self.shape)
        moves = steps.view(-1, 1, *self.shape)
        # The tolerance of far paths is wide, and float32 is twice as fast.
        squares = self.form.gram(clouds, moves.float() if self.far else moves).flatten().to(paths)
        if self.long_steps:
            # If the kernels of a long step do not overlap, the gradient with respect to its place
            # is only the lattice's error, magnified. Take the gradient of separate points.
            alone = self._squared_moves(steps).mean(1)
            flat = (alone > _LONG_STEP**2) & ((squares - alone).abs() <= _OVERLAP * alone)
            squares = (squares.detach() + (alone - alone.detach())).where(flat, squares)
        if guarded and self.far:
            penalty = self._squared_moves(steps, relative=True).square().mean(1)
            squares = squares.add(penalty, alpha=_GUARD)
            if self.vast:  # No segment is longer than if all its points stood alone.
                squares = squares.minimum(alone)
        return self._scaled(squares.view(len(paths), -1))

    def time_to_encounter(self, points: Tensor, velocities: Tensor) -> Tensor:
        """Return the times ``(B, 1)`` to or since the nearest encounter of two fast points.

        They include the time in which those two move by a bandwidth against each other.
        """
        times = torch.full_like(points[:, :1], torch.inf)
        if not self.long_steps:
            return times
        places, paces = self._in_bandwidths(points), self._in_bandwidths(velocities)
        for some in chunks(self.shape[0], points.numel(), points.device, in_cache=True):
            gaps, rates = (x[:, some, None] - x[:, None, some.start :] for x in (places, paces))
            speeds = rates.norm(dim=3)
            closest = -torch.linalg.vecdot(gaps, rates) / speeds.square()
            meet = gaps.addcmul_(closest[..., None], rates).norm(dim=3) < _ENCOUNTER
            each = (closest.abs() + 1 / speeds).where(meet, torch.inf)
            times = times.minimum(each.flatten(1).amin(1, keepdim=True))
        fast = self._squared_moves(velocities, relative=True).amax(1, keepdim=True) > _LONG_STEP**2
        return times.where(fast, torch.inf)

    def moments(self, points: Tensor) -> Tensor:
        """Return each cloud's second moments about its centroid, ``(B, D D)``."""
        centred = self._in_bandwidths(points, relative=True)
        return (centred.mT @ centred).flatten(1)

    def rough_matrix(self, points: Tensor) -> Tensor:
        """Return `max_eigenvalue`, as matrices of size one."""
        return points.new_full((len(points), 1, 1), self.max_eigenvalue)

    def match(self, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Return the orders of both clouds' coordinates that pair their rows optimally."""
        n_points, dim = self.shape
        rows = np.tile(np.arange(n_points), (len(starts), 2, 1))
        if not self.landmarks:
            pairs = torch.stack([starts, ends], 1).unflatten(2, self.shape).detach().cpu().numpy()
            for orders, (a, b) in zip(rows, pairs, strict=True):
                orders[:] = match_rows(a, b, self.form.frame.detach().cpu().numpy())
        columns = torch.from_numpy(rows[..., None] * dim + np.arange(dim)).flatten(2)
        first, second = dispatch.from_host(columns, starts.device).unbind(1)
        return first, second

    def suited_to(self, starts: Tensor, ends: Tensor) -> list[tuple[Tensor, "CloudMetric"]]:
        """Split pairs by how far their points move. Short paths are cheap to solve precisely."""
        self._check_has_geodesics()
        chords, far = ends - starts, dataclasses.replace(self, far=True)
        moves = self._squared_moves(chords)
        short, long = moves.amax(1) <= _SHORT**2, moves.amax(1) > (4 * _LONG_STEP) ** 2
        vast = self._squared_moves(chords, relative=True).amax(1) > _VAST**2
        for points in (starts, ends) if vast.any() else ():
            squares = self.gram(points, chords[:, None]).flatten()
            vast &= squares >= (1 - _OVERLAP) * self.scale * moves.mean(1)
        return [
            (short, dataclasses.replace(self.fixed(_SHOT_RTOL), rtol=_SHORT_RTOL)),
            (~short & ~long, far),
            (long & ~vast, dataclasses.replace(far, long_steps=True)),
            (vast, dataclasses.replace(far, long_steps=True, vast=True)),
        ]

    def suited_to_shots(
        self, starts: Tensor, vectors: Tensor
    ) -> list[tuple[Tensor, "CloudMetric"]]:
        """Split shots by whether a point moves by many bandwidths."""
        self._check_has_geodesics()
        long, fixed = self._squared_moves(vectors).amax(1) > _LONG_STEP**2, self.fixed(_SHOT_RTOL)
        return [(~long, fixed), (long, dataclasses.replace(fixed, long_steps=True))]

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.scale == 1 else values * self.scale

    def _check_has_geodesics(self) -> None:
        if self.form.quadrature == "points":
            raise ValueError(
                "geodesics between clouds need quadrature='integral', got 'points', under which "
                "most motions have no length"
            )

    def _in_bandwidths(self, flat: Tensor, relative: bool = False) -> Tensor:
        """Return `flat` ``(..., n D)`` as rows ``(B, n, D)``, less their mean if `relative`."""
        rows = flat.reshape(-1, *self.shape)
        return transform(rows - rows.mean(1, keepdim=True) if relative else rows, self.form.frame)

    def _squared_moves(self, moves: Tensor, relative: bool = False) -> Tensor:
        """Return each point's squared move ``(B, n)``, in bandwidths."""
        return self._in_bandwidths(moves, relative).square().sum(2)
