import pickle

import numpy as np
import pymanopt
import pytest
import torch
from pymanopt.optimizers import ConjugateGradient, SteepestDescent, TrustRegions

import pointcloud_manifold as pcm
from pointcloud_manifold.fisher.form import FisherForm
from tests.reference import fisher_gram
from tests.surfaces import Sphere, Surface, latent_space

OPTIMIZERS = [SteepestDescent, ConjugateGradient, TrustRegions]
CLOUD = np.array([[0.0, 0.0], [0.9, 0.2], [0.1, 1.1]])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def make_space(kind):
    """Return a space and a point of it."""
    if kind == "latent":
        return latent_space(Sphere()), np.array([0.5, -0.3])
    if kind == "large":  # past the size up to which the metric is factorized
        grid = np.stack(np.meshgrid(np.arange(11.0), np.arange(10.0)), -1).reshape(-1, 2)
        return pcm.PointCloudStatisticalManifold(110, 2, 0.6), grid + 0.1 * normal(110, 2)
    space = pcm.PointCloudStatisticalManifold(3, 2, 0.5)
    return (space.flattened(), CLOUD.ravel()) if kind == "flat" else (space, CLOUD)


def bowl(manifold, target, decorator="pytorch"):
    """A problem whose one minimum is at `target`."""
    if decorator == "pytorch":
        centre = torch.from_numpy(target)
        cost = pymanopt.function.pytorch(manifold)(lambda x: (x - centre).cosh().sum())
        return pymanopt.Problem(manifold, cost)
    wrap = pymanopt.function.numpy(manifold)
    return pymanopt.Problem(
        manifold,
        wrap(lambda x: np.cosh(x - target).sum()),
        euclidean_gradient=wrap(lambda x: np.sinh(x - target)),
        euclidean_hessian=wrap(lambda x, v: np.cosh(x - target) * v),
    )


@pytest.mark.parametrize("kind", ["clouds", "latent", "large"])
def test_taylor_remainders_of_the_gradient_and_the_hessian(kind):
    space, x = make_space(kind)
    manifold = pcm.to_pymanopt(space, damping=0.3, random_state=0, rtol=1e-6)
    problem = bowl(manifold, x + normal(*x.shape))
    v, w = (manifold.random_tangent_vector(x) for _ in range(2))
    gradient, hessian = problem.riemannian_gradient(x), problem.riemannian_hessian(x, v)

    def slope(a, b, along):
        ends = (manifold.inner_product(x + t * along, a, b) for t in (1e-5, -1e-5))
        return (next(ends) - next(ends)) / 2e-5

    # A geodesic bends by -Gamma(v, v); to second order the cost sees only its part along grad.
    gamma = slope(v, gradient, v) - slope(v, v, gradient) / 2
    bend = -gamma * gradient / manifold.norm(x, gradient) ** 2
    times = np.array([8e-3, 2e-3])
    change = [problem.cost(x + t * v + t**2 / 2 * bend) - problem.cost(x) for t in times]
    first = change - times * manifold.inner_product(x, gradient, v)
    second = first - times**2 / 2 * manifold.inner_product(x, hessian, v)
    assert np.log(first[0] / first[1]) / np.log(4) == pytest.approx(2, abs=0.1)
    assert np.log(second[0] / second[1]) / np.log(4) == pytest.approx(3, abs=0.1)
    other = manifold.inner_product(x, problem.riemannian_hessian(x, w), v)
    assert manifold.inner_product(x, hessian, w) == pytest.approx(other, rel=1e-4)


def test_the_hessian_of_a_height_on_the_sphere():
    manifold = pcm.to_pymanopt(latent_space(Sphere()), damping=0)
    height = pymanopt.function.pytorch(manifold)(lambda z: manifold.decode(z)[0, 2])
    z, v = normal(2, 2)
    hessian = pymanopt.Problem(manifold, height).riemannian_hessian(z, v)
    np.testing.assert_allclose(hessian, -height(z) * v, rtol=1e-2)


