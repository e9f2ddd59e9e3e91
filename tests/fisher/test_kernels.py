import math

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from scipy.spatial.distance import cdist
from torch.autograd import gradcheck, gradgradcheck

from pointcloud_manifold import fisher
from pointcloud_manifold.fisher.form import FisherForm
from tests.reference import make_cloud, make_fields, spacing_of

PROFILES = {
    "gaussian": lambda r: np.exp(-(r**2) / 2),
    "uniform": lambda r: 1.0 * (r <= 1),
    "triangular": lambda r: np.maximum(1 - r, 0),
    "epanechnikov": lambda r: np.maximum(1 - r**2, 0),
    "sigmoid": lambda r: 1 / np.cosh(r),
}


def radial_integral(function, dim):
    sphere = 2 * np.pi ** (dim / 2) / math.gamma(dim / 2)
    return sphere * quad(lambda r: function(r) * r ** (dim - 1), 0, 150, points=[1, 10, 40])[0]


def sigmoid_gram(vectors, cloud, sigma, spacing=0.4, reach=22):
    """The metric's definition, on an upright grid over the whole bounding box."""
    points, (n_points, dim) = cloud / sigma, cloud.shape
    axes = [np.arange(x.min() - reach - 0.01, x.max() + reach, spacing) for x in points.T]
    nodes = np.stack(np.meshgrid(*axes), -1).reshape(-1, dim)
    p, q = 0, 0
    for point, velocities in zip(points, vectors.swapaxes(0, 1), strict=True):
        r = np.linalg.norm(nodes - point, axis=1)
        p = p + 1 / np.cosh(r)
        q = q + velocities @ (nodes - point).T * (np.tanh(r) / np.cosh(r) / r)
    mass = radial_integral(PROFILES["sigmoid"], dim)
    return (q / p) @ q.T * spacing**dim / (mass * n_points * sigma**2)


@pytest.mark.parametrize("dim", [1, 2, 3, 7])
@pytest.mark.parametrize("kernel", PROFILES)
def test_densities_are_sums_of_kernels_that_integrate_to_one(kernel, dim):
    rng = np.random.default_rng(dim)
    cloud = rng.normal(size=(150, dim))
    x = np.concatenate([cloud[:5], cloud[:30] + 0.2 * rng.normal(size=(30, dim)), cloud[:5] + 5])
    mass = radial_integral(PROFILES[kernel], dim) * 0.7**dim
    expected = PROFILES[kernel](cdist(x, cloud) / 0.7).mean(1) / mass
    np.testing.assert_allclose(fisher.density(x, cloud, 0.7, kernel=kernel), expected, rtol=1e-9)
    assert fisher.density(x[:0], cloud, 0.7, kernel=kernel).shape == (0,)


def test_the_sigmoid_log_density_counts_all_points_from_afar():
    cloud = np.array([[0.0, 0.0], [0.0, 100.0]])
    value = fisher.log_density([[1e4, 0.0]], cloud, 1.0, kernel="sigmoid")
    mass = radial_integral(PROFILES["sigmoid"], 2)
    assert float(value) == pytest.approx(
        np.logaddexp(-1e4, -np.hypot(1e4, 100)) - np.log(mass), 1e-12
    )


@pytest.mark.parametrize("kernel", PROFILES)
def test_density_derivatives_on_a_point_and_outside_the_support(kernel):
    cloud = torch.tensor([[0.0, 0.0], [0.5, 0.1]], dtype=torch.float64, requires_grad=True)
    x = cloud.new_tensor([[0.0, 0.0], [0.02, 0.03], [0.3, 0.5], [3.0, 0.0]]).requires_grad_()
    inputs = x, cloud, cloud.new_tensor(0.9).requires_grad_()

    def density(*inputs):
        return fisher.density(*inputs, kernel=kernel)

    assert gradcheck(density, inputs)
    if kernel in ("gaussian", "sigmoid"):
        assert gradgradcheck(density, inputs, fast_mode=True)
    else:
        assert fisher.log_density(*inputs, kernel=kernel)[-1] == -math.inf


@pytest.mark.parametrize(
    ("dim", "rtol"),
    [(1, 5e-3), (2, 5e-3), (3, 5e-3), (4, 5e-3), (8, 5e-3), (1, 1e-8), (2, 1e-8), (3, 1e-6)],
)
def test_the_sigmoid_metric_of_a_lone_point(dim, rtol):
    information = radial_integral(lambda r: np.tanh(r) ** 2 / np.cosh(r), dim) / dim
    information /= radial_integral(PROFILES["sigmoid"], dim)
    assert dim > 1 or information == pytest.approx(1 / 2)
    point = np.random.default_rng(dim).normal(size=(1, dim))
    matrix = fisher.metric_matrix(point, 0.5, rtol=rtol, kernel="sigmoid")
    np.testing.assert_allclose(matrix * 0.25 / information, np.eye(dim), rtol=0, atol=rtol)


