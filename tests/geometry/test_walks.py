import pathlib
import runpy

import geomstats.backend as gs
import numpy as np
import pytest
import torch

import pointcloud_manifold as pcm
from tests.surfaces import FoldedPlane, Sphere, latent_space

SCRIPT = str(pathlib.Path(__file__).parents[2] / "examples" / "random_walks.py")
fibonacci_sphere = runpy.run_path(SCRIPT)["fibonacci_sphere"]


def random_sphere(n_points):
    cloud = np.random.default_rng(0).standard_normal((n_points, 3))
    return cloud / np.linalg.norm(cloud, axis=1, keepdims=True)


def random_cube(n_points, dim=3):
    return np.random.default_rng(0).uniform(size=(n_points, dim))


def space_of(cloud, k=0.5, **options):
    return pcm.PointCloudStatisticalManifold.from_clouds(cloud, k=k, **options)


def one_point_latent(function, dim=2, **options):
    """The latent space of a decoder to the single point `function(z)`, at bandwidth one."""
    space = pcm.PointCloudStatisticalManifold(1, function(torch.zeros(1, dim)).shape[1], 1.0)
    return pcm.LatentSpace(lambda z: function(z)[:, None], dim, space).equip_with_metric(**options)


def relu_decoder():
    rng = np.random.default_rng(0)
    first, bias, second, cloud = (
        torch.tensor(rng.standard_normal(shape), dtype=torch.float32)
        for shape in [(3, 8), (8,), (8, 48), (16, 3)]
    )
    return lambda z: cloud + (torch.relu(z @ first + bias) @ second).view(-1, 16, 3) / 4


def fisher_steps(walk, bandwidth):
    """2 arccos BC between consecutive clouds."""
    hellinger = pcm.distances.hellinger(walk[..., 1:, :, :], walk[..., :-1, :, :], bandwidth)
    return 2 * np.arccos(1 - np.asarray(hellinger) ** 2)


def euclidean_steps(walk, n_axes=1):
    return np.sqrt(np.square(np.diff(walk, axis=-1 - n_axes)).sum(tuple(range(-n_axes, 0))))


def whiten(vectors, matrix):
    return np.asarray(vectors).reshape(-1, len(matrix)) @ np.linalg.cholesky(np.asarray(matrix))


@pytest.mark.parametrize("k", [0.5, 1.0, 2.0])
@pytest.mark.parametrize("sample", [fibonacci_sphere, random_sphere, random_cube])
def test_steps_have_the_asked_hellinger_length(sample, k):
    cloud = sample(256)
    space = space_of(cloud, k)
    walk = np.asarray(space.metric.random_walk(cloud, 6, random_state=0))
    np.testing.assert_allclose(fisher_steps(walk, space.bandwidth), 0.02, rtol=0.05)


@pytest.mark.parametrize("step_size", [0.005, 0.02])
def test_the_damping_is_just_enough_to_bound_the_moves(step_size):
    cloud = fibonacci_sphere(256)
    space = space_of(cloud, k=1.0)
    walk = np.asarray(space.metric.random_walk(cloud, 4, step_size, random_state=0))
    shares = euclidean_steps(walk, 2) ** 2 / (256 * space.bandwidth**2 * step_size)
    assert 0.7 < shares.min() <= shares.max() < 1.05


@pytest.mark.parametrize("step_size", [1e-3, 0.3])
@pytest.mark.parametrize("k", [0.5, 2.0])
def test_other_step_sizes(k, step_size):
    cloud = fibonacci_sphere(64)
    space = space_of(cloud, k)
    walk = space.metric.random_walk(cloud, 2, step_size, random_state=0)
    np.testing.assert_allclose(fisher_steps(walk, space.bandwidth), step_size, rtol=0.25)


def test_it_stays_twice_as_near_the_sphere_as_a_euclidean_walk():
    cloud = fibonacci_sphere(256)
    metric = space_of(cloud).metric
    walk = metric.random_walk(cloud, 50, random_state=0)
    ours, euclidean = (
        np.sqrt(np.square(np.linalg.norm(x[1:], axis=2) - 1).mean(1))
        for x in (walk, metric.euclidean_walk_like(walk, random_state=1))
    )
    assert (euclidean >= 2 * ours).all()


