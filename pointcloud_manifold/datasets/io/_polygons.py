"""What a reader returns, and how its polygons become triangles."""

from collections.abc import Sequence
from typing import NamedTuple

import mapbox_earcut
import numpy as np
from trimesh.geometry import align_vectors
from trimesh.util import triangle_strips_to_faces


class Geometry(NamedTuple):
    """A file's points and faces. There is one array ``(m, k)`` for the faces with k corners."""

    points: np.ndarray
    faces: Sequence[np.ndarray] = ()


def group_by_size(corners: np.ndarray, sizes: np.ndarray) -> list[np.ndarray]:
    """Split the `corners` of consecutive polygons into one array for each of their `sizes`."""
    if len(sizes) and not np.ptp(sizes):
        return [corners.reshape(len(sizes), -1)]
    starts = np.cumsum(sizes) - sizes
    return [corners[starts[sizes == size, None] + np.arange(size)] for size in np.unique(sizes)]


def from_strips(strips: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Return the faces of triangle strips."""
    strips = [strip for strip in strips if len(strip) >= 3]
    return [triangle_strips_to_faces(strips)] if strips else []


def check_corners(faces: Sequence[np.ndarray], n_vertices: int) -> None:
    """Refuse faces with corners that are no vertices."""
    for group in faces:
        if group.size and (group.min() < 0 or group.max() >= n_vertices):
            wrong = group.min() if group.min() < 0 else group.max()
            raise ValueError(f"a face uses vertex {wrong:,}, expected 0 to {n_vertices - 1:,}")


def triangulate(vertices: np.ndarray, faces: Sequence[np.ndarray]) -> np.ndarray:
    """Cut polygons into triangles: as a fan, or by ear clipping where a fan would fold over."""
    parts = [np.empty((0, 3), np.int64), *(group for group in faces if group.shape[1] == 3)]
    for group in (group for group in faces if group.shape[1] > 3):
        spokes = np.pad(vertices, [(0, 0), (0, 3 - vertices.shape[1])])[group]
        spokes -= spokes[:, :1].copy()
        normals = np.cross(spokes[:, 1:-1], spokes[:, 2:])
        areas = np.einsum("ftd,fd->ft", normals, normals.sum(1))
        folded = (areas < -1e-9 * areas.sum(1, keepdims=True)).any(1)
        # Ear clipping works in a plane, and would drop corners of a polygon that is far from flat.
        heights = np.ptp(np.einsum("fkd,fd->fk", spokes, normals.sum(1)), axis=1)
        folded &= heights < 0.25 * np.sqrt(areas.sum(1).clip(0)) * np.ptp(spokes, axis=1).max(1)
        fan = [(0, corner, corner + 1) for corner in range(1, group.shape[1] - 1)]
        parts.append(group[~folded][:, fan].reshape(-1, 3))
        for row in np.flatnonzero(folded):
            parts.append(group[row, _clip_ears(spokes[row], normals[row].sum(0))])
    return np.concatenate(parts, dtype=np.int64)


def _clip_ears(corners: np.ndarray, normal: np.ndarray) -> np.ndarray:
    """Return the triangles of a concave polygon, as rows of its `corners`."""
    # Earcut's triangles run anticlockwise, as the polygon does once its normal is turned to z.
    flat = corners @ align_vectors(normal, [0, 0, 1])[:2, :3].T
    return mapbox_earcut.triangulate_float64(flat, np.array([len(flat)], np.uint32)).reshape(-1, 3)
