"""Awkward arrays, decoders and bandwidths give the right answer or a clear error."""

import geomstats.backend as gs
import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import pointcloud_manifold as pcm
from pointcloud_manifold.solvers.boundary_value.secant import segment_limit
from tests.surfaces import Sphere, latent_space

Manifold = pcm.PointCloudStatisticalManifold
#: Each method, for two points and a vector.
CALLS = {
    "inner_product": lambda m, a, b, v: m.inner_product(v, b, a),
    "norm": lambda m, a, b, v: m.norm(v, a),
    "normalize": lambda m, a, b, v: m.normalize(v, a),
    "metric_matrix": lambda m, a, b, v: m.metric_matrix(a),
    "dist": lambda m, a, b, v: m.dist(a, b),
    "dist_broadcast": lambda m, a, b, v: m.dist_broadcast(a, b),
    "geodesic": lambda m, a, b, v: m.geodesic(a, b)([0, 1]),
    "shot": lambda m, a, b, v: m.geodesic(a, initial_tangent_vec=v)([0, 1]),
    "log": lambda m, a, b, v: m.log(b, a),
    "exp": lambda m, a, b, v: m.exp(v, a),
    "transport": lambda m, a, b, v: m.parallel_transport(b, a, direction=v),
    "transport to": lambda m, a, b, v: m.parallel_transport(v, a, end_point=b),
    "random_walk": lambda m, a, b, v: m.random_walk(a, 1, random_state=0),
    "unit vector": lambda m, a, b, v: m.random_unit_tangent_vec(a, random_state=0),
    "curvature": lambda m, a, b, v: m.curvature(v, b, b, a),
    "sectional_curvature": lambda m, a, b, v: m.sectional_curvature(v, b, a),
    "inner_coproduct": lambda m, a, b, v: m.inner_coproduct(v, b, a),
    "log_volume_element": lambda m, a, b, v: m.log_volume_element(a),
}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.fixture(params=["clouds", "latent"])
def case(request):
    """A metric, a point of whole numbers, and a point and a vector that float16 holds exactly."""
    if request.param == "latent":
        metric, a, v = latent_space(Sphere()).metric, np.array([1.0, 0]), np.array([-1, 2]) / 16
    else:
        metric = Manifold(2, 2, 0.75).metric
        a, v = np.array([[0.0, 0], [2, 1]]), np.array([[1, 0], [-1, 2]]) / 16
    return metric, a, a + v[::-1], v


@pytest.mark.parametrize("name", CALLS)
def test_any_kind_of_array_is_taken_and_float32_stays(case, name):
    metric, a, b, v = case
    expected = CALLS[name](metric, *(gs.from_numpy(x.astype(np.float32)) for x in (a, b, v)))
    assert expected.dtype == gs.float32
    strided = np.repeat(b[::-1], 2, 0)[::-2]
    strided.flags.writeable = False
    found = CALLS[name](metric, a.astype(int).tolist(), strided, v.astype(np.float16))
    assert found.dtype == gs.float64
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_empty_batches_and_nan(case, name):
    metric, *arguments = case
    assert len(CALLS[name](metric, *(x[None][:0] for x in arguments))) == 0
    with pytest.raises(ValueError, match=r"point.* must be finite, got NaN"):
        CALLS[name](metric, arguments[0] * np.nan, *arguments[1:])


def test_equal_points_and_zero_vectors(case):
    metric, a, b, v = case
    expected = {
        "norm": 0,
        "normalize": 0 * v,
        "dist": 0,
        "geodesic": [a, a],
        "shot": [a, a],
        "log": 0 * v,
        "exp": a,
        "transport": a,
        "transport to": 0 * v,
        "curvature": 0 * v,
        "sectional_curvature": 0,
    }
    for name, value in expected.items():
        np.testing.assert_allclose(CALLS[name](metric, a, a, 0 * v), value, atol=1e-12)
    np.testing.assert_array_equal(metric.parallel_transport(0 * v, a, end_point=b), 0 * v)
    np.testing.assert_array_equal(metric.frechet_mean([a, a]), a)


