"""The loop of sample elimination, which drops the most crowded point again and again."""

import numpy as np

from pointcloud_manifold.ops.runtime.jit import kernel


@kernel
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

    `starts`, `neighbours` and `weights` are the rows of a sparse matrix in CSR form.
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
