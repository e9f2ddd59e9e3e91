"""The five synthetic shape classes of Lee et al."""

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from pointcloud_manifold._limits import check_length, check_size
from pointcloud_manifold._validation import (
    RandomState,
    as_generator,
    check_choice,
    check_count,
    check_positive,
)
from pointcloud_manifold.datasets._normalize import diameter
from pointcloud_manifold.datasets._resample import check_n_points
from pointcloud_manifold.datasets.synthetic import _surfaces
from pointcloud_manifold.ops.neighbors.sampling import CANDIDATES_PER_POINT, eliminate_samples
from pointcloud_manifold.ops.runtime import threads

#: The names of the shape classes, which the labels of :func:`make_shapes` index by default.
SHAPE_CLASSES = ("cylinder", "cone", "elliptic_cone", "ellipsoid", "box")

_SURFACES = {
    "cylinder": _surfaces.CYLINDER,
    "cone": _surfaces.CONE,
    "elliptic_cone": _surfaces.CONE,
    "ellipsoid": _surfaces.SPHERE,
    "box": _surfaces.CUBE,
}
_RANGES: dict[str, dict[str, tuple[float, float]]] = {
    "cylinder": {"radius": (0.01, 0.12), "height": (0.05, 0.45)},
    "cone": {"radius": (0.02, 0.15), "height": (0.02, 0.45)},
    "elliptic_cone": {"width": (1, 1), "depth": (0.33, 3), "height": (0.33, 3)},
    "ellipsoid": {"width": (0.03, 0.12), "depth": (0.03, 0.12), "height": (0.03, 0.12)},
    "box": {"width": (1, 1), "depth": (0.33, 3), "height": (0.33, 3)},
}


def make_shape(
    kind: str,
    n_points: int = 512,
    *,
    radius: float | None = None,
    width: float | None = None,
    depth: float | None = None,
    height: float | None = None,
    random_state: RandomState = None,
) -> np.ndarray:
    """Sample the closed surface of one shape evenly.

    The shape stands along z, a cone with its tip up, and its bounding box is centred on the
    origin. The cloud is scaled so that its two farthest points are 1 apart, so only the ratios
    of the sizes matter.

    Parameters
    ----------
    kind : {"cylinder", "cone", "elliptic_cone", "ellipsoid", "box"}
    n_points : int, default=512
        From 2 to ten million.
    radius : float, default=0.5
        Of a cylinder or a cone.
    width, depth : float, default=1
        Full extents along x and y of an elliptic cone, an ellipsoid or a box.
    height : float, default=1
        Full extent along z.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

    Returns
    -------
    ndarray of float64, shape (n_points, 3)
        In random order.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data",
    Appendix D.1. Yuksel, "Sample Elimination for Generating Poisson Disk Sample Sets".

    Examples
    --------
    >>> import numpy as np
    >>> from pointcloud_manifold.datasets import make_shape
    >>> pencil = make_shape("cylinder", 200, radius=1, height=20, random_state=0)
    >>> pencil.shape, np.ptp(pencil, axis=0).round(1).tolist()
    ((200, 3), [0.1, 0.1, 1.0])
    """
    kind = check_choice(kind, "kind", SHAPE_CLASSES)
    n_points = check_n_points(n_points, minimum=2)
    given = {"radius": radius, "width": width, "depth": depth, "height": height}
    sizes = {name: _check_extent(kind, name, s) for name, s in given.items() if s is not None}
    return _sample(kind, sizes, n_points, as_generator(random_state))


