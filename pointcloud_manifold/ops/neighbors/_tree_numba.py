"""The searches of `_tree`, with the same signatures, as threaded Numba kernels."""

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.ops.neighbors._tree import Tree
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.jit import jit
from pointcloud_manifold.ops.runtime.threads import parallel_for


def nearest(tree: Tree, targets: Tensor, clouds: Tensor) -> Tensor:
    """Return the squared distance from each target to its cloud."""
    limits = targets.new_full((len(targets),), torch.inf)
    _run(tree, targets, clouds, limits, 0, shrink=True)
    return limits


def within(
    tree: Tree, targets: Tensor, clouds: Tensor, limits: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Return the rows of the first `width` points within each target's limit, and their number."""
    return _run(tree, targets, clouds, limits, width, shrink=False)


@dispatch.uncompiled
def _run(
    tree: Tree, targets: Tensor, clouds: Tensor, limits: Tensor, width: int, shrink: bool
) -> tuple[Tensor, Tensor]:
    found, counts = clouds.new_empty((len(targets), width)), torch.empty_like(clouds)
    arrays = [t.contiguous().numpy() for t in (*tree, targets, clouds, limits, found, counts)]
    parallel_for(
        lambda start, stop: _search(start, stop, shrink, *arrays),
        len(targets),
        len(targets) * (5e-7 + 2e-9 * width),
    )
    return found, counts


@jit()
def _search(
    start: int,
    stop: int,
    shrink: bool,
    lower: np.ndarray,
    upper: np.ndarray,
    leaves: np.ndarray,
    rows: np.ndarray,
    targets: np.ndarray,
    clouds: np.ndarray,
    limits: np.ndarray,
    found: np.ndarray,
    counts: np.ndarray,
) -> None:
    """List the points within each limit or, with `shrink`, lower it to the nearest point's."""
    _, n_leaves, dim, leaf_size = leaves.shape
    width = found.shape[1]
    stack = np.empty(64, np.int64)
    gaps = np.empty(64, np.float64)
    squared = np.empty(leaf_size, np.float64)
    hits = np.empty(width + 1, np.int64)  # The last slot takes the overflow.
    for target in range(start, stop):
        cloud, limit, count = clouds[target], limits[target], 0
        stack[0], gaps[0], depth = 1, 0.0, 1
        while depth:
            depth -= 1
            node = stack[depth]
            if gaps[depth] > limit:
                continue
            if node < n_leaves:
                a, b = 2 * node, 2 * node + 1
                gap_a = gap_b = 0.0
                for axis in range(dim):
                    x = targets[target, axis]
                    gap_a += (min(max(x, lower[cloud, a, axis]), upper[cloud, a, axis]) - x) ** 2
                    gap_b += (min(max(x, lower[cloud, b, axis]), upper[cloud, b, axis]) - x) ** 2
                flip = int(shrink and gap_b < gap_a)  # The nearer child lowers the limit sooner.
                stack[depth + flip], gaps[depth + flip] = b, gap_b
                stack[depth + 1 - flip], gaps[depth + 1 - flip] = a, gap_a
                depth += 2
                continue
            leaf = node - n_leaves
            for slot in range(leaf_size):
                squared[slot] = 0.0
            for axis in range(dim):
                x = targets[target, axis]
                for slot in range(leaf_size):
                    squared[slot] += (leaves[cloud, leaf, axis, slot] - x) ** 2
            if shrink:
                for slot in range(leaf_size):
                    limit = min(limit, squared[slot])
            else:
                for slot in range(leaf_size):
                    row = rows[cloud, leaf, slot]
                    hits[min(count, width)] = row
                    count += (squared[slot] <= limit) & (row >= 0)
        limits[target], counts[target] = limit, count
        for slot in range(width):
            found[target, slot] = hits[slot] if slot < count else -1
