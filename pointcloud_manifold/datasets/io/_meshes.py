"""OFF, OBJ, STL and GLB files.

trimesh parses STL and GLB. Its readers of OFF and OBJ renumber and drop vertices, resolve relative
indices against the end of the file, and cut concave faces wrongly. The rows of those two formats
are plain numbers, so NumPy parses them.
"""

import io
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from pointcloud_manifold.datasets.io._checks import DAMAGED, check_promise, parsing
from pointcloud_manifold.datasets.io._polygons import Geometry, group_by_size

_STL_HEADER_BYTES, _STL_TRIANGLE_BYTES = 84, 50


def parse_rows(
    lines: Collection, width: int, *, exact: bool = True, dtype: type = float
) -> np.ndarray:
    """Return the first `width` numbers of each line. Unless `exact`, more may follow."""
    try:
        options: dict[str, Any] = {"ndmin": 2, "usecols": None if exact else range(width)}
        rows = np.loadtxt(lines, dtype, **options) if len(lines) else np.empty((0, width), dtype)
    except ValueError as error:
        cause = str(error).partition("; use")[0]
        raise ValueError(f"{DAMAGED}: expected rows of {width} numbers, but {cause}") from None
    check_promise(width, rows.shape[1], "numbers in a row")
    return rows


def read_off(path: Path) -> Geometry:
    """Return an OFF file's vertices and faces."""
    text = re.sub(r"#.*", "", path.read_text("utf-8-sig", "replace"))
    # Some of ModelNet's files have no space between the keyword and the counts.
    if not (header := re.match(r"\s*(?:ST)?C?N?OFF\s*(\d+)[ \t]+(\d+).*", text)):
        raise ValueError("expected OFF, COFF or NOFF, and then the numbers of vertices and faces")
    n_vertices, n_faces = int(header[1]), int(header[2])
    lines = list(filter(str.strip, text[header.end() :].split("\n")))
    check_promise(n_vertices + n_faces, len(lines), "rows of vertices and faces")
    face_lines = np.array(lines[n_vertices:], object)
    sizes = parse_rows(face_lines, 1, exact=False, dtype=int)[:, 0]
    faces = [
        parse_rows(face_lines[sizes == size], 1 + size, exact=False, dtype=int)[:, 1:]
        for size in np.unique(sizes).tolist()
    ]
    return Geometry(parse_rows(lines[:n_vertices], 3, exact=False), faces)


def read_obj(path: Path) -> Geometry:
    """Return every ``v`` line of an OBJ file in order, and the faces of all its objects."""
    # Comments go first, since one that ends in a Windows folder does not continue on the next line.
    text = re.sub(r"#.*", "", "\n" + path.read_text("utf-8-sig", "replace")).replace("\\\n", " ")
    points = parse_rows(re.findall(r"\n[ \t]*v[ \t](.*)", text), 3, exact=False)
    lines = re.findall(r"\n[ \t]*f[ \t](.*)", re.sub(r"/\S*", "", text))
    sizes = np.array([len(line.split()) for line in lines], int)
    with parsing("OBJ"):
        corners = np.fromstring(" ".join(lines), np.int64, sep=" ")
    if (sizes < 3).any() or not corners.all():
        raise ValueError("expected three or more vertex numbers in each face, counted from 1")
    if (corners < 0).any():
        # A negative number counts back from the last vertex above its line.
        is_vertex = np.array(re.findall(r"\n[ \t]*([vf])[ \t]", text)) == "v"
        corners += (corners < 0) * np.repeat(is_vertex.cumsum()[~is_vertex] + 1, sizes)
    return Geometry(points, group_by_size(corners - 1, sizes))


def read_stl(path: Path) -> Geometry:
    """Return three points for each triangle of an STL file, solid after solid."""
    data = path.read_bytes()
    promised = int.from_bytes(data[80:_STL_HEADER_BYTES], "little") * _STL_TRIANGLE_BYTES
    end = _STL_HEADER_BYTES + promised
    # Binary files may start with "solid" too, but their count has a zero byte or fits their size.
    if end == len(data) or b"\0" in data[:_STL_HEADER_BYTES]:
        held = min(end, len(data)) + len(data[end:].rstrip(b"\0\r\n"))
        check_promise(promised, held - _STL_HEADER_BYTES, "bytes of triangles")
        data = data[:end]
    elif not re.search(rb"end ?solid[^\r\n]*\s*\Z", data[-4096:], re.IGNORECASE):
        raise ValueError(f"{DAMAGED}: expected 'endsolid' in the last line of an STL file")
    else:
        data = data.decode("ascii", "ignore").encode()  # Only the solids' names can be affected.
        data = re.sub(rb"(?i)(end) ?(solid)[^\r\n]*", rb"\1\2", data).replace(b"\r", b"\n")
    with parsing("STL"):
        loaded = trimesh.exchange.stl.load_stl(io.BytesIO(data))
    solids = [solid["vertices"] for solid in loaded.get("geometry", {"": loaded}).values()]
    points = np.concatenate([np.empty((0, 3)), *solids])
    return Geometry(points, [np.arange(len(points)).reshape(-1, 3)])


def read_glb(path: Path) -> Geometry:
    """Return the vertices and triangles of a GLB file's scene, each where its node places it."""
    data = path.read_bytes()
    if re.search(rb"KHR_draco_mesh_compression|EXT_meshopt_compression", data):
        raise ValueError("it is a GLB with Draco or meshopt compression: export it without")
    with parsing("GLB"):
        scene = trimesh.load_scene(io.BytesIO(data), "glb", process=False, skip_materials=True)
    points, faces, start = [np.empty((0, 3))], [], 0
    for transform, name in map(scene.graph.get, scene.graph.nodes_geometry):
        part = scene.geometry[name]
        points.append(trimesh.transform_points(part.vertices, transform))
        faces += [part.faces + start] if isinstance(part, trimesh.Trimesh) else []
        start += len(part.vertices)
    return Geometry(np.concatenate(points), faces)
