"""Tabulate a latent metric over a region, most finely where it is rough and the codes are dense.

A cell's matrix G comes from the differences of the clouds at its corners. Unlike a Jacobian at one
point, these show all that happens within the cell. The table holds the symmetric root of G, whose
linear interpolation keeps the length of a path across a narrow ridge.

The first grid is evaluated whole. Then all cells are halved a few times. Each time, the parts of
the cells that matter most are evaluated, and the rest are interpolated. Two numbers say how far a
cell can be trusted: the *width* of the evaluated cell that it lies in, and that cell's *roughness*,
the relative second difference of the roots around it.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.ndimage import maximum_filter
from torch import Tensor
from torch.nn import functional

from pointcloud_manifold._progress import progress
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.ops.grid.paths import PathFinder
from pointcloud_manifold.solvers.grid.region import Region

#: By dimension, the most cells that have been evaluated after each halving, in first grids.
BUDGETS = {2: (1, 3, 6.5, 7), 3: (1, 3.5, 5)}
#: By dimension, the cells between two nodes of the graph that chooses the routes.
_STRIDES = {2: 5, 3: 4}
#: A cell with less roughness is not worth refining.
_SMOOTH = 0.01
#: Around a cell with more roughness, an interpolation of higher order would overshoot.
_JUMP = 0.25
#: Roughness is relative to the root, with this share of the root's size added in all directions.
_DAMPING = 0.05
#: The density that is assumed where there are no codes, since paths pass there too.
_MIN_DENSITY = 0.05
#: The largest error estimates with which a length is trusted. Actual errors are about a fifth.
_MAX_END_ERROR, _MAX_BLUR = 0.02, 0.04
#: Beyond this estimate, the path is not trusted either, unless it is too short to bend.
_HOPELESS_BLUR, _TINY = 0.08, 1e-3
#: A path that is not trusted is measured on segments of about this many cells, up to a limit.
_CELLS_PER_SEGMENT, _MAX_MEASURED_SEGMENTS = 2, 128


class Answers(NamedTuple):
    """What a table says about each pair."""

    length: NDArray  #: not finite if there is no answer
    nodes: NDArray  #: (B, T + 1, dim), at constant speed
    logs: NDArray  #: (B, 2, dim), at both ends
    n_measured: NDArray  #: the segments on which to measure the path, or 0 if `length` is accurate
    doubtful: NDArray  #: whether there may be a clearly shorter path

    @classmethod
    def straight(cls, pairs: NDArray, n_segments: int) -> "Answers":
        """Return what is known without a table: only that equal codes have the distance zero."""
        moves, times = np.diff(pairs, axis=1), np.linspace(0, 1, n_segments + 1)[:, None]
        distinct = np.count_nonzero(moves, axis=(1, 2)) > 0
        length, nodes = np.where(distinct, np.inf, 0.0), pairs[:, :1] + times * moves
        return cls(length, nodes, np.zeros_like(pairs), np.ones(len(pairs), int), distinct)


class Table:
    """The shortest paths of `metric` within `region`, from a first grid of `resolution` cells.

    Lengths are those at the metric's scale of one. Codes are sent to the `device` of `like`.
    """

    def __init__(self, metric: Pullback, region: Region, resolution: int, like: Tensor) -> None:
        dim, budgets = region.dim, [int(x * resolution**region.dim) for x in BUDGETS[region.dim]]
        self.region, self.size = region, resolution * 2 ** (len(budgets) - 1)
        cells, corners = _cube(resolution, dim), _cube(2, dim)
        roots = np.empty((*[resolution] * dim, dim, dim))
        roughness, widths = np.zeros(roots.shape[:dim]), np.zeros(roots.shape[:dim])
        with progress("Tabulating the metric", budgets[-1]) as bar:
            for level, budget in enumerate(budgets):
                size = resolution * 2**level
                if level:
                    quota = int(budget - bar.done) // len(corners)
                    parents = _worth_refining(cells, roughness, region, quota)
                    cells = (2 * parents[:, None] + corners).reshape(-1, dim)
                    roots = _interpolate(roots, roughness)
                    roughness, widths = _repeat(roughness), _repeat(widths)
                step = max(1, metric.batch_size // dim)
                for part in bar.each(
                    [cells[i : i + step] for i in range(0, len(cells), step)], len
                ):
                    roots[*part.T] = _evaluate(metric, region, part, size, like)
                roughness[*cells.T], widths[*cells.T] = _roughness(roots, cells), self.size / size
        sizes = np.abs(roots[np.isfinite(roots)])
        self._unit = float(sizes.mean()) if sizes.any() else 1.0
        self._end_errors = (roughness * widths).astype(np.float32)
        self._finder = PathFinder(roots / self._unit, roughness, widths, _STRIDES[dim])

    def roughness(self, pairs: NDArray) -> NDArray:
        """Return the root mean square of the roughness along the paths between `pairs`."""
        found = self._finder.join(self._cells(pairs))
        return np.sqrt(found.blur / (found.length + 1e-300))

    def _cells(self, codes: NDArray) -> NDArray:
        return (self.region.to_unit(codes) * self.size - 0.5).clip(0, self.size - 1)

    def join(self, pairs: NDArray, n_segments: int, logs: bool = False) -> Answers:
        """Return the paths between `pairs` ``(B, 2, dim)`` of distinct codes within the region."""
        cells = self._cells(pairs)
        found = self._finder.join(cells, n_segments + 1, polish=logs or n_segments > 1)
        nodes, vectors = pairs, np.zeros_like(pairs)
        if n_segments > 1:
            nodes = self.region.to_codes((found.nodes + 0.5) / self.size)
            nodes[:, ::n_segments] = pairs
        if logs:
            vectors = found.velocities * self.region.slopes((cells + 0.5) / self.size) / self.size
            vectors *= found.length[:, None, None]

        # Within a cell the table is only an average. Along a path such errors cancel, except in
        # the cells at its ends, and for a part that grows as the square of the roughness.
        gaps = np.linalg.norm(cells[:, 1] - cells[:, 0], axis=1)
        at_ends = self._end_errors[*cells.round().astype(int).T].sum(0)
        blur = found.blur / (found.length + 1e-300)
        unresolved = (at_ends >= _MAX_END_ERROR * gaps) | (blur > _MAX_BLUR) | (found.length == 0)
        # A chord cuts the corner at a kink, so rough paths get more segments.
        wanted = np.nan_to_num(found.n_cells / _CELLS_PER_SEGMENT * (1 + blur / _MAX_BLUR))
        counts = 2 ** np.ceil(np.log2(wanted.clip(1, _MAX_MEASURED_SEGMENTS))).astype(int)
        counts *= unresolved & np.isfinite(found.length)
        doubtful = found.blocked | ((blur > _HOPELESS_BLUR) & (gaps > _TINY))
        return Answers(found.length * self._unit / self.size, nodes, vectors, counts, doubtful)


def _cube(size: int, dim: int) -> NDArray:
    """Return the indices ``(size ** dim, dim)`` of a cube's cells."""
    return np.indices([size] * dim).reshape(dim, -1).T