@pytest.mark.parametrize("kind", ["clouds", "latent"])
def test_the_damping_is_as_stated(kind):
    space, x = make_space(kind)
    matrix, covector = np.asarray(space.metric.metric_matrix(x)), normal(*x.shape)
    scale = 1 / (3 * 0.5**2) if kind == "clouds" else np.trace(matrix) / 2
    expected = np.linalg.solve(matrix + 0.2 * scale * np.eye(x.size), covector.ravel())
    found = pcm.to_pymanopt(space, 0.2).euclidean_to_riemannian_gradient(x, covector)
    np.testing.assert_allclose(found, expected.reshape(x.shape), rtol=1e-3)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize(
    ("kind", "decorator"),
    [("clouds", "pytorch"), ("flat", "numpy"), ("latent", "pytorch"), ("latent", "numpy")],
)
def test_optimizers_find_a_known_minimum(kind, decorator, optimizer):
    space, start = make_space(kind)
    target = 1.5 * start + 0.2
    problem = bowl(pcm.to_pymanopt(space), target, decorator)
    result = optimizer(verbosity=0, min_gradient_norm=1e-4).run(problem, initial_point=start)
    assert result.point.dtype == np.float64
    np.testing.assert_allclose(result.point, target, atol=1e-3)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # pymanopt's own 0 / 0
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_start_at_the_minimum_stays_there(optimizer):
    space, start = make_space("clouds")
    result = optimizer(verbosity=0).run(bowl(pcm.to_pymanopt(space), start), initial_point=start)
    np.testing.assert_array_equal(result.point, start)


def test_a_cost_through_a_trainable_float32_decoder():
    layer = torch.nn.Linear(2, 6, dtype=torch.float32)
    with torch.no_grad():
        layer.weight.copy_(torch.from_numpy(0.5 * normal(6, 2)))
        layer.bias.copy_(torch.from_numpy(CLOUD.ravel()))
    space = pcm.LatentSpace(lambda z: layer(z).tanh().view(-1, 3, 2), 2, make_space("clouds")[0])
    manifold, code = pcm.to_pymanopt(space), np.array([0.4, -0.7])
    target = manifold.decode(code)
    cost = pymanopt.function.pytorch(manifold)(
        lambda z: (manifold.decode(z) - target).square().sum()
    )
    optimizer = TrustRegions(verbosity=0, min_gradient_norm=1e-4)
    result = optimizer.run(pymanopt.Problem(manifold, cost), initial_point=np.zeros(2))
    np.testing.assert_allclose(result.point, code, atol=1e-3)
    assert all(p.requires_grad and p.grad is None for p in layer.parameters())


def test_norms_follow_a_decoder_that_is_trained_further():
    surface, (z, v) = Sphere(), normal(2, 2)
    manifold = pcm.to_pymanopt(latent_space(surface), damping=0)
    for factor in (1.0, 2.0):
        surface.one.fill_(factor)
        expected = 2 * factor * np.linalg.norm(v) / (1 + factor**2 * z @ z)
        assert manifold.norm(z, v) == pytest.approx(expected, rel=5e-3)


def test_steps_stay_in_the_domain_of_the_decoder():
    class Cap(Surface):
        def embed(self, z):
            return torch.cat([z, (0.25 - z.square().sum(1, keepdim=True)).sqrt()], 1)

    manifold = pcm.to_pymanopt(latent_space(Cap()))
    cost = pymanopt.function.pytorch(manifold)(lambda z: -manifold.decode(z)[0, 2])
    optimizer = SteepestDescent(verbosity=0, min_gradient_norm=1e-4)
    result = optimizer.run(pymanopt.Problem(manifold, cost), initial_point=np.array([0.1, 0.05]))
    np.testing.assert_allclose(result.point, 0, atol=1e-3)


def test_large_clouds_need_no_matrix():
    jitter, covector, v = normal(3, 24_000, 1)  # Its matrix is past the limit on dense ones.
    cloud = np.arange(24_000)[:, None] + 0.2 * jitter
    manifold = pcm.to_pymanopt(pcm.PointCloudStatisticalManifold.from_clouds(cloud), rtol=1e-6)
    gradient = manifold.euclidean_to_riemannian_gradient(cloud, covector)
    assert manifold.inner_product(cloud, gradient, v) == pytest.approx((covector * v).sum(), 1e-4)


@pytest.mark.parametrize("damping", [1e-3, 1e-2, 1e-1])
def test_an_iterated_gradient_errs_less_than_the_damping_and_has_the_exact_slope(damping):
    cloud, covector = 2 * normal(2, 400, 3)
    space = pcm.PointCloudStatisticalManifold(400, 3, 0.3)
    manifold = pcm.to_pymanopt(space, damping)
    gradient = manifold.euclidean_to_riemannian_gradient(cloud, covector)
    form = FisherForm(400, 3, 0.3).fixed(strict=damping < 0.01)
    image = (
        form.apply(torch.tensor(cloud)[None], torch.tensor(gradient)[None, None]).numpy().ravel()
    )
    residual = image + damping / (400 * 0.3**2) * gradient.ravel() - covector.ravel()
    assert np.linalg.norm(residual) < damping * np.linalg.norm(covector)
    assert manifold.norm(cloud, gradient) ** 2 == pytest.approx((covector * gradient).sum())


