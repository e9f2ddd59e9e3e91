"""Check the arrays that a data set stores, and join the sets from its several files."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from pointcloud_manifold._validation import check_cloud_shape
from pointcloud_manifold.datasets._cloud_set import PER_CLOUD, CloudSet


def concatenate(sets: Sequence[tuple[Any, CloudSet]]) -> CloudSet:
    """Join sets that differ only in their rows. Each comes with the path of its file."""
    first_path, first = sets[0]
    for path, other in sets[1:]:
        if other.points.shape[1:] != first.points.shape[1:]:
            raise ValueError(
                f"{path}: its clouds have shape {other.points.shape[1:]}, "
                f"expected {first.points.shape[1:]} as in {first_path}"
            )
        differing = [n for n in PER_CLOUD if (vars(first)[n] is None) != (vars(other)[n] is None)]
        differing += [n for n in ("class_names", "up_axis") if vars(first)[n] != vars(other)[n]]
        if differing:
            raise ValueError(f"{path}: it differs from {first_path} in {', '.join(differing)}")
    known = [name for name in PER_CLOUD if getattr(first, name) is not None]
    joined = {name: np.concatenate([getattr(s, name) for _, s in sets]) for name in known}
    return dataclasses.replace(first, **joined)


def stored_points(array: np.ndarray, name: str) -> np.ndarray:
    """Return stored clouds in float32, or in float64 if float32 would round them."""
    if array.ndim != 3 or array.dtype.kind not in "fiu":
        raise ValueError(
            f"{name!r} must be numbers of shape (N, n_points, D), got {array.dtype} {array.shape}"
        )
    check_cloud_shape(array.shape, repr(name))
    points = array.astype(np.float32 if np.can_cast(array.dtype, "f4") else np.float64, copy=False)
    if not (finite := np.isfinite(points).all((1, 2))).all():
        raise ValueError(f"cloud {finite.argmin()} of {name!r} holds NaN or infinity")
    return points


def stored_labels(array: np.ndarray, name: str) -> np.ndarray:
    """Return stored whole numbers as int64."""
    if array.dtype.kind not in "biuf" or not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError(f"{name!r} must be whole numbers, got {array.ravel()[:3].tolist()}, ...")
    return array.astype(np.int64)
