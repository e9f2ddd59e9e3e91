"""Read an estimator's clouds a few at a time: from arrays, lists, files or a torch Dataset."""

import contextlib
import copy
import itertools
import mmap
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as torch_data

from pointcloud_manifold._validation import as_cloud
from pointcloud_manifold.datasets import CloudSet
from pointcloud_manifold.learning.labels import as_labels

#: Where a dict, or an object such as PyTorch Geometric's ``Data``, keeps its cloud, its label,
#: and the parts of its points.
_CLOUD_KEYS = ("points", "pos", "cloud", "pointcloud", "point_cloud", "xyz")
_LABEL_KEYS = ("label", "labels", "category", "y")
_PART_KEYS = ("parts", "seg", "y")
_READ_AT_A_TIME = 32
#: The settings of a user's DataLoader that say how its workers run.
_WORKER_OPTIONS = (
    "num_workers",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "timeout",
)


class Request(NamedTuple):
    """Which clouds to read, and the seed for a Dataset's random transforms."""

    rows: list[int]
    seed: int = 0


#: A request, and the indices by which the user's object knows its clouds.
type _Task = tuple[Request, list[int]]


class Items(NamedTuple):
    """The answer to a request: finite clouds ``(n_i, D)``, and their labels or Nones.

    If the source `has_parts`, each cloud's label is the array ``(n_i,)`` of its points' parts.
    """

    request: Request
    clouds: list[np.ndarray]
    labels: list[Any]


class CloudSource:
    """The argument `name` of an estimator's method, as a sequence of clouds.

    Attributes
    ----------
    batch_shape : tuple of int
        ``(len(self),)``, except for an array with another number of batch axes.
    in_memory : bool
        Whether it is cheap to read all the clouds.
    n_points : int or None
        The size of every cloud, if they are one array in memory.
    """

    n_points: int | None = None
    has_parts = parts_are_in_items = False

    def __init__(self, value: Any, name: str) -> None:
        self.name, self._workers, collate = name, {}, None
        if isinstance(value, torch_data.DataLoader):
            if value.num_workers:
                self._workers = {option: getattr(value, option) for option in _WORKER_OPTIONS}
            is_batched = value.batch_sampler is not None
            if is_batched and value.collate_fn is not torch_data.default_collate:
                collate = value.collate_fn
            value = _sampled_items(value, name)
        elif isinstance(value, CloudSet):
            value = value.points
        if isinstance(value, torch_data.IterableDataset | Iterator):
            raise ValueError(
                f"{name} must have a length and be read by index, got a stream of type "
                f"{type(value).__name__}: write it to a memory map or an HDF5 file first"
            )
        is_dataset = isinstance(value, torch_data.Dataset) or _is_sized_object(value)
        self.in_memory = not (is_dataset or _is_on_disk(value))
        if self.in_memory and not _is_ragged(value):
            array = as_cloud(value, name).detach().cpu()
            self.batch_shape, self.n_points = tuple(array.shape[:-2]), array.shape[-2]
            value = array.reshape(-1, *array.shape[-2:]).numpy()
        else:
            self.batch_shape = (len(value),)
        self._reader = _Reader(value, name, collate, is_dataset)
        self._reader.is_checked = self.n_points is not None
        self._rows = np.arange(len(value))
        self._loader: torch_data.DataLoader | None = None

    @classmethod
    def data_set(cls, value: Any, name: str) -> Self:
        """Return the source for an argument that must be one or more clouds along one axis."""
        source = value if isinstance(value, cls) else cls(value, name)
        if len(source.batch_shape) != 1 or not len(source):
            found = tuple(np.shape(value)) if source.in_memory else "none"
            raise ValueError(
                f"{name} must have shape (n_clouds, n_points, D) with at least one cloud, "
                f"got {found}"
            )
        return source

    def __len__(self) -> int:
        return len(self._rows)

    def set_parts(self, parts: Any) -> None:
        """Read each cloud with the parts of its points: from `parts`, or if None, from its item."""
        if parts is not None and len(parts) != len(self):
            raise ValueError(
                f"parts must have an entry for each of the {len(self)} clouds, got {len(parts)}"
            )
        self.has_parts = self._reader.has_parts = True
        self._reader.parts, self.parts_are_in_items = parts, parts is None

    def index_of(self, row: int) -> int:
        """Return the index by which the user knows the cloud in `row`."""
        return int(self._rows[row])

    def subset(self, rows: np.ndarray) -> Self:
        """Return a source of these `rows`, with workers of its own."""
        part = copy.copy(self)
        part._rows, part._loader, part.batch_shape = self._rows[rows], None, (len(rows),)
        return part

    def read(self, requests: Iterable[Request]) -> Iterator[Items]:
        """Answer the `requests` in order. Workers read ahead, and serve one call at a time."""
        tasks: Iterator[_Task] = (
            (request, self._rows[request.rows].tolist()) for request in requests
        )
        if _mapping(self._reader.items) and hasattr(mmap, "MADV_WILLNEED"):
            tasks = _fetch_ahead(self._reader.items, tasks)
        if not self._workers:
            return map(self._reader.__getitem__, tasks)
        if self._loader is None:
            self._tasks = _Tasks()
            self._loader = torch_data.DataLoader(
                self._reader,
                batch_size=None,
                sampler=self._tasks,
                collate_fn=_unchanged,
                generator=torch.Generator(),  # Else it draws from torch's global one.
                persistent_workers=True,
                **self._workers,
            )
        self._tasks.pending = tasks
        return iter(self._loader)

    def read_rows(self, rows: Iterable[int]) -> Iterator[Items]:
        """Read `rows` in order. The same call gives the same random transforms."""
        groups = enumerate(itertools.batched(map(int, rows), _READ_AT_A_TIME))
        return self.read(Request(list(group), seed) for seed, group in groups)

    def close(self) -> None:
        """Let any workers end."""
        self._loader = None


