"""The encoder of Katageri et al., and their head for part segmentation."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import check_count
from pointcloud_manifold.nn.networks.batch_norm import (
    up_to_last_layer,
)
from pointcloud_manifold.nn.networks.layers import check_widths, flat_clouds, he_linear, linear
from pointcloud_manifold.ops.layers.pooling import max_over_points


class SharedMLPEncoder(nn.Module):
    r"""Map clouds ``(..., n, ambient_dim)`` to codes ``(..., latent_dim)``, for any n.

    The code is :math:`\max_i h(x_i)`. Each layer of h is linear and then batch normalized, and all
    but the last have a ReLU.

    Parameters
    ----------
    latent_dim : int, default=256
    ambient_dim : int, default=3
    widths : sequence of int, default=(64, 128)
        Of the hidden layers.
    synchronize : bool, default=False
        In training mode, normalize over the batches of all ranks of ``torch.distributed``.
    dtype : torch.dtype, default=torch.float32
        Of the weights, whatever torch's default dtype is.
    generator : torch.Generator, optional
        Draws the initial weights. By default torch's own does, as for any torch layer.

    References
    ----------
    Katageri et al., "Metric Learning for 3D Point Clouds Using Optimal Transport", Appendix A.

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import SharedMLPEncoder
    >>> encoder, clouds = SharedMLPEncoder(16).eval(), torch.rand(4, 50, 3)
    >>> features = encoder.point_features(clouds)
    >>> features.shape
    torch.Size([4, 50, 16])
    >>> torch.allclose(encoder(clouds), features.amax(1), atol=1e-4)
    True
    """

    def __init__(
        self,
        latent_dim: int = 256,
        ambient_dim: int = 3,
        *,
        widths: Sequence[int] = (64, 128),
        synchronize: bool = False,
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.latent_dim = check_count(latent_dim, "latent_dim")
        self.ambient_dim = check_count(ambient_dim, "ambient_dim")
        self.synchronize = bool(synchronize)
        sizes = [self.ambient_dim, *check_widths(widths, "widths"), self.latent_dim]
        self.layers = nn.ModuleList(
            he_linear(*pair, dtype, generator, bias=False) for pair in itertools.pairwise(sizes)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(size, dtype=dtype) for size in sizes[1:])

    @property
    def sizes(self) -> dict[str, Any]:
        """The arguments that build an encoder with weights of the same shapes."""
        widths = [layer.out_features for layer in self.layers[:-1]]
        return {"latent_dim": self.latent_dim, "ambient_dim": self.ambient_dim, "widths": widths}

    def forward(self, clouds: Tensor) -> Tensor:
        """Encode `clouds`."""
        features, weight, bias = self._to_last_layer(clouds)
        codes = max_over_points([features], weight) + bias
        return codes.reshape(*clouds.shape[:-2], self.latent_dim)

    def point_features(self, clouds: Tensor) -> Tensor:
        """Return h at each point, ``(..., n, latent_dim)``: the code is its maximum over n."""
        features = nn.functional.linear(*self._to_last_layer(clouds))
        return features.reshape(*clouds.shape[:-1], self.latent_dim)

    def _to_last_layer(self, clouds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the last layer's input ``(B, n, C)``, and its weight and bias after the norm."""
        features = flat_clouds(clouds, self.ambient_dim, self)
        return up_to_last_layer(features, self.layers, self.norms, self.synchronize)


class SegmentationHead(nn.Module):
    """Map the features ``(..., n, n_features)`` of points to scores ``(..., n, n_parts)``.

    Each point's features are joined to their maximum over its cloud, and pass through layers with
    batch normalization and ReLU, then a linear one. The maximum's share of the first layer is
    computed once for a cloud.

    Parameters
    ----------
    n_features : int, default=256
    n_parts : int, default=50
    widths : sequence of int, default=(256, 128)
        Of the hidden layers.
    dtype, generator
        As for :class:`SharedMLPEncoder`.

    References
    ----------
    Katageri et al., "Metric Learning for 3D Point Clouds Using Optimal Transport", Appendix A.

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import SegmentationHead, SharedMLPEncoder
    >>> features = SharedMLPEncoder(16).point_features(torch.rand(4, 50, 3))
    >>> SegmentationHead(16, n_parts=5)(features).argmax(2).shape
    torch.Size([4, 50])
    """

    def __init__(
        self,
        n_features: int = 256,
        n_parts: int = 50,
        *,
        widths: Sequence[int] = (256, 128),
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.n_features = check_count(n_features, "n_features")
        self.n_parts = check_count(n_parts, "n_parts")
        sizes = [*check_widths(widths, "widths", allow_empty=False), self.n_parts]
        self.of_point, self.of_cloud = (
            he_linear(self.n_features, sizes[0], dtype, generator, bias=False) for _ in range(2)
        )
        self.rest = nn.Sequential()
        for n_in, n_out in itertools.pairwise(sizes):
            self.rest.extend([nn.BatchNorm1d(n_in, dtype=dtype), nn.ReLU(inplace=True)])
            self.rest.append(linear(n_in, n_out, dtype, generator))

    @property
    def sizes(self) -> dict[str, Any]:
        """The arguments that build a head with weights of the same shapes."""
        widths = [layer.in_features for layer in self.rest if isinstance(layer, nn.Linear)]
        return {"n_features": self.n_features, "n_parts": self.n_parts, "widths": widths}

    def forward(self, features: Tensor) -> Tensor:
        """Return the scores of the parts, before the softmax."""
        flat = flat_clouds(features, self.n_features, self, "features")
        if self.training and flat.shape[:2] == (1, 1):
            raise ValueError(
                "features must be of two points or more in training, to normalize their batch, "
                f"got shape {tuple(features.shape)}"
            )
        first = self.of_point(flat) + self.of_cloud(flat.amax(1, keepdim=True))
        return self.rest(first.flatten(0, 1)).reshape(*features.shape[:-1], self.n_parts)
