import functools

import numpy as np
import pytest
import torch

from pointcloud_manifold import distances, fisher
from pointcloud_manifold.fisher.form import FisherForm
from tests.reference import fisher_gram, make_cloud, make_fields, spacing_of

TOLERANCES = [(torch.float32, 2e-4), (torch.float64, 1e-9)]


def on_sphere(directions):
    """Clouds on the unit sphere, and a bandwidth near their spacing."""
    clouds = torch.nn.functional.normalize(directions, dim=-1)
    return clouds, fisher.med_bandwidth(clouds, 0.8)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_squared_norm(target, draw, dtype, tolerance):
    directions, v = draw(2, *target.size((16, 2048), (2, 8)), 3, dtype=dtype)
    clouds, sigma = on_sphere(directions)
    norm = functools.partial(fisher.squared_norm, bandwidth=sigma)
    target.assert_like_cpu(norm, v, clouds, tolerance=tolerance)


@pytest.mark.parametrize("m", [2, 8], ids=["few", "many"])
def test_second_derivatives_of_gram_matrices(target, draw, m):
    n, dim = target.size((200, 3), (6, 2))
    clouds, sigma = on_sphere(draw(2, n, dim))
    gram = functools.partial(fisher.gram_matrix, bandwidth=sigma)
    target.assert_like_cpu(gram, draw(2, m, n, dim), clouds, tolerance=1e-8, order=2)


def test_products_with_a_bandwidth_matrix_and_an_outlier(target, draw):
    clouds, v = draw(2, 2, target.size(200, 6), 2)
    clouds[0, 0] = 1e4

    def product(v, clouds, factor):
        return fisher.metric_vector_product(v, clouds, factor @ factor.T)

    factor = torch.tensor([[0.3, 0], [0.1, 0.2]], dtype=torch.float64)
    target.assert_like_cpu(product, v, clouds, factor, tolerance=1e-8)


@pytest.mark.parametrize(
    ("dim", "options"),
    [(3, {"quadrature": "points"}), (2, {"kernel": "sigmoid"}), (4, {"rtol": 0.1})],
)
def test_the_other_quadratures(target, draw, dim, options):
    directions, v = draw(2, 2, target.size(200, 8), dim)
    clouds, sigma = on_sphere(directions)
    norm = functools.partial(fisher.squared_norm, bandwidth=sigma, **options)
    # The CPU cuts off the sigmoid kernel's long tails, whereas a GPU sums over all pairs.
    target.assert_like_cpu(norm, v, clouds, tolerance=5e-3 if "kernel" in options else 1e-9)


@pytest.mark.parametrize("kernel", ["gaussian", "sigmoid", "epanechnikov"])
def test_density(torch_target, draw, kernel):
    x, clouds = draw(2, 2, torch_target.size(1000, 40), 3)
    density = functools.partial(fisher.density, bandwidth=0.5, kernel=kernel)
    torch_target.assert_like_cpu(density, x, clouds, tolerance=1e-9)


@pytest.mark.parametrize("name", ["chamfer", "hausdorff", "averaged_hausdorff", "earth_movers"])
@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_set_distances(target, draw, name, dtype, tolerance):
    a, b = 1e3 + draw(2, 3, target.size(500, 20), 3, dtype=dtype)
    target.assert_like_cpu(getattr(distances, name), a, b[:, ::2], tolerance=tolerance)


def test_chamfer_of_large_clouds(cuda_target, draw):
    a, b = draw(2, 30_000, 3)
    cuda_target.assert_like_cpu(distances.chamfer, a, b, tolerance=1e-9)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
def test_hellinger(target, draw, dtype, tolerance):
    a, b = draw(2, 2, *target.size((300, 3), (4, 2)), dtype=dtype)
    distance = functools.partial(distances.hellinger, bandwidth=0.4)
    target.assert_like_cpu(distance, a, b[:, 1:], tolerance=tolerance)
    with target.selected():
        assert not distance(a.to(target.device), a.flip(1).to(target.device)).any()


@pytest.mark.parametrize(("dtype", "least"), [(torch.float32, 1e-3), (torch.float64, 1e-6)])
def test_small_hellinger_distances_of_lone_points(target, draw, dtype, least):
    gaps = torch.logspace(np.log10(least * 8**0.5), 1, 8, dtype=torch.float64)
    a = draw(8, 1, 3) / 10
    b = a + gaps[:, None, None] * torch.nn.functional.normalize(draw(8, 1, 3), dim=2)
    with target.selected():
        found = distances.hellinger(a.to(target.device, dtype), b.to(target.device, dtype), 1.0)
    np.testing.assert_allclose(found.cpu(), (-(-(gaps**2) / 8).expm1()).sqrt(), rtol=5e-3)


