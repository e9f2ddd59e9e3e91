"""Check the clouds that an estimator is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from pointcloud_manifold._validation import check_count
from pointcloud_manifold.nn import Augmentation

#: Points are taken for no-data markers if they lie this many times as far out as all the others.
_NO_DATA_RATIO = 30
#: In a cloud that holds one of the customary markers, this smaller ratio is enough. A scan in
#: millimetres, or a terrain in metres, may well be a tenth of -9999 in size.
_CUSTOMARY_MARKERS, _MARKED_RATIO = (-999, -9999, -99999, -32768, 9999, 32767, 65535), 3
_SMALLEST_MARKER = min(map(abs, _CUSTOMARY_MARKERS))
#: The typical radius of a data set's clouds is estimated from about this many of them.
_RADIUS_SAMPLE = 16


def check_no_data_points(clouds: Sequence[Any], name: str) -> None:
    """Refuse points that stand for missing data, such as -9999, naming their cloud and row.

    Such markers are known by a wide empty gap between them and the rest of their cloud, whatever
    their value. Units and offsets do not matter. Stray points near a scan leave no such gap, nor do
    far points that thin out gradually.

    Parameters
    ----------
    clouds : sequence of arrays or CPU tensors of shape (n, D)
        They are finite, and may differ in size and place.
    name : str
        The argument's name, for the error.
    """
    radius = estimate_radius(clouds)
    for index, cloud in enumerate(clouds):
        check_no_data_point(cloud, name, index, radius)


def estimate_radius(clouds: Sequence[Any]) -> float:
    """Return the typical radius of `clouds`, which no-data points do not change."""
    sample = clouds[:: max(1, len(clouds) // _RADIUS_SAMPLE)]
    return float(np.median([np.median(_radii(cloud)[0]) for cloud in sample]))


def check_no_data_point(cloud: Any, name: str, index: int, typical_radius: float) -> None:
    """Do :func:`check_no_data_points` for the one `cloud` with that `index`.

    No cloud counts as smaller than `typical_radius`, so a shape may have a tight cluster and a few
    points beside it.
    """
    points = np.asarray(cloud, np.float64)
    may_be_marked = np.abs(points).max() >= _SMALLEST_MARKER
    is_marked = may_be_marked and np.isin(points, _CUSTOMARY_MARKERS).any()
    ratio = _MARKED_RATIO if is_marked else _NO_DATA_RATIO
    if np.abs(points - points[0]).max() <= ratio / 2 * typical_radius:
        return  # The whole cloud is too small to hold such a gap.
    radii, rows = _radii(points)
    outer = np.maximum(radii[len(radii) // 2 :], typical_radius)
    if len(gaps := np.flatnonzero(outer[1:] / ratio > outer[:-1])):
        row = rows[len(radii) // 2 + gaps[0] + 1 :].min()
        raise ValueError(
            f"{name} has a no-data point in cloud {index}, row {row}: {points[row].tolist()} "
            f"lies over {ratio} times as far out as most of the cloud, which is "
            f"around {points[rows[0]].tolist()}. Remove or replace all such points"
        )


def _radii(cloud: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct points' distances from their median, in rising order, and their rows.

    Repeated points count once, so that markers which fill most of a cloud are still a minority.
    """
    points, rows = np.unique(np.asarray(cloud, np.float64), return_index=True, axis=0)
    radii = np.abs(points - np.median(points, axis=0)).max(axis=1)
    return np.sort(radii), rows[radii.argsort()]


def find_up_axis(up_axis: Any, clouds: Any, augmentation: Any = None, default: int = 2) -> int:
    """Return the argument `up_axis`, or that of a ``CloudSet``, or of an `augmentation`.

    Those that are known must agree.
    """
    if not isinstance(augmentation, Augmentation | None):
        raise ValueError(
            f"augmentation must be None or a pcm.nn.Augmentation, got {augmentation!r}"
        )
    own = getattr(clouds, "up_axis", None)
    if up_axis is None:
        up_axis = own
    elif own not in (None, check_count(up_axis, "up_axis", minimum=0, maximum=2)):
        raise ValueError(f"up_axis must be None or the clouds' own {own}, got {up_axis}")
    if augmentation and augmentation.rotate:
        if up_axis not in (None, augmentation.up_axis):
            raise ValueError(
                f"augmentation turns about axis {augmentation.up_axis}, but the clouds' up_axis is "
                f"{up_axis}: pass augmentation=pcm.nn.Augmentation(up_axis={up_axis})"
            )
        return augmentation.up_axis
    return default if up_axis is None else int(up_axis)
