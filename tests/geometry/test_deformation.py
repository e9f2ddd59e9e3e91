import pickle

import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

import pointcloud_manifold as pcm
from tests.shape_data import outline, pebble, sample, surface_gap, turned_over


@pytest.fixture(scope="module")
def curves():
    """The warps of an outline, and the code of another."""
    space = pcm.DeformationSpace(outline(1.5, 0.3, 80))
    return space, np.asarray(space.encode(outline(1.8, 0.0, 110)))


def widest_gap(cloud):
    return KDTree(cloud).query(cloud, k=[3])[0].max()


def test_a_warp_carries_a_mesh_onto_a_cloud_with_strays():
    source, goal = pebble(1.3, 0.1), pebble(1.6, 0.6)
    space = pcm.DeformationSpace(sample(source, 600))
    strays = np.random.default_rng(0).uniform(-3, 3, (45, 3))
    codes = [space.encode(x) for x in (sample(goal, 900), np.r_[sample(goal, 900), strays])]
    for vertices in np.asarray(space.warp(np.stack(codes), source)):
        assert surface_gap(vertices, goal) < 0.02 < 0.08 < surface_gap(source, goal)
        assert turned_over(source, vertices) == 0


def test_a_fit_that_would_fold_the_surface_does_not():
    dented = pebble(1.4, -0.9)
    space = pcm.DeformationSpace(sample(pebble(1.4, 0.9), 600))
    vertices = np.asarray(space.warp(space.encode(sample(dented, 600)), pebble(1.4, 0.9)))
    assert turned_over(pebble(1.4, 0.9), vertices) == 0


def test_code_zero_is_the_template_and_warp_agrees_with_decode(curves):
    space, code = curves
    template = outline(1.5, 0.3, 80)
    np.testing.assert_array_equal(space.decode(0 * code), template)
    np.testing.assert_allclose(space.warp(code, template), space.decode(code), atol=1e-12)
    assert space.warp(np.stack([code] * 3), template[0]).shape == (3, 2)


@pytest.mark.parametrize(("size", "offset"), [(1.7, [6, -4]), (1.7, [5e5, 5e6]), (5, 0), (0.2, 60)])
def test_far_and_larger_targets_are_reached(curves, size, offset):
    space, _ = curves
    target = size * outline(1.5, 0.3, 800) + offset
    assert KDTree(target).query(space.decode(space.encode(target)))[0].max() < 0.023 * size


@pytest.mark.parametrize("unit", [1e-3, 25.4])
def test_a_cloud_in_other_units_is_named(curves, unit):
    with pytest.raises(ValueError, match=r"cloud 1 is .* times as large as the template"):
        curves[0].encode(np.stack([outline(), unit * outline()]))


def test_a_space_is_built_and_used_in_inference_mode(curves):
    with torch.inference_mode():
        space = pcm.DeformationSpace(outline(1.5, 0.3, 80))
        code = np.asarray(space.encode(outline(1.8, 0.0, 110)))
        length = float(space.metric.dist(0 * code, code))
    np.testing.assert_allclose(code, curves[1], atol=1e-4)
    assert length == pytest.approx(float(curves[0].metric.dist(0 * code, code)), rel=1e-3)


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e3, 5e6)])
def test_codes_have_no_units(curves, unit, offset):
    space = pcm.DeformationSpace(unit * outline(1.5, 0.3, 80) + offset)
    fit = (space.decode(space.encode(unit * outline(1.8, 0.0, 110) + offset)) - offset) / unit
    np.testing.assert_allclose(fit, curves[0].decode(curves[1]), atol=0.01)


def test_the_metric_is_the_pull_back_plus_the_roughness(curves):
    space, code = curves
    plain = pcm.LatentSpace(space.decoder, space.dim, space.cloud_space).metric
    expected = np.asarray(plain.metric_matrix(code)) + 0.03 * np.eye(space.dim)
    np.testing.assert_allclose(space.metric.metric_matrix(code), expected, rtol=1e-9, atol=1e-9)
    doubled = 2.0 * space.metric
    assert float(doubled.squared_norm(code, code)) == pytest.approx(
        2 * code @ expected @ code, 0.01
    )


