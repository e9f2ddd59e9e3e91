"""Let a decoder's batch normalization follow the batch while the regularizer measures it.

With running statistics held constant, the gradient asks for changes of the weights and codes that
the next batch's statistics undo. Training then drifts without end, and the distortion grows.
"""

import torch
from torch import Tensor

from pointcloud_manifold.decoders.decoder import Decoder
from pointcloud_manifold.nn.networks.batch_norm import joined_moments, row_moments


class BatchStatistics:
    """Gives each batch normalization that is being trained the statistics of `codes`.

    They carry gradient. They come from one more pass of the decoder, which is made only if it has
    such a layer. Layers in evaluation mode keep their running statistics.
    """

    def __init__(self, decoder: Decoder, codes: Tensor, synchronize: bool) -> None:
        self._decoder, self._codes, self._synchronize = decoder, codes, synchronize
        # A module is called on a copy in evaluation mode, so its layers are known by their buffers.
        layers = () if decoder.module is None else decoder.module.modules()
        self._trained = [
            x.running_mean for x in layers if x.training and hasattr(x, "running_mean")
        ]
        # The compiler drops a pass whose results are not used.
        self._moments = self._measure() if torch.compiler.is_compiling() else None

    def __call__(
        self, position: int, input: Tensor, mean: Tensor, variance: Tensor, training: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and variance to use, as `decoders.evaluation.Statistics` does."""
        if not self._is_trained(mean, training):
            return mean, variance
        if self._moments is None:
            self._moments = self._measure()
        return self._moments[position]

    def _is_trained(self, running_mean: Tensor, training: bool) -> bool:
        return training or any(running_mean is x for x in self._trained)

    def _measure(self) -> dict[int, tuple[Tensor, Tensor]]:
        moments = {}

        def record(
            position: int, input: Tensor, mean: Tensor, variance: Tensor, training: bool
        ) -> tuple[Tensor, Tensor]:
            moments[position] = mean, variance
            if self._is_trained(mean, training):
                rows = input.transpose(0, 1).flatten(1)
                mean, variance, count = joined_moments(*row_moments(rows), self._synchronize)
                if count > 1:  # A lone sample has no variance.
                    moments[position] = mean, variance
            return moments[position]

        decoder, codes = self._decoder, self._codes
        Decoder(
            decoder.function,
            decoder.dim,
            trainable=True,
            statistics=record,
            context=decoder.context,
            context_rows=torch.arange(len(codes), device=codes.device),
            key=decoder.key,
            row_shapes=[],  # As in a reconstruction, each row gets draws of its own.
        )(codes)
        return moments
