"""Tell the stray points of a scan from the points of its shape."""

import numpy as np
from scipy.spatial import KDTree

from pointcloud_manifold.ops.runtime.chunks import chunks

#: A point's neighbourhood is this many nearest points, and its radius the mean distance to them.
_NEIGHBOURS = 8
#: A neighbourhood is flat if its best-fitting plane misses less than this share of its variance.
_FLAT = 0.05
#: A point is sparse if its radius is this many times the median. A solid or very noisy cloud gets
#: the wider margin, since flatness cannot vouch for its thinly sampled parts.
_SPARSE_ON_SURFACE, _SPARSE_IN_SOLID = 1.6, 3.0


def find_strays(points: np.ndarray, isolation: float = 2.0) -> np.ndarray:
    """Return a mask of the strays among distinct float64 `points` ``(n, D)``.

    There are two kinds. An isolated point has `isolation` times the radius of its neighbours, as
    in the local outlier factor. Scattered points have each other for neighbours: they are sparse,
    and do not lie flat as a thinly scanned part of a surface does.
    """
    n_points, dim = points.shape
    if n_points <= 2 * _NEIGHBOURS:
        return np.zeros(n_points, bool)
    distances, near = KDTree(points, balanced_tree=False).query(points, range(2, _NEIGHBOURS + 2))
    radii = distances.mean(1)

    def is_flat(rows: np.ndarray) -> np.ndarray:
        offsets = points[near[rows]] - points[rows, None]
        variances = np.linalg.svdvals(offsets) ** 2
        # In two dimensions, a flat neighbourhood is a piece of an outline.
        return variances[:, min(2, dim - 1) :].sum(1) < _FLAT * variances.sum(1)

    is_surface = is_flat(np.arange(0, n_points, 1 + n_points // 256)).mean() > 0.5
    margin = _SPARSE_ON_SURFACE if is_surface else _SPARSE_IN_SOLID
    sparse = np.flatnonzero(radii > margin * np.median(radii))
    strays = radii > isolation * np.median(radii[near], axis=1)
    for chunk in chunks(len(sparse), _NEIGHBOURS * dim):
        strays[sparse[chunk]] |= ~is_flat(sparse[chunk])
    # Some scattered points lie flat by chance, but most of their neighbours do not.
    strays[sparse] |= strays[near[sparse]].mean(1) >= 0.5
    return strays