def _evaluate(metric: Pullback, region: Region, cells: NDArray, size: int, like: Tensor) -> NDArray:
    """Return the roots in `cells` of a grid of `size`, for steps in the unit cube; or NaN."""
    dim, corners = region.dim, _cube(2, region.dim)
    nodes, inverse = np.unique(
        (cells[:, None] + corners).reshape(-1, dim), return_inverse=True, axis=0
    )
    codes = like.new_tensor(region.to_codes(nodes / size))
    index = torch.as_tensor(inverse.reshape(len(cells), -1), device=like.device)
    clouds = metric.decoder(codes).flatten(1)[index]
    cubes = clouds.unflatten(1, [2] * dim)
    edges = torch.stack([cubes.diff(dim=1 + axis).flatten(1, dim) for axis in range(dim)], 1)
    steps = edges.mean(2)
    grams = metric.image_gram(clouds.mean(1), steps).double() * size**2
    # Parallel edges point in different directions, so their mean is shorter than they are.
    gains = (edges.norm(dim=3).mean(2) / steps.norm(dim=2)).nan_to_num(1.0).clamp(max=2)
    grams.diagonal(0, 1, 2).mul_(gains.square())
    matrices = grams.cpu().numpy()
    finite = np.isfinite(matrices).all((1, 2), keepdims=True)
    values, axes = np.linalg.eigh(np.where(finite, matrices, 0))
    return np.where(finite, axes * np.sqrt(values.clip(0))[:, None] @ axes.mT, np.nan)


def _roughness(roots: NDArray, cells: NDArray) -> NDArray:
    """Return the roughness of `cells`. It is one at the border of the metric's domain."""
    dim, own = cells.shape[1], np.nan_to_num(roots[*cells.T])
    sizes = np.linalg.norm(own, axis=(1, 2), keepdims=True)
    damping = _DAMPING * sizes + 1e-4 * sizes.max(initial=0) + 1e-100
    inverse, inner = np.linalg.inv(own + damping * np.eye(dim)), cells.clip(1, len(roots) - 2)
    steps = np.eye(dim, dtype=int)[:, None]
    before, after = (roots[*np.moveaxis(inner + x, 2, 0)] for x in (-steps, steps))
    bends = np.linalg.norm((before + after - 2 * roots[*inner.T]) @ inverse, axis=(2, 3)).max(0)
    is_outside = (np.isnan(before) & np.isnan(after)).all((0, 2, 3))
    return np.where(is_outside, 0.0, np.fmin(bends, 1.0))


def _worth_refining(cells: NDArray, roughness: NDArray, region: Region, count: int) -> NDArray:
    """Return up to `count` of `cells`, in their own order, which keeps neighbours together."""
    cells = cells[roughness[*cells.T] > _SMOOTH]
    # Second differences can vanish by chance in a rough area, so the neighbours count too.
    errors = (roughness + maximum_filter(roughness, 3))[*cells.T]
    density = region.density(len(roughness))[*cells.T] + _MIN_DENSITY
    return cells[np.sort(np.argsort(-errors * np.sqrt(density))[:count])]


def _repeat(values: NDArray) -> NDArray:
    """Give each part of a halved cell the value of that cell."""
    return np.kron(values, np.ones([2] * values.ndim))


def _interpolate(roots: NDArray, roughness: NDArray) -> NDArray:
    """Return the roots in cells of half the width. Away from jumps, each cell keeps its mean."""
    dim = roughness.ndim
    coarse = torch.from_numpy(roots).flatten(dim).movedim(-1, 0)[None]
    fine = functional.interpolate(
        coarse, scale_factor=2, mode="bilinear" if dim == 2 else "trilinear"
    )
    means = (functional.avg_pool2d if dim == 2 else functional.avg_pool3d)(fine, 2)
    missing = (coarse - means).nan_to_num() * torch.from_numpy(roughness < _JUMP)
    fine += functional.interpolate(missing, scale_factor=2)
    return fine[0].movedim(0, -1).unflatten(-1, (dim, dim)).contiguous().numpy()
