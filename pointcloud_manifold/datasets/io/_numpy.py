"""NPY and NPZ files. Nothing is unpickled."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO

import numpy as np

from pointcloud_manifold.datasets.io._checks import parsing
from pointcloud_manifold.datasets.io._columns import Columns, chosen_columns, named_columns
from pointcloud_manifold.datasets.io._polygons import Geometry

_USUAL_KEYS = ("points", "xyz", "vertices", "cloud", "point_cloud", "pointcloud", "pos", "coords")


def read_npy(path: Path, columns: Columns | None = None) -> Geometry:
    """Return the cloud in an NPY file."""
    with path.open("rb") as file:
        array = read_array(lambda: np.lib.format.read_array(file, allow_pickle=False))
        if file.read(1):
            raise ValueError(f"expected one array, but more follows that of shape {array.shape}")
    return _as_points(array, columns)


def read_npz(path: Path, columns: Columns | None = None, key: str | None = None) -> Geometry:
    """Return the cloud in an NPZ file: its only array, a well-named one, or arrays x, y and z."""
    with path.open("rb") as file, open_npz(file) as archive:
        names = archive.files
        if key is not None and key not in names:
            raise ValueError(f"key must be one of {names}, got {key!r}")
        usual = [key] if key is not None else [n for n in names if n.lower() in _USUAL_KEYS]
        if len(found := usual or names) == 1:
            return _as_points(read_array(lambda: archive[found[0]]), columns)
        if not usual and {"x", "y", "z"} <= {name.lower() for name in names}:
            fields = read_array(lambda: np.c_[*(archive[n] for n in _pick(names, columns))])
            return _as_points(fields, None)
    raise ValueError(f"expected one array, or one named 'points', got {names}: pass `key`")


def open_npz(file: IO[bytes]) -> np.lib.npyio.NpzFile:
    """Open an NPZ file."""
    with parsing("NPZ"):
        return np.lib.npyio.NpzFile(file, allow_pickle=False)


def read_array(load: Callable[[], np.ndarray]) -> np.ndarray:
    """Return what `load` reads. NumPy's advice to allow pickles is replaced by one that works."""
    try:
        with parsing("NumPy"):
            return load()
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
    raise ValueError(
        "it holds Python objects, which are never unpickled: save an array of numbers, "
        "or one file for each cloud"
    )


def _pick(names: Sequence[str], columns: Columns | None) -> list[str]:
    if columns is None:
        return [names[i] for i in named_columns(names, advice=": pass their names as `columns`")]
    return [names[i] for i in chosen_columns(columns, names, len(names))]


def _as_points(array: np.ndarray, columns: Columns | None) -> Geometry:
    if names := array.dtype.names:
        return _as_points(np.c_[*(array[name].ravel() for name in _pick(names, columns))], None)
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        hint = ": for many clouds, use load_archive on an NPZ file; reshape an image to (-1, 3)"
        raise ValueError(
            f"expected real numbers of shape (n_points, D), got {array.dtype} {array.shape}"
            + hint * (array.ndim == 3)
        )
    return Geometry(array[:, chosen_columns(columns, (), array.shape[1])] if columns else array)