@pytest.mark.parametrize(
    ("dim", "k", "rtol"),
    [(d, k, rtol) for d in (1, 2) for k in (0.2, 1, 4) for rtol in (5e-3, 1e-5)] + [(3, 0.7, 5e-3)],
)
def test_the_sigmoid_metric_meets_rtol(dim, k, rtol):
    rng = np.random.default_rng(dim)
    cloud = make_cloud("random", 6 if dim == 3 else 16, dim, rng)
    fields, sigma = make_fields(cloud, rng), k * spacing_of(cloud)
    expected = sigmoid_gram(fields, cloud, sigma, *((0.5, 17) if dim == 3 else (0.3, 28)))
    options = {"bandwidth": sigma, "rtol": rtol, "kernel": "sigmoid"}
    scale = np.sqrt(np.outer(expected.diagonal(), expected.diagonal()))
    images = fisher.metric_vector_product(fields, cloud, **options).numpy()
    for gram in (
        fisher.gram_matrix(fields, cloud, **options).numpy(),
        np.einsum("and,bnd->ab", fields, images),
    ):
        np.testing.assert_allclose(gram / scale, expected / scale, rtol=0, atol=rtol)


def test_the_sigmoid_metric_meets_rtol_for_a_motion_that_is_nearly_free():
    angles = 2 * np.pi * np.arange(24) / 24
    cloud = np.stack([np.cos(angles), np.sin(angles)], 1)
    spin, sigma = cloud[:, ::-1] * [-1, 1], 0.9 * spacing_of(cloud)
    expected = sigmoid_gram(spin[None], cloud, sigma, 0.25, 32).item()
    assert expected * sigma**2 < 1e-5
    value = fisher.squared_norm(spin, cloud, sigma, kernel="sigmoid")
    assert float(value) == pytest.approx(expected, rel=5e-3)


def test_the_sigmoid_metric_meets_rtol_for_two_points_that_part_on_a_line():
    clouds = np.random.default_rng(0).normal(size=(80, 1, 1))
    clouds = clouds + np.geomspace(0.01, 8, 80)[:, None, None] * [[0], [1]]
    v = np.array([[-1.0], [1.0]])
    expected = [sigmoid_gram(v[None], cloud, 1.0, 0.2, 32).item() for cloud in clouds]
    values = fisher.squared_norm(v, clouds, 1.0, kernel="sigmoid")
    np.testing.assert_allclose(values, expected, rtol=5e-3)


def test_the_sigmoid_metric_of_two_points_in_four_dimensions():
    """By symmetry about their axis, this is an integral over a half plane."""
    x, y = np.meshgrid(np.arange(-30, 30, 0.1), np.arange(0.05, 30, 0.1))
    p, q = 0, 0
    for place, speed in ((0.0, 1.0), (2.0, -0.5)):
        r = np.hypot(x - place, y)
        p, q = p + 1 / np.cosh(r), q + speed * (x - place) * np.tanh(r) / np.cosh(r) / r
    axis = np.full(4, 0.5)
    value = fisher.squared_norm([axis, -0.5 * axis], [0 * axis, 2 * axis], 1.0, kernel="sigmoid")
    assert float(value) == pytest.approx((q * q / p * y**2).sum() / (p * y**2).sum(), rel=5e-3)


def test_the_points_estimator_with_the_sigmoid_kernel():
    cloud, v = np.random.default_rng(0).normal(size=(2, 9, 2))
    r = cdist(cloud, cloud) + 1e-300
    rates = np.tanh(r) / np.cosh(r) / r * np.einsum("ijd,jd->ij", cloud[:, None] - cloud, v)
    expected = np.mean((rates.sum(1) / (1 / np.cosh(r)).sum(1)) ** 2)
    value = fisher.squared_norm(v, cloud, 1.0, quadrature="points", kernel="sigmoid")
    assert float(value) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize(("dim", "rtol"), [(2, 1e-7), (4, 0.1)])
def test_sigmoid_metric_derivatives(dim, rtol):
    values = *np.random.default_rng(0).normal(size=(3, 3, dim)), 0.8
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in values]

    def product(*inputs):
        return fisher.inner_product(*inputs, rtol=rtol, kernel="sigmoid")

    assert gradcheck(product, inputs, fast_mode=True)
    assert gradgradcheck(product, inputs, fast_mode=True)


def test_the_fixed_sigmoid_form_in_float32_with_repeated_points(path):
    cloud, v = np.random.default_rng(0).normal(size=(2, 2, 5, 2))
    cloud[1, 1:] = 0
    form = FisherForm(5, 2, 0.5, kernel="sigmoid").fixed(1e-3)
    value = form.squared_norm(torch.tensor(cloud).float(), torch.tensor(v).float())
    assert form.sigma == pytest.approx(0.5)
    assert value.dtype == torch.float32
    expected = [sigmoid_gram(x[None], y, 0.5).item() for x, y in zip(v, cloud, strict=True)]
    np.testing.assert_allclose(value, expected, rtol=1e-3)


def test_what_is_refused():
    cloud = np.eye(2)
    for kernel in ("uniform", "triangular", "epanechnikov"):
        with pytest.raises(ValueError, match=f"{kernel}.*Fisher information is infinite"):
            fisher.squared_norm(cloud, cloud, 1.0, kernel=kernel)
    for function in (fisher.density, fisher.squared_norm):
        with pytest.raises(ValueError, match=r"kernel must be one of .* got 'cosine'"):
            function(cloud, cloud, 1.0, kernel="cosine")
    with pytest.raises(ValueError, match="bandwidth is too small"):
        fisher.squared_norm(cloud, 1e6 * cloud, 1e-9, kernel="sigmoid")
