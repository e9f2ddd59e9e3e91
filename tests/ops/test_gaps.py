import pytest
import torch

from pointcloud_manifold.ops.neighbors.gaps import mean_squares


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("wanted", [(True, True), (True, False), (False, True)])
def test_the_mean_squares_and_their_derivatives(wanted, path):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(2, 3, n, dtype=torch.float64, generator=generator).mT for n in (4, 5))
    to_b, to_a = (torch.randint(m, (2, n), generator=generator) for n, m in [(4, 5), (5, 4)])
    clouds = torch.arange(2)[:, None]
    there, back = a - b[clouds, to_b], b - a[clouds, to_a]
    expected = there.square().sum(2).mean(1) + back.square().sum(2).mean(1)
    inputs = [a.requires_grad_(wanted[0]), b.requires_grad_(wanted[1]), to_b, to_a]
    torch.testing.assert_close(mean_squares(*inputs), expected)
    assert torch.autograd.gradcheck(mean_squares, inputs)
    assert torch.autograd.gradgradcheck(mean_squares, inputs)
