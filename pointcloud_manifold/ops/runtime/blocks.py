"""Cut work on batches of clouds into blocks that fit a cache, or a device's memory."""

from collections.abc import Callable

import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime import dispatch, threads

#: Numbers in a block's temporary array: on the CPU, and on other devices.
CACHED, RESIDENT = 2**18, 2**26
#: A matrix product of fewer rows than this spends too long on reading its other factor.
_MIN_ROWS = 128

Block = tuple[slice, slice]


def blocks(n_clouds: int, n_rows: int, row_size: int, budget: int) -> list[Block]:
    """Return pairs (clouds, rows) of about `budget` numbers: whole clouds, or part of one."""
    n_parts = -(-n_rows // max(_MIN_ROWS, budget // row_size))
    together = max(1, budget // (n_rows * row_size))
    return [
        (slice(first, first + together), slice(i * n_rows // n_parts, (i + 1) * n_rows // n_parts))
        for first in range(0, n_clouds, together)
        for i in range(n_parts)
    ]


def for_each(task: Callable[[int], object], count: int, multiplications: float) -> None:
    """Call ``task(i)`` for each i below `count`, on torch's threads."""

    def run(start: int, stop: int) -> None:
        # The other threads have modes of their own, and may not write to an inference tensor.
        with torch.inference_mode(), dispatch.no_autocast():
            for index in range(start, stop):
                task(index)

    threads.parallel_for(run, count, seconds=2e-11 * multiplications)


def widened(tensor: Tensor) -> Tensor:
    """Return `tensor` in at least single precision."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def for_kernels(*tensors: Tensor) -> list[Tensor]:
    """Return `tensors` contiguous, and in at least single precision."""
    widest = [widened(tensor).contiguous() for tensor in tensors]
    if len({tensor.dtype for tensor in widest}) > 1:
        found = " and ".join(dict.fromkeys(str(tensor.dtype) for tensor in tensors))
        raise ValueError(f"the weights and the input must have one dtype, got {found}")
    return widest
