"""Shortest paths between points of a table, in the coordinates of its cells."""

import bisect
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pointcloud_manifold.ops.grid import _search_numba
from pointcloud_manifold.ops.grid._field_numba import ROUGHNESS, TOO_LONG, WALL, WIDTH
from pointcloud_manifold.ops.runtime.threads import parallel_for

#: By dimension, the longest link of the graph, squared. That gives 56 and 146 directions.
_MAX_LINK_SQUARED = {2: 26, 3: 11}
#: Rough times for the search from one start, and for the rest of one pair.
_SEARCH_SECONDS, _PAIR_SECONDS = 1e-3, 3e-5
#: The searches that are kept have at most this many nodes in all, of eight bytes each.
_KEPT_NODES = 2**24


class Paths(NamedTuple):
    """What `PathFinder.join` finds for each pair."""

    length: NDArray  #: infinite if no path stays within the metric's domain
    blur: NDArray  #: the integral of the squared roughness over that length
    n_cells: NDArray  #: how many evaluated cells the path crosses
    blocked: NDArray  #: whether it met the border of the table, or of the metric's domain
    velocities: NDArray  #: (B, 2, dim): of unit length, from each end towards the other
    nodes: NDArray  #: (B, T + 1, dim): at constant speed


class PathFinder:
    """Finds shortest paths under the metric whose symmetric roots ``(*sizes, dim, dim)`` are given.

    Their entries are of order one, and NaN outside the metric's domain. `roughness` and `widths`
    have a number for each cell, which is summed along paths. The graph that chooses between routes
    has a node for each `stride` cells along each axis.
    """

    def __init__(self, roots: NDArray, roughness: NDArray, widths: NDArray, stride: int) -> None:
        self.dim = dim = roots.shape[-1]
        roots = np.where(np.isnan(roots), WALL * np.eye(dim), roots)
        self._table = table = np.zeros((*roughness.shape, 8), np.float32)
        for channel, (i, j) in enumerate(zip(*np.triu_indices(3), strict=True)):
            table[..., channel] = roots[..., i, j] if j < dim else 0
        table[..., ROUGHNESS], table[..., WIDTH] = roughness, widths

        shape = np.array([max(1, size // stride) for size in (*roughness.shape, 1)[:3]])
        indices = np.indices(tuple(shape)).reshape(3, -1).T
        nodes = _padded(indices[:, :dim] * stride + (stride - 1) / 2)
        offsets = _padded(_stencil(dim)).astype(np.int64)
        steps = offsets @ [shape[1] * shape[2], shape[2], 1]
        links = np.full((len(nodes), len(steps)), np.inf, np.float32)
        for k in range(len(steps) // 2):  # The other half are the same links in reverse.
            rows = np.flatnonzero(
                ((indices >= -offsets[k]) & (indices < shape - offsets[k])).all(1)
            )
            lengths = np.empty(len(rows))
            _search_numba.measure_links(self._table, nodes[rows], nodes[rows + steps[k]], lengths)
            links[rows, k] = links[rows + steps[k], -1 - k] = lengths
        self._graph = nodes.reshape(*shape, 3), stride, steps, links, links.min(1)
        #: The searches by their starts. Estimators ask about the same codes again and again.
        self._trees: dict[tuple, tuple[NDArray, NDArray]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_trees": {}}

    def join(self, pairs: NDArray, n_nodes: int = 0, polish: bool = False) -> Paths:
        """Return the paths between `pairs` ``(B, 2, dim)``, which must lie within the table.

        Pairs with the same start share a search, but no result depends on the other pairs. To
        `polish` them takes ten times as long. It improves their nodes and velocities only.
        """
        pairs, scores = _padded(pairs), np.empty((len(pairs), 4))
        ends, nodes = (np.zeros((len(pairs), count, 3)) for count in (2, n_nodes))

        changes = (pairs[1:, 0] != pairs[:-1, 0]).any(1)
        bounds = [0, *(changes.nonzero()[0] + 1).tolist(), len(pairs)]

        def run(first: int, last: int) -> None:
            inner = bounds[bisect.bisect_right(bounds, first) : bisect.bisect_left(bounds, last)]
            for start, stop in itertools.pairwise([first, *inner, last]):
                tree = self._search(tuple(pairs[start, 0].tolist()))
                arrays = (x[start:stop] for x in (pairs, scores, ends, nodes))
                _search_numba.join(self._table, self._graph, tree, polish, *arrays)

        parallel_for(run, len(pairs), changes.sum() * _SEARCH_SECONDS + len(pairs) * _PAIR_SECONDS)
        length, blur, n_cells, blocked = scores.T
        length[length > TOO_LONG] = np.inf
        return Paths(
            length, blur, n_cells, blocked > 0, *(x[..., : self.dim] for x in (ends, nodes))
        )

    def _search(self, start: tuple) -> tuple[NDArray, NDArray]:
        if (tree := self._trees.get(start)) is None:
            n_nodes = len(self._graph[3])
            tree = np.empty(n_nodes, np.float32), np.empty(n_nodes, np.int32)
            _search_numba.search(self._table, self._graph, start, *tree)
            if len(self._trees) * n_nodes >= _KEPT_NODES:
                self._trees.clear()
            self._trees[start] = tree
        return tree


def _padded(points: NDArray) -> NDArray:
    """Return `points` with three coordinates."""
    padded = np.zeros((*points.shape[:-1], 3))
    padded[..., : points.shape[-1]] = points
    return padded


def _stencil(dim: int) -> NDArray:
    """Return the links' offsets in lexicographic order. None passes through another node."""
    reach = math.isqrt(_MAX_LINK_SQUARED[dim])
    offsets = np.array(list(itertools.product(range(-reach, reach + 1), repeat=dim)))
    is_short = np.square(offsets).sum(1) <= _MAX_LINK_SQUARED[dim]
    return offsets[is_short & (np.gcd.reduce(offsets, axis=1) == 1)]
