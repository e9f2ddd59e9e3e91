"""PCD files of the Point Cloud Library, from version 0.5 on.

pypcd4 refuses version 0.5, rounds text to float32, and does not compare the header's count with
the rows. So the header is read here, and NumPy and liblzf read the points.
"""

import itertools
import re
import struct
from pathlib import Path

import lzf
import numpy as np

from pointcloud_manifold.datasets.io._checks import DAMAGED, check_promise, parsing
from pointcloud_manifold.datasets.io._columns import named_columns
from pointcloud_manifold.datasets.io._meshes import parse_rows
from pointcloud_manifold.datasets.io._polygons import Geometry

_DATA = re.compile(rb"^DATA +(ascii|binary|binary_compressed)[ \r]*\n", re.MULTILINE)


def read_pcd(path: Path) -> Geometry:
    """Return a PCD file's points."""
    data = path.read_bytes()
    if not (end := _DATA.search(data)):
        raise ValueError(f"{DAMAGED}: expected a PCD header that ends in a DATA line")
    lines = data[: end.start()].decode("utf-8-sig", "replace").splitlines()
    header = {key: values for key, *values in filter(None, map(str.split, lines))}
    with parsing("PCD"):
        names = header["FIELDS"]
        counts = [int(count) for count in header.get("COUNT", "1" * len(names))]
        n_points = int(header.get("WIDTH", header.get("POINTS", ""))[0])
        n_points *= int(header.get("HEIGHT", "1")[0])
        check_promise(
            int(header.get("POINTS", [n_points])[0]), n_points, "POINTS as WIDTH x HEIGHT"
        )
    columns, body = named_columns(names), memoryview(data)[end.end() :]
    if end[1] == b"ascii":
        # Visual C++ prints NaN as "nan(ind)".
        rows = parse_rows(bytes(body).replace(b"(ind)", b"").splitlines(), sum(counts))
        check_promise(n_points, len(rows), "points")
        return Geometry(rows[:, [sum(counts[:column]) for column in columns]])

    with parsing("PCD"):
        types = [f"<{header['TYPE'][i].lower()}{header['SIZE'][i]}" for i in range(len(names))]
        widths = [np.dtype(kind).itemsize * n for kind, n in zip(types, counts, strict=True)]
    *offsets, row_bytes = itertools.accumulate(widths, initial=0)
    strides, size = [row_bytes] * len(names), n_points * row_bytes
    if end[1] == b"binary_compressed":
        # The unpacked data is stored field by field, and not point by point.
        body, offsets, strides = _unpack(body), [n_points * start for start in offsets], widths
    # PCL pads its files with zeros.
    held = min(size, len(body)) + len(bytes(body[size:]).rstrip(b"\0\r\n"))
    check_promise(size, held, "bytes of points")
    fields = [np.ndarray(n_points, types[i], body, offsets[i], (strides[i],)) for i in columns]
    return Geometry(np.stack(fields, 1, dtype=np.float64))


def _unpack(body: memoryview) -> memoryview:
    with parsing("compressed PCD"):
        packed, size = struct.unpack_from("<II", body)
        return memoryview(lzf.decompress(bytes(body[8 : 8 + packed]), size))
