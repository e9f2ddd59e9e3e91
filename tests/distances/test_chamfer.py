import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from pointcloud_manifold.distances import chamfer


def draw(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def dense_chamfer(a, b):
    squared = (a.double().unsqueeze(-2) - b.double().unsqueeze(-3)).square().sum(-1)
    return squared.amin(-1).mean(-1) + squared.amin(-2).mean(-1)


def test_closed_forms(path):
    assert chamfer([[0, 0]], [[1, 0], [3, 0]]) == 1 + (1 + 9) / 2
    grid = torch.cartesian_prod(*[torch.arange(4.0, dtype=torch.float64)] * 3)
    assert chamfer(grid, grid + 0.25) == 2 * 3 * 0.25**2


@settings(
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(n=st.integers(1, 70), m=st.integers(1, 70), dim=st.integers(1, 6), seed=st.integers(0, 99))
def test_is_the_dense_formula_and_has_its_symmetries(path, n, m, dim, seed):
    a, b = draw(n, dim, seed=seed), draw(m, dim, seed=seed + 1)
    rotation = torch.linalg.qr(draw(dim, dim, seed=seed + 2)).Q
    value = chamfer(a, b)
    torch.testing.assert_close(value, dense_chamfer(a, b))
    torch.testing.assert_close(chamfer(b, a.flip(0)), value)
    torch.testing.assert_close(chamfer(3 * a @ rotation + 1, 3 * b @ rotation + 1), 9 * value)


def test_batches_broadcast(path):
    a, b = draw(2, 1, 20, 3), draw(4, 30, 3, seed=1)
    torch.testing.assert_close(chamfer(a, b), dense_chamfer(a, b))
    assert chamfer(draw(0, 5, 3), b[0]).shape == (0,)


def test_dtype_follows_the_inputs():
    a = draw(10, 3)
    assert chamfer(a.float(), a.float()).dtype == torch.float32
    assert chamfer(a.half().numpy(), a.half()).dtype == torch.float32
    assert chamfer(a.float(), a).dtype == torch.float64


@pytest.mark.parametrize(("dtype", "offset"), [(torch.float32, 1e4), (torch.float64, 1e10)])
def test_far_from_the_origin(path, dtype, offset):
    a, b = draw(2, 200, 3).to(dtype) + offset
    torch.testing.assert_close(chamfer(a, b), dense_chamfer(a, b).to(dtype), rtol=1e-6, atol=0)


def test_first_and_second_derivatives(path):
    inputs = draw(2, 6, 3).requires_grad_(), draw(5, 3, seed=1).requires_grad_()
    assert torch.autograd.gradcheck(chamfer, inputs)
    assert torch.autograd.gradgradcheck(chamfer, inputs)
    assert torch.autograd.gradcheck(lambda b: chamfer(inputs[0].detach(), b), inputs[1])


def test_coincident_points_give_zero_value_and_gradient(path):
    a = draw(5, 3).repeat(3, 1).requires_grad_()
    value = chamfer(a, a.detach()[:5])
    assert value == 0
    assert not torch.autograd.grad(value, a)[0].any()


def test_no_tensor_holds_all_pairs():
    sizes = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    a, b = draw(2, 6000, 3).float().requires_grad_()
    with RecordSizes():
        chamfer(a, b).backward()
    assert a.numel() <= max(sizes) < 6000**2 / 8


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (np.full((4, 3), np.nan), np.ones((4, 3)), "a must be finite, got NaN"),
        (np.ones((4, 3)), np.ones((0, 3)), "b is empty"),
        (np.ones((3, 100)), np.ones((3, 100)), "a looks transposed"),
        (np.ones((4, 3)), np.ones((4, 2)), r"same D, got \(4, 3\) and \(4, 2\)"),
        (np.ones((2, 4, 3)), np.ones((5, 4, 3)), "do not broadcast"),
        (np.ones(3), np.ones((4, 3)), "a must have shape"),
    ],
)
def test_bad_input(a, b, message):
    with pytest.raises(ValueError, match=message):
        chamfer(a, b)