def test_the_size_of_weights_and_of_a_planes_vectors_is_immaterial(case):
    metric, a, b, v = case
    found = metric.frechet_mean([a, b], [1e12, 1e12])
    np.testing.assert_allclose(found, metric.frechet_mean([a, b]))
    found = metric.sectional_curvature(1e12 * v, 1e-12 * b, a)
    np.testing.assert_allclose(found, metric.sectional_curvature(v, b, a))


@pytest.mark.skipif("pytorch" not in gs.__name__, reason="needs the pytorch backend")
def test_the_norm_of_zero_has_a_zero_gradient(case):
    metric, a, _, v = case
    inputs = [torch.tensor(x, requires_grad=True) for x in (0 * v, a)]
    assert not any(x.any() for x in torch.autograd.grad(metric.norm(*inputs), inputs))


@pytest.mark.parametrize(("seed", "unit"), [(0, 1e-9), (1, 1.0), (2, 1e9)])
def test_distances_ignore_row_order_rigid_motion_and_units(seed, unit):
    rng, (a, b) = np.random.default_rng(seed), normal(2, 6, 3, seed=seed)
    turn, shift = Rotation.from_rotvec(rng.normal(size=3)).as_matrix(), 1e4 * rng.normal(size=3)
    moved = (unit * (rng.permutation(x) @ turn + shift) for x in (a, b))
    found = Manifold(6, 3, 0.5 * unit).metric.dist(*moved)
    assert float(found) == pytest.approx(float(Manifold(6, 3, 0.5).metric.dist(a, b)), rel=3e-3)


@pytest.mark.parametrize("sigma", [1e-3, 1e-9])
def test_at_a_tiny_bandwidth_points_move_straight(sigma):
    (a, b, v), metric = normal(3, 8, 2), Manifold(8, 2, sigma).metric
    result = metric.solve_geodesic(a, b)
    expected = float(pcm.distances.earth_movers(a, b)) / sigma
    assert (float(result.length), result.n_segments) == (pytest.approx(expected, rel=1e-3), 32)
    np.testing.assert_allclose(metric.frechet_mean([a, b]), result.nodes[16], atol=1e-3)
    np.testing.assert_allclose(metric.log(b, a), result.nodes[-1] - result.nodes[0], atol=1e-2)
    np.testing.assert_allclose(metric.exp(v, a), a + v, atol=1e-2)
    np.testing.assert_allclose(metric.parallel_transport(b, a, direction=v), b, atol=1e-2)


def test_a_vector_that_throws_overlapping_points_far_apart():
    pair = np.array([[1.0], [-1.0]])
    cloud = np.concatenate([0.4 * pair, [[1e5]]])
    metric, v = Manifold(3, 1, 1.0).metric, np.concatenate([1000 * pair, [[1000]]])
    end = np.asarray(metric.exp(v, cloud))
    # The pair and the far point are independent, so each keeps its own speed.
    expected = 1.5**0.5 * float(metric.norm(v * [[1], [1], [0]], cloud))
    np.testing.assert_allclose(end[:, 0] - [0, 0, 1e5], [expected, -expected, 1000], rtol=1e-2)


def test_fast_points_that_meet_on_the_way_turn_as_slow_ones_do():
    metric, mirror = Manifold(2, 2, 1.0).metric, np.array([[1.0], [-1.0]])
    headings, carried = [], []
    for speed in (20.0, 1000.0):
        cloud, v = mirror * [-0.37 * speed, 0.6], mirror * [speed, 0]
        before, end = np.asarray(metric.geodesic(cloud, initial_tangent_vec=v)([0.8, 1.0]))
        headings.append((end - before) / (0.2 * speed))
        carried.append(metric.parallel_transport([[1.0, 1.0], [1.0, 0.0]], cloud, direction=v))
    assert abs(headings[0][0, 1]) > 0.5
    np.testing.assert_allclose(headings[1], headings[0], atol=1e-2)
    np.testing.assert_allclose(carried[1], carried[0], atol=2e-2)


