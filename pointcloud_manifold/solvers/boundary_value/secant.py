"""The default geodesic solver."""

import math
import operator
from dataclasses import dataclass

import torch
from torch import Tensor

from pointcloud_manifold._validation import check_count, check_positive
from pointcloud_manifold.solvers.boundary_value import graph
from pointcloud_manifold.solvers.boundary_value.energy import PathEnergy
from pointcloud_manifold.solvers.boundary_value.geodesic import SUBDIVISIONS, GeodesicSolver, merge
from pointcloud_manifold.solvers.lbfgs import Limits, minimize
from pointcloud_manifold.solvers.paths import measure, resample, respace
from pointcloud_manifold.solvers.protocol import Metric, PullbackMetric
from pointcloud_manifold.solvers.result import GeodesicResult, Status

_FIRST_SEGMENTS = 8
SECOND_SEGMENTS = 32
#: The share of its energy that a path on the first grid may fall short of its minimum.
_FIRST_STALL = 1e-2
#: A path crosses sharp kinks if its segments' errors are this unevenly spread (2-norm over 1-norm).
_SHARP = 0.6
#: The most coordinates of one path. The optimizer holds some thirty arrays of that size.
_MAX_COORDINATES = 2**24
_ALWAYS_ALLOWED = 128


def first_paths(metric: Metric, pairs: Tensor) -> Tensor:
    """Return a first guess of the path between each of the `pairs` ``(B, 2, dim)``."""
    if isinstance(metric, PullbackMetric) and pairs.shape[-1] in graph.LAYOUTS:
        return torch.stack([graph.graph_path(metric, a, b, _FIRST_SEGMENTS) for a, b in pairs])
    return resample(pairs, _FIRST_SEGMENTS)


