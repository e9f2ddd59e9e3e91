"""Bring the clouds and meshes of many files to one size, in one array."""

import hashlib
import os

import numpy as np

from pointcloud_manifold._validation import RandomState, as_generator, check_choice, check_flag
from pointcloud_manifold.datasets._limits import check_n_points, check_result
from pointcloud_manifold.datasets._mesh import sample_mesh
from pointcloud_manifold.datasets._normalize import METHODS, normalize
from pointcloud_manifold.datasets._resample import CANDIDATES_PER_POINT, distinct, resample


class Collector:
    """Samples and normalizes one file at a time, so that only the result stays in memory."""

    def __init__(
        self, n_points: int, method: str | None, even: bool, random_state: RandomState
    ) -> None:
        self._n_points, self._even = check_n_points(n_points, minimum=2), check_flag(even, "even")
        self._method = None if method is None else check_choice(method, "normalize", METHODS)
        self._seed = int(as_generator(random_state).integers(2**63))
        self._names: list[str] = []
        self.points = np.empty((0, 0, 0), np.float32 if method else np.float64)

    def add(
        self, name: str, total: int, points: np.ndarray, triangles: np.ndarray | None = None
    ) -> np.ndarray:
        """Add one of `total` files, and return its sample in the file's own coordinates."""
        dim = points.shape[1]
        if not self._names:
            shape = check_result((total, self._n_points, dim), self.points.itemsize)
            self.points = np.empty(shape, self.points.dtype)
        elif dim != (expected := self.points.shape[2]):
            raise ValueError(
                f"it has {dim} coordinates, expected {expected} as {self._names[0]} has"
            )
        digest = hashlib.sha256(os.fsencode(name)).digest()
        rng = np.random.default_rng([self._seed, int.from_bytes(digest[:8], "little")])
        if triangles is not None and len(triangles):
            cloud = sample_mesh(
                points, triangles, self._n_points, even=self._even, random_state=rng
            )
        else:
            cloud = self._sample_cloud(points, rng)
        self.points[len(self._names)] = normalize(cloud, self._method) if self._method else cloud
        self._names.append(name)
        return cloud

    def _sample_cloud(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return distinct points in random order, so that any leading part is a fair sample."""
        wanted = self._n_points * (CANDIDATES_PER_POINT if self._even else 1)
        drawn = distinct(points[rng.choice(len(points), min(wanted, len(points)), replace=False)])
        if len(drawn) < self._n_points and wanted < len(points):
            drawn = rng.permutation(distinct(points))[:wanted]
        if len(drawn) < 2:
            raise ValueError("expected at least two distinct points, got one")
        if len(drawn) == self._n_points:
            return drawn
        return rng.permutation(resample(drawn, self._n_points, rng))
