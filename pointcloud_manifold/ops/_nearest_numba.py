"""An exhaustive nearest-neighbour scan in any dimension, vectorized across queries.

It takes queries as ``(D, n)``, so that one target meets a run of queries in vector registers and
no reduction crosses lanes. It writes into `nearest`, which must start at zero.
"""

import numpy as np

from pointcloud_manifold.ops._jit import jit

#: Queries scanned together; their coordinates and running minima stay in the L1 cache.
_BLOCK = 512


@jit(fastmath={"contract"})
def scan(queries: np.ndarray, targets: np.ndarray, nearest: np.ndarray) -> None:
    """Match ``(D, n)`` queries to ``(m, D)`` targets."""
    best = np.empty(_BLOCK, queries.dtype)
    squared = np.empty(_BLOCK, queries.dtype)
    for start in range(0, len(nearest), _BLOCK):
        found = nearest[start : start + _BLOCK]
        for i in range(_BLOCK):
            best[i], squared[i] = np.inf, 0
        for j in range(len(targets)):
            for axis in range(len(queries)):
                xs, target = queries[axis][start : start + _BLOCK], targets[j, axis]
                for i in range(len(found)):
                    squared[i] += (xs[i] - target) * (xs[i] - target)
            for i in range(len(found)):
                total, least, index = squared[i], best[i], found[i]
                found[i] = np.int32(j) if total < least else index
                best[i] = total if total < least else least
                squared[i] = 0
