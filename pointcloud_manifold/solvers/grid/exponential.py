"""The exponential map as the inverse of a table's logarithm, found by Newton's method.

Means and clusterings alternate between the two maps. Following a geodesic through the decoder would
take most of their time, and would not undo a logarithm that is averaged over the table's cells.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.solvers.grid.cache import TableCache
from pointcloud_manifold.solvers.grid.queries import look_up
from pointcloud_manifold.solvers.initial_value.shooting import exponential
from pointcloud_manifold.solvers.protocol import solving

#: On a trained ReLU decoder, all these steps cost about a tenth of following the geodesic.
_MAX_STEPS = 40
#: The finite differences span this share of the chord, so that the logarithm's noise does no harm.
_DIFFERENCE = 0.05
#: A step may raise the miss to this multiple of the least one, or that noise would trap the search.
_SLACK = 2


@solving
def invert_log(
    metric: Any, cache: TableCache, starts: Tensor, vectors: Tensor, rtol: float
) -> Tensor:
    """Return the codes whose logarithms at `starts` are within `rtol` of `vectors` ``(B, dim)``.

    Over kinks the logarithm has gaps, and is no more accurate than the table is rough, so a miss of
    that size is accepted too. Past the border or the cut locus, the geodesic is integrated.
    """
    table, dim = cache.get(metric, starts, one_pair=len(starts) == 1), starts.shape[1]
    bases, goals, matrices = (
        x.cpu().double().numpy() for x in (starts, vectors, metric.matrix(starts))
    )

    def norms(rows: NDArray, values: NDArray) -> NDArray:
        return np.sqrt(np.einsum("bi,bij,bj->b", values, matrices[rows], values).clip(1e-300))

    def logs(rows: NDArray, ends: NDArray) -> NDArray:
        """Return the table's logarithms, or NaN."""
        pairs, result = np.stack([bases[rows], ends], 1), np.full_like(ends, np.nan)
        if (known := cache.region.contains(pairs).all(1) & (ends != bases[rows]).any(1)).any():
            found = look_up(metric, table, pairs[known], starts, 1, logs=True)
            lengths = np.where(found.doubtful, np.nan, found.length)
            directions = found.logs[:, 0]
            result[known] = directions * (lengths / norms(rows[known], directions))[:, None]
        return result

    rows, offsets = np.arange(len(bases)), _DIFFERENCE * np.eye(dim + 1, dim, -1)
    ends, steps, errors = bases.copy(), goals.copy(), norms(rows, goals)
    best, speeds = ends.copy(), errors.copy()
    for _ in range(_MAX_STEPS):
        trials = ends[rows] + steps[rows]
        chords = np.linalg.norm(trials - bases[rows], axis=1)[:, None, None]
        around = (trials[:, None] + chords * offsets).reshape(-1, dim)
        values = logs(rows.repeat(dim + 1), around).reshape(-1, dim + 1, dim)
        residuals = goals[rows] - values[:, 0]
        misses = norms(rows, residuals)
        better = misses < errors[rows]
        best[rows[better]], errors[rows[better]] = trials[better], misses[better]
        allowed = np.minimum(speeds[rows], _SLACK * errors[rows])
        taken = (misses < allowed) & np.isfinite(values).all((1, 2))
        moved, residuals = rows[taken], residuals[taken]
        jacobians = (values[taken, 1:] - values[taken, :1]).mT / (_DIFFERENCE * chords[taken])
        steps /= 2
        steps[moved] = (np.linalg.pinv(jacobians) @ residuals[..., None])[..., 0]
        ends[moved] = trials[taken]
        if not len(rows := np.flatnonzero(errors > rtol * speeds)):
            return starts.new_tensor(best)
    roughness = table.roughness(np.stack([bases[rows], best[rows]], 1))
    rest = rows[~(errors[rows] < roughness * speeds[rows])].tolist()
    result = starts.new_tensor(best)
    result[rest] = exponential(metric, starts[rest], vectors[rest], rtol)
    return result
