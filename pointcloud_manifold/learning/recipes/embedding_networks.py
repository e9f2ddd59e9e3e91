"""Build a Wasserstein embedding's networks, for training or for saved weights."""

from typing import Any

import torch
from torch import nn

from pointcloud_manifold._validation import check_choice
from pointcloud_manifold.learning.recipes.networks import NetworkSpec
from pointcloud_manifold.nn import FoldingNetDecoder, FoldingNetEncoder, SharedMLPEncoder
from pointcloud_manifold.nn.networks.layers import check_widths

_EMBEDDING_ENCODERS: dict[str, Any] = {"mlp": SharedMLPEncoder, "foldingnet": FoldingNetEncoder}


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