def test_damping_makes_coincident_points_usable():
    space, cloud = make_space("clouds")[0], CLOUD[[0, 0, 1]]
    result = ConjugateGradient(verbosity=0).run(
        bowl(pcm.to_pymanopt(space), CLOUD), initial_point=cloud
    )
    np.testing.assert_allclose(result.point, CLOUD, atol=1e-3)
    with pytest.raises(ValueError, match="singular"):
        pcm.to_pymanopt(space, damping=0).euclidean_to_riemannian_gradient(cloud, CLOUD)


def test_geodesic_methods_take_the_point_first():
    manifold = pcm.to_pymanopt(latent_space(Sphere()))
    a, b = np.array([0.0, 0.0]), np.array([0.5, 0.0])
    angle = 2 * np.arctan(0.5)
    assert manifold.dist(a, b) == pytest.approx(angle, rel=1e-2)
    np.testing.assert_allclose(manifold.log(a, b), [angle / 2, 0], atol=5e-3)
    np.testing.assert_allclose(manifold.exp(a, np.array([angle / 2, 0])), b, atol=5e-3)
    np.testing.assert_allclose(manifold.pair_mean(a, b), [np.tan(angle / 4), 0], atol=5e-3)


def test_random_points_follow_the_seed():
    space = make_space("clouds")[0]
    first, second = (pcm.to_pymanopt(space, random_state=1) for _ in range(2))
    np.testing.assert_array_equal(first.random_point(), second.random_point())
    assert first.norm(CLOUD, first.random_tangent_vector(CLOUD)) == pytest.approx(1)


def test_bad_input_is_named():
    space = make_space("clouds")[0]
    with pytest.raises(ValueError, match="space must be a PointCloud"):
        pcm.to_pymanopt(space.metric)
    with pytest.raises(ValueError, match="space must be equipped"):
        pcm.to_pymanopt(pcm.PointCloudStatisticalManifold(3, 2, 0.5, equip=False))
    with pytest.raises(ValueError, match=r"damping must be .* got -1"):
        pcm.to_pymanopt(space, damping=-1)
    with pytest.raises(ValueError, match="rtol must be below 1"):
        pcm.to_pymanopt(space, rtol=1)
    with pytest.raises(ValueError, match="euclidean_gradient must be finite"):
        pcm.to_pymanopt(space).euclidean_to_riemannian_gradient(CLOUD, CLOUD * np.nan)
    with pytest.raises(ValueError, match=r"point must have shape \(3, 2\), got \(1, 3, 2\)"):
        pcm.to_pymanopt(space).retraction(CLOUD[None], CLOUD)


def test_the_motion_of_one_point_among_many_meets_rtol():
    cloud = 3 * normal(130, 3)
    # The last point lies four bandwidths from a cluster, along an axis of the tilted lattice.
    axis = FisherForm(1, 3, 1.0).frame.numpy().T[0]
    cloud[-6:], v = 15 + np.array([0, 0, 0, 0, 0, 4])[:, None] * axis, np.zeros((130, 3))
    v[-1] = axis
    expected = fisher_gram(v[None], cloud, 1.0, spacing=0.5, reach=6.0).item()
    manifold = pcm.to_pymanopt(pcm.PointCloudStatisticalManifold(130, 3, 1.0), damping=0)
    values = [manifold.inner_product(cloud + shift * axis, v, v) for shift in (0, 0.3, 0.6)]
    np.testing.assert_allclose(values, expected, rtol=5e-3)


def test_a_manifold_that_was_used_can_be_pickled():
    cloud, v = np.random.default_rng(0).normal(size=(2, 100, 3))
    manifold = pcm.to_pymanopt(pcm.PointCloudStatisticalManifold(100, 3, 0.1))
    gradient = manifold.euclidean_to_riemannian_gradient(cloud, v)
    copy = pickle.loads(pickle.dumps(manifold))
    np.testing.assert_allclose(copy.euclidean_to_riemannian_gradient(cloud, v), gradient)
