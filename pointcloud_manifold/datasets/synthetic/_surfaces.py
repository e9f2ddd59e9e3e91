"""Area-uniform samples of closed surfaces: stretched cylinders, cones, spheres and cubes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Surface(NamedTuple):
    """A closed surface whose bounding box is [-1, 1]^3."""

    #: Returns uniform points and their unit normals, both (3, count).
    draw: Callable[[int, np.random.Generator], tuple[np.ndarray, np.ndarray]]
    area: float


def sample_surface(
    surface: Surface, stretch: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, float]:
    """Return `count` uniform points of `surface` scaled along the axes, and its estimated area.

    Scaling by S multiplies the area around a point of normal n by ``det S |S^-1 n|``, so points
    of the unscaled surface are accepted in proportion to that.
    """
    cofactors = stretch.prod() / stretch
    accepted, mean_gains = [], []
    missing = count
    while missing > 0:
        points, normals = surface.draw(max(count, 1024), rng)
        gains = np.sqrt(cofactors**2 @ normals**2)
        accepted.append(points[:, rng.random(len(gains)) * cofactors.max() < gains])
        mean_gains.append(gains.mean())
        missing -= accepted[-1].shape[1]
    return np.hstack(accepted)[:, :count].T * stretch, surface.area * float(np.mean(mean_gains))


def _circle(count: int, rng: np.random.Generator) -> np.ndarray:
    angles = rng.uniform(0, 2 * math.pi, count)
    return np.stack([np.cos(angles), np.sin(angles)])


def _draw_cylinder(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    around = _circle(count, rng)
    # Each cap has a quarter of the side's area.
    level = rng.uniform(-1.5, 1.5, count)
    on_side = np.abs(level) <= 1
    radii = np.where(on_side, 1, np.sqrt(rng.random(count)))
    points = np.vstack([around * radii, level.clip(-1, 1)])
    return points, np.vstack([around * on_side, np.sign(level) * ~on_side])


def _draw_cone(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    around, radii = _circle(count, rng), np.sqrt(rng.random(count))
    slant = math.sqrt(5)
    on_side = rng.random(count) < slant / (1 + slant)
    points = np.vstack([around * radii, np.where(on_side, 1 - 2 * radii, -1)])
    return points, np.vstack([around * on_side * (2 / slant), np.where(on_side, 1 / slant, -1)])


def _draw_sphere(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    heights = rng.uniform(-1, 1, count)
    points = np.vstack([_circle(count, rng) * np.sqrt(1 - heights**2), heights])
    return points, points


def _draw_cube(count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    normals = np.hstack([np.eye(3), -np.eye(3)])[:, rng.integers(6, size=count)]
    return np.where(normals == 0, rng.uniform(-1, 1, (3, count)), normals), normals


CYLINDER = Surface(_draw_cylinder, 6 * math.pi)
CONE = Surface(_draw_cone, (1 + math.sqrt(5)) * math.pi)
SPHERE = Surface(_draw_sphere, 4 * math.pi)
CUBE = Surface(_draw_cube, 24.0)
