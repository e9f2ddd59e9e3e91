"""Whole data sets in NPZ files."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from pointcloud_manifold._validation import PathLike, as_path
from pointcloud_manifold.datasets._cloud_set import CloudSet
from pointcloud_manifold.datasets.benchmarks._stored import (
    concatenate,
    stored_labels,
    stored_points,
)
from pointcloud_manifold.datasets.io._checks import naming
from pointcloud_manifold.datasets.io._numpy import open_npz, read_array

_KEYS = ("labels", "class_names", "split", "parts", "source_files")


def load_archive(
    paths: PathLike | Sequence[PathLike], split: str | None = None, *, up_axis: int | None = 2
) -> CloudSet:
    """Load a data set from NPZ files, as ``numpy.savez`` writes them.

    Parameters
    ----------
    paths : path, or sequence of paths
        Each holds ``points`` (N, n, D), and any of ``labels`` (N,), ``class_names``, ``split``
        (N,), ``parts`` (N, n) and ``source_files`` (N,). Labels are whole numbers or
        text. Points saved under another name are found if no other array is unknown. Several
        files are joined.
    split : str, optional
        Keep only this split.
    up_axis : int or None, default=2
        The files do not say which way is up. The default, z, is that of ModelNet's meshes, and is
        ignored for clouds in the plane.

    Returns
    -------
    CloudSet
        In the order stored. Points are in float32 unless that would round them.

    Examples
    --------
    >>> import numpy as np
    >>> import tempfile
    >>> from pointcloud_manifold.datasets import load_archive
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     np.savez(f"{folder}/a.npz", points=np.ones((3, 8, 3)), labels=["cup", "bed", "cup"])
    ...     data = load_archive(f"{folder}/a.npz")
    >>> data.labels.tolist(), data.class_names
    ([1, 0, 1], ('bed', 'cup'))
    """
    given = paths if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    listed = [as_path(path, "paths") for path in given]
    if not listed:
        raise ValueError("paths must name at least one file, got none")
    data = concatenate([(path, _load(path, up_axis)) for path in listed])
    with naming(", ".join(map(str, listed))):
        return data if split is None else data[split]


def _load(path: Path, up_axis: int | None) -> CloudSet:
    if (suffix := path.suffix.lower()) == ".npy":
        raise ValueError(f"{path}: expected an NPZ file, got {suffix}: save it with numpy.savez")
    with naming(path), path.open("rb") as file, open_npz(file) as archive:

        def read(key: str) -> np.ndarray:
            try:
                return read_array(lambda: archive[key])
            except ValueError as error:
                raise ValueError(f"{key!r}: {error}") from error

        found = archive.files
        names = ["points"] if "points" in found else [key for key in found if key not in _KEYS]
        if len(names) != 1:
            raise ValueError(f"expected an array named 'points', got {found}")
        points = stored_points(read(names[0]), names[0])
        arrays = {key: read(key) for key in _KEYS if key in found}
        if (labels := arrays.get("labels")) is not None:
            arrays["labels"] = labels[:, 0] if labels.shape[1:] == (1,) else labels
            if labels.dtype.kind in "US":
                arrays.update(_numbered(arrays["labels"], arrays.get("class_names")))
        whole = {k: stored_labels(arrays[k], k) for k in ("labels", "parts") if k in arrays}
        text = {k: v.astype(str) for k, v in arrays.items() if k not in whole}
        if "split" in text and text["split"].ndim == 0:
            text["split"] = np.repeat(text["split"], len(points))
        return CloudSet(
            points,
            whole.get("labels"),
            tuple(text["class_names"].ravel().tolist()) if "class_names" in text else None,
            None if up_axis == 2 and points.shape[2] < 3 else up_axis,
            text.get("split"),
            whole.get("parts"),
            text.get("source_files"),
        )


def _numbered(labels: np.ndarray, names: np.ndarray | None) -> dict[str, np.ndarray]:
    """Return labels that are text as rows of the class names, which default to those that occur."""
    labels = labels.astype(str)
    names = np.unique(labels) if names is None else names.astype(str).ravel()
    rows = {name: row for row, name in enumerate(names.tolist())}
    if unknown := set(labels.ravel().tolist()) - set(rows):
        raise ValueError(f"labels must be among the class_names, got {min(unknown)!r}")
    numbers = np.array([rows[label] for label in labels.flat]).reshape(labels.shape)
    return {"labels": numbers, "class_names": names}
