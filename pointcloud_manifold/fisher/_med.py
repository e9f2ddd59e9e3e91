"""The spacing of a cloud's points, and the bandwidth that it suggests."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold._validation import as_cloud, check_positive
from pointcloud_manifold.ops.runtime.dispatch import uncompiled
from pointcloud_manifold.ops.runtime.transforms import opaque

#: Twins: up to this many points that are this many times closer to each other than to the rest.
_MAX_COPIES, _COPY_RATIO = 32, 1e4
#: Random points are now and then this close too, so these count only if a sample has many.
_MAX_SCANS, _SCAN_RATIO = 8, 20
_SAMPLE, _MANY = 64, 16
#: Fewer sets than `_MANY` are a cloud's clusters, unless their gaps are this share of its extent.
_ROUNDING = 2.0**-20
_QUERIES_AT_ONCE = 2**15


def med(cloud: Any) -> Tensor:
    r"""Return the median distance from a point to its nearest neighbour (MED).

    .. math:: \mathrm{MED}(X) = \operatorname{median}_i \min_{j \ne i} |x_i - x_j|

    Repeated points count once, so the result is positive and padding by repetition
    leaves it unchanged. So do twins: up to 32 points that are 10,000 times closer to each other
    than to the rest, like copies of a vertex that differ by rounding. If about a quarter of the
    points lie in sets of up to 8 that are 20 times closer, as in merged scans, these are twins too.
    Where under 16 points would remain, the sets are clusters, and only rounding makes twins.

    Parameters
    ----------
    cloud : array-like, shape (..., n, D)
        Clouds of at least two distinct points each.

    Returns
    -------
    Tensor, shape (...)
        One distance per cloud, in the dtype and on the device of `cloud`, without gradient.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Figure 2.

    Examples
    --------
    The last point is a twin, and the others' nearest neighbours lie at 1, 1, 3 and 5:

    >>> from pointcloud_manifold.fisher import med
    >>> float(med([[0.0], [1.0], [4.0], [9.0], [9.000001]]))
    2.0
    """
    return _med(cloud, "cloud")


@uncompiled
def med_bandwidth(clouds: Any, k: float = 0.5) -> float:
    r"""Return one bandwidth for a data set: `k` times its mean :func:`med`.

    .. math:: \sigma = k \, \operatorname{mean}_X \mathrm{MED}(X)

    Parameters
    ----------
    clouds : array-like, shape (..., n, D)
        One cloud or many.
    k : float
        The bandwidth in units of the points' spacing.

    Returns
    -------
    float
        The kernel's standard deviation.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Figure 2.

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.fisher import med_bandwidth
    >>> grid = torch.cartesian_prod(torch.arange(5.0), torch.arange(5.0))
    >>> med_bandwidth(torch.stack([grid, 3 * grid]), k=0.5)
    1.0
    """
    k = check_positive(k, "k")
    distances = _med(clouds, "clouds")
    if distances.numel() == 0:
        raise ValueError(
            f"clouds is empty: got batch shape {tuple(distances.shape)}, expected one or more"
        )
    return k * float(distances.detach().cpu().double().mean())


@opaque
def _med(value: Any, name: str) -> Tensor:
    cloud = as_cloud(value, name)
    array = cloud.detach().cpu().numpy()
    medians = np.empty(array.shape[:-2])
    for index in np.ndindex(medians.shape):
        points = _distinct_rows(array[index])
        if len(points) == 1:
            which = f"{name}[{', '.join(map(str, index))}]" if index else name
            n_points = array.shape[-2]
            cause = "a single point" if n_points == 1 else f"{n_points} points, all identical"
            raise ValueError(f"{which} has {cause}: MED needs at least two distinct points")
        # In a unit that is a power of two, squares neither overflow nor vanish.
        exponent = np.frexp(np.abs(points).max())[1]
        medians[index] = np.ldexp(_spacing(np.ldexp(points.astype(float), -exponent)), exponent)
    return torch.from_numpy(medians).to(cloud.device, cloud.dtype)


def _distinct_rows(points: NDArray) -> NDArray:
    points = points[np.lexsort(points.T)]
    return points[np.r_[True, (points[1:] != points[:-1]).any(axis=1)]]


def _spacing(points: NDArray) -> float:
    """Return the MED of distinct, sorted `points`, keeping only the first of each set of twins."""
    from scipy.spatial import KDTree  # Slow to import, and only needed here.

    tree, n_points = KDTree(points), len(points)
    nearest = _nearest(tree)
    # A set is at most half of the cloud, which is no twin of itself beside an outlier.
    width = min(_MAX_COPIES, n_points // 2) + 1
    if width == 2:
        return np.median(nearest)
    sample = np.random.default_rng(0).choice(n_points, min(_SAMPLE, n_points), replace=False)
    distances = tree.query(points[sample], width)[0]
    scans = int(np.count_nonzero(_count_twins(distances, scans=True))) >= _MANY
    suspects = np.flatnonzero(scans | (nearest * _COPY_RATIO < distances.max()))
    kept = np.ones(n_points, bool)
    for first in range(0, len(suspects), _QUERIES_AT_ONCE):
        rows = suspects[first : first + _QUERIES_AT_ONCE]
        distances, neighbours = tree.query(points[rows], width)
        twins = np.arange(width) <= _count_twins(distances, scans)[:, None]
        kept[rows] = ~(twins & (neighbours < rows[:, None])).any(axis=1)
    rounding = nearest[~kept] < _ROUNDING * np.ptp(points, axis=0).max()
    if kept.all() or (kept.sum() < _MANY and not rounding.all()):
        return np.median(nearest)
    return np.median(_nearest(KDTree(points[kept])))


def _nearest(tree: Any) -> NDArray:
    parts = np.array_split(tree.data, 1 + tree.n // _QUERIES_AT_ONCE)
    return np.concatenate([tree.query(part, k=[2])[0][:, 0] for part in parts])


def _count_twins(distances: NDArray, scans: bool) -> NDArray:
    """Count each point's neighbours before a leap in its sorted `distances`, which start at 0."""
    near, far = distances[:, 1:-1], distances[:, 2:]
    counts = ((far > _COPY_RATIO * near) * np.arange(1, near.shape[1] + 1)).max(axis=1)
    if not scans:
        return counts
    leaps = (far > _SCAN_RATIO * near)[:, : _MAX_SCANS - 1]
    return np.maximum(counts, (leaps.argmax(axis=1) + 1) * leaps.any(axis=1))
