"""Points on the surface of a mesh."""

from typing import Any

import numpy as np
import trimesh

from pointcloud_manifold._validation import (
    RandomState,
    as_generator,
    as_tensor,
    as_triangles,
    check_flag,
)
from pointcloud_manifold.datasets._resample import check_n_points
from pointcloud_manifold.ops.neighbors.sampling import CANDIDATES_PER_POINT, eliminate_samples
from pointcloud_manifold.ops.runtime.chunks import chunks


def sample_mesh(
    vertices: Any,
    triangles: Any,
    n_points: int,
    *,
    even: bool = True,
    random_state: RandomState = None,
) -> np.ndarray:
    """Draw points from a triangle mesh, uniformly by area.

    Parameters
    ----------
    vertices : array-like of shape (n, 3) or (n, 2)
    triangles : array-like of int, shape (m, 3)
        Rows of `vertices`. Triangles may have no area.
    n_points : int
        At most ten million.
    even : bool, default=True
        Draw five times as many, and drop the most crowded until `n_points` remain, as Lee et al.
        do for their synthetic shapes. Otherwise the points are independent.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

    Returns
    -------
    ndarray of float64, shape (n_points, D)
        In the mesh's own coordinates, and in random order.

    References
    ----------
    Yuksel, "Sample Elimination for Generating Poisson Disk Sample Sets".

    Examples
    --------
    >>> import numpy as np
    >>> from pointcloud_manifold.datasets import sample_mesh
    >>> sample_mesh(np.eye(3), [[0, 1, 2]], 4, random_state=0).sum(1).round(12).tolist()
    [1.0, 1.0, 1.0, 1.0]
    """
    n_points, rng = check_n_points(n_points), as_generator(random_state)
    even = check_flag(even, "even")
    points = as_tensor(vertices, "vertices").detach().cpu().double().numpy()
    if points.ndim != 2 or points.shape[1] not in (2, 3):
        raise ValueError(f"vertices must have shape (n, 3) or (n, 2), got {points.shape}")
    dim, faces = points.shape[1], as_triangles(triangles, len(points))
    # Near the origin, the areas of a mesh in map coordinates lose no digits.
    origin = points[faces[0, 0]]
    size = np.abs(points - origin).max(1)[faces].max() or 1.0
    unit = np.pad((points - origin) / size, [(0, 0), (0, 3 - dim)])
    mesh = trimesh.Trimesh(unit, faces, process=False)
    if not mesh.area > 0:
        raise ValueError(f"the mesh has no area: all its {len(faces):,} triangles are degenerate")
    samples = np.empty((n_points * (CANDIDATES_PER_POINT if even else 1), 3))
    for chunk in chunks(len(samples), 3):
        count, seed = len(samples[chunk]), int(rng.integers(2**63))
        samples[chunk] = trimesh.sample.sample_surface(mesh, count, seed=seed)[0]
    if even:
        samples = samples[eliminate_samples(samples, n_points)]
    return samples[:, :dim] * size + origin
