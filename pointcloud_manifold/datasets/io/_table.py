"""XYZ, PTS, TXT, CSV and other tables, which pandas parses."""

import contextlib
import math
import re
from pathlib import Path

import numpy as np
import pandas as pd

from pointcloud_manifold._validation import check_cloud_shape
from pointcloud_manifold.datasets.io._checks import check_promise
from pointcloud_manifold.datasets.io._columns import Columns, chosen_columns, named_columns, plain
from pointcloud_manifold.datasets.io._layout import (
    COMMENT,
    Layout,
    count_in,
    find_decimal,
    find_layout,
    split,
)
from pointcloud_manifold.datasets.io._polygons import Geometry

#: The number of values in a point with its colour, opacity, normal and intensity.
_WIDEST_POINT = 11
#: Formats in which the first column is always x.
_X_FIRST = (".xyzi", ".xyzn", ".xyzrgb", ".pwn", ".particles")
_SUFFIX = "(?:id|name|no|number)?"
_SPECIMEN = re.compile(f"(?:specimen|subject|individual|patient|sample|shape){_SUFFIX}")
_LANDMARK = re.compile(f"(?:landmark|lm){_SUFFIX}")
_MISSING = re.compile(r"|#?n/?a|null|[-+]?nan(?:\(\w*\))?|-?1\.#(?:qnan|ind)0*", re.IGNORECASE)
#: A line is skipped as mere text unless it has a digit, a NUL or a spreadsheet's error value.
_MAY_BE_ROW = re.compile(r"[\d\0]|#[A-Z]+[!?]")
_SUMMARY = re.compile(r"\s*(?:(?:grand )?totals?|sum|mean|average):?\s*", re.IGNORECASE)


def read_table(
    path: Path, columns: Columns | None = None, decimal: str | None = None, sep: str | None = None
) -> Geometry:
    """Return the one cloud in a table."""
    if columns is None and path.suffix.lower() == ".fcsv":
        columns = (1, 2, 3)  # 3D Slicer 5 writes more fields than its header names.
    layout = read_layout(path, sep, columns)
    chosen = coordinate_columns(layout, columns)
    frame = read_frame(path, layout, chosen, decimal)
    # CloudCompare's header starts with "//X", and its file holds one cloud.
    is_one_cloud = columns is not None or "".join(layout.preamble).startswith("//X")
    if not is_one_cloud and (by := specimen_column(layout, frame)) is not None:
        raise ValueError(
            f"its column {layout.names[by]!r} names {frame[by].nunique():,} specimens: load them "
            f"with load_table, or pass columns={chosen} to merge them into one cloud"
        )
    if columns is None and not layout.names:
        _check_bare_numbers(frame, layout, path.suffix.lower())
    return Geometry(np.stack([frame[column].to_numpy() for column in chosen], 1))


