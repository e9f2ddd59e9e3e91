"""Decode the regularizer's samples, and refuse a decoder that pairs them with the wrong conditions.

The samples are not the batch's codes. A decoder that has kept a condition for each row of the
batch, as a closure does, would pair them by position. It is therefore never given as many samples
as the batch has rows, which makes most such decoders fail on any device. One sample is also
decoded again in the last row, where the others give another cloud.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold.decoders import draws
from pointcloud_manifold.decoders.decoder import Decoder
from pointcloud_manifold.ops.runtime.inputs import as_input, as_input_cloud, is_readable

#: Without a graph, the decoder's activations are held for only this many directions at a time.
_DIRECTIONS_AT_ONCE = 64
#: Two clouds of one code may differ by this share, which half precision explains.
_ROUNDING = 0.02
_USE_CONTEXT = (
    "The regularizer decodes a batch of its own, so a conditional decoder must get its conditions "
    "as tensors in context=, not by a closure: regularizer(decoder, z, context=c) calls "
    "decoder(z, c)"
)


class Samples(NamedTuple):
    """The codes at which one rank measures the metric."""

    codes: Tensor
    #: For each, the row of the batch whose context it takes.
    rows: Tensor
    #: The number of rows in that batch.
    batch_size: int


def push_checked(
    decoder: Decoder, samples: Samples, vectors: Tensor, needs_one_cloud: bool
) -> tuple[Tensor, Tensor]:
    """Return the clouds ``(B, n, D)`` and the images ``(B, 1, n, D)`` of one vector at each sample.

    Draws that cannot be held are allowed unless `needs_one_cloud`, as for the columns of one G.
    """
    codes, rows, batch_size = samples
    count = len(codes)
    # A module is no closure, and is spared the row where nothing else calls for it.
    if not (needs_one_cloud or decoder.module is None or count == batch_size):
        return _push(decoder, codes, rows, vectors)
    n_copies = 2 if count + 1 == batch_size else 1
    # A closure that cycles through its conditions would give the last row that of the first.
    source = int(count > 1 and (count + n_copies - 1) % batch_size == 0)
    codes, rows, vectors = (
        torch.cat([x] + [x[source, None]] * n_copies) for x in (codes, rows, vectors)
    )
    clouds, images = _push(decoder, codes, rows, vectors)
    first, last = clouds[source].detach(), clouds[-1].detach()
    differ = (first - last).abs().amax() > _ROUNDING * first.abs().amax()
    if is_readable(differ):
        if differ:
            _refuse(decoder, codes[:2], rows[:2], needs_one_cloud)
    elif needs_one_cloud:
        images = images.masked_fill(differ, math.nan)
    return clouds[:count], images[:count]


def _push(decoder: Decoder, codes: Tensor, rows: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    size, parts = len(codes) if torch.is_grad_enabled() else _DIRECTIONS_AT_ONCE, []
    for start in range(0, len(codes), size):
        part = slice(start, start + size)
        decoder.context_rows = rows[part]
        try:
            parts.append(decoder.push_forward(codes[part], vectors[part, None]))
        except (torch.OutOfMemoryError, NotImplementedError):
            raise
        except (RuntimeError, IndexError, TypeError) as error:
            raise ValueError(
                f"decoder failed on codes of shape {tuple(codes[part].shape)}. {_USE_CONTEXT}. "
                f"It said: {error}"
            ) from error
    clouds, images = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    clouds = as_input_cloud(clouds, "the decoder's output")
    return clouds, as_input(images, "the decoder's derivative")


def _refuse(decoder: Decoder, codes: Tensor, rows: Tensor, needs_one_cloud: bool) -> None:
    """Say why a decoder gave two clouds for one code, unless that does no harm."""
    decoder.context_rows = rows
    if not decoder.is_random(codes):
        raise ValueError(
            f"decoder must give the same cloud for the same code in any row. {_USE_CONTEXT}"
        )
    if needs_one_cloud:
        raise ValueError(
            "decoder must give the same cloud for the same code if G is to be formed, but it is "
            f"random. {draws.ADVICE}. Otherwise use form='probe'"
        )
