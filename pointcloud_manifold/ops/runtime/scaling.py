"""Scaling by powers of two, which is exact, and keeps powers of the data from overflowing."""

import math

import torch
from torch import Tensor

#: Sizes between this and its inverse can be raised to the fourth power in single precision.
_ORDINARY = 2.0**20


def magnitude(values: Tensor) -> Tensor:
    """Return a power of two ``(..., 1, 1)`` near the largest of ``abs(values)`` ``(..., n, D)``."""
    largest = values.detach().abs().amax((-2, -1), keepdim=True)
    return (largest / 2).clamp(min=torch.finfo(values.dtype).tiny).log2().floor().exp2()


def safe_unit(size: float) -> float:
    """Return a power of two just below `size`, or 1 if that size is ordinary."""
    if size == 0 or 1 / _ORDINARY < size < _ORDINARY:
        return 1.0
    return math.ldexp(0.5, math.frexp(size)[1])