def make_shapes(
    n_shapes: int,
    n_points: int = 512,
    *,
    classes: Sequence[str] = SHAPE_CLASSES,
    ranges: Mapping[str, Mapping[str, tuple[float, float]]] | None = None,
    random_state: RandomState = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Sample shapes of random proportions, each as :func:`make_shape` does.

    Sizes are uniform in the ranges of the paper's Table 3 (cylinder, cone, ellipsoid) and
    Table 4 (elliptic cone, box):

    ============= ============ ============ ============ ============
    class         radius       width        depth        height
    ============= ============ ============ ============ ============
    cylinder      0.01 to 0.12                           0.05 to 0.45
    cone          0.02 to 0.15                           0.02 to 0.45
    elliptic_cone              1            0.33 to 3    0.33 to 3
    ellipsoid                  0.03 to 0.12 0.03 to 0.12 0.03 to 0.12
    box                        1            0.33 to 3    0.33 to 3
    ============= ============ ============ ============ ============

    Parameters
    ----------
    n_shapes : int
    n_points : int, default=512
    classes : sequence of str, default=SHAPE_CLASSES
        The shapes cycle through them, so every leading part of the result is balanced.
    ranges : mapping, optional
        Replaces some of the ranges above. Table 4's flat ellipsoids are
        ``{"ellipsoid": {"width": (1, 1), "depth": (0.33, 3), "height": (0.125, 0.33)}}``.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

    Returns
    -------
    clouds : ndarray of float64, shape (n_shapes, n_points, 3)
    labels : ndarray of int64, shape (n_shapes,)
        Indices into `classes`.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data",
    Appendix D.1.

    Examples
    --------
    >>> from pointcloud_manifold.datasets import make_shapes
    >>> clouds, labels = make_shapes(4, 64, classes=["cone", "box"], random_state=0)
    >>> clouds.shape, labels.tolist()
    ((4, 64, 3), [0, 1, 0, 1])
    """
    n_shapes = check_count(n_shapes, "n_shapes")
    n_points = check_n_points(n_points, minimum=2)
    if isinstance(classes, str) or not isinstance(classes, Collection) or len(classes) == 0:
        raise ValueError(f"classes must be a non-empty sequence of class names, got {classes!r}")
    kinds = [check_choice(kind, "each of classes", SHAPE_CLASSES) for kind in classes]
    bounds = _merge_ranges({} if ranges is None else ranges)
    check_size(3 * n_shapes * n_points, "coordinates in the result")
    clouds = np.empty((n_shapes, n_points, 3))
    labels = np.arange(n_shapes, dtype=np.int64) % len(kinds)
    # A seed for each shape keeps the result independent of the number of threads.
    seeds = as_generator(random_state).integers(2**63, size=n_shapes)

    def task(start: int, stop: int) -> None:
        for index in range(start, stop):
            kind, rng = kinds[labels[index]], np.random.default_rng(seeds[index])
            sizes = {name: rng.uniform(*bound) for name, bound in bounds[kind].items()}
            clouds[index] = _sample(kind, sizes, n_points, rng)

    threads.parallel_for(task, n_shapes, seconds=6e-6 * n_shapes * n_points)
    return clouds, labels


def _check_extent(kind: str, name: str, size: float) -> float:
    if name not in _RANGES[kind]:
        raise ValueError(f"the sizes of {kind!r} are {', '.join(_RANGES[kind])}, got {name}")
    check_length(size := check_positive(size, name), name)
    return size


def _merge_ranges(
    ranges: Mapping[str, Mapping[str, tuple[float, float]]],
) -> dict[str, dict[str, tuple[float, float]]]:
    if not isinstance(ranges, Mapping) or not all(isinstance(x, Mapping) for x in ranges.values()):
        raise ValueError(f"ranges must be like {{'box': {{'depth': (1, 2)}}}}, got {ranges!r}")
    merged = {kind: dict(bounds) for kind, bounds in _RANGES.items()}
    for kind, bounds in ranges.items():
        check_choice(kind, "each key of ranges", SHAPE_CLASSES)
        for name, bound in bounds.items():
            sizes = (
                [_check_extent(kind, name, size) for size in bound] if np.iterable(bound) else []
            )
            if len(sizes) != 2 or sizes[0] > sizes[1]:
                raise ValueError(f"ranges[{kind!r}][{name!r}] must be (low, high), got {bound!r}")
            merged[kind][name] = sizes[0], sizes[1]
    return merged


def _sample(
    kind: str, sizes: Mapping[str, float], n_points: int, rng: np.random.Generator
) -> np.ndarray:
    halves = np.array([sizes.get(name, 1.0) for name in ("width", "depth", "height")]) / 2
    halves[:2] = sizes.get("radius", halves[:2])
    stretch = halves / halves.max()
    candidates, area = _surfaces.sample_surface(
        _SURFACES[kind], stretch, CANDIDATES_PER_POINT * n_points, rng
    )
    # Two faces that are much closer together than the spacing hold only as many points as one.
    thickness, spacing = 2 * stretch.min(), np.sqrt(area / n_points)
    area *= 0.5 + 0.5 * min(1, thickness / (2 * spacing))
    # On a needle, the spacing is set by its length of 2 and not by its area.
    area = max(area, 4 / n_points)
    cloud = candidates[eliminate_samples(candidates, n_points, area)]
    return cloud / diameter(cloud)
