"""Polylines ``(B, T + 1, ...)`` on evenly spaced times: resampling, length and energy."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from pointcloud_manifold.ops.runtime.dispatch import from_host, no_autocast
from pointcloud_manifold.solvers.protocol import Metric, PullbackMetric, is_smooth

#: A move is too small to cut into segments if it is below this many rounding errors of its point,
#: and shorter than the second figure under the metric.
_ROUNDING_ERRORS, _SHORT = 1e5, 0.03


def rows_where(*masks: Tensor) -> list[Tensor]:
    """Return the indices that each mask ``(B,)`` marks, after one wait for the device in all."""
    return [from_host(x.nonzero()[:, 0], masks[0].device) for x in torch.stack(masks).cpu()]


def groups(metric: Metric, pairs: Tensor, wanted: Tensor) -> Iterator[tuple[Tensor, Metric]]:
    """Yield the `wanted` rows of `pairs` ``(B, 2, dim)``, with the variant that suits them."""
    if len(pairs):
        yield from _occupied([(x & wanted, own) for x, own in metric.suited_to(*pairs.unbind(1))])


def kink_groups(metric: Metric, pairs: Tensor) -> list[tuple[Tensor, Metric]]:
    """Split one of the `groups` further, by whether its paths cross kinks all along."""
    if is_smooth(metric) or not isinstance(metric, PullbackMetric) or metric.tangents:
        return [(torch.arange(len(pairs), device=pairs.device), metric)]
    return _occupied(metric.split_by_kinks(pairs))


def _occupied(split: Sequence[tuple[Tensor, Metric]]) -> list[tuple[Tensor, Metric]]:
    """Turn the masks of a `split` into indices, and drop the variants that have none."""
    masks, variants = zip(*split, strict=True)
    return [(rows, x) for rows, x in zip(rows_where(*masks), variants, strict=True) if len(rows)]


def even_times(paths: Tensor, n_segments: int | None = None) -> Tensor:
    """Return evenly spaced times ``(B, n_segments + 1)``; by default, those of the nodes."""
    n_segments = n_segments or paths.shape[1] - 1
    steps = torch.arange(n_segments + 1, dtype=paths.dtype, device=paths.device)
    return (steps / n_segments).repeat(len(paths), 1)


def interpolate(paths: Tensor, times: Tensor) -> Tensor:
    """Return the points ``(B, S, ...)`` at `times` in [0, 1], of shape ``(S,)`` or ``(B, S)``."""
    n_segments = paths.shape[1] - 1
    position = times.to(paths) * n_segments
    index = position.detach().long().clamp(0, n_segments - 1)
    weight = (position - index).view(*index.shape, *[1] * (paths.ndim - 2))
    rows = torch.arange(len(paths), device=paths.device)[:, None]
    return torch.lerp(paths[rows, index], paths[rows, index + 1], weight)


def resample(paths: Tensor, n_segments: int) -> Tensor:
    """Return the paths at ``n_segments + 1`` evenly spaced times."""
    if n_segments == paths.shape[1] - 1:
        return paths
    return interpolate(paths, even_times(paths, n_segments))


def resample_cubic(paths: Tensor, n_segments: int) -> Tensor:
    """Do as `resample` does, along the cubic spline through the nodes."""
    knots, starts = np.linspace(0, 1, paths.shape[1]), paths[:, :1]
    basis = CubicSpline(knots, np.eye(len(knots)))(np.linspace(0, 1, n_segments + 1)[1:-1])
    weights = from_host(torch.from_numpy(basis).to(paths.dtype), paths.device)
    return torch.cat([starts, starts + weights @ (paths - starts), paths[:, -1:]], 1)


def locate(times: Tensor, queries: Tensor) -> Tensor:
    """Convert `queries` ``(B, S)`` on nodes at the uneven `times` to times for `interpolate`."""
    n_segments = times.shape[1] - 1
    index = torch.searchsorted(times, queries.contiguous()).clamp(1, n_segments)
    after, before = times.gather(1, index), times.gather(1, index - 1)
    return (index - ((after - queries) / (after - before)).nan_to_num(0.0, 0.0, 0.0)) / n_segments


def within_rounding(metric: Metric, points: Tensor, moves: Tensor) -> Tensor:
    """Mark the `moves` that are too small to cut into segments. Their geodesics are straight."""
    rounding = torch.finfo(points.dtype).eps * points.abs().amax(1)
    small = moves.abs().amax(1) <= _ROUNDING_ERRORS * rounding
    if len(rows := small.nonzero()[:, 0]):
        small[rows] = metric.gram(points[rows], moves[rows, None]).flatten() < _SHORT**2
    return small


def _pieces(paths: Tensor, size: int) -> Iterator[tuple[slice, slice]]:
    """Cut paths into pieces of about `size` nodes, which share their end nodes."""
    n_segments = paths.shape[1] - 1
    n_rows = max(1, size // n_segments)
    for row in range(0, len(paths), n_rows):
        for start in range(0, n_segments, size):
            yield slice(row, row + n_rows), slice(start, start + size + 1)


def measure(metric: Metric, paths: Tensor, subdivisions: int) -> Tensor:
    """Cut each segment into `subdivisions` parts; return their lengths ``(B, T subdivisions)``."""
    parts = paths.new_zeros((len(paths), paths.shape[1] - 1, subdivisions))
    for rows, nodes in _pieces(paths, max(1, metric.batch_size // subdivisions)):
        piece = paths[rows, nodes]
        squares = metric.segments(resample(piece, (piece.shape[1] - 1) * subdivisions))
        parts[rows, nodes.start : nodes.stop - 1] = squares.sqrt().unflatten(1, (-1, subdivisions))
    return parts.flatten(1)


def respace(paths: Tensor, parts: Tensor, n_segments: int) -> Tensor:
    """Return the paths in `n_segments` of equal length, given their `parts` from `measure`."""
    parts = parts.nan_to_num(0.0, 0.0)
    # Every part gets some length, so that the length along the path rises strictly.
    parts = parts + 1e-6 * parts.mean(1, keepdim=True) + (parts.sum(1, keepdim=True) == 0)
    reached = torch.nn.functional.pad(parts, (1, 0)).cumsum(1)
    marks = reached[:, -1:] * even_times(paths, n_segments)[:, 1:-1]
    return torch.cat([paths[:, :1], interpolate(paths, locate(reached, marks)), paths[:, -1:]], 1)


def energy(metric: Metric, paths: Tensor, guarded: bool = False) -> tuple[Tensor, Tensor]:
    """Return ``T sum_t |x_{t+1} - x_t|^2`` for each path, and its gradient at all nodes.

    See `Metric.segments` for `guarded`.
    """
    total, gradient = paths.new_zeros(len(paths)), torch.zeros_like(paths)
    for rows, nodes in _pieces(paths, metric.batch_size):
        with no_autocast(), torch.enable_grad():
            piece = paths[rows, nodes].detach().requires_grad_()
            squares = metric.segments(piece, guarded)
            weights = torch.full_like(squares, paths.shape[1] - 1)
            gradient[rows, nodes].add_(*torch.autograd.grad(squares, piece, weights))
        total[rows].add_(squares.detach().sum(1), alpha=paths.shape[1] - 1)
    return total, gradient
