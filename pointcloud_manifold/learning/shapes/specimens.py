"""Check the shapes that an atlas is given, and sample them evenly."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy.sparse.csgraph import depth_first_order, minimum_spanning_tree
from scipy.spatial import KDTree
from sklearn.neighbors import kneighbors_graph
from torch import Tensor

from pointcloud_manifold import datasets
from pointcloud_manifold._validation import as_cloud, as_triangles
from pointcloud_manifold.learning.clouds import check_no_data_points
from pointcloud_manifold.ops.neighbors.sampling import CANDIDATES_PER_POINT, eliminate_samples

#: The default number of points in a sample, by the number of coordinates.
_DEFAULT_POINTS = {2: 300, 3: 1000}
#: A mesh first becomes a cloud with this many points for each of its sample, so that meshes and
#: clouds are thinned alike.
_MESH_OVERSAMPLING = 4
#: An outline is no longer than this many times the sum of its points' spacings.
_OUTLINE_LENGTH = 1.25
#: A step of this many spacings is long, and so is a detour of this many mean steps.
_LONG = 4.0
#: The fewest points that make a loop of their own, and no mere kink in an outline.
_LOOP_POINTS = 8
#: The next point along an outline is sought among this many nearest ones.
_NEIGHBORS = 10


@dataclass(frozen=True)
class Specimen:
    """One shape: a cloud, or a mesh if it has `triangles`. Errors call it by its `name`."""

    name: str
    points: np.ndarray
    triangles: np.ndarray | None = None

    def sample(self, n_points: int, seed: int) -> Tensor:
        """Return even points ``(n_points, D)``. They do not depend on the other specimens."""
        try:
            points, count = self.points, _MESH_OVERSAMPLING * n_points
            if self.triangles is not None:
                points = datasets.sample_mesh(
                    points, self.triangles, count, even=False, random_state=seed
                )
            elif (outline := _as_outline(points)) is not None:
                # Without an order, new points would also fill the narrow parts of a shape.
                steps = _steps(outline)
                closed = bool(steps[-1] <= 2 * steps[:-1].max())
                return torch.from_numpy(datasets.resample_curve(outline, n_points, closed=closed))
            points = datasets.resample(points, n_points, seed)
        except ValueError as error:
            raise ValueError(f"{self.name} cannot be sampled: {error}") from error
        if points.shape[1] == 2:
            # Along an outline, farthest points leave whole stretches twice as dense as others.
            filled = datasets.resample(points, CANDIDATES_PER_POINT * n_points, seed)
            filled = np.random.default_rng(seed).permutation(filled)
            points = filled[eliminate_samples(filled, n_points)]
        return torch.from_numpy(points)

    def euler_characteristic(self) -> int:
        """Return vertices less edges plus triangles, which each hole in a mesh lowers by one."""
        # Some formats, such as STL, repeat a vertex for each of its triangles.
        triangles = np.unique(self.points, axis=0, return_inverse=True)[1][self.triangles]
        sides = np.sort(triangles[:, [[0, 1], [1, 2], [2, 0]]].reshape(-1, 2), axis=1)
        n_edges = len(np.unique(sides @ [len(self.points), 1]))
        return len(np.unique(triangles)) - n_edges + len(triangles)


def _as_outline(points: np.ndarray) -> np.ndarray | None:
    """Return the points of a 2-D cloud in their order along one curve, or None if there is none."""
    if points.shape[1] != 2:
        return None
    distinct = points[np.sort(np.unique(points, axis=0, return_index=True)[1])]
    if len(distinct) < 3:
        return None
    if _is_outline(distinct):
        return points
    # Shuffled points of a curve have a spanning tree without branches.
    count = min(_NEIGHBORS, len(distinct) - 1)
    tree = minimum_spanning_tree(kneighbors_graph(distinct - distinct[0], count, mode="distance"))
    degrees = np.bincount(np.concatenate(tree.nonzero()))
    if tree.nnz < len(distinct) - 1 or degrees.max() > 2:
        return None
    chain = distinct[depth_first_order(tree, degrees.argmin(), directed=False)[0]]
    return chain if _is_outline(chain) else None


def _is_outline(points: np.ndarray) -> bool:
    """Return whether the rows of distinct `points` follow one curve, without stray points."""
    distances, near = KDTree(points).query(points, k=3)
    spacings, steps = distances[:, -1], _steps(points)
    if steps[:-1].sum() > _OUTLINE_LENGTH * spacings.sum():
        return False
    detours = steps + np.roll(steps, -1) - _steps(points, 2)
    # A long step is a straight side, unless it leaves a loop: a run of short steps that has closed.
    is_long, rows = steps > _LONG * spacings, np.arange(len(points))
    starts = np.maximum.accumulate(rows * np.roll(is_long, 1))
    closes = (near == starts[:, None]).any(1) & (rows - starts >= _LOOP_POINTS)
    return not (is_long & closes)[:-1].any() and detours.max() <= _LONG * steps.mean()


def _steps(points: np.ndarray, rows: int = 1) -> np.ndarray:
    """Return the distance from each point to the one so many `rows` on, around the end."""
    return np.linalg.norm(np.roll(points, -rows, axis=0) - points, axis=1)


def as_specimens(shapes: Any, dim: int | None = None) -> list[Specimen]:
    """Return the specimens of a `CloudSet`, or of a list of clouds and meshes."""
    files = getattr(shapes, "files", None)
    if isinstance(shapes, datasets.CloudSet):
        faces = [None] * len(shapes) if shapes.triangles is None else shapes.triangles
        shapes = list(zip(shapes.points, faces, strict=True))
    if isinstance(shapes, str) or not hasattr(shapes, "__len__") or len(shapes) == 0:
        raise ValueError(
            "shapes must be a list of clouds or of (vertices, triangles) pairs, or a CloudSet such "
            f"as datasets.load_folder(folder, n_points=None) returns, got {shapes!r}"
        )
    specimens: list[Specimen] = []
    for index, shape in enumerate(shapes):
        name = f"shape {index}" + ("" if files is None else f" ({files[index]})")
        is_pair = isinstance(shape, tuple | list) and len(shape) == 2 and np.ndim(shape[0]) == 2
        vertices, triangles = shape if is_pair else (shape, None)
        points = as_cloud(vertices, name).detach().cpu().double().numpy()
        dim = dim or points.shape[-1]
        if points.ndim != 2 or points.shape[1] != dim or dim not in _DEFAULT_POINTS:
            expected = (
                f"(n, {dim}) like the others" if dim in _DEFAULT_POINTS else "(n, 2) or (n, 3)"
            )
            raise ValueError(f"{name} must have shape {expected}, got {points.shape}")
        is_mesh = triangles is not None and len(triangles) > 0
        try:
            rows = as_triangles(triangles, len(points)) if is_mesh else None
        except ValueError as error:
            raise ValueError(f"{name} is no mesh: {error}") from error
        specimens.append(Specimen(name, points, rows))
    check_no_data_points([specimen.points for specimen in specimens], "shapes")
    return specimens


def default_n_points(specimens: list[Specimen]) -> int:
    """Return the size of the samples. Clouds are not sampled more finely than most of them are."""
    most = _DEFAULT_POINTS[specimens[0].points.shape[1]]
    counts = [len(x.points) if x.triangles is None else most for x in specimens]
    return min(most, int(np.median(counts)))
