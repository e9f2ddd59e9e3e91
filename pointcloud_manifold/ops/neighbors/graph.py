"""Graphs of the k nearest neighbours within clouds, in any number of dimensions."""

import math

import torch
from torch import Tensor

from pointcloud_manifold._limits import check_size
from pointcloud_manifold.ops.neighbors import _graph_numba
from pointcloud_manifold.ops.neighbors._graph_search import (
    by_cells,
    by_tree,
    without_surplus_copies,
)
from pointcloud_manifold.ops.runtime import dispatch, threads
from pointcloud_manifold.ops.runtime.chunks import blocks
from pointcloud_manifold.ops.runtime.operators import torch_op

#: Up to this dimension, distances come from coordinate differences.
_MAX_DIFFERENCED_DIM = 8
#: From this size on, a search beats comparing all pairs.
_MIN_SEARCHED_POINTS = 8192


def knn_graph(features: Tensor, k: int) -> Tensor:
    """Return the rows of each point's k nearest points, nearest first, without gradient.

    A point is always its own first neighbour, even if it is not finite. Ties go to any of the
    nearest points. In many dimensions, distances come from centred inner products.
    Memory is linear in the number of points. On the CPU, large clouds are searched; other devices
    compare all pairs.

    Parameters
    ----------
    features : Tensor, shape (B, n, C)
    k : int

    Returns
    -------
    Tensor of int32, shape (B, n, min(k, n))
    """
    k = min(k, features.shape[1])
    n_edges = k * features.shape[0] * features.shape[1]
    check_size(n_edges, "edges (k times the number of points in the batch)")
    return _search(features.detach().to(torch.promote_types(features.dtype, torch.float32)), k)


def _empty(features: Tensor, k: int) -> Tensor:
    return features.new_empty((*features.shape[:2], k), dtype=torch.int32)


@torch_op(_empty)
def _search(features: Tensor, k: int) -> Tensor:
    (_, n_points, dim), graph = features.shape, _empty(features, k)
    with dispatch.no_autocast():
        if not dispatch.uses_numba(features):
            _by_topk(features, graph)
        elif n_points >= _MIN_SEARCHED_POINTS:
            search = by_tree if dim <= _MAX_DIFFERENCED_DIM else by_cells
            for cloud, rows in zip(features, graph, strict=True):
                rows.copy_(without_surplus_copies(search, cloud, k))
        elif dim <= _MAX_DIFFERENCED_DIM:
            _by_differences(features, graph)
        else:
            _by_products(features, graph)
    return graph


def flat_rows(graph: Tensor) -> Tensor:
    """Return a graph ``(B, n, k)`` as ``(B n, k)`` indices into the concatenated clouds."""
    starts = graph.shape[1] * torch.arange(len(graph), device=graph.device)
    return (graph + starts[:, None, None]).flatten(0, 1)


def _centred(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return the features minus their clouds' means, and half their squared norms."""
    centred = features - features.mean(dim=1, keepdim=True)
    return centred, torch.linalg.vector_norm(centred, dim=2).square_().mul_(0.5)


def _by_differences(features: Tensor, graph: Tensor) -> None:
    n_clouds, n_points, _ = features.shape
    columns, found = features.mT.contiguous().numpy(), graph.numpy()

    def task(block: tuple[slice, slice]) -> None:
        clouds, rows = block
        _graph_numba.from_coordinates(columns[clouds], rows.start, found[clouds, rows])

    threads.for_each(task, blocks(n_clouds, n_points, n_points), 8 * n_points * features.numel())


def _by_products(features: Tensor, graph: Tensor) -> None:
    n_clouds, n_points, _ = features.shape
    (centred, halves), found = _centred(features), graph.numpy()

    def task(block: tuple[slice, slice]) -> None:
        clouds, rows = block
        products = torch.bmm(centred[clouds, rows], centred[clouds].mT).numpy()
        _graph_numba.from_products(
            products, halves[clouds].numpy(), rows.start, found[clouds, rows]
        )

    threads.for_each(task, blocks(n_clouds, n_points, n_points), n_points * features.numel())


def _by_topk(features: Tensor, graph: Tensor) -> None:
    n_clouds, n_points, dim = features.shape
    centred, halves = _centred(features)
    for clouds, rows in blocks(n_clouds, n_points, n_points, features.device):
        if dim <= _MAX_DIFFERENCED_DIM:
            scores = (features[clouds, rows, :1] - features[clouds, None, :, 0]).square_()
            for axis in range(1, dim):
                step = features[clouds, rows, axis, None] - features[clouds, None, :, axis]
                scores.addcmul_(step, step)
        else:
            scores = halves[clouds, None].baddbmm(
                centred[clouds, rows], centred[clouds].mT, alpha=-1
            )
        scores.diagonal(rows.start, 1, 2).fill_(-math.inf)
        graph[clouds, rows] = scores.topk(graph.shape[2], largest=False).indices
