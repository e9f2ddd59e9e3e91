"""Reading a million points in each main format, beside the bare reader; and making 1,200 shapes.

The bare readers end in a float64 array too, and pandas gets as many threads as torch has.
"""

import pathlib
import tempfile
from functools import partial

import laspy
import numpy as np
import pandas as pd
import pye57
import pypcd4
import torch
import trimesh
from common import median_seconds, timed, warm_allocator
from vtkmodules.util.numpy_support import vtk_to_numpy
from vtkmodules.vtkIOLegacy import vtkPolyDataReader, vtkPolyDataWriter
from vtkmodules.vtkIOXML import vtkXMLPolyDataReader, vtkXMLPolyDataWriter

import pointcloud_manifold as pcm

N_POINTS = 999_999  # Three for each triangle of the STL and GLB files.


def with_pandas(path, **options):
    return np.ascontiguousarray(pd.read_csv(path, **options).iloc[:, :3], np.float64)


def with_trimesh(path):
    return trimesh.load(path, process=False).vertices


def with_pypcd4(path):
    return pypcd4.PointCloud.from_path(path).numpy(("x", "y", "z")).astype(np.float64)


def with_vtk(kind, path):
    (reader := kind(file_name=path)).Update()
    return vtk_to_numpy(reader.GetOutput().GetPoints().GetData()).astype(np.float64)


def with_pye57(path):
    scan = pye57.E57(str(path)).read_scan(0, ignore_missing_fields=True)
    return np.stack([scan[f"cartesian{axis}"] for axis in "XYZ"], 1)


def text(header, row):
    return lambda path: path.write_text(header + row * N_POINTS % tuple(cloud.ravel().tolist()))


def ours(path):
    pcm.datasets.write_cloud(path, cloud)


def compressed(path):
    # Without a field that packs well, pypcd4 would write the points uncompressed.
    labelled = np.c_[cloud, np.zeros(N_POINTS)]
    pypcd4.PointCloud.from_xyzl_points(labelled).save(path, pypcd4.Encoding.BINARY_COMPRESSED)


def vtk(kind, path, **options):
    ours(source := path.with_name("source.vtk"))
    (reader := vtkPolyDataReader(file_name=source)).Update()
    kind(file_name=path, input_data=reader.GetOutput(), **options).Write()


def las(path):
    header = laspy.LasHeader()
    header.scales = np.full(3, 1e-7)
    scan = laspy.LasData(header)
    scan.xyz = cloud.astype(np.float64)
    scan.write(path)


def e57(path):
    with pye57.E57(str(path), "w") as file:
        file.write_scan_raw({f"cartesian{a}": x for a, x in zip("XYZ", cloud.T, strict=True)})


def mesh(path):
    trimesh.Trimesh(cloud, np.arange(N_POINTS).reshape(-1, 3), process=False).export(path)


XYZ = "%.6f %.6f %.6f\n"
PLY = "".join(f"property float {axis}\n" for axis in "xyz")
PLY = f"ply\nformat ascii 1.0\nelement vertex {N_POINTS}\n{PLY}end_header\n"
SPACES = {"sep": r"\s+", "header": None}
FILES = {
    "a.xyz": (text("", XYZ), partial(with_pandas, **SPACES)),
    "a.csv": (text("x,y,z\n", XYZ.replace(" ", ",")), with_pandas),
    "a.pts": (
        text(f"{N_POINTS}\n", XYZ.replace("\n", " -1035 97 59 38\n")),
        partial(with_pandas, skiprows=1, **SPACES),
    ),
    "binary.ply": (ours, with_trimesh),
    "text.ply": (text(PLY, XYZ), with_trimesh),
    "a.off": (text(f"OFF\n{N_POINTS} 0 0\n", XYZ), with_trimesh),
    "a.obj": (text("", "v " + XYZ), with_trimesh),
    "binary.stl": (mesh, with_trimesh),
    "a.glb": (mesh, lambda path: trimesh.load_mesh(path, process=False).vertices),
    "text.vtk": (ours, partial(with_vtk, vtkPolyDataReader)),
    "binary.vtk": (
        partial(vtk, vtkPolyDataWriter, file_type=2),
        partial(with_vtk, vtkPolyDataReader),
    ),
    "a.vtp": (partial(vtk, vtkXMLPolyDataWriter), partial(with_vtk, vtkXMLPolyDataReader)),
    "a.las": (las, lambda path: laspy.read(path).xyz),
    "a.laz": (las, lambda path: laspy.read(path).xyz),
    "a.e57": (e57, with_pye57),
    "binary.pcd": (ours, with_pypcd4),
    "compressed.pcd": (compressed, with_pypcd4),
    "a.npy": (lambda path: np.save(path, cloud.astype(np.float64)), np.load),
    "a.npz": (ours, lambda path: np.load(path)["points"].astype(np.float64)),
}

warm_allocator()
pd.set_option("mode.max_threads", torch.get_num_threads())
cloud = np.random.default_rng(0).normal(size=(N_POINTS, 3)).astype(np.float32)
print(f"{'file':15} {'bare reader':>12} {'read_cloud':>12}   ratio")
with tempfile.TemporaryDirectory() as folder:
    for name, (write, bare) in FILES.items():
        write(path := pathlib.Path(folder, name))
        np.testing.assert_allclose(pcm.datasets.read_cloud(path), cloud, atol=1e-6)
        # trimesh takes seconds over a text file, so it is timed once.
        if (baseline := timed(partial(bare, path))[0]) < 1:
            baseline = median_seconds(partial(bare, path), budget=0.5)
        seconds = median_seconds(partial(pcm.datasets.read_cloud, path), budget=0.5)
        print(
            f"{name:15} {baseline:10.3f} s {seconds:10.3f} s {seconds / baseline:6.2f}x", flush=True
        )
        path.unlink()
print("target: at most 1.5x")

pcm.datasets.make_shapes(1)  # Load the compiled kernels.
seconds, _ = timed(partial(pcm.datasets.make_clustering_set, random_state=0))
print(f"1,200 shapes of 512 points: {seconds:.1f} s")
