import itertools

import geomstats.backend as gs
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import pointcloud_manifold as pcm
from tests.reference import even_sphere, fisher_gram, make_cloud

Manifold = pcm.PointCloudStatisticalManifold


def unlike(n_points, dim, seed=0):
    rng = np.random.default_rng(seed)
    a, b = make_cloud("box", n_points, dim, rng), make_cloud("uniform", n_points, dim, rng)
    return a, b * np.linspace(0.3, 1.5, dim)


@pytest.mark.parametrize(("n_points", "dim"), [(30, 2), (12, 3), (128, 3)])
def test_a_distance_is_within_its_bounds_and_is_the_length_of_its_path(n_points, dim):
    a, b = unlike(n_points, dim)
    space = Manifold.from_clouds([a, b])
    sigma, distance = space.bandwidth, float(space.metric.dist(a, b))
    angle = 4 * np.arcsin(float(pcm.distances.hellinger(a, b, sigma)) / np.sqrt(2))
    path = np.asarray(space.metric.geodesic(a, b)(np.linspace(0, 1, 1025)))
    assert angle < distance < 0.95 * np.sqrt(((path[-1] - a) ** 2).sum(1).mean()) / sigma
    np.testing.assert_array_equal(path[0], a)
    assert sorted(path[-1].tolist()) == sorted(b.tolist())
    middles = (path[1:] + path[:-1]) / 2
    fine = pcm.fisher.squared_norm(np.diff(path, axis=0), middles, sigma, rtol=1e-3).sqrt().sum()
    assert distance == pytest.approx(float(fine), rel=1e-2)


def test_the_length_matches_the_slow_reference():
    a, b = unlike(6, 2)
    result = Manifold(6, 2, 0.3).metric.solve_geodesic(a, b)
    nodes = np.asarray(result.nodes)
    length = sum(
        np.sqrt(fisher_gram((y - x)[None], x + t * (y - x), 0.3)[0, 0]) / 4
        for x, y in itertools.pairwise(nodes)
        for t in np.arange(0.125, 1, 0.25)
    )
    assert float(result.length) == pytest.approx(length, rel=3e-3)


LINE = np.c_[np.arange(8.0), np.zeros(8)]
CIRCLE = np.c_[np.cos(np.arange(24) * np.pi / 12), np.sin(np.arange(24) * np.pi / 12)]
PLATE = np.indices((6, 6, 1)).reshape(3, -1).T * 1.0


@pytest.mark.parametrize(
    ("a", "b", "shortest"),
    [
        pytest.param(LINE, np.add(LINE, [0, 5]), 7.44, id="line, 10.0 if straight"),
        pytest.param(CIRCLE, 2 * CIRCLE, 6.98, id="circle, 7.65 if straight"),
        pytest.param(PLATE, np.add(PLATE, [0, 0, 5]), 6.1, id="plate, 10.0 if straight"),
    ],
)
def test_a_symmetric_path_that_is_a_saddle_is_left(a, b, shortest):
    result = Manifold.from_clouds(a).metric.solve_geodesic(a, b)
    assert float(result.length) == pytest.approx(shortest, rel=0.02)
    assert result.iterations < 600


def test_leaving_a_saddle_is_repeatable_and_spares_the_rest_of_the_batch():
    metric, ends = Manifold(8, 2, 0.5).metric, np.stack([np.add(LINE, [0, 2.5]), 1.5 * LINE])
    first, second = (metric.solve_geodesic(LINE, ends) for _ in range(2))
    np.testing.assert_array_equal(first.nodes, second.nodes)
    assert first.length[0] < 4.6
    assert float(first.length[1]) == pytest.approx(float(metric.dist(LINE, ends[1])), rel=1e-4)


