"""Find all points within a distance of each target, in the k-d trees of `_packet_tree`."""

import functools
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.ops.neighbors import _packet_tree
from pointcloud_manifold.ops.neighbors._packet_tree import BOX, LEAF, MAX_DEPTH, Trees
from pointcloud_manifold.ops.runtime.jit import kernel
from pointcloud_manifold.ops.runtime.simd import address, full, load, stack, zeros
from pointcloud_manifold.ops.runtime.simd_integer import bits_at_most
from pointcloud_manifold.ops.runtime.threads import parallel_for


def build(clouds: Tensor) -> Trees:
    """Return the trees of `clouds` ``(B, n, D)``, with rows that count through the whole batch.

    The copies of a cloud's last point, which pad its leaves, get the row -1.
    """
    trees = _packet_tree.build(clouds.numpy())
    is_last = trees.rows == trees.n_points - 1
    rows = trees.rows + trees.n_points * np.arange(len(clouds))[:, None]
    return trees._replace(rows=np.where(is_last & (is_last.cumsum(1) > 1), -1, rows))


def within(
    trees: Trees, targets: Tensor, clouds: Tensor, limits: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Find the points whose squared distance to each of T targets is at most its limit.

    `clouds` ``(T,)`` says which tree each target searches. Returns the rows ``(T, width)`` of the
    first `width` points, padded with -1, and how many there are in all ``(T,)``.
    """
    found, counts = clouds.new_empty((len(targets), width)), torch.empty_like(clouds)
    arrays = [x.contiguous().numpy() for x in (targets, clouds, limits, found, counts)]
    task = functools.partial(_search, trees[:4], *arrays)
    parallel_for(task, len(targets), len(targets) * (5e-7 + 2e-9 * width))
    return found, counts


@kernel
def _search(
    trees: Any,
    targets: NDArray,
    clouds: NDArray,
    limits: NDArray,
    found: NDArray,
    counts: NDArray,
    start: int,
    stop: int,
) -> None:
    leaves, rows, nodes, spans = trees
    _, n_leaves, tree_dim, _ = leaves.shape
    dim, width = targets.shape[1], found.shape[1]
    pending = stack(address(spans), MAX_DEPTH)
    hits = zeros((width + 1,), np.int64)  # The last slot takes the overflow.
    for target in range(start, stop):
        cloud, limit, count = clouds[target], limits[target], 0
        pending[0], depth = 1, 1
        while depth:
            depth -= 1
            node, to_box = pending[depth], 0.0
            for axis in range(dim):
                x = targets[target, axis]
                low, high = (
                    nodes[cloud, node, BOX + axis],
                    nodes[cloud, node, BOX + tree_dim + axis],
                )
                to_box += (min(max(x, low), high) - x) ** 2
            if to_box > limit:
                continue
            if node < n_leaves:
                pending[depth], pending[depth + 1] = 2 * node + 1, 2 * node
                depth += 2
                continue
            leaf = cloud * n_leaves + spans[node, 0]
            squared = full(load(address(leaves), 0), 0)
            for axis in range(dim):
                gap = load(address(leaves), (leaf * tree_dim + axis) * LEAF) - targets[target, axis]
                squared += gap * gap
            are_close = bits_at_most(squared, full(squared, limit))
            for lane in range(LEAF if are_close else 0):
                hits[min(count, width)] = row = address(rows)[leaf * LEAF + lane]
                count += (are_close >> lane) & (row >= 0)
        counts[target] = count
        for slot in range(width):
            found[target, slot] = hits[slot] if slot < count else -1
