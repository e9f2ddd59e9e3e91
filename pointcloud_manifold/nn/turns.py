"""Turn clouds about a coordinate axis."""

import torch
from torch import Tensor


def turn(clouds: Tensor, cos: Tensor | float, sin: Tensor | float, axis: int, asker: str) -> Tensor:
    """Return `clouds` ``(..., n, D)`` turned about `axis`. Outlines turn in their plane, about 2.

    `cos` and `sin` are numbers, or tensors ``(..., 1)`` with an angle for each cloud. `asker` names
    the setting that asks for the turn, for the error if these clouds have no such axis.
    """
    if clouds.shape[-1] != 3 and (clouds.shape[-1], axis) != (2, 2):
        raise ValueError(
            f"{asker} needs clouds in 3 dimensions, or in 2 with up_axis=2, got shape "
            f"{tuple(clouds.shape)} and up_axis={axis}"
        )
    # A matrix product would be rounded to half precision under autocast.
    columns = list(clouds.unbind(-1))
    a, b = (axis + 1) % 3, (axis + 2) % 3
    x, y = columns[a], columns[b]
    columns[a], columns[b] = cos * x - sin * y, sin * x + cos * y
    return torch.stack(columns, dim=-1)
