"""Geodesics between two points: the driver that all solvers share."""

import abc
import dataclasses

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.ops.runtime.chunks import chunk_size
from pointcloud_manifold.solvers.paths import groups, resample, within_rounding
from pointcloud_manifold.solvers.protocol import Metric, solving
from pointcloud_manifold.solvers.result import ConvergenceError, GeodesicResult, Status

#: A reported length is measured with each segment cut into this many.
SUBDIVISIONS = 4
#: The most pairs that are solved together.
_MAX_PAIRS = 64
_CAUSES = {
    Status.MAX_ITERATIONS: "the energy was still falling at max_iterations",
    Status.MAX_SEGMENTS: "the length would still be changing at max_segments",
    Status.NOT_FINITE: "the metric was NaN or infinite on every path tried",
}


class GeodesicSolver(abc.ABC):
    """The base class of the solvers that a metric takes as its ``solver``.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> metric = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=0.5).metric
    >>> isinstance(metric.solver, pcm.solvers.GeodesicSolver)
    True
    """

    def solve(self, metric: Metric, starts: Tensor, ends: Tensor) -> GeodesicResult:
        """Return the geodesics between the rows of `starts` and `ends`, of shape ``(B, dim)``.

        Raises
        ------
        ConvergenceError
            If any pair fails.
        """
        return solving(self._solve_all)(metric, starts, ends)

    def _solve_all(self, metric: Metric, starts: Tensor, ends: Tensor) -> GeodesicResult:
        # Each pair is solved from its lexicographically lower end, so that distances are symmetric.
        chords = ends - starts
        flip = chords.gather(1, (chords != 0).byte().argmax(1, keepdim=True))[..., None] < 0
        pairs = _reverse_where(flip, torch.stack([starts, ends], 1))
        tiny = within_rounding(metric, starts, chords)
        parts = [(rows := tiny.nonzero()[:, 0], _straight(metric, pairs[rows]))]
        size = min(_MAX_PAIRS, chunk_size(starts.shape[1] ** 2, starts.device))
        batches = [(x, own) for rows, own in groups(metric, pairs, ~tiny) for x in rows.split(size)]
        with progress("Geodesics", len(pairs) - len(rows)) as bar:
            for rows, variant in bar.each(batches, lambda batch: len(batch[0])):
                parts.append((rows, self._solve(variant, pairs[rows])))
        result = merge(parts)
        result = dataclasses.replace(result, nodes=_reverse_where(flip, result.nodes))
        if len(failed := (result.status > Status.UNCHECKED).nonzero()[:, 0]):
            raise ConvergenceError(
                f"{len(failed)} of {len(starts)} geodesics did not converge with {self}: "
                f"for pair {int(failed[0])}, {_CAUSES[Status(int(result.status[failed[0]]))]}",
                result,
            )
        return result

    @abc.abstractmethod
    def _solve(self, metric: Metric, pairs: Tensor) -> GeodesicResult:
        """Solve for `pairs` ``(B, 2, dim)`` of distinct points, without raising on failure."""


def _reverse_where(flip: Tensor, paths: Tensor) -> Tensor:
    return paths.flip(1).where(flip, paths)


def _straight(metric: Metric, pairs: Tensor) -> GeodesicResult:
    length = metric.gram(pairs.mean(1), pairs.diff(dim=1)).flatten().sqrt()
    zeros = torch.zeros_like(length, dtype=torch.long)
    return GeodesicResult(pairs, length, zeros + Status.CONVERGED, zeros, zeros + 1)


def merge(parts: list[tuple[Tensor, GeodesicResult]]) -> GeodesicResult:
    """Join results, each for the rows that come with it, on their finest time grid."""
    parts = [(rows, part) for rows, part in parts if len(rows)] or parts
    n_segments = max(part.nodes.shape[1] for _, part in parts) - 1
    order = torch.cat([rows for rows, _ in parts]).argsort()
    columns = [
        vars(dataclasses.replace(part, nodes=resample(part.nodes, n_segments))).values()
        for _, part in parts
    ]
    return GeodesicResult(*(torch.cat(column)[order] for column in zip(*columns, strict=True)))
