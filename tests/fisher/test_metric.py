"""Routes, derivatives, batches and bad input of the metric's functions."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import ortho_group

from pointcloud_manifold import fisher
from tests.reference import even_sphere, spacing_of

QUADRATURES = ["integral", "points"]


def randn(*shape, seed=0, dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("quadrature", QUADRATURES)
@pytest.mark.parametrize(("n_points", "dim"), [(9, 1), (9, 2), (9, 3), (130, 3)])
def test_all_routes_agree(n_points, dim, quadrature):
    cloud, fields = randn(2, n_points, dim), randn(2, 10, n_points, dim, seed=1)
    options = {"bandwidth": 0.05 * torch.eye(dim) + 0.02, "quadrature": quadrature}
    flat, (u, v) = fields.flatten(2), fields[:, :2].unbind(1)
    matrix = fisher.metric_matrix(cloud, **options)
    if n_points >= 128 and quadrature == "integral":  # The matrix takes a finer lattice there.
        coarse = fisher.gram_matrix(fields, cloud, **options)
        assert (coarse - flat @ matrix @ flat.mT).abs().max() < 5e-3 * coarse.max()
        fields[:, :, 1:] *= 1e-2  # So do the motions of single points.
    gram = flat @ matrix @ flat.mT
    close = torch.testing.assert_close
    close(fisher.gram_matrix(fields, cloud, **options), gram)
    close(fisher.gram_matrix(fields[:, :4], cloud, **options), gram[:, :4, :4])
    close(fisher.inner_product(u, v, cloud, **options), gram[:, 0, 1])
    close(fisher.squared_norm(u, cloud, **options), gram[:, 0, 0])
    close(fisher.metric_vector_product(u, cloud, **options).flatten(1), (flat @ matrix)[:, 0])
    assert torch.linalg.eigvalsh(matrix).min() > -1e-12


FUNCTIONS = {
    "squared_norm": lambda v, *rest: fisher.squared_norm(v[:, 0], *rest),
    "inner_product": lambda v, *rest: fisher.inner_product(v[:, 0], v[:, 1], *rest),
    "gram_matrix": lambda v, *rest: fisher.gram_matrix(v, *rest),
    "many": lambda v, *rest: fisher.gram_matrix(v.repeat(1, 6, 1, 1).cumsum(1), *rest),
    "product": lambda v, *rest: fisher.metric_vector_product(v[:, 0], *rest),
    "matrix": lambda v, *rest: fisher.metric_matrix(*rest) * v.sum(),
}


# Many directions are split into groups in the same way in every dimension.
@pytest.mark.parametrize(
    ("name", "dim"), [(x, dim) for x in FUNCTIONS for dim in ([1] if x == "many" else [1, 2, 3])]
)
def test_first_and_second_derivatives(name, dim, path):
    inputs = [randn(2, 3, 4, dim), randn(2, 4, dim, seed=1), randn(1)[0].abs() / 2]
    inputs = [x.requires_grad_() for x in inputs]
    assert torch.autograd.gradcheck(FUNCTIONS[name], inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(FUNCTIONS[name], inputs, fast_mode=True)


def test_derivatives_on_the_coarse_lattice_and_after_refinement():
    cloud = torch.tensor(even_sphere(130))
    spin = torch.linalg.cross(cloud, cloud.new_tensor([[0.0, 0.0, 1.0]]))
    inputs = [torch.stack([cloud, spin]).requires_grad_(), cloud.requires_grad_()]

    def function(v, x):
        return fisher.squared_norm(v, x, 0.3)

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, atol=1e-8)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True, atol=1e-8)


def test_derivatives_when_the_field_depends_on_the_cloud():
    def function(x):
        return fisher.squared_norm(x.sin(), x, 0.7)

    cloud = randn(4, 2).requires_grad_()
    plain, with_graph = (
        torch.autograd.grad(function(cloud), cloud, create_graph=flag)[0] for flag in (False, True)
    )
    torch.testing.assert_close(plain, with_graph)
    assert torch.autograd.gradgradcheck(function, [cloud])


@pytest.mark.parametrize("quadrature", QUADRATURES)
@pytest.mark.parametrize("distinct", [1, 20])
def test_repeated_points_give_finite_derivatives(distinct, quadrature, path):
    cloud = randn(distinct, 3, dtype=torch.float32).repeat(140 // distinct, 1).requires_grad_()
    v = randn(140, 3, dtype=torch.float32).requires_grad_()
    value = fisher.squared_norm(v, cloud, 0.2, quadrature=quadrature)
    first = torch.autograd.grad(value, [v, cloud], retain_graph=True)
    again = torch.autograd.grad(value, [v, cloud], create_graph=True)
    second = torch.autograd.grad(sum(x.square().sum() for x in again), [v, cloud])
    assert all(x.isfinite().all() for x in (value, *first, *second))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    st.integers(0, 999), st.integers(2, 300), st.integers(1, 3), st.floats(0.3, 3), st.floats(-6, 6)
)
def test_invariances_and_upper_bound(seed, n_points, dim, k, exponent):
    rng = np.random.default_rng(seed)
    cloud, v = rng.normal(size=(2, n_points, dim))
    sigma, order, unit = k * spacing_of(cloud), rng.permutation(n_points), 10**exponent
    frame = unit * ortho_group.rvs(dim, random_state=rng)
    value = float(fisher.squared_norm(v, cloud, sigma))
    assert 0 < value <= 1.005 * (v**2).sum() / (n_points * sigma**2)
    assert fisher.squared_norm(v[order], cloud[order], sigma) == pytest.approx(value, rel=1e-10)
    moved = fisher.squared_norm(v @ frame, (cloud + 3) @ frame, unit * sigma)
    assert moved == pytest.approx(value, rel=1e-2)


def test_batches_broadcast_and_clouds_do_not_affect_each_other():
    u, v, cloud = randn(3, 1, 20, 2), randn(20, 2, seed=1), randn(4, 20, 2, seed=2)
    cloud[1] *= 1e-3
    cloud[2] += 1e7
    batch = fisher.inner_product(u, v, cloud, 0.3)
    singles = [[fisher.inner_product(a, v, x, 0.3) for x in cloud] for a in u[:, 0]]
    torch.testing.assert_close(batch, batch.new_tensor(singles))


def test_empty_batches_and_zero_fields():
    assert fisher.squared_norm(randn(0, 5, 3), randn(5, 3), 1.0).shape == (0,)
    assert fisher.metric_matrix(randn(0, 5, 3), 1.0).shape == (0, 15, 15)
    assert fisher.gram_matrix(randn(0, 5, 3), randn(5, 3), 1.0).shape == (0, 0)
    assert fisher.squared_norm(0 * randn(5, 3), randn(5, 3), 1.0) == 0


def test_autocast_changes_nothing(path):
    fields, cloud = randn(9, 40, 3, dtype=torch.float32), randn(40, 3, dtype=torch.float32)
    with torch.autocast("cpu"):
        gram = fisher.gram_matrix(fields, cloud, 0.3)
    torch.testing.assert_close(gram, fisher.gram_matrix(fields, cloud, 0.3))


GOOD = np.random.default_rng(0).normal(size=(50, 3))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cloud": GOOD * [1, np.nan, 1]}, "cloud must be finite, got NaN"),
        ({"v": GOOD * np.inf}, "v must be finite, got infinity"),
        ({"cloud": GOOD[:0], "v": GOOD[:0]}, "cloud is empty"),
        ({"cloud": GOOD.T, "v": GOOD.T}, "cloud looks transposed"),
        ({"v": GOOD.T}, "v must have shape .* transposed"),
        ({"cloud": GOOD[0]}, "cloud must have shape"),
        ({"cloud": [[1, 2], [3]]}, "cloud must be a rectangular array"),
        ({"cloud": [GOOD] * 2, "v": [GOOD] * 3}, "do not broadcast"),
        ({"bandwidth": 0.0}, "bandwidth must be a positive"),
        ({"bandwidth": 1e-30}, "bandwidth must be between"),
        ({"quadrature": "grid"}, "quadrature must be one of"),
        ({"rtol": 1e-12}, "rtol must be at least"),
    ],
)
def test_bad_input_names_its_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        fisher.squared_norm(**{"v": GOOD, "cloud": GOOD, "bandwidth": 0.3, **changes})


def test_a_matrix_too_large_is_refused():
    with pytest.raises(ValueError, match="use inner products"):
        fisher.metric_matrix(randn(100_000, 3), 0.1)


MEMORY = """
import sys, torch, pointcloud_manifold as pcm
generator = torch.Generator().manual_seed(0)
cloud = torch.nn.functional.normalize(torch.randn(200_000, 3, generator=generator))
cloud[0] = 1e6
v = torch.randn(200_000, 3, generator=generator, requires_grad=True)
for k in (0.5, 0.01):
    value = pcm.fisher.squared_norm(v, cloud.requires_grad_(), k * 0.0037)
    value.backward()
    assert 0.5 < value * (k * 0.0037) ** 2 / 3 < 1.01 and cloud.grad.isfinite().all()
assert "geomstats" not in sys.modules and "torch._dynamo" not in sys.modules
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_small_whatever_the_extent():
    kibibytes = int(subprocess.check_output([sys.executable, "-c", MEMORY]))
    assert kibibytes < 1.5 * 2**20
