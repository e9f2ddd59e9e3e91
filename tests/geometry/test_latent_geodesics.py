import geomstats.backend as gs
import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.optimize import brentq

import pointcloud_manifold as pcm
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.solvers import SecantSolver, SplineAdamSolver, Status
from tests.surfaces import FoldedPlane, Sphere, WarpedSpace, latent_space

under_torch = pytest.mark.skipif("pytorch" not in gs.__name__, reason="needs the pytorch backend")


def pairs(surface, count, scale=1.0):
    a, b = np.random.default_rng(0).uniform(-1, 1, (2, count, surface.dim))
    return a, a + scale * (b - a)


@pytest.mark.parametrize("kind", [Sphere, WarpedSpace, FoldedPlane])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1.0, 1e-2, 1e-6])
def test_distances_match_closed_forms(kind, dtype, scale):
    surface = kind(dtype)
    a, b = pairs(surface, 12, scale)
    # For one point both agree. The next test takes the folds, which need long paths, to a lattice.
    pull_back = "euclidean" if kind is FoldedPlane and scale == 1 else "fisher"
    distances = latent_space(surface, pull_back=pull_back).metric.dist(gs.array(a), gs.array(b))
    assert distances.dtype == gs.float64
    np.testing.assert_allclose(distances, surface.distance(a, b), rtol=3e-3)


@pytest.mark.parametrize("kind", [Sphere, FoldedPlane])
def test_distances_of_many_points_far_apart_scale_with_the_bandwidth(kind):
    surface, offsets = kind(), 9.0 * torch.arange(130.0).double()[:, None]
    space = pcm.PointCloudStatisticalManifold(130, 3, bandwidth=0.05)
    latent = pcm.LatentSpace(lambda z: surface(z) + offsets, 2, space)
    a, b = pairs(surface, 3)
    expected = surface.distance(a, b)
    np.testing.assert_allclose(latent.metric.dist(a, b), expected / 0.05, rtol=3e-3)
    latent.equip_with_metric(pull_back="euclidean")
    np.testing.assert_allclose(latent.metric.dist(a, b), expected * 130**0.5, rtol=3e-3)


def test_a_latent_space_of_many_dimensions():
    space = pcm.PointCloudStatisticalManifold(8, 3, bandwidth=1.0)
    latent = pcm.LatentSpace(lambda z: z.sinh().view(-1, 8, 3), 24, space)
    a, b = np.random.default_rng(0).normal(size=(2, 24))
    distance = latent.equip_with_metric(pull_back="euclidean").metric.dist(a, b)
    assert float(distance) == pytest.approx(np.linalg.norm(np.sinh(a) - np.sinh(b)), rel=3e-3)


def test_where_kernels_overlap_the_length_is_the_integral_of_the_speed():
    space = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=1.0)
    latent = pcm.LatentSpace(lambda z: torch.stack([z, -z], 1), 1, space)
    speeds = latent.metric.norm([1.0], 0.2 + 2.8 * (np.arange(400)[:, None] + 0.5) / 400)
    expected = 2.8 * float(speeds.mean())
    assert expected < 2.6
    assert float(latent.metric.dist([0.2], [3.0])) == pytest.approx(expected, rel=3e-3)


def test_geodesic_and_log_follow_the_great_circle():
    surface = Sphere()
    metric, (a, b) = latent_space(surface).metric, pairs(surface, 5)
    x, y, angle = surface.image(a), surface.image(b), surface.distance(a, b)[:, None]
    path = metric.geodesic(gs.array(a), gs.array(b))
    assert path(gs.linspace(0.0, 1.0, 7)).shape == (5, 7, 2)
    np.testing.assert_array_equal(path([0.0, 1.0]), np.stack([a, b], 1))
    expected = (np.sin(0.7 * angle) * x + np.sin(0.3 * angle) * y) / np.sin(angle)
    np.testing.assert_allclose(surface.image(path(0.3)[:, 0]), expected, atol=5e-3)
    log = np.asarray(metric.log(gs.array(b), gs.array(a)))
    velocity = (surface.image(a + 1e-6 * log) - x) / 1e-6
    expected = (y - np.cos(angle) * x) / np.sin(angle)
    np.testing.assert_allclose(velocity / angle, expected, atol=5e-3)


