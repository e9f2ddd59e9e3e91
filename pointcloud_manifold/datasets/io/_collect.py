"""Sample and normalize the clouds and meshes of many files."""

import hashlib
import os

import numpy as np

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import RandomState, as_generator, check_choice, check_flag
from pointcloud_manifold.datasets._mesh import sample_mesh
from pointcloud_manifold.datasets._normalize import METHODS, normalize
from pointcloud_manifold.datasets._resample import (
    CANDIDATES_PER_POINT,
    check_n_points,
    distinct,
    resample,
)


class Collector:
    """Samples and normalizes one file at a time, so that only the result stays in memory.

    If `n_points` is None, shapes are kept whole, and their `triangles` are collected too.
    """

    def __init__(
        self, n_points: int | None, method: str | None, even: bool, random_state: RandomState
    ) -> None:
        self._n_points = n_points if n_points is None else check_n_points(n_points, minimum=2)
        self._method = None if method is None else check_choice(method, "normalize", METHODS)
        self._even = check_flag(even, "even")
        self._seed = int(as_generator(random_state).integers(2**63))
        self.clouds: list[np.ndarray] = []
        self.triangles: list[np.ndarray] = []

    def add(self, name: str, total: int, points: np.ndarray, triangles: np.ndarray) -> np.ndarray:
        """Add one of `total` files, and return its sample in the file's own coordinates."""
        dim = points.shape[1]
        if self.clouds and dim != (expected := self.clouds[0].shape[1]):
            raise ValueError(f"it has {dim} coordinates, but the files before it have {expected}")
        if self._n_points is None:
            self.triangles.append(triangles)
        else:
            check_size(total * self._n_points * dim, "coordinates in the set")
            points = self._sample(name, points, triangles, self._n_points)
        self.clouds.append(
            normalize(points, self._method).astype(np.float32) if self._method else points
        )
        return points

    def _sample(
        self, name: str, points: np.ndarray, triangles: np.ndarray, count: int
    ) -> np.ndarray:
        """Return distinct points in random order, so that any leading part is a fair sample."""
        # A seed from the name makes the sample independent of which other files are loaded.
        digest = hashlib.sha256(os.fsencode(name)).digest()
        rng = np.random.default_rng([self._seed, int.from_bytes(digest[:8], "little")])
        if len(triangles):
            return sample_mesh(points, triangles, count, even=self._even, random_state=rng)
        wanted = count * (CANDIDATES_PER_POINT if self._even else 1)
        drawn = distinct(points[rng.choice(len(points), min(wanted, len(points)), replace=False)])
        if len(drawn) < count and wanted < len(points):
            drawn = rng.permutation(distinct(points))[:wanted]
        if len(drawn) < 2:
            raise ValueError("expected at least two distinct points, got one")
        return drawn if len(drawn) == count else rng.permutation(resample(drawn, count, rng))
