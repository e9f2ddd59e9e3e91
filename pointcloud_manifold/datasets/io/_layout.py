"""How a table is written, as its first lines show: separator, decimal mark, header and count."""

import csv
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pointcloud_manifold.datasets.io._columns import UNIT, find_axes

SEPARATORS = (";", "\t", "|", ",", " ")
#: What was meant as a number, whether or not it can be read as one. "1.X" is geomorph's name for
#: a coordinate.
NUMBER_LIKE = re.compile(
    r"(?!\d+[._][xyz]$)[-+\u2212(\[]*[.,]?\d|[-+]?(?:nan|inf)$|NA$|#[A-Z/0]+[!?]", re.IGNORECASE
)
#: A spreadsheet's error, such as "#REF!", starts like a comment and is none.
COMMENT = re.compile(r"\s*(?:#(?![A-Z/0]+[!?]|N/A)|//|%)")
#: A line that gives the number of points. Facial landmark files put "n_points:" before it.
COUNT = re.compile(r"\s*(?:n_points:\s*)?(\d+)[\s,;|]*")

#: The number of rows from which the layout is found.
_SAMPLE_ROWS = 100
_INTEGER = re.compile(r"[-+]?\d+")
_TWO_NUMBERS = re.compile(r"\d[^\d.]\D*\d")
_NUMBER = re.compile(r"[-+\u2212]?(?:\d+(?:[.,']\d+|\s\d{3})*\.?|[.,]\d+)(?:[eE][-+]?\d+)?")
#: Any white space, except a no-break space that may be a thousands separator.
_BLANK = re.compile(r"(?!(?<=\d)[\xa0\u202f]\d{3}(?!\d))\s")
_NUMBERED_NAME = re.compile(r"[^\W\d]\D* \d+")
#: A line such as "version: 1".
_SETTING = re.compile(r"\s*[a-zA-Z_ ]+[:=]\s*\S+\s*")
#: How files start that have a table's suffix and rows of numbers, but are no table of points.
_OTHER_FORMATS = {
    r"ncols\s|north:": "it is an ESRI or GRASS grid of heights: convert it to XYZ, as GDAL can",
    r"[cn]?off\s+\d|ply\n": "it is an OFF or PLY file: give it that suffix",
    r".{0,9}\0": "expected text in ASCII or UTF-8, got UTF-16 or binary data",
}


class Layout(NamedTuple):
    """What the first lines of a table say about it."""

    #: One character. A space stands for any run of spaces and tabs.
    sep: str
    #: The lines above the first row.
    preamble: list[str]
    #: A name for each field of a row. The list is empty if there is no header.
    names: list[str]
    #: The number of rows, if a line gives it.
    n_rows: int | None
    #: The fields of some of the first rows. All have the usual number of fields.
    sample: list[list[str]]
    #: The positions of the columns of numbers.
    numeric: list[int]
    #: The numbers in those columns of the sample, with NaN where a field is none.
    values: np.ndarray

    @property
    def width(self) -> int:
        """The number of fields in a row."""
        return len(self.sample[0])

    @property
    def is_whole(self) -> list[bool]:
        """For each column of numbers, whether the sample has only whole numbers in it."""
        return (np.nan_to_num(self.values) % 1 == 0).all(0).tolist()


def split(line: str, sep: str) -> list[str]:
    """Return a line's fields, without their quotes and padding."""
    if line.isascii() and '"' not in line:  # This shortcut is several times as fast.
        return line.split() if sep == " " else [field.strip() for field in line.split(sep)]
    line = _BLANK.sub(" ", line.strip()) if sep == " " else line
    return [
        field.strip() for field in next(csv.reader([line], delimiter=sep, skipinitialspace=True))
    ]


