import contextlib
import io
import os
import struct
import tracemalloc

import lzf
import numpy as np
import pytest
import torch
import trimesh

from pointcloud_manifold.datasets import read_cloud, read_mesh, write_cloud, write_mesh

# A triangle beside a square, and one vertex that neither uses: an area of 6 + 16.
VERTICES = np.array([[7, 0, 1], [0, 0, 1], [4, 0, 1], [4, 4, 1], [0, 4, 1], [9, 9, 9]]) + 0.25
FACES = [[2, 0, 3], [1, 2, 3, 4]]
ROWS = "".join(f"{x} {y} {z}\n" for x, y, z in VERTICES)
FACE_ROWS = "3 2 0 3\n4 1 2 3 4\n"


def area(vertices, triangles):
    return trimesh.Trimesh(vertices, triangles, process=False).area


def ply(order, count=6):
    form = {"": "ascii", "<": "binary_little_endian", ">": "binary_big_endian"}[order]
    header = (
        f"ply\ncomment TextureFile absent.png\nformat {form} 1.0\n"
        f"element camera 1\nproperty float x\nelement vertex {count}\nproperty bool seen\n"
        "property double z\nproperty float x\nproperty float y\nelement face 2\n"
        "property uchar flag\nproperty list uchar int vertex_indices\n"
        "property list uchar float texcoord\nend_header\n"
    )
    if not order:
        vertices = "".join(f"1 {z} {x} {y}\n" for x, y, z in VERTICES)
        return (header + "5\n" + vertices + "0 3 2 0 3 1 0.5\n0 4 1 2 3 4 1 0.5\n").encode()
    body = [struct.pack(order + "f", 5)]
    body += [struct.pack(order + "Bdff", 1, z, x, y) for x, y, z in VERTICES]
    body += [struct.pack(f"{order}BB{len(f)}iBf", 0, len(f), *f, 1, 0.5) for f in FACES]
    return header.encode() + b"".join(body)


