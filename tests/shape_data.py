"""Shapes without symmetries, whose parameters and corresponding points are known."""

import numpy as np
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

import pointcloud_manifold as pcm

SPHERE = trimesh.creation.icosphere(3)
TRIANGLES = np.array(SPHERE.faces)


def pebble(length=1.4, bump=0.4):
    """The vertices of an ellipsoid with two bumps; rows correspond between pebbles."""
    unit = np.array(SPHERE.vertices)
    bumps = [(bump, [0.6, 0.0, 0.8]), (0.3, [-0.6, 0.8, 0.0])]
    radii = 1 + sum(height * np.exp(-4 * np.square(unit - at).sum(1)) for height, at in bumps)
    return unit * radii[:, None] * [length, 1.0, 0.7]


def sample(vertices, n_points, seed=0, even=True):
    return pcm.datasets.sample_mesh(vertices, TRIANGLES, n_points, even=even, random_state=seed)


def outline(length=1.5, bump=0.3, n_points=120):
    """A closed curve with two unequal bumps, at even steps."""
    angles = np.linspace(-np.pi, np.pi, 600, endpoint=False)
    radii = 1 + bump * np.exp(-6 * (angles - 1) ** 2) + 0.25 * np.exp(-6 * (angles + 0.3) ** 2)
    curve = radii[:, None] * np.stack([length * np.cos(angles), np.sin(angles)], 1)
    return pcm.datasets.resample_curve(curve, n_points)


def rotation(dim, seed):
    rng = np.random.default_rng(seed)
    turn = Rotation.random(rng=rng) if dim == 3 else Rotation.from_euler("z", rng.uniform(0, 7))
    return turn.as_matrix()[:dim, :dim]


def posed(points, seed):
    """The points in a random pose."""
    dim = points.shape[1]
    return points @ rotation(dim, seed).T + np.random.default_rng(seed).normal(size=dim) * 5


def surface_gap(points, vertices):
    """The mean distance from the points to a pebble's surface."""
    dense = sample(vertices, 100_000, even=False)
    return float(KDTree(dense).query(points)[0].mean())


def turned_over(before, after):
    """The number of triangles whose normal turned by more than a right angle."""
    first, second = (trimesh.triangles.cross(x[TRIANGLES]) for x in (before, after))
    return int(((first * second).sum(1) <= 0).sum())
