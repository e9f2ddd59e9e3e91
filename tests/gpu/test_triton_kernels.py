import pytest
import torch

from pointcloud_manifold.ops import lattice
from pointcloud_manifold.ops.lattice import _transfer, _transfer_torch
from pointcloud_manifold.ops.lattice._grid import Tiles
from pointcloud_manifold.ops.neighbors import nearest
from pointcloud_manifold.ops.runtime import dispatch


@pytest.mark.parametrize(
    ("dim", "window", "order", "dtype"),
    [
        (1, 120, 6, torch.float64),
        (1, 8, 0, torch.float32),
        (2, 19, 3, torch.float64),
        (3, 8, 2, torch.float32),
        (3, 10, 1, torch.float64),
    ],
)
def test_spread_and_gather(triton_target, draw, monkeypatch, dim, window, order, dtype):
    for name in ("spread", "gather"):
        monkeypatch.delattr(_transfer_torch, name)
    n_points, grid = triton_target.size(301, 3), lattice.Grid(9 / window, window)
    clouds = 3 * draw(2, n_points, dim)
    moments = draw(2 * n_points, 2, *[order + 1] * 3, dtype=dtype)
    field = draw(len(Tiles.under(clouds, grid, dtype).owner), 2, 8**dim, dtype=dtype)

    def spread(clouds, moments):
        return _transfer.spread(clouds, Tiles.under(clouds, grid, dtype), moments)

    def gather(clouds, field):
        return _transfer.gather(clouds, Tiles.under(clouds, grid, dtype), field, order)

    tolerance = 1e-5 if dtype == torch.float32 else 1e-12
    triton_target.assert_like_cpu(spread, clouds, moments, tolerance=tolerance, order=0)
    triton_target.assert_like_cpu(gather, clouds, field, tolerance=tolerance, order=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "m", "dim"), [(1, 1, 1), (70, 45, 3), (64, 32, 2), (5, 33, 7)])
def test_nearest(triton_target, draw, monkeypatch, n, m, dim, dtype):
    monkeypatch.delattr(nearest, "_by_chunks")
    a, b = draw(2, n, dim, dtype=dtype), draw(2, m, dim, dtype=dtype)
    triton_target.assert_like_cpu(
        lambda a, b: torch.cat(nearest.nearest_both_ways(a, b), 1), a, b, tolerance=0, order=0
    )


def test_a_backward_pass_takes_the_path_of_its_value(triton_target, draw, monkeypatch):
    monkeypatch.delattr(_transfer_torch, "gather")
    clouds, vectors = draw(1, 3, 1), draw(1, 1, 3, 1)

    def gram(clouds):
        return lattice.gram(clouds, vectors.to(clouds.device), lattice.Grid(1.15, 8)).values

    (expected,) = torch.autograd.grad(gram(clouds.requires_grad_()), clouds)
    with triton_target.selected():
        value = gram(clouds.to(triton_target.device))
        with dispatch.use_triton(False):
            torch.testing.assert_close(torch.autograd.grad(value, clouds)[0], expected)
