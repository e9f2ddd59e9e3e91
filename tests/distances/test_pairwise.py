import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from pointcloud_manifold import distances
from pointcloud_manifold.datasets import CloudSet
from pointcloud_manifold.distances import hellinger, nearest_distances, pairwise
from pointcloud_manifold.ops.lattice import overlaps

METRICS = [
    ("chamfer", {}),
    ("hausdorff", {}),
    ("averaged_hausdorff", {"power": 1}),
    ("earth_movers", {"power": 1}),
    ("sliced_wasserstein", {"n_projections": 7, "random_state": 3}),
    ("hellinger", {"bandwidth": 0.4, "rtol": 1e-6}),
]


def ragged(count, dim=2, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.normal(size=(rng.integers(4, 7), dim)) for _ in range(count)]


def one_by_one(function, clouds, others, **options):
    return np.array([[float(function(a, b, **options)) for b in others] for a in clouds])


def lone_points(a, b, sigma):
    """The Hellinger distances between clouds of one point each, in closed form."""
    return np.sqrt(-np.expm1(-cdist(a[:, 0], b[:, 0], "sqeuclidean") / (8 * sigma**2)))


@pytest.mark.parametrize(("metric", "options"), METRICS)
def test_each_metric_matches_its_function_on_ragged_lists(metric, options):
    clouds, others = ragged(11), ragged(3, seed=1)
    function = getattr(distances, metric)
    within = pairwise(clouds, metric=metric, **options)
    assert torch.equal(within, within.T)
    assert not within.diagonal().any()
    np.testing.assert_allclose(within, one_by_one(function, clouds, clouds, **options), 2e-6)
    between = pairwise(clouds, others, metric, **options)
    np.testing.assert_allclose(between, one_by_one(function, clouds, others, **options), 2e-6)
    assert pairwise(clouds[:1], metric=metric, **options).tolist() == [[0]]


@pytest.mark.parametrize(("metric", "options"), METRICS)
def test_gradients_match_those_of_single_pairs(metric, options):
    clouds = [torch.tensor(x, requires_grad=True) for x in ragged(4)]
    function = getattr(distances, metric)
    total = sum(function(a, b, **options) for a in clouds for b in clouds if a is not b)
    found = torch.autograd.grad(pairwise(clouds, metric=metric, **options).sum(), clouds)
    torch.testing.assert_close(found, torch.autograd.grad(total, clouds))


def test_the_bandwidth_of_many_clouds_has_a_gradient():
    points = np.random.default_rng(0).normal(size=(12, 1, 1))
    sigma = torch.tensor(0.7, dtype=torch.float64, requires_grad=True)
    pairwise(points, bandwidth=sigma).sum().backward()
    low, high = (lone_points(points, points, 0.7 + step).sum() for step in (-1e-6, 1e-6))
    assert float(sigma.grad) == pytest.approx((high - low) / 2e-6, rel=5e-3)


def test_arrays_sets_and_dtypes():
    array = np.random.default_rng(0).normal(size=(5, 6, 3)).astype(np.float32)
    expected = pairwise(array, metric="chamfer")
    assert expected.dtype == torch.float32
    for clouds in (CloudSet(array), list(array), torch.tensor(array)):
        assert torch.equal(pairwise(clouds, metric="chamfer"), expected)
    assert pairwise(array, array.tolist(), "chamfer").dtype == torch.float64
    assert torch.equal(pairwise(CloudSet(ragged(5))), pairwise(ragged(5)))


def test_a_generator_gives_all_sizes_the_same_directions():
    clouds, options = ragged(6), {"metric": "sliced_wasserstein", "n_projections": 2}
    drawn = pairwise(clouds, random_state=np.random.default_rng(5), **options)
    torch.testing.assert_close(drawn, pairwise(clouds, random_state=5, **options))


@pytest.mark.parametrize(("dim", "rtol"), [(1, 1e-8), (2, 1e-4), (3, 5e-3)])
def test_hellinger_meets_rtol_from_equal_clouds_to_distant_ones(dim, rtol):
    rng = np.random.default_rng(dim)
    scales = np.repeat([0, 1e-7, 1e-3, 0.03, 0.5, 3, 1e6], [2, 2, 12, 12, 6, 6, 2])
    points = rng.permutation(scales)[:, None, None] * rng.normal(size=(len(scales), 1, dim))
    within = pairwise(points, bandwidth=0.5, rtol=rtol)
    np.testing.assert_allclose(within, lone_points(points, points, 0.5), rtol)
    between = pairwise(points[:20], points[10:], bandwidth=0.5, rtol=rtol)
    np.testing.assert_allclose(between, lone_points(points[:20], points[10:], 0.5), rtol)


