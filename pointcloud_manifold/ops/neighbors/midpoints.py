"""Midpoints between neighbours, where points can be added to a cloud without leaving its shape."""

import math

import numpy as np
from scipy.spatial import KDTree

from pointcloud_manifold.ops.runtime.jit import jit
from pointcloud_manifold.ops.runtime.threads import parallel_for

#: New points go between two points only if each is among the other's this many nearest.
_NEIGHBOURS = 12
#: And only if they are at most this many times the local spacing apart.
_WIDEST = 10
#: A point lies between two others if the cosine of the turn at it, on the way from one to the
#: other, exceeds this.
_STRAIGHT = 0.4


def midpoints(points: np.ndarray) -> np.ndarray:
    """Return the midpoints of mutual neighbours that have no other point between them.

    `points` ``(n, D)`` are in float64, distinct, and at least two.
    """
    tree, ranks = KDTree(points), range(2, min(_NEIGHBOURS + 1, len(points)) + 1)
    shape, (size, dim) = (len(points), len(ranks)), points.shape
    gaps, near, edges = np.empty(shape), np.empty(shape, np.int64), np.zeros(shape, bool)

    def search(start: int, stop: int) -> None:
        rows = tree.indices[start:stop]  # In this order, successive queries visit the same nodes.
        gaps[rows], near[rows] = tree.query(points[rows], k=ranks)

    parallel_for(search, size, seconds=size * min(3e-7 * 2**dim, 1e-9 * dim * size))
    # In a small cluster, even a far point is among the nearest: so compare with the local spacing.
    spacing = np.maximum(gaps[:, (len(ranks) - 1) // 4], np.median(gaps[:, 0]))
    arrays = np.ascontiguousarray(points), near, gaps, _WIDEST * spacing, edges
    parallel_for(lambda *span: _mark_edges(*arrays, *span), size, seconds=2e-7 * dim * size)
    own, slots = edges.nonzero()
    return points[own] + (points[near[own, slots]] - points[own]) / 2


@jit()
def _mark_edges(
    points: np.ndarray,
    near: np.ndarray,
    gaps: np.ndarray,
    widest: np.ndarray,
    edges: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Mark in `edges` the pairs of `near` that get a midpoint, each pair once."""
    for own in range(start, stop):
        for slot, other in enumerate(near[own]):
            if other <= own or gaps[own, slot] > min(widest[own], widest[other]):
                continue
            is_edge = own in near[other]
            for turn, third in enumerate(near[own]):
                if not is_edge:
                    break
                product = squared = 0.0
                for axis in range(points.shape[1]):
                    step = points[third, axis] - points[own, axis]
                    onward = points[other, axis] - points[own, axis] - step
                    product, squared = product + step * onward, squared + onward * onward
                is_edge = product <= _STRAIGHT * (gaps[own, turn] * math.sqrt(squared))
            edges[own, slot] = is_edge
