"""The trapezoid rule on a lattice, for D <= 3: how fine it must be for a given tolerance.

It has two errors. *Aliasing* is worst for two points about four bandwidths apart along an axis
of the lattice, where it is below ``exp(3.1 - 6.9 spacing ** (-2 / 3))`` of the value.
*Truncation* of the kernels at ``reach`` is about ``0.8 reach exp(-reach ** 2 / 2)`` of the upper
bound ``|V| ** 2 / n``. Motions that hardly change the density have a value far below that bound,
so a cloud with such a direction is integrated again, on a finer and wider lattice.

In three dimensions few pairs lie along an axis, and the aliasing at different places cancels, so
large clouds start on a coarse lattice. That is in doubt if the integrand turns out to fill only a
few places, or if the points keep step with the lattice. Then the error is measured: moving the
cloud by half a cell turns its sign. A cloud whose value changes is integrated on a fine lattice.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold._validation import check_positive
from pointcloud_manifold.ops import lattice

DEFAULT_RTOL = 5e-3
MIN_RTOL = 1e-8
#: Level ``j`` serves values down to ``_FIRST_SHARE / 10 ** j`` of their upper bound.
_FIRST_SHARE = 0.02
_LAST_LEVEL = 8
_SHARES = _FIRST_SHARE / 10.0 ** np.arange(_LAST_LEVEL)
#: Clouds of this many points start on the lattice whose aliasing is this many times `rtol`.
_MANY_POINTS = 128
_CANCELLATION = 8.4
#: It cancels if the integrand fills this many cubic bandwidths, as that of 12 lone points does.
_MIN_VOLUME = 700
#: A motion is local if its integrand fills under this share of the density's volume, and under
#: `_MIN_VOLUME` divided by it. Its points may keep step though the cloud's do not.
_LOCAL = 0.3
#: Shifts in cells. The first is blind to pairs along the diagonal of a cell's face, whose aliasing
#: counts only in a local motion, or in one that fills less than this.
_SHIFTS, _PAIR_VOLUME = ((0.5, 0.5, 0.5), (0.5, 0.25, 0.0)), 160
#: A shift may change a value by this share of `rtol`.
_STEADY = 0.25
_COARSEST = lattice.Grid(spacing=1.15, window=8)
_MAX_WINDOW = 120


def check_rtol(rtol: float) -> float:
    """Return `rtol` as a float, if it is one that the rules can meet."""
    if not MIN_RTOL <= check_positive(rtol, "rtol") < 1:
        raise ValueError(f"rtol must be at least {MIN_RTOL} and below 1, got {rtol!r}")
    return float(rtol)


def smallest_share(level: int) -> float:
    """Return the share of its upper bound down to which `level` serves a value."""
    return _FIRST_SHARE / 10**level


@functools.lru_cache(maxsize=256)
def choose_grid(rtol: float, cancels: bool, level: int) -> lattice.Grid:
    """Return the cheapest lattice that meets `rtol` at `level`."""
    aliasing = rtol * (_CANCELLATION if cancels else 0.5) / 10 ** (level / 2)
    truncation = rtol * (1.0 if cancels else 0.5) * smallest_share(level)
    return grid_for(aliasing, truncation)


def grid_for(aliasing: float, truncation: float) -> lattice.Grid:
    """Return the cheapest lattice whose two errors are at most those given."""
    reach = 5.0
    for _ in range(4):
        reach = math.sqrt(2 * math.log(0.8 * reach / truncation))
    spacing = min(_COARSEST.spacing, (6.9 / (3.1 - math.log(min(aliasing, 1.0)))) ** 1.5)
    spacing = max(spacing, 2 * reach / _MAX_WINDOW)
    return lattice.Grid(spacing, min(_MAX_WINDOW, max(8, math.ceil(2 * reach / spacing))))


@dataclass(frozen=True)
class LatticeRule:
    """The integral for clouds ``(B, n, D)`` and directions ``(B, m, n, D)``, at unit bandwidth."""

    rtol: float
    #: Whether the lattice may depend on the directions.
    refine: bool = True
    #: Whether aliasing may be left to cancel among many points.
    cancels: bool = True

    def gram(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products ``(B, m, m)`` of the m directions."""
        return self._integrate(cloud, vectors, gram=True)

    def apply(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """Return ``H v`` for each direction, of shape ``(B, m, n, D)``."""
        return self._integrate(cloud, vectors, gram=False)

    def matrix(self, cloud: Tensor, frame: Tensor, dtype: torch.dtype) -> Tensor:
        """Return ``H``, for directions whose rows `frame` multiplies.

        All entries share one lattice, which keeps H semi-definite: that of `apply` if the rule
        does not refine, and else one that serves the motions of single points.
        """
        grid = choose_grid(self.rtol, self._starts_coarse(cloud) and not self.refine, 0)
        return lattice.matrix(cloud, grid, frame, dtype)

    def _starts_coarse(self, cloud: Tensor) -> bool:
        return self.cancels and cloud.shape[2] == 3 and cloud.shape[1] >= _MANY_POINTS

    def _integrate(self, cloud: Tensor, vectors: Tensor, gram: bool) -> Tensor:
        """Integrate each cloud again, until its lattice suits what came out."""
        if not self.refine:
            return self._evaluate(cloud, vectors, gram, self._starts_coarse(cloud), 0).values
        result = cloud
        pending = {(0, self._starts_coarse(cloud)): np.arange(len(cloud))}
        while pending:
            level, cancels = min(pending, key=lambda key: (not key[1], key[0]))
            rows = pending.pop((level, cancels))
            values, needed, cancelled = self._attempt(
                _take(cloud, rows), _take(vectors, rows), gram, cancels, level
            )
            if len(rows) < len(cloud):
                values = result.index_copy(0, torch.as_tensor(rows, device=cloud.device), values)
            result = values
            for index in ((needed > level) | (cancelled != cancels)).nonzero()[0]:
                key = max(level, int(needed[index])), bool(cancelled[index])
                pending[key] = np.union1d(pending.get(key, rows[:0]), rows[index])
        return result

    def _attempt(
        self, cloud: Tensor, vectors: Tensor, gram: bool, cancels: bool, level: int
    ) -> tuple[Tensor, NDArray, NDArray]:
        """Return the values, the level that each cloud needs, and whether its aliasing cancels."""
        values, nodes = self._evaluate(cloud, vectors, gram, cancels, level)
        result, cloud, vectors = values.detach(), cloud.detach(), vectors.detach()
        n_clouds, m, n_points, _ = vectors.shape
        diagonal = result.diagonal(0, 1, 2) if gram else (result * vectors).sum((2, 3))
        found = [diagonal, torch.linalg.vector_norm(vectors, dim=(2, 3))]
        grid = choose_grid(self.rtol, cancels, level)
        if cancels:
            found += [nodes, lattice.keeps_step(cloud, grid.spacing)[:, None]]
        table = torch.cat(found, 1).cpu().numpy()  # One copy, as each waits for the device.
        squares, norms = table[:, :m], table[:, m : 2 * m]
        with np.errstate(over="ignore"):
            bounds = norms * norms / n_points
        needed = (squares[..., None] < bounds[..., None] * _SHARES).sum(2).max(1)
        cancelled = np.full(n_clouds, cancels)
        if cancels:
            volumes = table[:, 2 * m : -1] * grid.spacing**3
            least = np.where(norms > 0, volumes[:, 1:], np.inf).min(1)
            local = least < np.minimum(_LOCAL * volumes[:, 0], _MIN_VOLUME / _LOCAL)
            in_step = table[:, -1] > 0
            doubts = local | in_step | (least < _MIN_VOLUME), local | (least < _PAIR_VOLUME)
            for shift, doubted in zip(_SHIFTS, doubts, strict=True):
                if len(rows := np.flatnonzero(doubted & cancelled & (needed <= level))):
                    moved = _take(cloud, rows) + cloud.new_tensor(shift) * grid.spacing
                    again = lattice.gram(moved, _take(vectors, rows), grid).values
                    cancelled[rows] = np.isclose(
                        again.diagonal(0, 1, 2).cpu().numpy(), squares[rows], _STEADY * self.rtol, 0
                    ).all(1)
        return values, needed, cancelled

    def _evaluate(
        self, cloud: Tensor, vectors: Tensor, gram: bool, cancels: bool, level: int
    ) -> lattice.Integral:
        form = lattice.gram if gram else lattice.apply
        return form(cloud, vectors, choose_grid(self.rtol, cancels, level))


def _take(batch: Tensor, rows: NDArray) -> Tensor:
    return batch if len(rows) == len(batch) else batch[torch.as_tensor(rows, device=batch.device)]