def pcd(encoding, points=VERTICES, count=None):
    count = len(points) if count is None else count
    header = (
        "# .PCD v.5\nVERSION .5\nFIELDS _ X Y Z rgb\nSIZE 1 4 4 8 4\nTYPE U F F F U\n"
        f"COUNT 2 1 1 1 1\nWIDTH 1\nHEIGHT {count}\nPOINTS {count}\nDATA {encoding}\n"
    ).encode()
    if encoding == "ascii":
        return header + "".join(f"0 0 {x}\t{y} {z} nan\n" for x, y, z in points).encode()
    rows = np.ones(
        len(points), [("_", "2u1"), ("x", "<f4"), ("y", "<f4"), ("z", "<f8"), ("c", "u4")]
    )
    rows["x"], rows["y"], rows["z"] = points.T
    if encoding == "binary":
        return header + rows.tobytes()
    packed = lzf.compress(b"".join(rows[name].tobytes() for name in rows.dtype.names), 999)
    return header + struct.pack("<II", len(packed), rows.nbytes) + packed


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def npz(**arrays):
    np.savez_compressed(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


OBJ = (
    "# C:\\scans\\\nmtllib absent.mtl\no first\nv 7.25 0.25 1.25 1 0 0\nv 0.25 0.25 1.25\n"
    "\tv 4.25 0.25 \\\n1.25\nv 4.25 4.25 1.25 # corner\nvt 0 0\nvt 1 1\nvn 0 0 1\nusemtl a\n"
    "f -2/1/1 -4/2/1 -1/1/1\no second\nv 0.25 4.25 1.25\nusemtl b\nf 2/2 3/2 4/2 5/1\n"
    "v 9.25 9.25 9.25\n"
)
MESHES = {
    "text.ply": ply(""),
    "windows.ply": ply("").replace(b"\n", b"\r\n"),
    "little.ply": ply("<"),
    "big.ply": ply(">"),
    "spaces in a name.ply": ply("").replace(b"seen", b"seen twice"),
    "last line end.ply": ply("<") + b"\n",
    "blank lines.ply": ply("").replace(b"0.5\n", b"0.5\n\n"),
    "plain.off": f"OFF\n6 2 0\n{ROWS}{FACE_ROWS}".encode(),
    "fused.off": f"OFF6 2 0\n{ROWS}{FACE_ROWS}".encode(),
    "colours.off": "# a\nCOFF\n\n6 2 0\n" + (ROWS + FACE_ROWS).replace("\n", " 0 0 9 1 # b\n"),
    "objects.obj": OBJ,
    "windows.OBJ": "\ufeff" + OBJ.replace("\n", "\r\n"),
    "plain.obj": "".join(f"v {row}\n" for row in ROWS.splitlines()) + "f 3 1 4\nf 2 3 4\nf 2 4 5",
}
CLOUDS = {
    **{f"{encoding}.pcd": pcd(encoding) for encoding in ("ascii", "binary", "binary_compressed")},
    "lower case.pcd": pcd("binary").replace(b"U F F F U", b"u f f f u"),
    "padded.pcd": pcd("binary_compressed") + bytes(500),
    "plain.npy": npy(np.asfortranarray(VERTICES.astype(">f4"))),
    "batch.npy": npy(VERTICES[None]),
    "records.npy": npy(np.rec.fromarrays([np.ones(6), *VERTICES.T[::-1]], names="i,Z,Y,X")),
    "only.npz": npz(scan=VERTICES),
    "named.npz": npz(normals=-VERTICES, points=VERTICES, notes=np.array([{}])),
    "axes.npz": npz(z=VERTICES[:, 2], x=VERTICES[:, 0], y=VERTICES[:, 1]),
}
BOX = trimesh.creation.box([1, 2, 3])
STL = trimesh.exchange.stl.export_stl(BOX)
TEXT_STL = trimesh.exchange.stl.export_stl_ascii(BOX)


@pytest.mark.parametrize("name", MESHES | CLOUDS)
def test_points_come_in_file_order(name, save):
    cloud = read_cloud(save(name, (MESHES | CLOUDS)[name]))
    np.testing.assert_array_equal(cloud, VERTICES, strict=True)
    assert cloud.flags.writeable


@pytest.mark.parametrize("name", MESHES)
def test_faces_of_mixed_sizes(name, save):
    assert area(*read_mesh(save(name, MESHES[name]))) == 22


@pytest.mark.parametrize("suffix", ["ply", "off", "obj"])
def test_meshes_that_trimesh_writes(suffix, tmp_path):
    BOX.export(tmp_path / f"box.{suffix}")
    vertices, triangles = read_mesh(tmp_path / f"box.{suffix}")
    np.testing.assert_array_equal(vertices, BOX.vertices)
    np.testing.assert_array_equal(triangles, BOX.faces)


@pytest.mark.parametrize(
    ("content", "solids"),
    [(STL, 1), (b"solid" + STL[5:] + b"\n", 1), (TEXT_STL + TEXT_STL.upper(), 2)],
    ids=["binary", "binary that says solid", "two solids"],
)
def test_stl_has_three_points_a_triangle(content, solids, save):
    vertices, triangles = read_mesh(save("box.stl", content))
    np.testing.assert_array_equal(vertices[triangles], np.tile(BOX.triangles, (solids, 1, 1)))


@pytest.mark.parametrize("seed", range(6))
def test_concave_faces_keep_their_area(seed, save):
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0.1, 1, 15) * np.exp(2j * np.pi * np.arange(15) / 15)
    tilted = (
        np.stack([corners.real, corners.imag], 1) @ np.linalg.qr(rng.normal(size=(3, 3)))[0][:2]
    )
    text = (
        "".join(f"v {x} {y} {z}\n" for x, y, z in tilted) + f"f {' '.join(map(str, range(1, 16)))}"
    )
    shoelace = (corners.conj() * np.roll(corners, -1)).imag.sum() / 2
    assert area(*read_mesh(save("star.obj", text))) == pytest.approx(shoelace)


