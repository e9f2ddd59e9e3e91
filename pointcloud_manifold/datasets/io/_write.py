"""Write one cloud or one mesh, without loss of precision."""

from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
import trimesh

from pointcloud_manifold._atomic import replacing
from pointcloud_manifold._validation import PathLike, as_cloud, as_path, as_triangles, check_choice
from pointcloud_manifold.datasets.io._checks import naming
from pointcloud_manifold.ops.runtime.chunks import chunks

_MESHES = (".ply", ".off", ".obj", ".vtk")
_TABLES = (".xyz", ".pts", ".txt", ".csv", ".tsv", ".asc", ".particles")
#: The formats that also hold points in the plane, and those that hold any number of coordinates.
_PLANAR, _ARRAYS = (".ply", ".pcd", *_TABLES), (".npy", ".npz")


def write_cloud(path: PathLike, cloud: Any) -> None:
    """Write a cloud so that :func:`read_cloud` gives back exactly its values.

    The file appears whole or not at all: an existing one is replaced only by a complete one.

    Parameters
    ----------
    path : path
        A PLY, OFF, OBJ, VTK, PCD, NPY or NPZ file, or a table: XYZ, PTS, TXT, CSV, TSV, ASC or
        PARTICLES. PLY and PCD files are binary, in float32 if that rounds nothing and otherwise
        in float64.
    cloud : array-like of shape (n, D)
        D is 3 for OFF, OBJ and VTK, any for NPY and NPZ, and 2 or 3 for the rest.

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
    path, points = as_path(path, "path"), as_cloud(cloud, "cloud").detach().cpu().numpy()
    _save(path, points, np.empty((0, 3), np.int64), (*_MESHES, ".pcd", *_ARRAYS, *_TABLES))


def write_mesh(path: PathLike, vertices: Any, triangles: Any) -> None:
    """Write a triangle mesh so that :func:`read_mesh` gives back exactly its values.

    The file appears whole or not at all, as with :func:`write_cloud`.

    Parameters
    ----------
    path : path
        A PLY, OFF, OBJ, VTK or STL file. STL keeps only the corners of each triangle. It is
        binary if float32 rounds nothing, and otherwise text.
    vertices : array-like of shape (n, 3)
        PLY also holds vertices of shape (n, 2).
    triangles : array-like of int, shape (m, 3)
        Rows of `vertices`.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> from pointcloud_manifold.datasets import read_mesh, write_mesh
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     write_mesh(f"{folder}/sail.ply", np.eye(3), [[0, 1, 2]])
    ...     read_mesh(f"{folder}/sail.ply")[1].tolist()
    [[0, 1, 2]]
    """
    path, points = as_path(path, "path"), as_cloud(vertices, "vertices").detach().cpu().numpy()
    _save(path, points, as_triangles(triangles, points.shape[-2]), (*_MESHES, ".stl"))


def _save(path: Path, points: np.ndarray, faces: np.ndarray, suffixes: Collection[str]) -> None:
    with naming(path):
        suffix = check_choice(path.suffix.lower(), "the suffix", suffixes)
        dims = (2, 3) if suffix in _PLANAR else (3,)
        if points.ndim != 2 or (suffix not in _ARRAYS and points.shape[1] not in dims):
            raise ValueError(
                f"expected points of shape (n_points, D), with D in {dims} unless the file is "
                f"NPY or NPZ, got {points.shape}"
            )
    with replacing(path) as file:
        _write(file, points, faces, suffix)


def _write(file: IO[bytes], points: np.ndarray, faces: np.ndarray, suffix: str) -> None:
    # trimesh's writers of PLY, OFF and OBJ round the coordinates, so only STL is left to it.
    (n, dim), m, axes = points.shape, len(faces), "xyz"[: points.shape[1]]
    match suffix:
        case ".npy":
            np.save(file, points)
        case ".npz":
            np.savez(file, points=points)
        case ".ply":
            points = _narrowest(points)
            kind = "float" if points.itemsize == 4 else "double"
            header = f"ply\nformat binary_little_endian 1.0\nelement vertex {n}\n"
            header += "".join(f"property {kind} {axis}\n" for axis in axes)
            header += f"element face {m}\nproperty list uchar int vertex_indices\n" if m else ""
            rows = np.rec.fromarrays([np.full(m, 3), *faces.T], formats="u1,<i4,<i4,<i4")
            file.writelines([f"{header}end_header\n".encode(), points.data, rows.tobytes()])
        case ".pcd":
            points = _narrowest(points)
            header = (
                f"VERSION 0.7\nFIELDS {' '.join(axes)}\nSIZE{f' {points.itemsize}' * dim}\n"
                f"TYPE{' F' * dim}\nCOUNT{' 1' * dim}\nWIDTH {n}\nHEIGHT 1\n"
                f"VIEWPOINT 0 0 0 1 0 0 0\nPOINTS {n}\nDATA binary\n"
            )
            file.writelines([header.encode(), points.data])
        case ".stl":
            mesh = trimesh.Trimesh(points, faces, process=False)
            is_single = _narrowest(points).itemsize == 4
            mesh.export(file, "stl" if is_single else "stl_ascii")
        case ".off":
            _write_rows(file, f"OFF\n{n} {m} 0\n", points)
            _write_rows(file, "", faces, prefix="3 ")
        case ".obj":
            _write_rows(file, "", points, prefix="v ")
            _write_rows(file, "", faces + 1, prefix="f ")
        case ".vtk":
            header = "# vtk DataFile Version 3.0\nshape\nASCII\nDATASET POLYDATA\n"
            _write_rows(file, f"{header}POINTS {n} double\n", points)
            _write_rows(file, f"POLYGONS {m} {4 * m}\n" if m else "", faces, prefix="3 ")
        case _:
            sep = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
            headers = {".pts": f"{n}\n", ".xyz": "", ".particles": ""}
            _write_rows(file, headers.get(suffix, f"{sep.join(axes)}\n"), points, sep)


def _narrowest(points: np.ndarray) -> np.ndarray:
    """Return little-endian rows in float32, which more programs read, unless that rounds them."""
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(points, "<f4")
    return single if (single == points).all() else np.ascontiguousarray(points, "<f8")


def _write_rows(
    file: IO[bytes], header: str, rows: np.ndarray, sep: str = " ", prefix: str = ""
) -> None:
    """Write a header, and then each number with the fewest digits that read back to it."""
    file.write(header.encode())
    line = prefix + sep.join(["%r"] * rows.shape[1]) + "\n"
    for chunk in chunks(len(rows), rows.shape[1], in_cache=True):
        file.write((line * len(rows[chunk]) % tuple(rows[chunk].ravel().tolist())).encode())
