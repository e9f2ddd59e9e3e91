"""Maxima over each point's neighbours, the neighbours that attain them, and their gradients."""

import numpy as np

from pointcloud_manifold.ops.runtime.jit import jit, kernel
from pointcloud_manifold.ops.runtime.simd import (
    WIDE,
    address,
    advance,
    full,
    load,
    store,
    where_less,
    zeros,
)
from pointcloud_manifold.ops.runtime.simd_integer import integer_zeros


@jit(fastmath={"contract"})
def pool_neighbors(
    terms: np.ndarray, graph: np.ndarray, bias: np.ndarray, slope: float, out: np.ndarray,
    slots: np.ndarray,
) -> None:  # fmt: skip
    """Fill `out`, and `slots` with each maximum's column in `graph`. Both are ``(B, n, C)``.

    `terms` holds the C values that each point contributes as a neighbour. If it has 2 C columns,
    the others are what the point adds to its own result. A NaN reaches the result only from the
    first neighbour, which is the point itself.
    """
    n_points, k = graph.shape[1:]
    width, stride = out.shape[2], terms.shape[2]
    vectorized = width - width % (2 * WIDE)
    slope = terms.dtype.type(slope)
    for cloud in range(len(graph)):
        values = address(terms[cloud])
        for i in range(n_points):
            near, result = address(graph[cloud, i]), address(out[cloud, i])
            winners = address(slots[cloud, i])
            for c in range(0, vectorized, 2 * WIDE):
                row = advance(values, near[0] * stride + c)
                low, high = load(row, 0), load(row, WIDE)
                low_slot = high_slot = integer_zeros(low)
                for j in range(1, k):
                    row, slot = advance(values, near[j] * stride + c), full(low_slot, j)
                    these, those = load(row, 0), load(row, WIDE)
                    larger = where_less(low, these, these, low)
                    low_slot, low = where_less(low, larger, slot, low_slot), larger
                    larger = where_less(high, those, those, high)
                    high_slot, high = where_less(high, larger, slot, high_slot), larger
                store(result, c, low)
                store(result, c + WIDE, high)
                store(winners, c, low_slot)
                store(winners, c + WIDE, high_slot)
            for c in range(vectorized, width):
                best, winner = values[near[0] * stride + c], 0
                for j in range(1, k):
                    value = values[near[j] * stride + c]
                    best, winner = (value, j) if value > best else (best, winner)
                result[c], winners[c] = best, winner
            if stride > width:
                centre = advance(values, i * stride + width)
                for c in range(width):
                    result[c] += centre[c]
            for c in range(width):
                total = result[c] + bias[c]
                result[c] = total if total > 0 else slope * total


@kernel
def unpool_neighbors(
    gradient: np.ndarray, out: np.ndarray, slots: np.ndarray, graph: np.ndarray, slope: float,
    grad_values: np.ndarray, grad_centres: np.ndarray, centres: np.ndarray,
) -> int:  # fmt: skip
    """Write the gradients ``(B n, C)`` of both halves of :func:`pool_neighbors`' `terms`.

    Just before a maximum over all points, most points carry no gradient. So `grad_centres` holds
    only those that do, `centres` says which they are, and their number is returned.
    """
    n_points, width = out.shape[1:]
    slope, count = out.dtype.type(slope), 0
    starts = zeros((graph.shape[2],), np.intp)
    for cloud in range(len(graph)):
        target = address(grad_values[cloud * n_points])
        for place in range(n_points * width):
            target[place] = 0
        for i in range(n_points):
            passed, carries = address(grad_centres[count]), False
            for c in range(width):
                value = gradient[cloud, i, c]
                passed[c] = value if out[cloud, i, c] > 0 else slope * value
                carries |= value != 0
            if carries:
                centres[count] = cloud * n_points + i
                count += 1
                for j in range(len(starts)):
                    starts[j] = graph[cloud, i, j] * width
                winners, start = address(slots[cloud, i]), address(starts)
                for c in range(width):
                    target[start[winners[c]] + c] += passed[c]
    return count
