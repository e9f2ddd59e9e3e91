"""Evenly spaced subsets of points, by farthest-point sampling or by sample elimination."""

import math
from collections.abc import Iterator

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial import KDTree

from pointcloud_manifold.ops.neighbors import _crowding_numba, _farthest_numba, _packet_tree

#: How many candidates `eliminate_samples` should get for each point that it keeps.
CANDIDATES_PER_POINT = 5
#: A disc whose radius is the final spacing holds this many candidates: 5 * 2 pi / sqrt(3).
_CANDIDATES_IN_REACH = 18
#: More candidates are thinned region by region, which bounds the memory for their neighbours.
_CANDIDATES_AT_ONCE = 2**19


def farthest_points(
    points: np.ndarray, count: int, gaps: np.ndarray | float = np.inf, least: float = 0.0
) -> np.ndarray:
    """Return the rows of up to `count` points, each the farthest from those chosen before it.

    Among equally far points, the first is chosen. In few dimensions this takes time n log n.

    Parameters
    ----------
    points : ndarray, shape (n, D)
        Their squared distances must be finite in float64.
    count : int
    gaps : ndarray of shape (n,), or float
        The points' distances from any that were chosen earlier.
    least : float
        Sampling stops once no point is this far.

    References
    ----------
    Gonzalez, "Clustering to Minimize the Maximum Intercluster Distance".
    """
    leaves, rows, nodes, spans, _ = _packet_tree.build(np.asarray(points, np.float64)[None])
    tree, widest = (leaves[0], rows[0], nodes[0], spans), np.empty(len(spans), np.int64)
    squared = np.broadcast_to(np.square(gaps, dtype=np.float64), len(points))[rows[0]]
    chosen, found, more = np.empty(min(count, len(points)), np.int64), 0, True
    while more:
        found, more = _farthest_numba.pick(tree, squared, widest, float(least) ** 2, chosen, found)
    return chosen[:found]


def eliminate_samples(
    candidates: np.ndarray, n_points: int, area: float | None = None
) -> np.ndarray:
    """Return the rows of `n_points` evenly spaced candidates, in increasing order.

    The most crowded candidate is dropped until `n_points` remain. A neighbour at distance d
    adds ``(1 - d / s)^8`` to the crowding, where s is the spacing of a hexagonal packing.
    Many candidates are thinned region by region, and the points that earlier regions have kept
    count towards the crowding.

    Parameters
    ----------
    candidates : ndarray, shape (m, D)
        Uniform samples of a surface in random order; `CANDIDATES_PER_POINT` for each point wanted.
    n_points : int
        How many to keep, at most m.
    area : float, optional
        The surface's area. By default, that which the candidates seem to cover.

    References
    ----------
    Yuksel, "Sample Elimination for Generating Poisson Disk Sample Sets".
    """
    kept: list[np.ndarray] = []
    boxes: list[tuple[np.ndarray, np.ndarray]] = []
    for rows, share in _regions(candidates, np.arange(len(candidates)), n_points):
        points = candidates[rows]
        spacing = _spacing(points, share, None if area is None else area * (share / n_points))
        low, high = points.min(0) - spacing, points.max(0) + spacing
        adjacent = [i for i, box in enumerate(boxes) if ((box[0] <= high) & (low <= box[1])).all()]
        fixed = np.concatenate([points[:0], *(candidates[kept[i]] for i in adjacent)])
        fixed = fixed[((low <= fixed) & (fixed <= high)).all(1)]
        kept.append(rows[_drop_crowded(points / spacing, fixed / spacing, share)])
        boxes.append((low, high))
    return np.sort(np.concatenate(kept))


def _regions(points: np.ndarray, rows: np.ndarray, count: int) -> Iterator[tuple[np.ndarray, int]]:
    """Halve `rows` in space until they are few. Yield each part, and its share of `count`."""
    if len(rows) <= _CANDIDATES_AT_ONCE or count < 2:
        yield rows, count
        return
    axis = np.ptp(points[rows[:1024]], axis=0).argmax()
    order = np.argpartition(points[rows, axis], middle := len(rows) * (count // 2) // count)
    yield from _regions(points, np.sort(rows[order[:middle]]), count // 2)
    yield from _regions(points, np.sort(rows[order[middle:]]), count - count // 2)


def _spacing(candidates: np.ndarray, n_points: int, area: float | None) -> float:
    """Return the spacing of `n_points` in a hexagonal packing of `area`, or of the candidates."""
    if area is None:
        # A sum over triangles would count doubled faces and thin plates twice, and wires as zero.
        rank = min(_CANDIDATES_IN_REACH + 1, len(candidates))
        tree = KDTree(candidates, balanced_tree=False)
        reach = np.median(tree.query(candidates[:256], k=[rank])[0])
        area = float(reach**2 * n_points * math.sqrt(3) / 2)
    return math.sqrt(2 * area / (math.sqrt(3) * n_points))


def _drop_crowded(candidates: np.ndarray, fixed: np.ndarray, n_points: int) -> np.ndarray:
    """Return the rows of `candidates` that remain, at spacing one. `fixed` points all stay."""
    # Capping the weight of very close pairs keeps dense clumps from being emptied altogether.
    shortest = 0.65 * (1 - (n_points / len(candidates)) ** 1.5)
    points = np.ascontiguousarray(np.concatenate([candidates, fixed]), np.float64)
    pairs = KDTree(points, balanced_tree=False).query_pairs(1.0, output_type="ndarray")
    gaps = np.sqrt(sum((axis[pairs[:, 0]] - axis[pairs[:, 1]]) ** 2 for axis in points.T.copy()))
    # Three squarings are quicker than an eighth power, and round alike on every processor.
    weights = np.square(np.square(np.square(1 - gaps.clip(min=shortest))))
    crowding = np.bincount(pairs.ravel(), weights.repeat(2), len(points)).astype(float)
    graph = csr_array((weights, pairs.T), (len(points), len(points)))
    graph += graph.T
    heap = np.argsort(-crowding[: len(candidates)])
    links = graph.indptr, graph.indices, graph.data
    _crowding_numba.drop_crowded(heap, crowding[heap], crowding, *links, n_points)
    return heap[:n_points]
