"""The Fisher forms on a lattice, for clouds ``(B, n, D)`` and directions ``(B, m, n, D)``.

Each is defined by spread and gather, which serve every device and every order of derivative.
On the CPU, values and first derivatives take a short cut through the fused kernel.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pointcloud_manifold.ops.lattice._fused import fused_pass
from pointcloud_manifold.ops.lattice._grid import FLOOR, Grid, Tiles
from pointcloud_manifold.ops.lattice._transfer import gather, spread
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.fused_forms import FusedForm

#: Directions for one pass over the lattice. More are taken in turn, which bounds the memory.
_MAX_DIRECTIONS = 7
#: The fused kernel holds few tiles at a time, and takes a Gram matrix of this many in one pass.
_MAX_FUSED_GRAM = 15


class Integral(NamedTuple):
    """A form's values, and how widely its integrands are spread."""

    values: Tensor
    #: (B, m + 1): the number of nodes ``(sum f)^2 / sum f^2`` that share in the density, and in
    #: each direction's ``q^2 / p``. It means nothing for a direction that is zero.
    nodes: Tensor


def gram(clouds: Tensor, vectors: Tensor, grid: Grid) -> Integral:
    """Return the ``(B, m, m)`` inner products of the directions, at unit bandwidth."""
    fused = dispatch.uses_numba(clouds)
    if vectors.shape[1] > (_MAX_FUSED_GRAM if fused else _MAX_DIRECTIONS):
        images, nodes = apply(clouds, vectors, grid)
        products = vectors.flatten(2) @ images.flatten(2).mT
        return Integral((products + products.mT) / 2, nodes)
    if fused:
        sums, nodes = _fused(grid).gram(clouds, vectors)
    else:
        sums, nodes = _measured(_gram, clouds, vectors, Tiles.under(clouds, grid, vectors.dtype))
    return Integral(sums * grid.weight(*clouds.shape[1:]), nodes)


def apply(clouds: Tensor, vectors: Tensor, grid: Grid) -> Integral:
    """Return ``H v`` for each direction, at unit bandwidth."""
    groups = vectors.split(_MAX_DIRECTIONS, dim=1)
    if dispatch.uses_numba(clouds):
        parts = [_fused(grid).apply(clouds, group) for group in groups]
    else:
        tiles, form = Tiles.under(clouds, grid, vectors.dtype), functools.partial(_measured, _apply)
        if len(groups) > 1 and dispatch.needs_gradient(clouds, vectors):
            # Fields are far larger than directions: spread them again instead of keeping them all.
            form = functools.partial(
                checkpoint, form, use_reentrant=False, preserve_rng_state=False
            )
        parts = [form(clouds, group, tiles) for group in groups]
    images, nodes = parts[0]
    if len(parts) > 1:
        images = torch.cat([part[0] for part in parts], 1)
        nodes = torch.cat([nodes[:, :1], *(part[1][:, 1:] for part in parts)], 1)
    return Integral(images * grid.weight(*clouds.shape[1:]), nodes)


@functools.lru_cache(maxsize=64)
def _fused(grid: Grid) -> FusedForm:
    def definition(form: Callable[..., Tensor], clouds: Tensor, vectors: Tensor) -> Tensor:
        tiles = Tiles.under(clouds, grid, vectors.dtype)
        return form(clouds, tiles, *_fields(clouds, vectors, tiles)[1:])

    definitions = (functools.partial(definition, form) for form in (_gram, _apply))
    return FusedForm(functools.partial(fused_pass, grid=grid), *definitions)


def _measured(
    form: Callable[..., Tensor], clouds: Tensor, vectors: Tensor, tiles: Tiles
) -> tuple[Tensor, ...]:
    """Return the node sums of `form`, and the `Integral.nodes`."""
    p, q, ratios = _fields(clouds, vectors, tiles)
    with torch.no_grad():
        integrands = torch.cat([p, q * ratios], 1)
        # Norms in the widest float neither overflow nor vanish for directions of any size.
        norms = torch.linalg.vector_norm(integrands, dim=2, dtype=clouds.dtype)
        sums, squares = (tiles.by_cloud(x) for x in (integrands.sum(2).to(norms), norms**2))
    return form(clouds, tiles, q, ratios), sums**2 / squares


# In a flat cube of order one, the first derivatives along the three axes are entries 4, 2 and 1.
# They are reached by slices: a list of indices would be copied to the device, which waits for it.


def _fields(clouds: Tensor, vectors: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor, Tensor]:
    """Return the field ``p``, and ``q`` and ``q / p`` of each direction."""
    n_clouds, m, n_points, dim = vectors.shape
    moments = vectors.new_zeros((n_clouds, n_points, m + 1, 8))
    moments[:, :, 0, 0].fill_(1)
    for axis, component in enumerate(vectors.transpose(1, 2).unbind(3)):
        moments[:, :, 1:, 2 ** (dim - 1 - axis)] = component
    field = spread(clouds, tiles, moments.view(-1, m + 1, 2, 2, 2))
    p, q = field[:, :1] + FLOOR, field[:, 1:]
    # Scaling both by a constant near p keeps the powers of p in derivatives within float32.
    scale = p.detach().reciprocal()
    return p, q, (q * scale) / (p * scale)


def _gram(clouds: Tensor, tiles: Tiles, q: Tensor, ratios: Tensor) -> Tensor:
    total = tiles.by_cloud((ratios @ q.mT).to(clouds.dtype))
    return ((total + total.mT) / 2).to(q.dtype)


def _apply(clouds: Tensor, tiles: Tiles, q: Tensor, ratios: Tensor) -> Tensor:
    n_clouds, n_points, dim = clouds.shape
    moments = gather(clouds, tiles, ratios, 1).reshape(n_clouds, n_points, q.shape[1], 8)
    entries = moments.transpose(1, 2).unbind(3)
    return torch.stack([entries[2 ** (dim - 1 - axis)] for axis in range(dim)], 3)
