"""Benchmarks that come as HDF5 files: ModelNet, ShapeNet and ScanObjectNN."""

import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import PathLike, as_path, check_choice
from pointcloud_manifold.datasets._cloud_set import CloudSet, check_split
from pointcloud_manifold.datasets.benchmarks._stored import (
    concatenate,
    stored_labels,
    stored_points,
)
from pointcloud_manifold.datasets.io._checks import check_promise, naming

_SHARD = re.compile(r"(?:ply_data_)?(train|val|test)(\d+)\.h5")
_SPLITS = ("train", "val", "test")
_SCAN_VARIANTS = {"OBJ_BG": "", "PB_T50_RS": "_augmentedrot_scale75"}
_SCAN_CLASSES = (
    *("bag", "bin", "box", "cabinet", "chair", "desk", "display", "door"),
    *("shelf", "table", "bed", "pillow", "sink", "sofa", "toilet"),
)


def load_hdf5(folder: PathLike, split: str | None = None) -> CloudSet:
    """Load ModelNet or ShapeNet from its usual HDF5 shards.

    Parameters
    ----------
    folder : path
        ``modelnet40_ply_hdf5_2048``, with files ``ply_data_train0.h5`` and so on, or one of
        ``modelnet10_hdf5_2048``, ``modelnet40_hdf5_2048``, ``shapenetcorev2_hdf5_2048`` and
        ``shapenetpart_hdf5_2048``, with files ``train0.h5`` and so on.
    split : {"train", "val", "test"}, optional
        Load only this split. Only ShapeNet has "val".

    Returns
    -------
    CloudSet
        The points as stored, y up. ShapeNet-Part has `parts` from 0 to 49, which are stored as
        ``seg`` or ``pid``.

    Examples
    --------
    >>> import h5py
    >>> import numpy as np
    >>> import tempfile
    >>> from pointcloud_manifold.datasets import load_hdf5
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with h5py.File(f"{folder}/train0.h5", "w") as file:
    ...         file.update(data=np.ones((2, 2048, 3)), label=[[7], [3]])
    ...     data = load_hdf5(folder, "train")
    >>> data.points.shape, data.labels.tolist(), data.up_axis
    ((2, 2048, 3), [7, 3], 1)
    """
    folder = as_path(folder, "folder")
    matches = filter(None, (_SHARD.fullmatch(path.name) for path in folder.iterdir()))
    shards = sorted((_SPLITS.index(m[1]), int(m[2]), folder / m[0]) for m in matches)
    with naming(folder):
        if not shards:
            raise ValueError("expected files such as train0.h5 or ply_data_train0.h5, found none")
        check_split(split, (_SPLITS[shard[0]] for shard in shards))
        chosen = [shard for shard in shards if split in (None, _SPLITS[shard[0]])]
        for index, name in enumerate(_SPLITS):
            numbers = [number for i, number, _ in chosen if i == index]
            if numbers != list(range(len(numbers))):
                raise ValueError(f"expected {name} files numbered from 0 on, got {numbers}")
        data = concatenate(
            [(path, _load(path, _SPLITS[i], ("seg", "pid"))) for i, _, path in chosen]
        )
        return dataclasses.replace(data, class_names=_class_names([s[2] for s in shards]))


