"""What the solvers need to know of a metric.

`fisher.cloud_metric.CloudMetric` is a `SmoothMetric`, and `fisher.pullback.Pullback` a
`PullbackMetric`; `fisher.warp_metric.WarpMetric` is both. A *variant* of a metric is the same
metric, evaluated in a way that suits some task.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Concatenate, Protocol, Self, runtime_checkable

import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime.dispatch import no_autocast


class InnerProduct(Protocol):
    """Inner products at points ``(B, dim)``."""

    @property
    def batch_size(self) -> int:
        """The number of points to evaluate at once."""

    def fixed(self, rtol: float = 1.0) -> Self:
        """Return a variant that is exactly bilinear and smooth, and at least as tight as `rtol`."""

    def gram(self, points: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products ``(B, m, m)`` of `vectors` ``(B, m, dim)``."""

    def apply(self, points: Tensor, vectors: Tensor) -> Tensor:
        """Return ``G v`` for one vector ``(B, dim)`` at each point."""

    def matrix(self, points: Tensor) -> Tensor:
        """Return the metric's matrices ``(B, dim, dim)``."""


class Metric(InnerProduct, Protocol):
    """A metric that can also measure paths."""

    @property
    def rtol(self) -> float:
        """The tolerance of a geodesic's length, unless the user sets one."""

    def segments(self, paths: Tensor, guarded: bool = False) -> Tensor:
        """Return differentiable squared lengths ``(B, T)`` for `paths` ``(B, T + 1, dim)``.

        A segment that leaves the metric's domain is infinitely long. The midpoint rule can
        underestimate a long segment. If `guarded`, such a segment may get a penalty, so that an
        optimizer gains nothing from that error.
        """

    def rough_matrix(self, points: Tensor) -> Tensor:
        """Return approximate matrices for a preconditioner. Size one means a multiple of I."""

    def match(self, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Return the orders ``(B, dim)`` of both points' coordinates in which to join them."""

    def suited_to(self, starts: Tensor, ends: Tensor) -> Sequence[tuple[Tensor, "Metric"]]:
        """Return masks that partition the pairs, each with the variant to measure their paths."""

    def suited_to_shots(self, starts: Tensor, vectors: Tensor) -> Sequence[tuple[Tensor, "Metric"]]:
        """Do the same for the geodesics that leave `starts` with the velocities `vectors`."""


class SmoothMetric(Metric, Protocol):
    """A metric without kinks."""

    @property
    def sigma(self) -> float:
        """The least distance over which it changes."""

    @property
    def max_eigenvalue(self) -> float:
        """An upper bound on its eigenvalues."""

    def time_to_encounter(self, points: Tensor, velocities: Tensor) -> Tensor:
        """Return the times ``(B, 1)`` to or since a change so brief that a step could skip it."""

    def moments(self, points: Tensor) -> Tensor:
        """Return a few numbers ``(B, m)`` that describe each cloud, in any order of its rows."""


@runtime_checkable
class PullbackMetric(Metric, Protocol):
    """A metric that is pulled back through a map, such as a decoder. It jumps at the kinks."""

    @property
    def tangents(self) -> bool:
        """Whether steps are measured by the Jacobian, since differences of images are too small."""

    @property
    def kinked(self) -> bool:
        """Whether this is the variant for paths that cross kinks all along."""

    def split_by_kinks(self, pairs: Tensor) -> Sequence[tuple[Tensor, Metric]]:
        """Return masks of the `pairs` ``(B, 2, dim)`` that are `kinked` or not, with variants."""

    def spanning(self, span: int) -> Metric:
        """Return a rough variant, which measures only one secant across each `span` segments."""

    def grid_matrices(self, grid: Tensor) -> Tensor:
        """Return rough matrices at the nodes of a regular `grid`, in units of its steps."""

    def linearize(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images ``(B, N)`` and Jacobians ``(B, dim, N)``, in the map's precision.

        They are NaN outside its domain.
        """

    def image_gram(self, images: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products of `vectors` ``(B, m, N)``; infinite if any input is NaN."""

    def image_segments(self, paths: Tensor) -> Tensor:
        """Do as `segments` does, for paths of images ``(B, T + 1, N)``."""


def is_smooth(metric: Metric) -> bool:
    """Tell whether `metric` is a `SmoothMetric`."""
    return hasattr(metric, "time_to_encounter")


def is_kinked(metric: Metric) -> bool:
    """Tell whether `metric` is the `kinked` variant of a `PullbackMetric`."""
    return getattr(metric, "kinked", False)


def is_deep(metric: Metric, dim: int) -> bool:
    """Tell whether `metric` is that of a decoder with too many dimensions to search a grid."""
    return dim > 3 and isinstance(metric, PullbackMetric) and not is_smooth(metric)


def shot_groups(metric: Metric, starts: Tensor, vectors: Tensor) -> Iterator[tuple[Tensor, Metric]]:
    """Yield the rows of geodesics to integrate together, and the variant that suits them."""
    # Over kinks, the solver holds a Jacobian for each geodesic, which counts as `dim` points.
    size = max(1, metric.batch_size // (4 if is_smooth(metric) else starts.shape[1]))
    for mask, variant in metric.suited_to_shots(starts, vectors) if len(starts) else ():
        for rows in mask.nonzero()[:, 0].split(size) if mask.any() else ():
            yield rows, variant


def solving[**P, R](
    function: Callable[Concatenate[Metric, P], R],
) -> Callable[Concatenate[Metric, P], R]:
    """Run ``function(metric, ...)`` without autograd and without autocast."""

    @functools.wraps(function)
    def run(metric: Metric, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with torch.no_grad(), no_autocast():
            return function(metric, *args, **kwargs)

    return run
