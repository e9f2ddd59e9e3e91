"""Formats whose libraries are optional: VTK and VTP, LAS and LAZ, E57."""

import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pointcloud_manifold.datasets.io._checks import DAMAGED, check_promise, parsing
from pointcloud_manifold.datasets.io._polygons import Geometry, from_strips, group_by_size


def _require(module: str, package: str, path: Path) -> ModuleType:
    """Import `module`, or say how to install the `package` that has it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = (
            f'{path}: reading {path.suffix} files needs an extra library: pip install "{package}"'
        )
        raise ModuleNotFoundError(message, name=module) from error


def read_las(path: Path) -> Geometry:
    """Return the points of a LAS or LAZ file, with its scale and offset applied."""
    laspy = _require("laspy", "laspy[lazrs]", path)
    if path.suffix.lower() == ".laz":
        _require("lazrs", "laspy[lazrs]", path)
    with path.open("rb") as file, parsing("LAS"), laspy.open(file) as reader:
        header, rows = reader.header, reader.read_points(-1).array
    check_promise(header.point_count, len(rows), "points")
    points = np.empty((len(rows), 3))
    for axis, name in enumerate("XYZ"):
        points[:, axis] = rows[name] * header.scales[axis] + header.offsets[axis]
    return Geometry(points)


def read_e57(path: Path) -> Geometry:
    """Return the valid points of all scans in an E57 file, each moved by its pose."""
    pye57 = _require("pye57", "pye57", path)
    with parsing("E57"), pye57.E57(str(path)) as file:
        scans = [file.read_scan(i, ignore_missing_fields=True) for i in range(file.scan_count)]
    points = [np.stack([scan[f"cartesian{axis}"] for axis in "XYZ"], 1) for scan in scans]
    return Geometry(points[0] if len(points) == 1 else np.concatenate([np.empty((0, 3)), *points]))


def read_vtk(path: Path) -> Geometry:
    """Return the points and faces of a legacy VTK file; of a volume mesh, the outer faces."""
    legacy, data = _require("vtkmodules.vtkIOLegacy", "vtk", path), path.read_bytes()
    header = re.search(rb"(?i)\n\s*(ASCII|BINARY)\s+DATASET\s+(POLYDATA|UNSTRUCTURED_GRID)", data)
    if not header:
        raise ValueError("expected a legacy VTK file of POLYDATA or an UNSTRUCTURED_GRID")
    # The values at points and cells are not needed.
    for keyword in (b"\nPOINT_DATA ", b"\nCELL_DATA "):
        data = data[: data.rfind(keyword) + 1 or None]
    if header[1].upper() == b"ASCII":  # Text may have more digits than its declared type.
        data = re.sub(rb"(?i)(\nPOINTS\s+\d+\s+)float", rb"\1double", data, count=1) + b"\n\n"
    # VTK makes up the points that a cut file lacks, without an error. So a field is appended,
    # which it finds only if all before it is complete.
    data += b"FIELD end 1\nend_of_data 1 1 int\n0000\n"
    is_surface = header[2].upper() == b"POLYDATA"
    reader = legacy.vtkPolyDataReader() if is_surface else legacy.vtkUnstructuredGridReader()
    reader.ReadFromInputStringOn()
    reader.SetBinaryInputString(data, len(data))
    if not (dataset := _run(reader)).GetFieldData().HasArray("end_of_data"):
        raise ValueError(f"{DAMAGED}: VTK could not read it to its end")
    return _vtk_geometry(dataset)


def read_vtp(path: Path) -> Geometry:
    """Return the points and faces of a VTK file in XML."""
    reader = _require("vtkmodules.vtkIOXML", "vtk", path).vtkXMLPolyDataReader()
    reader.SetFileName(str(path))
    return _vtk_geometry(_run(reader))


def _run(reader: Any) -> Any:
    """Return a VTK reader's output, and raise on the errors that it would only print."""
    errors: list[str] = []
    reader.AddObserver("ErrorEvent", lambda caller, event: errors.append(event))
    reader.Update()
    if errors:
        raise ValueError(f"{DAMAGED}: VTK could not read it")
    return reader.GetOutput()


def _vtk_geometry(dataset: Any) -> Geometry:
    """Return a dataset's points, and its polygons and triangle strips. Lines give no faces."""
    from vtkmodules.util.numpy_support import vtk_to_numpy
    from vtkmodules.vtkFiltersGeometry import vtkGeometryFilter

    if not dataset.GetNumberOfPoints():
        return Geometry(np.empty((0, 3)))
    if dataset.IsA("vtkUnstructuredGrid"):
        surface = vtkGeometryFilter(merging=False)  # Without merging, it keeps all points in order.
        dataset = surface(dataset)
    (corners, bounds), (strips, strip_bounds) = (
        (vtk_to_numpy(cells.GetConnectivityArray()), vtk_to_numpy(cells.GetOffsetsArray()))
        for cells in (dataset.GetPolys(), dataset.GetStrips())
    )
    faces = group_by_size(corners, np.diff(bounds)) + from_strips(np.split(strips, strip_bounds))
    return Geometry(vtk_to_numpy(dataset.GetPoints().GetData()), faces)
