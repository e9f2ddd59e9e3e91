"""A batch of balanced k-d trees on the CPU, and the search for the points near each target."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime.jit import kernel
from pointcloud_manifold.ops.runtime.simd import zeros
from pointcloud_manifold.ops.runtime.threads import parallel_for

_MAX_LEAF_SIZE = 32


class Tree(NamedTuple):
    """Complete binary trees: node 1 is the root, and node k has children 2k and 2k + 1."""

    #: (B, 2 * n_leaves, D): corners of each node's bounding box. Node 0 is unused.
    lower: Tensor
    upper: Tensor
    #: (B, n_leaves, D, leaf_size): the points.
    leaves: Tensor
    #: (B, n_leaves, leaf_size): their rows among all B * n points, or -1 for padding.
    rows: Tensor


def build_tree(points: Tensor) -> Tree:
    """Halve clouds ``(B, n, D)`` along their widest axis until the parts are small."""
    n_clouds, n_points, dim = points.shape
    n_leaves = 2 ** max(0, math.ceil(math.log2(n_points / _MAX_LEAF_SIZE)))
    slots = torch.arange(n_leaves * math.ceil(n_points / n_leaves), device=points.device)
    starts = torch.arange(n_clouds, device=points.device)[:, None] * n_points
    rows = torch.where(slots < n_points, starts + slots, -1)[:, None]

    # Coordinates lead, so that halving every node is a view.
    nodes = points.permute(2, 0, 1)[:, :, None, slots.clamp(max=n_points - 1)].contiguous()
    lowers, uppers = [nodes.amin(-1)], [nodes.amax(-1)]
    while rows.shape[1] < n_leaves:
        axis = (uppers[-1] - lowers[-1]).argmax(0)
        order = nodes.gather(0, axis[None, ..., None].expand(1, *rows.shape))[0].argsort(-1)
        rows = rows.gather(-1, order).view(n_clouds, 2 * rows.shape[1], -1)
        nodes = nodes.gather(-1, order.expand_as(nodes)).view(dim, *rows.shape)
        lowers.append(nodes.amin(-1))
        uppers.append(nodes.amax(-1))
    lower, upper = (
        torch.cat([levels[0], *levels], -1).permute(1, 2, 0).contiguous()
        for levels in (lowers, uppers)
    )
    return Tree(lower, upper, nodes.permute(1, 2, 0, 3).contiguous(), rows.contiguous())


def nearest(tree: Tree, targets: Tensor, clouds: Tensor) -> Tensor:
    """Return the squared distance from each target ``(T, D)`` to its cloud ``(T,)``."""
    limits = targets.new_full((len(targets),), torch.inf)
    _run(tree, targets, clouds, limits, 0, shrink=True)
    return limits


def within(
    tree: Tree, targets: Tensor, clouds: Tensor, limits: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Find the points whose squared distance to each target is at most its limit ``(T,)``.

    Returns the rows ``(T, width)`` of the first `width` of them, padded with -1, and how many
    there are in all ``(T,)``.
    """
    return _run(tree, targets, clouds, limits, width, shrink=False)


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


@kernel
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
    stack, gaps = zeros((64,), np.int64), zeros((64,), np.float64)
    squared = zeros((leaf_size,), np.float64)
    hits = zeros((width + 1,), np.int64)  # The last slot takes the overflow.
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
