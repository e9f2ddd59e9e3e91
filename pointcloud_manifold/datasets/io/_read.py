"""Read one cloud or one mesh."""

import math
import numbers
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pointcloud_manifold._validation import PathLike, as_path, check_choice, check_cloud_shape
from pointcloud_manifold.datasets.io import _extras, _meshes, _numpy, _pcd, _ply, _table
from pointcloud_manifold.datasets.io._checks import naming
from pointcloud_manifold.datasets.io._columns import Columns
from pointcloud_manifold.datasets.io._layout import SEPARATORS
from pointcloud_manifold.datasets.io._polygons import Geometry, check_corners, triangulate

TABLES = (
    *(".xyz", ".pts", ".txt", ".csv", ".tsv", ".asc", ".xyzi", ".xyzn", ".xyzrgb"),
    *(".fcsv", ".particles", ".pwn"),
)
ARRAYS = (".npy", ".npz")
#: The reader for each suffix.
READERS: dict[str, Callable[..., Geometry]] = {
    ".ply": _ply.read_ply,
    ".off": _meshes.read_off,
    ".obj": _meshes.read_obj,
    ".stl": _meshes.read_stl,
    ".glb": _meshes.read_glb,
    ".vtk": _extras.read_vtk,
    ".vtp": _extras.read_vtp,
    ".pcd": _pcd.read_pcd,
    ".las": _extras.read_las,
    ".laz": _extras.read_las,
    ".e57": _extras.read_e57,
    ".npy": _numpy.read_npy,
    ".npz": _numpy.read_npz,
    **dict.fromkeys(TABLES, _table.read_table),
}
_APPLIES_TO = {"columns": (*TABLES, *ARRAYS), "decimal": TABLES, "sep": TABLES, "key": (".npz",)}


def read_cloud(
    path: PathLike,
    *,
    columns: Columns | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    key: str | None = None,
) -> np.ndarray:
    r"""Read the points in a file; of a mesh, the vertices.

    Points whose coordinates are all NaN, as depth cameras save for empty pixels, are dropped.
    Nothing else is dropped, merged or moved. :doc:`/files` describes each format.

    Parameters
    ----------
    path : path
        A PLY, OFF, OBJ, STL, GLB, VTK, VTP, PCD, LAS, LAZ, E57, NPY or NPZ file, or a table: XYZ,
        PTS, TXT, CSV, TSV, ASC, XYZI, XYZN, XYZRGB, FCSV, PARTICLES or PWN. The suffix decides, in
        upper or lower case.
    columns : sequence of int or str, optional
        The coordinates' positions, from 0, or names in a table or an array. By default a header
        decides; failing that, a table gives its first three columns of numbers and an array all.
    decimal : {".", ","}, optional
        The decimal mark of a table, where its numbers do not show it.
    sep : {",", ";", "\t", "|", " "}, optional
        The separator of a table. A space stands for any run of spaces and tabs. By default, it is
        the one that makes the most numbers of the first rows.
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
    ModuleNotFoundError
        If the format needs an optional library. The message gives the command that installs it.

    See Also
    --------
    read_mesh, sample_mesh : Points from a mesh's whole surface.
    load_folder, load_table : Many files, or a table of many specimens, as one set.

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
    options = check_options(columns=columns, decimal=decimal, sep=sep, key=key)
    with naming(path := as_path(path, "path")):
        for name in options:
            if suffix_of(path) not in _APPLIES_TO[name]:
                raise ValueError(f"{name} applies only to {', '.join(_APPLIES_TO[name])} files")
        return valid_points(read_geometry(path, **options).points)


def read_mesh(path: PathLike) -> tuple[np.ndarray, np.ndarray]:
    r"""Read the surface in a PLY, OFF, OBJ, STL, GLB, VTK or VTP file.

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
    if "sep" in given:
        check_choice(given["sep"], "sep", SEPARATORS)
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


def suffix_of(path: Path) -> str:
    """Return the suffix of a known format, in lower case."""
    if path.is_dir():
        raise ValueError("expected a file, got a folder: load_folder reads those")
    if (suffix := path.suffix.lower()) not in READERS:
        name = suffix[1:].upper() or "suffixless"
        raise ValueError(
            f"{name} files are not supported: convert it to one of {', '.join(READERS)}"
        )
    return suffix


def read_geometry(path: Path, **options: object) -> Geometry:
    """Return a file's float64 points and its faces. Options that its format lacks are ignored."""
    suffix = suffix_of(path)
    if not path.stat().st_size:
        raise ValueError("it is empty")
    own = {name: value for name, value in options.items() if suffix in _APPLIES_TO[name]}
    points, faces = READERS[suffix](path, **own)
    check_corners(faces, len(points))
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN would warn.
        return Geometry(np.require(points, np.float64, ["C", "W", "E"]), faces)


def valid_points(points: np.ndarray) -> np.ndarray:
    """Return the points that are not all NaN. There must be some, and they must be finite."""
    if not len(points):
        raise ValueError("it holds no points")
    check_cloud_shape(points.shape, "the cloud")
    # If the sum of squares is finite, so are all coordinates. That is the fastest test.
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
    """Return the points that are not all NaN, and the triangles among those points."""
    points = valid_points(geometry.points)
    triangles = triangulate(geometry.points, geometry.faces)
    if len(points) == len(geometry.points):
        return points, triangles
    kept = ~np.isnan(geometry.points[:, 0])
    return points, (kept.cumsum() - 1)[triangles[kept[triangles].all(1)]]