class _Reader(torch_data.Dataset):
    """Reads and converts the items of a request, in this process or in a worker."""

    #: Whether the items are one array of finite floats already.
    is_checked = False
    has_parts, parts = False, None

    def __init__(self, items: Any, name: str, collate: Any, is_dataset: bool) -> None:
        self.items, self._name, self._collate, self._is_dataset = items, name, collate, is_dataset

    def __getitem__(self, task: _Task) -> Items:
        request, indices = task
        with _seeded_globals(request.seed) if self._is_dataset else contextlib.nullcontext():
            pairs = [self._read(index) for index in indices]
        return Items(request, [cloud for cloud, _ in pairs], [label for _, label in pairs])

    def _read(self, index: int) -> tuple[np.ndarray, Any]:
        if self.is_checked and not self.has_parts:
            return self.items[index], None
        name, item = f"{self._name}[{index}]", self.items[index]
        cloud, label, parts = _split_item(self._collate([item]) if self._collate else item, name)
        cloud = as_cloud(cloud, name).detach().cpu()
        cloud = cloud.squeeze(0) if self._collate and cloud.ndim == 3 else cloud
        if cloud.ndim != 2:
            raise ValueError(f"{name} must be one cloud (n_points, D), got {tuple(cloud.shape)}")
        # A Dataset may hand out one buffer again and again.
        points = cloud.numpy().copy() if self._is_dataset else cloud.numpy()
        if self.has_parts:
            parts = parts if self.parts is None else self.parts[index]
            parts = parts[0] if self._collate and np.shape(parts) == (1, len(points)) else parts
            return points, as_labels(parts, f"the parts of {name}", len(points)).copy()
        return points, label.tolist() if isinstance(label, Tensor) else label


class _Tasks:
    """A DataLoader's sampler, whose tasks can be replaced while its workers stay alive."""

    pending: Iterator[Any]

    def __iter__(self) -> Iterator[Any]:
        return self.pending


def _unchanged(items: Any) -> Any:
    return items


