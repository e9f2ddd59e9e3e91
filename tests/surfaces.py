"""Decoders for tests: surfaces with closed forms at bandwidth one, and a user's network."""

import numpy as np
import torch
from torch import nn


class Surface(nn.Module):
    """A decoder to one point. `distance` takes codes (B, dim) as NumPy arrays."""

    dim = 2

    def __init__(self, dtype=torch.float64):
        super().__init__()
        self.register_buffer("one", torch.ones((), dtype=dtype))

    def forward(self, z):
        return self.embed(z * self.one)[:, None]

    def image(self, z):
        return self.embed(torch.as_tensor(z, dtype=torch.float64)).numpy()


class Sphere(Surface):
    """The unit sphere in stereographic coordinates."""

    def embed(self, z):
        square = (z * z).sum(1, keepdim=True)
        return torch.cat([2 * z, square - 1], 1) / (1 + square)

    def distance(self, a, b):
        return 2 * np.arcsin(np.linalg.norm(self.image(a) - self.image(b), axis=1) / 2)


class WarpedSpace(Surface):
    """Flat space in bent coordinates."""

    dim = 3

    def embed(self, z):
        x, y, w = z.unbind(1)
        return torch.stack([x, y + torch.sin(2 * x), w + x * y], 1)

    def distance(self, a, b):
        return np.linalg.norm(self.image(a) - self.image(b), axis=1)


class FoldedPlane(Surface):
    """A plane folded along three lines by ReLUs, in sheared coordinates."""

    KINKS, SLOPES = (-0.5, 0.1, 0.6), (3.0, -5.0, 2.5)

    def embed(self, z):
        x, y = z.unbind(1)
        height = sum(s * torch.relu(x - k) for k, s in zip(self.KINKS, self.SLOPES, strict=True))
        return torch.stack([x, y + 0.7 * torch.relu(x + y), height], 1)

    def unfold(self, z):
        stretch = np.diff(np.hypot(1, np.cumsum([0, *self.SLOPES])))
        along = z[:, 0] + np.maximum(z[:, :1] - self.KINKS, 0) @ stretch
        return np.stack([along, self.image(z)[:, 1]], 1)

    def distance(self, a, b):
        return np.linalg.norm(self.unfold(a) - self.unfold(b), axis=1)


def latent_space(surface, **options):
    import pointcloud_manifold as pcm

    space = pcm.PointCloudStatisticalManifold(1, 3, bandwidth=1.0)
    return pcm.LatentSpace(surface, surface.dim, space).equip_with_metric(**options)


def network_in_training():
    """A decoder from 2 coordinates to 10 points in the plane, with a mix of modes."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Linear(2, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(), nn.Linear(32, 20)]
        network = nn.Sequential(*layers, nn.Unflatten(1, (10, 2))).float()
        network(torch.randn(8, 2).float())
    network[2].eval()
    network[0].bias.requires_grad_(False)
    return network


def state(network):
    return (
        {name: value.tolist() for name, value in network.state_dict().items()},
        [module.training for module in network.modules()],
        [(x.dtype, x.requires_grad, x.grad) for x in network.parameters()],
        torch.get_rng_state().tolist(),
    )
