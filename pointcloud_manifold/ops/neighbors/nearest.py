"""Nearest neighbours between clouds, from coordinate differences."""

import math

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.ops.neighbors import _nearest_packets, _packet_tree, _tree
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.scaling import magnitude

#: Above this dimension, the torch path's tree is slower than its scan.
_TREE_MAX_DIM = 8
#: Pairs of points whose distances the torch path holds at once.
_PAIRS_PER_CHUNK = 2**26
#: Past this many pairs for each point, the torch path searches a tree.
_MAX_PAIRS_PER_POINT = 2**13
#: Triton's scan moves no pair through memory, and is kept for this many times longer.
_TRITON_LEAD = 16


def nearest_indices(queries: Tensor, targets: Tensor) -> Tensor:
    """Return the row of the nearest target for each query, without gradient.

    Distances come from coordinate differences: ``|x|^2 + |y|^2 - 2 x.y`` cancels far from the
    origin. Memory is linear in the clouds' sizes. Ties go to any of the nearest targets.

    Parameters
    ----------
    queries : Tensor, shape (B, n, D)
    targets : Tensor, shape (B, m, D)
        Not empty, of the queries' dtype (float32 or float64) and device. If either cloud of a
        pair is not finite, its rows are valid but mean nothing.

    Returns
    -------
    Tensor of int64, shape (B, n)
    """
    return _search(queries, targets, both=False)[0]


def nearest_both_ways(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``nearest_indices(a, b)`` and ``nearest_indices(b, a)``, sharing their work."""
    to_b, to_a = _search(a, b, both=True)
    return to_b, to_a


@dispatch.uncompiled
def _search(a: Tensor, b: Tensor, both: bool) -> list[Tensor]:
    if a.numel() == 0:
        return [x.new_empty(x.shape[:2], dtype=torch.int64) for x in (a, b)]
    a, b = _in_range(a.detach(), b.detach())
    (_, n, dim), m = a.shape, b.shape[1]
    if dispatch.uses_numba(a):
        trees = _packet_tree.build(a.numpy()), _packet_tree.build(b.numpy())
        ways = [trees, trees[::-1]][: 1 + both]
        return [torch.from_numpy(_nearest_packets.search(*way)) for way in ways]
    pairs, triton = [(a, b), (b, a)][: 1 + both], dispatch.uses_triton(a)
    most = _MAX_PAIRS_PER_POINT * (_TRITON_LEAD if triton else 1)
    if dim <= _TREE_MAX_DIM and n * m > most * (n + m):
        return [_by_torch_tree(*pair) for pair in pairs]
    if triton:
        from pointcloud_manifold.ops.neighbors import _nearest_triton  # Triton is optional.

        return [_nearest_triton.scan(*pair) for pair in pairs]
    return _by_chunks(a, b, both)


def _in_range(a: Tensor, b: Tensor) -> list[Tensor]:
    """Scale each pair exactly, to be as large as finite squared distances allow."""
    if dispatch.uses_numba(a):  # There it costs little to look, and ordinary units need no scaling.
        largest = np.maximum(*(np.abs(x.numpy()).max((1, 2)) for x in (a, b)))
        if largest.min() > 2.0**-8 and largest.max() < 2.0**40:
            return [a, b]
    unit = torch.maximum(magnitude(a), magnitude(b))
    top = 2.0 ** (math.frexp(torch.finfo(a.dtype).max)[1] // 2 - 10)
    return [(x / unit).mul_(top).nan_to_num_(0, 0, 0) for x in (a, b)]


def _by_torch_tree(queries: Tensor, targets: Tensor) -> Tensor:
    n_clouds, n_queries, _ = queries.shape
    clouds = torch.arange(n_clouds * n_queries, device=queries.device) // n_queries
    _, rows = _tree.closest(_tree.build_tree(targets), queries.flatten(0, 1), clouds)
    # Padding, at row -1, repeats a cloud's last point.
    return rows.view(n_clouds, n_queries) % targets.shape[1]


def _by_chunks(a: Tensor, b: Tensor, both: bool) -> list[Tensor]:
    (n_clouds, n, dim), m = a.shape, b.shape[1]
    n_rows = min(n, max(1, _PAIRS_PER_CHUNK // m))
    n_together = max(1, _PAIRS_PER_CHUNK // (n_rows * m))
    columns, least = b.mT.contiguous(), b.new_full((n_clouds, m), torch.inf)
    to_b, to_a = (x.new_zeros(x.shape[:2], dtype=torch.int64) for x in (a, b))
    for first in range(0, n_clouds, n_together):
        clouds = slice(first, first + n_together)
        for start in range(0, n, n_rows):
            rows = slice(start, start + n_rows)
            squared = (a[clouds, rows, :1] - columns[clouds, :1]).square_()
            gaps = torch.empty_like(squared)
            for axis in range(1, dim):
                torch.sub(a[clouds, rows, axis, None], columns[clouds, axis, None], out=gaps)
                squared.addcmul_(gaps, gaps)
            to_b[clouds, rows] = squared.argmin(2)
            if both:
                values, found = squared.min(1)
                to_a[clouds] = torch.where(values < least[clouds], start + found, to_a[clouds])
                least[clouds].clamp_(max=values)
            del squared, gaps
    return [to_b, to_a][: 1 + both]
