"""Slow float64 references, and clouds to try them on. Nothing here uses the library."""

import numpy as np
from scipy.spatial import KDTree


def fisher_gram(vectors, cloud, sigma, spacing=0.4, reach=7.0):
    """Equation 6 for fields (m, n, D), summed on an upright grid over the whole bounding box."""
    n_points, dim = cloud.shape
    points = (cloud - cloud[0]) / sigma
    axes = [np.arange(x.min() - reach, x.max() + reach, spacing) for x in points.T]
    steps = [axis[:, None] - x for axis, x in zip(axes, points.T, strict=True)]
    x, y, z = [np.zeros((1, n_points))] * (3 - dim) + steps
    velocities = np.pad(vectors, ((0, 0), (0, 0), (3 - dim, 0))).transpose(2, 0, 1)[:, :, None]
    # Tails below 2e-22 are cut off: they are most of the work, and subnormal numbers are slow.
    kernel_y, kernel_z = (np.exp(-(step**2) / 2) * (np.abs(step) < 10) for step in (y, z))
    gram = 0
    for plane in x:
        near = np.abs(plane) < 10
        rows, columns = kernel_y[:, near] * np.exp(-(plane[near] ** 2) / 2), kernel_z[:, near].T
        u, v, w = velocities[..., near]
        along = np.concatenate([(u * plane[near] + v * y[:, near]) * rows, w * rows], 2)
        rates = along @ np.concatenate([columns, columns * z[:, near].T])
        scores = (rates / np.sqrt(rows @ columns + 1e-100)).reshape(len(vectors), -1)
        gram = gram + scores @ scores.T
    return gram * (spacing / np.sqrt(2 * np.pi)) ** dim / (n_points * sigma**2)


def spacing_of(cloud):
    return float(np.median(KDTree(cloud).query(cloud, k=2)[0][:, 1]))


def even_sphere(n_points):
    index = np.arange(n_points) + 0.5
    z, angle = 1 - 2 * index / n_points, index * np.pi * (3 - np.sqrt(5))
    return np.stack([np.sqrt(1 - z**2) * np.cos(angle), np.sqrt(1 - z**2) * np.sin(angle), z], 1)


def make_cloud(kind, n_points, dim, rng):
    if kind == "sphere":
        return even_sphere(n_points)
    if kind == "grid":
        side = np.linspace(-1, 1, round(n_points ** (1 / dim)))
        return np.stack(np.meshgrid(*[side] * dim), -1).reshape(-1, dim)
    cloud = rng.uniform(-1, 1, (n_points, dim))
    if kind == "box":
        cloud[np.arange(n_points), rng.integers(dim, size=n_points)] = rng.choice([-1, 1], n_points)
    return cloud


def make_fields(cloud, rng):
    """Random, inflating, shifting, waving and (beyond one dimension) spinning fields."""
    fields = [rng.normal(size=cloud.shape), cloud, np.ones_like(cloud), np.sin(3 * cloud[:, ::-1])]
    if cloud.shape[1] > 1:
        fields.append(np.zeros_like(cloud))
        fields[-1][:, 0], fields[-1][:, 1] = -cloud[:, 1], cloud[:, 0]
    return np.stack(fields)