@pytest.mark.parametrize(
    ("kind", "n_points", "dim", "k"),
    [
        ("grid", 30, 1, 3.0),
        ("box", 40, 2, 1.5),
        ("uniform", 12, 3, 0.3),
        ("grid", 64, 3, 0.3),
        ("sphere", 60, 3, 0.8),
        ("sphere", 60, 3, 3.0),  # Its spin has under 1e-5 of the upper bound.
    ],
)
def test_one_lattice_meets_rtol(target, kind, n_points, dim, k):
    rng = np.random.default_rng(0)
    cloud = make_cloud(kind, n_points, dim, rng)
    fields, sigma = make_fields(cloud, rng), k * spacing_of(cloud)
    expected = fisher_gram(fields, cloud, sigma).diagonal()
    for dtype, shift in [(torch.float32, 0), (torch.float64, 4e6)]:
        inputs = (torch.tensor(x).to(target.device, dtype) for x in (fields, cloud + shift))
        with target.selected():
            found = fisher.squared_norm(*inputs, sigma)
        np.testing.assert_allclose(found.cpu(), expected, rtol=5e-3)


def test_one_lattice_meets_rtol_for_the_worst_pairs(target, draw):
    axis = FisherForm(1, 3, 1.0).frame[:, 0]  # That of the tilted lattice.
    steps = torch.arange(2.0, 7.0, 0.25).double()[:, None, None] * torch.tensor([[0], [1]])
    clouds, v = steps * axis + draw(20, 1, 3), axis.expand(20, 2, 3)
    with target.selected():
        found = fisher.squared_norm(v.to(target.device), clouds.to(target.device), 1.0)
    expected = [fisher_gram(np.ones((1, 2, 1)), x.numpy(), 1.0, 0.1).item() for x in steps]
    np.testing.assert_allclose(found.cpu(), expected, rtol=5e-3)


def test_a_collapsed_cloud_moves_as_its_mean(cuda_target, draw):
    v = (1 + draw(cuda_target.triton * 190_000 + 10_000, 3, dtype=torch.float32)).cuda()
    with cuda_target.selected():
        found = fisher.squared_norm(v, torch.ones_like(v), 0.5)
    assert found.item() == pytest.approx(4 * v.mean(0).square().sum().item(), rel=1e-3)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: fisher.squared_norm(y, x, 0.3),
        lambda x, y: fisher.squared_norm(x, y, 0.3),
        lambda x, y: fisher.inner_product(y, y, x, 0.3),
        lambda x, y: fisher.squared_norm(y, x, 0.3, quadrature="points"),
        lambda x, y: fisher.squared_norm(y, x, 0.3, kernel="sigmoid", rtol=0.1),
        lambda x, y: distances.hellinger(x, y, 0.3),
        distances.chamfer,
    ],
    ids=["cloud", "velocity", "inner_product", "points", "sigmoid", "hellinger", "chamfer"],
)
def test_a_cloud_that_is_not_finite_spoils_only_its_own_value(target, draw, loss, bad):
    x, y = draw(2, 3, *target.size((100, 3), (8, 2)), dtype=torch.float32).to(target.device)
    x[0, 7, 1] = x[1] = bad
    with target.selected():
        values = loss(x.requires_grad_(), y)
        values.sum().backward()
        torch.testing.assert_close(values[2], loss(x[2], y[2]), rtol=1e-4, atol=0)
    assert values.isfinite().tolist() == [False, False, True]
    assert x.grad[2].isfinite().all()


@pytest.mark.parametrize("quadrature", ["integral", "points"])
def test_tf32_changes_nothing(cuda_target, draw, monkeypatch, quadrature):
    monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32")
    clouds, sigma = on_sphere(draw(2, 500, 3, dtype=torch.float32))
    gram = functools.partial(fisher.gram_matrix, bandwidth=sigma, quadrature=quadrature)
    vectors = draw(2, 3, 500, 3, dtype=torch.float32)
    cuda_target.assert_like_cpu(gram, vectors, clouds, tolerance=5e-5)
