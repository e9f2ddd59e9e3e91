import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from pointcloud_manifold.ops.neighbors import _nearest_packets, _packet_tree
from pointcloud_manifold.ops.neighbors.nearest import nearest_both_ways, nearest_indices


def assert_nearest(a, b):
    to_b, to_a = nearest_both_ways(a, b)
    assert torch.equal(nearest_indices(a, b), to_b)
    rtol = 8 * torch.finfo(a.dtype).eps
    for queries, targets, found in [(a, b, to_b), (b, a, to_a)]:
        assert found.shape == queries.shape[:2]
        assert found.dtype == torch.int64
        for query, target, rows in zip(queries, targets, found.numpy(), strict=True):
            lengths = cdist(query.double(), target.double())
            np.testing.assert_allclose(lengths[np.arange(len(rows)), rows], lengths.min(1), rtol)


@pytest.fixture(params=["cpu", "cpu, large", "torch"])
def method(request, monkeypatch, use_torch_path):
    if "large" in request.param:
        monkeypatch.setattr(_packet_tree, "_LEAVES_AT_ONCE", 2)
        monkeypatch.setattr(_nearest_packets, "_WORST_CASE", 1)
        monkeypatch.setattr(_nearest_packets, "_FEW_TARGETS", 0)
    if "torch" in request.param:
        use_torch_path()


def draw(*shape, dtype=torch.float64, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape)).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [1, 2, 3, 4, 11])
def test_matches_all_pairs(method, dtype, dim):
    for n, m in [(1, 1), (1, 9), (7, 1), (40, 50), (513, 8), (1100, 131)]:
        assert_nearest(draw(3, n, dim, dtype=dtype), draw(3, m, dim, dtype=dtype, seed=1))


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e4), (torch.float64, 1e12)])
def test_far_from_the_origin(method, dtype, offset):
    queries, targets = draw(2, 2, 200, 3, dtype=dtype) + offset
    assert_nearest(queries, targets)


def test_repeated_points_and_ties(method):
    assert_nearest(draw(2, 300, 3).round(), draw(2, 400, 3, seed=1).round())


def test_strided_and_expanded_inputs(method):
    assert_nearest(draw(4, 3, 60).mT[:, ::2], draw(1, 20, 3, seed=1).expand(4, -1, -1))


def test_empty_batch(method):
    assert nearest_indices(draw(0, 5, 3), draw(0, 4, 3)).shape == (0, 5)


@pytest.mark.parametrize("dim", [3, 5])
def test_any_scale_within_one_batch(method, dim):
    scales = torch.tensor([1e-12, 1e-6, 1, 1e6, 1e12])[:, None, None]
    assert_nearest(*(scales * draw(2, 5, 70, dim, dtype=torch.float32)))


def test_outliers_and_clusters_of_all_sizes(method):
    a, b = draw(2, 2, 300, 3, dtype=torch.float32)
    a[0, 0], b[0, 5] = 1e12, -1e10
    assert_nearest(a, b)
    assert_nearest(*(x[1:] * torch.logspace(-12, 12, 300)[:, None] for x in (a, b)))


def test_collapsed_clouds(method):
    heaps = draw(2, 3, 3).repeat(1, 70, 1)
    assert_nearest(heaps, draw(2, 100, 3, seed=1))
    assert_nearest(torch.zeros(2, 50, 3), torch.zeros(2, 70, 3))


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_cloud_that_is_not_finite_gets_valid_rows_and_spoils_no_other(method, bad):
    a, b = draw(2, 2, 100, 3)
    a[0, ::3, 1] = bad
    for found in nearest_both_ways(a, b):
        assert ((found >= 0) & (found < 100)).all()
    assert torch.equal(nearest_indices(a, b)[1:], nearest_indices(a[1:], b[1:]))


@pytest.mark.parametrize("dim", [3, 4])
def test_large_clouds(dim):
    targets = draw(1, 20_000, dim)
    order = torch.from_numpy(np.random.default_rng(1).permutation(20_000))
    assert torch.equal(nearest_indices(targets[:, order] + 1e-9, targets)[0], order)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("dim", [2, 3, 7])
@pytest.mark.parametrize("method", ["cpu, large"], indirect=True)
def test_targets_that_are_all_about_equally_far(method, dtype, dim):
    blob, sphere = draw(2, 6, 700, dim)
    sizes = torch.logspace(-1, -11, 6)[:, None, None]
    for offset in (0, 100):
        shell = sphere / sphere.norm(dim=2, keepdim=True) + offset
        assert_nearest((sizes * blob + offset).to(dtype), shell.to(dtype))
    assert_nearest(blob.to(dtype), (sphere + 1 / sizes).to(dtype))


@pytest.mark.parametrize("n", [1, 16, 17, 100, 777])
def test_trees_hold_every_point_on_its_side_of_each_cut(n):
    clouds = np.stack([draw(n, 4), draw(n, 4).round(), draw(n, 4).exp() ** 9])
    trees = _packet_tree.build(clouds)
    for cloud, leaves, rows, nodes in zip(clouds, *trees[:3], strict=True):
        assert set(rows) == set(range(n))
        np.testing.assert_array_equal(leaves.swapaxes(1, 2).reshape(-1, 4), cloud[rows])
        for node, (cut, axis) in enumerate(nodes[1 : len(leaves), :2], 1):
            left, right = nodes[2 * node : 2 * node + 2, 2:].reshape(2, 2, 4)[..., int(axis)]
            assert left[1] <= cut == right[0]