def find_layout(file: Iterable[str], sep: str | None, columns: Sequence | None) -> Layout:
    """Read the first lines of a table, and return its layout."""
    lines, filled = [], []  # All lines so far, and those that have two or more numbers.
    for line in file:
        lines.append(line)
        filled += [line] if _TWO_NUMBERS.search(line) and not COMMENT.match(line) else []
        if len(filled) == _SAMPLE_ROWS:
            break
    for start_of_file, cause in _OTHER_FORMATS.items():
        if re.match(start_of_file, "".join(lines[:9]).lstrip(), re.IGNORECASE):
            raise ValueError(cause)
    present = [s for s in SEPARATORS if s == " " or any(s in line for line in filled[-20:])]
    sep = sep or max(present, key=lambda candidate: _score(filled, candidate))
    rows = [row for row in (split(line, sep) for line in filled) if _n_numbers(row) >= 2]
    if not rows:
        raise ValueError(
            "it holds no points: expected rows of two or more numbers, "
            "separated by spaces, tabs, commas, semicolons or bars"
        )
    # Of equally frequent kinds of row, take the last: titles come first.
    width, usual = statistics.mode((len(row), _n_numbers(row)) for row in reversed(rows))
    sample = [row for row in rows if len(row) == width]

    # Go down to the first complete row. Each line above it is a header, a count, a comment or a
    # title, unless it may be a damaged row. `start` is the number of the line where the rows begin.
    wanted = {column for column in columns or () if isinstance(column, str)}
    names: list[str] = []
    n_rows, start = None, None
    for number, line in enumerate(lines):
        fields, is_comment = split(line, sep), COMMENT.match(line)
        if len(fields) == width and _n_numbers(fields) >= usual:
            start = number if start is None else start
            break
        found = _names(line, sep, sample)
        if wanted <= set(found) if wanted else all(find_axes(found)[:2]):
            if len(found) == width or not is_comment:  # All above the header was a title.
                names, start = found, None
        elif (count := count_in(line, names)) is not None and start is None and n_rows is None:
            n_rows = count
        elif is_comment or _SETTING.fullmatch(line) or start is not None:
            continue
        elif count is not None or _may_be_row(fields, width, usual):
            start = number  # It may be a damaged row, which must be refused and not skipped.
        elif len(fields) == width and {fields[i] for i in find_axes(names[:width])[0]} == {""}:
            start = number  # Under a header, a row without x is a missing point.
        elif not names and len(found) == width and sum(map(bool, found)) >= max(2, width - 1):
            names = found
    assert start is not None

    if not names and any(line.count('"') % 2 for line in lines[:start]):
        # A spreadsheet has wrapped the text in the header's cells.
        names = _names(" ".join(map(str.strip, lines[:start])), sep, sample)
    if not names and n_rows is None and _is_numbered_header(lines[start], sep, sample, columns):
        names, start = split(lines[start], sep), start + 1
    if len(names) not in (0, width) and (wanted or columns is None):
        raise ValueError(
            f"the header has {len(names)} names, {names[:20]}, but the rows have {width} fields: "
            "if no comma in them is a decimal mark or a thousands separator, "
            "pass the coordinates' positions as `columns`"
        )
    headers = [split(line, sep) for line in lines[:start]]
    sample = [row for row in sample if row not in headers] or sample
    by_column = enumerate(zip(*sample, strict=True))
    numeric = [i for i, cells in by_column if 2 * _n_numbers(cells) > sum(map(bool, cells))]
    cells = [row[i].replace(",", ".") for row in sample for i in numeric]
    values = pd.to_numeric(cells, errors="coerce").reshape(len(sample), len(numeric))
    names = names if len(names) == width else []
    return Layout(sep, lines[:start], names, n_rows, sample, numeric, values)


def count_in(line: str, names: Sequence[str]) -> int | None:
    """Return the number of points that a line gives, if it is such a line."""
    # Under a header such as ",x,y,z", the line "7,,," is a numbered row without coordinates.
    may_count = not names or [0] in find_axes(names) or line.strip().isdecimal()
    return int(match[1]) if (match := COUNT.fullmatch(line)) and may_count else None


