import geomstats.backend as gs
import numpy as np
import pytest
import torch

import pointcloud_manifold as pcm
from tests import surfaces
from tests.reference import even_sphere
from tests.surfaces import FoldedPlane, Sphere, Surface, WarpedSpace


def latent_metric(surface, **options):
    return surfaces.latent_space(surface, **options).metric


def cloud_metric(cloud, sigma, **options):
    return pcm.PointCloudStatisticalManifold(*cloud.shape, sigma, **options).metric


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def padded(cloud, sigma, *vectors):
    """Add isolated points at rest to a 1-D cloud, until the metric is too large to factorize.

    That only scales the metric of the given points, by their share of the mass.
    """
    arrays = np.zeros((1 + len(vectors), 6200, 1))
    arrays[0, :, 0] = sigma * (30 + 4 * np.arange(6200))
    arrays[:, : len(cloud)] = cloud, *vectors
    return arrays


def assert_close(found, expected, rtol=1e-3):
    """Entries may err by `rtol` of the largest."""
    found, expected = np.asarray(found), np.asarray(expected)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=0, atol=rtol * np.abs(expected).max())


class Pseudosphere(Surface):
    def embed(self, z):
        u, v = z.unbind(1)
        return torch.stack([v.cos() / u.cosh(), v.sin() / u.cosh(), u - u.tanh()], 1)


class Embedding:
    """The clouds as a surface in L2, by the map to 2 sqrt(p). Nothing here uses the library."""

    def __init__(self, cloud, sigma, spacing=0.35):
        (n, dim), points = cloud.shape, cloud / sigma
        axes = [np.arange(x.min() - 8, x.max() + 8, spacing) for x in points.T]
        self.steps = np.stack(np.meshgrid(*axes), -1).reshape(-1, 1, dim) - points
        kernels = np.exp(-(self.steps**2).sum(2) / 2) * (spacing**2 / (2 * np.pi)) ** (dim / 2) / n
        self.sigma, self.root = sigma, np.sqrt(kernels.sum(1))
        self.shares = kernels / kernels.sum(1, keepdims=True)
        scores = (self.shares[..., None] * self.steps).reshape(len(kernels), -1)
        self.jacobian = self.root[:, None] * scores / sigma
        self.matrix = self.jacobian.T @ self.jacobian

    def second(self, a, b):
        """Return Gamma(a, b) and the second fundamental form."""
        ua, ub = (self.steps * a).sum(2), (self.steps * b).sum(2)
        twice = (self.shares * (ua * ub - (a * b).sum(1))).sum(1)
        squared = (self.shares * ua).sum(1) * (self.shares * ub).sum(1)
        second = self.root * (twice - squared / 2) / self.sigma**2
        tangent = np.linalg.lstsq(self.jacobian, second, rcond=None)[0]
        return tangent.reshape(a.shape), second - self.jacobian @ tangent

    def curvature(self, a, b, c, w):
        """Return <R(a, b) c, w> by the Gauss equation."""
        pairs = (self.second(*pair)[1] for pair in [(b, c), (a, w), (a, c), (b, w)])
        return next(pairs) @ next(pairs) - next(pairs) @ next(pairs)

    def sectional(self, a, b):
        plane = np.stack([a.ravel(), b.ravel()])
        return self.curvature(a, b, b, a) / np.linalg.det(plane @ self.matrix @ plane.T)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize(("surface", "gauss"), [(Sphere, 1.0), (Pseudosphere, -1.0)])
def test_surfaces_of_constant_curvature(surface, gauss, dtype):
    metric = latent_metric(surface(dtype))
    z, (a, b, c) = np.array([[0.6, -0.4], [1.3, 0.8]]), normal(3, 2, 2)
    g, eye = np.asarray(metric.metric_matrix(z)), np.eye(2)

    def curvature(a, b, c):
        return gauss * (
            np.einsum("bij,bi,bj,bl->bl", g, b, c, a) - np.einsum("bij,bi,bj,bl->bl", g, a, c, b)
        )

    assert_close(metric.sectional_curvature(a, b, z), [gauss] * 2)
    assert_close(metric.scalar_curvature(z), [2 * gauss] * 2)
    assert_close(metric.ricci_tensor(z), gauss * g, 5e-3)
    assert_close(metric.curvature(a, b, c, z), curvature(a, b, c), 5e-3)
    assert_close(metric.directional_curvature(a, b, z), curvature(b, a, b), 5e-3)
    riemann = gauss * (np.einsum("bki,jl->bijkl", g, eye) - np.einsum("bji,kl->bijkl", g, eye))
    assert_close(metric.riemann_tensor(z), riemann, 5e-3)
    covariant = np.einsum("bij,bklmj->biklm", g, riemann)
    assert_close(metric.covariant_riemann_tensor(z), covariant, 5e-3)


