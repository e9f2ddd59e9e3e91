"""A first path in two or three dimensions: the shortest one on a grid around the straight line.

The straight line can lie in the wrong valley of the metric, and no local method leaves that.
"""

import functools

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree
from torch import Tensor

from pointcloud_manifold.ops.runtime.dispatch import from_host
from pointcloud_manifold.solvers.paths import measure
from pointcloud_manifold.solvers.protocol import PullbackMetric

#: By dimension, in grid steps: the straight line, the margin beyond its ends, and that beside it.
LAYOUTS = {2: (8, 2, 6), 3: (4, 1, 3)}
#: A plane grid that misjudges the length of its own path by more than this share is made finer.
_MAX_ERROR = 0.25


def shortest_paths(metric: PullbackMetric, pairs: Tensor, n_segments: int) -> Tensor:
    """Return the grid's paths between `pairs` ``(B, 2, dim)``."""
    paths, expected = _search(metric, pairs, n_segments, zoom=1)
    if pairs.shape[2] == 2:
        error = (measure(metric, paths, 2).sum(1) - expected).abs()
        if len(rows := (~(error <= _MAX_ERROR * expected)).nonzero()[:, 0]):
            paths[rows] = _search(metric, pairs[rows], n_segments, zoom=2)[0]
    return paths


@functools.cache
def _grid(dim: int, zoom: int) -> tuple[NDArray, NDArray]:
    """Return the nodes ``(*sizes, dim)`` in steps from the start, and the edges' indices (2, E).

    Edges join nodes up to a knight's move apart, unless they pass through another node.
    """
    line, beyond, beside = (zoom * size for size in LAYOUTS[dim])
    axes = [np.arange(-beyond, line + beyond + 1)] + [np.arange(-beside, beside + 1)] * (dim - 1)
    grid = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    nodes = grid.reshape(-1, dim)
    edges = KDTree(nodes).query_pairs(2.3, output_type="ndarray").T
    return grid, edges[:, np.gcd.reduce(nodes[edges[1]] - nodes[edges[0]], axis=1) == 1]


def _search(
    metric: PullbackMetric, pairs: Tensor, n_segments: int, zoom: int
) -> tuple[Tensor, Tensor]:
    """Return the paths, and their lengths on the grid."""
    starts, dim = pairs[:, :1], pairs.shape[2]
    (grid, edges), n_steps = _grid(dim, zoom), zoom * LAYOUTS[dim][0]

    def upload(values: NDArray) -> Tensor:
        return from_host(torch.tensor(values, dtype=pairs.dtype, device="cpu"), pairs.device)

    # The rows of a frame are the grid's steps: one along the straight line, the others across it.
    along = pairs.diff(dim=1) / n_steps
    across = torch.linalg.qr(along.mT, mode="complete").Q.mT[:, 1:] * along.norm(2, 2, True)
    frames, steps = torch.cat([along, across], 1), upload(grid)
    each = [metric.grid_matrices(x + steps @ f) for x, f in zip(starts, frames, strict=True)]
    nodes, matrices = grid.reshape(-1, dim), torch.stack(each).flatten(1, dim).cpu().numpy()
    found = [_route(nodes, edges, x, n_steps, n_segments) for x in matrices]
    routes, lengths = map(np.array, zip(*found, strict=True))
    paths = torch.cat([starts + upload(routes[:, :-1]) @ frames, pairs[:, 1:]], 1)
    return paths, upload(lengths)


def _route(
    nodes: NDArray, edges: NDArray, matrices: NDArray, n_steps: int, n_segments: int
) -> tuple[NDArray, float]:
    """Return the shortest route for the metric's `matrices` at the `nodes`, and its length."""
    moves = nodes[edges[1]] - nodes[edges[0]]
    with np.errstate(invalid="ignore"):
        costs = np.sqrt(np.einsum("ei,seij,ej->se", moves, matrices[edges], moves).clip(0)).mean(0)
    # An edge outside the domain costs more than any route inside it, and no edge is free.
    largest = costs[np.isfinite(costs)].max(initial=0.0) or 1.0
    costs = np.where(np.isfinite(costs), costs, largest * len(nodes)) + 1e-6 * largest
    graph = coo_array((costs, tuple(edges)), shape=(len(nodes),) * 2)

    start, end = np.flatnonzero(~nodes[:, 1:].any(1) & np.isin(nodes[:, 0], (0, n_steps)))
    distances, predecessors = dijkstra(graph, False, start, return_predecessors=True)
    route = [end]
    while route[0] != start:
        route.insert(0, predecessors[route[0]])
    marks = np.linspace(0, distances[end], n_segments + 1)
    return np.stack([np.interp(marks, distances[route], x) for x in nodes[route].T], 1), marks[-1]
