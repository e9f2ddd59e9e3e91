"""ShapeNet-Part in its two text layouts."""

import json
import re
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree

from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import PathLike, RandomState, as_path
from pointcloud_manifold.datasets._cloud_set import CloudSet, check_split
from pointcloud_manifold.datasets._resample import check_n_points
from pointcloud_manifold.datasets.benchmarks._stored import stored_labels
from pointcloud_manifold.datasets.io._checks import naming
from pointcloud_manifold.datasets.io._collect import Collector
from pointcloud_manifold.datasets.io._meshes import parse_rows

_SPLITS = ("train", "val", "test")
#: The categories in their usual order, and how many parts each has.
_PARTS = {
    **{"airplane": 4, "bag": 2, "cap": 2, "car": 4, "chair": 4, "earphone": 3, "guitar": 3},
    **{"knife": 2, "lamp": 4, "laptop": 2, "motorbike": 6, "mug": 2, "pistol": 3, "rocket": 3},
    **{"skateboard": 3, "table": 3},
}
_FIRST_PARTS = np.cumsum([0, *_PARTS.values()])


def load_shapenet_part(
    folder: PathLike,
    split: str | None = None,
    *,
    n_points: int = 2048,
    normalize: str | None = "sphere",
    even: bool = False,
    random_state: RandomState = None,
) -> CloudSet:
    r"""Load ShapeNet-Part, with or without normals, from its text files.

    Parameters
    ----------
    folder : path
        It holds ``synsetoffset2category.txt``, ``train_test_split`` and a folder for each category.
    split : {"train", "val", "test"}, optional
        By default, every split that has a list.
    n_points : int, default=2048
        A smaller cloud gains points as in :func:`resample`, each of its nearest point's part.
    normalize, even, random_state
        As in :func:`load_folder`. The defaults are those of Katageri et al.

    Returns
    -------
    CloudSet
        y up. In both layouts `labels` run from 0 to 15 and `parts` from 0 to 49.

    See Also
    --------
    load_hdf5 : The same set as HDF5 files.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> from pointcloud_manifold.datasets import load_shapenet_part
    >>> files = {
    ...     "synsetoffset2category.txt": "Bag 02773838\n",
    ...     "train_test_split/shuffled_val_file_list.json": '["shape_data/02773838/a"]',
    ...     "02773838/a.txt": "0 0 0 0 1 0 4\n1 0 0 0 1 0 4\n0 1 0 0 1 0 5\n",
    ... }
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for name, text in files.items():
    ...         Path(folder, name).parent.mkdir(exist_ok=True)
    ...         _ = Path(folder, name).write_text(text)
    ...     data = load_shapenet_part(folder, "val", n_points=3)
    >>> data.class_names[data.labels[0]], sorted(data.parts[0].tolist())
    ('bag', [4, 4, 5])
    """
    check_split(split, _SPLITS)
    folder = as_path(folder, "folder")
    collector = Collector(check_n_points(n_points), normalize, even, random_state)
    categories = _read_categories(folder / "synsetoffset2category.txt")
    lists = {s: folder / "train_test_split" / f"shuffled_{s}_file_list.json" for s in _SPLITS}
    # A category whose line has been taken out is left out, as in the set's usual readers.
    entries = [
        (name, *entry)
        for name in ([split] if split else [s for s in _SPLITS if lists[s].exists()])
        for entry in _read_list(lists[name])
        if entry[0] in categories
    ]
    if not entries:
        raise ValueError(f"{folder}: expected lists in train_test_split that name shapes, got none")
    parts, files = [], []
    with progress("Reading files", len(entries)) as bar:
        for _, synset, shape in bar.each(entries):
            path, points, labels = _read_shape(folder / synset, shape, categories[synset])
            files.append(path.relative_to(folder).as_posix())
            with naming(path):
                cloud = collector.add(f"{synset}/{shape}", len(entries), points, np.empty((0, 3)))
            parts.append(labels[KDTree(points).query(cloud)[1]].astype(np.int8))
    return CloudSet(
        np.stack(collector.clouds),
        np.array([categories[synset] for _, synset, _ in entries], np.int64),
        tuple(_PARTS),
        up_axis=1,
        split=np.array([name for name, _, _ in entries]),
        parts=np.array(parts, np.int64),
        files=np.array(files),
    )


def _read_categories(path: Path) -> dict[str, int]:
    """Return the label of each synset."""
    rows = re.findall(r"(\S+)[ \t]+(\S+)", path.read_text("utf-8-sig").lower())
    if unknown := [name for name, _ in rows if name not in _PARTS]:
        raise ValueError(f"{path}: expected ShapeNet-Part's 16 categories, got {unknown[0]!r}")
    return {synset: list(_PARTS).index(name) for name, synset in rows}


def _read_list(path: Path) -> list[tuple[str, str]]:
    with naming(path):
        entries, shapes = json.loads(path.read_bytes()), []
        for entry in entries if isinstance(entries, list) else [entries]:
            if not (match := re.fullmatch(r"shape_data/(\w+)/([\w-]+)", str(entry))):
                raise ValueError(f"expected entries shape_data/<synset>/<id>, got {entry!r:.80}")
            shapes.append((match[1], match[2]))
        return shapes


def _read_shape(folder: Path, shape: str, label: int) -> tuple[Path, np.ndarray, np.ndarray]:
    """Return a shape's file, its points and their parts, numbered through all categories."""
    first, stop = _FIRST_PARTS[label : label + 2]
    if (folder / "points").is_dir():
        path, source = folder / "points" / f"{shape}.pts", folder / "points_label" / f"{shape}.seg"
        points, parts, shift = _read(path, 3), _read(source, 1), first - 1
    else:
        path = source = folder / f"{shape}.txt"
        rows = _read(path, 7)
        points, parts, shift = rows[:, :3], rows[:, 6], 0
    with naming(source):
        parts = stored_labels(parts.ravel(), "parts") + shift
        if len(parts) != len(points):
            raise ValueError(f"expected a part for each of {len(points)} points, got {len(parts)}")
        if (stray := (parts < first) | (parts >= stop)).any():
            low, high, found = first - shift, stop - 1 - shift, parts[stray][0] - shift
            raise ValueError(f"expected parts {low} to {high}, got {found}")
    return path, points, parts


def _read(path: Path, width: int) -> np.ndarray:
    with naming(path):
        rows = parse_rows(path.read_bytes().splitlines(), width)
        if not len(rows) or not np.isfinite(rows).all():
            raise ValueError("it is empty, or holds NaN or infinity")
        return rows
