import pytest
import torch
from torch.nn.functional import linear

from pointcloud_manifold.ops.layers import skinny
from pointcloud_manifold.ops.layers.skinny import skinny_linear


@pytest.fixture(autouse=True)
def _use_the_kernel(monkeypatch):
    monkeypatch.setattr(skinny, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")


def draw(*shapes, dtype=torch.float64):
    options = {"generator": torch.Generator().manual_seed(0), "dtype": dtype}
    return [torch.randn(shape, **options, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("batch", "n_in", "n_out"), [((5,), 16, 1), ((16,), 48, 23), ((2, 3), 32, 8)]
)
def test_it_is_the_plain_layer(batch, n_in, n_out, dtype):
    *inputs, direction = draw((*batch, n_in), (n_out, n_in), n_out, (*batch, n_out), dtype=dtype)
    assert "Skinny" in skinny_linear(*inputs[:2]).grad_fn.next_functions[0][0].name()
    found, expected = (
        (y, *torch.autograd.grad(y, inputs, direction))
        for y in (skinny_linear(*inputs), linear(*inputs))
    )
    torch.testing.assert_close(found, expected)


def test_it_has_all_derivatives(path):
    inputs, options = draw((5, 16), (7, 16)), {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(skinny_linear, inputs, check_forward_ad=True, **options)
    assert torch.autograd.gradgradcheck(skinny_linear, inputs, **options)
