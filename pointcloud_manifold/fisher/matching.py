"""Pair up the rows of two clouds, in a way that does not depend on their order."""

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold._limits import MAX_MATCHED_POINTS, check_size
from pointcloud_manifold.ops.transport.assignment import assign


def match_rows(a: NDArray, b: NDArray, frame: NDArray) -> tuple[NDArray, NDArray]:
    """Return the row orders of `a` and `b` in which ``(a - b) @ frame`` is smallest.

    Shuffling either cloud, or swapping the two, gives the same ordered clouds.
    """
    check_size(len(a), "points", MAX_MATCHED_POINTS, "resample clouds that are too large to match")
    first, second = np.lexsort(a.T), np.lexsort(b.T)
    if a[first].tolist() > b[second].tolist():
        return match_rows(b, a, frame)[::-1]
    # Moving a cloud as a whole changes the cost of all assignments alike.
    x, y = ((rows - rows.mean(0)) @ frame for rows in (a[first], b[second]))
    return first, second[assign(x, y)]
