"""Generated furniture and aircraft whose parts are known."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from pointcloud_manifold._validation import RandomState, as_generator
from pointcloud_manifold.datasets._cloud_set import CloudSet
from pointcloud_manifold.datasets._normalize import normalize
from pointcloud_manifold.datasets.synthetic._shape_sets import split_names
from pointcloud_manifold.datasets.synthetic._surfaces import (
    CONE,
    CUBE,
    CYLINDER,
    SPHERE,
    Surface,
    sample_surface,
)

_Draw = Callable[[float, float], float]


class _Piece(NamedTuple):
    part: int
    surface: Surface
    #: Half its extents.
    size: tuple[float, float, float]
    centre: tuple[float, float, float]


def _on_legs(part: int, x: float, y: float, height: float, draw: _Draw) -> Iterator[_Piece]:
    """Yield a slab whose top is at z = 0, and its four legs, which are the next part."""
    thick, radius, inset = draw(0.02, 0.08), draw(0.03, 0.08), draw(0.7, 1)
    yield _Piece(part, CUBE, (x, y, thick), (0, 0, -thick))
    for i, j in [(-1, -1), (-1, 1), (1, -1), (1, 1)]:
        centre = (i * inset * (x - radius), j * inset * (y - radius), -2 * thick - height)
        yield _Piece(part + 1, CYLINDER, (radius, radius, height), centre)


def _table(draw: _Draw) -> Iterator[_Piece]:
    yield from _on_legs(0, draw(0.5, 1), draw(0.4, 0.8), draw(0.25, 0.6), draw)


def _chair(draw: _Draw) -> Iterator[_Piece]:
    x, y, back, thick = draw(0.35, 0.6), draw(0.35, 0.55), draw(0.2, 0.6), draw(0.02, 0.08)
    yield from _on_legs(2, x, y, draw(0.2, 0.5), draw)
    yield _Piece(4, CUBE, (x, thick, back), (0, y - thick, back))


def _lamp(draw: _Draw) -> Iterator[_Piece]:
    base, thick, pole, radius = draw(0.15, 0.4), draw(0.02, 0.1), draw(0.2, 0.8), draw(0.02, 0.06)
    wide, tall = draw(0.2, 0.5), draw(0.1, 0.35)
    yield _Piece(5, CYLINDER, (base, base, thick), (0, 0, -thick))
    yield _Piece(6, CYLINDER, (radius, radius, pole), (0, 0, pole))
    yield _Piece(
        7, CONE if draw(0, 1) < 0.5 else SPHERE, (wide, wide, tall), (0, 0, 2 * pole + tall)
    )


def _airplane(draw: _Draw) -> Iterator[_Piece]:
    radius, span, chord, along = draw(0.1, 0.2), draw(0.25, 0.5), draw(0.08, 0.2), draw(-0.2, 0.2)
    fin, rear = draw(0.08, 0.18), draw(0.7, 0.85)
    yield _Piece(8, SPHERE, (1, radius, radius), (0, 0, 0))
    for side in (-1, 1):
        yield _Piece(9, CUBE, (chord, span, 0.015), (along, side * (radius + span), 0))
    yield _Piece(10, CUBE, (0.1, 0.015, fin), (rear, 0, radius * (1 - rear**2) ** 0.5 + fin))


_CATEGORIES = {"table": _table, "chair": _chair, "lamp": _lamp, "airplane": _airplane}


def make_part_set(
    n_points: int = 512,
    *,
    sizes: Sequence[int] = (800, 200, 400),
    random_state: RandomState = None,
) -> CloudSet:
    """Make shapes of random proportions, with a part for each point, laid out as ShapeNet-Part is.

    ======== ===============================
    category parts
    ======== ===============================
    table    0 top, 1 legs
    chair    2 seat, 3 legs, 4 back
    lamp     5 base, 6 pole, 7 shade
    airplane 8 fuselage, 9 wings, 10 fin
    ======== ===============================

    Parameters
    ----------
    n_points : int, default=512
        Drawn uniformly by area from the shape's pieces: boxes, cylinders, cones and ellipsoids.
    sizes : sequence of three int
        How many shapes go into the splits "train", "val" and "test".
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

    Returns
    -------
    CloudSet
        Centred clouds in the unit sphere, z up, all facing one way. The categories alternate.

    Examples
    --------
    >>> import numpy as np
    >>> from pointcloud_manifold.datasets import make_part_set
    >>> data = make_part_set(256, sizes=(4, 0, 0), random_state=0)
    >>> data.class_names[1], np.unique(data.parts[1]).tolist()
    ('chair', [2, 3, 4])
    """
    split = split_names(sizes, n_points)
    rng, builders = as_generator(random_state), list(_CATEGORIES.values())
    labels = np.arange(len(split), dtype=np.int64) % len(builders)
    points, parts = np.empty((len(split), n_points, 3)), np.empty((len(split), n_points), np.int64)
    for index, label in enumerate(labels):
        pieces = list(builders[label](rng.uniform))
        drawn = [sample_surface(x.surface, np.array(x.size), n_points, rng) for x in pieces]
        samples, areas = (np.array(column) for column in zip(*drawn, strict=True))
        chosen = rng.choice(len(pieces), n_points, p=areas / areas.sum())
        centres = np.array([piece.centre for piece in pieces])
        points[index] = normalize(samples[chosen, np.arange(n_points)] + centres[chosen])
        parts[index] = np.array([piece.part for piece in pieces])[chosen]
    return CloudSet(points, labels, tuple(_CATEGORIES), up_axis=2, split=split, parts=parts)
