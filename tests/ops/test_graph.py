import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from pointcloud_manifold.ops.neighbors import graph as graph_module
from pointcloud_manifold.ops.neighbors.graph import knn_graph


@pytest.fixture(params=["numba", "torch", "search"])
def method(request, use_torch_path, monkeypatch):
    if request.param == "torch":
        use_torch_path()
    if request.param == "search":  # As for large clouds, whose reference would be slow.
        monkeypatch.setattr(graph_module, "_MIN_SEARCHED_POINTS", 1)


def draw(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


def assert_nearest(features, k, rtol=1e-9):
    graph = knn_graph(features, k).long()
    n_points = features.shape[1]
    exact = features.double()
    distances = torch.cdist(exact, exact, compute_mode="donot_use_mm_for_euclid_dist")
    expected = distances.sort(dim=2).values[:, :, :k]
    torch.testing.assert_close(distances.gather(2, graph), expected, rtol=rtol, atol=1e-12)
    assert (graph[:, :, 0] == torch.arange(n_points)).all()
    assert (graph.sort(dim=2).values.diff(dim=2) > 0).all()


@pytest.mark.parametrize("dim", [1, 3, 9, 40])
@pytest.mark.parametrize(
    ("n_points", "k"), [(1, 20), (7, 20), (20, 20), (64, 1), (65, 26), (300, 20), (300, 290)]
)
def test_finds_the_nearest_points(method, dim, n_points, k):
    assert_nearest(draw(2, n_points, dim), k)


@pytest.mark.parametrize("dim", [3, 12])
def test_in_blocks_of_rows_and_of_clouds(path, dim):
    assert_nearest(draw(2, 701, dim), 5)
    assert_nearest(draw(30, 100, dim), 5)


@pytest.mark.parametrize("dim", [2, 10])
@pytest.mark.parametrize(("distinct", "copies"), [(1, 600), (32, 20), (100, 3)])
def test_repeated_points(method, dim, distinct, copies):
    assert_nearest(draw(1, distinct, dim).repeat(1, copies, 1), 20)


def test_a_grid_full_of_ties(method):
    assert_nearest(torch.cartesian_prod(torch.arange(20.0), torch.arange(32.0))[None], 16)


@pytest.mark.parametrize("dim", [3, 16])
def test_far_from_the_origin_in_single_precision(method, dim):
    assert_nearest((draw(1, 200, dim) + 1e4).float(), 8, rtol=1e-5)


@pytest.mark.parametrize("dim", [3, 16])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_rows_stay_valid_where_distances_are_not_finite(method, dim, value):
    features = draw(1, 70, dim)
    features[0, 40] = value
    graph = knn_graph(features, 20)
    assert ((graph >= 0) & (graph < 70)).all()
    assert (graph[0, :, 0] == torch.arange(70)).all()


def test_a_large_surface_with_outliers_and_duplicates_is_searched_exactly_and_in_few_products():
    features = (draw(1, 12_000, 2) @ draw(2, 24) / 2).sin()
    features[0, ::3], features[0, 1:6] = features[0, 0].clone(), 50 * draw(5, 24)
    with FlopCounterMode(display=False) as counter:
        graph = knn_graph(features, 5)[0, :300].long()
    distances = torch.cdist(
        features[0, :300], features[0], compute_mode="donot_use_mm_for_euclid_dist"
    )
    torch.testing.assert_close(distances.gather(1, graph), distances.topk(5, largest=False).values)
    assert 0 < counter.get_total_flops() < 0.2 * (2 * 24 * 12_000**2)
