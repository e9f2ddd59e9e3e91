"""NPY and NPZ files."""

import math
import tokenize
import zipfile
from typing import IO

import numpy as np

from pointcloud_manifold._validation import check_cloud_shape
from pointcloud_manifold.datasets._formats._checks import check_promise
from pointcloud_manifold.datasets._formats._columns import (
    Columns,
    chosen_columns,
    pick_columns,
    stack_columns,
)
from pointcloud_manifold.datasets._limits import check_size

_USUAL_KEYS = ("points", "xyz", "vertices", "cloud", "point_cloud", "pointcloud", "pos", "coords")


def read_npy(file: IO[bytes], n_bytes: int, columns: Columns | None) -> np.ndarray:
    """Return the cloud in an NPY file."""
    return _as_points(read_array(file, n_bytes), columns)


def read_npz(file: IO[bytes], key: str | None, columns: Columns | None) -> np.ndarray:
    """Return the cloud in an NPZ file: its only array, a well-named one, or arrays x, y and z."""
    with zipfile.ZipFile(file) as archive:
        names = members(archive)
        if key is not None and key not in names:
            raise ValueError(f"key must be one of {names}, got {key!r}")
        usual = [key] if key is not None else [n for n in names if n.lower() in _USUAL_KEYS]
        if len(found := usual or names) == 1:
            return _as_points(read_member(archive, found[0]), columns)
        if not usual and {"x", "y", "z"} <= {name.lower() for name in names}:
            chosen = pick_columns(names, columns)
            return stack_columns([np.atleast_1d(read_member(archive, names[i])) for i in chosen])
    raise ValueError(f"expected one array, or one named 'points', got {names}: pass `key`")


def _as_points(array: np.ndarray, columns: Columns | None) -> np.ndarray:
    if names := array.dtype.names:
        return stack_columns([array[names[i]].ravel() for i in pick_columns(names, columns)])
    if array.ndim == 3 and len(array) == 1:
        array = array[0]
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        hint = ": for many clouds, use load_archive on an NPZ file; reshape an image to (-1, 3)"
        raise ValueError(
            f"expected real numbers of shape (n_points, D), got {array.dtype} {array.shape}"
            + hint * (array.ndim == 3)
        )
    if columns is not None:
        check_cloud_shape(array.shape, "the array")
        array = array[:, chosen_columns(columns, (), array.shape[1])]
    return np.ascontiguousarray(array, np.float64)


def read_array(file: IO[bytes], n_bytes: int) -> np.ndarray:
    """Read the array in an NPY stream of `n_bytes`, once its header has been checked."""
    npy = np.lib.format
    version = npy.read_magic(file)
    read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    try:
        shape, _, dtype = read_header(file)
    except (SyntaxError, TypeError, tokenize.TokenError) as error:
        raise ValueError(f"the header is damaged ({error})") from error
    if dtype.hasobject:
        raise ValueError(
            "it holds Python objects, which are never unpickled: save an array of numbers, "
            "or one file for each cloud"
        )
    needed = math.prod(shape) * dtype.itemsize
    check_promise(needed, n_bytes - file.tell(), f"bytes for an array of shape {shape}")
    check_size(needed, "the array")
    if (extra := n_bytes - file.tell() - needed) > 0:
        raise ValueError(
            f"{extra:,} more bytes follow its array of shape {shape}: expected one array"
        )
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def members(archive: zipfile.ZipFile) -> list[str]:
    """Return the names of an NPZ file's arrays."""
    return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_member(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read one array of an NPZ file."""
    info = archive.getinfo(f"{name}.npy")
    if info.header_offset < 0:
        raise zipfile.BadZipFile(f"array {name!r} would start before the file does")
    try:
        with archive.open(info) as file:
            # Deflate packs at most 1,032 bytes into one, whatever the directory claims.
            return read_array(file, min(info.file_size, 1032 * info.compress_size))
    except (ValueError, RuntimeError) as error:
        raise ValueError(f"array {name!r}: {error}") from error
