"""A folder of files as one set."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import PathLike, RandomState, as_path
from pointcloud_manifold.datasets._cloud_set import CloudSet, as_objects, check_split, stack_clouds
from pointcloud_manifold.datasets.io._checks import naming
from pointcloud_manifold.datasets.io._collect import Collector
from pointcloud_manifold.datasets.io._columns import Columns
from pointcloud_manifold.datasets.io._read import (
    ARRAYS,
    READERS,
    as_mesh,
    check_options,
    read_geometry,
)

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
#: Files that lie beside shapes and hold none. Any other file that cannot be read is an error,
#: since skipping it might silently drop a shape or a whole class.
_NOT_SHAPES = (
    *("", ".png", ".jpg", ".jpeg", ".gif", ".bmp", ".tif", ".tiff", ".tga", ".webp", ".svg"),
    *(".mtl", ".prj", ".seg", ".labels", ".mp4", ".md", ".rst", ".pdf", ".html", ".doc", ".docx"),
    *(".xls", ".xlsx", ".json", ".xml", ".yaml", ".yml", ".toml", ".ini", ".log", ".db", ".bak"),
    *(".py", ".pyc", ".ipynb", ".m", ".r", ".sh"),
)
_NOTES = ("readme", "license", "licence", "copying")


def load_folder(
    folder: PathLike,
    n_points: int | None = 1024,
    *,
    split: str | None = None,
    pattern: str | None = None,
    normalize: str | None = "auto",
    even: bool = True,
    up_axis: int | None = None,
    columns: Columns | None = None,
    decimal: str | None = None,
    sep: str | None = None,
    key: str | None = None,
    random_state: RandomState = None,
) -> CloudSet:
    """Load all the clouds and meshes in a folder, whatever their formats and sizes, as one set.

    Meshes are sampled by area. Clouds keep `n_points` of their distinct points, or gain points as
    in :func:`resample`. Subfolders named train, val or test give the split. Of the others, the
    outermost in which the files differ gives the class. Hidden files, READMEs, licences, images and
    the like are skipped. Any other file that cannot be read is an error.

    Parameters
    ----------
    folder : path
    n_points : int or None, default=1024
        None keeps each shape whole: all its points in their order, and its triangles.
    split : {"train", "val", "test"}, optional
        Load only this split. Its clouds and labels are those that it has in the whole set.
    pattern : str, optional
        Load only the files whose paths end like this, such as ``"*.ply"`` or ``"chair/*"``.
    normalize : {"auto", "sphere", "diameter"} or None, default="auto"
        As in :func:`normalize`. None keeps the files' coordinates. "auto" is "sphere" for sampled
        shapes, and None for whole ones.
    even : bool, default=True
        Spread the points evenly, or else draw them at random.
    up_axis : int, optional
        The coordinate that points up, which is only recorded.
    columns, decimal, sep, key : optional
        As in :func:`read_cloud`, for those files whose format has them.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        A cloud's points depend only on this, its file, and its path within the folder.

    Returns
    -------
    CloudSet
        Ordered by path, with numbers in numerical order. Normalized points are in float32,
        and others in float64. `files` are relative to `folder`.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> from pointcloud_manifold.datasets import load_folder
    >>> from pointcloud_manifold.datasets import make_shape, write_cloud
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for kind, name, size in [("cone", "a.ply", 300), ("box", "b.csv", 50)]:
    ...         Path(folder, kind).mkdir()
    ...         write_cloud(Path(folder, kind, name), make_shape(kind, size, random_state=0))
    ...     data = load_folder(folder, 64, random_state=0)
    >>> data.points.shape, data.class_names, data.files.tolist()
    ((2, 64, 3), ('box', 'cone'), ['box/b.csv', 'cone/a.ply'])
    """
    options = check_options(columns=columns, decimal=decimal, sep=sep, key=key)
    if normalize == "auto":
        normalize = None if n_points is None else "sphere"
    collector = Collector(n_points, normalize, even, random_state)
    with naming(folder := as_path(folder, "folder")):
        files = _find(folder, pattern)
        splits = _of_all(files, [_split_of(file) for file in files], "train, val or test folder")
        classes = _of_all(files, _classes_of(files), "class folder")
        check_split(split, splits or ())
    rows = [i for i in range(len(files)) if not splits or split in (None, splits[i])]
    with progress("Reading files", len(rows)) as bar:
        for row in bar.each(rows):
            with naming(path := folder / files[row]):
                points, triangles = as_mesh(read_geometry(path, **options))
                if points.shape[1] > 3 and columns is None and path.suffix.lower() in ARRAYS:
                    raise ValueError(
                        f"its {points.shape[1]} columns may be coordinates, colours or normals: "
                        f"pass columns=(0, 1, 2), or columns=range({points.shape[1]}) for all"
                    )
                collector.add(str(files[row]), len(rows), points, triangles)
    names, labels = np.unique(classes or [], return_inverse=True)
    return CloudSet(
        stack_clouds(collector.clouds),
        labels[rows].astype(np.int64) if classes else None,
        tuple(names.tolist()) or None,
        up_axis,
        np.array(splits)[rows] if splits else None,
        files=np.array([str(files[row]) for row in rows]),
        triangles=as_objects(collector.triangles) if any(map(len, collector.triangles)) else None,
    )


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the visible files. Links are followed, unless they lead to a folder `above`."""
    if (real := folder.resolve()) in above:
        return
    for path in folder.iterdir():
        if not path.name.startswith((".", "__MACOSX")):
            yield from _walk(path, (*above, real)) if path.is_dir() else [path]


