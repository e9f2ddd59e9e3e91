import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.textbook import neighbors
from pointcloud_manifold.ops.layers.neighbor_pooling import max_over_neighbors
from pointcloud_manifold.ops.layers.pooling import max_over_points
from pointcloud_manifold.ops.neighbors.graph import knn_graph


def draw(*shapes, dtype=torch.float64):
    rng = np.random.default_rng(0)
    return [torch.tensor(rng.normal(size=s), dtype=dtype, requires_grad=True) for s in shapes]


def assert_same_function(found, expected, inputs, **tolerances):
    torch.testing.assert_close(found, expected, **tolerances)
    (direction,) = draw(found.shape, dtype=found.dtype)
    gradients = (torch.autograd.grad(y, inputs, direction) for y in (found, expected))
    torch.testing.assert_close(*gradients, **tolerances)


@pytest.mark.parametrize(("n_points", "k"), [(1, 1), (30, 7), (270, 260), (1000, 3)])
@pytest.mark.parametrize(("width", "n_terms", "slope"), [(1, 2, 0.2), (32, 1, 0.0), (75, 2, 0.2)])
def test_max_over_neighbors(path, n_points, k, width, n_terms, slope):
    x, weight, bias = inputs = draw((2, n_points, 5), (n_terms * width, 5), (width,))
    graph = knn_graph(x, k)
    values, *centres = (x @ weight.T).split(width, dim=2)
    total = neighbors(values, graph).amax(dim=2) + sum(centres) + bias
    expected = torch.nn.functional.leaky_relu(total, slope)
    assert_same_function(max_over_neighbors(x, graph, weight, bias, slope), expected, inputs)


@pytest.mark.parametrize("n_points", [1, 50, 4100])
@pytest.mark.parametrize(("n_channels", "widths"), [(1, [1]), (37, [3, 20]), (300, [9])])
def test_max_over_points(path, n_points, n_channels, widths):
    weight, *parts = inputs = draw((n_channels, sum(widths)), *((3, n_points, w) for w in widths))
    expected = (torch.cat(parts, dim=2) @ weight.T).amax(dim=1)
    assert_same_function(max_over_points(parts, weight), expected, inputs)


@pytest.fixture
def _screened(monkeypatch):
    """Stand in for a processor on which the maxima are screened in 16-bit integers."""
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")


@pytest.mark.usefixtures("_screened")
@pytest.mark.parametrize("n_points", [130, 203])
@pytest.mark.parametrize(("n_channels", "widths"), [(1, [32]), (1101, [3, 30]), (64, [128])])
def test_screening_finds_the_winners(n_points, n_channels, widths):
    shapes = (n_channels, sum(widths)), *((3, n_points, w) for w in widths)
    weight, *parts = inputs = draw(*shapes, dtype=torch.float32)
    expected = (torch.cat(parts, dim=2) @ weight.T).amax(dim=1)
    with FlopCounterMode(display=False) as counter:
        found = max_over_points(parts, weight)
    assert counter.get_total_flops() == 0  # No matrix product was needed.
    assert_same_function(found, expected, inputs, rtol=1e-5, atol=2e-5)


@pytest.mark.usefixtures("_screened")
@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda x, w: x[:, 0].mul_(1e4), id="an outlier coarsens the rounding"),
        pytest.param(lambda x, w: x[:, 1:].mul_(1e-4).add_(w[0]), id="near ties"),
        pytest.param(lambda x, w: x.add_(100), id="far from the origin"),
        pytest.param(lambda x, w: (x.mul_(1e-30), w.mul_(1e30)), id="tiny points"),
        pytest.param(lambda x, w: (x.mul_(1e30), w.mul_(1e-30)), id="huge points"),
        pytest.param(lambda x, w: w.mul_(1e-25), id="tiny weights"),
        pytest.param(lambda x, w: (x[0].fill_(1), w[3].zero_()), id="all tie"),
        pytest.param(lambda x, w: x[1, 7, 2].fill_(np.nan), id="NaN point"),
        pytest.param(lambda x, w: w[7, 2].fill_(np.nan), id="NaN weight"),
    ],
)
@torch.no_grad()
def test_screening_is_as_exact_as_single_precision(change):
    x, weight = draw((2, 150, 40), (70, 40), dtype=torch.float32)
    change(x, weight)
    expected, winners = (x.double() @ weight.double().T).max(dim=1)
    size = (x.abs() @ weight.abs().T).gather(1, winners[:, None])[:, 0]  # of the winner's terms
    found = max_over_points([x], weight)
    assert torch.equal(found.isnan(), expected.isnan())
    assert not ((found - expected).abs() > 1e-6 * size).any()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_threads_change_nothing(mode):
    def run():
        x, weight, bias, last = inputs = draw((6, 800, 40), (128, 40), (64,), (300, 64))
        with mode():
            features = max_over_neighbors(x, knn_graph(x, 9), weight, bias, 0.2)
            pooled = max_over_points([features], last)
        return pooled, torch.autograd.grad(pooled.sum(), inputs) if pooled.requires_grad else ()

    before, results = torch.get_num_threads(), []
    try:
        for n_threads in (1, 2):
            torch.set_num_threads(n_threads)
            results.append(run())
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(*results, rtol=1e-12, atol=1e-12)


def test_the_torch_path_pools_bfloat16_in_a_dtype_that_cuda_differentiates(
    use_torch_path, monkeypatch
):
    def pool(rows, table, **options):
        assert table.dtype == torch.float32
        return torch_own(rows, table, **options)

    use_torch_path()
    torch_own = torch.nn.functional.embedding_bag
    monkeypatch.setattr(torch.nn.functional, "embedding_bag", pool)
    x, weight, bias = draw((2, 9, 5), (4, 5), (4,), dtype=torch.bfloat16)
    graph = knn_graph(x, 3)
    expected = (neighbors(x @ weight.T, graph).amax(dim=2) + bias).relu()
    torch.testing.assert_close(max_over_neighbors(x, graph, weight, bias, 0.0), expected)


@pytest.mark.parametrize("row", [3, 4990])
def test_a_nan_anywhere_in_a_large_cloud_shows(row):
    points, weight = (x.detach() for x in draw((2, 5000, 32), (4, 32), dtype=torch.float32))
    points[0, row, 0] = np.nan
    expected = (points @ weight.T).amax(1)
    torch.testing.assert_close(max_over_points([points], weight), expected, equal_nan=True)
