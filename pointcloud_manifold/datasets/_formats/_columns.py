"""Which of a file's named columns are the coordinates."""

import re
from collections.abc import Sequence

import numpy as np

type Columns = Sequence[int | str]

#: So many rows stay in the cache while their columns are copied one by one.
_CACHED_ROWS = 2**13
_BRACKETS = re.compile(r"[(\[][^()\[\]]*[)\]]")
_ROLE = "(?:p|pos(?:ition)?|coord(?:inate)?s?|points?|loc(?:ation)?)"
_UNIT = "(?:[mcuµμnk]?m|ft|px)?"
_SYNONYMS = (
    ("x", "east(?:ing)?"),
    ("y", "north(?:ing)?"),
    ("z", "elev(?:ation)?|height|alt(?:itude)?|depth"),
)
#: For each axis, its spellings from the surest on. ParaView writes "Points:0".
_SPELLINGS = [
    [axis, f"{_ROLE}?{axis}{_ROLE}?{_UNIT}|points{index}", f"(?:{synonyms}){_UNIT}"]
    for index, (axis, synonyms) in enumerate(_SYNONYMS)
]
_NOT_COORDINATES = re.compile(
    r"unnamed0\d*|(?:point|pt)?(?:id|index|idx|no|nr|number)|label|class(?:ification)?|cluster"
    r"|intensity|time(?:stamp)?|red|green|blue|alpha|rgba?|n[xyz]|normal[xyz]"
)


def without_units(text: str) -> str:
    """Return `text` without what stands in brackets."""
    return _BRACKETS.sub("", text)


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", without_units(name).lower())


def find_axes(names: Sequence[str]) -> list[list[int]]:
    """Return the columns that are named as x, as y and as z."""
    plain = [_plain(name) for name in names]
    found = [
        [[i for i, name in enumerate(plain) if re.fullmatch(s, name)] for s in spellings]
        for spellings in _SPELLINGS
    ]
    # Three names of one kind are never mixed with others, such as a pixel's x and y.
    alike = next(filter(all, zip(*found, strict=True)), None)
    return list(alike) if alike else [next(filter(None, axis), []) for axis in found]


def named_columns(names: Sequence[str], numeric: Sequence[int]) -> tuple[int, ...]:
    """Return the coordinates among the `numeric` columns, if the names leave no doubt."""
    x, y, z = axes = find_axes(names)
    if all(len(axis) == 1 for axis in axes):
        return x[0], y[0], z[0]
    plain = [_plain(name) for name in names]
    colours = {"r", "g", "b"} if {"r", "g", "b"} <= set(plain) else set()
    rest = [i for i in numeric if not _NOT_COORDINATES.fullmatch(plain[i])]
    rest = [i for i in rest if plain[i] not in colours and names[i] != "#"]
    if len(x) == len(y) == 1 and not z and set(rest) <= {*x, *y}:
        return x[0], y[0]
    if not any(axes) and len(rest) == len(numeric) in (2, 3):
        return tuple(rest)
    raise ValueError(
        f"expected one column each for x, y and z, got {list(names[:20])}: "
        "pass the coordinates' names or positions as `columns`"
    )


def chosen_columns(columns: Columns, names: Sequence[str], width: int) -> tuple[int, ...]:
    """Return the positions of the columns that the caller asked for."""
    for column in columns:
        if not isinstance(column, str) and column >= width:
            raise ValueError(f"columns must be positions below {width}, got {column}")
        if isinstance(column, str) and names.count(column) != 1:
            raise ValueError(f"columns must each name one of {list(names[:20])}, got {column!r}")
    return tuple(names.index(c) if isinstance(c, str) else int(c) for c in columns)


def pick_columns(names: Sequence[str], columns: Columns | None = None) -> tuple[int, ...]:
    """Return the positions of the coordinates among numeric fields."""
    if columns is None:
        return named_columns(names, range(len(names)))
    return chosen_columns(columns, names, len(names))


def stack_columns(columns: Sequence[np.ndarray]) -> np.ndarray:
    """Return the columns side by side, in float64."""
    points = np.empty((len(columns[0]), len(columns)))
    for column in columns:
        if column.shape != points.shape[:1] or column.dtype.kind not in "fiu":
            raise ValueError(
                f"expected a number for each of {len(points)} points in each coordinate, "
                f"got {column.dtype} {column.shape}"
            )
    with np.errstate(invalid="ignore"):  # Casting a signalling NaN would warn.
        for start in range(0, len(points), _CACHED_ROWS):
            rows = slice(start, start + _CACHED_ROWS)
            for axis, column in enumerate(columns):
                points[rows, axis] = column[rows]
    return points


def narrowest(points: np.ndarray) -> np.ndarray:
    """Return little-endian rows in float32, which more programs read, unless that rounds them."""
    with np.errstate(over="ignore"):
        single = np.ascontiguousarray(points, "<f4")
    return single if (single == points).all() else np.ascontiguousarray(points, "<f8")
