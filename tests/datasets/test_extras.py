"""The formats whose libraries are optional."""

import contextlib
import sys

import numpy as np
import pytest
import trimesh

from pointcloud_manifold.datasets import read_cloud, read_mesh

MAP = np.random.default_rng(0).integers(10**5, size=(500, 3)) / 1000 + [665187, 5648349, 241]
# One vertex that no cell uses, a square, a strip of one triangle, and a line.
POINTS = [[5648349.895, 9, 9], [0, 0, 1], [4, 0, 1], [4, 4, 1], [0, 4, 1], [7, 0, 1]]
HEAD = "# vtk DataFile Version 3.0\nshape\nASCII\nDATASET {}\nPOINTS 6 float\n" + "".join(
    f"{x} {y} {z}\n" for x, y, z in POINTS
)
SURFACE = HEAD.format("POLYDATA") + (
    "LINES 1 3\n2 0 1\nPOLYGONS 1 5\n4 1 2 3 4\nTRIANGLE_STRIPS 1 4\n3 2 5 3\n"
)
VALUES = "POINT_DATA 6\nSCALARS heat float\nLOOKUP_TABLE default\n1 2 3 4 5 6"


@pytest.fixture(params=["text", "with values", "binary", "xml"])
def vtk_file(request, save):
    legacy = pytest.importorskip("vtkmodules.vtkIOLegacy")
    if request.param in ("text", "with values"):
        return save("a.vtk", SURFACE + VALUES * (request.param == "with values"))
    source = legacy.vtkPolyDataReader(file_name=save("a.vtk", SURFACE.replace("float", "double")))
    source.Update()
    if request.param == "binary":
        writer = legacy.vtkPolyDataWriter(file_name=(path := save("b.vtk", "")), file_type=2)
    else:
        xml = pytest.importorskip("vtkmodules.vtkIOXML")
        writer = xml.vtkXMLPolyDataWriter(file_name=(path := save("b.vtp", "")))
    writer.SetInputData(source.GetOutput())
    writer.Write()
    return path


def test_vtk_surfaces(vtk_file):
    vertices, triangles = read_mesh(vtk_file)
    assert vertices.tolist() == POINTS
    assert trimesh.Trimesh(vertices, triangles, process=False).area == 22


@pytest.mark.parametrize("messages", [True, False])
def test_a_cut_vtk_file_gives_no_false_points(vtk_file, messages, request):
    # Many programs turn off VTK's messages, and then its readers report no errors at all.
    settings = pytest.importorskip("vtkmodules.vtkCommonCore").vtkObject
    request.addfinalizer(settings.GlobalWarningDisplayOn)
    settings.SetGlobalWarningDisplay(messages)
    assert read_cloud(vtk_file).tolist() == POINTS
    content, n_refused = vtk_file.read_bytes(), 0
    for length in range(1, len(content), len(content) // 40):
        vtk_file.write_bytes(content[:length])
        n_refused += 1
        with contextlib.suppress(ValueError):
            assert read_cloud(vtk_file).tolist() == POINTS
            n_refused -= 1
    assert n_refused > 20


def test_vtk_lines_volumes_and_images(save, refused):
    pytest.importorskip("vtkmodules")
    lines = save("a.vtk", HEAD.format("POLYDATA") + "LINES 1 4\n3 0 1 2\n")
    assert read_cloud(lines).tolist() == POINTS
    cells = "CELLS 1 5\n4 0 1 2 3\nCELL_TYPES 1\n10\n"
    vertices, triangles = read_mesh(save("b.vtk", HEAD.format("UNSTRUCTURED_GRID") + cells))
    assert (vertices.tolist(), np.bincount(triangles.ravel()).tolist()) == (POINTS, [3] * 4)
    refused(save("c.vtk", HEAD.format("STRUCTURED_POINTS")), "POLYDATA")


@pytest.mark.parametrize("suffix", ["las", "laz"])
def test_las_keeps_map_coordinates(suffix, tmp_path, refused):
    pytest.importorskip("lazrs")
    laspy = pytest.importorskip("laspy")
    header = laspy.LasHeader()
    header.scales, header.offsets = np.full(3, 0.001), np.array([665000.0, 5648000, 0])
    scan = laspy.LasData(header)
    scan.xyz = MAP
    scan.write(path := tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(read_cloud(path), MAP, rtol=0, atol=1e-8)
    path.write_bytes(path.read_bytes()[: -10 * scan.point_format.size])
    refused(path, "cut short")


def test_e57_scans_are_joined_in_their_poses(tmp_path, refused):
    pye57 = pytest.importorskip("pye57")
    local = np.array([[1.0, 0, 0], [0, 2, 0], [0, 0, 3]])
    fields = {f"cartesian{axis}": values for axis, values in zip("XYZ", local, strict=True)}
    with pye57.E57(str(path := tmp_path / "a.e57"), "w") as file:
        file.write_scan_raw(fields)
        file.write_scan_raw(fields, rotation=np.array([0.0, 0, 0, 1]), translation=MAP[0])
    expected = np.r_[local, local * [-1, -1, 1] + MAP[0]]
    np.testing.assert_allclose(read_cloud(path), expected, rtol=0, atol=1e-8)
    path.write_bytes(path.read_bytes()[:-1024])
    refused(path, "cut short")
    assert path.exists()


@pytest.mark.parametrize(
    ("suffix", "module", "package"),
    [
        ("vtk", "vtkmodules.vtkIOLegacy", "vtk"),
        ("laz", "lazrs", r"laspy\[lazrs\]"),
        ("e57", "pye57", "pye57"),
    ],
)
def test_a_missing_library_gives_its_install_command(suffix, module, package, save, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ModuleNotFoundError, match=f'pip install "{package}"'):
        read_cloud(save(f"a.{suffix}", "data"))
