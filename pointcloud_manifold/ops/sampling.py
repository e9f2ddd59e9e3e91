"""Random sampling: generators from seeds, and even subsets of a surface's samples."""

import math

import numpy as np
from scipy.spatial import KDTree

from pointcloud_manifold.ops._jit import jit


def eliminate_samples(candidates: np.ndarray, n_points: int, area: float) -> np.ndarray:
    """Return the rows of `n_points` evenly spaced candidates, in increasing order.

    The most crowded candidate is dropped until `n_points` remain. A neighbour at distance d
    adds ``(1 - d / s)^8`` to the crowding, where s is the spacing of a hexagonal packing.

    Parameters
    ----------
    candidates : ndarray, shape (m, D)
        Uniform samples of a surface; about five for each point wanted.
    n_points : int
        How many to keep, at most m.
    area : float
        The surface's area.

    References
    ----------
    Yuksel, "Sample Elimination for Generating Poisson Disk Sample Sets".
    """
    spacing = math.sqrt(2 * area / (math.sqrt(3) * n_points))
    # Capping the weight of very close pairs keeps dense clumps from being emptied altogether.
    shortest = 0.65 * (1 - (n_points / len(candidates)) ** 1.5)
    points = np.ascontiguousarray(candidates / spacing, np.float64)
    pairs = KDTree(points, balanced_tree=False).query_pairs(1.0, output_type="ndarray")
    starts = np.zeros(len(points) + 1, np.int64)
    np.cumsum(np.bincount(pairs.ravel(), minlength=len(points)), out=starts[1:])
    neighbours, weights = np.empty(pairs.size, np.int32), np.empty(pairs.size)
    crowding = np.zeros(len(points))
    _link(points, pairs, shortest, starts[:-1].copy(), neighbours, weights, crowding)
    heap = np.argsort(-crowding)
    _drop_crowded(heap, crowding[heap], crowding, starts, neighbours, weights, n_points)
    return np.sort(heap[:n_points])


@jit()
def _link(
    points: np.ndarray,
    pairs: np.ndarray,
    shortest: float,
    cursors: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    crowding: np.ndarray,
) -> None:
    """Fill each point's list of neighbours and weights, which starts at its cursor."""
    for pair in range(len(pairs)):
        squared = 0.0
        for axis in range(points.shape[1]):
            squared += (points[pairs[pair, 0], axis] - points[pairs[pair, 1], axis]) ** 2
        weight = (1 - max(math.sqrt(squared), shortest)) ** 8
        for end in range(2):
            point = pairs[pair, end]
            neighbours[cursors[point]], weights[cursors[point]] = pairs[pair, 1 - end], weight
            cursors[point] += 1
            crowding[point] += weight


@jit()
def _drop_crowded(
    heap: np.ndarray,
    keys: np.ndarray,
    crowding: np.ndarray,
    starts: np.ndarray,
    neighbours: np.ndarray,
    weights: np.ndarray,
    n_points: int,
) -> None:
    """Pop a max-heap down to `n_points`.

    Crowding only falls, so a stale key is an upper bound and is renewed when it reaches the top.
    """
    size = len(heap)
    while size > n_points:
        point = heap[0]
        if crowding[point] >= keys[0]:
            for link in range(starts[point], starts[point + 1]):
                crowding[neighbours[link]] -= weights[link]
            size -= 1
            point = heap[size]
        key, slot, child = crowding[point], 0, 1
        while child < size:
            child += child + 1 < size and keys[child + 1] > keys[child]
            if keys[child] <= key:
                break
            heap[slot], keys[slot] = heap[child], keys[child]
            slot, child = child, 2 * child + 1
        heap[slot], keys[slot] = point, key