@pytest.mark.parametrize("encoding", ["ascii", "binary", "binary_compressed"])
def test_a_depth_cameras_empty_pixels_are_dropped(encoding, save):
    frame = np.insert(VERTICES, [0, 3, 3], np.nan, axis=0)
    np.testing.assert_array_equal(read_cloud(save("frame.pcd", pcd(encoding, frame))), VERTICES)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("rows", [[[1, 2, 4, 3, -1, 2, 0, 3, -1]], [[1, 2, 4, 3], [2, 0, 3]]])
def test_triangle_strips(rows, binary, save):
    header = (
        f"ply\nformat {'binary_little_endian' if binary else 'ascii'} 1.0\nelement vertex 6\n"
        "property double x\nproperty double y\nproperty double z\n"
        f"element tristrips {len(rows)}\nproperty list int int vertex_indices\nend_header\n"
    )
    lists = [[len(row), *row] for row in rows]
    body = (ROWS + "\n".join(" ".join(map(str, row)) for row in lists)).encode()
    if binary:
        body = VERTICES.tobytes() + np.concatenate(lists).astype("<i4").tobytes()
    mesh = trimesh.Trimesh(*read_mesh(save("strips.ply", header.encode() + body)), process=False)
    assert (mesh.area, mesh.face_normals.tolist()) == (22, [[0, 0, 1]] * 3)


def test_binary_faces_whose_mean_size_is_that_of_the_first(save):
    header = (
        b"ply\nformat binary_little_endian 1.0\nelement vertex 6\nproperty double x\n"
        b"property double y\nproperty double z\nelement face 3\n"
        b"property list int int vertex_index\nend_header\n"
    )
    faces = np.array([4, 1, 2, 3, 4, 3, 2, 0, 3, 5, 1, 2, 0, 3, 4], "<i4")
    assert area(*read_mesh(save("a.ply", header + VERTICES.tobytes() + faces.tobytes()))) == 44


def test_a_glb_scene_places_its_parts(save, refused):
    scene = trimesh.Scene(BOX)
    scene.add_geometry(BOX, transform=trimesh.transformations.translation_matrix([5e6 + 0.1, 0, 0]))
    vertices, triangles = read_mesh(save("a.glb", content := scene.export(file_type="glb")))
    assert area(vertices, triangles) == pytest.approx(2 * BOX.area)
    assert vertices[:, 0].mean() == pytest.approx(2500000.05, abs=1e-6)
    refused(save("a.glb", content[:-40]), "cut short")


def test_faces_on_empty_pixels_go_with_them(save):
    path = save("frame.off", f"OFF\n7 2 0\nnan nan nan\n{ROWS}3 0 1 2\n3 3 1 4\n")
    assert read_mesh(path)[1].tolist() == [[2, 0, 3]]


def test_text_keeps_more_digits_than_its_declared_type(save):
    assert read_cloud(save("a.ply", ply("").replace(b"7.25", b"5648349.895")))[0, 0] == 5648349.895


def test_arrays_keep_their_columns_unless_some_are_chosen(save):
    path = save("a.npz", npz(a=np.hstack([VERTICES, -VERTICES]), b=VERTICES))
    assert read_cloud(path, key="a").shape == (6, 6)
    np.testing.assert_array_equal(read_cloud(path, key="a", columns=(3, 4, 5)), -VERTICES)


