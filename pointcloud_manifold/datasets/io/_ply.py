"""PLY files, which trimesh parses.

Left alone, trimesh rounds text to the declared float32, takes a text file that is cut short for a
smaller one, drops triangle strips, and refuses binary faces of mixed sizes. So it gets an edited
header, and the elements that it has parsed are checked and assembled here.
"""

import io
import re
from pathlib import Path
from typing import Any

import numpy as np
from trimesh.exchange.ply import load_ply

from pointcloud_manifold.datasets.io._checks import DAMAGED, check_promise, parsing
from pointcloud_manifold.datasets.io._columns import named_columns
from pointcloud_manifold.datasets.io._polygons import Geometry, from_strips, group_by_size

#: For each element, the values of each of its properties, row by row.
type _Elements = dict[str, dict[str, Any]]

#: NumPy's codes for PLY's older names of types. The newer names, such as "int32", are NumPy's own.
_TYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2"},
    **{"int": "i4", "uint": "u4", "float": "f4", "double": "f8"},
}


def read_ply(path: Path) -> Geometry:
    """Return a PLY file's vertices, faces and triangle strips."""
    data = path.read_bytes()
    if not (end := re.search(rb"\nend_header[ \r]*\n", data)):
        raise ValueError(f"{DAMAGED}: expected a PLY header that ends in 'end_header'")
    text, body = data[: end.start()].decode(errors="replace"), memoryview(data)[end.end() :]
    if "packed_position" in text:
        raise ValueError("it is a compressed Gaussian splat PLY: export it without compression")
    lines = re.findall(r"^ *((?:format|element|property)\s.*)", text, re.MULTILINE)
    header = "".join(" ".join(line.split()) + "\n" for line in lines).replace(" bool ", " uchar ")
    parse = _parse_text if header.startswith("format ascii") else _parse_binary
    with parsing("PLY"):
        elements = parse(header, body)
    if not (names := list(vertex := elements.get("vertex", {}))):
        return Geometry(np.empty((0, 3)))
    axes = [names[i] for i in named_columns(names)]
    with parsing("PLY"):
        columns = [np.reshape(vertex[axis], -1) for axis in axes]
        return Geometry(np.stack(columns, 1, dtype=np.float64, casting="unsafe"), _faces(elements))


def _declared(header: str) -> list[tuple[str, int, list[list[str]]]]:
    """Return each element's name, its number of rows, and the words of its properties."""
    return [
        (name, int(count), [line.split()[1:] for line in properties.splitlines()])
        for name, count, properties in re.findall(r"element (\S+) (\d+)\n((?:prop.*\n)*)", header)
    ]


def _with_trimesh(header: str, body: bytes | memoryview) -> dict[str, Any]:
    # With no element named "vertex", trimesh stops after parsing, and builds no mesh of its own.
    header = f"ply\n{header.replace('element ', 'element _')}end_header\n"
    raw = load_ply(io.BytesIO(header.encode() + body), skip_materials=True)["metadata"]["_ply_raw"]
    return {name[1:]: element["data"] for name, element in raw.items() if element["length"]}


def _parse_text(header: str, body: memoryview) -> _Elements:
    rows = list(filter(bytes.strip, bytes(body).splitlines()))
    declared = [element for element in _declared(header) if element[1]]
    check_promise(sum(count for _, count, _ in declared), len(rows), "rows")
    for _, _, properties in declared[-1:]:
        words, needed = rows[-1].split(), 0
        for kind, *_ in properties:
            needed += 1 + (int(words[needed]) if kind == "list" else 0)
        check_promise(needed, len(words), "numbers in the last row")
    return _with_trimesh(
        re.sub(r"property float\d* ", "property double ", header), b"\n".join(rows)
    )


def _parse_binary(header: str, body: memoryview) -> _Elements:
    try:
        records = _with_trimesh(header, body)
    except ValueError:
        return _parse_row_by_row(header, body)
    elements = {name: {k: rows[k] for k in rows.dtype.names} for name, rows in records.items()}
    for properties in elements.values():
        for name, values in properties.items():
            if values.dtype.names:  # A list's length and items. trimesh assumes one length for all.
                if np.ptp(values["f0"]):
                    return _parse_row_by_row(header, body)
                properties[name] = values["f1"].reshape(len(values), -1)
    return elements


def _parse_row_by_row(header: str, body: memoryview) -> _Elements:
    """Parse a binary file whose lists differ in length, as in a mesh of triangles and quads."""
    stream = io.BytesIO(body)
    elements: _Elements = {}

    def as_dtype(kind: str) -> np.dtype:
        return np.dtype(_TYPES.get(kind, kind)).newbyteorder(">" if "big_endian" in header else "<")

    def take(dtype: np.dtype, count: int = 1) -> np.ndarray:
        return np.frombuffer(stream.read(dtype.itemsize * int(count)), dtype, count)

    for name, count, properties in _declared(header):
        names = [words[-1] for words in properties]
        types = [[as_dtype(kind) for kind in words[:-1] if kind != "list"] for words in properties]
        if all(len(pair) == 1 for pair in types):
            rows = take(np.dtype({"names": names, "formats": [t[0] for t in types]}), count)
            elements[name] = {key: rows[key] for key in names}
        else:
            values = [
                take(t[-1], take(t[0])[0] if len(t) == 2 else 1)
                for _ in range(count)
                for t in types
            ]
            elements[name] = {key: values[i :: len(names)] for i, key in enumerate(names) if count}
    if stream.read().strip(b"\r\n"):
        raise ValueError("more bytes follow than the header promises")
    return elements


def _faces(elements: _Elements) -> list[np.ndarray]:
    faces = []
    for name in ("face", "tristrips"):
        if not (element := elements.get(name)):
            continue
        rows = element["vertex_index" if "vertex_index" in element else "vertex_indices"]
        is_regular = isinstance(rows, np.ndarray) and rows.dtype != object
        corners = (rows.ravel() if is_regular else np.concatenate(rows)).astype(np.int64)
        sizes = (
            np.full(len(np.atleast_2d(rows)), rows.shape[-1]) if is_regular else [*map(len, rows)]
        )
        if name == "face":
            faces += group_by_size(corners, np.asarray(sizes))
        else:  # A strip ends with its row, or at an index of -1.
            ends = np.union1d(np.cumsum(sizes), np.flatnonzero(corners == -1))
            faces += from_strips([strip[strip != -1] for strip in np.split(corners, ends)])
    return faces
