"""GridSolver against closed forms, and under decoders and metrics that change."""

import copy
import pickle

import geomstats.backend as gs
import numpy as np
import pytest
import torch
from geomstats.learning.frechet_mean import FrechetMean
from geomstats.learning.knn import KNearestNeighborsClassifier
from torch import nn

import pointcloud_manifold as pcm
from pointcloud_manifold.solvers import GridSolver
from tests.surfaces import FoldedPlane, Sphere, Surface, WarpedSpace, latent_space

CODES = np.random.default_rng(0).uniform(-0.7, 0.7, (24, 3))
PLANE_CODES = CODES[:, :2]
SQUARE = [[-1.0, -1.0], [1.0, 1.0]]
A, B = np.array([-0.6, 0.0]), np.array([0.6, 0.0])


def on_grid(surface, codes=SQUARE, resolution=8):
    return latent_space(surface, solver=GridSolver(codes, resolution)).metric


@pytest.fixture(scope="module", params=[Sphere, FoldedPlane, WarpedSpace])
def case(request):
    surface = request.param()
    codes = CODES[:, : surface.dim]
    return surface, codes, on_grid(surface, codes, resolution=None)


def test_all_distances_are_right(case):
    surface, codes, metric = case
    matrix, (i, j) = np.asarray(metric.dist_pairwise(codes)), np.triu_indices(len(codes), 1)
    errors = matrix[i, j] / surface.distance(codes[i], codes[j]) - 1
    assert abs(errors).max() < 0.01
    assert np.median(abs(errors)) < 0.002
    np.testing.assert_allclose(metric.dist_broadcast(codes[:3], codes), matrix[:3], rtol=1e-12)
    assert float(metric.dist(codes[5], codes[2])) == pytest.approx(matrix[2, 5], rel=1e-12)


@pytest.mark.parametrize("gap", [1e-2, 1e-5, 1e-9])
def test_codes_within_one_cell_have_the_right_distance(case, gap):
    surface, codes, metric = case
    near = codes + gap * codes[::-1]
    np.testing.assert_allclose(metric.dist(codes, near), surface.distance(codes, near), rtol=5e-3)


def test_paths_are_shortest_and_have_constant_speed(case):
    surface, codes, metric = case
    a, b = codes[:8], codes[8:16]
    paths, lengths = np.asarray(metric.geodesic(a, b)([0, 0.3, 1])), surface.distance(a, b)
    np.testing.assert_array_equal(paths[:, ::2], np.stack([a, b], 1))
    np.testing.assert_allclose(surface.distance(a, paths[:, 1]) / lengths, 0.3, atol=0.015)
    np.testing.assert_allclose(surface.distance(b, paths[:, 1]) / lengths, 0.7, atol=0.015)


def test_a_logarithm_is_the_steepest_descent_of_the_distance(case):
    surface, codes, metric = case
    a, b = codes[:8], codes[8:16]
    logs, lengths = np.asarray(metric.log(b, a)), surface.distance(a, b)
    np.testing.assert_allclose(metric.norm(logs, a), metric.dist(a, b), rtol=1e-6)
    slopes = (lengths - surface.distance(a + 1e-5 * logs, b)) / (1e-5 * lengths)
    np.testing.assert_allclose(slopes, 1, atol=0.02)
    assert not np.asarray(metric.log(a, a)).any()


def test_exp_undoes_log(case):
    surface, codes, metric = case
    a, b = codes[:8], codes[8:16]
    ends = np.asarray(metric.exp(metric.log(b, a), a))
    misses = surface.distance(ends, b) / surface.distance(a, b)
    assert np.median(misses) < 0.01
    # The cells along a fold form a staircase, which makes the logarithm uneven by a few per cent.
    assert misses.max() < (0.06 if isinstance(surface, FoldedPlane) else 0.012)


def test_exp_follows_great_circles_also_past_the_cut_locus():
    metric, angles = on_grid(Sphere(), [[-1.5, -1.5], [1.5, 1.5]], 16), np.array([0, 1e-6, 1, 2, 4])
    ends = metric.exp(np.stack([0 * angles, angles], 1), [1.0, 0.0])
    np.testing.assert_allclose(ends, np.stack([np.cos(angles), np.sin(angles)], 1), atol=0.02)


def test_the_mean_of_a_flat_space_is_the_average():
    surface, codes, weights = FoldedPlane(), PLANE_CODES, np.arange(1.0, 25)
    mean = np.asarray(on_grid(surface, codes, 32).frechet_mean(codes, weights))
    expected = np.average(surface.unfold(codes), 0, weights)
    np.testing.assert_allclose(surface.unfold(mean[None])[0], expected, atol=0.02)