def read_layout(path: Path, sep: str | None, columns: Columns | None) -> Layout:
    """Return the layout of the table at `path`."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return find_layout(file, sep, columns)


def coordinate_columns(
    layout: Layout, columns: Columns | None, without: int | None = None
) -> tuple[int, ...]:
    """Return the columns asked for, or those named x, y and z, or the first three of numbers."""
    names, numeric = layout.names, [column for column in layout.numeric if column != without]
    if columns is not None:
        return chosen_columns(columns, names, layout.width)
    if names and not names[0]:  # pandas and R leave their row numbers unnamed.
        numeric = [column for column in numeric if column > 0]
    advice = (
        ": pass the coordinates' names or positions as `columns`, "
        "or use load_table if each row is a specimen"
    )
    if names and {"0", "1"} <= set(names):
        numeric = [column for column in numeric if names[column].isdecimal()]
    elif names:
        return named_columns(names, numeric, advice)
    # In a row of many landmarks all numbers are alike. A scan has colours, classes and the like.
    has_attributes = not any(layout.is_whole[:3]) and sum(layout.is_whole[3:_WIDEST_POINT]) >= 2
    if len(numeric) < 2 or (len(numeric) > _WIDEST_POINT and not has_attributes):
        raise ValueError(f"it has {len(numeric)} columns of numbers, and no header{advice}")
    return tuple(numeric[:3])


def specimen_column(layout: Layout, frame: pd.DataFrame) -> int | None:
    """Return the column that divides the rows among several specimens, if the header has one."""
    names = [plain(name) for name in layout.names]
    candidates = [i for i, name in enumerate(names) if _SPECIMEN.fullmatch(name)]
    # A column "id" comes later, since it may as well number the points of each specimen.
    candidates += [i for i, name in enumerate(names) if name == "id"]
    if (landmark := landmark_column(layout, frame)) is not None:
        # Landmarks repeat only across specimens, whatever their column is called.
        candidates += sorted(set(range(len(names))) - {landmark, *layout.numeric})
    return next((i for i in candidates if 1 < frame[i].nunique() <= len(frame) / 3), None)


def landmark_column(layout: Layout, frame: pd.DataFrame) -> int | None:
    """Return the column that names the landmarks, if there is one and its names repeat."""
    named = (i for i, name in enumerate(layout.names) if _LANDMARK.fullmatch(plain(name)))
    return next((i for i in named if frame[i].duplicated().any()), None)


def read_frame(
    path: Path, layout: Layout, chosen: tuple[int, ...], decimal: str | None, as_text: bool = False
) -> pd.DataFrame:
    """Return all rows. The `chosen` columns are float64, and all finite or all NaN in each row.

    With `as_text`, the other columns are kept as written, so that a name "007" is not taken for 7.
    """
    decimal = decimal or find_decimal([r[i] for r in layout.sample for i in chosen], layout.sep)
    if (frame := _with_pandas(path, layout, chosen, decimal, as_text)) is None:
        frame = _line_by_line(path, layout, chosen, decimal)
    # A spreadsheet's last row may be labelled "Total" or "Mean".
    last = frame[chosen[0]].last_valid_index()
    for column, label in () if last is None else frame.loc[last].items():
        if _SUMMARY.fullmatch(str(label)) and (frame[column] == label).sum() == 1 < len(frame):
            raise ValueError(f"its last row, {label!r}, may sum up the others: remove or rename it")
    return frame


def _with_pandas(
    path: Path, layout: Layout, chosen: tuple[int, ...], decimal: str, as_text: bool
) -> pd.DataFrame | None:
    """Return the rows if the table is regular, and otherwise None."""
    width = layout.width
    # To pandas, an open quote joins lines, so it would skip too many.
    has_open_quote = any(line.count('"') % 2 for line in layout.preamble)
    numeric = set(layout.numeric)
    if has_open_quote or layout.sep == decimal or not numeric >= set(chosen):
        return None
    texts = set(range(width)) - (set(chosen) if as_text else numeric)
    try:
        frame = pd.read_csv(
            path,
            sep=r"\s+" if layout.sep == " " else layout.sep,
            decimal=decimal,
            header=None,
            skiprows=len(layout.preamble),
            dtype=dict.fromkeys(texts, str) | dict.fromkeys(chosen, np.float64),
            encoding_errors="replace",
        )
    except (ValueError, OverflowError, IndexError):
        return None
    # A stray quote makes pandas swallow the rows after it.
    if frame.shape[1] != width or any("\n" in frame[column].str.cat() for column in texts):
        return None
    # pandas pads a short row with NaN.
    last = max(i for i, cells in enumerate(zip(*layout.sample, strict=True)) if any(cells))
    is_full = frame[last].notna().to_numpy()
    if not is_full.all() and layout.sep != " ":  # The separators tell empty cells from lost ones.
        n_above = "".join(layout.preamble).count(layout.sep)
        n_separators = path.read_bytes().count(layout.sep.encode()) - n_above
        is_full = is_full | (n_separators == len(frame) * (width - 1))
    is_sound = np.all([is_full, *(np.isfinite(frame[i].to_numpy()) for i in chosen)], axis=0)
    if is_sound.all():
        return frame if layout.n_rows in (None, len(frame)) else None
    others = frame[~is_sound]
    if layout.n_rows is None:
        return frame if others[list(chosen)].isna().all(axis=None) else None
    # The count lines of further scans must account for all other rows.
    are_counts = 0 in chosen and others.iloc[:, 1:].isna().all(axis=None)
    is_whole = are_counts and layout.n_rows + others[0].sum() == is_sound.sum()
    return frame[is_sound] if is_whole else None


def _line_by_line(
    path: Path, layout: Layout, chosen: tuple[int, ...], decimal: str
) -> pd.DataFrame:
    """Return the rows of an irregular table. Skip what is no row, and name a faulty line."""
    rows, promised, width = [], layout.n_rows, layout.width
    headers = [split(line, layout.sep) for line in layout.preamble]
    lines = path.read_text("utf-8-sig", "replace").split("\n")
    for number, line in enumerate(lines[len(headers) :], len(headers) + 1):
        fields = split(line, layout.sep)
        try:
            rows += [_parse_row(fields, width, chosen, decimal)] if any(fields) else []
        except ValueError as error:
            if promised is not None and (count := count_in(line, layout.names)) is not None:
                promised += count  # Another scan follows.
            elif _MAY_BE_ROW.search(line) and not COMMENT.match(line) and fields not in headers:
                raise ValueError(f"line {number:,}, {line[:80]!r}: {error}") from None
    check_promise(len(rows) if promised is None else promised, len(rows), "points")
    return pd.DataFrame(rows, columns=range(width)).astype(dict.fromkeys(chosen, np.float64))


def _parse_row(fields: list[str], width: int, chosen: tuple[int, ...], decimal: str) -> list:
    if len(fields) < width or any(fields[width:]):
        raise ValueError(
            f"expected {width} fields, got {len(fields)}: "
            "the file is cut short, or its rows are not all of one kind"
        )
    numbers = {column: _parse_number(fields[column], decimal) for column in chosen}
    if not all(map(math.isfinite, numbers.values())) and not all(map(math.isnan, numbers.values())):
        raise ValueError("a coordinate is missing, NaN or infinite; expected all finite or all NaN")
    return [numbers.get(column, field) for column, field in enumerate(fields[:width])]


def _parse_number(field: str, decimal: str) -> float:
    with contextlib.suppress(ValueError):
        if ("," if decimal == "." else ".") not in field and "_" not in field:
            return float(field.replace(decimal, ".").replace("\N{MINUS SIGN}", "-"))
    if _MISSING.fullmatch(field):
        return math.nan
    raise ValueError(
        f"expected a number with the decimal mark {decimal!r} and no thousands separator, "
        f"got {field[:40]!r}"
    )


def counts_rows(values: pd.Series, any_step: bool = False) -> bool:
    """Whether `values` are whole numbers that rise by one from each row to the next.

    With `any_step`, ten or more values also count if they rise in equal steps, as times do, or are
    row numbers that have been shuffled.
    """
    numbers = pd.to_numeric(values, errors="coerce").to_numpy()
    if any_step and len(numbers) >= 10:
        steps = np.diff(numbers if (numbers[:10] % 1).any() else np.sort(numbers))
        return bool(np.ptp(steps) < 0.01 * steps[0])
    return len(numbers) >= 3 and numbers[0] % 1 == 0 and bool((np.diff(numbers) == 1).all())


def _may_have_decimal_commas(rows: list[list[str]]) -> bool:
    """Whether every second field may be the decimals of the one before, as in "1,5,2,25,3,75"."""
    decimals = [field for row in rows for field in row[1:6:2]]
    # Programs write a fixed number of decimals, or else leave out the zeros at their end.
    return all(map(str.isdecimal, decimals)) and (
        len(set(map(len, decimals))) == 1
        or not any(re.fullmatch(r"\d+0", field) for field in decimals)
        or any(re.match(r"0\d", field) for field in decimals)
    )


def _check_bare_numbers(frame: pd.DataFrame, layout: Layout, suffix: str) -> None:
    """Refuse a table without a header whose first three columns of numbers may not be a point."""
    numeric, sample, is_whole = layout.numeric, layout.sample, layout.is_whole
    if_points = f"pass columns={tuple(numeric[:3])}"
    check_cloud_shape((len(frame), len(numeric)), "the table")
    tags = [] if 0 in numeric else sorted(frame[0].dropna().astype(str).unique())
    if len(tags) > 1 and all(re.fullmatch("[a-z]{1,2}", tag) for tag in tags):
        raise ValueError(
            f"its rows are tagged {', '.join(tags)}, as in OBJ or Hoppe's A3D format, where only "
            f"one kind are points: keep only those rows, or {if_points} if all are points"
        )
    if frame.shape == layout.values.shape == (4, 4) and layout.values[3].tolist() == [0, 0, 0, 1]:
        raise ValueError(
            "it looks like a 4 x 4 transformation matrix: leave it out of a folder with `pattern`, "
            f"or {if_points} if it holds four points"
        )
    may_be_pairs = layout.sep == "," and all(is_whole) and len(numeric) not in (2, 3, 5)
    if may_be_pairs and _may_have_decimal_commas([[row[i] for i in numeric] for row in sample]):
        raise ValueError(
            f"in rows such as {','.join(sample[0])[:80]!r} some commas may be decimal marks: "
            f"save the table with another separator, or {if_points} if none is"
        )
    # Some formats fix the first column as x. XYZ promises three coordinates, and no more.
    is_standard = suffix in _X_FIRST or (suffix == ".pts" and layout.n_rows is not None)
    if is_standard or len(numeric) < (4 if suffix == ".xyz" else 3):
        return
    is_alone_whole = is_whole[:4] == [True, False, False, False]
    if is_alone_whole or counts_rows(frame[numeric[0]], any_step=len(numeric) > 3):
        raise ValueError(
            "the first column may number the points or the specimens, or hold times: pass "
            f"columns={tuple(numeric[1:4])} if it does, or {if_points} if it is x"
        )
