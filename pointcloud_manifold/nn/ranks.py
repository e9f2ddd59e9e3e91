"""Treat the batches of all ranks of ``torch.distributed`` as one.

Every rank computes the same loss, and each sum hands back the gradients of all of them. When DDP
then averages over the ranks, the result is the gradient of one process on the joined batch.
"""

from typing import Any

import torch
from torch import Tensor, distributed


class Ranks:
    """A rank's place in the joined batch, and rank 0's `seed`.

    Without a process group, or unless `synchronize`, the batch stands alone and `seed` is kept as
    it is given, as an integer or an int64 tensor. Otherwise the host waits once, to read how large
    the other ranks' batches are.
    """

    def __init__(self, batch: Tensor, seed: Any, synchronize: bool) -> None:
        self.shared = synchronize and distributed.is_available() and distributed.is_initialized()
        rank, sizes = 0, [len(batch)]
        if self.shared:
            rank = distributed.get_rank()
            table = batch.new_zeros((2, distributed.get_world_size()), dtype=torch.int64)
            table[0, rank], table[1, rank] = len(batch), seed
            sizes, (seed, *_) = self.sum(table).tolist()
        self.seed, self.size, self.count, self._rank = seed, sum(sizes), len(sizes), rank
        self.rows = slice(sum(sizes[:rank]), sum(sizes[: rank + 1]))

    def share(self, total: int) -> slice:
        """Return this rank's even share of `total` jobs."""
        return slice(total * self._rank // self.count, total * (self._rank + 1) // self.count)

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over the ranks."""
        return _Sum.apply(tensor) if self.shared else tensor

    def join(self, batch: Tensor) -> Tensor:
        """Return the batches of all ranks, one after the other."""
        if not self.shared:
            return batch
        padding = (0, 0) * (batch.ndim - 1) + (self.rows.start, self.size - self.rows.stop)
        return self.sum(torch.nn.functional.pad(batch, padding))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)
