"""The synthetic data sets of Lee et al., with their splits."""

from collections.abc import Sequence

import numpy as np

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import RandomState, check_choice, check_count
from pointcloud_manifold.datasets._cloud_set import CloudSet
from pointcloud_manifold.datasets._resample import check_n_points
from pointcloud_manifold.datasets.synthetic._shapes import make_shapes

_HEIGHTS = {"short": (0.125, 0.33), "normal": (0.33, 3.0), "tall": (3.0, 8.0)}


def make_interpolation_set(
    n_points: int = 512,
    *,
    sizes: Sequence[int] = (3196, 800, 804),
    random_state: RandomState = None,
) -> CloudSet:
    """Make the cylinders, cones and ellipsoids of Table 3 of Lee et al. (their Section 5.1.1).

    Parameters
    ----------
    n_points : int, default=512
    sizes : sequence of three int
        How many shapes go into the splits "train", "val" and "test".
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

    Returns
    -------
    CloudSet
        Clouds of diameter 1, z up. The classes alternate, so each split is balanced.

    Examples
    --------
    >>> from pointcloud_manifold.datasets import make_interpolation_set
    >>> data = make_interpolation_set(32, sizes=(6, 3, 3), random_state=0)
    >>> data["val"].labels.tolist(), data.class_names
    ([0, 1, 2], ('cylinder', 'cone', 'ellipsoid'))
    """
    classes, split = ("cylinder", "cone", "ellipsoid"), split_names(sizes, n_points)
    shapes = make_shapes(len(split), n_points, classes=classes, random_state=random_state)
    return CloudSet(*shapes, classes, up_axis=2, split=split)


def make_clustering_set(
    n_points: int = 512,
    *,
    heights: Sequence[str] = ("normal", "short", "normal"),
    sizes: Sequence[int] = (720, 240, 240),
    random_state: RandomState = None,
) -> CloudSet:
    """Make the elliptic cones, ellipsoids and boxes of Tables 4 and 5 of Lee et al.

    Depths are 0.33 to 3 times the width.

    Parameters
    ----------
    n_points : int, default=512
    heights : sequence of three of {"short", "normal", "tall"}
        For the elliptic cones, the ellipsoids and the boxes: 0.125 to 0.33, 0.33 to 3, or 3 to 8
        times the width. The default is Table 4; the 27 combinations are Table 5.
    sizes : sequence of three int
        How many shapes go into the splits "train", "val" and "test".
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

    Returns
    -------
    CloudSet
        Clouds of diameter 1, z up. The classes alternate, so each split is balanced.

    Examples
    --------
    >>> from pointcloud_manifold.datasets import make_clustering_set
    >>> data = make_clustering_set(32, heights=["tall"] * 3, sizes=(6, 3, 3), random_state=0)
    >>> data["train"].points.shape
    (6, 32, 3)
    """
    classes, split = ("elliptic_cone", "ellipsoid", "box"), split_names(sizes, n_points)
    if np.shape(heights) != (3,):
        raise ValueError(f"heights must name one for each of {classes}, got {heights!r}")
    spans = [_HEIGHTS[check_choice(height, "each of heights", _HEIGHTS)] for height in heights]
    ranges = {
        kind: {"width": (1.0, 1.0), "depth": (0.33, 3.0), "height": span}
        for kind, span in zip(classes, spans, strict=True)
    }
    shapes = make_shapes(
        len(split), n_points, classes=classes, ranges=ranges, random_state=random_state
    )
    return CloudSet(*shapes, classes, up_axis=2, split=split)


def split_names(sizes: Sequence[int], n_points: int) -> np.ndarray:
    """Return the split of each shape, if a set of these sizes is within the limits."""
    if np.array(sizes, object).shape != (3,) or not any(sizes):
        raise ValueError(f"sizes must be (train, val, test) and not all 0, got {sizes!r}")
    counts = [check_count(n, "each of sizes", 0) for n in sizes]
    check_size(3 * sum(counts) * check_n_points(n_points, minimum=2), "coordinates in the set")
    return np.repeat(["train", "val", "test"], counts)