def _split_item(item: Any, name: str) -> tuple[Any, Any, Any]:
    """Return the cloud in an item, what may be its label, and what may be its points' parts."""
    if isinstance(item, tuple | list) and item and np.ndim(item[0]) >= 2:
        return (item[0], item[1], item[-1]) if len(item) > 1 else (item[0], None, None)
    if isinstance(item, tuple | list) or hasattr(item, "__array__"):
        return item, None, None
    get = item.get if isinstance(item, Mapping) else lambda key: getattr(item, key, None)
    cloud, label, parts = (
        next((value for value in map(get, keys) if value is not None), None)
        for keys in (_CLOUD_KEYS, _LABEL_KEYS, _PART_KEYS)
    )
    if cloud is None:
        found = f"the keys {list(item)}" if isinstance(item, Mapping) else type(item).__name__
        raise ValueError(
            f"{name} must be a cloud, a tuple that begins with one, or a dict that has one under "
            f"one of {_CLOUD_KEYS}, got {found}"
        )
    return cloud, label, parts


def _sampled_items(loader: torch_data.DataLoader, name: str) -> torch_data.Dataset:
    """Return a DataLoader's Dataset, or the part of it that its sampler keeps to."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    if type(sampler) is torch_data.BatchSampler:
        sampler = sampler.sampler
    if isinstance(sampler, torch_data.SubsetRandomSampler):
        return torch_data.Subset(loader.dataset, np.asarray(sampler.indices).tolist())
    plain = torch_data.SequentialSampler | torch_data.RandomSampler | torch_data.DistributedSampler
    if isinstance(sampler, plain) or isinstance(loader.dataset, torch_data.IterableDataset):
        return loader.dataset
    raise ValueError(
        f"{name} is a DataLoader with a {type(sampler).__name__}, but the estimator draws its own "
        "batches: choose the clouds with a torch.utils.data.Subset instead"
    )


def _is_sized_object(value: Any) -> bool:
    """Whether `value` acts as a Dataset without deriving from it, as torch allows."""
    is_known = isinstance(value, list | tuple | str | bytes | Mapping)
    is_indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    return is_indexed and not is_known and not hasattr(value, "__array__")


def _is_on_disk(value: Any) -> bool:
    """Whether `value` is clouds in a memory map, or in a lazy array such as HDF5's or Zarr's."""
    if isinstance(value, Tensor) or len(getattr(value, "shape", ())) != 3:
        return False
    return not isinstance(value, np.ndarray) or bool(_mapping(value))


def _mapping(value: Any) -> Any:
    """Return the ``mmap`` of which `value` is a view, or None."""
    while isinstance(value, np.ndarray):
        value = value.base
    return value if isinstance(value, mmap.mmap) else None


def _fetch_ahead(clouds: np.ndarray, tasks: Iterator[_Task]) -> Iterator[_Task]:
    """Yield `tasks`, while the system loads the next one's pages of the memory map `clouds`.

    Without this advice, each cloud would wait for the disk, and bring a hundred others with it.
    """
    mapping, byte_bounds = _mapping(clouds), np.lib.array_utils.byte_bounds
    origin = byte_bounds(np.frombuffer(mapping, np.uint8))[0]

    def fetch(task: _Task) -> _Task:
        for index in task[1]:
            start, end = (address - origin for address in byte_bounds(clouds[index]))
            start -= start % mmap.PAGESIZE
            mapping.madvise(mmap.MADV_WILLNEED, start, end - start)
        return task

    pairs = itertools.pairwise(itertools.chain(map(fetch, tasks), [None]))
    return (task for task, _ in pairs if task)


def _is_ragged(value: Any) -> bool:
    """Whether `value` is a sequence of items that do not stack into one array."""
    if isinstance(value, list | tuple):
        try:
            value = np.asarray(value)
        except (TypeError, ValueError, RuntimeError):
            return True
    return getattr(value, "dtype", None) == np.dtype(object) and value.ndim == 1


@contextlib.contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Seed the generators that a Dataset's transforms draw from, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            random.seed(seed)
            np.random.seed(seed % 2**32)  # noqa: NPY002
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
