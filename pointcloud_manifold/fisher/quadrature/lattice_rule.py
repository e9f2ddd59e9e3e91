"""The trapezoid rule on a lattice, for D <= 3, and how fine it must be for a given tolerance.

The rule has two errors. *Aliasing* comes from the spacing. It is worst for two points about four
bandwidths apart along an axis of the lattice, where it is below
``exp(3.1 - 6.9 spacing ** (-2 / 3))`` of the value. *Truncation* comes from cutting the kernels off
at a distance ``reach``, and is about ``0.8 reach exp(-reach ** 2 / 2)`` of the upper bound
``|V| ** 2 / n``.

The CPU starts on a cheap lattice, and integrates a cloud again if the result calls for it:

* A motion that hardly changes the density has a value far below the upper bound. It needs a finer
  and wider lattice, of a higher *level*.
* In three dimensions the aliasing at different places cancels, so large clouds start on a *coarse*
  lattice. It may not cancel if the integrand is concentrated in a few places, or if the points are
  aligned with the lattice. Then the error is measured by moving the cloud half a cell, which
  reverses its sign. A cloud whose value changes is integrated on a fine lattice.

The sparse matrix that serves many directions at once cannot tell whether aliasing cancels, so a
rule that refines takes it on a fine lattice.

Other devices would have to wait for the result to decide that, so they take one fine lattice.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold._validation import check_positive
from pointcloud_manifold.ops import lattice
from pointcloud_manifold.ops.runtime import dispatch

DEFAULT_RTOL = 5e-3
MIN_RTOL = 1e-8
#: Level ``j`` is accurate for values down to ``SHARES[j]`` of their upper bound.
SHARES = 0.02 / 10.0 ** np.arange(9)
#: Clouds of this many points start on the coarse lattice.
_MANY_POINTS = 128
#: Its worst aliasing is this many times `rtol`.
_CANCELLATION = 8.4
#: Aliasing cancels if the integrand fills this many cubic bandwidths, as 12 lone points do.
_MIN_VOLUME = 700
#: A motion is local if its integrand fills under this share of the density's volume, and under
#: `_MIN_VOLUME` divided by it. The points that it moves may be aligned even if the cloud is not.
_LOCAL = 0.3
#: The shifts, in cells, that measure the error. The first misses pairs along the diagonal of a
#: cell's face. Those only matter in a local motion, or in one that fills less than this volume.
_SHIFTS, _PAIR_VOLUME = ((0.5, 0.5, 0.5), (0.5, 0.25, 0.0)), 160
#: A shift may change a value by this share of `rtol`.
_MAX_CHANGE = 0.25
_COARSEST = lattice.Grid(spacing=1.15, window=8)
_MAX_WINDOW = 120


def check_rtol(rtol: float) -> float:
    """Return `rtol` as a float, if it is one that the rules can meet."""
    if not MIN_RTOL <= check_positive(rtol, "rtol") < 1:
        raise ValueError(f"rtol must be at least {MIN_RTOL} and below 1, got {rtol!r}")
    return float(rtol)


def choose_grid(rtol: float, coarse: bool, level: int) -> lattice.Grid:
    """Return the cheapest lattice that meets `rtol` at `level`."""
    aliasing = rtol * (_CANCELLATION if coarse else 0.5) / 10 ** (level / 2)
    return grid_for(aliasing, rtol * (1.0 if coarse else 0.5) * float(SHARES[level]))


def device_grid(rtol: float, dim: int, wide: bool = False) -> lattice.Grid:
    """Return the one lattice for all clouds and motions, on devices other than the CPU.

    Small values suffer far more from truncation than from aliasing, so the window is wide, and in
    three dimensions the spacing only just meets `rtol`. There a still wider window is costly, and
    must be asked for. At the default `rtol`, the windows just fill the blocks of Triton's kernel.
    """
    aliasing = 0.9 if dim == 3 else 0.07
    return grid_for(aliasing * rtol, (1e-11 if wide or dim < 3 else 1e-5) * rtol)


@functools.lru_cache(maxsize=256)
def grid_for(aliasing: float, truncation: float) -> lattice.Grid:
    """Return the cheapest lattice whose two errors are at most those given."""
    reach = 5.0
    for _ in range(4):
        reach = math.sqrt(2 * math.log(0.8 * reach / truncation))
    spacing = min(_COARSEST.spacing, (6.9 / (3.1 - math.log(min(aliasing, 1.0)))) ** 1.5)
    spacing = max(spacing, 2 * reach / _MAX_WINDOW)
    return lattice.Grid(spacing, min(_MAX_WINDOW, max(8, math.ceil(2 * reach / spacing))))


def starts_coarse(n_points: int, dim: int) -> bool:
    """Whether clouds of this shape are first integrated on a coarse lattice."""
    return dim == 3 and n_points >= _MANY_POINTS


def aliasing_cancels(
    cloud: Tensor,
    grid: lattice.Grid,
    counts: NDArray,
    checked: NDArray,
    agrees: Callable[[Tensor, NDArray, float], NDArray],
) -> NDArray:
    """Return which clouds may stay on a coarse `grid`. Only those that are `checked` can fail.

    `counts` ``(B, 2)`` says over how many nodes the density and the integrand are spread.
    ``agrees(moved, rows, change)`` integrates the `moved` clouds of those `rows`, and says which
    results have changed by at most ``change * rtol``.
    """
    density, integrand = counts.T * grid.spacing**3
    local = integrand < np.minimum(_LOCAL * density, _MIN_VOLUME / _LOCAL)
    aligned = lattice.is_aligned(cloud, grid.spacing)
    suspects = local | aligned | (integrand < _MIN_VOLUME), local | (integrand < _PAIR_VOLUME)
    stays = np.ones(len(cloud), bool)
    for shift, suspect in zip(_SHIFTS, suspects, strict=True):
        if len(rows := np.flatnonzero(suspect & stays & checked)):
            moved = cloud[rows] + cloud.new_tensor(shift) * grid.spacing
            stays[rows] = agrees(moved, rows, _MAX_CHANGE)
    return stays


def refine_until_accurate(
    attempt: Callable[..., tuple[Tensor, NDArray]], setting: tuple[int, ...], *batch: Tensor
) -> Tensor:
    """Return the values of ``attempt(setting, *batch)``, each at the setting that it needs.

    `attempt` returns values for a batch, and the setting ``(B, k)`` that each of them needs.
    """
    values, needed = attempt(setting, *batch)
    for other in sorted(set(map(tuple, needed[(needed != setting).any(1)].tolist()))):
        rows = torch.as_tensor(np.flatnonzero((needed == other).all(1)), device=values.device)
        again = refine_until_accurate(attempt, other, *(x[rows] for x in batch))
        values = again if len(rows) == len(values) else values.index_copy(0, rows, again.to(values))
    return values


@dataclass(frozen=True)
class LatticeRule:
    """The integral for clouds ``(B, n, D)`` and directions ``(B, m, n, D)``, at unit bandwidth."""

    rtol: float
    #: Whether the lattice may depend on the directions.
    refine: bool = True
    #: Whether aliasing may be left to cancel among many points.
    cancels: bool = True
    #: Whether devices other than the CPU take one lattice instead of refining.
    _never_waits: ClassVar = True
    #: Whether the kernel has a `lattice.SparseMatrix`.
    _has_matrix: ClassVar = True

    def gram(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products ``(B, m, m)`` of the m directions."""
        rule = self
        if self._sparse_pays(vectors.shape[1], cloud, vectors):
            rule = _SparseRule(self.rtol, self.refine, self.cancels and not self.refine)
        return rule._integrate(cloud, vectors, gram=True)

    def apply(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """Return ``H v`` for each direction, of shape ``(B, m, n, D)``."""
        return self._integrate(cloud, vectors, gram=False)

    def operator(
        self, cloud: Tensor, frame: Tensor, n_products: int
    ) -> Callable[[Tensor], Tensor] | None:
        """Return ``v -> H v`` for fields ``(B, n, D)`` as in `matrix`, if that beats `apply`."""
        if self.refine or not self._sparse_pays(n_products, cloud, frame):
            return None
        return lattice.SparseMatrix(cloud, self._matrix_grid(cloud), frame).apply

    def matrix(self, cloud: Tensor, frame: Tensor, dtype: torch.dtype) -> Tensor:
        """Return ``H``, for directions whose rows `frame` multiplies."""
        if self._sparse_pays(cloud[0].numel(), cloud, frame):
            return lattice.SparseMatrix(cloud, self._matrix_grid(cloud), frame).dense(dtype)
        return lattice.matrix(cloud, self._matrix_grid(cloud), frame, dtype)

    def _matrix_grid(self, cloud: Tensor) -> lattice.Grid:
        """Return one lattice for all entries, which keeps H semi-definite.

        It is that of `apply` if the rule does not refine, and else one that is accurate for the
        motions of single points.
        """
        return choose_grid(self.rtol, self._starts_coarse(cloud) and not self.refine, 0)

    def _sparse_pays(self, n_products: int, cloud: Tensor, *others: Tensor) -> bool:
        if not (
            n_products > 1 and self._has_matrix and lattice.SparseMatrix.serves(cloud, *others)
        ):
            return False
        otherwise = choose_grid(self.rtol, self._starts_coarse(cloud), 0)
        return lattice.SparseMatrix.pays(n_products, cloud, self._matrix_grid(cloud), otherwise)

    def _starts_coarse(self, cloud: Tensor) -> bool:
        return self.cancels and starts_coarse(*cloud.shape[1:])

    def _integrate(self, cloud: Tensor, vectors: Tensor, gram: bool) -> Tensor:
        if self.refine and self._never_waits and not dispatch.may_wait(cloud):
            grid = device_grid(self.rtol, cloud.shape[2])
            return (lattice.gram if gram else lattice.apply)(cloud, vectors, grid)[0]
        first = self._starts_coarse(cloud), 0
        if not self.refine:
            return self._evaluate(cloud, vectors, gram, *first)[0]
        return refine_until_accurate(functools.partial(self._attempt, gram), first, cloud, vectors)

    def _evaluate(
        self, cloud: Tensor, vectors: Tensor, gram: bool, coarse: bool, level: int
    ) -> tuple[Tensor, ...]:
        grid = choose_grid(self.rtol, coarse, level)
        return (lattice.gram if gram else lattice.apply)(cloud, vectors, grid)

    def _attempt(
        self, gram: bool, setting: Any, cloud: Tensor, vectors: Tensor
    ) -> tuple[Tensor, NDArray]:
        """Return the values, and for each cloud whether it may stay coarse and its level."""
        coarse, level = setting
        values, *nodes = self._evaluate(cloud, vectors, gram, coarse, level)
        result, cloud, vectors = values.detach(), cloud.detach(), vectors.detach()
        squares = (
            (result.diagonal(0, 1, 2) if gram else (result * vectors).sum((2, 3))).cpu().numpy()
        )
        norms = torch.linalg.vector_norm(vectors, dim=(2, 3)).cpu().double().numpy()
        thresholds = (norms * norms / cloud.shape[1])[..., None] * SHARES[:-1]
        needed = np.maximum(level, (squares[..., None] < thresholds).sum(2).max(1))
        stays = np.full(len(cloud), bool(coarse))
        if coarse:
            grid = choose_grid(self.rtol, True, level)
            counts = np.where(norms[..., None] > 0, nodes[0].detach().numpy(), np.inf).min(1)

            def agrees(moved: Tensor, rows: NDArray, change: float) -> NDArray:
                again = lattice.gram(moved, vectors[rows], grid)[0].diagonal(0, 1, 2).numpy()
                return np.all(np.isclose(again, squares[rows], change * self.rtol, 0), axis=1)

            stays = aliasing_cancels(cloud, grid, counts, needed == level, agrees)
        return values, np.stack([stays, needed], 1)


class _SparseRule(LatticeRule):
    """The same inner products, from the sparse matrix."""

    def _evaluate(
        self, cloud: Tensor, vectors: Tensor, gram: bool, coarse: bool, level: int
    ) -> tuple[Tensor, ...]:
        return (lattice.SparseMatrix(cloud, choose_grid(self.rtol, coarse, level)).gram(vectors),)
