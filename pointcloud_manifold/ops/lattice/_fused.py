"""Cut clouds into jobs of bounded memory for the fused CPU kernel, and run them."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.ops.lattice._fused_kernel import run_jobs
from pointcloud_manifold.ops.lattice._grid import TILE, Grid, label_rows
from pointcloud_manifold.ops.lattice._stencil import window_table
from pointcloud_manifold.ops.runtime.threads import parallel_for

#: A cloud is cut into blocks of lattice if it has more points, or needs more bytes, than this.
_MAX_POINTS = 2**14
_MAX_BYTES = 2**25
#: The side of a block in tiles, by dimension.
_BLOCK = {1: 2**10, 2: 2**6, 3: 2**4}
_UNBOUNDED = 2**62


class Jobs(NamedTuple):
    """Boxes of lattice, each with its *entries*: the points of one cloud whose windows meet it."""

    owners: NDArray  #: (J,) the cloud
    bounds: NDArray  #: (J + 1,) the job's rows in the outputs
    sources: NDArray  #: (J,) where the job's points begin in `entries`
    entries: NDArray  #: indices of points within their cloud
    lows: NDArray  #: (J, 3) the box's first tile
    highs: NDArray  #: (J, 3) the tile after its last


def _whole_clouds(n_clouds: int, n_points: int) -> Jobs:
    """Return one job for each cloud, whose box is all of space."""
    highs = np.full((n_clouds, 3), _UNBOUNDED)
    bounds = np.arange(n_clouds + 1) * n_points
    sources = np.zeros(n_clouds, np.int64)
    return Jobs(np.arange(n_clouds), bounds, sources, np.arange(n_points), -highs, highs)


def _blocks(clouds: Tensor, grid: Grid) -> Jobs:
    """Return one job for each block of lattice that a cloud reaches."""
    _, n_points, dim = clouds.shape
    side = _BLOCK[dim]
    first = grid.locate(clouds)[0]
    # A point is visited once for each block that it reaches, so centre a block on the cloud.
    centres = first[:, :: 1 + n_points // 64].median(1).values + grid.window // 2
    corners = centres // TILE - side // 2
    first = (first - TILE * corners[:, None]).flatten(0, 1)
    blocks, last = first // (side * TILE), (first + grid.window - 1) // (side * TILE)
    points = torch.arange(len(first))
    for axis in range(dim):  # A window that crosses a block's face is listed on both sides.
        crossing = (blocks[:, axis] != last[points, axis]).nonzero()[:, 0]
        beyond = blocks[crossing]
        beyond[:, axis] += 1
        blocks, points = torch.cat([blocks, beyond]), torch.cat([points, points[crossing]])
    keys, labels = label_rows(torch.column_stack([points // n_points, blocks]))
    bounds = np.concatenate([[0], labels.bincount().cumsum(0).numpy()])
    entries = (points % n_points)[labels.argsort(stable=True)].numpy()
    lows = np.pad((keys[:, 1:] * side + corners[keys[:, 0]]).numpy(), ((0, 0), (3 - dim, 0)))
    return Jobs(keys[:, 0].numpy().copy(), bounds, bounds[:-1], entries, lows, lows + side)


def _run(
    clouds: Tensor,
    vectors: Tensor,
    mix: Tensor | None,
    grid: Grid,
    split: int,
    jobs: Jobs,
    max_bytes: int,
) -> tuple[NDArray, ...]:
    """Return the outputs of `run_jobs`. A job that needs more than `max_bytes` is left undone."""
    points, fields = clouds.contiguous().numpy(), vectors.contiguous().numpy()
    n_clouds, m, _, dim = fields.shape
    n_jobs, n_entries = len(jobs.owners), int(jobs.bounds[-1])
    pull = mix is not None
    weights = np.full((n_clouds, m, m), 0 if mix is None else mix.detach().numpy(), fields.dtype)
    outputs = (
        np.zeros(n_jobs, bool),
        np.zeros((n_jobs, m, m)),
        np.zeros((n_jobs, 2, m + 1)),
        np.zeros((n_entries * pull, dim)),
        np.empty((m, n_entries * pull, dim), fields.dtype),
    )
    shape = (grid.windows(dim), grid.spans(dim))
    table = window_table(grid, dim, fields.dtype)
    # These factors bring each direction's integrand near one, so that its square fits in float32.
    scales = 1 / (np.einsum("bmnd,bmnd->bm", fields, fields).astype(float) + 1e-36)
    inputs = points, fields, scales, weights, pull, split
    lattice = grid.spacing, shape, table, max_bytes
    task = functools.partial(run_jobs, inputs, lattice, tuple(jobs), outputs)
    per_visit = (m // 2 + 1) * (4e-8 + 2e-10 * math.prod(shape[0]))
    parallel_for(task, n_jobs, n_entries * (1 + pull) * per_visit)
    return outputs


def fused_pass(
    clouds: Tensor, vectors: Tensor, mix: Tensor | None, grid: Grid, split: int = 0
) -> tuple[Tensor, ...]:
    """Return the sums ``G_ab = sum q_a q_b / p`` and their gradients, as a `Form.kernel` does.

    `clouds` are in float64. The last result holds the counts of nodes that `_forms.gram` describes.
    For `split`, see `_fused_kernel`.
    """
    clouds, vectors = clouds.detach(), vectors.detach()
    if split:  # The kernel derives the masses from the split, and expects a direction of zeros.
        vectors = vectors.new_zeros((len(clouds), 1, *clouds.shape[1:]))
    n_clouds, m, n_points, _ = vectors.shape
    run, done = functools.partial(_run, clouds, vectors, mix, grid, split), None
    if n_points <= _MAX_POINTS:
        jobs = _whole_clouds(n_clouds, n_points)
        done, gram, powers, d_clouds, d_vectors = run(jobs, _MAX_BYTES)
    if done is None or not done.all():
        jobs = _blocks(clouds, grid)
        _, gram, powers, d_clouds, d_vectors = run(jobs, _UNBOUNDED)
        gram, powers = (_add_up(x, 0, jobs.owners, n_clouds) for x in (gram, powers))
        if mix is not None:
            rows = np.repeat(jobs.owners, np.diff(jobs.bounds)) * n_points + jobs.entries
            d_clouds, d_vectors = (
                _add_up(x, -2, rows, n_clouds * n_points) for x in (d_clouds, d_vectors)
            )
    sums, squares = powers.swapaxes(0, 1)
    counts = sums * sums / np.where(squares > 0, squares, 1)
    nodes = np.stack([counts[:, :1].repeat(m, 1), counts[:, 1:]], 2)
    if mix is not None:
        d_clouds = d_clouds.reshape(clouds.shape)
        d_vectors = d_vectors.reshape(m, *clouds.shape).swapaxes(0, 1)
    results = map(torch.from_numpy, (d_clouds, d_vectors, nodes))
    return torch.from_numpy(gram).to(vectors.dtype), *results


def _add_up(parts: NDArray, axis: int, places: NDArray, size: int) -> NDArray:
    """Sum the `parts` along `axis` into `size` totals. `places` says where each one goes."""
    values, shape = torch.from_numpy(parts), list(parts.shape)
    shape[axis] = size
    return values.new_zeros(shape).index_add_(axis, torch.from_numpy(places), values).numpy()
