"""Decode the regularizer's samples, and refuse a decoder that pairs them with the wrong conditions.

The samples are not the batch's codes. A closure such as ``lambda z: decoder(z, labels)`` would pair
them with the batch's labels by position, and give a wrong loss without any error. Two checks catch
that. The decoder never gets as many rows as the batch has, so most closures fail on a shape. And
one sample is repeated in the last row, so a closure that slices its labels gives two clouds for it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold.decoders import draws
from pointcloud_manifold.decoders.decoder import Decoder
from pointcloud_manifold.ops.runtime.inputs import is_readable

#: Without a graph, the decoder's activations are held for only this many directions at a time.
_DIRECTIONS_AT_ONCE = 64
#: Two clouds of one code may differ by this share of their extent, to allow for TF32.
_ROUNDING = 0.02
_USE_CONTEXT = (
    "If the decoder is conditional, give it its conditions through context= and not by a closure, "
    "since the regularizer decodes a batch of its own: regularizer(decoder, z, context=c) calls "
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

    `needs_one_cloud` says that several rows hold the same code and must decode to the same cloud,
    as for the columns of one G. Otherwise a decoder may make random draws that cannot be held.
    """
    codes, rows, batch_size = samples
    count = len(codes)
    # A module is not a closure, so it usually needs no extra row.
    if not (needs_one_cloud or decoder.module is None or count == batch_size):
        return _push(decoder, codes, rows, vectors)
    n_copies = 2 if count + 1 == batch_size else 1
    # A closure that cycles through its conditions would give the last row that of the first.
    source = int(count > 1 and (count + n_copies - 1) % batch_size == 0)
    codes, rows, vectors = (
        torch.cat([x] + [x[source, None]] * n_copies) for x in (codes, rows, vectors)
    )
    clouds, images = _push(decoder, codes, rows, vectors)
    differ = decoder.differ(clouds[source, None], clouds[-1:], _ROUNDING)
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
            hint = _USE_CONTEXT if decoder.context is None else "Its call was decoder(z, context)"
            raise ValueError(
                f"decoder failed on codes of shape {tuple(codes[part].shape)}: {error}\n{hint}"
            ) from error
    clouds, images = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
    return clouds, images


def _refuse(decoder: Decoder, codes: Tensor, rows: Tensor, needs_one_cloud: bool) -> None:
    """Raise for a decoder that gave two clouds for one code, unless it may be random and is."""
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
