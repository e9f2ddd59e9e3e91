"""Midpoints between neighbours, where points can be added to a cloud without leaving its shape."""

import numpy as np
from scipy.spatial import KDTree

from pointcloud_manifold.ops.runtime.chunks import chunks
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
    gaps, near = np.empty(shape), np.empty(shape, np.int64)

    def search(start: int, stop: int) -> None:
        rows = tree.indices[start:stop]  # In this order, successive queries visit the same nodes.
        gaps[rows], near[rows] = tree.query(points[rows], k=ranks)

    parallel_for(search, size, seconds=size * min(3e-7 * 2**dim, 1e-9 * dim * size))
    # In a small cluster, even a far point is among the nearest: so compare with the local spacing.
    widest = _WIDEST * np.maximum(gaps[:, (len(ranks) - 1) // 4], np.median(gaps[:, 0]))
    is_close = gaps <= np.minimum(widest[:, None], widest[near])
    own, slots = (is_close & (near > np.arange(size)[:, None])).nonzero()  # each pair once
    pairs = np.stack([own, near[own, slots]])
    parts = (pairs[:, rows] for rows in chunks(len(own), len(ranks) * dim, in_cache=True))
    return np.concatenate([_free_midpoints(points, near, gaps, *part) for part in parts])


def _free_midpoints(
    points: np.ndarray, near: np.ndarray, gaps: np.ndarray, own: np.ndarray, other: np.ndarray
) -> np.ndarray:
    """Return the midpoints of those pairs that are mutual neighbours with no point between them."""
    edges = points[other] - points[own]
    # The two legs of a detour from one point to the other, by way of each neighbour of the first.
    first = points.take(near[own], axis=0) - points[own, None]
    second = edges[:, None] - first
    lengths = gaps[own] * np.sqrt(np.einsum("ekd,ekd->ek", second, second))
    is_between = np.einsum("ekd,ekd->ek", first, second) > _STRAIGHT * lengths
    is_free = (near[other] == own[:, None]).any(1) & ~is_between.any(1)
    return (points[own] + edges / 2)[is_free]
