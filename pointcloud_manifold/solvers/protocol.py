"""What the solvers need to know of a metric."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Concatenate, Protocol, Self, runtime_checkable

import torch
from torch import Tensor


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

    def solve(self, points: Tensor, covectors: Tensor, guess: Tensor, damping: float) -> Tensor:
        """Return v with ``G v = covectors``, without gradient.

        Along eigenvalues below `damping` times the metric's scale, v keeps to `guess`.
        """


class Metric(InnerProduct, Protocol):
    """A metric that can also measure paths."""

    @property
    def rtol(self) -> float:
        """The tolerance of a geodesic's length, unless the user sets one."""

    def segments(self, paths: Tensor, guarded: bool = False) -> Tensor:
        """Return differentiable squared lengths ``(B, T)`` for `paths` ``(B, T + 1, dim)``.

        A segment that leaves the metric's domain is infinitely long. If `guarded`, segments too
        long to be measured well may be made to look longer, so that no optimizer seeks them out.
        """

    def held(self) -> AbstractContextManager[None]:
        """Return the context in which to make many calls, or to differentiate `segments`."""

    def rough_matrix(self, points: Tensor) -> Tensor:
        """Return cheap matrices to precondition with; size one stands for a multiple of I."""

    def match(self, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
        """Return the orders ``(B, dim)`` of both points' coordinates in which to join them."""

    def suited_to(self, starts: Tensor, ends: Tensor) -> Sequence[tuple[Tensor, "Metric"]]:
        """Split pairs of points into masks, each with the variant that can measure their paths."""

    def suited_to_shots(self, starts: Tensor, vectors: Tensor) -> Sequence[tuple[Tensor, "Metric"]]:
        """Do the same for the geodesics that leave `starts` with the velocities `vectors`."""


class SmoothMetric(Metric, Protocol):
    """A metric without kinks."""

    @property
    def sigma(self) -> float:
        """The least distance over which it changes."""

    @property
    def max_eigenvalue(self) -> float:
        """The bound on its eigenvalues, and the scale of `solve`."""

    def time_to_encounter(self, points: Tensor, velocities: Tensor) -> Tensor:
        """Return the times ``(B, 1)`` to or since a change so brief that a step could skip it."""

    @property
    def ceiling(self) -> float:
        """Old name of `max_eigenvalue`."""

    def leeway(self, points: Tensor, velocities: Tensor) -> Tensor:
        """Old name of `time_to_encounter`."""


@runtime_checkable
class PullbackMetric(Metric, Protocol):
    """A metric that is pulled back through a map. It has valleys, and jumps at the map's kinks."""

    @property
    def tangents(self) -> bool:
        """Whether differences of images drown in rounding."""

    def survey(self, grid: Tensor) -> Tensor:
        """Return rough matrices at the nodes of a regular `grid`, in units of its steps."""

    def linearize(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the images ``(B, N)`` and Jacobians ``(B, dim, N)``, in the map's precision.

        They are NaN outside its domain.
        """

    def image_gram(self, images: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products of `vectors` ``(B, m, N)``; infinite if any input is NaN."""

    def image_segments(self, paths: Tensor) -> Tensor:
        """Do as `segments` does, for paths of images ``(B, T + 1, N)``."""


Terrain, Smooth = PullbackMetric, SmoothMetric


def shot_groups(metric: Metric, starts: Tensor, vectors: Tensor) -> Iterator[tuple[Tensor, Metric]]:
    """Yield the rows of geodesics to step along together, and the variant that suits them."""
    # A pull-back holds a Jacobian for each.
    size = max(
        1, metric.batch_size // (starts.shape[1] if isinstance(metric, PullbackMetric) else 4)
    )
    for mask, variant in metric.suited_to_shots(starts, vectors) if len(starts) else ():
        for rows in mask.nonzero()[:, 0].split(size) if mask.any() else ():
            yield rows, variant


def solving[**P, R](
    function: Callable[Concatenate[Metric, P], R],
) -> Callable[Concatenate[Metric, P], R]:
    """Run ``function(metric, ...)`` without a graph, and with the metric held throughout."""

    @functools.wraps(function)
    def run(metric: Metric, /, *args: P.args, **kwargs: P.kwargs) -> R:
        with torch.no_grad(), metric.held():
            return function(metric, *args, **kwargs)

    return run
