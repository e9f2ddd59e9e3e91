"""Bring clouds to a common number of points."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.spatial import KDTree

from pointcloud_manifold._limits import MAX_POINTS, check_size
from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import (
    RandomState,
    as_cloud,
    as_generator,
    check_count,
    check_flag,
)
from pointcloud_manifold.datasets._cloud_set import CloudSet
from pointcloud_manifold.datasets._strays import find_strays
from pointcloud_manifold.ops.neighbors.midpoints import midpoints
from pointcloud_manifold.ops.neighbors.nearest import nearest_indices
from pointcloud_manifold.ops.neighbors.sampling import farthest_points

#: An even subset is chosen among at most this many random points for each that is kept.
CANDIDATES_PER_POINT = 16
#: When points are added, neighbours are found again once the widest gap has shrunk to this share.
_SHRINKAGE = 0.7
#: Where a curve's first point is placed, in steps. The later offsets are tried if points coincide.
_PHASES = (0.0, 0.2360679775, 0.1415926536)


def resample(clouds: Any, n_points: int, random_state: RandomState = None) -> np.ndarray:
    r"""Bring a cloud, or clouds of any sizes, to `n_points` distinct points each.

    Repeated points count once. Points are then chosen one by one, each as far as possible from
    those before it:

    .. math:: x_{k+1} = \arg\max_{c} \min_{i \le k} |c - x_i|.

    A cloud with too many points keeps an even subset, chosen among up to 16 random points for each
    one kept. One with too few keeps all, and gains midpoints between mutual near neighbours that
    have no other point between them. So new points lie on the shape to within its spacing, and
    wide gaps are not bridged.

    The rule alone would prefer stray points, which are far from everything. So they are set apart
    first: a subset has about the cloud's share of them, and no point is added among them.
    In few dimensions, and on surfaces in many, time is near n log n. Memory is linear.

    Parameters
    ----------
    clouds : array-like of shape (..., n, D), or list of array-likes of shapes (n_i, D)
    n_points : int
        At most ten million.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Picks the candidates and the first point, and breaks ties.

    Returns
    -------
    ndarray of float64, shape (..., n_points, D)
        The points kept, in their order, then the new ones. A list gives one batch axis.

    See Also
    --------
    resample_curve : Exactly even steps along an outline whose points are in order.

    References
    ----------
    Gonzalez, "Clustering to Minimize the Maximum Intercluster Distance".

    Examples
    --------
    >>> from pointcloud_manifold.datasets import resample
    >>> resample([[0.0], [0.0], [4.0], [6.0]], 4).ravel().tolist()
    [0.0, 4.0, 6.0, 2.0]
    """
    n_points, rng = check_n_points(n_points), as_generator(random_state)

    def one(cloud: np.ndarray, name: str) -> np.ndarray:
        points = distinct(cloud)
        if len(points) <= n_points:
            return _fill(points, n_points, rng, name)
        rows = rng.permutation(len(points))[: CANDIDATES_PER_POINT * n_points]
        return points[np.sort(rows[_even_subset(points[rows], n_points)])]

    return _each(one, clouds, "clouds", n_points)


def resample_curve(curves: Any, n_points: int, *, closed: bool = True) -> np.ndarray:
    r"""Place `n_points` distinct points at equal steps of arc length along ordered outlines.

    .. math:: x_k = \gamma(k L / n), \qquad k = 0, \dots, n - 1,

    for the closed polygon :math:`\gamma` of length L through the given points. An open curve has
    steps of :math:`L / (n - 1)` and keeps both ends. Where an outline retraces itself so that
    two points would coincide, all are shifted along it by a part of a step.

    Parameters
    ----------
    curves : array-like of shape (..., n, D), or list of array-likes of shapes (n_i, D)
        Points in their order along each curve. They may repeat.
    n_points : int
        At most ten million.
    closed : bool
        Whether the last point is joined to the first.

    Returns
    -------
    ndarray of float64, shape (..., n_points, D)
        In order along the curve. A list gives one batch axis.

    Examples
    --------
    >>> from pointcloud_manifold.datasets import resample_curve
    >>> resample_curve([[0, 0], [3, 0], [3, 1], [0, 1]], 4).tolist()
    [[0.0, 0.0], [2.0, 0.0], [3.0, 1.0], [1.0, 1.0]]
    """
    n_points, closed = check_n_points(n_points, minimum=2), check_flag(closed, "closed")

    def one(curve: np.ndarray, name: str) -> np.ndarray:
        corners = np.concatenate([curve, curve[:1]]) if closed else curve
        arcs = np.append(0, np.linalg.norm(np.diff(corners, axis=0), axis=1).cumsum())
        if arcs[-1] == 0:
            raise ValueError(f"{name} has length zero: expected at least two distinct points")
        for phase in _PHASES:
            step = arcs[-1] / (n_points if closed else n_points - 1 + phase)
            stops = (np.arange(n_points) + phase) * step
            points = np.stack([np.interp(stops, arcs, x) for x in corners.T], 1)
            if not KDTree(points, balanced_tree=False).query_pairs(1e-6 * step):
                return points
        raise ValueError(
            f"{name} runs over itself, so that {n_points} points at equal steps repeat: "
            "expected a curve that is traced once"
        )

    return _each(one, curves, "curves", n_points)


def check_n_points(n_points: int, minimum: int = 1) -> int:
    """Return `n_points` as an int, if one cloud may have that many."""
    return check_count(n_points, "n_points", minimum, MAX_POINTS)


def distinct(cloud: np.ndarray) -> np.ndarray:
    """Return the points without their repeats, in their order."""
    return cloud[~pd.DataFrame(cloud).duplicated().to_numpy()]


def _each(
    function: Callable[[np.ndarray, str], np.ndarray], value: Any, name: str, n_points: int
) -> np.ndarray:
    """Apply `function` to each cloud of an array or of a ragged list, and stack the results."""
    value = value.points if isinstance(value, CloudSet) else value
    if _is_list(value) and len(shape := _leading_shape(value)) > 2:
        check_size(math.prod(shape[:-2]) * n_points * shape[-1], "coordinates in the result")
        with progress("Resampling", len(value)) as bar:
            parts = [
                _each(function, x, f"{name}[{i}]", n_points) for i, x in enumerate(bar.each(value))
            ]
        for index, part in enumerate(parts):
            if part.shape != parts[0].shape:
                raise ValueError(
                    f"{name}[{index}] has shape {tuple(np.shape(value[index]))}: expected that of "
                    f"{name}[0], {tuple(np.shape(value[0]))}, except for the number of points"
                )
        return np.stack(parts)
    array = as_cloud(value, name).detach().cpu().double().numpy()
    shape = (*array.shape[:-2], n_points, array.shape[-1])
    check_size(math.prod(shape), "coordinates in the result")
    result = np.empty(shape)
    with progress("Resampling", math.prod(shape[:-2])) as bar:
        for where in bar.each(np.ndindex(shape[:-2])):
            result[where] = function(array[where], f"{name}{list(where) or ''}")
    return result


def _is_list(value: Any) -> bool:
    is_ragged = isinstance(value, np.ndarray) and value.dtype == object and value.ndim > 0
    return is_ragged or isinstance(value, list | tuple)


def _leading_shape(value: Any) -> tuple[int, ...]:
    """Return the shape that nested lists would have if every item were like the first."""
    if _is_list(value) and len(value):
        return len(value), *_leading_shape(value[0])
    return tuple(np.shape(value))


def _even_subset(points: np.ndarray, count: int) -> np.ndarray:
    """Return the rows of `count` of the shuffled `points`, with strays in their present share."""
    is_stray = find_strays(points)
    strays, others = np.flatnonzero(is_stray), np.flatnonzero(~is_stray)
    if not (quota := round(count * is_stray.mean())):
        return others[farthest_points(points[others], count)]
    # A small choice keeps the strays apart from each other, without favouring the most remote.
    strays = strays[farthest_points(points[strays[: 2 * quota]], quota)]
    gaps = KDTree(points[strays]).query(points[others])[0]
    return np.append(strays, others[farthest_points(points[others], count - quota, gaps)])


def _fill(points: np.ndarray, n_points: int, rng: np.random.Generator, name: str) -> np.ndarray:
    """Add midpoints to distinct `points`, in the widest gaps first."""
    # The points at the edge of a gap are somewhat isolated too, and those gaps are to be filled.
    strays = np.flatnonzero(find_strays(points, isolation=4) if len(points) < n_points else [])
    while len(points) < n_points:
        shape = np.delete(points, strays, axis=0)
        middles = rng.permutation(midpoints(shape)) if len(shape) > 1 else shape
        rows = nearest_indices(*(torch.from_numpy(x[None]) for x in (middles, points)))[0].numpy()
        gaps = np.linalg.norm(middles - points[rows], axis=1)
        if not gaps.any():
            raise ValueError(
                f"{name} can be filled to only {len(points)} distinct point(s), not {n_points}: "
                "expected at least two points that lie apart"
            )
        least = _SHRINKAGE * gaps.max()
        middles, gaps = middles[gaps >= least], gaps[gaps >= least]
        chosen = farthest_points(middles, n_points - len(points), gaps, least)
        points = np.concatenate([points, middles[chosen]])
    return points