def test_on_a_long_way_a_cloud_takes_the_shape_that_is_cheapest_to_move():
    metric, pair = Manifold(2, 1, 1.0).metric, np.array([[0.0], [1.0]])
    norms = np.asarray(metric.norm(pair**0, np.linspace(1, 5, 81)[:, None, None] * pair))
    assert norms.min() < 0.85 * norms[0]
    assert float(metric.dist(pair, pair + 2000)) / 2000 == pytest.approx(norms.min(), rel=1e-2)


@pytest.mark.parametrize("sigma", [1e3, 1e12])
def test_at_a_huge_bandwidth_only_the_centroid_counts(sigma):
    (a, b), metric = normal(2, 8, 2), Manifold(8, 2, sigma).metric
    expected = np.linalg.norm((a - b).mean(0)) / sigma
    assert float(metric.dist(a, b)) == pytest.approx(expected, rel=3e-3, abs=0)
    with pytest.raises(ValueError, match="singular at base_point"):
        metric.sectional_curvature(a, b, a)


@pytest.mark.parametrize("name", ["dist", "exp", "random_walk"])
@pytest.mark.parametrize("unit", [1e-50, 1e200])
def test_units_beyond_the_limits_are_refused(name, unit):
    with pytest.raises(ValueError, match="bandwidth must be between"):
        CALLS[name](Manifold(3, 2, unit).metric, *unit * normal(3, 3, 2))


def test_the_paths_of_large_clouds_get_fewer_segments():
    # To show this through `dist` would take the gigabytes that the limit is there to save.
    solver = pcm.solvers.SecantSolver()
    small, large, huge = (segment_limit(solver, 3 * n) for n in (500, 10_000, 1_000_000))
    assert small == solver.max_segments
    assert 2**23 < large * 3 * 10_000 <= 2**24
    assert huge == 128


def test_a_matrix_solved_in_parts_keeps_its_order():
    # Large points make for several parts. These are too close together to need a solver.
    metric = Manifold(500, 2, 1e-3).metric
    line = np.c_[np.arange(500.0), np.zeros(500)]
    heights = 1e-10 * np.arange(6.0) ** 2
    clouds = line + heights[:, None, None] * [0, 1]
    expected = np.abs(heights[:3, None] - heights) / 1e-3
    np.testing.assert_allclose(metric.dist_broadcast(clouds[:3], clouds), expected, rtol=3e-3)


def test_the_entry_of_a_matrix_that_fails_is_named():
    solver, codes = pcm.solvers.SecantSolver(max_iterations=1), 1.5 * normal(2, 2)
    metric = latent_space(Sphere(), solver=solver).metric
    with pytest.raises(pcm.ConvergenceError, match=r"Pair 4 is the matrix's entry \(2, 0\)"):
        metric.dist_broadcast(codes[[0, 0, 1]], codes[[0, 0]])


@pytest.mark.parametrize(
    "weights",
    [np.zeros((2, 2)), np.eye(4, 2), normal(9, 2) / 3, np.ones((2, 2))],
    ids=["constant", "unused coordinates", "more codes than coordinates", "rank one"],
)
def test_a_singular_decoder_has_the_geometry_of_its_image(weights):
    matrix = torch.from_numpy(weights)
    space = Manifold(1, 2, 1.0)
    latent = pcm.LatentSpace(lambda z: (z @ matrix).sinh()[:, None], len(weights), space)
    metric, (a, b, v, w) = latent.metric, normal(4, len(weights)) / 2

    def image(z):
        return np.sinh(np.asarray(z) @ weights)

    def push(vector, z):
        return np.cosh(np.asarray(z) @ weights) * (np.asarray(vector) @ weights)

    end = metric.exp(v, a)
    for found, expected in [
        (metric.dist(a, b), np.linalg.norm(image(b) - image(a))),
        (image(end), image(a) + push(v, a)),
        (push(metric.log(b, a), a), image(b) - image(a)),
        (push(metric.parallel_transport(w, a, direction=v), end), push(w, a)),
        (image(metric.frechet_mean([a, b])), (image(a) + image(b)) / 2),
    ]:
        np.testing.assert_allclose(found, expected, atol=3e-3)
    with pytest.raises(ValueError, match="singular at base_point"):
        metric.sectional_curvature(v, w, a)


