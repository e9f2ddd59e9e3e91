"""The Hellinger distances of all pairs, from the Bhattacharyya coefficients on one lattice."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.fisher.placement import make_frame, place
from pointcloud_manifold.fisher.quadrature.lattice_rule import grid_for
from pointcloud_manifold.ops.lattice.overlaps import bhattacharyya
from pointcloud_manifold.ops.runtime import dispatch

#: The default bandwidth, as a share of the clouds' typical radius.
_BANDWIDTH_SHARE = 0.2
#: Each lattice in turn is accurate for H^2 down to one of these.
_SMALLEST_SQUARES = 1e-2, 1e-4, 1e-8
#: A finer lattice pays if the pairs that need it outnumber their clouds by this factor.
_PAIRS_PER_CLOUD = 4
#: The rounding error of a coefficient, in units of its dtype's epsilon, with a margin.
_ROUNDING = 50


def default_bandwidth(clouds: list[Tensor]) -> float:
    """Return a share of the clouds' radius. Medians keep stray points and odd clouds out of it."""
    arrays = (cloud.detach().cpu().double().numpy() for cloud in clouds)
    radius = np.median([np.median(np.linalg.norm(x - np.median(x, 0), axis=1)) for x in arrays])
    if not radius > 0:
        raise ValueError("pass a bandwidth: most of the clouds have no extent to take one from")
    return _BANDWIDTH_SHARE * float(radius)


def fill_by_products(
    distances: Tensor,
    missing: Tensor,
    clouds: list[Tensor],
    others: list[Tensor] | None,
    bandwidth: Any,
    rtol: float,
) -> None:
    """Write the `missing` entries of `distances` that matrix products give to `rtol`.

    Those entries are then cleared in `missing`. The pairs that remain are too close for
    ``H^2 = 1 - BC``, or have a cloud that is too large. Without `others`, only entries above the
    diagonal may be missing.
    """
    everything = clouds + (others or [])
    frame = make_frame(bandwidth, clouds[0].shape[1], True)
    # Placed as one cloud, all are moved alike if they lie far from the origin.
    points = place(torch.cat(everything).cpu()[None], frame)[0]
    placed = points.split([len(cloud) for cloud in everything])
    for smallest in _SMALLEST_SQUARES:
        rows, columns = missing.any(1), missing.any(0)
        if others is None:
            rows = columns = rows | columns
        rows, columns = rows.nonzero()[:, 0], columns.nonzero()[:, 0]
        first = [placed[i] for i in rows.tolist()]
        second = None if others is None else [placed[len(clouds) + j] for j in columns.tolist()]
        epsilon = rtol * smallest / _ROUNDING
        few = missing.count_nonzero() <= _PAIRS_PER_CLOUD * (len(first) + len(second or []))
        if few or epsilon < torch.finfo(torch.float64).eps:
            return
        dtype = torch.float32 if epsilon > torch.finfo(torch.float32).eps else torch.float64
        # Cutting a mass e off the densities changes H by up to sqrt(e). Aliasing grows, relative to
        # the value, as the value falls: these are the bounds of `hellinger` for the worst clouds.
        negligible = rtol**2 * smallest
        grid = grid_for(10 * rtol * smallest**0.5, negligible)
        with dispatch.no_autocast():
            squares = bhattacharyya(first, second, grid, negligible / 2, dtype).neg_().add_(1)
        for row, values in zip(rows.tolist(), squares, strict=True):
            accurate = missing[row, columns] & (values >= smallest)
            found = columns[accurate]
            distances[row, found] = values[accurate].sqrt().to(distances)
            missing[row, found] = False
