"""A batch of balanced k-d trees, and the search for each target's close sources in plain torch."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

_MAX_LEAF_SIZE = 32
#: The search holds about this many coordinate differences at a time.
_SEARCH_ELEMENTS = 2**24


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
    return closest(tree, targets, clouds)[0]


def closest(tree: Tree, targets: Tensor, clouds: Tensor) -> tuple[Tensor, Tensor]:
    """Return what `nearest` does, and the entry of ``tree.rows`` that lies at that distance."""
    n_leaves = tree.leaves.shape[1]
    nodes = torch.ones_like(clouds)
    for _ in range(n_leaves.bit_length() - 1):
        left, right = (_to_box(tree, targets, clouds, 2 * nodes + side) for side in (0, 1))
        nodes = 2 * nodes + (right < left)
    best, slots = _to_leaf(tree, targets, clouds, nodes - n_leaves).min(-1)
    found = tree.rows[clouds, nodes - n_leaves, slots]
    # Boxes that can only tie are passed over: a heap of equal points fills any number of them.
    limits = torch.where(best > 0, best * (1 - torch.finfo(best.dtype).eps), -1)
    for which, rows, squared in _visit(tree, targets, clouds, limits):
        least, slots = squared.min(-1, keepdim=True)
        least, rows = least[:, 0], rows.gather(1, slots)[:, 0]
        best.scatter_reduce_(0, which, least, "amin")
        winners = torch.full_like(found, -2)
        winners.scatter_reduce_(0, which, rows.where(least == best[which], -2), "amax")
        found = found.where(winners == -2, winners)
        torch.minimum(limits, best, out=limits)
    return best, found


def within(
    tree: Tree, targets: Tensor, clouds: Tensor, limits: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Find the points whose squared distance to each target is at most its limit ``(T,)``.

    Returns the rows ``(T, width)`` of the first `width` of them, padded with -1,
    and how many there are in all ``(T,)``.
    """
    found = clouds.new_full((len(targets), width + 1), -1)  # The last column takes the overflow.
    counts = torch.zeros_like(clouds)
    for which, rows, squared in _visit(tree, targets, clouds, limits):
        visit, slot = ((squared <= limits[which, None]) & (rows >= 0)).nonzero(as_tuple=True)
        target = which[visit]
        rank = torch.arange(len(target), device=target.device) - torch.searchsorted(target, target)
        found[target, (counts[target] + rank).clamp(max=width)] = rows[visit, slot]
        counts.index_add_(0, target, torch.ones_like(target))
    return found[:, :width], counts


def _visit(
    tree: Tree, targets: Tensor, clouds: Tensor, limits: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield sorted targets, and the rows and squared distances of a leaf within their limit."""
    _, n_leaves, dim, leaf_size = tree.leaves.shape
    size = _SEARCH_ELEMENTS // (dim * leaf_size)
    sides = torch.arange(2, device=clouds.device)
    stack = [(torch.arange(len(clouds), device=clouds.device), torch.ones_like(clouds), 1)]
    while stack:
        which, nodes, level_size = stack.pop()
        if len(which) > size:
            parts = zip(which.split(size), nodes.split(size), strict=True)
            stack.extend(reversed([(*part, level_size) for part in parts]))
        elif level_size < n_leaves:
            which, nodes = which.repeat_interleave(2), (2 * nodes[:, None] + sides).flatten()
            near = _to_box(tree, targets[which], clouds[which], nodes) <= limits[which]
            keep = near.nonzero()[:, 0]  # Each use of a mask would wait for the device.
            stack.append((which[keep], nodes[keep], 2 * level_size))
        else:
            cloud, leaf = clouds[which], nodes - n_leaves
            yield which, tree.rows[cloud, leaf], _to_leaf(tree, targets[which], cloud, leaf)


def _to_box(tree: Tree, targets: Tensor, clouds: Tensor, nodes: Tensor) -> Tensor:
    closest = targets.clamp(tree.lower[clouds, nodes], tree.upper[clouds, nodes])
    return (closest - targets).square().sum(-1)


def _to_leaf(tree: Tree, targets: Tensor, clouds: Tensor, leaves: Tensor) -> Tensor:
    return (tree.leaves[clouds, leaves] - targets[..., None]).square().sum(-2)
