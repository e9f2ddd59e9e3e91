"""Nearest neighbours between clouds, from coordinate differences."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.ops.neighbors import _nearest_packets, _packet_tree
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunks
from pointcloud_manifold.ops.runtime.operators import torch_op
from pointcloud_manifold.ops.runtime.scaling import magnitude


def nearest_indices(queries: Tensor, targets: Tensor) -> Tensor:
    """Return the row of the nearest target for each query, without gradient.

    Distances come from coordinate differences: ``|x|^2 + |y|^2 - 2 x.y`` cancels far from the
    origin. The CPU searches trees, and other devices scan all pairs. Memory is linear in the
    clouds' sizes. Ties go to any of the nearest targets.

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
    return _search(queries.detach(), targets.detach(), False)


def nearest_both_ways(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``nearest_indices(a, b)`` and ``nearest_indices(b, a)``, sharing their work."""
    return _search(a.detach(), b.detach(), True)


def _empty_rows(a: Tensor, b: Tensor, both: bool) -> Any:
    to_b, to_a = (x.new_empty(x.shape[:2], dtype=torch.int64) for x in (a, b))
    return (to_b, to_a) if both else to_b


@torch_op(_empty_rows)
def _search(a: Tensor, b: Tensor, both: bool) -> Any:
    if a.numel() == 0:
        return _empty_rows(a, b, both)
    search: Any = _on_device
    if dispatch.uses_numba(a):
        a, b = (_packet_tree.build(x.numpy()) for x in _in_range(a, b))  # type: ignore[assignment]
        search = _in_trees
    return (search(a, b), search(b, a)) if both else search(a, b)


def _in_range(a: Tensor, b: Tensor) -> list[Tensor]:
    """Make the clouds finite, as the trees need, and scale them so that their squares are too."""
    largest = np.maximum(*(np.abs(x.numpy()).max((1, 2)) for x in (a, b)))
    if largest.min() > 2.0**-8 and largest.max() < 2.0**40:
        return [a, b]
    unit = torch.maximum(magnitude(a), magnitude(b))
    return [(x / unit).mul_(2.0**50).nan_to_num_(0, 0, 0) for x in (a, b)]


def _in_trees(queries: Any, targets: Any) -> Tensor:
    return torch.from_numpy(_nearest_packets.search(queries, targets))


def _on_device(queries: Tensor, targets: Tensor) -> Tensor:
    if dispatch.uses_triton(queries):
        name = "neighbors._all_pairs_triton:nearest"
        return dispatch.run_triton(name, (), _scan, queries, targets)[0]
    return _scan(queries, targets)[0]


def _scan(queries: Tensor, targets: Tensor) -> tuple[Tensor]:
    parts = []
    for rows in chunks(queries.shape[1], targets[..., 0].numel(), queries.device):
        axes = zip(queries[:, rows, None].unbind(3), targets[:, None].unbind(3), strict=True)
        squared = functools.reduce(Tensor.add_, ((x - y).square_() for x, y in axes))
        parts.append(squared.argmin(2))
    return (torch.cat(parts, 1),)
