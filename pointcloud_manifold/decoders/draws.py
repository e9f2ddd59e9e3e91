"""Hold the random draws of a decoder, such as AtlasNet's patch points, fixed.

A decoder has a geometry only if it gives the same cloud for the same code. So torch's random
functions are replaced by ones whose values follow from a key and from the draw's position in the
decoder. They touch no generator, and give the same values in any dtype and on any device.

All rows of a batch must also get the same values, but a draw does not say which of its axes is the
batch. So the decoder is tried on two codes and on three. Shapes of (2, 64) and (3, 64), say, have
the greatest common divisor (1, 64), which is the part of one row. That part is drawn, and repeated.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.decoders.random_numbers import centred_uniform, random_integers

type Shape = tuple[int, ...]
#: Returns values between -1 and 1, in the shape and on the device of the tensor that it is given.
type Draw = Callable[[Tensor], Tensor]


def shapes_of_one_row(for_two: list[Shape], for_three: list[Shape]) -> list[Shape]:
    """Return the shape of each draw for one code, from the shapes for two and for three codes.

    The list is empty if the number of draws grows with the batch, as in a loop over its rows.
    """
    if len(for_two) != len(for_three):
        return []
    return [tuple(map(math.gcd, *shapes)) for shapes in zip(for_two, for_three, strict=True)]


def held_values(key: Tensor | int, row_shapes: list[Shape], position: int, like: Tensor) -> Tensor:
    """Return the values of the draw at `position`, repeated for all rows if its shape is known."""
    shape = row_shapes[position] if position < len(row_shapes) else like.shape
    bits = random_integers(key ^ ((position + 1) << 40), math.prod(shape), like.device)
    repeats = [whole // part for whole, part in zip(like.shape, shape, strict=True)]
    return centred_uniform(bits, torch.float32).view(shape).repeat(repeats)


def _uniform_(draw: Draw, tensor: Tensor, low: float = 0, to: float = 1) -> Tensor:
    return tensor.copy_(low + (to - low) * (draw(tensor) + 1) / 2)


def _normal_(draw: Draw, tensor: Tensor, mean: Any = 0, std: Any = 1) -> Tensor:
    return tensor.copy_(mean + std * math.sqrt(2) * draw(tensor).erfinv())


def _factory(empty: Callable[..., Tensor], fill: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return a function that makes a tensor as `empty` does, and fills it."""

    def make(draw: Draw, *args: Any, **kwargs: Any) -> Tensor:
        tensor = empty(*args, **kwargs)
        fill(draw, tensor.detach())  # It may have been made with requires_grad.
        return tensor

    return make


def _normal(draw: Draw, mean: Any = 0, std: Any = 1, size: Any = None, **options: Any) -> Tensor:
    tensor = torch.empty_like(mean + std) if size is None else torch.empty(size, **options)
    return _normal_(draw, tensor, mean, std)


def _randperm(draw: Draw, n: int, dtype: Any = torch.int64, **options: Any) -> Tensor:
    return draw(torch.empty(n, **options)).argsort().to(dtype)


def _randint(
    draw: Draw, *args: Any, size: Any = None, dtype: Any = torch.int64, **options: Any
) -> Tensor:
    if size is None:
        args, size = args[:-1], args[-1]
    # The bounds may come by position or by name, and `low` may be left out.
    low, high = (0, *args, *(options.pop(x) for x in ("low", "high") if x in options))[-2:]
    values = _uniform_(draw, torch.empty(size, dtype=torch.float32, **options), low, high)
    return values.floor().clamp_max(high - 1).to(dtype)


#: Torch's random functions, and what to call in their place, with a `Draw` as the first argument.
HELD: dict[Any, Callable[..., Tensor]] = {
    torch.rand: _factory(torch.empty, _uniform_),
    torch.rand_like: _factory(torch.empty_like, _uniform_),
    torch.randn: _factory(torch.empty, _normal_),
    torch.randn_like: _factory(torch.empty_like, _normal_),
    torch.normal: _normal,
    torch.randint: _randint,
    torch.randperm: _randperm,
    Tensor.uniform_: _uniform_,
    Tensor.normal_: _normal_,
}
#: What to tell the user of a decoder whose draws could not be held.
ADVICE = (
    "Only draws by torch's rand, randn, randint, randperm, uniform_ and normal_, made for the "
    "whole batch at once and with no generator=, can be held fixed: use those in place of NumPy's "
    "or any others, or draw once and keep the points in a buffer. If it is random only in "
    "training mode, call its .eval()"
)
