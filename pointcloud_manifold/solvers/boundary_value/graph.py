"""A first path in two or three dimensions: the shortest one on a grid around the chord.

The straight line can lie in the wrong valley, and no local method leaves it.
"""

import functools
import itertools
import math

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse import coo_array
from scipy.sparse.csgraph import dijkstra
from torch import Tensor

from pointcloud_manifold.solvers.paths import measure
from pointcloud_manifold.solvers.protocol import PullbackMetric

#: By dimension, in grid steps: the chord, the margin beyond its ends, and the margin beside it.
LAYOUTS = {2: (8, 2, 6), 3: (4, 1, 3)}
#: The share by which a grid may misjudge the length of its own path.
_MISJUDGED = 0.25


@functools.cache
def _graph(dim: int, zoom: int) -> tuple[NDArray, NDArray, NDArray]:
    """Return the nodes, in steps from the chord's start, and each edge's two node indices."""
    chord, beyond, beside = (zoom * size for size in LAYOUTS[dim])
    axes = [np.arange(-beyond, chord + beyond + 1)] + [np.arange(-beside, beside + 1)] * (dim - 1)
    nodes = np.stack(np.meshgrid(*axes, indexing="ij"), -1)
    index = {node: i for i, node in enumerate(map(tuple, nodes.reshape(-1, dim).tolist()))}
    moves = [
        move
        for move in itertools.product(range(-2, 3), repeat=dim)
        if move > (0,) * dim and math.gcd(*move) == 1 and sum(x * x for x in move) <= 5
    ]
    edges = [
        (i, index[other])
        for (node, i), move in itertools.product(index.items(), moves)
        if (other := tuple(x + y for x, y in zip(node, move, strict=True))) in index
    ]
    tails, heads = np.array(edges).T
    return nodes, tails, heads


def graph_path(metric: PullbackMetric, start: Tensor, end: Tensor, n_segments: int) -> Tensor:
    """Return ``n_segments + 1`` nodes at even lengths along the shortest path on the grid.

    A plane grid that misjudges the length of that path is too coarse for the valleys: it is halved.
    """
    path, expected = _search(metric, start, end, n_segments, zoom=1)
    length = float(measure(metric, path[None], 2).sum())
    if len(start) == 2 and not abs(length - expected) <= _MISJUDGED * expected:
        path, _ = _search(metric, start, end, n_segments, zoom=2)
    return path


def _search(
    metric: PullbackMetric, start: Tensor, end: Tensor, n_segments: int, zoom: int
) -> tuple[Tensor, float]:
    dim = len(start)
    nodes, tails, heads = _graph(dim, zoom)
    n_steps = zoom * LAYOUTS[dim][0]
    chord = (end - start) / n_steps
    frame = torch.linalg.qr(chord[:, None], mode="complete").Q.T * chord.norm()
    frame[0] = chord
    matrices = metric.survey(start + start.new_tensor(nodes) @ frame).cpu().numpy()

    nodes, matrices = nodes.reshape(-1, dim), matrices.reshape(-1, dim, dim)
    moves = nodes[heads] - nodes[tails]
    with np.errstate(invalid="ignore"):
        squares = np.einsum("ei,seij,ej->se", moves, matrices[[tails, heads],], moves)
        costs = np.sqrt(squares.clip(0)).mean(0)
    known = np.isfinite(costs)
    ceiling = costs[known].max(initial=0.0) or 1.0
    costs = np.where(known, costs, ceiling * len(nodes)) + 1e-6 * ceiling
    graph = coo_array((costs, (tails, heads)), shape=(len(nodes),) * 2)

    on_chord = np.flatnonzero(~nodes[:, 1:].any(1) & np.isin(nodes[:, 0], (0, n_steps)))
    distances, before = dijkstra(graph, False, on_chord[0], return_predecessors=True)
    route = [on_chord[1]]
    while route[0] != on_chord[0]:
        route.insert(0, before[route[0]])
    marks = np.linspace(0, distances[route[-1]], n_segments + 1)
    columns = [np.interp(marks, distances[route], column) for column in nodes[route].T]
    path = start + start.new_tensor(np.stack(columns, 1)) @ frame
    path[-1] = end
    return path, distances[route[-1]]