def test_geomstats_estimators_use_the_table():
    surface, codes = Sphere(), gs.array(PLANE_CODES)
    latent = latent_space(surface, solver=GridSolver(codes, 16))
    mean = FrechetMean(latent).set(epsilon=1e-7).fit(codes).estimate_
    np.testing.assert_allclose(mean, latent.metric.frechet_mean(codes), atol=5e-3)
    knn = KNearestNeighborsClassifier(latent, 1).fit(PLANE_CODES[4:], np.arange(20))
    nearest = [surface.distance(x[None], PLANE_CODES[4:]).argmin() for x in PLANE_CODES[:4]]
    assert knn.predict(PLANE_CODES[:4]).tolist() == nearest


@pytest.mark.skipif(not gs.__name__.endswith("pytorch"), reason="needs tensors")
def test_a_distance_has_its_gradient():
    surface, a = Sphere(), torch.tensor([-0.6, 0.3], dtype=torch.float64, requires_grad=True)
    on_grid(surface, resolution=16).dist(a, B).backward()
    moved = a.detach().numpy() + 1e-6 * np.array([[0, 0], [1, 0], [0, 1]])
    lengths = surface.distance(moved, B[None])
    np.testing.assert_allclose(a.grad, (lengths[1:] - lengths[0]) / 1e-6, atol=0.02)


class Wall(Surface):
    """A plane with a ridge of some `height` along x = 0, which ends near y = `end`."""

    def __init__(self, height, end=0.9):
        super().__init__()
        self.height, self.end = nn.Parameter(self.one * height), end

    def embed(self, z):
        ridge = torch.relu(1 - 10 * z[:, 0].abs()) * (10 * (self.end - z[:, 1])).clamp(0, 1)
        return torch.cat([z, self.height * ridge[:, None]], 1)


def test_a_detour_far_from_the_straight_line_is_found():
    a, b, metric = A / 2, B / 2, on_grid(Wall(2.0), resolution=64)
    assert float(metric.dist(a, b)) == pytest.approx(2 * np.hypot(0.2, 0.9) + 0.2, rel=0.02)
    assert np.asarray(metric.geodesic(a, b)(0.5))[0, 1] == pytest.approx(0.9, abs=0.03)


def test_paths_avoid_a_hole_in_the_domain():
    class Holed(Surface):
        def embed(self, z):
            return torch.cat([z, 0 * (z.square().sum(1, keepdim=True) - 0.3**2).sqrt()], 1)

    metric, around = on_grid(Holed(), resolution=32), 2 * 0.27**0.5 + 0.1 * np.pi
    assert float(metric.dist(A, B)) == pytest.approx(around, rel=0.02)
    with pytest.raises(ValueError, match="NaN or infinite at the code"):
        metric.dist(A, [0.0, 0.0])


def test_codes_outside_the_region_and_paths_that_leave_it_are_solved():
    surface = Sphere()
    metric = on_grid(surface, [[-0.3, 1.0], [0.3, 1.1]])
    a, b = np.array([[0.0, 1.0], [2.0, -1.0]]), np.array([[-1.0, 0.0], [0.5, 0.5]])
    np.testing.assert_allclose(metric.dist(a, b), surface.distance(a, b), rtol=3e-3)
    np.testing.assert_allclose(metric.exp(metric.log(b, a), a), b, atol=0.03)
    a, b = np.array([[-1.0, 1.5]]), np.array([[1.0, 1.5]])  # Their geodesic reaches y = 2.
    metric = on_grid(surface, [[-0.9, 1.3], [0.9, 1.3]])
    np.testing.assert_allclose(metric.dist(a, b), surface.distance(a, b), rtol=3e-3)


def take_a_fused_step(wall):
    wall.height.grad = -torch.ones_like(wall.height)
    torch.optim.SGD([wall.height], lr=0.05, fused=True).step()


@pytest.mark.parametrize("change", [take_a_fused_step, lambda wall: wall.height.data.add_(0.05)])
@pytest.mark.parametrize("as_function", [False, True])
def test_a_decoder_that_is_trained_further_is_tabulated_again(change, as_function):
    wall = Wall(0.0, end=9.0)  # No change shows in the clouds at the ends.
    decoder = (lambda z: wall(z)) if as_function else wall
    latent = pcm.LatentSpace(decoder, 2, pcm.PointCloudStatisticalManifold(1, 3, 1.0))
    metric = latent.equip_with_metric(solver=GridSolver(SQUARE, 24)).metric
    assert float(metric.dist(A, B)) == pytest.approx(1.2, rel=1e-3)
    change(wall)
    assert float(metric.dist(A, B)) == pytest.approx(1 + 2 * np.hypot(0.1, 0.05), rel=3e-3)


