import numpy as np
import pytest
import torch

from pointcloud_manifold.ops.neighbors import pairs
from pointcloud_manifold.ops.neighbors.pairs import Pairs


def listed(found):
    """Every (target, source) pair, in sorted order."""
    rows = [
        torch.stack([block.targets[:, None].expand_as(block.sources), block.sources], -1)[
            ~block.padding
        ]
        for block in found
    ]
    return sorted(map(tuple, torch.cat(rows).tolist()))


def expected(targets, sources, reach):
    squared = (targets[:, :, None] - sources[:, None]).square().sum(-1)
    cloud, i, j = (squared <= squared.amin(-1, keepdim=True) + reach**2).nonzero().T
    rows = torch.stack([cloud * targets.shape[1] + i, cloud * sources.shape[1] + j], -1)
    return sorted(map(tuple, rows.tolist()))


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(pairs, "chunk_size", lambda *args, **options: 200)
    monkeypatch.setattr(pairs, "_WINDOW", 37)
    monkeypatch.setattr(pairs, "_FIRST_WIDTH", 5)
    monkeypatch.setattr(pairs, "_MAX_REMEMBERED", 50)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("chunked", [False, True])
def test_pairs_match_all_pairs(seed, chunked, request):
    if chunked:
        request.getfixturevalue("small_chunks")
    rng = np.random.default_rng(seed)
    n, dim = [1, 2, 32, 33, 65, 257][seed % 6], [1, 2, 3, 7][seed % 4]
    shift, reach = rng.choice([0, 1e7]), rng.choice([0.1, 1.0, 3.0])
    sources = torch.tensor(shift + 2 * rng.normal(size=(2, n, dim)))
    sources[0, : n // 3] = sources[0, -1]
    sources[1, 0] += 1e4
    targets = torch.tensor(shift + 5 * rng.normal(size=(2, 30, dim)))
    for queries in (targets, sources):
        assert listed(Pairs(queries, sources, reach, 1)) == expected(queries, sources, reach)


def test_blocks_are_bounded_and_repeatable_when_all_pairs_count():
    cloud = torch.tensor(np.random.default_rng(0).normal(size=(1, 600, 2)))
    found = Pairs(cloud, cloud, 100.0, cost=8)
    for _ in range(2):
        sizes = [block.sources.numel() for block in found]
        assert sum(sizes) == 600**2
        assert max(sizes) <= 600**2 / 10


def test_an_outlier_and_a_clump_keep_the_work_linear():
    cloud = torch.tensor(np.random.default_rng(0).uniform(0, 300, size=(1, 20_000, 2)))
    cloud[0, 0] = 1e9
    cloud[0, 1:300] = 150.0
    assert sum(block.sources.numel() for block in Pairs(cloud, cloud, 3.0, cost=1)) < 20 * 20_000


def weighted_sums(padding, x, y, value):
    weights = torch.exp(-(x[..., None] - y).square().sum(0) / 2) * ~padding
    return (weights * value).sum(-1), weights


def both_sums(x, y, value):
    return Pairs(x[None], y[None], 10.0, cost=20).map(
        weighted_sums,
        [("target", x.T), ("source", y.T), ("source", value)],
        [("target", (len(x),)), ("source", (len(y),))],
    )


def test_map_matches_dense_sums_to_the_third_derivative(path, small_chunks):
    rng = np.random.default_rng(0)
    inputs = [torch.tensor(rng.normal(size=s), requires_grad=True) for s in [(5, 2), (8, 2), 8]]
    with torch.no_grad():
        inputs[1][4:] += 30
        inputs[0][3:] += 30

    def dense(x, y, value):
        weights = torch.exp(-(x[:, None] - y).square().sum(-1) / 2)
        return weights @ value, weights.sum(0)

    ours, theirs = both_sums(*inputs), dense(*inputs)
    for _ in range(3):
        torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)
        ours, theirs = (
            torch.autograd.grad(sum(t.sin().sum() for t in results), inputs, create_graph=True)
            for results in (ours, theirs)
        )
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-12)


def test_map_saves_nothing_but_its_inputs():
    x = torch.tensor(np.random.default_rng(0).normal(size=(200, 2)), requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        both_sums(x, x, x[:, 0])
    assert [t.numel() for t in saved] == [400, 400, 200]
