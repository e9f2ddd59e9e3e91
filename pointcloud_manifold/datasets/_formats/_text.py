"""Rows of numbers in text, for every format that has them.

pandas parses them a block at a time. A block that is not perfectly regular is gone through line by
line instead, which passes over what is harmless and names the line of what is not.
From version 3.1 on, pandas rounds exactly as Python does.
"""

import csv
import dataclasses
import io
import math
import re
from collections.abc import Iterator
from typing import IO

import numpy as np
import pandas as pd

from pointcloud_manifold.datasets._formats._checks import check_promise
from pointcloud_manifold.ops.runtime import threads

_BLOCK_BYTES, _BLOCKS_AHEAD = 2**22, 32
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n?|\n|\Z)")
#: A number whose thousands are parted by spaces.
SPACED = re.compile(r"[-+\u2212]?\d{1,3}(?:\s\d{3})+(?:[.,]\d+)?")
_WORD = re.compile(r'(?:"[^"]*"|\S)+', re.ASCII)
#: What spreadsheets put in a cell that has no value. It starts like a comment, and is none.
ERROR_CELL = re.compile(r"#(?:N/A|[A-Z/0]+[!?]|#{2,}(?=[,;\t|]))")
MISSING = re.compile(r"|#?n/?a|null|[-+]?nan(?:\(\w*\))?|-?1\.#(?:qnan|ind)0*", re.IGNORECASE)


class Text:
    """The bytes of a file, and how far they have been read."""

    def __init__(self, data: bytes, position: int = 0) -> None:
        self.data, self.position = data, position
        #: Where the line last read begins.
        self.start = position

    def __iter__(self) -> Iterator[str]:
        """Go on through the lines that are not blank."""
        while self.position < len(self.data) and (match := _LINE.match(self.data, self.position)):
            self.start, self.position = match.span()
            if (line := decode(match[1])).strip():
                yield line

    def words(self) -> Iterator[list[str]]:
        """Go on through the words of each line, up to any ``#``."""
        return filter(None, (line.partition("#")[0].split() for line in self))

    def error(self, cause: str) -> ValueError:
        """Return an error about the line last read."""
        cr, lf, both = (self.data.count(end, 0, self.start) for end in (b"\r", b"\n", b"\r\n"))
        number = cr + lf - both + 1
        line = next(iter(Text(self.data, self.start)), "")
        return ValueError(f"line {number:,}, {line[:80]!r}: {cause}")

    def check_end(self, promised: str) -> None:
        """Refuse anything but comments from here on."""
        if next(self.words(), None):
            raise self.error(f"expected the file to end after {promised}, as its header says")


@dataclasses.dataclass(frozen=True)
class Layout:
    """How many fields a row has, and which are wanted. A `separator` of None is any white space."""

    width: int
    columns: tuple[int, ...] = (0, 1, 2)
    separator: str | None = None
    decimal: str = "."
    #: The fields of a line to pass over, as joined tables repeat it.
    header: list[str] | None = None
    #: Whether a comment may follow the fields.
    remarks: bool = False


def decode(data: bytes) -> str:
    """Return `data` as text. Only names and comments can be other than ASCII."""
    return data.decode("utf-8-sig", "replace")


def split(line: str, separator: str | None) -> list[str]:
    """Return a line's fields, without their quotes and padding."""
    words = [] if separator or line.isascii() else _WORD.findall(line)
    if len(words) > 1 and any(map(SPACED.fullmatch, words)):
        # Beside ordinary spaces, those that do not break may part thousands.
        line = "\t".join(word for word in words if word.strip())
        separator = "\t"
    if '"' not in line:
        return [field.strip() for field in line.split(separator)]
    line = line if separator else " ".join(line.split())
    fields = next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))
    return [field.strip() for field in fields]


def is_comment(line: str) -> bool:
    """Whether `line` is a comment, or the fence around a pasted table."""
    line = line.lstrip()
    return line.startswith(("#", "//", "%", "```")) and not ERROR_CELL.match(line)


def read_rows(text: Text, layout: Layout, count: int | None = None) -> np.ndarray:
    """Read the wanted columns of the next `count` rows, or of all. Each is finite or all NaN."""
    blocks, missing = [np.empty((0, len(layout.columns)))], math.inf if count is None else count
    while missing and text.position < len(text.data):
        for start, end, block in _parse_ahead(text, layout, missing):
            if block is not None and text.position == start and len(block) <= missing:
                text.position = end
            elif missing and text.position < end:
                block = _parse_lines(text, end, layout, missing)
            else:
                continue
            blocks.append(block)
            missing -= len(block)
    rows = blocks[1] if len(blocks) == 2 else np.concatenate(blocks)
    check_promise(count or 0, len(rows), "points")
    if text.position == len(text.data):
        check_last_number(text.data, layout)
    return rows


def block_end(data: bytes, start: int, most_lines: float) -> tuple[int, int]:
    """Return where a block of whole lines ends, and how many it has if `most_lines` is finite."""
    end = data.find(b"\n", start + int(min(_BLOCK_BYTES, 256 * most_lines))) + 1 or len(data)
    if most_lines == math.inf:
        return end, 0
    is_end = np.frombuffer(data, np.uint8, end - start, start) == ord("\n")
    if (n_lines := int(np.count_nonzero(is_end))) < most_lines:
        return end, n_lines
    return start + int(np.flatnonzero(is_end)[int(most_lines) - 1]) + 1, int(most_lines)


