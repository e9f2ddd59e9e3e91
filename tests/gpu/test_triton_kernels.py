"""Each Triton kernel, in blocks of its real size, against the CPU's kernels in float64."""

import pytest
import torch

from pointcloud_manifold import distances, fisher
from pointcloud_manifold.fisher.quadrature.node_rules import points_rule
from pointcloud_manifold.ops import lattice

pytest.importorskip("triton")

from pointcloud_manifold.ops.lattice import _triton
from pointcloud_manifold.ops.neighbors import _all_pairs_triton

TOLERANCES = {torch.float32: 3e-5, torch.float64: 1e-11}


def assert_equals_reference(found, function, clouds, vectors):
    """Compare a kernel's squared norms and gradients with those of `function` on the CPU."""
    for index, direction in enumerate(vectors.double().split(1, 1)):
        inputs = clouds.clone().requires_grad_(), direction.clone().requires_grad_()
        values = function(*inputs).flatten()
        expected = values, *torch.autograd.grad(values.sum(), inputs, materialize_grads=True)
        for ours, theirs in zip(found, expected, strict=True):
            ours, theirs = ours[:, index].cpu().double(), theirs.detach()
            limit = TOLERANCES[vectors.dtype] * float(theirs.abs().max())
            torch.testing.assert_close(ours, theirs.view_as(ours), rtol=0, atol=limit)


def assert_lattice_sums(target, clouds, vectors, grid):
    found = _triton.integrate(
        clouds.to(target.device), vectors.to(target.device), grid, False, True
    )
    weight = grid.weight(*clouds.shape[1:])
    assert_equals_reference(found, lambda *x: lattice.gram(*x, grid)[0] / weight, clouds, vectors)


@pytest.mark.parametrize(
    ("dim", "window", "m", "dtype"),
    [(1, 40, 2, torch.float64), (2, 21, 1, torch.float64), (3, 17, 1, torch.float32)],
)
def test_the_lattice_with_a_far_outlier(triton_target, draw, dim, window, m, dtype):
    n_clouds, n_points = triton_target.size((3, 501), (1 + (dim < 3), 40))
    clouds = draw(n_clouds, n_points, dim) * triton_target.size(9, 0.5) + 6
    clouds[0, 0] = -1e11
    vectors = draw(n_clouds, m, n_points, dim, dtype=dtype)
    assert_lattice_sums(triton_target, clouds, vectors, lattice.Grid(12.5 / window, window))


def test_cells_whose_hashes_collide(triton_target, draw):
    # The key of cell c in cloud b is a function of 1000003 b + c, so these two clouds share all
    # their keys. Only pairs of points share cells, so the table is well filled.
    grid, n_points = lattice.Grid(0.75, 17), triton_target.size(300, 8)
    cells = 3 * (torch.arange(n_points) // 2) - 1000003 * torch.arange(2)[:, None]
    clouds = 12.0 * cells[..., None].double() + draw(2, n_points, 1)
    assert_lattice_sums(triton_target, clouds, draw(2, 1, n_points, 1), grid)


@pytest.mark.parametrize(("dim", "dtype"), [(1, torch.float64), (3, torch.float32)])
def test_the_hellinger_sums(triton_target, draw, dim, dtype):
    both, grid = 6 + draw(1, triton_target.size(400, 9), dim) / 2, lattice.Grid(0.73, 17)
    masses = lattice.masses(both, 4).to(dtype)[None, None]
    found = _triton.integrate(
        *(x.to(triton_target.device) for x in (both, masses)), grid, True, True
    )

    def sums(both, _):
        return lattice.squared_hellinger(both, 4, grid) * 2 / grid.weight(1, dim)

    assert_equals_reference(found, sums, both, masses)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "dim"), [(2, 1), (70, 3), (33, 5)])
def test_the_papers_estimator(triton_target, draw, n, dim, dtype):
    clouds, vectors = 1e6 + draw(2, n, dim), draw(2, 2, n, dim, dtype=dtype)
    clouds[0, 0] = -1e11
    inputs = (x.to(triton_target.device) for x in (clouds, vectors))
    found = _all_pairs_triton.estimate(*inputs, True)
    assert_equals_reference(found, points_rule().gram, clouds, vectors)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "m", "dim"), [(1, 1, 1), (70, 45, 3), (64, 32, 2), (5, 33, 7)])
def test_nearest(triton_target, draw, n, m, dim, dtype):
    a, b = draw(2, n, dim, dtype=dtype), draw(2, m, dim, dtype=dtype)
    (found,) = _all_pairs_triton.nearest(a.to(triton_target.device), b.to(triton_target.device))
    assert torch.equal(found.cpu(), torch.cdist(a.double(), b.double()).argmin(2))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter computes with NumPy.
@pytest.mark.parametrize("bad", [torch.nan, torch.inf, 1e300])
def test_points_that_no_cell_holds_give_nan(triton_target, draw, bad):
    clouds, vectors = (
        draw(2, 5, 1).to(triton_target.device),
        draw(2, 1, 5, 1).to(triton_target.device),
    )
    clouds[0, :3] = bad
    values, *_ = _triton.integrate(clouds, vectors, lattice.Grid(0.73, 17), False, True)
    assert values.isnan().flatten().tolist() == [True, False]
    assert set(_all_pairs_triton.nearest(clouds, clouds)[0].flatten().tolist()) <= set(range(5))


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, y: fisher.inner_product(x, y, x, 0.5, rtol=0.5),
        lambda x, y: fisher.squared_norm(y, x, 0.5, quadrature="points"),
        lambda x, y: distances.hellinger(x, y, 0.5, rtol=0.5),
        distances.chamfer,
    ],
    ids=["inner_product", "points", "hellinger", "chamfer"],
)
def test_the_losses_pass_their_first_use_check(triton_target, draw, loss):
    triton_target.assert_like_cpu(loss, *draw(2, 1, 6, 1), tolerance=1e-9)
