"""How a table is written: its separator, its decimal mark, and what stands above its rows."""

import itertools
import re
from collections import Counter
from typing import NamedTuple

from pointcloud_manifold._validation import MAX_AMBIENT_DIM
from pointcloud_manifold.datasets._formats._columns import find_axes, without_units
from pointcloud_manifold.datasets._formats._text import (
    ERROR_CELL,
    MISSING,
    SPACED,
    Text,
    is_comment,
    split,
)

_NUMBER = re.compile(
    r"[-+\u2212]?(?:(?:\d+(?:[.,\xa0\u202f']\d+)*\.?|[.,]\d+)(?:e[-+]?\d+)?|nan|inf(?:inity)?)",
    re.IGNORECASE,
)
#: What was meant as a number, whether or not it can be read as one.
NUMBER_LIKE = re.compile(r"[-+\u2212(\[]*[.,]?\d|[-+]?(?:nan|inf)$", re.IGNORECASE)
INTEGER = re.compile(r"[-+]?\d+")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
#: An empty row, or a depth camera's empty pixel under the row number that pandas or R gives it.
_EMPTY_ROW = re.compile(r'[,;|\s]*|"?\d*"?(?:[,;|\s](?:NA)?){2,}')
_MAX_LINE = 4096 * MAX_AMBIENT_DIM


class Sample(NamedTuple):
    """Rows of the usual width from all over a table, by where they start."""

    separator: str | None
    width: int
    rows: dict[int, list[str]]


class Head(NamedTuple):
    """What stands above the rows."""

    #: The fields of the line that names the columns, as written and as names. Both may be empty.
    fields: list[str]
    names: list[str]
    #: The number of rows, if a line gives it.
    n_rows: int | None


def take_sample(data: bytes) -> Sample:
    """Find the separator that makes the most numbers of some lines."""
    if b"\0" in data[:1024]:
        raise ValueError("expected text in ASCII or UTF-8, got binary data or UTF-16")
    lines = {}
    for fifth in range(5):
        text = Text(data, fifth * len(data) // 5)
        if fifth:
            next(iter(text), None)
        filled = (line for line in text if not (_EMPTY_ROW.fullmatch(line) or is_comment(line)))
        for line in itertools.islice(filled, 16):
            if len(line) > _MAX_LINE:
                raise text.error(f"it has {len(line):,} characters; expected a point in each row")
            lines[text.start] = line

    def attempt(separator: str | None) -> tuple[tuple[int, int], str | None, dict[int, list[str]]]:
        rows = {start: split(line, separator) for start, line in lines.items()}
        rows = {start: row for start, row in rows.items() if _count_numbers(row) >= 2}
        fields = [field for row in rows.values() for field in row if field]
        # Spaces must not win by cutting a number at its thousands, so its parts count here too.
        # But commas would make such a number of the middle of "0,5 200,5".
        cuts = [len(field.split()) - 1 for field in fields if SPACED.fullmatch(field)]
        score = _count_numbers(fields) + (-len(cuts) if separator == "," else sum(cuts))
        return (score, -len(fields)), separator, rows

    present = [s for s in ";\t|," if any(s in line for line in lines.values())]
    _, separator, rows = max(map(attempt, [*present, None]), key=lambda result: result[0])
    if not rows:
        found = repr(lines[max(lines)][:80]) if lines else "nothing"
        raise ValueError(
            "it holds no points: expected rows of two or more numbers, parted by spaces, tabs, "
            f"commas, semicolons or bars, got {found}"
        )
    width = Counter(map(len, rows.values())).most_common(1)[0][0]
    return Sample(separator, width, {s: r for s, r in sorted(rows.items()) if len(r) == width})


def read_head(text: Text, sample: Sample, wanted: list[str]) -> Head:
    """Read titles, names, units and a count, and leave `text` at the first row.

    A line that may be a damaged row is taken for a row, so that it is refused and not lost.
    """
    usual = Counter(_count_numbers(row) for row in sample.rows.values()).most_common(1)[0][0]
    header: tuple[list[str], list[str]] = ([], [])
    count, first, is_sure = None, None, False
    for line in text:
        fields = split(line, sample.separator)
        if len(fields) == sample.width and _count_numbers(fields) >= usual:
            break
        # Under a header such as ",x,y,z", the line "0,,," is a row without coordinates.
        is_row = header[0] and len(fields) == sample.width and [0] not in find_axes(header[1])
        if (number := count_in(fields)) is not None and first is None and not is_row:
            if count is not None:
                raise text.error("expected one line with the number of points, got a second")
            count = number
            continue
        names = _names(line, sample)
        names_axes = set(wanted) <= set(names) if wanted else all(find_axes(names)[:2])
        fits = len(names) == sample.width
        # CloudCompare's header is a comment, and its other names may hold spaces.
        is_remark = is_comment(line) and not fits and not line.startswith("//X Y Z ")
        if names_axes and not is_sure and not is_remark:
            header, first, is_sure = (fields, names), None, True
        elif is_comment(line) or first is not None:
            continue
        elif _may_be_row(fields, sample.width):
            first = text.start
        elif fits and not header[0] and sum(map(bool, names)) >= max(2, sample.width - 1):
            header = fields, names  # Another such line, further down, would hold units.
    text.position = text.start if first is None else first
    return Head(*header, count)


def count_in(fields: list[str]) -> int | None:
    """Return the number on a line that holds one count and nothing else."""
    return int(fields[0]) if fields and fields[0].isdecimal() and not any(fields[1:]) else None


def find_decimal(numbers: list[str], separator: str | None) -> str:
    """Return the decimal mark of `numbers`, unless it may as well part thousands."""
    last_marks = Counter(max(".,", key=n.rfind) for n in numbers if "." in n or "," in n)
    mark = max(".,", key=last_marks.__getitem__)
    marked = [number for number in numbers if mark in number]
    # Spreadsheets use semicolons where the comma is the decimal mark and the point parts thousands.
    some_bare = len(marked) < len(numbers)
    doubtful = (mark == "." and some_bare) if separator == ";" else mark == ","
    if doubtful and marked and all(map(_GROUPED.fullmatch, marked)):
        raise ValueError(
            f"in {marked[0]!r}, {mark!r} may be a decimal mark or part thousands: "
            f"pass decimal={mark!r}, or save the table without thousands separators"
        )
    return mark


def _count_numbers(fields: list[str]) -> int:
    return sum(1 for field in fields if _NUMBER.fullmatch(field) or SPACED.fullmatch(field))


def _may_be_row(fields: list[str], width: int) -> bool:
    filled, numbers = sum(map(bool, fields)), _count_numbers(fields)
    meant = sum(
        bool(NUMBER_LIKE.match(field) or ERROR_CELL.match(field) or MISSING.fullmatch(field))
        for field in filter(None, fields)
    )
    return (
        numbers >= 2 or 0 < numbers == filled or (len(fields) == width and 2 * meant >= filled > 0)
    )


def _names(line: str, sample: Sample) -> list[str]:
    """Return what a line calls the columns, were it the header."""
    if is_comment(line):
        line = re.sub(r"^\s*[#/%]+ *(?:\w+: )?", "", line)
    names = split(line, sample.separator)
    if len(names) != sample.width and (sample.separator is None or len(names) == 1):
        names = re.split(r"[\s,;]+", without_units(line).replace('"', "").strip())
    return names
