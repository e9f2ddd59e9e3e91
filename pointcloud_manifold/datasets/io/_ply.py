"""PLY files: the header describes records, which NumPy reads.

trimesh rounds text to the declared float32, takes a text file that is cut short for a smaller one,
drops triangle strips, and refuses binary faces of mixed sizes. plyfile is under the GPL.
"""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd

from pointcloud_manifold.datasets.io._checks import DAMAGED, check_promise, parsing
from pointcloud_manifold.datasets.io._columns import named_columns
from pointcloud_manifold.datasets.io._polygons import Geometry, from_strips, group_by_size

#: For each property of an element, one type, or for a list the types of its length and its items.
type _Types = dict[str, list[np.dtype]]
#: For each property, the values of all rows in one flat array, and how many each row has.
type _Element = dict[str, tuple[np.ndarray, np.ndarray]]

#: NumPy's codes for PLY's older names of types. The newer names, such as "int32", are NumPy's own.
_TYPES = {
    **{"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2"},
    **{"int": "i4", "uint": "u4", "float": "f4", "double": "f8"},
}
_PROPERTY = re.compile(r"\n\s*property\s+(?:list\s+(\S+)\s+)?(\S+)\s+(.*)")
_ONE_NUMBER_PER_LINE = bytes.maketrans(b" \t\r", b"\n\n\n")


def read_ply(path: Path) -> Geometry:
    """Return a PLY file's vertices, faces and triangle strips."""
    data = path.read_bytes()
    if not (end := re.search(rb"\nend_header[ \r]*\n", data)):
        raise ValueError(f"{DAMAGED}: expected a PLY header that ends in 'end_header'")
    header = data[: end.start()].decode(errors="replace")
    if "packed_position" in header:
        raise ValueError("it is a compressed Gaussian splat PLY: export it without compression")
    with parsing("PLY"):
        elements = _read_elements(header, memoryview(data)[end.end() :])
    if not (names := list(vertex := elements.get("vertex", {}))):
        return Geometry(np.empty((0, 3)))
    columns = [vertex[names[i]][0] for i in named_columns(names)]
    with parsing("PLY"):
        return Geometry(np.stack(columns, 1, dtype=np.float64), _faces(elements))


def _read_elements(header: str, body: memoryview) -> dict[str, _Element]:
    """Return the elements that have rows. They must fill the `body`."""
    (encoding,) = re.findall(r"\n\s*format\s+(ascii|binary_little|binary_big)", header)
    if encoding == "ascii":
        # Once pandas has parsed the numbers, text is a binary file whose types are all float64.
        lines = io.BytesIO(bytes(body).translate(_ONE_NUMBER_PER_LINE))
        numbers = pd.read_csv(lines, sep=" ", names=["number"], dtype=np.float64)["number"]
        body = numbers.to_numpy("<f8").view(np.uint8).data
    elements = {}
    for declaration in re.split(r"\n\s*element\s", header)[1:]:
        name, count = declaration.split()[:2]
        types = {
            key.strip(): [_as_dtype(kind, encoding) for kind in kinds if kind]
            for *kinds, key in _PROPERTY.findall(declaration)
        }
        if int(count):
            elements[name], body = _read_rows(body, int(count), types, f"{name} rows")
    if bytes(body).strip(b"\r\n"):
        raise ValueError("more data follows than the header promises")
    return elements


def _as_dtype(kind: str, encoding: str) -> np.dtype:
    dtype = np.dtype(np.float64 if encoding == "ascii" else _TYPES.get(kind, kind))
    return dtype.newbyteorder(">" if encoding == "binary_big" else "<")


def _read_rows(
    body: memoryview, count: int, types: _Types, what: str
) -> tuple[_Element, memoryview]:
    """Return `count` rows from the start of `body`, and what is left of it."""
    # Usually all rows are as long as the first, so that they form an array of records.
    first, _ = _read_one_by_one(body, 1, types)
    fields: list[tuple[str, np.dtype, tuple[int, ...]]] = []
    for key, (*size_type, item_type) in types.items():
        fields += [(f"size of {key}", kind, ()) for kind in size_type]
        fields += [(key, item_type, first[key][0].shape)]
    record = np.dtype(fields)
    rows = np.frombuffer(body, record, min(count, len(body) // record.itemsize))
    sizes = [rows[name] for name, *_ in fields if name not in types]
    if sizes and (len(rows) < count or any(map(np.ptp, sizes))):
        return _read_one_by_one(body, count, types)
    check_promise(count, len(rows), what)
    element = {key: (rows[key].reshape(-1), np.broadcast_to(first[key][1], count)) for key in types}
    return element, body[rows.nbytes :]


def _read_one_by_one(body: memoryview, count: int, types: _Types) -> tuple[_Element, memoryview]:
    """Like `_read_rows`, for lists that differ in length, as in a mesh of triangles and quads."""
    values: dict[str, list[np.ndarray]] = {key: [] for key in types}
    start = 0
    for _ in range(count):
        for key, (*size_type, item_type) in types.items():
            size = int(np.frombuffer(body, size_type[0], 1, start)[0]) if size_type else 1
            start += size_type[0].itemsize if size_type else 0
            values[key].append(np.frombuffer(body, item_type, size, start))
            start += values[key][-1].nbytes
    element = {k: (np.concatenate(v), np.array([*map(len, v)])) for k, v in values.items()}
    return element, body[start:]


def _faces(elements: dict[str, _Element]) -> list[np.ndarray]:
    """Return the faces of the elements "face" and "tristrips"."""
    faces = []
    for name in sorted(elements.keys() & {"face", "tristrips"}):
        element = elements[name]
        corners, sizes = element.get("vertex_index") or element["vertex_indices"]
        if name == "face":
            faces += group_by_size(corners.astype(np.int64), sizes)
        else:  # A strip ends with its row, or at an index of -1.
            ends = np.union1d(np.cumsum(sizes), np.flatnonzero(corners == -1))
            faces += from_strips([s[s != -1] for s in np.split(corners.astype(np.int64), ends)])
    return faces
