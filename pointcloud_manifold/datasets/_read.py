"""Read one cloud or one mesh."""

import importlib
import math
import numbers
import stat
from pathlib import Path
from types import ModuleType

import numpy as np

from pointcloud_manifold._validation import PathLike, as_path, check_choice, check_cloud_shape
from pointcloud_manifold.datasets._formats import _numpy, _table
from pointcloud_manifold.datasets._formats._checks import naming
from pointcloud_manifold.datasets._formats._columns import Columns
from pointcloud_manifold.datasets._formats._polygons import Geometry, check_corners, triangulate
from pointcloud_manifold.datasets._limits import check_size

TABLES = (".xyz", ".pts", ".txt", ".csv", ".tsv", ".asc", ".xyzi", ".xyzn", ".xyzrgb")
ARRAYS = (".npy", ".npz")
#: The suffixes of the formats that are read.
SUFFIXES = (".ply", ".off", ".obj", ".stl", ".pcd", *ARRAYS, *TABLES)
_APPLIES_TO = {"columns": (*TABLES, *ARRAYS), "decimal": TABLES, "key": (".npz",)}


def read_cloud(
    path: PathLike,
    *,
    columns: Columns | None = None,
    decimal: str | None = None,
    key: str | None = None,
) -> np.ndarray:
    r"""Read the points in a file; of a mesh, the vertices.

    Points whose coordinates are all NaN, as depth cameras save for empty pixels, are dropped.
    Nothing else is dropped, merged or moved. :doc:`/files` describes each format.

    Parameters
    ----------
    path : path
        A PLY, OFF, OBJ, STL, PCD, NPY or NPZ file, or a table: XYZ, PTS, TXT, CSV, TSV, ASC, XYZI,
        XYZN or XYZRGB. The suffix decides, in any case.
    columns : sequence of int or str, optional
        The coordinates' positions, from 0, or names in a table or an array. By default a header
        decides; failing that, a table gives its first three columns of numbers and an array all.
    decimal : {".", ","}, optional
        The decimal mark of a table, where its numbers do not show it.
    key : str, optional
        The array to read from an NPZ file that has several.

    Returns
    -------
    ndarray of float64, shape (n, D)
        In the file's order.

    Raises
    ------
    ValueError
        If the file is cut short, damaged or ambiguous. The message starts with its path.

    See Also
    --------
    read_mesh, sample_mesh : Points from a mesh's whole surface.
    load_folder : Many files as one array.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> from pointcloud_manifold.datasets import read_cloud
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "scan.csv").write_text("id;X;Y;Z\n1;0,5;2;3\n2;1,5;2;4\n")
    ...     read_cloud(f"{folder}/scan.csv").tolist()
    [[0.5, 2.0, 3.0], [1.5, 2.0, 4.0]]
    """
    path, options = as_path(path, "path"), check_options(columns=columns, decimal=decimal, key=key)
    with naming(path):
        suffix = suffix_of(path)
        for name in options:
            if suffix not in _APPLIES_TO[name]:
                raise ValueError(f"{name} applies only to {', '.join(_APPLIES_TO[name])} files")
        return measured(read_geometry(path, **options).points)


def read_mesh(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    r"""Read the surface in a PLY, OFF, OBJ or STL file.

    Parameters
    ----------
    path : path

    Returns
    -------
    vertices : ndarray of float64, shape (n, D)
        In the file's order, those of all its objects.
    triangles : ndarray of int64, shape (m, 3)
        Rows of `vertices`. Larger polygons, concave ones too, are cut into triangles.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> from pointcloud_manifold.datasets import read_mesh
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "a.obj").write_text("v 0 0 0\nv 1 0 0\nv 1 1 0\nv 0 1 0\nf 1 2 3 4\n")
    ...     vertices, triangles = read_mesh(f"{folder}/a.obj")
    >>> vertices.shape, triangles.tolist()
    ((4, 3), [[0, 1, 2], [0, 2, 3]])
    """
    with naming(path := as_path(path, "path")):
        vertices, triangles = as_mesh(read_geometry(path))
        if not len(triangles):
            raise ValueError("expected a mesh, but it has no faces: read_cloud reads its points")
        return vertices, triangles


def check_options(**options: object) -> dict:
    """Return the reading options that are given, once they are checked."""
    given = {name: value for name, value in options.items() if value is not None}
    if "decimal" in given:
        check_choice(given["decimal"], "decimal", (".", ","))
    if "columns" in given:
        value = given["columns"]
        columns = tuple(value) if isinstance(value, list | tuple | range | np.ndarray) else ()
        positions = [c for c in columns if not isinstance(c, str)]
        sound = all(isinstance(c, numbers.Integral) and not isinstance(c, bool) for c in positions)
        if not (columns and sound and min(positions, default=0) >= 0) or (
            len(set(columns)) < len(columns)
        ):
            raise ValueError(f"columns must list distinct names or positions from 0, got {value!r}")
        given["columns"] = columns
    return given


def suffix_of(path: PathLike) -> str:
    """Return the suffix of a known format, in lower case."""
    if Path(path).is_dir():
        raise ValueError("expected a file, got a folder: load_folder reads those")
    return check_choice(Path(path).suffix.lower(), "the suffix", SUFFIXES)


def read_geometry(
    path: PathLike,
    columns: Columns | None = None,
    decimal: str | None = None,
    key: str | None = None,
) -> Geometry:
    """Return all that a file holds, with those of the options that its format has."""
    suffix, status = suffix_of(path), Path(path).stat()
    if not stat.S_ISREG(status.st_mode) or not status.st_size:
        raise ValueError("it is empty, or no regular file")
    check_size(status.st_size, "the file")
    with open(path, "rb") as file:
        if suffix == ".npy":
            return Geometry(_numpy.read_npy(file, status.st_size, columns))
        if suffix == ".npz":
            return Geometry(_numpy.read_npz(file, key, columns))
        data = file.read()
    if suffix in TABLES:
        return Geometry(_table.read(data, suffix, columns, decimal))
    geometry = format_module(suffix).read(data)
    check_corners(geometry.faces, len(geometry.points))
    return geometry


def format_module(suffix: str) -> ModuleType:
    """Return the module of a mesh or PCD format, whose libraries are imported only now."""
    return importlib.import_module(f"pointcloud_manifold.datasets._formats._{suffix[1:]}")


def measured(points: np.ndarray) -> np.ndarray:
    """Return the rows that are not all NaN, if there are any and they are finite."""
    if not len(points):
        raise ValueError("it holds no points")
    check_cloud_shape(points.shape, "the cloud")
    # One fast pass settles the usual case.
    if math.isfinite(np.vdot(points, points)):
        return points
    finite = np.isfinite(points).all(1)
    if (faulty := ~finite & ~np.isnan(points).all(1)).any():
        raise ValueError(
            f"point {faulty.argmax():,}, counted from 0, is {points[faulty.argmax()].tolist()}: "
            "expected coordinates that are all finite or all NaN"
        )
    if not finite.any():
        raise ValueError(f"it holds no points: all {len(points):,} are NaN")
    return points[finite]


def as_mesh(geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
    """Return the measured points, and the triangles that have three of them."""
    points = measured(geometry.points)
    triangles = triangulate(geometry.points, geometry.faces)
    if len(points) == len(geometry.points):
        return points, triangles
    kept = ~np.isnan(geometry.points[:, 0])
    return points, (kept.cumsum() - 1)[triangles[kept[triangles].all(1)]]