def test_row_order_and_direction_never_matter():
    a, b = unlike(20, 2)
    a[5:8] = a[0]
    metric, rng = Manifold(20, 2, 0.1).metric, np.random.default_rng(1)
    distance, order = metric.dist(a, b), rng.permutation(20)
    assert metric.dist(a[order], rng.permutation(b)) == distance
    assert metric.dist(b[order], a) == distance
    assert metric.dist(a, a[order]) == 0
    np.testing.assert_array_equal(metric.log(rng.permutation(a), b[order]), metric.log(a, b)[order])


@pytest.mark.parametrize("offset", [0.0, 3e6])
def test_points_far_apart_move_straight(offset):
    rng = np.random.default_rng(0)
    a = offset + 50.0 * np.arange(5)[:, None] + np.zeros(3)
    moves = rng.normal(size=(3, 5, 3)) * [[[1e-3]], [[0.3]], [[3.0]]]
    metric = Manifold(5, 3, 0.5).metric
    expected = np.sqrt((moves**2).sum(2).mean(1)) / 0.5
    np.testing.assert_allclose(metric.dist(a, (a + moves)[:, ::-1]), expected, rtol=1e-4)
    np.testing.assert_allclose(metric.exp(moves, a) - gs.array(a), moves, atol=2e-3)
    np.testing.assert_allclose(metric.log(a + moves, a), moves, atol=2e-3)


def test_pairwise_distances():
    clouds = np.stack([*unlike(10, 2), *unlike(10, 2, seed=1)])
    metric = Manifold.from_clouds(clouds).metric
    matrix = metric.dist_pairwise(clouds)
    np.testing.assert_allclose(matrix[0], [metric.dist(clouds[0], x) for x in clouds], rtol=1e-2)
    assert metric.dist(clouds[:0], clouds[0]).shape == (0,)


@pytest.mark.parametrize("n_points", [20, 130])
def test_log_undoes_exp_for_moves_below_the_bandwidth(n_points):
    cloud = even_sphere(n_points)
    space = Manifold.from_clouds(cloud)
    v = np.random.default_rng(0).normal(size=cloud.shape)
    v *= 0.6 * space.bandwidth / np.linalg.norm(v, axis=1).max()
    end = np.asarray(space.metric.exp(v, cloud))
    assert np.linalg.norm(end - cloud, axis=1).max() < space.bandwidth
    assert np.linalg.norm(end - cloud - v) > 0.1 * np.linalg.norm(v)
    assert np.linalg.norm(np.asarray(space.metric.log(end, cloud)) - v) < 0.01 * np.linalg.norm(v)


def test_transport_keeps_inner_products_and_the_end_points_order():
    cloud, rng = even_sphere(12), np.random.default_rng(0)
    space = Manifold.from_clouds(cloud)
    metric, vectors = space.metric, rng.normal(size=(3, 12, 3))
    direction, order = 0.3 * space.bandwidth * rng.normal(size=(12, 3)), rng.permutation(12)
    end, carried = (
        metric.exp(direction, cloud),
        metric.parallel_transport(vectors, cloud, direction),
    )
    before = metric.inner_product(vectors[:, None], vectors, cloud)
    after = metric.inner_product(carried[:, None], carried, end)
    np.testing.assert_allclose(after, before, atol=1e-3 * float(before.max()))
    assert np.abs(np.asarray(carried) - vectors).max() > 0.1
    by_end = metric.parallel_transport(vectors, cloud, end_point=end[order])
    np.testing.assert_allclose(by_end, carried[:, order], atol=1e-2)


def test_the_mean_of_two_clouds_is_their_midpoint():
    a = even_sphere(15)
    b = np.random.default_rng(0).permutation(a * [1.3, 0.8, 1.0])
    metric = Manifold.from_clouds(a).metric
    mean = metric.frechet_mean(np.stack([a, b]), weights=[3, 1])
    expected = float(metric.dist(a, b)) * np.array([0.25, 0.75])
    np.testing.assert_allclose(metric.dist(mean, np.stack([a, b])), expected, rtol=1e-2)