def segment_limit(solver: "SecantSolver", size: int) -> int:
    """Return the most segments of paths that have `size` coordinates at each time."""
    return min(solver.max_segments, max(_ALWAYS_ALLOWED, _MAX_COORDINATES // size))


@dataclass
class _Level:
    """The paths on one time grid."""

    nodes: Tensor
    parts: Tensor  #: their finely measured pieces
    doubt: Tensor  #: the relative error that this grid may leave in their lengths
    sharp: Tensor  #: whether they were seen to cross sharp kinks
    converged: Tensor
    iterations: Tensor

    @property
    def length(self) -> Tensor:
        return self.parts.sum(1)

    def select(self, rows: Tensor) -> "_Level":
        return _Level(*(field[rows] for field in vars(self).values()))


@dataclass(frozen=True)
class SecantSolver(GeodesicSolver):
    r"""The default solver: minimize a path's discrete energy, from coarse to fine.

    .. math:: E = T \sum_t \|X_{t+1} - X_t\|^2_{(X_t + X_{t+1}) / 2},

    where :math:`X_t` is the cloud at node t. L-BFGS, preconditioned by the energy's Gauss-Newton
    matrix, finds a local minimum. In two and three dimensions it starts from a shortest path on a
    grid, otherwise from the straight line. An optimizer exploits a coarse path, so the segments
    are halved until the length holds, and the reported length is measured finer still.

    Parameters
    ----------
    rtol : float, optional
        The relative error of the length, on top of that of the metric. By default 0.002 in a latent
        space and 0.01 between clouds.
    max_iterations : int
        The most evaluations of the energy for one pair, over all refinements.
    max_segments : int
        The most segments of a path. Beyond 128, it is also held to :math:`2^{24}` coordinates.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> space = pcm.PointCloudStatisticalManifold(1, 1, bandwidth=1.0)
    >>> latent = pcm.LatentSpace(lambda z: z.sinh()[:, None], 1, space)
    >>> metric = latent.equip_with_metric(solver=pcm.solvers.SecantSolver(rtol=1e-4)).metric
    >>> round(float(metric.dist([0.0], [1.0])), 3)  # sinh(1)
    1.175
    """

    rtol: float | None = None
    max_iterations: int = 10_000
    max_segments: int = 2048

    def __post_init__(self) -> None:
        if self.rtol is not None:
            check_positive(self.rtol, "rtol")
        check_count(self.max_iterations, "max_iterations")
        check_count(self.max_segments, "max_segments", minimum=SECOND_SEGMENTS)

    def _solve(self, metric: Metric, pairs: Tensor) -> GeodesicResult:
        rows, level = torch.arange(len(pairs), device=pairs.device), self._start(metric, pairs)
        n_segments, results, rtol = SECOND_SEGMENTS, [], self.rtol or metric.rtol
        while len(rows):
            # Nodes do not slide over a kink by themselves, so they are spaced evenly anew.
            coarser = level
            level = self._relax(metric, respace(level.nodes, level.parts, n_segments), coarser)
            gain = n_segments / (coarser.nodes.shape[1] - 1) - 1
            change = (level.length / coarser.length - 1).abs().nan_to_num() / gain
            holds = (level.doubt <= rtol) & (change <= 2 * rtol)
            # A path cuts the corner at a sharp kink by more than its errors show.
            holds &= ~level.sharp | (n_segments * rtol >= 0.25)
            status = torch.where(level.converged, Status.MAX_SEGMENTS, Status.MAX_ITERATIONS)
            status[holds & level.converged] = Status.CONVERGED
            status[~level.length.isfinite()] = Status.NOT_FINITE
            done = holds | (level.iterations >= self.max_iterations)
            done |= 2 * n_segments > segment_limit(self, pairs.shape[-1])
            if done.any():
                counts = level.iterations, torch.full_like(rows, n_segments)
                result = GeodesicResult(level.nodes, level.length, status, *counts)
                results.append((rows[done], result.map(operator.itemgetter(done))))
            rows, level, n_segments = rows[~done], level.select(~done), 2 * n_segments
        return merge(results)

    def _start(self, metric: Metric, pairs: Tensor) -> _Level:
        """Relax a first guess on the coarsest grid; also the straight line, if clearly shorter."""
        lines, guesses = resample(pairs, _FIRST_SEGMENTS), first_paths(metric, pairs)
        level = self._relax(metric, guesses, None)
        if torch.equal(lines, guesses):
            return level
        rows = (measure(metric, lines, SUBDIVISIONS).sum(1) < 0.99 * level.length).nonzero()[:, 0]
        if len(rows):
            other = self._relax(metric, lines[rows], None)
            other.iterations += level.iterations[rows]
            for field, values in zip(vars(level).values(), vars(other).values(), strict=True):
                field[rows] = values
        return level

    def _relax(self, metric: Metric, paths: Tensor, coarser: _Level | None) -> _Level:
        """Minimize on one time grid, from `paths` that refine those of the `coarser` level."""
        spent = paths.new_zeros(len(paths), dtype=torch.long)
        rtol = self.rtol or metric.rtol
        sharp, stall = spent.bool(), paths.new_full((len(paths),), _FIRST_STALL)
        if coarser is not None:  # There is no use in converging further than the grid can judge.
            spent, sharp = coarser.iterations, coarser.sharp
            stall = (coarser.doubt / 4).clamp(max=_FIRST_STALL)
        # The more dimensions, the longer the tail of small gains.
        tail = min(4, max(1, paths.shape[-1] / 3))
        limits = Limits(
            tolerance=rtol**2 / 8,
            stall=stall.clamp(min=rtol) / tail,
            patience=torch.where(
                sharp, 10, round(2 * tail)
            ),  # Over sharp kinks, progress comes in bursts.
            budget=self.max_iterations - spent,
        )
        problem = PathEnergy(metric, paths)
        minimum = minimize(problem, problem.start, limits)
        nodes = problem.nodes(slice(None), minimum.points)
        parts = measure(metric, nodes, SUBDIVISIONS)
        length = parts.sum(1)

        # The many small errors of a trained decoder's segments leave a sixth of their sum in the
        # path's length, and the finer measure cancels most of that. Few large ones leave more.
        errors = parts.unflatten(1, (-1, SUBDIVISIONS)).sum(2) - measure(metric, nodes, 1)
        total, spread = errors.abs().sum(1), errors.norm(dim=1)
        uneven = minimum.values.sqrt() - (length - errors.sum(1))
        doubt = torch.stack([total / 6, spread / 1.2, uneven]).amax(0) / length
        doubt = torch.where(length == 0, 0.0, doubt.nan_to_num(math.inf, math.inf))
        if coarser is not None:  # On the first grid, any error looks lopsided.
            sharp = sharp | ((spread > _SHARP * total) & (spread > rtol * length / 20))

        # A grid that misjudges the length may have led the path astray: then keep the old one.
        suspect = (doubt > rtol) & (length > (0 if coarser is None else coarser.length))
        rows = suspect.nonzero()[:, 0]
        old = measure(metric, paths[rows], SUBDIVISIONS)
        astray = old.sum(1) < length[rows] - total[rows].nan_to_num(0.0, 0.0) / SUBDIVISIONS
        nodes[rows[astray]], parts[rows[astray]] = paths[rows[astray]], old[astray]
        return _Level(nodes, parts, doubt, sharp, minimum.converged, spent + minimum.evaluations)