def test_a_mean_whose_first_guess_is_outside_the_domain():
    def holed(z):
        return (z + 0 * (z.square().sum(1, keepdim=True) - 0.04).sqrt())[:, None] * weights(z)

    def weights(z):
        return 1 + 4 * z.square().sum(1)[:, None, None]

    metric = pcm.LatentSpace(holed, 2, Manifold(1, 2, 1.0)).metric
    points = np.array([[1.0, 0.0], [-0.4, 0.3], [-0.4, -0.3]])  # Their average lies in the hole.
    with pytest.raises(ValueError, match="NaN or infinite at the code"):
        metric.norm(points[0], points.mean(0))
    mean, images = metric.frechet_mean(points), holed(torch.from_numpy(points))[:, 0]
    assert metric.squared_dist(mean, points).sum() < metric.squared_dist(points[0], points).sum()
    assert float(holed(torch.as_tensor(mean)[None])[0, 0, 0]) > 0.9 * float(images.mean(0)[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_decoder_is_told_the_cure(dtype):
    decoder, space = pcm.nn.MLPDecoder(2, 4, widths=(8,)), Manifold(4, 3, 0.1)
    metric = pcm.LatentSpace(decoder, 2, space).metric
    decoder.to(dtype)
    for call in (lambda: pcm.LatentSpace(decoder, 2, space), lambda: metric.dist([0, 0], [1, 1])):
        with pytest.raises(ValueError, match=r"use decoder.float\(\)"):
            call()


class Cube(torch.autograd.Function):
    """Its second backward pass leaves torch, so that it cannot be batched."""

    @staticmethod
    def forward(ctx, x, slope=None):
        ctx.slope = 3 * x.detach() ** 2 if slope is None else slope
        return x**3 if slope is None else torch.from_numpy(x.detach().numpy() * slope.numpy())

    @staticmethod
    def backward(ctx, gradient):
        return Cube.apply(gradient, ctx.slope), None


@pytest.mark.parametrize("cube", [lambda z: z**3, lambda z: Cube.apply(z, None)])
def test_the_matrix_of_many_dimensions_whether_or_not_the_decoder_can_be_batched(cube):
    latent = pcm.LatentSpace(lambda z: cube(z).cumsum(1).view(-1, 3, 3), 9, Manifold(3, 3, 1.0))
    codes = normal(3, 9)
    jacobians = np.tri(9) * 3 * codes[:, None] ** 2
    found = latent.equip_with_metric(pull_back="euclidean").metric.metric_matrix(codes)
    np.testing.assert_allclose(found, jacobians.swapaxes(1, 2) @ jacobians, rtol=1e-9)
    np.testing.assert_allclose(latent.metric.metric_matrix(codes[0]), found[0], rtol=1e-9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda space, x: space.metric.metric_matrix(x), "900,000,000 entries"),
        (lambda space, x: space.metric.cometric_matrix(x), "900,000,000 entries"),
        (lambda space, x: space.metric.log_volume_element(x), "900,000,000 entries"),
        (lambda space, x: space.metric.riemann_tensor(x), "dense tensors"),
        (lambda space, x: space.metric.random_walk(x, 10**9), "n_steps asks for"),
        (lambda space, x: space.metric.euclidean_walk(x, 10**9), "n_steps asks for"),
        (lambda space, x: space.metric.random_unit_tangent_vec(x, 10**9), "n_vectors asks for"),
        (lambda space, x: space.random_tangent_vec(x, 10**9), "n_samples asks for"),
        (lambda space, x: space.random_point(10**9), "n_samples asks for"),
    ],
)
def test_what_cannot_fit_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(Manifold(10_000, 3, 0.01), normal(10_000, 3))
