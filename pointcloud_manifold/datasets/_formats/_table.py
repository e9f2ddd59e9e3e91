"""XYZ, PTS, TXT, CSV and other tables."""

import re
from typing import IO

import numpy as np

from pointcloud_manifold._validation import check_cloud_shape
from pointcloud_manifold.datasets._formats import _dialect
from pointcloud_manifold.datasets._formats._columns import (
    Columns,
    chosen_columns,
    find_axes,
    named_columns,
)
from pointcloud_manifold.datasets._formats._dialect import INTEGER, NUMBER_LIKE, Head, Sample
from pointcloud_manifold.datasets._formats._text import (
    Layout,
    Text,
    is_comment,
    read_rows,
    split,
    write_rows,
)

#: So many rows make a pattern that no typed example shows by chance.
_MANY_ROWS = 10
#: R quotes the name of a row, and none of its numbers.
_ROW_NAME = re.compile(rb'\s*"[^"\n]*"[,;\t ]+[^",;\s]')
_SUMMARY = re.compile(r"(?:grand )?totals?:?|sum:?|mean:?|average:?", re.IGNORECASE)


def read(data: bytes, suffix: str, columns: Columns | None, decimal: str | None) -> np.ndarray:
    """Return the coordinates in a table."""
    text, sample = Text(data), _dialect.take_sample(data)
    head = _dialect.read_head(text, sample, [c for c in columns or () if isinstance(c, str)])
    if not head.fields and head.n_rows is None:
        head = _numbered_header(text, sample, columns) or head
    rows = [row for start, row in sample.rows.items() if start >= text.position]
    if not rows:
        raise ValueError(f"it holds no points below the header {head.names[:20]}")
    numeric = [i for i in range(sample.width) if any(NUMBER_LIKE.match(row[i]) for row in rows)]
    names = _aligned(head.names, rows, sample, bool(_ROW_NAME.match(data, text.position)))
    # A header leaves only a column of row numbers unnamed.
    numeric = [i for i in numeric if not names or names[i] or i > 0]

    if columns is not None:
        chosen = chosen_columns(columns, names, sample.width)
    elif head.names and not names and not _starts_with_axes(head.names, sample):
        raise ValueError(
            f"the header has {len(head.names)} names, {head.names[:20]}, but the rows have "
            f"{sample.width} fields: if no comma in them is a decimal mark or parts thousands, "
            "pass the coordinates' positions as `columns`"
        )
    elif len(numbered := [i for i in numeric if names and names[i].isdecimal()]) >= 3 and not any(
        find_axes(names)
    ):
        numeric, chosen = numbered, tuple(numbered[:3])
    elif any(not name.isdecimal() for name in names if name):
        chosen = named_columns(names, numeric)
    else:
        if not names:
            _check_commas(rows, sample)
        chosen = tuple(numeric[:3])

    numbers = [row[i] for row in rows for i in chosen]
    decimal = decimal or _dialect.find_decimal(numbers, sample.separator)
    layout = Layout(sample.width, chosen, sample.separator, decimal, head.fields)
    first_row = text.position
    if head.n_rows is None:
        points = read_rows(text, layout)
    else:
        points = _read_scans(text, layout, head.n_rows)

    _check_summary(data, first_row, sample.separator)
    # A header with more names than there are fields has been found to start with the axes.
    is_named = any(find_axes(names)) or (not names and len(head.names) > sample.width)
    if columns is None and not is_named:
        check_cloud_shape((len(points), len(numeric)), "the table")
        if not head.fields:
            _check_other_contents(points, rows)
        is_standard = (
            suffix in (".xyzi", ".xyzn", ".xyzrgb")
            or (suffix == ".pts" and head.n_rows)
            or (suffix == ".xyz" and len(numeric) == 3)
        )
        if not is_standard and _starts_with_index(points, rows, numeric):
            raise ValueError(
                "the first column may number the points or their scans, or give their times, and "
                f"no header says: pass columns={tuple(numeric[1:4])} if it does, "
                f"or columns={chosen} if it is x"
            )
    return points


def write(file: IO[bytes], points: np.ndarray, suffix: str) -> None:
    """Write a table as its suffix is usually written."""
    separator = {".csv": ",", ".tsv": "\t"}.get(suffix, " ")
    if suffix == ".pts":
        file.write(f"{len(points)}\n".encode())
    elif suffix != ".xyz":
        file.write(f"{separator.join('xyz'[: points.shape[1]])}\n".encode())
    write_rows(file, points, separator)


def _read_scans(text: Text, layout: Layout, count: int) -> np.ndarray:
    """Read rows under a count line, and those under any further count lines."""
    scans = [read_rows(text, layout, count)]
    for line in text:
        if is_comment(line) or not any(fields := split(line, layout.separator)):
            continue
        if (following := _dialect.count_in(fields)) is None:
            raise text.error(
                f"the count line promises {len(scans[-1]):,} points, but more rows follow: "
                "correct that line, or remove it"
            )
        scans.append(read_rows(text, layout, following))
    return np.concatenate(scans) if len(scans) > 1 else scans[0]


