"""Formats whose libraries are optional: VTK and VTP, LAS and LAZ, E57."""

import importlib
import re
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from pointcloud_manifold.datasets.io._checks import DAMAGED, check_promise, parsing
from pointcloud_manifold.datasets.io._polygons import Geometry, from_strips, group_by_size

#: A line that is added to a legacy VTK file. See `read_vtk`.
_END = "end_of_data"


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
        promised, points = reader.header.point_count, reader.read().xyz
    check_promise(promised, len(points), "points")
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
    if header[1].upper() == b"ASCII":  # Text may have more digits than its declared type.
        data = re.sub(rb"(?i)(\nPOINTS\s+\d+\s+)float", rb"\1double", data, count=1) + b"\n\n"
    is_surface = header[2].upper() == b"POLYDATA"
    reader = legacy.vtkPolyDataReader() if is_surface else legacy.vtkUnstructuredGridReader()
    # VTK makes up the points that a cut file lacks, without an error. But only in a whole file
    # does it reach an unknown word at the end, and complain of that word.
    data += f"{_END}\n".encode()
    reader.ReadFromInputStringOn()
    reader.SetBinaryInputString(data, len(data))
    if not (errors := _run(reader)) or _END not in errors[0]:
        raise ValueError(f"{DAMAGED}: VTK could not read it to its end")
    return _vtk_geometry(reader.GetOutput())


def read_vtp(path: Path) -> Geometry:
    """Return the points and faces of a VTK file in XML."""
    reader = _require("vtkmodules.vtkIOXML", "vtk", path).vtkXMLPolyDataReader()
    reader.SetFileName(str(path))
    if errors := _run(reader):
        raise ValueError(f"{DAMAGED}, or is no VTP file ({errors[0]})")
    return _vtk_geometry(reader.GetOutput())


def _run(reader: Any) -> list[str]:
    """Run a VTK reader, and return the errors that it would otherwise only print."""
    errors: list[str] = []

    def record(caller: Any, event: str, message: str | None) -> None:
        errors.append((message or "").partition("): ")[2].strip())

    record.CallDataType = "string0"  # type: ignore[attr-defined]
    reader.AddObserver("ErrorEvent", record)
    reader.Update()
    return errors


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
