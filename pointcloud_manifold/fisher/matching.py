"""Pair up the rows of two clouds, in a way that does not depend on their order."""

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.transport.assignment import MAX_POINTS, assign


def match_rows(a: NDArray, b: NDArray, frame: NDArray) -> tuple[NDArray, NDArray]:
    """Return the row orders of `a` and `b` in which ``(a - b) @ frame`` is smallest.

    Shuffling either cloud, or swapping the two, gives the same ordered clouds.
    """
    if len(a) > MAX_POINTS:
        raise ValueError(
            f"clouds of {len(a)} points are too large to match, expected at most {MAX_POINTS}: "
            "resample them"
        )
    first, second = np.lexsort(a.T), np.lexsort(b.T)
    if a[first].tolist() > b[second].tolist():
        return match_rows(b, a, frame)[::-1]
    # Moving a cloud as a whole changes the cost of all assignments alike.
    x, y = ((rows - rows.mean(0)) @ frame for rows in (a[first], b[second]))
    return first, second[assign(x, y)]
