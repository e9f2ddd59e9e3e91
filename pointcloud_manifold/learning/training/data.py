"""Turn a source of clouds into checked batches of one size."""

import copy
import hashlib
import statistics
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold._units import check_alike
from pointcloud_manifold.learning.clouds import check_no_data_point, estimate_radius
from pointcloud_manifold.learning.labels import as_classes, as_labels
from pointcloud_manifold.learning.sources import CloudSource, Items, Request

#: The statistics of a data set come from a sample of at most this many clouds, and numbers.
_SAMPLE_CLOUDS, _SAMPLE_ENTRIES = 1024, 2**23
#: The typical size of its clouds comes from this many.
_PROBE_CLOUDS = 64


class Batch(NamedTuple):
    """The clouds ``(B, n_points, D)`` in some `rows`, and their points' `parts` or None."""

    rows: Tensor
    clouds: Tensor
    parts: Any


class CheckedClouds:
    """Clouds to train or validate on, each with `n_points` points.

    Clouds in memory are all checked at once, and others when they are first read.

    Attributes
    ----------
    n_points, dim : int
    classes : Tensor of shape (len(self),), or None
        The index of each cloud's class. Those of a Dataset's items are entered as they are read.
    """

    def __init__(self, source: CloudSource, n_points: int | None) -> None:
        self.source = source
        self.classes: Tensor | None = None
        self._class_of: dict[Any, int] | None = None
        answers = list(source.read_rows(self._some_rows(_PROBE_CLOUDS)))
        probe = [cloud for items in answers for cloud in items.clouds]
        self._has_labels = answers[0].labels[0] is not None
        self.n_points = n_points or statistics.median_low(map(len, probe))
        self._first_shape, self._dtype = probe[0].shape, probe[0].dtype
        self.dim, self._radius = self._first_shape[1], estimate_radius(probe)
        self._widths = np.full(len(source), np.nan)  # NaN until a cloud has been checked.
        self._narrowest, self._widest = np.inf, -np.inf
        if source.in_memory:
            for _ in self._read_rows(np.arange(len(source))):
                pass

    def __len__(self) -> int:
        return len(self.source)

    def set_labels(self, labels: Any, name: str, at_least: int) -> None:
        """Take the classes from the argument `name`, or if it is None, from the items."""
        if labels is None and self._has_labels:
            self.classes, self._class_of = torch.full((len(self),), -1), {}
        else:
            self.classes = torch.from_numpy(as_classes(labels, name, len(self), at_least)[1])

    def subset(self, rows: np.ndarray) -> Self:
        """Return the clouds in these `rows`."""
        part = copy.copy(self)
        part.source, part._widths = self.source.subset(rows), self._widths[rows]
        part.classes = None if self.classes is None else self.classes[rows]
        part._class_of = copy.copy(self._class_of)
        return part

    def batches(self, requests: Iterable[Request]) -> Iterator[Batch]:
        """Yield the batch of each request."""
        for items in self.source.read(requests):
            self._check(items)
            self._check_units(items.request.rows)
            yield self._stack(items)

    def sample(self, *, whole: bool) -> Tensor:
        """Return the clouds that stand for all in statistics: all of them, if they are few."""
        rows = np.arange(len(self)) if whole else self._sample_rows()
        sample = torch.cat([self._stack(items).clouds for items in self._read_rows(rows)])
        if self._class_of is not None:
            as_classes(list(self._class_of), "the items' labels", len(self._class_of), at_least=2)
        return sample

    def fingerprint(self, *, whole: bool) -> str:
        """Return text that tells these clouds from others. Of those on disk, it reads a sample."""
        first, again = (next(self.source.read_rows([0])).clouds[0] for _ in range(2))
        if not np.array_equal(first, again):  # The Dataset has a generator of its own.
            return f"{len(self)} random clouds in {self.dim} dimensions"
        rows = np.arange(len(self)) if whole or self.source.in_memory else self._sample_rows()
        state = hashlib.sha256()
        for items in self._read_rows(rows):
            for cloud in items.clouds:
                state.update(np.ascontiguousarray(cloud).data)
            if self._class_of is not None or self.source.parts_are_in_items:
                state.update(repr([np.ravel(x).tolist() for x in items.labels]).encode())
        shape = (len(self), *self._first_shape)
        return f"{shape} of torch.{self._dtype} with digest {state.hexdigest()[:16]}"

    def _sample_rows(self) -> np.ndarray:
        that_fit = max(_PROBE_CLOUDS, _SAMPLE_ENTRIES // (self.n_points * self.dim))
        return self._some_rows(min(_SAMPLE_CLOUDS, that_fit))

    def _some_rows(self, count: int) -> np.ndarray:
        """Return up to `count` rows in rising order, always the same ones."""
        rows = np.random.default_rng(0).choice(len(self), min(count, len(self)), replace=False)
        return np.sort(rows)

    def _read_rows(self, rows: np.ndarray) -> Iterator[Items]:
        """Yield checked items. Their units are compared at the end, when all are known."""
        with progress(f"Reading {self.source.name}", len(rows)) as bar:
            for items in self.source.read_rows(rows):
                self._check(items)
                yield items
                bar.update(len(items.clouds))
        self._check_units(rows)

    def _check(self, items: Items) -> None:
        """Check the clouds that are new, and note their widths and classes."""
        name = self.source.name
        for row, cloud, label in zip(items.request.rows, items.clouds, items.labels, strict=True):
            index = self.source.index_of(row)
            if self._class_of is not None and self.classes is not None:
                label = as_labels(np.ravel(label), f"the label of {name}[{index}]", 1).item()
                self.classes[row] = self._class_of.setdefault(label, len(self._class_of))
            if not np.isnan(self._widths[row]):
                continue
            if cloud.shape[1] != self.dim:
                raise ValueError(
                    f"{name}[{index}] must have shape (n_points, {self.dim}) like the others, "
                    f"got {cloud.shape}"
                )
            check_no_data_point(cloud, name, index, self._radius)
            self._widths[row] = width = np.ptp(np.ascontiguousarray(cloud.T), axis=1).max()
            if width == 0:
                raise ValueError(
                    f"{name} must have distinct points, got all identical ones in {name}[{index}]"
                )

    def _check_units(self, rows: Any) -> None:
        """Refuse clouds that stand apart by their width, if those in `rows` set a new record."""
        new = self._widths[rows]
        if self._narrowest <= new.min() and new.max() <= self._widest:
            return
        known = np.flatnonzero(~np.isnan(self._widths))
        widths = self._widths[known]
        self._narrowest, self._widest = widths.min(), widths.max()
        name, index_of = self.source.name, self.source.index_of
        check_alike(widths, lambda position: f"{name}[{index_of(int(known[position]))}]")

    def _stack(self, items: Items) -> Batch:
        """Join the clouds, after drawing `n_points` from each that has another number."""
        rng = np.random.default_rng(items.request.seed)
        drawn = [_draw_rows(len(cloud), self.n_points, rng) for cloud in items.clouds]

        def stack(arrays: list[np.ndarray], dtype: Any = None) -> np.ndarray:
            return np.stack([x[rows] for x, rows in zip(arrays, drawn, strict=True)], dtype=dtype)

        clouds = torch.from_numpy(stack(items.clouds, self._dtype))
        parts = stack(items.labels) if self.source.has_parts else None
        return Batch(torch.tensor(items.request.rows), clouds, parts)


def _draw_rows(available: int, count: int, rng: np.random.Generator) -> np.ndarray | slice:
    """Return `count` random rows, of which none is repeated until all have been drawn."""
    if available == count:
        return slice(None)
    return np.resize(rng.choice(available, min(available, count), replace=False), count)