MANY = 10**9
FAULTY = [
    ("ply", ply("<", MANY), "cut short"),
    ("ply", ply("", MANY), "promises 1,000,000,000 vertex rows"),
    ("ply", ply("<") * 2, "more data follows"),
    ("ply", ply("") + b"0 3 0 1 2 0\n", "more data follows"),
    ("ply", ply("<").replace(b"bool", b"quaternion"), "quaternion"),
    ("ply", ply("").replace(b"3 2 0 3", b"3 2 0 6"), "uses vertex 6, expected 0 to 5"),
    ("ply", ROWS, "expected a PLY header"),
    ("ply", ply("")[:-9], "cut short"),
    ("ply", ply("<").replace(b"double z", b"uint packed_position"), "compressed Gaussian splat"),
    ("ply", ply("<").replace(b"float y", b"float v"), r"for x, y and z, got .*'v'\]$"),
    ("off", f"OFF\n{MANY} 0 0\n{ROWS}", "promises 1,000,000,000 rows .* holds 6"),
    ("off", f"OFF\n6 {MANY} 0\n{ROWS}{FACE_ROWS}", "promises 1,000,000,006 rows"),
    ("off", f"OFF\n5 0 0\n{ROWS}", "promises 5 rows .* holds 6"),
    ("off", f"OFF\n5 2 0\n{ROWS}{FACE_ROWS}", "promises 7 rows .* holds 8"),
    ("off", f"4OFF\n6 0 0\n{ROWS}", "expected OFF"),
    ("obj", "v 1 2 3\nv 1 2", "rows of 3 numbers.*row 2"),
    ("obj", "v 1,5 2,5 3,5\n", "'1,5'"),
    ("obj", "v 1 2 3\nf 1 2 3\n", "uses vertex 2"),
    ("obj", "v 1 2 3\nf 0 1 1\n", "counted from 1"),
    ("obj", "# nothing\n", "holds no points"),
    ("stl", STL[:80] + struct.pack("<I", MANY) + STL[84:], "promises 50,000,000,000 bytes"),
    ("stl", STL * 2, "promises 600 bytes"),
    ("stl", TEXT_STL + TEXT_STL[:300], "cut short"),
    ("stl", TEXT_STL.replace(".", ","), "no STL file"),
    ("pcd", pcd("ascii", count=MANY), "promises 1,000,000,000 points"),
    ("pcd", pcd("binary", count=MANY), "promises 22,000,000,000 bytes"),
    ("pcd", pcd("binary_compressed", count=MANY), "promises 22,000,000,000 bytes"),
    ("pcd", pcd("ascii", count=5), "promises 5 points"),
    ("pcd", pcd("binary", count=5), "promises 110 bytes"),
    ("pcd", pcd("binary_compressed", count=5), "promises 110 bytes"),
    ("pcd", pcd("binary").replace(b"POINTS 6", b"POINTS 5"), "promises 5 POINTS"),
    ("pcd", pcd("binary", np.array([[1, 2, 3], [1, np.nan, 3]])), "point 1, counted from 0"),
    ("npy", npy(VERTICES).replace(b"(6, 3), }" + b" " * 8, b"(99999, 3), }    "), "cut short"),
    ("npy", npy(VERTICES) * 2, "expected one array"),
    ("npy", npy(np.array([VERTICES, None], object)), "never unpickled"),
    ("npy", npy(np.ones((3, 50))), "transposed"),
    ("npy", npy(np.ones((4, 5, 3))), "load_archive"),
    ("npy", npy(VERTICES * 1j), "real numbers"),
    ("npz", npz(a=VERTICES, b=VERTICES), "pass `key`"),
    ("npz", npz(points=np.array([{}])), "never unpickled"),
]


@pytest.mark.parametrize(("suffix", "content", "cause"), FAULTY, ids=[f[0] for f in FAULTY])
def test_faulty_files_are_refused_in_little_memory(suffix, content, cause, save, refused):
    path = save(f"scan.{suffix}", content)
    tracemalloc.start()
    try:
        refused(path, cause)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "name", ["text.ply", "big.ply", "plain.off", "binary.pcd", "binary_compressed.pcd", "only.npz"]
)
def test_a_file_cut_anywhere_is_whole_or_refused(name, save):
    content, whole = (MESHES | CLOUDS)[name], 0
    for length in range(len(content), -1, -3):
        with contextlib.suppress(ValueError):
            np.testing.assert_array_equal(read_cloud(save(name, content[:length])), VERTICES)
            whole += 1
    assert 1 <= whole <= 3


