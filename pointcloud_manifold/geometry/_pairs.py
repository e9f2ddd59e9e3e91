"""Pairs of points with their rows matched, and the geodesics between them."""

from dataclasses import dataclass

from torch import Tensor

from pointcloud_manifold.geometry._backend import Batch, widen
from pointcloud_manifold.solvers import ConvergenceError, GeodesicResult, GeodesicSolver
from pointcloud_manifold.solvers.protocol import Metric


@dataclass(frozen=True)
class Pairs:
    """Points ``(B, dim)`` with their coordinates in an order that is not the caller's to choose."""

    metric: Metric
    starts: Tensor
    ends: Tensor
    start_order: Tensor
    end_order: Tensor

    @classmethod
    def match(cls, metric: Metric, starts: Tensor, ends: Tensor) -> "Pairs":
        """Put `starts` and `ends` in the order in which to join them."""
        first, second = metric.match(starts, ends)
        starts, ends = widen(starts).gather(1, first), widen(ends).gather(1, second)
        return cls(metric, starts, ends, first, second)

    def solve(self, solver: GeodesicSolver, batch: Batch, shape: tuple[int, ...]) -> GeodesicResult:
        """Return the geodesics; on failure, the error's result is in the caller's terms."""
        try:
            return solver.solve(self.metric, self.starts.detach(), self.ends.detach())
        except ConvergenceError as error:
            error.result = self.restore(error.result, batch, shape)
            raise

    def restore(
        self, result: GeodesicResult, batch: Batch, shape: tuple[int, ...]
    ) -> GeodesicResult:
        """Return `result` as the caller's arrays, with rows in the order of the starts."""
        return result.map(
            lambda x: batch.restore(self.as_start(x).unflatten(2, shape) if x.ndim == 3 else x)
        )

    def as_start(self, values: Tensor) -> Tensor:
        """Return `values` ``(B, ..., dim)`` in the order in which the starts were given."""
        back = self.start_order.argsort(1)
        return values.take_along_dim(back if values.ndim == 2 else back[:, None], -1)
