import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from pointcloud_manifold import distances

A, B, V = torch.from_numpy(np.random.default_rng(0).normal(size=(3, 2, 9, 3)))
FUNCTIONS = {
    "chamfer": lambda a: distances.chamfer(a, B[0]),
    "hausdorff": lambda a: distances.hausdorff(a, B[0]),
    "averaged": lambda a: distances.averaged_hausdorff(a, B[0], power=3),
    "assignment": lambda a: distances.earth_movers(a, B[0]),
    "transport": lambda a: distances.earth_movers(a, B[0, :7]),
    "sliced": lambda a: distances.sliced_wasserstein(a, B[0], 20),
    "features": lambda a: distances.sliced_features(a, 20).sin().sum(),
    "pairwise": lambda a: distances.pairwise_sliced_wasserstein(a[None], B, 20).sum(),
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_torch_func_agrees_with_autograd_and_with_differences(function):
    expected = torch.stack([torch.autograd.functional.jacobian(function, a) for a in A])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(function))(A), expected)
    _, slope = torch.func.jvp(function, (A[0],), (V[0],))
    ahead, behind = (function(A[0] + step * V[0]) for step in (1e-7, -1e-7))
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(function(forward_ad.make_dual(A[0], V[0]))).tangent == slope
    torch.testing.assert_close(slope, (ahead - behind) / 2e-7, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("random_state", [None, np.random.default_rng(0)])
def test_a_value_and_its_gradient_see_the_same_directions(random_state):
    def to_origin(a):
        return distances.sliced_wasserstein(a, 0 * B[0], 1, random_state=random_state)

    # The distance is homogeneous of degree one, whatever the direction.
    gradient, value = torch.func.grad_and_value(to_origin)(A[0])
    torch.testing.assert_close((gradient * A[0]).sum(), value)


def test_compiled_as_one_graph():
    def total(a):
        names = "chamfer", "hausdorff", "averaged", "sliced", "features", "pairwise"
        unequal = distances.sliced_wasserstein(a, B[:, :7], directions=V[0]).sum()
        return unequal + sum(FUNCTIONS[name](2 * a) for name in names)

    a = A[0].clone().requires_grad_()
    compiled = torch.compile(total, backend="aot_eager", fullgraph=True)
    found, expected = ((x := f(a), torch.autograd.grad(x, a)) for f in (compiled, total))
    torch.testing.assert_close(found, expected)


def test_a_generator_draws_anew_in_each_call_of_a_compiled_function():
    def values(function):
        rng = np.random.default_rng(0)
        return [function(A[0], B[0], 2, random_state=rng) for _ in range(2)]

    compiled = torch.compile(distances.sliced_wasserstein, backend="eager")
    torch.testing.assert_close(values(compiled), values(distances.sliced_wasserstein))


@pytest.mark.parametrize("name", ["chamfer", "sliced"])
def test_nan_passes_through_a_compiled_loss(name):
    a = A[0].clone()
    a[4, 1] = torch.nan
    value = torch.compile(FUNCTIONS[name], backend="aot_eager", fullgraph=True)(a.requires_grad_())
    assert value.isnan()
    assert torch.autograd.grad(value, a)[0].isnan().any()