def test_the_mean_is_stationary_and_ignores_the_order_of_clouds_and_rows():
    rng = np.random.default_rng(0)
    clouds, weights = rng.uniform(size=(4, 12, 2)), np.array([1.0, 1.0, 0.7, 1.0])
    metric = Manifold.from_clouds(clouds).metric
    mean = np.asarray(metric.frechet_mean(clouds, weights))
    logs = np.asarray(metric.log(clouds, mean))
    drift = metric.norm(np.average(logs, 0, weights), mean)
    assert drift < 0.012 * metric.norm(logs, mean).mean()

    shuffled = np.stack([rng.permutation(x) for x in np.roll(clouds, 1, 0)])
    other = metric.frechet_mean(shuffled, np.roll(weights, 1))
    assert sorted(other.tolist()) == sorted(mean.tolist())
    turn = Rotation.from_rotvec([0, 0, 2]).as_matrix()[:2, :2]
    turned = np.asarray(metric.frechet_mean(clouds @ turn + 3, weights))
    assert metric.dist((turned - 3) @ turn.T, mean) < 0.05 * metric.norm(logs, mean).mean()


def test_clouds_too_large_to_match_are_refused():
    cloud = np.random.default_rng(0).normal(size=(10_001, 2))
    with pytest.raises(ValueError, match="too large to match"):
        Manifold(10_001, 2, 0.01).metric.dist(cloud, 2 * cloud)


def test_the_sigmoid_kernel_has_its_own_distances():
    metric = Manifold(1, 1, 0.5, kernel="sigmoid").metric
    assert float(metric.dist([[0.0]], [[3.0]])) == pytest.approx(6 * 0.5**0.5, rel=5e-3)


def test_a_sharp_but_smooth_turn_can_be_followed_there_and_back():
    metric, cloud = Manifold(3, 2, 0.5).metric, np.array([[0, 0], [1.1, 0.1], [0.4, 1]])
    v = np.array([[0.87554, 0.64296], [-1.42618, 0.08096], [-0.0947, -0.8778]])
    end, velocity = metric.exp(v, cloud), metric.parallel_transport(v, cloud, v)
    np.testing.assert_allclose(metric.exp(-velocity, end), cloud, atol=2e-2)


def test_transport_along_a_long_path_comes_back():
    rng = np.random.default_rng(0)
    a, _, b = rng.normal(size=(3, 8, 2))
    metric, vectors = Manifold.from_clouds(a).metric, rng.normal(size=(2, 8, 2))
    there = metric.parallel_transport(vectors, a, end_point=b + 1)
    scale = float(metric.norm(vectors, a).max())
    before, after = metric.inner_product(*vectors, a), metric.inner_product(*there, b + 1)
    assert float(after) == pytest.approx(float(before), abs=1e-2 * scale**2)
    back = np.asarray(metric.parallel_transport(there, b + 1, end_point=a))
    assert metric.norm(back - vectors, a).max() < 0.03 * scale


@pytest.mark.parametrize("size", [1e-16, 1e-14, 1e-12, 1e-10, 1e-8])
def test_moves_near_rounding(size):
    a, v = np.random.default_rng(0).normal(size=(2, 8, 2))
    metric, b = Manifold.from_clouds(a).metric, a + size * v
    assert float(metric.dist(a, b)) == pytest.approx(float(metric.norm(b - a, a)), rel=3e-3, abs=0)
    np.testing.assert_allclose(metric.log(b, a), b - a, atol=1e-2 * size + 1e-15)
    np.testing.assert_allclose(metric.exp(size * v, a), b, rtol=0, atol=1e-2 * size + 1e-15)


def test_what_has_no_answer_is_refused():
    a, b = unlike(8, 2)
    with pytest.raises(ValueError, match="need quadrature='integral'"):
        Manifold(8, 2, 0.3, quadrature="points").metric.dist(a, b)
    a[1] = a[0]
    with pytest.raises(ValueError, match="base_point has repeated points"):
        Manifold(8, 2, 0.3).metric.log(b, a)
