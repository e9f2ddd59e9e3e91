"""Scaling by powers of two, which is exact, and keeps powers of the data from overflowing."""

import torch
from torch import Tensor


def magnitude(values: Tensor) -> Tensor:
    """Return a power of two ``(..., 1, 1)`` near the largest of ``abs(values)`` ``(..., n, D)``."""
    largest = values.detach().abs().amax((-2, -1), keepdim=True)
    return (largest / 2).clamp(min=torch.finfo(values.dtype).tiny).log2().floor().exp2()