def test_a_cloud_is_no_mesh(save, refused):
    refused(save("a.xyz", ROWS), "no faces", read_mesh)


@pytest.mark.parametrize(
    "suffix",
    [
        "ply",
        "pcd",
        "off",
        "obj",
        "npy",
        "npz",
        "xyz",
        "pts",
        "txt",
        "csv",
        "tsv",
        "asc",
        "particles",
    ],
)
def test_round_trips_are_exact(suffix, tmp_path):
    rng = np.random.default_rng(0)
    wild = rng.normal(size=(200, 3)) * 10.0 ** rng.integers(-300, 300, (200, 3))
    clouds = [wild, rng.normal(size=(200, 3)), torch.tensor(wild.clip(-9, 9)).float().flip(0)]
    clouds += [[[0, 1, 2]], np.arange(30)[:, None] + [0, 0.5, 0.5]]
    clouds += [] if suffix in ("off", "obj") else [np.asfortranarray(wild[:, :2])]
    for cloud in clouds:
        write_cloud(tmp_path / f"a.{suffix}", cloud)
        np.testing.assert_array_equal(read_cloud(tmp_path / f"a.{suffix}"), cloud)
    assert os.listdir(tmp_path) == [f"a.{suffix}"]


@pytest.mark.parametrize("suffix", ["ply", "obj", "xyz"])
def test_trimesh_reads_what_is_written(suffix, tmp_path):
    write_cloud(path := tmp_path / f"a.{suffix}", VERTICES + 5e6 + 0.1)
    np.testing.assert_array_equal(trimesh.load(path).vertices, VERTICES + 5e6 + 0.1)


@pytest.mark.parametrize("shift", [0, 5e6 + 0.1])
@pytest.mark.parametrize("suffix", ["ply", "off", "obj", "stl", "vtk"])
def test_written_meshes_are_exact(suffix, shift, tmp_path):
    write_mesh(path := tmp_path / f"a.{suffix}", BOX.vertices + shift, BOX.faces)
    if suffix == "vtk":
        pytest.importorskip("vtkmodules")
    else:
        assert trimesh.load(path).volume == pytest.approx(6, rel=1e-2)
    vertices, triangles = read_mesh(path)
    np.testing.assert_array_equal(vertices[triangles], BOX.triangles + shift)
    if suffix != "stl":
        np.testing.assert_array_equal(triangles, BOX.faces)


def test_a_failed_write_leaves_the_old_file(save, tmp_path):
    resource = pytest.importorskip("resource")
    path, limits = save("a.ply", "old"), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_cloud(path, VERTICES)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), path.read_text()) == (["a.ply"], "old")


def test_writing_keeps_links_and_permissions(save, tmp_path):
    (path := save("a.xyz", "old")).chmod(0o600)
    (tmp_path / "link.xyz").symlink_to(path)
    write_cloud(tmp_path / "link.xyz", VERTICES)
    assert (path.read_text(), path.stat().st_mode & 0o777) == (ROWS, 0o600)


@pytest.mark.parametrize(
    ("name", "cloud", "message"),
    [
        ("a.stl", VERTICES, "suffix must be one of"),
        ("a.obj", VERTICES[:, :2], r"got \(6, 2\)"),
        ("a.xyz", np.ones((9, 4)), r"got \(9, 4\)"),
        ("a.ply", VERTICES[None], r"shape \(n_points, D\)"),
        ("a.ply", VERTICES * np.nan, "finite"),
    ],
)
def test_what_cannot_be_written(name, cloud, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_cloud(tmp_path / name, cloud)
    assert not os.listdir(tmp_path)
