"""What it costs to move the points of one cloud to those of another."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from pointcloud_manifold.ops.runtime.chunks import chunks
from pointcloud_manifold.ops.runtime.scaling import magnitude


def at_unit_size(a: NDArray, b: NDArray, power: float) -> tuple[NDArray, NDArray]:
    """Return both clouds in float64 and of a size near 1, with the same optimal plans."""
    a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
    centre_a, centre_b = (np.quantile(x, 0.5, axis=0, method="lower") for x in (a, b))
    # With squared costs, moving one cloud alone changes the cost of all plans by the same amount.
    a, b = a - centre_a, b - (centre_b if power == 2 else centre_a)
    unit = float(magnitude(torch.from_numpy(np.concatenate([a, b]))))
    return a / unit, b / unit


def pair_costs(a: NDArray, b: NDArray, power: float) -> NDArray:
    """Return the distances of all pairs, raised to `power`."""
    return cdist(a, b, "sqeuclidean") ** (power / 2)


def reduced_costs(points: NDArray, targets: NDArray, power: float, width: int = 1) -> NDArray:
    """Return the costs minus each row's and then each column's minimum, which every plan pays.

    Rows are padded with infinity to a multiple of `width`.
    """
    size = len(targets)
    costs = np.empty((len(points), size + -size % width))
    for rows in chunks(len(points), 2 * size, in_cache=True):
        block = pair_costs(points[rows], targets, power)
        np.subtract(block, block.min(1, keepdims=True), out=costs[rows, :size])
    costs[:, :size] -= costs[:, :size].min(0)
    costs[:, size:] = np.inf
    return costs
