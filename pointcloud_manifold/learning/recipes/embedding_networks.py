"""Build a Wasserstein embedding's networks, for training or for saved weights."""

from typing import Any

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import check_choice
from pointcloud_manifold.learning.recipes.networks import NetworkSpec
from pointcloud_manifold.nn import FoldingNetDecoder, FoldingNetEncoder, SharedMLPEncoder
from pointcloud_manifold.nn.networks.batch_norm import joined_moments, row_moments, scale_and_shift
from pointcloud_manifold.nn.networks.layers import check_widths, he_linear
from pointcloud_manifold.ops.runtime import dispatch

_EMBEDDING_ENCODERS: dict[str, Any] = {"mlp": SharedMLPEncoder, "foldingnet": FoldingNetEncoder}
_HEAD_WIDTH = 512


class EmbeddingSpec(NetworkSpec):
    """All that is needed to build a Wasserstein embedding's networks again."""

    def _check(self) -> None:
        check_choice(self.architecture, "architecture", _EMBEDDING_ENCODERS)
        check_widths(self.decoder_widths, "decoder_widths", allow_empty=False)
        if "decoder" in self.own and not self.n_points:
            raise ValueError("reconstruction_weight must be positive to train a decoder, got 0")

    def _built_in(self, generator: torch.Generator) -> dict[str, nn.Module]:
        sizes = (self.latent_dim, self.n_points, self.ambient_dim)
        encoder = _EMBEDDING_ENCODERS[self.architecture](*sizes[::2], generator=generator)
        if not self.n_points:
            return {"encoder": encoder, "decoder": nn.Identity()}
        decoder = FoldingNetDecoder(*sizes, widths=self.decoder_widths, generator=generator)
        return {"encoder": encoder, "decoder": decoder}


class ProjectionHead(nn.Module):
    """Map codes ``(B, latent_dim)`` to the vectors of that length which the loss compares.

    The loss asks for vectors that ignore all that differs between two views. The head can discard
    that, so the codes need not (Chen et al., "A Simple Framework for Contrastive Learning of Visual
    Representations"). Saved models hold these weights, so the layers must never change.
    """

    def __init__(self, latent_dim: int, dtype: torch.dtype, generator: torch.Generator) -> None:
        super().__init__()
        self.synchronize = False
        # Neither needs a bias: the norm would remove the first, and distances ignore the second.
        self.hidden = he_linear(latent_dim, _HEAD_WIDTH, dtype, generator, bias=False)
        self.norm = nn.BatchNorm1d(_HEAD_WIDTH, dtype=dtype)
        self.output = he_linear(_HEAD_WIDTH, latent_dim, dtype, generator, bias=False)

    def forward(self, codes: Tensor) -> Tensor:
        """Project `codes`."""
        # Codes share a large mean, beside which half precision would lose their differences.
        with dispatch.no_autocast():
            hidden = self.hidden(codes.to(self.hidden.weight.dtype))
            scale, shift = scale_and_shift(
                self.norm, lambda: joined_moments(*row_moments(hidden.T), self.synchronize)
            )
            return self.output(torch.addcmul(shift, hidden, scale).relu())