def test_hellinger_of_more_clouds_than_one_strip_of_the_product():
    points = np.random.default_rng(0).uniform(0, 9, size=(300, 1, 2))
    np.testing.assert_allclose(pairwise(points, bandwidth=1), lone_points(points, points, 1), 5e-3)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 0), (1e3, 0), (1, 5e6)])
def test_hellinger_with_stray_points_in_any_units(unit, offset):
    rng = np.random.default_rng(0)
    clouds = rng.normal(size=(12, 20, 3))
    clouds[:, 0] *= 1e5
    moved = (clouds * unit + offset).astype(np.float64 if offset else np.float32)
    expected = hellinger(clouds[:2, None], clouds, 0.4, rtol=1e-3)
    np.testing.assert_allclose(pairwise(moved, bandwidth=0.4 * unit)[:2], expected, 5e-3)


def test_hellinger_with_a_bandwidth_matrix_and_in_four_dimensions():
    points = np.random.default_rng(0).normal(size=(12, 1, 4))
    flat, shear = points[..., :2], np.array([[2.0, 1.0], [0.0, 0.5]])
    sheared = pairwise(flat @ shear, bandwidth=shear.T @ shear)
    np.testing.assert_allclose(sheared, lone_points(flat, flat, 1), 5e-3)
    expected = lone_points(points[:3], points[:3], 1)
    np.testing.assert_allclose(pairwise(points[:3], bandwidth=1), expected, 5e-3)


def test_hellinger_in_many_blocks_and_with_a_cloud_too_large_for_one(monkeypatch):
    # With blocks of the real size, this would take a gigabyte.
    monkeypatch.setattr(overlaps, "_ROW_BYTES", 2**15)
    monkeypatch.setattr(overlaps, "_COLUMN_BYTES", 2**14)
    clouds = ragged(24)
    clouds[2] = np.concatenate([clouds[2], 100 * np.concatenate(ragged(8))])
    expected = one_by_one(hellinger, clouds[:4], clouds, bandwidth=0.5)
    within = pairwise(clouds, bandwidth=0.5)
    np.testing.assert_allclose(within[:4], expected, 5e-3)
    np.testing.assert_allclose(pairwise(clouds, clouds, bandwidth=0.5), within, 5e-3)


def test_the_default_bandwidth_is_a_fifth_of_the_radius_of_the_others():
    angles = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    circle = np.column_stack([np.cos(angles), np.sin(angles)])
    train = [np.vstack([r * circle + 0.1 * r, [[1e4, 0]]]) for r in (2, 3, 50)]
    torch.testing.assert_close(pairwise(train), pairwise(train, bandwidth=0.6), rtol=0.02, atol=0)
    torch.testing.assert_close(pairwise(train[:1], train), pairwise(train)[:1])


@pytest.mark.parametrize(
    ("clouds", "options", "error", "message"),
    [
        (ragged(2), {"metric": "emd"}, ValueError, "metric must be one of"),
        (ragged(2), {"metric": "chamfer", "bandwidth": 1}, TypeError, "no option 'bandwidth'"),
        (ragged(1), {"metric": "earth_movers", "power": 0}, ValueError, "power must be"),
        (ragged(1), {"bandwidth": -1}, ValueError, "bandwidth must be"),
        (ragged(1), {"rtol": 2}, ValueError, "rtol must be"),
        (ragged(2), {"others": ragged(2, 3)}, ValueError, r"others\[0\] has"),
        ([*ragged(2), [[0, np.nan]]], {}, ValueError, r"clouds\[2\] must be finite"),
        ([*ragged(2), np.zeros((0, 2))], {}, ValueError, r"clouds\[2\] is empty"),
        (np.zeros((5, 3)), {}, ValueError, r"must have shape \(N, n_points, D\)"),
        ([], {}, ValueError, "at least one cloud"),
        (np.zeros((3, 1, 2)), {}, ValueError, "pass a bandwidth"),
    ],
)
def test_bad_input(clouds, options, error, message):
    with pytest.raises(error, match=message):
        pairwise(clouds, **options)


@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
def test_nearest_distances_broadcast_in_any_units(unit):
    rng = np.random.default_rng(0)
    a, b = (unit * rng.normal(size=size).astype(np.float32) for size in [(2, 1, 9, 3), (3, 40, 3)])
    expected = [[cdist(x[0], y).min(1) for y in b] for x in a]
    np.testing.assert_allclose(nearest_distances(a, b), expected, 1e-5)
    assert nearest_distances(a, b[:0]).shape == (2, 0, 9)


def test_nearest_distances_are_differentiable_and_flat_where_points_coincide():
    a, b = (torch.tensor(x, requires_grad=True) for x in ragged(2))
    assert torch.autograd.gradcheck(nearest_distances, (a, b))
    nearest_distances(a, a.detach()).sum().backward()
    assert not a.grad.any()
