import pytest
import torch

from pointcloud_manifold.ops import lattice
from pointcloud_manifold.ops.lattice import _fused, _matrix
from pointcloud_manifold.ops.lattice._grid import Tiles, label_rows
from pointcloud_manifold.ops.lattice._transfer import gather, spread


def randn(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("scale", [5, 2**59])
def test_label_rows_is_unique_by_rows(scale, static):
    rows = (randn(200, 4).clamp(-2, 2).long() * scale).repeat(2, 1)
    distinct, labels = label_rows(rows, static)
    count = len(rows.unique(dim=0))
    assert torch.equal(distinct[labels], rows)
    assert labels.max() == count - 1
    assert len(distinct) == (len(rows) if static else count)


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize("order", [0, 3, 7])
def test_gather_is_the_adjoint_of_spread(dim, order, path):
    clouds = 6 * randn(2, 10, dim)
    tiles = Tiles.under(clouds, lattice.Grid(0.9, 11), torch.float64)
    moments, field = randn(20, 3, *[order + 1] * 3), randn(len(tiles.owner), 3, 8**dim)
    forward = float((spread(clouds, tiles, moments) * field).sum())
    assert (gather(clouds, tiles, field, order) * moments).sum() == pytest.approx(forward)


def value_and_gradients(clouds, vectors, grid):
    inputs = [clouds.clone().requires_grad_(), vectors.clone().requires_grad_()]
    gram, *nodes = lattice.gram(*inputs, grid)
    return gram, *torch.autograd.grad(gram.square().sum(), inputs), *nodes


@pytest.mark.parametrize(("dim", "extent"), [(1, 9000), (2, 400), (3, 80)])
@pytest.mark.parametrize("m", [1, 2])
@pytest.mark.parametrize("limit", ["_MAX_POINTS", "_MAX_BYTES"])
def test_blocks_give_what_whole_clouds_give(dim, extent, m, limit, monkeypatch):
    inputs = extent * randn(2, 300, dim).tanh(), randn(2, m, 300, dim), lattice.Grid(1.15, 8)
    inputs[0][:, :100] /= extent / 3
    whole = value_and_gradients(*inputs)
    monkeypatch.setattr(_fused, limit, 0)
    torch.testing.assert_close(value_and_gradients(*inputs), whole)


@pytest.mark.parametrize("m", [1, 3, 17])
def test_the_torch_path_gives_what_the_fused_kernel_gives(m, use_torch_path):
    inputs = 3 * randn(2, 30, 3), randn(2, m, 30, 3), lattice.Grid(1.15, 8)
    inputs[0][0, 0], inputs[1][1, 0] = 1e11, 0
    fused = value_and_gradients(*inputs)[:3]
    use_torch_path()
    torch.testing.assert_close(value_and_gradients(*inputs), fused)


@pytest.mark.parametrize("m", [1, 16])
def test_the_nodes_that_lone_points_fill(m):
    cloud, grid = 50 * torch.eye(3, dtype=torch.float64)[None], lattice.Grid(0.5, 24)
    vectors = torch.nn.functional.normalize(randn(1, m, 3, 3), dim=3)
    volumes = [8 * torch.pi**1.5, 32 / 3 * torch.pi**1.5] * m
    nodes = lattice.gram(cloud, vectors, grid)[1].flatten()
    assert (nodes * 0.5**3 / 3).tolist() == pytest.approx(volumes, rel=1e-6)


def test_aligned_points_are_told_from_random_ones():
    random = 10 * randn(40, 512, 3)
    assert lattice.is_aligned(random, 1.15).sum() <= 2
    # Rows that drift by a whole cell across the cloud, and those that do not drift.
    for period in (3, 3 + 1 / 8):
        rows = random[:3].clone()
        for axis in range(3):
            rows[axis, :, axis] = 1.15 * period * (torch.arange(512) % 8 - 1e4)
        assert lattice.is_aligned(rows, 1.15).all()


@pytest.mark.parametrize("max_kept", [0, 2**24])
@pytest.mark.parametrize(("dim", "scale"), [(1, 30), (2, 9), (3, 5)])
def test_the_matrix_and_its_gradient_are_those_of_apply(dim, scale, max_kept, monkeypatch):
    monkeypatch.setattr(_matrix, "_MAX_KEPT", max_kept)
    clouds, grid = (scale * randn(2, 40, dim)).requires_grad_(), lattice.Grid(0.9, 11)
    frame, vectors = randn(dim, dim, seed=1), randn(2, 3, 40, dim, seed=2)
    ours = vectors.flatten(2) @ lattice.matrix(clouds, grid, frame, torch.float64)
    theirs = (lattice.apply(clouds, vectors @ frame, grid)[0] @ frame.T).flatten(2)
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(x.square().sum(), clouds) for x in (ours, theirs))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(("dim", "extent"), [(1, 9000), (2, 400), (3, 80)])
@pytest.mark.parametrize("max_points", [0, 100])
def test_fused_hellinger_is_its_definition(dim, extent, max_points, monkeypatch, use_torch_path):
    monkeypatch.setattr(_fused, "_MAX_POINTS", max_points)
    first = extent * randn(2, 20, dim)
    both, found = torch.cat([first, first[:, 5:] + randn(2, 15, dim, seed=1)], 1), []
    for _ in range(2):
        value = lattice.squared_hellinger(both.requires_grad_(), 20, lattice.Grid(0.9, 11))
        found.append((value, *torch.autograd.grad(value.square().sum(), both)))
        use_torch_path()
    torch.testing.assert_close(*found)
