"""The kernels of sample elimination: how crowded each point is, and the heap that drops them."""

import math

import numpy as np

from pointcloud_manifold.ops.runtime.jit import jit


@jit()
def link(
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
def drop_crowded(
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