def find_decimal(numbers: list[str], sep: str) -> str:
    """Return the decimal mark of `numbers`, unless it could as well be a thousands separator."""
    mark = statistics.mode([max(".,", key=n.rfind) for n in numbers if {*n} & {*".,"}] or ["."])
    marked = [number for number in numbers if mark in number]
    # Spreadsheets write semicolons where the decimal mark is a comma, and points group thousands.
    doubtful = (mark == "." and len(marked) < len(numbers)) if sep == ";" else mark == ","
    if doubtful and marked and all(re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", n) for n in marked):
        raise ValueError(
            f"in {marked[0]!r}, {mark!r} may be a decimal mark or a thousands separator: "
            f"pass decimal={mark!r}, or save the table without thousands separators"
        )
    return mark


def _n_numbers(fields: Iterable[str]) -> int:
    return len(list(filter(NUMBER_LIKE.match, fields)))


def _may_be_row(fields: list[str], width: int, usual: int) -> bool:
    """Whether `fields` hold half as many numbers as a row, or more. Dates do not count."""
    pattern = NUMBER_LIKE.match if len(fields) == width else _NUMBER.fullmatch
    return 2 * len(list(filter(pattern, fields))) >= usual


def _score(lines: list[str], sep: str) -> tuple[int, int]:
    """Rank a separator by how many numbers it makes of `lines`, and then by how few fields."""
    fields = [field for line in lines[-20:] for field in split(line, sep) if field]
    parts = [len(field.split(" ")) for field in fields if _NUMBER.fullmatch(field)]
    # A field such as "6 280,5" counts as two numbers, or splitting at spaces would score higher.
    # With commas as the separator, "6 280" does not count: it is the middle of "0,6 280,5".
    n_numbers = parts.count(1) if sep == "," else sum(parts)
    # For the same reason, a name such as "Landmark 7" counts as one number.
    return n_numbers + len(list(filter(_NUMBERED_NAME.fullmatch, fields))), -len(fields)


def _names(line: str, sep: str, sample: list[list[str]]) -> list[str]:
    """Return what a line would call the columns if it were the header."""
    line, width = re.sub(r"^\s*[#/%]+ +(?:\w+ ?[:=] )?|^//|^#(?=\w)", "", line), len(sample[0])
    names = split(line, sep)
    if len(names) != width and (sep == " " or len(names) == 1):
        names = re.split(r"[\s,;]+", UNIT.sub("", line).replace('"', "").strip())
    if not any(any(row[len(names) :]) for row in sample) and not any(names[width:]):
        return (names + [""] * width)[:width]  # The header or the rows end in empty fields.
    if len(names) == width - 1 and (
        line.startswith('"') or [row[0] for row in sample[:2]] in (["0", "1"], ["1", "2"])
    ):
        return ["", *names]  # R, and pandas' to_string, do not name the row labels.
    # CloudCompare's names after X Y Z may hold spaces.
    return names[:width] if sep == " " and names[:3] == ["X", "Y", "Z"] else names


def _is_numbered_header(line: str, sep: str, sample: list, columns: Sequence | None) -> bool:
    """Whether `line` is the header "0,1,2" that pandas writes for columns without names."""
    fields = split(line, sep)
    places = [i for i, field in enumerate(fields) if NUMBER_LIKE.match(field)]
    numbers = tuple(fields[i] for i in places)
    below = [row[i] for row in sample[1:] for i in places[:3] if len(row) == len(fields) and row[i]]
    if not below or numbers != tuple(map(str, range(max(2, len(places))))):
        return False
    is_named = any(isinstance(column, str) for column in columns or ())
    has_labels = any(
        fields[i] and NUMBER_LIKE.match(sample[-1][i])
        for i in range(len(fields))
        if i not in places
    )
    # pandas writes a float with its decimal mark. Among few rows, "0 1 2" may have been typed.
    is_unlike_rows = len(sample) > 10 and (
        len(places) > 3 or not any(map(_INTEGER.fullmatch, below))
    )
    if is_named or not fields[0] or has_labels or is_unlike_rows:
        return True
    if columns is None:
        raise ValueError(
            f"the line {line.strip()!r} may be a header or a point: pass columns={numbers} if it "
            f"names the columns, or columns={tuple(places)} if it is a point"
        )
    return False
