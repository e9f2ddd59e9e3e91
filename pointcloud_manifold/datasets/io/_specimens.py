"""A table of many specimens, as a set of clouds."""

import re
from pathlib import Path

import numpy as np

from pointcloud_manifold._validation import PathLike, as_path, check_count
from pointcloud_manifold.datasets._cloud_set import CloudSet, stack_clouds
from pointcloud_manifold.datasets.io import _table
from pointcloud_manifold.datasets.io._checks import naming
from pointcloud_manifold.datasets.io._columns import (
    Columns,
    chosen_columns,
    find_axes,
    is_attribute,
    plain,
)
from pointcloud_manifold.datasets.io._layout import Layout
from pointcloud_manifold.datasets.io._read import check_options, valid_points

#: A wide table's header has the axis either before or after the name of the point.
_WIDE_NAMES = ("(?P<axis>[xyz])(?P<point>.*)", "(?P<point>.*)(?P<axis>[xyz])")


def load_table(
    path: PathLike,
    *,
    by: str | int | None = None,
    dim: int | None = None,
    columns: Columns | None = None,
    decimal: str | None = None,
    sep: str | None = None,
) -> CloudSet:
    r"""Load a table that holds many specimens, such as their landmarks.

    A *long* table has one point in each row, and a column that names the specimen. A *wide* table
    has one specimen in each row. A table is taken to be long if its header names columns x and y,
    or if `by` is given without `dim`. Points keep their order. Specimens of one size must list
    the same landmarks in the same order, as far as a column "landmark" or empty rows show.

    Parameters
    ----------
    path : path
    by : str or int, optional
        The name or position of the column that names the specimens. By default, in a long table
        it is the one called specimen, subject, individual, patient, sample, shape or id, and in a
        wide table the first of text, or else the first that holds no coordinates.
    dim : int, optional
        The number of coordinates of a point in a wide table whose rows run x, y, z, x, y, z and so
        on. It is not needed under a header such as ``x1,y1,z1,x2`` or ``nose_x,nose_y``.
    columns : sequence of int or str, optional
        The columns of coordinates: those of one point in a long table, and all in a wide one.
    decimal, sep : str, optional
        As in :func:`read_cloud`.

    Returns
    -------
    CloudSet
        The specimens in the order of their first rows, in float64, with their `names`.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> from pointcloud_manifold.datasets import load_table
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = Path(folder, "wings.csv").write_text("id,x1,y1,x2,y2\nA,0,1,2,3\nB,4,5,6,7\n")
    ...     data = load_table(f"{folder}/wings.csv")
    >>> data.names.tolist(), data.points[1].tolist()
    (['A', 'B'], [[4.0, 5.0], [6.0, 7.0]])
    """
    columns = check_options(columns=columns, decimal=decimal, sep=sep).get("columns")
    with naming(path := as_path(path, "path")):
        layout = _table.read_layout(path, sep, columns)
        key = None if by is None else chosen_columns([by], layout.names, layout.width)[0]
        named = [] if columns else _named_wide_columns(layout.names)
        if dim is None and not named and (key is not None or all(find_axes(layout.names)[:2])):
            return _load_long(path, layout, key, columns, decimal)
        return _load_wide(
            path, layout, key, named or _wide_columns(layout, key, columns, dim), decimal
        )


