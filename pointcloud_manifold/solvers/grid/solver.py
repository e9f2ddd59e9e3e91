"""The solver that answers from a table of the metric."""

from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import as_tensor, check_count
from pointcloud_manifold.solvers.boundary_value.geodesic import GeodesicSolver
from pointcloud_manifold.solvers.grid.cache import TableCache
from pointcloud_manifold.solvers.grid.queries import join
from pointcloud_manifold.solvers.grid.table import BUDGETS
from pointcloud_manifold.solvers.protocol import Metric
from pointcloud_manifold.solvers.result import GeodesicResult

#: By dimension, the default cells of the first grid along each axis.
_RESOLUTIONS = {2: 64, 3: 20}
_MIN_RESOLUTION, _MAX_CELLS = 8, 2**22


class GridSolver(GeodesicSolver):
    r"""Many geodesics in a latent space of two or three dimensions, from a table of the metric.

    The first call tabulates the metric over a box around `codes`. For each pair, Dijkstra's
    algorithm then finds the shortest route through the whole box, and that route is relaxed to a
    minimum of

    .. math:: \int_0^1 \|\dot z\|_{G(z)} \, dt

    for the interpolated :math:`G`. Paths that are too short for the table are measured with the
    decoder. Pairs outside the box, or whose path presses on its border, go to
    :class:`SecantSolver`. Each call checks the decoder and the bandwidth, and tabulates again if
    they have changed. `exp` inverts the table's `log`.
    See :ref:`grid-solver`.

    Parameters
    ----------
    codes : array, shape (N, 2) or (N, 3)
        The codes that will be asked about, or a sample of them. The box extends beyond them by a
        quarter of their extent, and the table is finest where they are dense.
    resolution : int, optional
        Cells along each axis before the table is refined: 8 to 256 in two dimensions, by default
        64; 8 to 40 in three, by default 20. Tabulating evaluates the metric up to
        ``7 * resolution ** 2`` or ``5 * resolution ** 3`` times.

    Examples
    --------
    Three points on the unit sphere:

    >>> import torch
    >>> import pointcloud_manifold as pcm
    >>> def decoder(z):
    ...     point = torch.cat([z, torch.ones_like(z[:, :1])], dim=1)
    ...     return torch.nn.functional.normalize(point)[:, None]
    >>> latent = pcm.LatentSpace(decoder, 2, pcm.PointCloudStatisticalManifold(1, 3, 1.0))
    >>> codes = [[-1.0, 0.0], [1.0, 0.0], [0.0, 1.0]]
    >>> metric = latent.equip_with_metric(solver=pcm.solvers.GridSolver(codes, 32)).metric
    >>> metric.dist_pairwise(codes).round(2).tolist()
    [[0.0, 1.57, 1.05], [1.57, 0.0, 1.05], [1.05, 1.05, 0.0]]
    """

    def __init__(self, codes: Any, resolution: int | None = None) -> None:
        points = as_tensor(codes, "codes").detach().cpu().double().numpy()
        if points.ndim != 2 or points.shape[1] not in _RESOLUTIONS:
            raise ValueError(
                f"codes must have shape (N, 2) or (N, 3), got {points.shape}: in other dimensions "
                "use SecantSolver"
            )
        if (points == points[:1]).all():
            raise ValueError("codes must hold at least two different codes, to span a region")
        dim = points.shape[1]
        resolution = _RESOLUTIONS[dim] if resolution is None else resolution
        resolution = check_count(resolution, "resolution", minimum=_MIN_RESOLUTION)
        n_cells = (resolution * 2 ** (len(BUDGETS[dim]) - 1)) ** dim
        check_size(n_cells, "cells in the refined table", _MAX_CELLS, "lower the resolution")
        self._cache = TableCache(points, resolution)

    def __repr__(self) -> str:
        low, high = (", ".join(f"{x:.3g}" for x in corner) for corner in self._cache.region.bounds)
        return f"GridSolver(<({low}) to ({high})>, resolution={self._cache.resolution})"

    def solve(self, metric: Metric, starts: Tensor, ends: Tensor) -> GeodesicResult:
        """Return the geodesics between the rows of `starts` and `ends`, of shape ``(B, dim)``."""
        return self._solve(metric, torch.stack([starts, ends], 1))

    def _solve(self, metric: Metric, pairs: Tensor) -> GeodesicResult:
        return join(metric, self._cache, pairs, paths=True, logs=False)[0]
