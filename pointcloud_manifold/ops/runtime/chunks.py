"""Split work into chunks, so that its temporary arrays have a bounded size.

A caller says how many numbers one item needs in temporary arrays. The sizes of chunks are decided
here alone.
"""

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress

#: How many numbers the temporary arrays of a chunk may hold. On the CPU they fit either a core's
#: cache or a modest share of memory. Other devices get large chunks, since each costs launches.
_CACHE_ENTRIES, _CPU_ENTRIES, _DEVICE_ENTRIES = 2**18, 2**22, 2**26
#: A matrix product with fewer rows than this spends most of its time reading the other factor.
_MIN_ROWS = 128

_CPU = torch.device("cpu")


def chunk_size(entries_each: int, device: torch.device = _CPU, *, in_cache: bool = False) -> int:
    """Return how many items to take at a time, if each needs `entries_each` temporary numbers.

    Set `in_cache` for work that passes over its arrays several times with little arithmetic.
    """
    on_cpu = _CACHE_ENTRIES if in_cache else _CPU_ENTRIES
    budget = on_cpu if device.type == "cpu" else _DEVICE_ENTRIES
    return max(1, budget // max(1, entries_each))


def chunks(
    count: int, entries_each: int, device: torch.device = _CPU, *, in_cache: bool = False
) -> list[slice]:
    """Return slices that cover ``range(count)``. No items give one empty slice."""
    size = chunk_size(entries_each, device, in_cache=in_cache)
    return [slice(start, min(start + size, count)) for start in range(0, max(1, count), size)]


def map_chunks(
    function: Callable[..., Tensor], *tensors: Tensor, entries_each: int, in_cache: bool = False
) -> Tensor:
    """Apply `function` to chunks of the tensors' common first axis, and join the results."""
    pieces = chunks(len(tensors[0]), entries_each, tensors[0].device, in_cache=in_cache)
    if len(pieces) == 1:
        return function(*tensors)
    with progress("Computing", len(pieces)) as bar:
        return torch.cat([function(*(x[piece] for x in tensors)) for piece in bar.each(pieces)])


def blocks(
    n_clouds: int, n_rows: int, entries_each: int, device: torch.device = _CPU
) -> list[tuple[slice, slice]]:
    """Split a batched matrix product into blocks ``(clouds, rows)``, which fit the CPU's cache.

    Each row of each cloud needs `entries_each` temporary numbers. A block is several whole clouds,
    or some of the rows of one.
    """
    n_parts = math.ceil(n_rows / max(_MIN_ROWS, chunk_size(entries_each, device, in_cache=True)))
    rows = [slice(i * n_rows // n_parts, (i + 1) * n_rows // n_parts) for i in range(n_parts)]
    clouds = chunks(n_clouds, n_rows * entries_each, device, in_cache=True) if n_clouds else []
    return list(itertools.product(clouds, rows))
