"""Polylines ``(B, T + 1, ...)`` on evenly spaced times: resampling, length and energy."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pointcloud_manifold.solvers.protocol import Metric

_ROUNDINGS = 1e5
_SHORT = 0.03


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
    return interpolate(paths, torch.arange(n_segments + 1).to(paths) / n_segments)


def locate(times: Tensor, queries: Tensor) -> Tensor:
    """Return where `interpolate` finds the `queries` ``(B, S)``, on nodes at uneven `times`."""
    n_segments = times.shape[1] - 1
    index = torch.searchsorted(times, queries.contiguous()).clamp(1, n_segments)
    after, before = times.gather(1, index), times.gather(1, index - 1)
    return (index - ((after - queries) / (after - before)).nan_to_num(0.0, 0.0, 0.0)) / n_segments


def even_times(paths: Tensor) -> Tensor:
    """Return the evenly spaced times ``(B, T + 1)`` of the nodes."""
    return (torch.arange(paths.shape[1]).to(paths) / (paths.shape[1] - 1)).repeat(len(paths), 1)


def within_rounding(metric: Metric, points: Tensor, moves: Tensor) -> Tensor:
    """Mark the `moves` that are too small to cut into steps: their geodesics count as straight."""
    small = moves.abs().amax(1) <= _ROUNDINGS * torch.finfo(points.dtype).eps * points.abs().amax(1)
    small[small.clone()] = metric.gram(points[small], moves[small, None]).flatten() < _SHORT**2
    return small


def _pieces(paths: Tensor, size: int) -> Iterator[tuple[slice, slice]]:
    """Cut paths into pieces of about `size` nodes, which share their end nodes."""
    n_paths, n_segments = len(paths), paths.shape[1] - 1
    rows = max(1, size // n_segments)
    for row in range(0, n_paths, rows):
        for start in range(0, n_segments, size):
            yield slice(row, row + rows), slice(start, start + size + 1)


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
    parts = parts + 1e-6 * parts.mean(1, keepdim=True) + (parts.sum(1, keepdim=True) == 0)
    reached = torch.nn.functional.pad(parts, (1, 0)).cumsum(1)
    marks = reached[:, -1:] * torch.arange(1, n_segments).to(parts) / n_segments
    return torch.cat([paths[:, :1], interpolate(paths, locate(reached, marks)), paths[:, -1:]], 1)


def energy(metric: Metric, paths: Tensor, guarded: bool = False) -> tuple[Tensor, Tensor]:
    """Return ``T sum_t |x_{t+1} - x_t|^2`` for each path, and its gradient at all nodes."""
    n_segments = paths.shape[1] - 1
    if len(paths) and len(paths) * n_segments <= metric.batch_size:
        return _energy(metric, paths, guarded, n_segments)
    total, gradient = paths.new_zeros(len(paths)), torch.zeros_like(paths)
    for rows, nodes in _pieces(paths, metric.batch_size):
        values, slopes = _energy(metric, paths[rows, nodes], guarded, n_segments)
        total[rows] += values
        gradient[rows, nodes] += slopes
    return total, gradient


def _energy(metric: Metric, paths: Tensor, guarded: bool, factor: int) -> tuple[Tensor, Tensor]:
    with metric.held(), torch.enable_grad():
        squares = metric.segments(paths := paths.detach().requires_grad_(), guarded)
        (gradient,) = torch.autograd.grad(squares, paths, torch.full_like(squares, factor))
    return squares.detach().sum(1) * factor, gradient