def test_connection_and_volume_of_the_sphere():
    metric, z, v, eye = latent_metric(Sphere()), *normal(2, 3, 2), np.eye(2)
    factor = 4 / (1 + (z * z).sum(1)) ** 2
    slope = -2 * z / (1 + (z * z).sum(1, keepdims=True))  # of log(factor) / 2
    first = np.einsum("ki,bj->bkij", eye, slope)
    gamma = first + first.swapaxes(2, 3) - np.einsum("ij,bk->bkij", eye, slope)
    derivative = np.einsum("b,ij,bk->bijk", 2 * factor, eye, slope)
    assert_close(metric.inner_product_derivative_matrix(z), derivative)
    assert_close(metric.christoffels(z), gamma)
    rates = np.stack([v, -np.einsum("bkij,bi,bj->bk", gamma, v, v)], 1)
    assert_close(metric.geodesic_equation(np.stack([z, v], 1)), rates)
    assert_close(metric.volume_element(z), factor)
    assert_close(metric.log_volume_element(z), np.log(factor))
    assert_close(metric.cometric_matrix(z), eye / factor[:, None, None])
    assert_close(metric.inner_coproduct(v, z, z), (v * z).sum(1) / factor)
    assert_close(metric.hamiltonian((z, v)), (v * v).sum(1) / factor / 2)
    assert_close(metric.normal_basis(3 * eye, z[0]), eye / np.sqrt(factor[0]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_bent_coordinates_are_flat(dtype):
    metric, (z, a, b) = latent_metric(WarpedSpace(dtype)), normal(3, 3)
    assert np.abs(np.asarray(metric.christoffels(z))).max() > 0.9
    assert np.abs(np.asarray(metric.riemann_tensor(z))).max() < 1e-3
    assert abs(metric.sectional_curvature(a, b, z)) < 1e-3


@pytest.mark.parametrize("pull_back", ["fisher", "euclidean"])
def test_a_folded_plane_is_flat_between_its_kinks(pull_back):
    metric, (z, a, b) = latent_metric(FoldedPlane(), pull_back=pull_back), normal(3, 2)
    assert np.abs(np.asarray(metric.christoffels(z))).max() < 1e-3
    assert abs(metric.scalar_curvature(z)) < 1e-3
    assert abs(metric.sectional_curvature(a, b, z)) < 1e-3


def test_points_far_apart_are_flat():
    cloud, sigma, (a, b) = np.array([[0.0, 0], [9, 1], [2, 8]]), 0.5, normal(2, 3, 2)
    metric = cloud_metric(cloud, sigma)
    assert abs(metric.sectional_curvature(a, b, cloud)) < 1e-3
    assert np.abs(np.asarray(metric.christoffels(cloud))).max() < 1e-3
    assert_close(metric.volume_element(cloud), (3 * sigma**2) ** -3)


@pytest.mark.parametrize(("n", "dim", "sigma"), [(3, 1, 0.4), (6, 2, 0.9), (3, 3, 0.7)])
def test_overlapping_kernels_obey_the_gauss_equation(n, dim, sigma):
    cloud, a, b, c, w = normal(5, n, dim, seed=3)
    metric, reference = cloud_metric(cloud, sigma), Embedding(cloud, sigma, 0.2 + 0.1 * dim)
    assert_close(metric.sectional_curvature(a, b, cloud), reference.sectional(a, b), 5e-3)
    found = np.asarray(metric.curvature(a, b, c, cloud))
    assert found.shape == (n, dim)
    assert_close(
        found.ravel() @ reference.matrix @ w.ravel(), reference.curvature(a, b, c, w), 5e-3
    )
    rates = np.stack([a, -reference.second(a, a)[0]])
    assert_close(metric.geodesic_equation(np.stack([cloud, a])), rates, 5e-3)
    coproduct = a.ravel() @ np.linalg.solve(reference.matrix, b.ravel())
    assert_close(metric.inner_coproduct(a, b, cloud), coproduct, 5e-3)
    assert_close(metric.log_volume_element(cloud), np.linalg.slogdet(reference.matrix)[1] / 2)


def test_a_nearly_singular_metric_is_integrated_more_finely():
    cloud, v = normal(2, 8, 2, seed=7)
    reference = Embedding(cloud, 2.0)
    assert np.linalg.cond(reference.matrix) > 1e7
    state = np.pad([cloud, v], [(0, 0), (0, 0), (0, 1)])  # The first quadrature is looser in 3-D.
    rates = cloud_metric(state[0], 2.0).geodesic_equation(state)
    assert_close(rates[1, :, :2], -reference.second(v, v)[0], 1e-2)


def test_a_float32_decoder_may_have_weak_directions():
    gains = np.geomspace(1, 1e-4, 6)
    matrix = torch.tensor(np.linalg.qr(normal(6, 6))[0] * gains).float()
    space = pcm.PointCloudStatisticalManifold(3, 2, 1.0)
    latent = pcm.LatentSpace(lambda z: (z.float() @ matrix).view(-1, 3, 2), 6, space)
    metric = latent.equip_with_metric(pull_back="euclidean").metric
    assert_close(metric.log_volume_element(np.zeros(6)), np.log(gains).sum(), 1e-4)


def test_dense_tensors_of_clouds():
    cloud, a, b, c, w = normal(5, 3, 2)
    metric, reference = cloud_metric(cloud, 0.6), Embedding(cloud, 0.6)
    covariant = np.asarray(metric.covariant_riemann_tensor(cloud))
    found = np.einsum("ijkl,i,j,k,l", covariant, *(x.ravel() for x in (w, c, a, b)))
    assert_close(found, reference.curvature(a, b, c, w))
    gamma = np.asarray(metric.christoffels(cloud)) @ a.ravel() @ b.ravel()
    assert_close(gamma, reference.second(a, b)[0].ravel())
    assert (covariant == -covariant.swapaxes(0, 1)).all()
    assert (covariant == -covariant.swapaxes(2, 3)).all()
    assert (covariant == covariant.transpose(2, 3, 0, 1)).all()
    bianchi = covariant + covariant.transpose(0, 2, 3, 1) + covariant.transpose(0, 3, 1, 2)
    assert np.abs(bianchi).max() < 1e-14


def test_a_decoder_to_clouds_has_the_curvature_of_its_image():
    """A decoder onto all clouds is a change of coordinates."""
    cloud, a, b = normal(3, 2, 2)
    layer = torch.nn.Linear(4, 4, dtype=torch.float32)
    with torch.no_grad():
        layer.weight.copy_(torch.eye(4) + 0.2 * torch.from_numpy(normal(4, 4)))
        layer.bias.zero_()
    space = pcm.PointCloudStatisticalManifold(2, 2, 0.7)
    metric = pcm.LatentSpace(lambda z: layer(z).sinh().view(-1, 2, 2), 4, space).metric
    weight = layer.weight.detach().double().numpy()
    z = np.linalg.solve(weight, np.arcsinh(cloud).ravel())
    u, v = (np.linalg.solve(weight, (x / np.hypot(1, cloud)).ravel()) for x in (a, b))
    assert_close(metric.sectional_curvature(u, v, z), Embedding(cloud, 0.7).sectional(a, b))
    assert layer.weight.requires_grad
    assert layer.weight.grad is None


def test_curvature_of_a_large_cloud_is_that_of_its_moving_part():
    part, u, v = normal(3, 3, 1, seed=3)
    cloud, a, b = padded(part, 0.5, u, v)
    metric, reference = cloud_metric(cloud, 0.5), Embedding(part, 0.5, 0.3)
    assert_close(metric.sectional_curvature(a, b, cloud), reference.sectional(u, v) * len(a) / 3)
    moved = np.asarray(metric.curvature(a, b, b, cloud))[:3].ravel()
    assert_close(moved @ reference.matrix @ u.ravel(), reference.curvature(u, v, v, u))


def test_a_batch_whose_matrices_do_not_fit_at_once():
    clouds = np.arange(300.0)[:, None] + 0.05 * normal(430, 300, 1)
    metric, momenta = cloud_metric(clouds[0], 0.25), normal(430, 300, 1, seed=1)
    expected = metric.hamiltonian((clouds[::143], momenta[::143]))
    assert_close(metric.hamiltonian((clouds, momenta))[::143], expected)


def test_batches_dtypes_and_modes():
    metric, (z, a, b) = latent_metric(Sphere()), normal(3, 2).astype(np.float32)
    with torch.inference_mode():
        found = metric.sectional_curvature(np.stack([a, 2 * a])[:, None], np.stack([b] * 3), z)
    assert gs.is_array(found)
    assert np.asarray(found).dtype == np.float32
    assert_close(found, np.ones((2, 3)))
    assert metric.riemann_tensor(np.empty((0, 2))).shape == (0, 2, 2, 2, 2)


def test_vectors_that_barely_span_a_plane():
    metric, (z, a, b) = latent_metric(Sphere()), normal(3, 2)
    others = np.stack([0.3 * a, 0 * a, a + 1e-9 * b, 1e-30 * b])
    assert_close(metric.sectional_curvature(a, others, z), [0, 0, 1, 1])


@pytest.mark.skipif("pytorch" not in gs.__name__, reason="needs the pytorch backend")
@pytest.mark.parametrize("large", [False, True])
def test_the_hamiltonian_is_differentiable(large):
    part, p, dx, dp = normal(4, 3, 1)
    state = padded(part, 0.5, p) if large else np.stack([part, p])
    metric, state = cloud_metric(state[0], 0.5), torch.tensor(state, requires_grad=True)
    (gradient,) = torch.autograd.grad(metric.hamiltonian(state), state)

    def energy(t):
        momentum = (p + t * dp).ravel()
        return momentum @ np.linalg.solve(Embedding(part + t * dx, 0.5).matrix, momentum) / 2

    slope = (energy(1e-5) - energy(-1e-5)) / 2e-5 * state.shape[1] / 3
    assert_close((gradient[:, :3].numpy() * [dx, dp]).sum(), slope)


@pytest.mark.parametrize("cause", ["coincident", "points", "decoder"])
def test_a_singular_metric_is_refused(cause):
    point, a, b = normal(3, 3, 2)
    metric = cloud_metric(point, 0.5, quadrature="points" if cause == "points" else "integral")
    if cause == "coincident":
        point[1] = point[0]
    elif cause == "decoder":
        metric, point, a, b = latent_metric(Pseudosphere()), np.array([0.0, 1.0]), a[0], b[0]
    for call in (
        lambda: metric.sectional_curvature(a, b, point),
        lambda: metric.geodesic_equation(np.stack([point, a])),
        lambda: metric.christoffels(point),
        lambda: metric.log_volume_element(point),
    ):
        with pytest.raises(ValueError, match="singular at base_point"):
            call()


@pytest.mark.parametrize("gap", [0.0, 1e-6])
def test_so_is_one_whose_eigenvalues_are_only_estimated(gap):
    cloud = np.arange(700.0)[:, None]
    cloud[1] = gap
    with pytest.raises(ValueError, match="singular at base_point"):
        cloud_metric(cloud, 0.4).log_volume_element(cloud)
    with pytest.raises(ValueError, match="singular at base_point"):  # Here the solve is iterative.
        cloud_metric(cloud[:210], 0.4, kernel="sigmoid").hamiltonian((cloud[:210], cloud[:210]))


def test_a_volume_out_of_range_points_to_its_logarithm():
    cloud = np.arange(40.0)[:, None]
    metric = cloud_metric(cloud, 1e-9)
    assert_close(metric.log_volume_element(cloud), -20 * np.log(40e-18))
    with pytest.raises(ValueError, match="use log_volume_element"):
        metric.volume_element(cloud.astype(np.float32))


def test_bad_input_is_named():
    cloud = even_sphere(512)
    metric = cloud_metric(cloud, 0.1)
    for name in ("inner_product_derivative_matrix", "christoffels", "scalar_curvature"):
        with pytest.raises(ValueError, match=r"dense tensors .* the limit is 16,777,216"):
            getattr(metric, name)(cloud)
        with pytest.raises(ValueError, match="base_point is needed"):
            getattr(metric, name)()
    with pytest.raises(ValueError, match=r"state must have shape \(..., 2, 512, 3\)"):
        metric.geodesic_equation(cloud)
    with pytest.raises(ValueError, match="state must be a pair"):
        metric.hamiltonian(cloud)
    with pytest.raises(ValueError, match="tangent_vec_a must be finite"):
        metric.directional_curvature(cloud * np.nan, cloud, cloud)
