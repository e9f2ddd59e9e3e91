"""What every loader returns."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from pointcloud_manifold._validation import check_cloud_shape

_PER_CLOUD = ("points", "labels", "split", "parts", "files")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CloudSet:
    """Clouds of one size, and what is known of them; what is not known is None.

    Indexing gives a smaller set: by the name of a split, or by anything that picks rows.
    Where an array is expected, a set stands for its `points`.

    Attributes
    ----------
    points : ndarray of shape (N, n, D)
    labels : ndarray of int64, shape (N,)
    class_names : tuple of str
        The name of each label.
    up_axis : int
        The coordinate that points up: 1 for y, 2 for z.
    split : ndarray of str, shape (N,)
        Such as "train", "val" or "test".
    parts : ndarray of int64, shape (N, n)
        A label for each point.
    files : ndarray of str, shape (N,)
        The file that each cloud came from.

    Examples
    --------
    >>> import numpy as np
    >>> from pointcloud_manifold.datasets import CloudSet
    >>> data = CloudSet(np.zeros((3, 8, 2)), split=np.array(["train", "train", "test"]))
    >>> data["train"].points.shape, len(data[::2])
    ((2, 8, 2), 2)
    """

    points: np.ndarray
    labels: np.ndarray | None = None
    class_names: tuple[str, ...] | None = None
    up_axis: int | None = None
    split: np.ndarray | None = None
    parts: np.ndarray | None = None
    files: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name in _PER_CLOUD:
            if getattr(self, name) is not None:
                object.__setattr__(self, name, np.asarray(getattr(self, name)))
        shape = np.shape(self.points)
        if len(shape) != 3:
            raise ValueError(f"points must have shape (N, n_points, D), got {shape}")
        if self.points.dtype.kind not in "fiub":
            raise ValueError(f"points must be real numbers, got {self.points.dtype}")
        for name in _PER_CLOUD[1:]:
            value, expected = getattr(self, name), shape[: 2 if name == "parts" else 1]
            if value is not None and np.shape(value) != expected:
                raise ValueError(f"{name} must have shape {expected}, got {np.shape(value)}")
        if self.up_axis is not None and self.up_axis not in range(shape[2]):
            raise ValueError(f"up_axis must be None or 0 to {shape[2] - 1}, got {self.up_axis!r}")
        if self.labels is not None and self.class_names is not None:
            unnamed = np.setdiff1d(self.labels, range(len(self.class_names)))
            if len(unnamed):
                raise ValueError(
                    f"labels must index the {len(self.class_names)} class_names, got {unnamed[0]}"
                )

    @property
    def shape(self) -> tuple[int, ...]:
        """That of `points`. By it, scikit-learn knows to split a set as it does an array."""
        return self.points.shape

    def __len__(self) -> int:
        return len(self.points)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.points, dtype) if copy else np.asarray(self.points, dtype)

    def __getitem__(self, index: Any) -> "CloudSet":
        if isinstance(index, str):
            check_split(index, [] if self.split is None else self.split.tolist())
            index = self.split == index
        rows = np.atleast_1d(np.arange(len(self))[index])
        known = {name: getattr(self, name) for name in _PER_CLOUD}
        return dataclasses.replace(self, **{k: v[rows] for k, v in known.items() if v is not None})

    def __repr__(self) -> str:
        known = [name for name, value in vars(self).items() if value is not None]
        return f"CloudSet({self.points.dtype} {self.points.shape}, with {', '.join(known)})"


def check_split(split: str | None, found: Iterable[str]) -> None:
    """Refuse a split that is neither None nor among those found."""
    names = sorted(set(found))
    if split is not None and split not in names:
        raise ValueError(f"split must be one of those in the data, {names}, got {split!r}")


def concatenate(sets: Sequence[tuple[Any, CloudSet]]) -> CloudSet:
    """Join sets that agree on all but their rows; each comes with the path of its file."""
    first_path, first = sets[0]
    for path, other in sets[1:]:
        if other.points.shape[1:] != first.points.shape[1:]:
            raise ValueError(
                f"{path}: its clouds have shape {other.points.shape[1:]}, "
                f"expected {first.points.shape[1:]} as in {first_path}"
            )
        differing = [n for n in _PER_CLOUD if (vars(first)[n] is None) != (vars(other)[n] is None)]
        differing += [n for n in ("class_names", "up_axis") if vars(first)[n] != vars(other)[n]]
        if differing:
            raise ValueError(f"{path}: it differs from {first_path} in {', '.join(differing)}")
    if len(sets) == 1:
        return first
    known = [name for name in _PER_CLOUD if getattr(first, name) is not None]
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
