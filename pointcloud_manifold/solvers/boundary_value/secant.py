"""The default geodesic solver."""

from dataclasses import dataclass
from typing import TypeGuard

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import check_count, check_positive
from pointcloud_manifold.solvers.boundary_value import graph
from pointcloud_manifold.solvers.boundary_value.geodesic import SUBDIVISIONS, GeodesicSolver, merge
from pointcloud_manifold.solvers.boundary_value.level import Level, relax
from pointcloud_manifold.solvers.paths import kink_groups, measure, resample, respace, rows_where
from pointcloud_manifold.solvers.protocol import Metric, PullbackMetric, is_deep, is_kinked
from pointcloud_manifold.solvers.result import GeodesicResult, Status

#: The segments of the first two time grids. Each later one has twice those of the one before.
_FIRST_SEGMENTS, SECOND_SEGMENTS = 8, 32
#: Those of the second grid among many kinks or in many dimensions, where each segment costs more.
FEWER_SEGMENTS = 16
#: At a sharp kink, a path cuts the corner by more than its segments' errors show: by up to this
#: share of a segment.
_CORNER = 0.25
#: A pair fails early if two grids in a row predict this many times `rtol` for the finest one.
_HOPELESS = 4
#: The progress bar takes the segments that a path needs to grow as this power of 1 / `rtol`.
_TYPICAL_POWER = 2 / 3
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
        The relative error of the length, on top of that of the metric. By default 0.01 between
        clouds, and 0.002 in a latent space, or 0.005 beyond 64 dimensions. A path that crosses
        kinks all along, as on a trained ReLU decoder, has 0.02, or 0.03 beyond 128 dimensions.
        Among such kinks, a path can be a few times `rtol` longer than the shortest.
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
        # In few dimensions, a tolerance that the user chose is best met by following every kink.
        if self.rtol is not None and not is_deep(metric, pairs.shape[2]):
            return self._refine(metric, pairs)
        with progress("Geodesics", len(pairs)) as bar:
            split = bar.each(kink_groups(metric, pairs), lambda group: len(group[0]))
            return merge([(rows, self._refine(variant, pairs[rows])) for rows, variant in split])

    def _refine(self, metric: Metric, pairs: Tensor) -> GeodesicResult:
        """Solve on ever finer time grids, each for the pairs that the one before left open."""
        rtol, most = self.rtol or metric.rtol, segment_limit(self, pairs.shape[2])
        is_costly = is_kinked(metric) or is_deep(metric, pairs.shape[2])
        n_segments = FEWER_SEGMENTS if is_costly else SECOND_SEGMENTS
        rows, results = torch.arange(len(pairs), device=pairs.device), []
        doubted = torch.zeros_like(rows, dtype=torch.bool)
        # The bar counts segments. The first grid takes more iterations, so it counts double.
        with progress("Geodesics", len(pairs) * (2 * _FIRST_SEGMENTS + 2 * n_segments)) as bar:
            for _ in bar.each([2 * _FIRST_SEGMENTS * len(rows)], int):
                level = self._start(metric.fixed() if is_costly else metric, pairs, rtol)
            while len(rows):
                bar.total = bar.done + _segments_to_come(level, n_segments, most, rtol)
                for _ in bar.each([n_segments * len(rows)], int):
                    # The optimizer does not slide nodes over a kink, so they are spaced evenly.
                    paths, coarser = respace(level.nodes, level.parts, n_segments), level
                    level = relax(metric, paths, rtol, self.max_iterations, coarser)
                status = _status(level, coarser, rtol)
                hopeless = _is_hopeless(level, most, rtol)
                done = (status == Status.CONVERGED) | (level.iterations >= self.max_iterations)
                done |= (doubted & hopeless) | (2 * n_segments > most)
                ended, left = rows_where(done, ~done)
                counts = level.iterations, torch.full_like(rows, n_segments)
                fields = (x[ended] for x in (level.nodes, level.length, status, *counts))
                results.append((rows[ended], GeodesicResult(*fields)))
                rows, doubted, level = rows[left], hopeless[left], Level(*(x[left] for x in level))
                n_segments *= 2
        return merge(results)

    def _start(self, metric: Metric, pairs: Tensor, rtol: float) -> Level:
        """Relax the first guesses on the coarsest grid.

        A grid search can miss a narrow valley, so the straight line replaces a guess that ends up
        clearly longer.
        """
        level = relax(metric, first_paths(metric, pairs), rtol, self.max_iterations)
        if _has_grid_search(metric, pairs):
            lines = resample(pairs, _FIRST_SEGMENTS)
            shorter = measure(metric, lines, SUBDIVISIONS).sum(1) < 0.99 * level.parts.sum(1)
            if len(rows := shorter.nonzero()[:, 0]):
                other = relax(metric, lines[rows], rtol, self.max_iterations)
                other.iterations.add_(level.iterations[rows])
                return Level(*(x.index_copy(0, rows, y) for x, y in zip(level, other, strict=True)))
        return level


def _status(level: Level, coarser: Level, rtol: float) -> Tensor:
    """Return the status that each path has if this grid is its last."""
    n_segments = level.nodes.shape[1] - 1
    refinement = n_segments / (coarser.nodes.shape[1] - 1) - 1
    change = (level.length / coarser.length - 1).abs().nan_to_num() / refinement
    accurate = (level.error <= rtol) & (change <= 2 * rtol)
    accurate &= ~level.sharp | (n_segments * rtol >= _CORNER)
    status = torch.where(accurate, Status.CONVERGED, Status.MAX_SEGMENTS)
    status = status.where(level.converged, Status.MAX_ITERATIONS)
    return status.where(level.length.isfinite(), Status.NOT_FINITE)


def _is_hopeless(level: Level, most: int, rtol: float) -> Tensor:
    """Mark the paths that would miss `rtol` by far, even on a grid of the `most` segments.

    At best, the error falls with the square of the step.
    """
    least = level.error * ((level.nodes.shape[1] - 1) / most) ** 2
    return (least > _HOPELESS * rtol) | (level.sharp & (most * rtol < _CORNER))


def _segments_to_come(level: Level, n_segments: int, most: int, rtol: float) -> float:
    """Estimate the segments of all paths on the next grid, of `n_segments`, and on later ones."""
    needed = (level.nodes.shape[1] - 1) * (level.error / rtol) ** _TYPICAL_POWER
    last = needed.log2().ceil().exp2().clamp(n_segments, most)
    return float((2 * last - n_segments).sum())