def _load_long(
    path: Path, layout: Layout, key: int | None, columns: Columns | None, decimal: str | None
) -> CloudSet:
    chosen = _table.coordinate_columns(layout, columns, without=key)
    all_rows = _table.read_frame(path, layout, chosen, decimal, as_text=True)
    frame, is_guessed = all_rows.dropna(subset=chosen[0]), key is None
    if (key := _table.specimen_column(layout, frame) if key is None else key) is None:
        raise ValueError(f"pass as `by` the one of {layout.names[:20]} that names the specimens")
    if ((names := frame[key].fillna("").astype(str).str.strip()) == "").any():
        raise ValueError(f"column {key} must name the specimen in every row, but some are empty")
    groups = dict(list(frame.groupby(names, sort=False)))
    landmark = _table.landmark_column(layout, frame)
    if is_guessed and landmark is not None and frame.duplicated([key, landmark]).any():
        raise ValueError(
            f"landmarks repeat within one {layout.names[key]!r}: pass as `by` a column that "
            f"names each specimen, or by={layout.names[key]!r} to keep the repeats together"
        )
    # Specimens of one size become one array, in which rows are taken to correspond. A landmark is
    # known by its name, or else by its place among the specimen's rows, counting the empty ones.
    labels = all_rows.groupby(key).cumcount() if landmark is None else frame[landmark].astype(str)
    orders = {tuple(labels[rows.index]) for rows in groups.values()}
    if len(orders) > 1 and len(set(map(len, orders))) == 1:
        raise ValueError(
            "the specimens do not list the same landmarks in the same order: sort the rows by "
            "landmark, and remove the landmarks that some specimens lack"
        )
    clouds = [valid_points(rows[list(chosen)].to_numpy()) for rows in groups.values()]
    return CloudSet(stack_clouds(clouds), names=np.array(list(groups)))


def _load_wide(
    path: Path, layout: Layout, key: int | None, points: list[list[int]], decimal: str | None
) -> CloudSet:
    """Load the specimens whose `points` each lie in the given columns."""
    chosen = tuple(column for point in points for column in point)
    frame = _table.read_frame(path, layout, chosen, decimal, as_text=True).dropna(subset=chosen[0])
    if not layout.names and _table.counts_rows(frame[chosen[0]]):
        raise ValueError(f"column {chosen[0]} counts the rows: pass by={chosen[0]}, and `dim`")
    others = [column for column in frame if column not in chosen and frame[column].fillna("").any()]
    key = min(others, key=layout.numeric.__contains__, default=None) if key is None else key
    clouds = frame[list(chosen)].to_numpy().reshape(len(frame), len(points), -1).copy()
    return CloudSet(clouds, names=None if key is None else frame[key].to_numpy(str))


def _named_wide_columns(names: list[str]) -> list[list[int]]:
    """Return the columns of each point, under names such as "x1" or "nose_x", in any order."""
    found = max((_group_by_point(names, pattern) for pattern in _WIDE_NAMES), key=len)
    points, x_columns = list(found.values()), find_axes(names)[0]
    # A long table may have x, y, z beside nx, ny, nz. R names a wide one x, y, x.1, y.1.
    is_long = any(point[0] in x_columns for point in points) and "1" not in found
    return points if len(points) > 1 and len(set(map(len, points))) == 1 and not is_long else []


def _group_by_point(names: list[str], pattern: str) -> dict[str, list[int]]:
    """Return the columns of each point that `pattern` finds in the names."""
    points: dict[str, dict[str, int]] = {}
    for column, name in enumerate(map(plain, names)):
        if match := re.fullmatch(pattern, name):
            points.setdefault(match["point"], {})[match["axis"]] = column
    # A name such as "sex" ends in an axis by chance, and has no partner.
    return {name: [axes[a] for a in sorted(axes)] for name, axes in points.items() if len(axes) > 1}


def _wide_columns(
    layout: Layout, key: int | None, columns: Columns | None, dim: int | None
) -> list[list[int]]:
    """Return the columns of each point, in a row that runs x, y, z, x, y, z and so on."""
    names = layout.names
    chosen = [i for i in layout.numeric if i != key and not (names and is_attribute(names[i]))]
    chosen = list(chosen_columns(columns, names, layout.width)) if columns else chosen
    if dim is None or len(chosen) % check_count(dim, "dim"):
        raise ValueError(
            f"its rows have {len(chosen)} coordinates. If each row is a specimen, pass a `dim` of "
            "2 or 3 that divides that number, or choose `columns`. If each is a point, pass `by`"
        )
    return np.reshape(chosen, (-1, dim)).tolist()
