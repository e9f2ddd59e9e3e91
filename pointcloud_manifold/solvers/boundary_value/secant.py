"""The default geodesic solver."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from pointcloud_manifold._validation import check_count, check_positive
from pointcloud_manifold.solvers.boundary_value import graph
from pointcloud_manifold.solvers.boundary_value.energy import PathEnergy
from pointcloud_manifold.solvers.boundary_value.geodesic import SUBDIVISIONS, GeodesicSolver, merge
from pointcloud_manifold.solvers.lbfgs import Limits
from pointcloud_manifold.solvers.paths import measure, resample, respace, rows_where
from pointcloud_manifold.solvers.protocol import Metric, PullbackMetric
from pointcloud_manifold.solvers.result import GeodesicResult, Status

#: The segments of the first two time grids. Each later one has twice those of the one before.
_FIRST_SEGMENTS, SECOND_SEGMENTS = 8, 32
#: The share of its energy by which a path on the first grid may miss its minimum.
_FIRST_STALL = 1e-2
#: A path crosses sharp kinks if its segments' errors are this unevenly spread (2-norm over 1-norm).
_SHARP = 0.6
#: Paths are refined up to this many coordinates, since the optimizer holds some thirty arrays of
#: that size. The second figure is a number of segments that is allowed regardless.
_MAX_COORDINATES, _ALWAYS_ALLOWED = 2**24, 128


def first_paths(metric: Metric, pairs: Tensor) -> Tensor:
    """Return a first guess of the paths between `pairs`."""
    if _has_grid_search(metric, pairs):
        return graph.shortest_paths(metric, pairs, _FIRST_SEGMENTS)
    return resample(pairs, _FIRST_SEGMENTS)


def _has_grid_search(metric: Metric, pairs: Tensor) -> TypeGuard[PullbackMetric]:
    return pairs.shape[-1] in graph.LAYOUTS and isinstance(metric, PullbackMetric)


def segment_limit(solver: "SecantSolver", size: int) -> int:
    """Return the most segments of paths that have `size` coordinates at each time."""
    return min(solver.max_segments, max(_ALWAYS_ALLOWED, _MAX_COORDINATES // size))


class _Level(NamedTuple):
    """The paths on one time grid."""

    nodes: Tensor
    parts: Tensor  #: the lengths of their finely measured pieces
    error: Tensor  #: an estimate of the relative error that this grid leaves in their lengths
    sharp: Tensor  #: whether they were seen to cross sharp kinks
    converged: Tensor
    iterations: Tensor

    @property
    def length(self) -> Tensor:
        return self.parts.sum(1)


@dataclass(frozen=True)
class SecantSolver(GeodesicSolver):
    r"""The default solver: minimize a path's discrete energy, from coarse to fine.

    .. math:: E = T \sum_t \|X_{t+1} - X_t\|^2_{(X_t + X_{t+1}) / 2},

    where :math:`X_t` is the cloud at node t. L-BFGS, preconditioned by the energy's Gauss-Newton
    matrix, finds a local minimum. In two and three dimensions it starts from a shortest path on a
    grid, otherwise from the straight line, and it checks that it has not stopped on a saddle.
    Coarse segments can hide part of a path's length, so they are halved until the length stops
    changing, and the reported length is measured on a finer grid still. See :doc:`/solver`.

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
            # The optimizer does not slide nodes over a kink, so they are spaced evenly again.
            paths, coarser = respace(level.nodes, level.parts, n_segments), level
            level = self._relax(metric, paths, coarser)
            refinement = n_segments / (coarser.nodes.shape[1] - 1) - 1
            change = (level.length / coarser.length - 1).abs().nan_to_num() / refinement
            accurate = (level.error <= rtol) & (change <= 2 * rtol)
            # At a sharp kink, a path cuts the corner by more than its segments' errors show.
            accurate &= ~level.sharp | (n_segments * rtol >= 0.25)
            status = torch.where(accurate, Status.CONVERGED, Status.MAX_SEGMENTS)
            status = status.where(level.converged, Status.MAX_ITERATIONS)
            status = status.where(level.length.isfinite(), Status.NOT_FINITE)
            done = accurate | (level.iterations >= self.max_iterations)
            done |= 2 * n_segments > segment_limit(self, pairs.shape[-1])
            ended, left = rows_where(done, ~done)
            counts = level.iterations, torch.full_like(rows, n_segments)
            fields = (x[ended] for x in (level.nodes, level.length, status, *counts))
            results.append((rows[ended], GeodesicResult(*fields)))
            rows, level, n_segments = rows[left], _Level(*(x[left] for x in level)), 2 * n_segments
        return merge(results)

    def _start(self, metric: Metric, pairs: Tensor) -> _Level:
        """Relax the first guesses on the coarsest grid.

        A grid search can miss a narrow valley, so the straight line replaces a guess that ends up
        clearly longer.
        """
        level = self._relax(metric, first_paths(metric, pairs))
        if _has_grid_search(metric, pairs):
            lines = resample(pairs, _FIRST_SEGMENTS)
            shorter = measure(metric, lines, SUBDIVISIONS).sum(1) < 0.99 * level.length
            if len(rows := shorter.nonzero()[:, 0]):
                other = self._relax(metric, lines[rows])
                other.iterations.add_(level.iterations[rows])
                return _Level(
                    *(x.index_copy(0, rows, y) for x, y in zip(level, other, strict=True))
                )
        return level

    def _relax(self, metric: Metric, paths: Tensor, coarser: _Level | None = None) -> _Level:
        """Minimize on one time grid, from `paths` that refine those of the `coarser` level."""
        spent, rtol = paths.new_zeros(len(paths), dtype=torch.long), self.rtol or metric.rtol
        sharp, stall = spent.bool(), paths.new_full((len(paths),), _FIRST_STALL)
        if coarser is not None:  # There is no use in converging further than the grid can resolve.
            spent, sharp, stall = (
                coarser.iterations,
                coarser.sharp,
                stall.minimum(coarser.error / 4),
            )
        # The more dimensions, the longer the tail of small gains. Over sharp kinks, gains come in
        # bursts with pauses between them.
        tail = min(4, max(1, paths.shape[-1] / 3))
        limits = Limits(
            tolerance=rtol**2 / 8,
            stall=stall.clamp(min=rtol) / tail,
            patience=torch.where(sharp, 10, round(2 * tail)),
            budget=self.max_iterations - spent,
        )
        minimum = PathEnergy(metric, paths).minimize(limits, test_saddles=coarser is None)
        nodes, parts = minimum.points, measure(metric, minimum.points, SUBDIVISIONS)
        length = parts.sum(1)

        # The error estimate is the largest of three. Many small errors of segments, as on a trained
        # decoder, leave about a sixth of their sum in the finely measured length. A few large ones
        # leave more. And the root of the energy exceeds the length if the speed is still uneven.
        errors = parts.unflatten(1, (-1, SUBDIVISIONS)).sum(2) - measure(metric, nodes, 1)
        total, spread = errors.abs().sum(1), errors.norm(dim=1)
        uneven = minimum.values.sqrt() - (length - errors.sum(1))
        error = torch.stack([total / 6, spread / 1.2, uneven]).amax(0) / length
        error = torch.where(length == 0, 0.0, error.nan_to_num(math.inf, math.inf))
        if coarser is not None:  # On the first grid, the errors are always unevenly spread.
            sharp = sharp | ((spread > _SHARP * total) & (spread > rtol * length / 20))

        # A grid that misjudges lengths may have made a path longer. Then the old one is kept.
        suspect = (error > rtol) & (length > (0 if coarser is None else coarser.length))
        if len(rows := suspect.nonzero()[:, 0]):
            old = measure(metric, paths[rows], SUBDIVISIONS)
            worse = old.sum(1) < length[rows] - total[rows].nan_to_num(0.0, 0.0) / SUBDIVISIONS
            nodes[rows] = paths[rows].where(worse[:, None, None], nodes[rows])
            parts[rows] = old.where(worse[:, None], parts[rows])
        return _Level(nodes, parts, error, sharp, minimum.converged, spent + minimum.evaluations)
