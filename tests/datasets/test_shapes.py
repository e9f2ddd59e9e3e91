import numpy as np
import pytest
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist

from pointcloud_manifold.datasets import SHAPE_CLASSES, make_shape, make_shapes
from pointcloud_manifold.datasets.synthetic import _surfaces
from pointcloud_manifold.ops.neighbors.sampling import eliminate_samples

SIZES = {"width": 1.0, "depth": 2.0, "height": 0.7}


def gauge(kind, points):
    """The factor by which the unit shape must grow for its surface to reach each point."""
    across, z = np.hypot(points[:, 0], points[:, 1]), points[:, 2]
    return {
        "cylinder": np.maximum(across, np.abs(z)),
        "cone": np.maximum(2 * across + z, -z),
        "ellipsoid": np.hypot(across, z),
        "box": np.abs(points).max(axis=1),
    }[kind.removeprefix("elliptic_")]


@pytest.mark.parametrize("kind", SHAPE_CLASSES)
def test_points_lie_evenly_on_the_surface_asked_for(kind):
    is_round = kind in ("cylinder", "cone")
    sizes = {"radius": 0.3, "height": 1.5} if is_round else SIZES
    extents = [0.6, 0.6, 1.5] if is_round else list(SIZES.values())
    cloud = make_shape(kind, **sizes, random_state=0)
    assert cloud.shape == (512, 3)
    assert np.ptp(gauge(kind, cloud / extents)) < 1e-12

    tree = KDTree(cloud)
    gaps = tree.query(cloud, k=[2])[0]
    holes = tree.query(make_shape(kind, 4000, **sizes, random_state=1))[0]
    assert gaps.min() > 0.75 * np.median(gaps)
    assert holes.max() < 1.5 * np.median(gaps)


@pytest.mark.parametrize("n_points", [2, 3, 40, 300])
def test_diameter_is_one(n_points):
    clouds, _ = make_shapes(15, n_points, random_state=0)
    np.testing.assert_allclose([pdist(cloud).max() for cloud in clouds], 1, rtol=1e-12)


@pytest.mark.parametrize("sizes", [{"radius": 1e-9}, {"height": 1e-9}])
def test_needles_and_discs_stay_even(sizes):
    cloud = make_shape("cylinder", 200, **sizes, random_state=0)
    gaps = KDTree(cloud).query(cloud, k=[2])[0]
    assert gaps.min() > 0.5 * np.median(gaps)


ECCENTRICITY = np.sqrt(1 - 1 / 9)


@pytest.mark.parametrize(
    ("surface", "stretch", "area", "area_of_base"),
    [
        (_surfaces.CYLINDER, [1, 1, 3], 14 * np.pi, np.pi),
        (_surfaces.CONE, [3, 3, 2], 24 * np.pi, 9 * np.pi),
        (_surfaces.CUBE, [1, 2, 3], 88, 8),
        (
            _surfaces.SPHERE,
            [1, 1, 3],
            2 * np.pi * (1 + 3 * np.arcsin(ECCENTRICITY) / ECCENTRICITY),
            0,
        ),
    ],
)
def test_candidates_are_uniform_by_area(surface, stretch, area, area_of_base):
    rng = np.random.default_rng(0)
    points, estimate = _surfaces.sample_surface(surface, np.array(stretch, float), 100_000, rng)
    assert estimate == pytest.approx(area, rel=0.005)
    assert np.mean(points[:, 2] == -stretch[2]) == pytest.approx(area_of_base / area, abs=0.005)


def test_elimination_always_drops_the_most_crowded():
    points = np.random.default_rng(0).random((300, 2))
    distances = np.linalg.norm(points[:, None] - points, axis=-1) / np.sqrt(2 / (np.sqrt(3) * 150))
    weights = (1 - distances.clip(0.65 * (1 - 0.5**1.5), 1)) ** 8
    np.fill_diagonal(weights, 0)

    def crowding(rows):
        return weights[np.ix_(rows, rows)].sum(axis=1)

    kept = np.arange(300)
    while len(kept) > 150:
        kept = np.delete(kept, crowding(kept).argmax())
    np.testing.assert_array_equal(eliminate_samples(points, 150, 1.0), kept)


def test_labels_index_the_classes_and_ranges_replace_the_defaults():
    ranges = {"ellipsoid": {"width": (1, 1), "depth": (1, 1), "height": (0.1, 0.2)}}
    clouds, labels = make_shapes(61, classes=["box", "ellipsoid"], ranges=ranges, random_state=0)
    assert clouds.shape == (61, 512, 3)
    assert np.bincount(labels).tolist() == [31, 30]
    extents = np.ptp(clouds, axis=1)
    heights = extents[:, 2] / extents[:, 0]
    assert ((heights[labels == 0] >= 0.33) & (heights[labels == 0] <= 3)).all()
    np.testing.assert_allclose(heights[labels == 1], 0.15, atol=0.052)
    assert np.ptp(heights[labels == 1]) > 0.05


@pytest.mark.parametrize("seed", [int, np.random.default_rng, np.random.RandomState])
def test_the_seed_decides_the_shapes(seed):
    first, again, other = (make_shapes(5, 32, random_state=seed(s))[0] for s in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_a_shape_does_not_depend_on_those_made_with_it():
    few, many = (make_shapes(n, 32, random_state=0)[0] for n in (3, 40))
    np.testing.assert_array_equal(few, many[:3])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_shape("torus"), "kind must be one of 'cylinder'"),
        (lambda: make_shape("box", 1), "n_points must be an integer of at least 2"),
        (lambda: make_shape("box", radius=1), "'box' are width, depth, height, got radius"),
        (lambda: make_shape("cone", height=np.nan), "height must be a positive"),
        (lambda: make_shape("cone", random_state=-1), "random_state"),
        (lambda: make_shapes(0), "n_shapes"),
        (lambda: make_shapes(3, classes="box"), "classes must be a non-empty sequence"),
        (lambda: make_shapes(3, classes=["cube"]), "classes must be one of"),
        (lambda: make_shapes(3, ranges={"box": {"depth": (2, 1)}}), r"must be \(low, high\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
