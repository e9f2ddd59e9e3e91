"""What every loader returns."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np

#: The attributes that have one row for each cloud.
PER_CLOUD = ("points", "labels", "split", "parts", "files", "triangles", "names")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CloudSet:
    """Clouds, and what is known of them. What is not known is None.

    Indexing gives a smaller set: by the name of a split, or by anything that picks rows.
    Where an array is expected, a set stands for its `points`.

    Attributes
    ----------
    points : ndarray of shape (N, n, D)
        If the clouds differ in size, an array of N objects, each an array of shape (n_i, D).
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
    triangles : ndarray of N objects, each an array of int64 and of shape (m_i, 3)
        The faces of meshes that were kept whole. A shape without faces has m_i = 0.
    names : ndarray of str, shape (N,)
        The name of each specimen of a table.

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
    triangles: np.ndarray | None = None
    names: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name in PER_CLOUD:
            if (value := getattr(self, name)) is not None:
                convert = as_objects if name == "triangles" else np.asarray
                object.__setattr__(
                    self, name, stack_clouds(value) if name == "points" else convert(value)
                )
        shape = self.points.shape
        is_ragged = len(shape) == 1 and self.points.dtype == object
        for clouds in [cloud[None] for cloud in self.points] if is_ragged else [self.points]:
            if clouds.ndim != 3:
                raise ValueError(f"points must have shape (N, n_points, D), got {clouds.shape}")
            if clouds.dtype.kind not in "fiub":
                raise ValueError(f"points must be real numbers, got {clouds.dtype}")
            if self.up_axis is not None and self.up_axis not in range(dim := clouds.shape[2]):
                raise ValueError(f"up_axis must be None or 0 to {dim - 1}, got {self.up_axis!r}")
        for name in PER_CLOUD[1:]:
            value, expected = getattr(self, name), shape[: 2 if name == "parts" else 1]
            if value is not None and np.shape(value) != expected:
                raise ValueError(f"{name} must have shape {expected}, got {np.shape(value)}")
        if self.labels is not None and self.class_names is not None:
            unnamed = np.setdiff1d(self.labels, range(len(self.class_names)))
            if len(unnamed):
                raise ValueError(
                    f"labels must index the {len(self.class_names)} class_names, got {unnamed[0]}"
                )

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `points`. It makes scikit-learn split a set as it does an array."""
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
        known = {name: getattr(self, name) for name in PER_CLOUD}
        return dataclasses.replace(self, **{k: v[rows] for k, v in known.items() if v is not None})

    def __repr__(self) -> str:
        known = [name for name, value in vars(self).items() if value is not None]
        return f"CloudSet({self.points.dtype} {self.points.shape}, with {', '.join(known)})"


def as_objects(arrays: Any) -> np.ndarray:
    """Return a one-dimensional array of objects, with one of the `arrays` in each entry."""
    return np.fromiter(map(np.asarray, arrays), object)


def stack_clouds(clouds: Any) -> np.ndarray:
    """Return `clouds` as one array: ``(N, n, D)``, or N objects if they differ in size."""
    differ = isinstance(clouds, list | tuple) and len({np.shape(cloud) for cloud in clouds}) > 1
    return as_objects(clouds) if differ else np.asarray(clouds)


def check_split(split: str | None, found: Iterable[str]) -> None:
    """Refuse a split that is neither None nor among those found."""
    names = sorted(set(found))
    if split is not None and split not in names:
        raise ValueError(f"split must be one of those in the data, {names}, got {split!r}")
