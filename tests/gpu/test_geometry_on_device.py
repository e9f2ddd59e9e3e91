import functools

import pytest
import torch

from pointcloud_manifold import distances, fisher
from pointcloud_manifold.ops.neighbors import nearest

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
def test_the_other_quadratures(torch_target, draw, dim, options):
    directions, v = draw(2, 2, torch_target.size(200, 8), dim)
    clouds, sigma = on_sphere(directions)
    norm = functools.partial(fisher.squared_norm, bandwidth=sigma, **options)
    torch_target.assert_like_cpu(norm, v, clouds, tolerance=1e-9)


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


def test_chamfer_of_large_clouds(target, draw, monkeypatch):
    if target.device == "cpu":
        monkeypatch.setattr(nearest, "_MAX_PAIRS_PER_POINT", 1)
    for n_points in target.size([5000, 100_000, 300_000], [100]):
        target.assert_like_cpu(distances.chamfer, *draw(2, n_points, 3), tolerance=1e-9)


def test_hellinger(target, draw):
    a, b = draw(2, 2, *target.size((300, 3), (4, 2)))
    target.assert_like_cpu(lambda a, b: distances.hellinger(a, b, 0.4), a, b, tolerance=1e-9)
