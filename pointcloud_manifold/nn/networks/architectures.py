"""The autoencoders by name."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from pointcloud_manifold._validation import check_choice
from pointcloud_manifold.nn.networks.dgcnn import DGCNNEncoder
from pointcloud_manifold.nn.networks.foldingnet import FoldingNetDecoder, FoldingNetEncoder
from pointcloud_manifold.nn.networks.mlp_decoder import MLPDecoder
from pointcloud_manifold.nn.networks.pointcaps import PointCapsDecoder, PointCapsEncoder
from pointcloud_manifold.nn.networks.pointnet import PointNetEncoder


def _smooth_decoder(latent_dim: int, *sizes: int, **options: Any) -> MLPDecoder:
    """Return a decoder on which geodesics are well behaved.

    Shapes fill only some 16 dimensions of a larger latent space. Without a skip connection the
    metric nearly vanishes along the others, and geodesics stray far into them.
    """
    skip = 0.125 if latent_dim > 16 else 0.0
    return MLPDecoder(latent_dim, *sizes, activation="silu", skip=skip, **options)


_WIDE_DECODER = partial(MLPDecoder, widths=(1024, 2048))
# Saved models are rebuilt from these names: what a name builds must never change.
NETWORKS: dict[str, tuple[Callable[..., nn.Module], Callable[..., nn.Module]]] = {
    "smooth-pointnet": (partial(PointNetEncoder, activation="silu"), _smooth_decoder),
    "pointnet": (PointNetEncoder, MLPDecoder),
    "fcnet": (FoldingNetEncoder, _WIDE_DECODER),
    "foldingnet": (FoldingNetEncoder, FoldingNetDecoder),
    "pointcapsnet": (PointCapsEncoder, PointCapsDecoder),
    "dgcnn-fcnet": (partial(DGCNNEncoder, head_widths=()), _WIDE_DECODER),
    "dgcnn-small": (DGCNNEncoder, MLPDecoder),
}

#: The names that :func:`make_networks` knows.
ARCHITECTURES = tuple(NETWORKS)


def make_networks(
    name: str,
    latent_dim: int,
    n_points: int,
    ambient_dim: int = 3,
    *,
    generator: torch.Generator | None = None,
) -> tuple[nn.Module, nn.Module]:
    """Return a new encoder and decoder of a named architecture, in float32.

    Parameters
    ----------
    name : str
        "smooth-pointnet", "pointnet", "fcnet", "foldingnet", "pointcapsnet", "dgcnn-fcnet" or
        "dgcnn-small". See :doc:`/networks` for their layers.
    latent_dim : int
        The paper has 2 for "dgcnn-small", and 512 for its other networks.
    n_points : int
        Of the decoded clouds. The encoder takes any number.
    ambient_dim : int, default=3
    generator : torch.Generator, optional
        Draws the initial weights. By default torch's own does, as for any torch layer.

    Returns
    -------
    encoder : torch.nn.Module
        Maps ``(..., n, ambient_dim)`` to ``(..., latent_dim)``.
    decoder : torch.nn.Module
        Maps ``(..., latent_dim)`` to ``(..., n_points, ambient_dim)``.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Appendix D.

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import make_networks
    >>> encoder, decoder = make_networks("pointnet", latent_dim=2, n_points=64)
    >>> codes = encoder(torch.rand(5, 100, 3))
    >>> codes.shape, decoder(codes).shape
    (torch.Size([5, 2]), torch.Size([5, 64, 3]))
    """
    encoder, decoder = NETWORKS[check_choice(name, "name", ARCHITECTURES)]
    return (
        encoder(latent_dim, ambient_dim, generator=generator),
        decoder(latent_dim, n_points, ambient_dim, generator=generator),
    )
