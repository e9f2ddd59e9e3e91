import numpy as np
import pytest
import torch

from pointcloud_manifold.distances import chamfer
from pointcloud_manifold.learning.recipes.reconstruction import reconstruction_loss


def test_without_evenness_it_is_the_chamfer_distance(path):
    rng = np.random.default_rng(0)
    decoded, clouds = (torch.from_numpy(rng.normal(size=(4, n, 3))) for n in (20, 30))
    expected = chamfer(decoded, clouds).mean()
    torch.testing.assert_close(reconstruction_loss(decoded, clouds, 0.0), expected)


def test_points_that_share_a_neighbour_weigh_more(path):
    decoded = torch.tensor([[[0.0], [10.0]]])
    clouds = torch.tensor([[[-1.0], [1.0], [2.0], [13.0]]])
    expected = (1 + 9) / 2 + ((1 + 0.5 * 2) * (1 + 1 + 4) + 9) / 4
    assert reconstruction_loss(decoded, clouds, 0.5).item() == pytest.approx(expected)