@pytest.mark.parametrize("n_distinct", [1, 20])
def test_repeated_points(n_distinct):
    cloud = np.tile(random_sphere(n_distinct), (200 // n_distinct, 1))
    metric = pcm.PointCloudStatisticalManifold(200, 3, 0.2).metric
    walk = metric.random_walk(cloud, 3, random_state=0)
    np.testing.assert_allclose(fisher_steps(walk, 0.2), 0.02, rtol=0.25)


@pytest.mark.parametrize(
    ("shape", "bandwidth", "options"),
    [
        ((1, 3), 0.3, {}),
        ((100, 1), 0.01, {}),
        ((40, 2), np.diag([0.01, 0.04]), {}),
        ((17, 4), 0.3, {"rtol": 0.05}),
        ((30, 3), 0.2, {"quadrature": "points"}),
    ],
)
def test_other_dimensions_and_quadratures(shape, bandwidth, options):
    metric = pcm.PointCloudStatisticalManifold(*shape, bandwidth, **options).metric
    walk = metric.random_walk(random_cube(*shape), 2, random_state=0)
    lengths = metric.norm(walk[1:] - walk[:-1], (walk[1:] + walk[:-1]) / 2)
    np.testing.assert_allclose(lengths, 0.02, rtol=0.0101)


@pytest.mark.parametrize("k", [0.5, 1.0])
def test_the_matrix_free_draw_is_the_dense_one(k):
    cloud = random_sphere(60)
    space = space_of(cloud, k)
    matrix = np.asarray(space.metric.metric_matrix(cloud)) * 60 * space.bandwidth**2
    eigenvalues, axes = np.linalg.eigh(matrix + 1e-4 * np.eye(180))
    vector = np.asarray(space.metric.random_unit_tangent_vec(cloud, random_state=0)).ravel()
    white = axes * np.sqrt(eigenvalues) @ axes.T @ vector
    noise = np.random.default_rng(0).standard_normal(180)
    assert np.linalg.norm(white / np.linalg.norm(white) - noise / np.linalg.norm(noise)) < 0.01


def test_a_large_cloud_needs_no_matrix():
    cloud = fibonacci_sphere(20_000)  # Its matrix is far past the limit on dense ones.
    space = space_of(cloud, k=1.0)
    walk = space.metric.random_walk(cloud, 1, random_state=0)
    np.testing.assert_allclose(fisher_steps(walk, space.bandwidth), 0.02, rtol=0.05)


def test_far_apart_points_exhaust_the_krylov_space():
    cloud = 100 * fibonacci_sphere(32)
    metric = pcm.PointCloudStatisticalManifold(32, 3, 1.0, rtol=1e-6).metric
    noise = np.random.default_rng(0).standard_normal((32, 3))
    vector = metric.random_unit_tangent_vec(cloud, random_state=0)
    np.testing.assert_allclose(vector, 32**0.5 * noise / np.linalg.norm(noise), rtol=5e-3)


@pytest.fixture(params=["clouds", "latent"])
def start(request):
    """A metric, and one of its points."""
    if request.param == "latent":
        return latent_space(Sphere()).metric, np.array([0.3, -0.2])
    cloud = random_sphere(24)
    return space_of(cloud).metric, cloud


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("method", ["random_walk", "euclidean_walk"])
def test_walks_are_batched_seeded_and_keep_their_dtype(start, method, dtype):
    metric, point = start
    points = gs.from_numpy(np.tile(point.astype(dtype), (2, 1, *[1] * point.ndim)))
    walk = getattr(metric, method)
    walks = walk(points, 2, random_state=0)
    assert (type(walks), walks.dtype) == (type(points), points.dtype)
    assert walks.shape == (2, 1, 3, *point.shape)
    np.testing.assert_array_equal(walks[:, :, 0], points)
    np.testing.assert_array_equal(walks, walk(points, 2, random_state=np.random.default_rng(0)))
    assert not np.allclose(walks[0], walks[1])
    assert not np.allclose(walks, walk(points, 2, random_state=1))
    assert walk(points[:0], 2).shape == (0, 1, 3, *point.shape)
    assert walk(point, 0).shape == (1, *point.shape)


def test_a_flattened_space_takes_the_same_walk():
    cloud = random_sphere(24)
    space = space_of(cloud)
    metric = space.flattened().metric
    walk = metric.random_walk(cloud.ravel(), 2, random_state=0)
    expected = space.metric.random_walk(cloud, 2, random_state=0)
    np.testing.assert_array_equal(walk, expected.reshape(3, 72))
    assert metric.euclidean_walk_like(walk).shape == (3, 72)
    assert metric.random_unit_tangent_vec(cloud.ravel(), 2).shape == (2, 72)


def test_euclidean_walks_have_the_asked_steps(start):
    metric, point = start
    walk = np.asarray(metric.euclidean_walk(point, 5, 0.3, random_state=0))
    np.testing.assert_allclose(euclidean_steps(walk, point.ndim), 0.3)
    walks = np.asarray(metric.random_walk(np.stack([point, 2 * point]), 3, random_state=0))
    like = np.asarray(metric.euclidean_walk_like(walks, random_state=1))
    np.testing.assert_array_equal(like[:, 0], walks[:, 0])
    np.testing.assert_allclose(*(euclidean_steps(x, point.ndim) for x in (like, walks)))
    assert not np.allclose(like, walks)


def test_unit_vectors_are_fresh_and_keep_their_dtype(start):
    metric, point = start
    points = gs.from_numpy(np.stack([point, point]).astype(np.float32))
    vectors = metric.random_unit_tangent_vec(points, random_state=0)
    assert (vectors.shape, vectors.dtype) == (points.shape, points.dtype)
    assert not np.allclose(vectors[0], vectors[1])
    several = metric.random_unit_tangent_vec(gs.stack([points[0], 2 * points[0]]), 3, 0)
    assert several.shape == (2, 3, *point.shape)
    np.testing.assert_allclose(metric.norm(vectors, points), 1, rtol=1e-4)
    np.testing.assert_allclose(metric.norm(several[1], 2 * points[0]), 1, rtol=1e-4)
    assert metric.random_unit_tangent_vec(points[:0]).shape == (0, *point.shape)


@pytest.mark.parametrize("kind", ["clouds", "latent"])
def test_unit_vectors_are_isotropic(kind):
    if kind == "clouds":
        point = np.array([[0.0, 0.0], [0.6, 0.0], [0.0, 0.9]])
        metric = pcm.PointCloudStatisticalManifold(3, 2, 1.0).metric
    else:
        point = np.ones(2)
        metric = one_point_latent(lambda z: z @ z.new_tensor([[30, 0], [20, 0.5]])).metric
    matrix = metric.metric_matrix(point)
    assert np.linalg.cond(matrix) > 20
    white = whiten(metric.random_unit_tangent_vec(point, 4000, random_state=0), matrix)
    dim = len(matrix)
    np.testing.assert_allclose(dim * white.T @ white / 4000, np.eye(dim), atol=0.07)
    np.testing.assert_allclose(white.mean(0), 0, atol=0.04)


def test_latent_steps_have_the_inverse_metric_as_covariance():
    metric = one_point_latent(lambda z: z @ z.new_tensor([[5, 0], [3, 0.5]])).metric
    walks = metric.random_walk(np.zeros((2000, 2)), 1, random_state=0)
    white = whiten(walks[:, 1], metric.metric_matrix(np.zeros(2))) / 0.02
    np.testing.assert_allclose(2 * white.T @ white / 2000, np.eye(2), atol=0.07)


def test_a_walk_on_a_curved_surface_diffuses():
    surface, start = Sphere(), np.tile([0.5, 0.0], (1000, 1))
    walks = np.asarray(latent_space(surface).metric.random_walk(start, 10, random_state=0))
    np.testing.assert_allclose(surface.distance(walks[:, 4], walks[:, 5]), 0.02, rtol=0.015)
    spread = np.square(surface.distance(start, walks[:, -1])).mean()
    assert spread == pytest.approx(10 * 0.02**2, rel=0.1)


@pytest.mark.parametrize("pull_back", ["fisher", "euclidean"])
@pytest.mark.parametrize("step_size", [0.02, 0.3])
def test_a_relu_decoder_takes_steps_of_the_asked_length(pull_back, step_size):
    latent = pcm.LatentSpace(relu_decoder(), 3, pcm.PointCloudStatisticalManifold(16, 3, 0.4))
    latent.equip_with_metric(pull_back=pull_back)
    walks = latent.metric.random_walk(np.zeros((4, 3)), 10, step_size, random_state=0)
    clouds = np.asarray(latent.decode(walks))
    steps = fisher_steps(clouds, 0.4) if pull_back == "fisher" else euclidean_steps(clouds, 2)
    np.testing.assert_allclose(steps, step_size, rtol=0.05)


def test_steps_below_the_decoders_rounding():
    surface = FoldedPlane(torch.float32)
    walk = np.asarray(latent_space(surface).metric.random_walk([0.3, 0.2], 5, 1e-7, random_state=0))
    np.testing.assert_allclose(surface.distance(walk[1:], walk[:-1]), 1e-7, rtol=0.02)


@pytest.mark.parametrize(
    "function",
    [
        lambda z: z[:, :1] + z[:, 1:],
        lambda z: z.square().sum(1, keepdim=True),
        lambda z: torch.relu(z),
        lambda z: torch.relu(z + 0.5),
        lambda z: (z + 0.52).sqrt(),
    ],
    ids=["straight null space", "curved null space", "zero", "kinks", "edge of the domain"],
)
def test_singular_metrics(function):
    metric = one_point_latent(function).metric
    walks = metric.random_walk(np.full((8, 2), -0.49), 15, 0.05, random_state=0)
    images = function(torch.as_tensor(walks).view(-1, 2)).view(8, 16, -1).numpy()
    np.testing.assert_allclose(euclidean_steps(images), 0.05, rtol=0.02)


def test_a_singular_metric_has_unit_vectors():
    metric = one_point_latent(lambda z: z[:, :1] + z[:, 1:]).metric
    vectors = metric.random_unit_tangent_vec(np.zeros(2), 10, random_state=0)
    np.testing.assert_allclose(np.abs(np.asarray(vectors).sum(1)), 1, rtol=5e-3)


def test_a_metric_that_vanishes_everywhere_is_reported():
    metric = one_point_latent(lambda z: 0 * z).metric
    with pytest.raises(ValueError, match="base_point has no unit vectors"):
        metric.random_unit_tangent_vec(np.ones(2))
    with pytest.raises(pcm.ConvergenceError, match="step 1 of walk 0") as error:
        metric.random_walk(np.ones((3, 2)), random_state=0)
    np.testing.assert_array_equal(error.value.result, np.ones((3, 1, 2)))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("random_walk", {"n_steps": -1}, "n_steps must be an integer"),
        ("random_walk", {"step_size": 0}, "step_size must be a positive"),
        ("random_walk", {"random_state": "seed"}, "random_state"),
        ("random_walk", {"base_point": np.ones((3, 5))}, "base_point .* transposed"),
        ("random_walk", {"base_point": np.full((5, 3), np.nan)}, "base_point must be finite"),
        ("euclidean_walk", {"n_steps": 1.5}, "n_steps must be an integer"),
        ("euclidean_walk", {"step_size": np.inf}, "step_size must be a positive"),
        ("random_unit_tangent_vec", {"n_vectors": 0}, "n_vectors must be an integer"),
        ("random_unit_tangent_vec", {"base_point": None}, "base_point is needed"),
    ],
)
def test_bad_arguments_are_named(method, options, message):
    metric = pcm.PointCloudStatisticalManifold(5, 3, 0.3).metric
    with pytest.raises(ValueError, match=message):
        getattr(metric, method)(**{"base_point": random_cube(5), **options})


@pytest.mark.parametrize("shape", [(5, 3), (0, 5, 3)])
def test_a_walk_needs_a_time_axis(shape):
    metric = pcm.PointCloudStatisticalManifold(5, 3, 0.3).metric
    with pytest.raises(ValueError, match=r"walk must have shape \(\.\.\., n_steps \+ 1, 5, 3\)"):
        metric.euclidean_walk_like(np.ones(shape))