def test_geodesics_stay_curves_and_exp_undoes_log(curves):
    space, code = curves
    metric, zero = space.metric, 0 * code
    path = np.asarray(space.decode(metric.geodesic(zero, code)(np.linspace(0, 1, 5))))
    assert max(map(widest_gap, path)) < 1.1 * max(map(widest_gap, path[[0, -1]]))
    length, velocity = float(metric.dist(zero, code)), metric.log(code, zero)
    assert float(metric.norm(velocity, zero)) == pytest.approx(length, rel=0.01)
    assert float(metric.norm(np.asarray(metric.exp(velocity, zero)) - code, code)) < 0.02 * length
    carried = metric.parallel_transport(velocity, zero, end_point=code)
    assert float(metric.norm(carried + metric.log(zero, code), code)) < 0.03 * length


def test_the_mean_of_two_is_half_way(curves):
    space, code = curves
    ends = np.stack([0 * code, code])
    first, second = np.asarray(space.metric.dist(space.metric.frechet_mean(ends), ends))
    assert first == pytest.approx(second, rel=0.02)
    assert first + second == pytest.approx(float(space.metric.dist(*ends)), rel=0.01)


def test_a_walk_has_its_step_size_and_stays_a_curve(curves):
    space, code = curves
    walk = np.asarray(space.metric.random_walk(code, 50, 0.1, random_state=0))
    lengths = space.metric.norm(np.diff(walk, axis=0), (walk[1:] + walk[:-1]) / 2)
    np.testing.assert_allclose(lengths, 0.1, rtol=0.02)
    first, last = np.asarray(space.decode(walk[[0, -1]]))
    assert widest_gap(last) < 1.5 * widest_gap(first)
    assert np.abs(last - first).max() > 0.05


def test_the_space_pickles_and_serves_pymanopt(curves):
    space, code = curves
    copy = pickle.loads(pickle.dumps(space))
    np.testing.assert_array_equal(copy.decode(code), space.decode(code))
    gradient = pcm.to_pymanopt(space).euclidean_to_riemannian_gradient(code, code)
    assert 0 < gradient @ code < code @ code / 0.03


@pytest.mark.parametrize(
    ("template", "message"),
    [(np.eye(4), r"shape \(n, 2\) or \(n, 3\)"), (np.ones((9, 3)), "the template's radius")],
)
def test_bad_templates_are_named(template, message):
    with pytest.raises(ValueError, match=message):
        pcm.DeformationSpace(template)


def ellipsoid(z, n_points=150, dim=3):
    """A user's parametric model: the logarithms of the axes, then the centre."""
    generator = torch.Generator().manual_seed(0)
    unit = torch.nn.functional.normalize(torch.randn(n_points, dim, generator=generator).to(z))
    return unit * z[:, None, :dim].exp() + z[:, None, dim:]


@pytest.mark.parametrize("bandwidth", [0.2, np.diag([0.03, 0.04, 0.05])])
def test_encode_recovers_the_parameters_of_a_batch_in_any_row_order(bandwidth):
    space = pcm.LatentSpace(ellipsoid, 6, pcm.PointCloudStatisticalManifold(150, 3, bandwidth))
    truth = torch.tensor([[0.4, 0, -0.3, 5, 0, 1], [-0.2, 0.3, 0.1, 0, 0.2, 0]]).double()
    np.testing.assert_allclose(space.encode(ellipsoid(truth).flip(1)), truth, atol=2e-3)


def test_encode_ends_at_a_minimum_of_the_hellinger_distance():
    space = pcm.LatentSpace(ellipsoid, 6, pcm.PointCloudStatisticalManifold(150, 3, 0.25))
    target = sample(pebble(), 400)
    code = torch.as_tensor(space.encode(target))
    nearby = torch.cat([code[None], code + 0.02 * torch.eye(6), code - 0.02 * torch.eye(6)])
    assert pcm.distances.hellinger(ellipsoid(nearby), target, 0.25).argmin() == 0


def test_encode_starts_where_it_is_told_and_leaves_the_decoder_alone():
    layer = torch.nn.Linear(1, 1).double().requires_grad_()
    torch.nn.init.ones_(layer.weight), torch.nn.init.zeros_(layer.bias)
    clouds = pcm.PointCloudStatisticalManifold(1, 1, 0.5)
    space = pcm.LatentSpace(lambda z: layer(z).square()[:, None], 1, clouds)
    np.testing.assert_allclose(space.encode([[4.0]], [[1.0], [-1.0]]), [[2], [-2]], atol=1e-2)
    assert layer.weight.grad is None
    assert space.encode(np.ones((0, 5, 1))).shape == (0, 1)
    with pytest.raises(ValueError, match=r"cloud must have shape \(..., m, 1\)"):
        space.encode(np.eye(2))