def _parse_ahead(
    text: Text, layout: Layout, most_lines: float
) -> Iterator[tuple[int, int, np.ndarray | None]]:
    """Parse the next blocks side by side. Return the start, the end and the rows of each."""
    bounds = [text.position]
    while most_lines and bounds[-1] < len(text.data) and len(bounds) <= _BLOCKS_AHEAD:
        end, n_lines = block_end(text.data, bounds[-1], most_lines)
        bounds.append(end)
        most_lines -= n_lines
    blocks: list[np.ndarray | None] = [None] * (len(bounds) - 1)

    def task(first: int, stop: int) -> None:
        for index in range(first, stop):
            blocks[index] = parse_block(text.data[bounds[index] : bounds[index + 1]], layout)

    threads.parallel_for(task, len(blocks), seconds=5e-9 * (bounds[-1] - bounds[0]))
    return zip(bounds, bounds[1:], blocks, strict=False)


def parse_block(block: bytes, layout: Layout) -> np.ndarray | None:
    """Return the wanted columns if every line is a sound row, else None."""
    if b"\0" in block or (layout.remarks and b"#" in block) or layout.separator == layout.decimal:
        return None
    blanks = ["nan", "NaN", "NA", *([""] if layout.separator else [])]
    try:
        frame = pd.read_csv(
            io.BytesIO(block),
            sep=layout.separator or r"\s+",
            decimal=layout.decimal,
            header=None,
            keep_default_na=False,
            na_values=dict.fromkeys(layout.columns, blanks),
            low_memory=False,
            encoding_errors="replace",
        )
    except (ValueError, OverflowError):
        return None

    def occurrences(character: str) -> int:
        return int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord(character)))

    if frame.shape[1] != layout.width:
        return None
    # pandas pads short rows, and a stray quote makes it swallow lines.
    if b'"' in block and occurrences("\n") + (not block.endswith(b"\n")) != len(frame):
        return None
    if layout.separator:
        if occurrences(layout.separator) != len(frame) * (layout.width - 1):
            return None
    elif (last := frame[layout.width - 1]).dtype.kind not in "fiu" and (last == "").any():
        return None
    rows = np.empty((len(frame), len(layout.columns)))
    for axis, column in enumerate(layout.columns):
        if (values := frame[column]).dtype.kind not in "fiu":
            return None
        rows[:, axis] = values.to_numpy()
    finite = np.isfinite(rows)
    return rows if finite.all() or (finite.all(1) | np.isnan(rows).all(1)).all() else None


def _parse_lines(text: Text, end: int, layout: Layout, most: float) -> np.ndarray:
    rows: list[list[float]] = []
    for line in text:
        fields = split(line.partition("#")[0] if layout.remarks else line, layout.separator)
        if any(fields) and fields != layout.header:
            try:
                rows.append(_parse_fields(fields, layout))
            except ValueError as error:
                if not is_comment(line):
                    raise text.error(str(error)) from None
        if len(rows) == most or text.position >= end:
            break
    return np.array(rows, np.float64).reshape(-1, len(layout.columns))


def _parse_fields(fields: list[str], layout: Layout) -> list[float]:
    if len(fields) < layout.width or any(fields[layout.width :]):
        raise ValueError(
            f"expected {layout.width} fields, got {len(fields)}: "
            "the file is cut short, or its rows are not all of one kind"
        )
    row = [_parse_number(fields[column], layout.decimal) for column in layout.columns]
    if not all(map(math.isfinite, row)) and not all(map(math.isnan, row)):
        raise ValueError("a coordinate is missing, NaN or infinite; expected all finite or all NaN")
    return row


def _parse_number(field: str, decimal: str) -> float:
    other_mark = "," if decimal == "." else "."
    try:
        if other_mark not in field and "_" not in field:
            return float(field.replace(decimal, ".").replace("\N{MINUS SIGN}", "-"))
    except ValueError:
        pass
    if MISSING.fullmatch(field):
        return math.nan
    raise ValueError(
        f"expected a number with the decimal mark {decimal!r} and no thousands separator, "
        f"got {field[:40]!r}"
    )


def check_last_number(data: bytes, layout: Layout) -> None:
    """Refuse a file that ends within a number, where the rows above have fixed decimals."""
    if data[-1:].isspace():
        return
    rows = [split(line, layout.separator) for line in Text(data[-4096:])]
    if len(rows) < 4 or len(rows[-1]) != layout.width:
        return
    *above, last = (r[-1].partition(layout.decimal)[2] for r in rows if len(r) == layout.width)
    above = above[1:]  # It may be a header, or the end of a longer line.
    padded = any(decimals.endswith("0") and decimals != "0" for decimals in above)
    if padded and len(set(map(len, above))) == 1 and len(last) < len(above[0]):
        raise ValueError(
            f"it is cut short: it ends in {rows[-1][-1]!r}, with fewer decimals than the rows "
            "above and no line end"
        )


def write_rows(file: IO[bytes], rows: np.ndarray, separator: str = " ", prefix: str = "") -> None:
    """Write each number with the fewest digits that read back to it."""
    line = prefix + separator.join(["%r"] * rows.shape[1]) + "\n"
    for start in range(0, len(rows), 2**16):
        block = rows[start : start + 2**16]
        file.write((line * len(block) % tuple(block.ravel().tolist())).encode())