def _find(folder: Path, pattern: str | None) -> list[PurePosixPath]:
    if pattern is not None and not (isinstance(pattern, str) and pattern):
        raise ValueError(f"pattern must be a string such as '*.ply', got {pattern!r}")
    files = []
    for path in _walk(folder):
        file = PurePosixPath(path.relative_to(folder).as_posix())
        if pattern is not None and not PurePosixPath(str(file).lower()).match(pattern.lower()):
            continue
        if file.stem.lower() in _NOTES:
            continue
        if file.suffix.lower() in READERS:
            files.append(file)
        # 3D Slicer saves its landmarks as ".mrk.json".
        elif file.suffix.lower() not in _NOT_SHAPES or file.name.endswith(".mrk.json"):
            raise ValueError(
                f"{file} is in a format that is not read: convert it, or leave it out with a "
                "`pattern` such as '*.ply'"
            )
    if not files:
        expected = f"match {pattern!r}" if pattern else f"end in {', '.join(READERS)}"
        raise ValueError(f"expected clouds or meshes that {expected}, found none")
    return sorted(files, key=_in_numerical_order)


def _in_numerical_order(file: PurePosixPath) -> tuple[list[str], str]:
    return [re.sub(r"\d+", lambda m: m[0].zfill(32), part) for part in file.parts], str(file)


def _split_of(file: PurePosixPath) -> str | None:
    return next((_SPLITS[p.lower()] for p in file.parent.parts if p.lower() in _SPLITS), None)


def _classes_of(files: Sequence[PurePosixPath]) -> list[str | None]:
    """Return each file's outermost folder, ignoring splits and folders that hold every file."""
    chains = [[part for part in file.parent.parts if part.lower() not in _SPLITS] for file in files]
    while all(len(chain) > 1 and chain[0] == chains[0][0] for chain in chains):
        chains = [chain[1:] for chain in chains]
    return [chain[0] if chain else None for chain in chains]


def _of_all(files: Sequence[PurePosixPath], values: list[str | None], what: str) -> list[str]:
    """Return the values if every file has one, and none if no file has."""
    known = [value for value in values if value is not None]
    if 0 < len(known) < len(values):
        raise ValueError(
            f"{files[values.index(None)]} lies in no {what}, whereas "
            f"{files[values.index(known[0])]} does: move it, or leave it out with `pattern`"
        )
    return known
