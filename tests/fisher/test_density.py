import numpy as np
import pytest
import torch
from scipy.special import logsumexp

from pointcloud_manifold.fisher import density, log_density

MATRIX = np.array([[0.5, 0.2], [0.2, 0.3]])


def reference(x, cloud, bandwidth):
    n, dim = cloud.shape[-2:]
    matrix = bandwidth if np.ndim(bandwidth) else bandwidth**2 * np.eye(dim)
    steps = x[..., :, None, :] - cloud[..., None, :, :]
    exponents = -np.einsum("...i,ij,...j", steps, np.linalg.inv(matrix), steps) / 2
    return logsumexp(exponents, -1) - np.log(n) - np.linalg.slogdet(2 * np.pi * matrix)[1] / 2


def test_one_point_gives_the_normal_density(path):
    assert density([[1.0]], [[0.0]], 2.0) == pytest.approx(np.exp(-1 / 8) / np.sqrt(8 * np.pi))


@pytest.mark.parametrize("dim", [1, 2, 3, 12])
@pytest.mark.parametrize("sigma", [0.01, 0.3, 20.0])
def test_log_density_is_exact_near_and_far(path, dim, sigma):
    rng = np.random.default_rng(dim)
    cloud = rng.normal(size=(200, dim))
    x = rng.normal(size=(40, dim)) * np.logspace(-1, 9, 40)[:, None]
    np.testing.assert_allclose(
        log_density(x, cloud, sigma), reference(x, cloud, sigma), rtol=1e-12, atol=1e-12
    )


@pytest.mark.parametrize("shift", [0, 1e9])
def test_matrix_bandwidth_and_broadcast_batches_anywhere(path, shift):
    rng = np.random.default_rng(0)
    x, cloud = shift + rng.normal(size=(3, 1, 5, 2)), shift + rng.normal(size=(2, 70, 2))
    cloud[:, 0] = -1e12
    result = density(x, cloud, MATRIX)
    assert result.shape == (3, 2, 5)
    np.testing.assert_allclose(result, np.exp(reference(x, cloud, MATRIX)), rtol=1e-12)


def test_density_integrates_to_one(path):
    cloud = np.random.default_rng(0).uniform(-1, 1, size=(30, 2))
    grid = np.mgrid[-7:7:0.2, -7:7:0.2].reshape(2, -1).T
    assert density(grid, cloud, MATRIX).sum() * 0.2**2 == pytest.approx(1, rel=1e-10)


def test_float32_stays_float32_and_ignores_autocast(path):
    rng = np.random.default_rng(0)
    x, cloud = (torch.tensor(rng.normal(size=(n, 3)), dtype=torch.float32) for n in (20, 300))
    with torch.autocast("cpu"):
        result = density(x, cloud, 0.2)
    assert result.dtype == log_density(x, cloud, np.eye(3)).dtype == torch.float32
    exact = np.exp(reference(x.double().numpy(), cloud.double().numpy(), 0.2))
    np.testing.assert_allclose(result, exact, rtol=2e-7)


@pytest.mark.parametrize("function", [density, log_density])
@pytest.mark.parametrize("bandwidth", [0.6, MATRIX])
def test_two_derivatives(path, function, bandwidth):
    rng = np.random.default_rng(0)
    x, cloud = rng.normal(size=(2, 2)), rng.normal(size=(4, 2))
    x[0] = cloud[1] = cloud[0]
    cloud[3] += 20
    inputs = [torch.tensor(np.array(a), requires_grad=True) for a in (x, cloud, bandwidth)]
    assert torch.autograd.gradcheck(function, inputs)
    assert torch.autograd.gradgradcheck(function, inputs)


def test_the_gradient_far_away_points_at_the_cloud(path):
    x = torch.tensor([[1e10, 0.0]], dtype=torch.float64, requires_grad=True)
    log_density(x, np.zeros((50, 2)), 1.0).backward()
    np.testing.assert_allclose(x.grad, [[-1e10, 0.0]], rtol=1e-12)


@pytest.mark.parametrize(("x_shape", "shape"), [((0, 12), (0,)), ((0, 1, 12), (0, 1))])
def test_no_queries_give_no_values(path, x_shape, shape):
    assert density(np.zeros(x_shape), np.eye(12), 1.0).shape == shape


@pytest.mark.parametrize(
    ("x", "cloud", "bandwidth", "message"),
    [
        (np.zeros(3), np.eye(3), 1.0, r"x must have shape \(..., q, 3\)"),
        (np.zeros((3, 5)), np.eye(3), 1.0, r"x must have shape \(..., q, 3\)"),
        (np.full((1, 3), np.nan), np.eye(3), 1.0, "x must be finite"),
        (np.eye(3), np.zeros((0, 3)), 1.0, "cloud is empty"),
        (np.eye(3), np.eye(3), 0.0, "bandwidth must be a positive"),
        (np.zeros((2, 1, 3)), np.zeros((3, 4, 3)), 1.0, "do not broadcast"),
        (np.eye(3), 1e300 * np.eye(3), 1e-10, "must be finite in units of the bandwidth"),
    ],
)
def test_bad_input(x, cloud, bandwidth, message):
    with pytest.raises(ValueError, match=message):
        density(x, cloud, bandwidth)