def test_the_path_goes_round_a_hill_that_the_straight_line_crosses():
    def hill(z):
        return torch.cat([z, 6 * torch.exp(-8 * (z * z).sum(1, keepdim=True))], 1)[:, None]

    latent = pcm.LatentSpace(hill, 2, pcm.PointCloudStatisticalManifold(1, 3, 1.0))
    assert 2 < latent.metric.dist([-1.0, 0.0], [1.0, 0.0]) < 3


def round_hill(dim, height, n_round=None):
    """A metric with a hill that is round in the first `n_round` coordinates, and two far feet."""

    def decoder(z):
        square = z[:, :n_round].square().sum(1, keepdim=True)
        return torch.cat([z, height * torch.exp(-4 * square)], 1)[..., None]

    latent = pcm.LatentSpace(decoder, dim, pcm.PointCloudStatisticalManifold(dim + 1, 1, 1.0))
    return latent.equip_with_metric(pull_back="euclidean").metric, np.outer([-2, 2], np.eye(dim)[0])


def way_round(height):
    """Return the length and the least radius of the geodesic, from Clairaut's relation."""

    def integral(least, integrand):
        def along(angle):  # The radius is least / cos(angle), which removes the singularity.
            radius = least / np.cos(angle)
            return np.hypot(1, 8 * height * radius * np.exp(-4 * radius**2)) * integrand(radius)

        return quad(along, 0, np.arccos(least / 2))[0]

    least = brentq(lambda x: integral(x, lambda radius: 1) - np.pi / 2, 0.2, 1.9)
    return 2 * integral(least, lambda radius: radius**2 / least), least


@pytest.mark.parametrize(
    ("dim", "height", "n_round"), [(2, 0.7, 2), (4, 5.0, 4), (4, 0.7, 4), (32, 1.0, 2)]
)
def test_the_way_over_the_top_of_a_round_hill_is_left(dim, height, n_round):
    metric, feet = round_hill(dim, height, n_round)
    assert float(metric.dist(*feet)) == pytest.approx(way_round(height)[0], rel=3e-3)


@pytest.mark.parametrize("dim", [2, 3, 4])
def test_paths_beside_the_top_of_a_low_hill_leave_it_too(dim):
    metric, feet = round_hill(dim, 0.7)
    offsets = np.array([0, 1e-3, 1e-2, 3e-2, 0.1])
    moved = feet[:, None] + np.outer(offsets, np.eye(dim)[1])
    assert (np.asarray(metric.dist(*moved)) < 1.001 * way_round(0.7)[0]).all()


@pytest.mark.parametrize("dim", [2, 4])
def test_a_mean_does_not_stay_on_a_hilltop(dim):
    metric, feet = round_hill(dim, 5.0)
    mean, (length, radius) = metric.frechet_mean(feet), way_round(5.0)
    assert np.linalg.norm(mean) == pytest.approx(radius, abs=0.02)
    np.testing.assert_allclose(metric.dist(mean, feet), length / 2, rtol=5e-3)
    np.testing.assert_array_equal(metric.frechet_mean(feet[::-1]), mean)


def test_paths_stay_inside_the_decoders_domain():
    def dome(z):
        return torch.cat([z, (1 - (z * z).sum(1, keepdim=True)).sqrt()], 1)[:, None]

    metric = pcm.LatentSpace(dome, 2, pcm.PointCloudStatisticalManifold(1, 3, 1.0)).metric
    assert float(metric.dist([0.8, 0.0], [0.0, 0.8])) == pytest.approx(np.arccos(0.36), rel=3e-3)
    for call in (metric.dist, metric.norm):
        with pytest.raises(ValueError, match=r"NaN or infinite at the code \[2.0, 0.0\]"):
            call([0.5, 0.0], [2.0, 0.0])


def test_pairwise_and_broadcast_distances():
    surface = Sphere()
    metric, (points, _) = latent_space(surface).metric, pairs(surface, 5)
    points[4] = points[0]
    expected = np.stack([surface.distance(points, point[None]) for point in points])
    np.testing.assert_allclose(metric.dist_pairwise(gs.array(points)), expected, rtol=3e-3)
    matrix = metric.dist_broadcast(gs.array(points), gs.array(points))
    np.testing.assert_allclose(matrix, expected, rtol=3e-3)
    np.testing.assert_allclose(matrix, matrix.T, rtol=1e-12)
    assert metric.dist(points[:0], points[0]).shape == (0,)
    assert metric.dist_pairwise(points[:1]).tolist() == [[0.0]]
    assert metric.log(points[0], points[0]).tolist() == [0.0, 0.0]


