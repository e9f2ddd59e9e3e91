"""What the distances share: checking a pair of clouds, and measuring gaps between their points."""

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold._validation import check_positive, flatten_batches
from pointcloud_manifold.ops.neighbors.gaps import matched_gaps
from pointcloud_manifold.ops.neighbors.nearest import nearest_both_ways
from pointcloud_manifold.ops.runtime.inputs import as_input_cloud
from pointcloud_manifold.ops.runtime.scaling import magnitude


def as_pairs(
    a: Tensor | ArrayLike, b: Tensor | ArrayLike
) -> tuple[tuple[int, ...], Tensor, Tensor]:
    """Return the common batch shape, and the clouds as ``(B, n, D)`` and ``(B, m, D)``."""
    a, b = as_input_cloud(a, "a"), as_input_cloud(b, "b")
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(
            f"a and b must have shapes (..., n, D) and (..., m, D) with the same D, got "
            f"{tuple(a.shape)} and {tuple(b.shape)}: is one transposed?"
        )
    batch, (a, b) = flatten_batches(a=(a, 2), b=(b, 2))
    return batch, a, b


def nearest_gaps(a: Tensor, b: Tensor) -> list[Tensor]:
    """Return the vectors to each point of `a`, and of `b`, from its nearest in the other cloud."""
    return matched_gaps(a, b, *nearest_both_ways(a, b))


def lengths_of(gaps: Tensor) -> Tensor:
    """Return the lengths ``(B, k)`` of `gaps` ``(B, k, D)``, in any units."""
    unit = magnitude(gaps)
    return root((gaps / unit).square().sum(2)) * unit[:, 0]


def root(squares: Tensor) -> Tensor:
    """Return square roots, with value and derivatives zero where `squares` is not positive."""
    vanished = squares <= 0
    return squares.masked_fill(vanished, 1).sqrt().masked_fill(vanished, 0)


def check_power(power: float) -> float:
    """Return `power` as a float of at least one."""
    if check_positive(power, "power") < 1:
        raise ValueError(f"power must be at least 1, got {power!r}")
    return float(power)


def power_sum(groups: list[Tensor], power: float) -> Tensor:
    """Return the root of the sum, over groups ``(B, k, D)``, of the mean ``|gap| ** power``."""
    lengths = torch.cat([lengths_of(gaps) / gaps.shape[1] ** (1 / power) for gaps in groups], 1)
    # In units of the longest, high powers neither overflow nor all vanish.
    longest = lengths.detach().amax(1)
    longest = longest.masked_fill(longest == 0, 1)
    return torch.linalg.vector_norm(lengths / longest[:, None], power, dim=1) * longest
