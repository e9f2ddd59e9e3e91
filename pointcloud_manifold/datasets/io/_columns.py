"""Which of a file's named columns are the coordinates."""

import re
from collections.abc import Sequence

type Columns = Sequence[int | str]

#: A unit in brackets, as in "X (m)".
UNIT = re.compile(r"[(\[][^()\[\]]*[)\]]")
_ROLE = "(?:p|pos(?:ition)?|coord(?:inate)?s?|points?|loc(?:ation)?)"
_LENGTH = "(?:[mcuµμnk]?m|ft|px)?"
_SYNONYMS = {
    "x": "east(?:ing)?",
    "y": "north(?:ing)?",
    "z": "elev(?:ation)?|height|alt(?:itude)?|depth",
}
#: For each axis, its spellings from the most to the least certain. ParaView writes "Points:0".
_SPELLINGS = [
    [axis, f"{_ROLE}?{axis}{_ROLE}?{_LENGTH}|points{index}", f"(?:{synonyms}){_LENGTH}"]
    for index, (axis, synonyms) in enumerate(_SYNONYMS.items())
]
_NOT_COORDINATES = re.compile(
    r"unnamed0\d*|(?:point|pt|specimen)?(?:id|index|idx|no|nr|number)|specimen|landmark|label"
    r"|class(?:ification)?|cluster|intensity|time(?:stamp)?|red|green|blue|alpha|rgba?"
    r"|n[xyz]|normal[xyz]|"
)


def plain(name: str) -> str:
    """Return a column's name in lower case, without its unit and punctuation."""
    return re.sub(r"[\W_]", "", UNIT.sub("", name).lower())


def is_attribute(name: str) -> bool:
    """Whether a column of this name holds something other than a coordinate."""
    return bool(_NOT_COORDINATES.fullmatch(plain(name)))


def find_axes(names: Sequence[str]) -> list[list[int]]:
    """Return the columns that are named as x, those named as y, and those named as z."""
    words = [plain(name) for name in names]
    found = [
        [[i for i, word in enumerate(words) if re.fullmatch(s, word)] for s in spellings]
        for spellings in _SPELLINGS
    ]
    # Prefer three names of one kind, so that a pixel's x and y are not joined with a height.
    alike = next(filter(all, zip(*found, strict=True)), None)
    return list(alike) if alike else [next(filter(None, axis), []) for axis in found]


def named_columns(
    names: Sequence[str], numeric: Sequence[int] | None = None, advice: str = ""
) -> tuple[int, ...]:
    """Return the coordinates among the `numeric` columns, if their names leave no doubt."""
    x, y, z = axes = find_axes(names)
    if len(x) == len(y) == len(z) == 1:
        return x[0], y[0], z[0]
    if ",".join(names[:4]) in ("label,l,p,s", "label,r,a,s"):  # 3D Slicer's anatomical axes.
        return 1, 2, 3
    numeric = range(len(names)) if numeric is None else numeric
    colours = {"r", "g", "b"} if {"r", "g", "b"} <= set(map(plain, names)) else set()
    rest = [i for i in numeric if not is_attribute(names[i]) and plain(names[i]) not in colours]
    if len(x) == len(y) == 1 and not z and set(rest) <= {*x, *y} and all(map(plain, names[1:])):
        return x[0], y[0]
    if not any(axes) and len(rest) == len(numeric) in (2, 3):
        return tuple(rest)
    raise ValueError(f"expected one column each for x, y and z, got {list(names[:20])}{advice}")


def chosen_columns(columns: Columns, names: Sequence[str], width: int) -> tuple[int, ...]:
    """Return the positions of the columns that the caller asked for."""
    for column in columns:
        if column not in range(width) and names.count(column) != 1:
            raise ValueError(
                f"columns must be positions below {width} or names among {list(names[:20])}, "
                f"got {column!r}"
            )
    return tuple(names.index(c) if isinstance(c, str) else int(c) for c in columns)