def test_a_collapsed_decoder_has_no_lengths():
    space = pcm.PointCloudStatisticalManifold(4, 2, 1.0)
    metric = pcm.LatentSpace(lambda z: z.relu()[:, None].expand(-1, 4, -1), 2, space).metric
    assert metric.dist([-1.0, -2.0], [-3.0, -1.0]) == 0
    assert float(metric.dist([-1.0, -2.0], [3.0, -1.0])) == pytest.approx(3, rel=3e-3)
    assert np.isfinite(np.asarray(metric.log([3.0, -1.0], [-1.0, -2.0]))).all()


class Reads(torch.overrides.TorchFunctionMode):
    """Counts the calls at which the host would wait for a device."""

    NAMES = ("nonzero", "item", "tolist", "cpu", "equal", "__bool__", "__int__", "__float__")
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.NAMES
        return function(*args, **(kwargs or {}))


def test_the_host_reads_once_an_iteration_and_a_few_times_for_each_grid(monkeypatch):
    monkeypatch.setattr(dispatch, "may_wait", lambda tensor: False)  # As on a GPU.
    metric, feet = round_hill(4, 5.0)
    with Reads() as reads:
        iterations = int(metric.solve_geodesic(*feet).iterations)
    assert 40 < iterations < reads.count < iterations + 40


def test_the_result_has_a_status_nodes_and_iterations():
    a, b = pairs(Sphere(), 3)
    result = latent_space(Sphere()).metric.solve_geodesic(a, b)
    assert result.status.tolist() == [Status.CONVERGED] * 3
    assert result.nodes.shape == (3, int(result.n_segments.max()) + 1, 2)
    assert (result.iterations > 1).all()


@pytest.mark.parametrize(
    ("limit", "status"),
    [({"max_iterations": 3}, Status.MAX_ITERATIONS), ({"max_segments": 32}, Status.MAX_SEGMENTS)],
)
def test_failure_raises_and_carries_the_result(limit, status):
    metric = latent_space(FoldedPlane(), solver=SecantSolver(**limit)).metric
    with pytest.raises(pcm.ConvergenceError, match=f"1 of 2 .* at {next(iter(limit))}") as caught:
        metric.dist([[0.9, 0.5], [-1.0, -1.0]], [0.9, 0.5])
    assert caught.value.result.status.tolist() == [Status.CONVERGED, status]
    assert gs.is_array(caught.value.result.length)


def test_the_papers_solver_finds_a_smooth_geodesic():
    surface, solver = Sphere(), SplineAdamSolver(n_steps=400, n_samples=200, learning_rate=2e-3)
    a, b = np.array([[0.9, 0.0]]), np.array([[0.0, 0.9]])
    result = latent_space(surface, solver=solver).metric.solve_geodesic(a, b)
    np.testing.assert_allclose(result.length, surface.distance(a, b), rtol=3e-3)
    assert (result.status.tolist(), result.iterations.tolist()) == ([Status.UNCHECKED], [400])


@under_torch
def test_distances_have_a_gradient_even_at_zero():
    surface = Sphere()
    a, b = (torch.tensor(x) for x in pairs(surface, 4))
    b[0] = a[0]
    ends = [a.requires_grad_(), b.requires_grad_()]
    ours = torch.autograd.grad(latent_space(surface).metric.dist(a, b).sum(), ends)
    exact = 2 * ((surface.embed(a) - surface.embed(b)).norm(dim=1) / 2).asin()
    torch.testing.assert_close(ours, torch.autograd.grad(exact.sum(), ends), atol=1e-2, rtol=0)