def load_scanobjectnn(
    folder: PathLike, split: str | None = None, *, variant: str = "OBJ_BG"
) -> CloudSet:
    """Load the main split of ScanObjectNN.

    Parameters
    ----------
    folder : path
        ``main_split``, or the folder that holds it.
    split : {"train", "test"}, optional
        Load only this split.
    variant : {"OBJ_BG", "PB_T50_RS"}
        The objects with their background, or their shifted, turned and scaled versions.

    Returns
    -------
    CloudSet
        The points as stored, which are not normalized; y up. `parts` is 0 on the background and 1
        on the object.

    References
    ----------
    Uy, Pham, Hua, Nguyen and Yeung, "Revisiting Point Cloud Classification: A New Benchmark
    Dataset and Classification Model on Real-World Data".

    Examples
    --------
    >>> import h5py
    >>> import numpy as np
    >>> import tempfile
    >>> from pointcloud_manifold.datasets import load_scanobjectnn
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     with h5py.File(f"{folder}/test_objectdataset.h5", "w") as file:
    ...         file.update(data=np.ones((1, 4, 3)), label=[4], mask=[[-1, 0, 2, -1]])
    ...     data = load_scanobjectnn(folder, "test")
    >>> data.class_names[data.labels[0]], data.parts.tolist()
    ('chair', [[0, 1, 1, 0]])
    """
    suffix = _SCAN_VARIANTS[check_choice(variant, "variant", _SCAN_VARIANTS)]
    prefixes, folder = {"train": "training", "test": "test"}, as_path(folder, "folder")
    check_split(split, prefixes)
    folder = folder / "main_split" if (folder / "main_split").is_dir() else folder
    paths = {s: folder / f"{prefix}_objectdataset{suffix}.h5" for s, prefix in prefixes.items()}
    data = concatenate(
        [(p, _load(p, s, ("mask",))) for s, p in paths.items() if split in (None, s)]
    )
    parts = None if data.parts is None else (data.parts != -1).astype(np.int64)
    with naming(folder):
        return dataclasses.replace(data, class_names=_SCAN_CLASSES, parts=parts)


def _load(path: Path, split: str, parts_keys: tuple[str, ...]) -> CloudSet:
    with _opened(path) as file:
        points = stored_points(_read(file, "data"), "data")
        parts = next((stored_labels(_read(file, k), k) for k in parts_keys if k in file), None)
        return CloudSet(points, _labels(file), None, 1, np.repeat(split, len(points)), parts)


def _labels(file: h5py.File) -> np.ndarray:
    return stored_labels(_read(file, "label"), "label").ravel()


def _class_names(shards: list[Path]) -> tuple[str, ...] | None:
    """Return the names listed for the folder, or those given to the rows of its shards."""
    if (listing := shards[0].with_name("shape_names.txt")).exists():
        with naming(listing):
            return tuple(listing.read_text("utf-8-sig").split())
    pairs: set[tuple[int, str]] = set()
    for shard in shards:
        if (listing := shard.with_name(f"{shard.stem}_id2name.json")).exists():
            with _opened(shard) as file, naming(listing):
                labels, rows = _labels(file).tolist(), json.loads(listing.read_bytes())
                check_promise(len(labels), len(rows), "names")
                pairs.update(zip(labels, rows, strict=True))
    if len(names := dict(pairs)) < len(pairs):
        raise ValueError("the id2name.json files give one label several names")
    # A label that no shard uses is named by its number.
    return tuple(names.get(i, str(i)) for i in range(max(names, default=-1) + 1)) or None


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[h5py.File]:
    with naming(path), path.open("rb") as stream:
        try:
            with h5py.File(stream, "r") as file:
                yield file
        except (OSError, KeyError, RuntimeError) as error:
            raise ValueError(f"it is cut short, damaged or not HDF5 ({error})") from error


def _read(file: h5py.File, key: str) -> np.ndarray:
    """Read an array that this file stores in full. HDF5 would fill in missing values silently."""
    link = file.get(key, getlink=True)
    if link is None:
        raise ValueError(f"expected an array named {key!r}, got {list(file)}")
    array = file[key] if isinstance(link, h5py.HardLink) else None
    if not isinstance(array, h5py.Dataset) or array.is_virtual or array.external or not array.shape:
        raise ValueError(f"{key!r} must be an array stored in this file; links are not followed")
    if array.chunks is None:
        check_promise(array.nbytes, array.id.get_storage_size(), f"bytes of {key!r}")
    else:
        chunks = math.prod(-(-n // c) for n, c in zip(array.shape, array.chunks, strict=True))
        check_promise(chunks, array.id.get_num_chunks(), f"chunks of {key!r}")
    check_size(array.size, f"numbers in {key!r}")
    return array[()]
