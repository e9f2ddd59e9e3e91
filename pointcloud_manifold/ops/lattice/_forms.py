"""The Fisher metric and the Hellinger distance, summed on a lattice at unit bandwidth.

Clouds are ``(B, n, D)`` and directions ``(B, m, n, D)``. Each sum is defined here by `spread` and
`gather`, which serve every device and every order of derivative. Values and first derivatives come
from a fused kernel instead: Numba's on the CPU, and Triton's on CUDA.
"""

import functools
import math

import torch
from torch import Tensor

from pointcloud_manifold.ops.lattice._fused import fused_pass
from pointcloud_manifold.ops.lattice._grid import FLOOR, TILE, Grid, Tiles
from pointcloud_manifold.ops.lattice._transfer import gather, spread
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.forms import DeviceForm, Form, by_definition

#: The most directions in one pass of the CPU's kernel, whose fields must stay in the cache.
_MAX_GRAM, _MAX_APPLY = 15, 7


def gram(clouds: Tensor, vectors: Tensor, grid: Grid) -> tuple[Tensor, ...]:
    """Return the inner products ``(B, m, m)`` of the directions.

    On the CPU, a second result ``(B, m, 2)`` says over how many nodes the density is spread, and
    over how many each direction's integrand is. For a field f that is ``(sum f)^2 / sum f^2``.
    """
    sums, *nodes = _form(clouds, grid).gram(clouds, vectors)
    return sums * grid.weight(*clouds.shape[1:]), *nodes


def apply(clouds: Tensor, vectors: Tensor, grid: Grid) -> tuple[Tensor, ...]:
    """Return ``H v`` for each direction and, on the CPU, the second result of `gram`."""
    sums, *nodes = _form(clouds, grid).apply(clouds, vectors)
    return sums * grid.weight(*clouds.shape[1:]), *nodes


def squared_hellinger(
    both: Tensor, split: int, grid: Grid, dtype: torch.dtype | None = None
) -> Tensor:
    """Return H^2 ``(B,)`` between the first `split` points of `both` ``(B, n, D)`` and the rest.

    `both` comes in the device's widest float. The densities and result may have another `dtype`.
    """
    vectors = masses(both, split).to(dtype).expand(len(both), 1, -1, -1)
    sums = _form(both, grid, split).gram(both, vectors)[0]
    return sums.flatten() * (grid.weight(1, both.shape[2]) / 2)


def masses(both: Tensor, split: int) -> Tensor:
    """Return each point's mass ``(n, 2)`` in the first density and in the second."""
    result = both.new_zeros((both.shape[1], 2))
    result[:split, 0].fill_(1 / split)
    result[split:, 1].fill_(1 / (len(result) - split))
    return result


def squared_gap(p: Tensor, q: Tensor) -> Tensor:
    """Return ``(sqrt p - sqrt q)^2``, with finite derivatives at zero."""
    return ((p + FLOOR).sqrt() - (q + FLOOR).sqrt()).square()


def _form(clouds: Tensor, grid: Grid, split: int = 0) -> Form:
    """Return the metric's form or, given a `split`, that of the Hellinger distance."""
    definitions = (functools.partial(x, grid) for x in (_hellinger if split else _gram, _apply))
    if dispatch.uses_numba(clouds):
        kernel = functools.partial(fused_pass, grid=grid, split=split)
        return Form(kernel, *definitions, max_gram=_MAX_GRAM, max_apply=_MAX_APPLY)
    triton = dispatch.uses_triton(clouds)
    return DeviceForm(functools.partial(_on_device, grid, split > 0, triton), *definitions)


def _on_device(
    grid: Grid, hellinger: bool, triton: bool, clouds: Tensor, vectors: Tensor, pull: bool
) -> tuple[Tensor, ...]:
    def plain(clouds: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
        _, n_points, dim = clouds.shape
        definition = functools.partial(_hellinger if hellinger else _gram, grid, static=True)
        n_nodes = n_points * math.prod(grid.spans(dim)) * TILE**dim
        return by_definition(definition, 2 * n_nodes, clouds, vectors, pull)

    if not triton:
        return plain(clouds, vectors)
    options = grid, hellinger, pull
    return dispatch.run_triton("lattice._triton:integrate", options, plain, clouds, vectors)


def _hellinger(grid: Grid, both: Tensor, weights: Tensor, static: bool = False) -> Tensor:
    tiles = Tiles.under(both, grid, weights.dtype, static)
    densities = spread(both, tiles, weights.detach().reshape(-1, 2, 1, 1, 1))
    sums = squared_gap(*densities.unbind(1)).sum(1).to(both.dtype)
    return tiles.by_cloud(sums)[:, None, None].to(weights.dtype)


# In a flattened cube of moments of order one, the first derivatives along the three axes are the
# entries 4, 2 and 1.


def _fields(clouds: Tensor, vectors: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    """Return the fields ``q`` and ``q / p`` of each direction."""
    n_clouds, m, n_points, dim = vectors.shape
    moments = vectors.new_zeros((n_clouds, n_points, m + 1, 8))
    moments[:, :, 0, 0].fill_(1)
    for axis, component in enumerate(vectors.transpose(1, 2).unbind(3)):
        moments[:, :, 1:, 2 ** (dim - 1 - axis)] = component
    p, q = spread(clouds, tiles, moments.view(-1, m + 1, 2, 2, 2)).split([1, m], 1)
    p = p + FLOOR
    # Scaling both by a constant near p keeps the powers of p in derivatives within float32.
    scale = p.detach().reciprocal()
    return q, (q * scale) / (p * scale)


def _gram(grid: Grid, clouds: Tensor, vectors: Tensor, static: bool = False) -> Tensor:
    tiles = Tiles.under(clouds, grid, vectors.dtype, static)
    q, ratios = _fields(clouds, vectors, tiles)
    # Other devices than the CPU only bring one direction here, and TF32 cannot round this sum.
    products = (ratios * q).sum(2, keepdim=True) if q.shape[1] == 1 else ratios @ q.mT
    total = tiles.by_cloud(products.to(clouds.dtype))
    return ((total + total.mT) / 2).to(q.dtype)


def _apply(grid: Grid, clouds: Tensor, vectors: Tensor) -> Tensor:
    (n_clouds, m, n_points, dim), tiles = vectors.shape, Tiles.under(clouds, grid, vectors.dtype)
    moments = gather(clouds, tiles, _fields(clouds, vectors, tiles)[1], 1)
    entries = moments.reshape(n_clouds, n_points, m, 8).transpose(1, 2).unbind(3)
    return torch.stack([entries[2 ** (dim - 1 - axis)] for axis in range(dim)], 3)