class Zigzag(torch.nn.Module):
    """Flat space in coordinates with hundreds of kinks: a shear by a random ReLU network."""

    def __init__(self, dim, unit=torch.relu):
        super().__init__()
        rng, self.dim, self.unit = np.random.default_rng(1), dim, unit
        self.register_buffer("inner", torch.tensor(rng.normal(size=(dim // 2, 600))))
        self.register_buffer("shifts", torch.tensor(rng.normal(size=600)) * (dim / 8) ** 0.5)
        self.register_buffer("outer", torch.tensor(rng.normal(size=(600, dim // 2))) / 25)

    def forward(self, z):
        x, y = z.chunk(2, 1)
        shear = self.unit(x @ self.inner + self.shifts) @ self.outer
        return torch.cat([x, y + shear], 1)[..., None]

    def metric(self, **options):
        latent = pcm.LatentSpace(
            self, self.dim, pcm.PointCloudStatisticalManifold(self.dim, 1, 1.0)
        )
        return latent.equip_with_metric(pull_back="euclidean", **options).metric

    def length(self, nodes, n_pieces):
        """The length of polylines ``(B, T + 1, dim)``. With one piece, that is the distance."""
        nodes = torch.as_tensor(nodes).mT
        codes = torch.nn.functional.interpolate(nodes, n_pieces + 1, None, "linear", True).mT
        images = self(codes.flatten(0, 1)).view(codes.shape)
        return images.diff(dim=1).norm(dim=2).sum(1).numpy()


@pytest.mark.parametrize("dim", [2, 16])
def test_among_many_kinks_lengths_are_true_and_tolerances_are_met(dim):
    decoder = Zigzag(dim)
    (a, b), work = pairs(decoder, 4), []
    for rtol in (None, 1e-3):
        result = decoder.metric(solver=SecantSolver(rtol)).solve_geodesic(a, b)
        np.testing.assert_allclose(result.length, decoder.length(result.nodes, 4096), rtol=2e-3)
        np.testing.assert_allclose(result.length, decoder.length(result.nodes, 1), rtol or 2e-2)
        work.append(int((result.iterations * result.n_segments).sum()))
    assert work[0] < work[1] / (1 if dim == 2 else 5)


@pytest.mark.parametrize(("unit", "rtol"), [(torch.relu, 5e-3), (torch.nn.functional.silu, 1e-5)])
def test_a_deep_distance_does_not_depend_on_its_batch(unit, rtol):
    decoder = Zigzag(16, unit)
    metric, (codes, _) = decoder.metric(), pairs(decoder, 4)
    codes[3] = 0.999 * codes[0]  # This pair crosses few kinks, and is solved differently.
    alone = [float(metric.dist(codes[0], code)) for code in codes]
    np.testing.assert_allclose(metric.dist_pairwise(codes)[0], alone, rtol=rtol)


def test_a_deep_smooth_decoder_keeps_the_tight_tolerance():
    decoder = Zigzag(16, torch.nn.functional.silu)
    metric, (a, b) = decoder.metric(), pairs(decoder, 3)
    exact = decoder.length(np.stack([a, b], 1), 1)
    np.testing.assert_allclose(metric.dist(a, b), exact, rtol=2e-3)
    images = [
        decoder(torch.tensor(z))[..., 0] for z in (a, b, a + 1e-6 * np.asarray(metric.log(b, a)))
    ]
    misses = ((images[2] - images[0]) / 1e-6 - (images[1] - images[0])).norm(dim=1)
    assert (misses.numpy() < 5e-3 * exact).all()


@under_torch
def test_a_deep_distance_has_an_accurate_gradient():
    decoder = Zigzag(16, torch.nn.functional.silu)
    a, b = (torch.tensor(x).requires_grad_() for x in pairs(decoder, 3))
    (ours,) = torch.autograd.grad(decoder.metric().dist(a, b).sum(), a)
    (exact,) = torch.autograd.grad((decoder(a) - decoder(b)).norm(dim=1).sum(), a)
    assert ((ours - exact).norm(dim=1) < 1e-2 * exact.norm(dim=1)).all()


def test_no_segment_jumps_between_codes_whose_clouds_differ_by_a_slide():
    angles = torch.arange(24.0).double() * np.pi / 12

    def ring(z):  # The first code slides the points along the ring, which swells on the way.
        turns, radius = angles + z[:, :1] / 2, 1 + 0.3 * torch.exp(-8 * z[:, :1].square())
        return torch.stack([radius * turns.cos(), radius * turns.sin()], 2)

    metric = pcm.LatentSpace(ring, 1, pcm.PointCloudStatisticalManifold(24, 2, 0.3)).metric
    speeds = metric.norm([1.0], (np.arange(200)[:, None] + 0.5) / 100 - 1)
    assert float(metric.dist([-1.0], [1.0])) == pytest.approx(float(speeds.sum()) / 100, rel=3e-3)


@pytest.mark.parametrize("kind", [Sphere, FoldedPlane])
def test_a_tolerance_that_no_grid_can_meet_fails_early(kind):
    metric = latent_space(kind(), solver=SecantSolver(rtol=1e-10)).metric
    with pytest.raises(pcm.ConvergenceError, match="at max_segments") as caught:
        metric.dist([0.9, 0.5], [-1.0, -1.0])
    assert caught.value.result.n_segments == 64


def test_a_wall_across_all_paths_is_reported_early():
    def walled(z):
        return (z + 0 * (z[:, :1].abs() - 0.2).sqrt())[:, None]

    metric = pcm.LatentSpace(walled, 2, pcm.PointCloudStatisticalManifold(1, 2, 1.0)).metric
    with pytest.raises(pcm.ConvergenceError, match="NaN or infinite on every path") as caught:
        metric.dist([-1.0, 0.0], [1.0, 0.3])
    assert caught.value.result.n_segments == 64


@pytest.mark.parametrize(("rtol", "error"), [(None, 5e-3), (1e-4, 1e-4)])
def test_a_wide_smooth_decoder_meets_its_tolerance(rtol, error):
    decoder = Zigzag(96, torch.nn.functional.silu)
    result = decoder.metric(solver=SecantSolver(rtol)).solve_geodesic(*pairs(decoder, 2))
    np.testing.assert_allclose(result.length, decoder.length(result.nodes, 1), rtol=error)
    np.testing.assert_allclose(result.length, decoder.length(result.nodes, 1024), rtol=error / 2)


def test_a_quick_smooth_turn_is_not_taken_for_a_kink():
    def decoder(z):  # Flat space, in coordinates that bend only near the start.
        return torch.cat([z[:, :1], z[:, 1:] + 0.1 * torch.exp(-12 * z[:, :1])], 1)[..., None]

    latent = pcm.LatentSpace(decoder, 4, pcm.PointCloudStatisticalManifold(4, 1, 1.0))
    ends = torch.tensor([[0.0, 0, 0, 0], [1, 0, 0, 0]], dtype=torch.float64)
    result = latent.equip_with_metric(pull_back="euclidean").metric.solve_geodesic(*ends.numpy())
    assert float(result.length) == pytest.approx(float(decoder(ends).diff(dim=0).norm()), rel=2e-3)
    assert result.n_segments <= 32


def test_among_kinks_and_overlapping_kernels_a_tighter_tolerance_gives_a_shorter_path():
    network, cloud = Zigzag(16), torch.tensor(np.random.default_rng(2).normal(size=(8, 2)))
    space = pcm.PointCloudStatisticalManifold(8, 2, bandwidth=0.7)
    latent = pcm.LatentSpace(lambda z: cloud + network(z).view(-1, 8, 2) / 3, 16, space)
    (a, b), lengths = pairs(network, 2), []
    for rtol in (None, 2e-3):
        metric = latent.equip_with_metric(solver=SecantSolver(rtol)).metric
        result = metric.solve_geodesic(a, b)
        codes = torch.nn.functional.interpolate(
            torch.as_tensor(result.nodes).mT, 1025, None, "linear", True
        ).mT.numpy()
        steps = metric.norm(np.diff(codes, axis=1), (codes[:, 1:] + codes[:, :-1]) / 2)
        np.testing.assert_allclose(result.length, steps.sum(1), rtol=3e-3)
        lengths.append(np.asarray(result.length))
    assert (lengths[1] < lengths[0]).all()
    np.testing.assert_allclose(*lengths, rtol=2e-2)


def test_a_deep_decoder_that_saturates_meets_the_default_tolerance():
    space = pcm.PointCloudStatisticalManifold(8, 1, bandwidth=1.0)
    latent = pcm.LatentSpace(lambda z: z.tanh()[..., None], 8, space)
    a, b = 2 * np.random.default_rng(1).normal(size=(2, 4, 8))
    distances = latent.equip_with_metric(pull_back="euclidean").metric.dist(a, b)
    np.testing.assert_allclose(distances, np.linalg.norm(np.tanh(a) - np.tanh(b), axis=1), 3e-3)
