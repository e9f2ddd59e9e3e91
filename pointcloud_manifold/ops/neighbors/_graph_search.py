"""The exact k nearest neighbours in one large cloud ``(n, C)``, without comparing all pairs."""

import math
from collections.abc import Callable

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from pointcloud_manifold.ops.neighbors import _graph_numba
from pointcloud_manifold.ops.runtime import threads
from pointcloud_manifold.ops.runtime.chunks import blocks, chunks

#: Points that look for their neighbours together.
_QUERIES = 256
#: Bounds are widened by this share, so that they hold despite rounding.
_MARGIN = 1e-3


def without_surplus_copies(
    search: Callable[[Tensor, int], Tensor], points: Tensor, k: int
) -> Tensor:
    """Run `search` with at most k copies of each point, since it cannot separate duplicates."""
    points = points.nan_to_num(0, 0, 0)
    # Sorting along one oblique direction brings equal points together.
    keys = sum(x.double() * math.sqrt(2 + axis) for axis, x in enumerate(points.T[:8]))
    order = torch.as_tensor(keys).argsort()
    ranked, places = points[order], torch.arange(len(points))
    is_new = torch.cat([places[:1] == 0, (ranked[1:] != ranked[:-1]).any(1)])
    is_kept = places - (places * is_new).cummax(0).values < k
    # A surplus copy gets the neighbours of the last copy that was kept.
    found = order[is_kept][search(ranked[is_kept], k)][is_kept.cumsum(0) - 1]
    found[:, 0] = order
    return torch.empty_like(found).index_copy_(0, order, found)


def by_tree(points: Tensor, k: int) -> Tensor:
    """Search a k-d tree, which suits few dimensions."""
    array = points.double().clamp(-1e150, 1e150).numpy()
    tree, graph = KDTree(array, balanced_tree=False), np.empty((len(array), k), np.int64)

    def task(start: int, stop: int) -> None:
        own = tree.indices[start:stop]  # In this order, successive queries visit the same nodes.
        found = tree.query(array[own], k)[1].reshape(-1, k)
        # Move each point to the front of its own list, where one of its copies may stand.
        np.copyto(found, found[:, :1].copy(), where=found == own[:, None])
        found[:, 0] = own
        graph[own] = found

    threads.parallel_for(task, len(array), seconds=1.5e-7 * graph.size)
    return torch.from_numpy(graph)


def by_cells(points: Tensor, k: int) -> Tensor:
    """Search the Voronoi cells of a few of the points, which suits a surface in many dimensions.

    A point's neighbours within and beside its cell bound how far its true ones are. Another cell
    can hold one only if the plane midway between the two centres lies within that distance. For
    points that fill their space no cell is ruled out, and all pairs are compared.
    """
    n_cells = math.isqrt(len(points))
    chosen = np.random.default_rng(0).choice(len(points), n_cells, replace=False)
    centres = points[chosen].double()
    cells = _nearest_centres(points, centres)
    sizes = torch.bincount(cells, minlength=len(centres))
    members = cells.argsort().split(sizes.tolist())
    jobs = [
        (cell, start) for cell, n in enumerate(sizes.tolist()) for start in range(0, n, _QUERIES)
    ]
    graph = cells.new_empty((len(points), k))

    def task(job: tuple[int, int]) -> None:
        cell, start = job
        queries = members[cell][start : start + _QUERIES]

        def nearest_in(near: Tensor) -> Tensor:
            """Return the queries' neighbours within the cells `near`."""
            rows = torch.cat([members[each] for each in near.tolist()])
            about_centre = points.index_select(0, rows).sub_(points[chosen[cell]])
            return rows[_nearest_rows(about_centre, start, len(queries), k)]

        steps, own = centres - centres[cell], points[queries].double()
        lengths = steps.norm(dim=1)
        lengths[cell] = -1  # The queries' cell comes first.
        near = lengths.argsort()
        first = near[: 1 + int((sizes[near].cumsum(0) < 8 * k).sum())]
        # The k-th neighbour in a few close cells bounds the distance of the true one.
        reach = (points[nearest_in(first)[:, -1]] - own).norm(dim=1)
        offsets = own - centres[cell]
        near = near[lengths[near] <= 2 * (1 + _MARGIN) * (reach + offsets.norm(dim=1)).max()]
        sides = torch.outer(reach, lengths[near]).addmm_(offsets, steps[near].T).amax(0)
        is_reached = sides >= (1 - _MARGIN) * lengths[near].square() / 2
        graph[queries] = nearest_in(
            torch.cat([first, near[len(first) :][is_reached[len(first) :]]])
        )

    threads.for_each(task, jobs, 4000 * points.numel())
    return graph


def _nearest_centres(points: Tensor, centres: Tensor) -> Tensor:
    origin = centres.median(0).values
    centres = centres - origin
    halves = centres.square().sum(1) / 2
    parts = (points[rows] for rows in chunks(len(points), len(centres), in_cache=True))
    found = [halves.addmm(part - origin, centres.T, alpha=-1).numpy().argmin(1) for part in parts]
    return torch.from_numpy(np.concatenate(found))


def _nearest_rows(points: Tensor, first: int, count: int, k: int) -> Tensor:
    """Return the rows of the k nearest `points`, for `count` of them from the row `first` on."""
    halves = torch.linalg.vector_norm(points, dim=1).square_().mul_(0.5)[None].numpy()
    found = np.empty((count, k), np.int32)
    for _, part in blocks(1, count, len(points)):
        products = (points[first:][part] @ points.T)[None].numpy()
        _graph_numba.from_products(products, halves, first + part.start, found[None, part])
    return torch.from_numpy(found)