def _numbered_header(text: Text, sample: Sample, columns: Columns | None) -> Head | None:
    """Read a header of 0, 1, 2 and so on, as pandas writes for unnamed columns, if one is next."""
    probe = Text(text.data, text.position)
    fields = split(next(iter(probe)), sample.separator)
    places = [i for i, field in enumerate(fields) if NUMBER_LIKE.match(field)]
    numbers = tuple(fields[i] for i in places)
    if len(fields) != sample.width or numbers != tuple(map(str, range(max(2, len(places))))):
        return None
    below = [row for start, row in sample.rows.items() if start > probe.start]
    others = set(range(sample.width)) - set(places)
    has_integers = any(INTEGER.fullmatch(row[i]) for row in below for i in places[:3])
    is_header = (
        not fields[0]
        or any(isinstance(column, str) for column in columns or ())
        or any(fields[i] and NUMBER_LIKE.match(row[i]) for row in below for i in others)
        or (len(below) >= _MANY_ROWS and (len(places) > 3 or not has_integers))
    )
    if not is_header:
        if columns is not None or not below:
            return None
        raise probe.error(
            f"it may be a header or a point: pass columns={numbers[:3]} if it names the "
            f"columns, or columns={tuple(places[:3])} if it is a point"
        )
    text.position = probe.position
    return Head(fields, fields, None)


def _aligned(names: list[str], rows: list[list[str]], sample: Sample, row_names: bool) -> list[str]:
    """Return a name for each field of the rows, or none if the header does not fit them."""
    lacking = sample.width - len(names)
    if not names or (lacking < 0 and any(names[lacking:])):
        return []
    if not any(any(row[len(names) :]) for row in rows):
        return (names + [""] * lacking)[: sample.width]
    # R leaves the column of row numbers out of its header.
    if lacking == 1 and (row_names or [row[0] for row in rows[:3]] == ["1", "2", "3"]):
        return ["", *names]
    return []


def _starts_with_axes(names: list[str], sample: Sample) -> bool:
    return find_axes(names[:3]) == [[0], [1], [2]] and sample.separator != ","


def _check_commas(rows: list[list[str]], sample: Sample) -> None:
    """Refuse rows in which commas may be both the separator and the decimal mark."""
    if sample.separator != "," or sample.width in (2, 3, 5):
        return
    if all(all(map(INTEGER.fullmatch, r)) and "".join(r[1:6:2]).isdecimal() for r in rows):
        raise ValueError(
            f"in rows such as {','.join(rows[0])[:80]!r} some commas may be decimal marks: "
            "pass columns=(0, 1, 2) if none is, or save the table with another separator"
        )


def _check_summary(data: bytes, first_row: int, separator: str | None) -> None:
    """Refuse a last row that a spreadsheet has labelled as the total of those above it."""
    text = Text(data, max(first_row, len(data) - 4096))
    next(iter(text), None)  # It is the first row, or may be cut.
    rows = [(text.start, split(line, separator)) for line in text if not is_comment(line)]
    for start, fields in [row for row in rows if any(row[1])][-1:]:
        for label in filter(_SUMMARY.fullmatch, fields):
            as_field = re.compile(rb'(?<![^\s",;|])%b(?![^\s",;|])' % label.encode())
            if not as_field.search(data, first_row, start):
                raise Text(data, start).error("it may sum up the other rows: remove or rename it")


def _check_other_contents(points: np.ndarray, rows: list[list[str]]) -> None:
    """Refuse bare numbers that may be a table's shape, or the pose that is saved beside a scan."""
    if rows[0] == [str(len(points) - 1), "2"] and len(points) > _MANY_ROWS:
        raise ValueError(
            f"the first row, {rows[0]}, may give the table's shape: "
            "remove it if it does, or pass columns=(0, 1) if it is a point"
        )
    if len(points) == len(rows[-1]) == 4 and list(map(_value, rows[-1])) == [0, 0, 0, 1]:
        raise ValueError(
            "it looks like a 4 x 4 transformation matrix: leave it out of a folder with `pattern`, "
            "or pass columns=(0, 1, 2) if it holds four points"
        )


def _starts_with_index(points: np.ndarray, rows: list[list[str]], numeric: list[int]) -> bool:
    """Whether the first of three or more unnamed columns looks like numbers, labels or times."""
    if len(numeric) < 3:
        return False
    first, many = points[:, 0], len(points) >= _MANY_ROWS
    # A slice settles the usual case without a pass over all points.
    whole = all((part == part.round()).all() for part in (first[:_MANY_ROWS], first))
    never_falls = all((np.diff(part) >= 0).all() for part in (first[:_MANY_ROWS], first))
    as_integers = all(INTEGER.fullmatch(row[numeric[0]]) for row in rows)
    if whole and (many or (as_integers and len(first) >= 3)) and (np.diff(first) == 1).all():
        return True
    if len(numeric) == 3:
        return False
    second, fourth = (any(_value(row[i]) % 1 > 0 for row in rows) for i in numeric[1:4:2])
    if not whole:  # Colours beside coordinates with fractions would be no z.
        return many and never_falls and second == fourth
    if second and (as_integers or (many and fourth)):
        return True
    return many and bool((np.diff(first) > 0).all())


def _value(field: str) -> float:
    """Return the number in `field`, whatever its decimal mark, or NaN."""
    try:
        return float(field.replace(",", "."))
    except ValueError:
        return np.nan
