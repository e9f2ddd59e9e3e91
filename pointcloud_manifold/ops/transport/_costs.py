"""What it costs to move the points of one cloud to those of another."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

#: Of a smaller cost at unit size, small parts would underflow.
NEGLIGIBLE = 1e-280
_COSTS_AT_ONCE = 2**17


def at_unit_size(a: NDArray, b: NDArray, power: float) -> tuple[NDArray, NDArray]:
    """Scale both clouds exactly. For squared costs, centre each: all plans then change alike."""
    a, b = (np.asarray(x, np.float64) / 4 for x in (a, b))  # Differences of differences are finite.
    if power == 2:
        a, b = (x - np.quantile(x, 0.5, axis=0, method="lower") for x in (a, b))
    both = np.concatenate([a, b])
    # A coordinate that all share could overflow, if it is far larger than the others' range.
    ranges = np.ptp(both, axis=0)
    both = np.ldexp(both * (ranges > 0), -np.frexp(ranges.max())[1])
    return both[: len(a)], both[len(a) :]


def pair_costs(a: NDArray, b: NDArray, power: float) -> NDArray:
    """Return the distances of all pairs, to the `power`."""
    return cdist(a, b, "sqeuclidean") ** (power / 2)


def reduced_costs(points: NDArray, targets: NDArray, power: float, width: int = 1) -> NDArray:
    """Return the costs less each row's least and each column's, which all plans must pay.

    Rows are filled up with infinity to a multiple of `width`.
    """
    size = len(targets)
    costs, floors = np.empty((len(points), size + -size % width)), np.full(size, np.inf)
    for rows in row_blocks(costs):
        block = pair_costs(points[rows], targets, power)
        np.subtract(block, block.min(1, keepdims=True), out=costs[rows, :size])
        np.minimum(floors, costs[rows, :size].min(0), out=floors)
        costs[rows, size:] = np.inf
    for rows in row_blocks(costs):
        costs[rows, :size] -= floors
    return costs


def row_blocks(costs: NDArray) -> Iterator[slice]:
    """Go through the rows in blocks that fit the cache."""
    step = max(1, _COSTS_AT_ONCE // costs.shape[1])
    return (slice(start, start + step) for start in range(0, len(costs), step))
