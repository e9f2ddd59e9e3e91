"""Write one cloud."""

from typing import IO, Any

import numpy as np

from pointcloud_manifold._atomic import replacing
from pointcloud_manifold._validation import PathLike, as_cloud, as_path
from pointcloud_manifold.datasets._formats import _table
from pointcloud_manifold.datasets._formats._checks import naming
from pointcloud_manifold.datasets._read import ARRAYS, TABLES, format_module, suffix_of

_NEEDS_MORE = {
    ".stl": "triangles",
    ".xyzi": "intensities",
    ".xyzn": "normals",
    ".xyzrgb": "colours",
}


def write_cloud(path: PathLike, cloud: Any) -> None:
    """Write a cloud so that :func:`read_cloud` gives back exactly its values.

    The file appears whole or not at all: one that is there already is replaced only then.

    Parameters
    ----------
    path : path
        Its suffix is that of any format that :func:`read_cloud` reads, but for STL, XYZI, XYZN
        and XYZRGB, which cannot hold bare points. PLY and PCD files are binary, in float32 if that
        rounds nothing and else in float64.
    cloud : array-like of shape (n, D)
        D is 3 for OFF and OBJ, any for NPY and NPZ, and 2 or 3 for the rest.

    Examples
    --------
    >>> import tempfile
    >>> from pointcloud_manifold.datasets import read_cloud
    >>> from pointcloud_manifold.datasets import write_cloud
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_cloud(f"{folder}/scan.ply", [[665187.522077, 5648349.895035, 241.767693]])
    ...     read_cloud(f"{folder}/scan.ply").tolist()
    [[665187.522077, 5648349.895035, 241.767693]]
    """
    path = as_path(path, "path")
    points = as_cloud(cloud, "cloud").detach().cpu().numpy()
    if points.ndim != 2:
        raise ValueError(f"cloud must have shape (n_points, D), got {points.shape}")
    with naming(path):
        suffix, dim = suffix_of(path), points.shape[1]
        if suffix in _NEEDS_MORE:
            raise ValueError(f"{suffix} files need {_NEEDS_MORE[suffix]}: write .ply or .xyz")
        if suffix not in ARRAYS and dim not in (
            dims := (3,) if suffix in (".off", ".obj") else (2, 3)
        ):
            raise ValueError(f"cloud must have D in {dims} for {suffix}, got {dim}: write .npy")
    with replacing(path) as file:
        _write(file, points, suffix)


def _write(file: IO[bytes], points: np.ndarray, suffix: str) -> None:
    if suffix == ".npy":
        np.save(file, points)
    elif suffix == ".npz":
        np.savez(file, points=points)
    elif suffix in TABLES:
        _table.write(file, points, suffix)
    else:
        format_module(suffix).write(file, points)
