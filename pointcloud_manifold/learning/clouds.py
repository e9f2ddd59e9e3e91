"""Check the clouds that an estimator is given."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from pointcloud_manifold._validation import as_cloud
from pointcloud_manifold.nn import Augmentation

#: Points are taken for no-data markers if they lie this many times as far out as all the others.
_NO_DATA_RATIO = 30
#: In a cloud that holds one of the customary markers, this smaller ratio is enough. A scan in
#: millimetres, or a terrain in metres, may well be a tenth of -9999 in size.
_CUSTOMARY_MARKERS, _MARKED_RATIO = (-999, -9999, -99999, -32768, 9999, 32767, 65535), 3
#: The typical radius of a data set's clouds is estimated from about this many of them.
_RADIUS_SAMPLE = 16


def as_data_set(value: Any, name: str) -> Tensor:
    """Return `value` as one or more clouds ``(N, n, D)`` on the CPU."""
    clouds = as_cloud(value, name).detach().cpu()
    if clouds.ndim != 3 or len(clouds) == 0:
        raise ValueError(
            f"{name} must have shape (n_clouds, n_points, D) with at least one cloud, "
            f"got {tuple(clouds.shape)}"
        )
    return clouds


def check_no_data_points(
    clouds: Sequence[Any] | Tensor, name: str, typical_radius: float | None = None
) -> None:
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
    typical_radius : float, optional
        No cloud counts as smaller than this, so a shape may have a tight cluster and a few points
        beside it. By default it is estimated from `clouds`.
    """
    if typical_radius is None:
        sample = clouds[:: max(1, len(clouds) // _RADIUS_SAMPLE)]
        typical_radius = float(np.median([np.median(_radii(cloud)[0]) for cloud in sample]))
    for index, cloud in enumerate(clouds):
        points = np.asarray(cloud, np.float64)
        ratio = _MARKED_RATIO if np.isin(points, _CUSTOMARY_MARKERS).any() else _NO_DATA_RATIO
        if np.abs(points - points[0]).max() <= ratio / 2 * typical_radius:
            continue  # The whole cloud is too small to hold such a gap.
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


def check_augmentation(augmentation: Any, clouds: Any) -> None:
    """Refuse what is no augmentation, or turns a ``CloudSet`` about another axis than its own."""
    if not isinstance(augmentation, Augmentation | None):
        raise ValueError(
            f"augmentation must be None or a pcm.nn.Augmentation, got {augmentation!r}"
        )
    up_axis = getattr(clouds, "up_axis", None)
    if augmentation and augmentation.rotate and up_axis not in (None, augmentation.up_axis):
        raise ValueError(
            f"augmentation turns about axis {augmentation.up_axis}, but the clouds' up_axis is "
            f"{up_axis}: pass augmentation=pcm.nn.Augmentation(up_axis={up_axis})"
        )
