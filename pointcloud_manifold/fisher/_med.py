"""The spacing of a cloud's points, and the bandwidth that it suggests."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold._units import check_one_unit, stands_apart
from pointcloud_manifold._validation import as_cloud, as_real, check_cloud_shape, check_positive
from pointcloud_manifold.fisher.spacing import distinct_rows
from pointcloud_manifold.ops.runtime.chunks import chunks
from pointcloud_manifold.ops.runtime.operators import torch_op

# Near-copies of a point show as a gap in its sorted distances to the other points. Each pair below
# holds the ratios across a gap at which the nearer points begin to count as copies, and fully do.

#: Random points are sometimes this close too, so such gaps count only if many points have one.
_SCAN_GAP, _SCAN_SHARE = (7, 20), 0.3
#: Gaps that always count: around sets of up to a quarter of the cloud; of up to half, which might
#: be clusters; and around larger ones, which might be the whole shape beside some outliers.
_SURE_GAPS = np.array([(5e3, 5e4), (1e5, 1e6), (1e10, 1e12)])
#: Sets with only a `_SCAN_GAP` count if the cloud could hold this many; fewer are its parts.
_MIN_SETS = 16
#: A sample of points is searched in full, and shows how many neighbours the others need.
_SAMPLE_SIZE, _MIN_NEIGHBORS = 64, 32


def med(cloud: Any) -> Tensor:
    r"""Return the median distance from a point to its nearest neighbour (MED).

    .. math:: \mathrm{MED}(X) = \operatorname{median}_i \min_{j \ne i} |x_i - x_j|

    Repeated points count once, so the result is positive and padding by repetition leaves it
    unchanged. Near-copies count once too, and the result is continuous in the points:

    - If a third of the points or more lie in tight sets, as in merged scans or on both faces of a
      thin plate, each set is one point when it is 20 times smaller than its distance to the rest.
      Its points are separate at 7 times, and between those the result passes smoothly from one
      value to the other. The sets may have any size, but there must be 16 or more.
    - Any other set is one point only when it is 50,000 times smaller, like copies of a vertex that
      differ by rounding. A set of over a quarter of the cloud must be smaller still.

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
    The last point is a near-copy, and the others' nearest neighbours lie at 1, 1, 3 and 5:

    >>> from pointcloud_manifold.fisher import med
    >>> float(med([[0.0], [1.0], [4.0], [9.0], [9.000001]]))
    2.0
    """
    cloud = as_real(cloud, "cloud")
    check_cloud_shape(tuple(cloud.shape), "cloud")
    return _med(cloud.detach(), "cloud")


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

    Raises
    ------
    ValueError
        If some clouds seem to be in other units than the rest: their MEDs and widths are 20 times
        larger than any other, or 100 times smaller. The message names one of them.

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
    return _med_bandwidth(as_real(clouds, "clouds").detach(), check_positive(k, "k")).item()


@torch_op()
def _med_bandwidth(clouds: Tensor, k: float) -> Tensor:
    spacings = _med(clouds, "clouds").cpu().double()
    if spacings.numel() == 0:
        raise ValueError(
            f"clouds is empty: got batch shape {tuple(spacings.shape)}, expected one or more"
        )
    # A far outlier widens a cloud, and a dense detail lowers its MED. Other units change both.
    check_one_unit(clouds, stands_apart(spacings.numpy()))
    return k * spacings.mean()


def _name(name: str, index: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, index))}]" if index else name


@torch_op(lambda cloud, _: cloud.new_empty(cloud.shape[:-2]))
def _med(cloud: Tensor, name: str) -> Tensor:
    array = as_cloud(cloud, name).cpu().numpy()
    medians = np.empty(array.shape[:-2])
    for index in np.ndindex(medians.shape):
        points = distinct_rows(array[index])
        if len(points) == 1:
            n_points = array.shape[-2]
            cause = "a single point" if n_points == 1 else f"{n_points} points, all identical"
            raise ValueError(
                f"{_name(name, index)} has {cause}: MED needs at least two distinct points"
            )
        medians[index] = _spacing(points.astype(float))
    return torch.from_numpy(medians).to(cloud.device, cloud.dtype)


def _spacing(points: NDArray) -> float:
    """Return the MED of distinct, sorted `points`.

    A point with near-copies gives its distance to the nearest point beyond them, and shares one
    unit of weight in the median with them.
    """
    from scipy.spatial import KDTree  # Slow to import, and only needed here.

    tree = KDTree(points)
    nearest, weights = tree.query(points, [2])[0][:, 0], np.ones(len(points))
    set_sizes = _sampled_set_sizes(points)
    # The search for copies is costly. Unless they are common, only very close points can have any.
    common = float(np.mean(set_sizes > 1)) > _SCAN_SHARE / 3
    suspects = np.flatnonzero(common | (nearest < np.median(nearest) / 50))
    if len(suspects) == 0:
        return np.median(nearest)
    width = min(max(_MIN_NEIGHBORS, 2 * set_sizes.max()), len(points) - 1)
    rows = suspects[:: len(chunks(len(suspects), width))]  # Of very many, an even sample will do.
    distances = tree.query(points[rows], np.arange(2, width + 2))[0]
    ratios = distances[:, 1:] / distances[:, :-1]
    copies = _copy_degrees(distances[:, :-1], ratios, len(points), common)
    nearest[rows] *= (ratios**copies).prod(axis=1)
    weights[suspects] = 0
    weights[rows] = len(suspects) / len(rows) / (1 + copies.sum(axis=1))
    return _weighted_median(nearest, weights)


def _sampled_set_sizes(points: NDArray) -> NDArray:
    """Return, for a sample of the points, the size of the largest set that might be its copies."""
    from scipy.spatial.distance import cdist

    n_points, sizes = len(points), []
    sample = np.random.default_rng(0).choice(points, min(_SAMPLE_SIZE, n_points), replace=False)
    size, small, sure = _sets(n_points - 2, n_points)
    least = np.where(small, _SCAN_GAP[0], sure[0]) ** 2
    for part in chunks(len(sample), n_points, in_cache=True):
        squares = np.sort(cdist(sample[part], points, "sqeuclidean"))
        gaps = squares[:, 2:] > least * squares[:, 1:-1]
        sizes += [size[row].max(initial=1) for row in gaps]
    return np.array(sizes)


def _sets(count: int, n_points: int) -> tuple[NDArray, NDArray, NDArray]:
    """Describe the sets of a point with its nearest 1 to `count` neighbours.

    Returns their sizes, whether a `_SCAN_GAP` can count, and their `_SURE_GAPS` ``(2, count)``.
    """
    sizes = np.arange(2, count + 2)
    kinds = np.searchsorted([n_points / 4, n_points / 2], sizes)
    return sizes, _MIN_SETS * sizes <= n_points, _SURE_GAPS[kinds].T


def _copy_degrees(distances: NDArray, ratios: NDArray, n_points: int, common: bool) -> NDArray:
    """Return how far, from 0 to 1, each of the points' sorted neighbours counts as a copy."""
    _, small, sure = _sets(ratios.shape[1], n_points)
    gaps, possible = _ramp(ratios, *sure), _ramp(ratios, *_SCAN_GAP) * small
    if common:
        # This is the radius of the sets that many points lie in, and zero if few lie in any. Much
        # wider sets are points that are close by chance.
        radius = np.quantile((possible * distances).max(axis=1, initial=0), 1 - _SCAN_SHARE)
        gaps = np.maximum(gaps, np.minimum(possible, 4 * radius / distances))
    # A neighbour is a copy if there is a gap anywhere beyond it.
    return np.maximum.accumulate(gaps[:, ::-1], axis=1)[:, ::-1]


def _ramp(values: NDArray, low: Any, high: Any) -> NDArray:
    """Return 0 up to `low` and 1 from `high` on, linear in the logarithm between them."""
    return (np.log(values / low) / np.log(high / low)).clip(0, 1)


def _weighted_median(values: NDArray, weights: NDArray) -> float:
    """Return the mean of the values in the middle unit of weight.

    That is continuous in the weights, and is the usual median if they are all one.
    """
    order = values.argsort()
    edges = np.r_[0, weights[order].cumsum()] - weights.sum() / 2
    return np.diff(edges.clip(-0.5, 0.5)) @ values[order]