def test_a_change_in_a_large_layer_or_an_attribute_is_noticed():
    class Wide(Surface):
        def __init__(self):
            super().__init__()
            self.weight, self.gain = nn.Parameter(self.one.repeat(3, 1000)), 1e-3

        def embed(self, z):
            return self.gain * z.repeat(1, 500) @ self.weight.T

    metric = on_grid(wide := Wide())
    before = float(metric.dist(A, B))
    wide.weight.data[:, ::2] *= -2
    assert float(metric.dist(A, B)) == pytest.approx(2 * before, rel=1e-3)
    wide.gain *= 3
    assert float(metric.dist(A, B)) == pytest.approx(6 * before, rel=1e-3)


def test_a_removed_hook_and_a_redefined_class_are_noticed():
    def plane(gain):
        class Plane(Surface):
            def __init__(self):
                super().__init__()
                self.register_buffer("count", torch.tensor(3).expand(1))

            def embed(self, z):
                return gain * nn.functional.pad(z, (0, 1))

        return Plane()

    solver, first = GridSolver(SQUARE, 8), plane(1.0)
    metric, other = (latent_space(x, solver=solver).metric for x in (first, plane(3.0)))
    with first.register_forward_hook(lambda _, inputs, clouds: 2 * clouds):
        lengths = [metric.dist(A, B)]
    lengths += [metric.dist(A, B), other.dist(A, B)]
    np.testing.assert_allclose(lengths, [2.4, 1.2, 3.6], rtol=1e-3)


def test_one_solver_serves_other_bandwidths_scales_and_decoders_and_tabulates_each_once():
    decoded, solver, surface = [], GridSolver(SQUARE, 16), Sphere()
    surface.register_forward_hook(lambda _, inputs, clouds: decoded.append(len(clouds)))
    wide = pcm.LatentSpace(surface, 2, pcm.PointCloudStatisticalManifold(1, 3, 2.0))
    metrics = [latent_space(x, solver=solver).metric for x in (surface, Wall(0.0))]
    metrics += [9.0 * metrics[0], wide.equip_with_metric(solver=solver).metric]
    angle = surface.distance(A[None], B[None])[0]
    for _ in range(2):
        decoded.clear()
        lengths = [float(metric.dist(A, B)) for metric in metrics]
        np.testing.assert_allclose(lengths, [angle, 1.2, 3 * angle, angle / 2], rtol=5e-3)
    assert sum(decoded) < 10


def test_a_space_can_be_copied_with_its_table():
    latent = latent_space(Sphere(), solver=GridSolver(SQUARE, 8))
    before = latent.metric.dist(A, B)
    assert pickle.loads(pickle.dumps(latent)).metric.dist(A, B) == before
    assert copy.deepcopy(latent).metric.dist(A, B) == before


def test_batches_keep_their_shape_and_precision():
    metric, codes = on_grid(Sphere()), PLANE_CODES.astype(np.float32).reshape(4, 6, 2)
    lengths = np.asarray(metric.dist(codes, codes[0]))
    assert (lengths.shape, lengths.dtype, lengths[0].any()) == ((4, 6), np.float32, False)
    assert metric.log(codes[0, :0], codes[0, 0]).shape == (0, 2)
    assert metric.exp(codes[0, :0], codes[0, 0]).shape == (0, 2)
    assert metric.dist_pairwise(codes[0, :1]).tolist() == [[0]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GridSolver(np.eye(4)), r"shape \(N, 2\) or \(N, 3\)"),
        (lambda: GridSolver(np.ones((5, 2))), "two different codes"),
        (lambda: GridSolver([[0, 1], [np.nan, 0]]), "codes"),
        (lambda: GridSolver(SQUARE, 4), "resolution"),
        (lambda: GridSolver(CODES, 100), "lower the resolution"),
        (lambda: on_grid(Sphere(), CODES), "codes of length 3"),
        (
            lambda: pcm.PointCloudStatisticalManifold(1, 2, 1.0).equip_with_metric(
                solver=GridSolver(SQUARE)
            ),
            "only a decoder's LatentSpace",
        ),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
