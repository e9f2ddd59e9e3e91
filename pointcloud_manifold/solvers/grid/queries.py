"""Answer pairs of codes from a table, and with the metric itself where the table falls short.

The table finds every path. Where its error estimate is too large for the length, as between near
codes, that path is measured with the metric. Where the path is in doubt too, the pair also goes to
`SecantSolver`, and the shorter answer wins.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.solvers.boundary_value.ends import polish, velocity
from pointcloud_manifold.solvers.boundary_value.secant import SecantSolver
from pointcloud_manifold.solvers.grid.cache import TableCache
from pointcloud_manifold.solvers.grid.table import Answers, Table
from pointcloud_manifold.solvers.paths import groups, measure, resample
from pointcloud_manifold.solvers.protocol import Metric, solving
from pointcloud_manifold.solvers.result import ConvergenceError, GeodesicResult, Status

#: The segments of a returned path, and those on which its direction at the ends is reliable.
_N_SEGMENTS, _END_SEGMENTS = 128, 16
#: The pairs between two updates of the progress bar.
_PAIRS_AT_ONCE = 2**13


@solving
def join(
    metric: Any, cache: TableCache, pairs: Tensor, paths: bool, logs: bool
) -> tuple[GeodesicResult, Tensor]:
    """Return the geodesics between `pairs` ``(B, 2, dim)``, and the logarithms at the starts.

    Without `paths`, the nodes are only the two ends. Without `logs`, the logarithms are zero.
    """
    codes, n_segments = pairs.cpu().double().numpy(), _N_SEGMENTS if paths else 1
    # Each pair is solved from its lexicographically lower end, so that distances are symmetric.
    chords = codes[:, 1] - codes[:, 0]
    flip = chords[np.arange(len(codes)), (chords != 0).argmax(1)] < 0
    codes = np.where(flip[:, None, None], codes[:, ::-1], codes)
    found = Answers.straight(codes, n_segments)
    rows = np.flatnonzero(chords.any(1) & cache.region.contains(codes).all(1))
    if len(rows):
        table = cache.get(metric, pairs, one_pair=len(pairs) == 1)
        rows = rows[codes[rows, 0, 0].argsort(kind="stable")]  # Equal starts share one search.
        with progress("Geodesics", len(rows)) as bar:
            for some in bar.each(np.split(rows, range(0, len(rows), _PAIRS_AT_ONCE)[1:]), len):
                part = look_up(metric, table, codes[some], pairs, n_segments, logs)
                for whole, field in zip(found, part, strict=True):
                    whole[some] = field
    nodes = np.where(flip[:, None, None], found.nodes[:, ::-1], found.nodes)
    vectors = pairs.new_tensor(np.where(flip[:, None], found.logs[:, 1], found.logs[:, 0]))
    counts = torch.as_tensor(found.n_measured, device=pairs.device)
    counts = counts.where(counts > 0, _END_SEGMENTS).clamp(max=min(n_segments, _END_SEGMENTS))
    status, iterations = torch.full_like(counts, Status.CONVERGED), torch.zeros_like(counts)
    lengths = pairs.new_tensor(found.length)
    result = GeodesicResult(pairs.new_tensor(nodes), lengths, status, iterations, counts)
    if logs:
        vectors = _with_norms(metric, pairs[:, 0], vectors, result.length)
    if found.doubtful.any():
        doubtful = torch.as_tensor(found.doubtful, device=pairs.device).nonzero()[:, 0]
        _improve(metric, pairs, doubtful, result, vectors if logs else None)
    return result, vectors


def look_up(
    metric: Any, table: Table, codes: NDArray, like: Tensor, n_segments: int, logs: bool
) -> Answers:
    """Return the table's answers, with the lengths that it cannot resolve measured by `metric`."""
    found = table.join(codes, n_segments, logs)
    found.length[:] *= metric.scale**0.5
    for count in np.unique(found.n_measured[found.n_measured > 0]):
        rows = np.flatnonzero(found.n_measured == count)
        paths = like.new_tensor(table.join(codes[rows], count).nodes)
        everything = torch.ones(len(rows), dtype=torch.bool, device=like.device)
        for some, variant in groups(metric, paths[:, ::count], everything):
            lengths = measure(variant, paths[some], 1).sum(1)
            found.length[rows[some.cpu().numpy()]] = lengths.cpu().numpy()
    found.doubtful[:] |= ~np.isfinite(found.length)
    return found


def _with_norms(metric: Any, points: Tensor, vectors: Tensor, norms: Tensor) -> Tensor:
    """Scale `vectors` to `norms` under the metric itself, from which the table differs at kinks."""
    distinct, index = points.unique(dim=0, return_inverse=True)
    matrices = metric.matrix(distinct)[index]
    speeds = (vectors[:, None] @ matrices @ vectors[..., None]).flatten().sqrt()
    return vectors * torch.where(speeds > 0, norms / speeds, 1.0)[:, None]


def _improve(
    metric: Metric, pairs: Tensor, rows: Tensor, result: GeodesicResult, logs: Tensor | None
) -> None:
    """Solve `rows` with `SecantSolver`, and write what is shorter into `result` and `logs`."""
    failure = None
    try:
        other = SecantSolver().solve(metric, *pairs[rows].unbind(1))
    except ConvergenceError as error:
        failure, other = error, error.result
    known = result.length[rows]
    better = ~known.isfinite() | ((other.status == Status.CONVERGED) & (other.length < known))
    rows, other = rows[better], other.map(lambda field: field[better])
    n_segments = result.nodes.shape[1] - 1
    result.nodes[rows] = resample(other.nodes, n_segments)
    result.n_segments[rows] = other.n_segments.clamp(max=n_segments)
    for name in ("length", "status", "iterations"):
        getattr(result, name)[rows] = getattr(other, name)
    if len(failed := (result.status > Status.UNCHECKED).nonzero()[:, 0]):
        message = f"the table has no path for pair {int(failed[0])}, and SecantSolver found none"
        raise ConvergenceError(message, result) from failure
    if logs is not None and len(rows):
        logs[rows] = velocity(metric, polish(metric, other), 0)
