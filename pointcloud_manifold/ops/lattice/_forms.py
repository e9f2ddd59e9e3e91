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
from pointcloud_manifold.ops.lattice._transfer import force, gather, spread
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunks
from pointcloud_manifold.ops.runtime.forms import DeviceForm, Form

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
    return hellinger_with_nodes(both, split, grid, dtype)[0]


def hellinger_with_nodes(
    both: Tensor, split: int, grid: Grid, dtype: torch.dtype | None
) -> tuple[Tensor, ...]:
    """Return `squared_hellinger` and, on the CPU, the second result of `gram`."""
    # The masses take the place of a direction, so that the metric's `Form` serves here too.
    vectors = masses(both, split).to(dtype).expand(len(both), 1, -1, -1)
    sums, *nodes = _form(both, grid, split).gram(both, vectors)
    return sums.flatten() * (grid.weight(1, both.shape[2]) / 2), *nodes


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
    definitions = (
        functools.partial(_hellinger if split else _gram, grid),
        functools.partial(_apply, grid),
    )
    if dispatch.uses_numba(clouds):
        kernel = functools.partial(fused_pass, grid=grid, split=split)
        return Form(kernel, *definitions, max_gram=_MAX_GRAM, max_apply=_MAX_APPLY)
    triton = dispatch.uses_triton(clouds)
    return DeviceForm(functools.partial(_on_device, grid, split > 0, triton), *definitions)


def _on_device(
    grid: Grid, hellinger: bool, triton: bool, clouds: Tensor, vectors: Tensor, pull: bool
) -> tuple[Tensor, ...]:
    options = grid, hellinger, pull
    plain = functools.partial(_in_torch, *options)
    if triton:
        return dispatch.run_triton("lattice._triton:integrate", options, plain, clouds, vectors)
    return plain(clouds, vectors)


def _in_torch(
    grid: Grid, hellinger: bool, pull: bool, clouds: Tensor, vectors: Tensor
) -> tuple[Tensor, ...]:
    """Compute a `DeviceForm.kernel` in plain torch.

    It allocates the most tiles that the points could touch, so that it never waits for the device.
    """
    (n_clouds, n_points, dim), m, parts = clouds.shape, vectors.shape[1], []
    clouds, vectors = clouds.repeat_interleave(m, 0), vectors.flatten(0, 1)[:, None]
    n_nodes = n_points * math.prod(grid.spans(dim)) * TILE**dim
    for rows in chunks(n_clouds * m, n_nodes, clouds.device):
        x, v = clouds[rows], vectors[rows]
        tiles = Tiles.under(x, grid, v.dtype, static=True)
        moments = v.reshape(-1, 2, 1, 1, 1) if hellinger else _moments(v)
        p, q = spread(x, tiles, moments).unbind(1)
        if hellinger:
            p, q = (p + FLOOR).sqrt(), (q + FLOOR).sqrt()
            integrand, slopes = (p - q).square(), ((p - q) / p, (q - p) / q)
        else:
            ratio = q / (p + FLOOR)
            integrand, slopes = q * ratio, (-ratio.square(), 2 * ratio)
        parts.append([tiles.by_cloud(integrand.sum(1).to(x.dtype))])
        if pull:
            higher = gather(x, tiles, torch.stack(slopes, 1), moments.shape[-1])
            d_v = torch.zeros_like(v) if hellinger else _first_order(higher[:, 1:], x)
            parts[-1] += force(x, moments, higher), d_v[:, 0]
    totals = (torch.cat(results).to(vectors.dtype) for results in zip(*parts, strict=True))
    return tuple(total.unflatten(0, (n_clouds, m)) for total in totals)


# The definitions. In a flattened cube of moments of order one, the entry 0 is a point's mass, and
# the entries 4, 2 and 1 are its velocity along the three axes.


def _moments(vectors: Tensor) -> Tensor:
    """Return the moments whose fields are the density p, and its rate q for each direction."""
    n_clouds, m, n_points, dim = vectors.shape
    moments = vectors.new_zeros((n_clouds, n_points, m + 1, 8))
    moments[:, :, 0, 0].fill_(1)
    for axis, component in enumerate(vectors.transpose(1, 2).unbind(3)):
        moments[:, :, 1:, 2 ** (dim - 1 - axis)] = component
    return moments.view(-1, m + 1, 2, 2, 2)


def _first_order(moments: Tensor, clouds: Tensor) -> Tensor:
    """Return the moments of degree one as directions ``(B, m, n, D)``."""
    n_clouds, n_points, dim = clouds.shape
    entries = moments[..., :2, :2, :2].reshape(n_clouds, n_points, -1, 8).transpose(1, 2).unbind(3)
    return torch.stack([entries[2 ** (dim - 1 - axis)] for axis in range(dim)], 3)


def _fields(grid: Grid, clouds: Tensor, vectors: Tensor) -> tuple[Tiles, Tensor, Tensor]:
    """Return the tiles, and on them each direction's ``q`` and ``q / p``."""
    tiles = Tiles.under(clouds, grid, vectors.dtype)
    field = spread(clouds, tiles, _moments(vectors))
    p, q = field[:, :1] + FLOOR, field[:, 1:]
    # Scaling both by a constant near p keeps the powers of p in derivatives within float32.
    scale = p.detach().reciprocal()
    return tiles, q, (q * scale) / (p * scale)


def _gram(grid: Grid, clouds: Tensor, vectors: Tensor) -> Tensor:
    """Return the sums of ``q_a q_b / p`` over the nodes."""
    tiles, q, ratios = _fields(grid, clouds, vectors)
    # Only the CPU brings several directions here, so TF32 never rounds the matrix product.
    products = (ratios * q).sum(2, keepdim=True) if q.shape[1] == 1 else ratios @ q.mT
    total = tiles.by_cloud(products.to(clouds.dtype))
    return ((total + total.mT) / 2).to(q.dtype)


def _apply(grid: Grid, clouds: Tensor, vectors: Tensor) -> Tensor:
    """Return ``H v``, which is ``q / p`` gathered with the first derivatives of each kernel."""
    tiles, _, ratios = _fields(grid, clouds, vectors)
    return _first_order(gather(clouds, tiles, ratios, 1), clouds)


def _hellinger(grid: Grid, both: Tensor, weights: Tensor) -> Tensor:
    """Return the sum of ``(sqrt p - sqrt q)^2`` over the nodes. `weights` are the `masses`."""
    tiles = Tiles.under(both, grid, weights.dtype)
    densities = spread(both, tiles, weights.reshape(-1, 2, 1, 1, 1))
    return tiles.by_cloud(squared_gap(*densities.unbind(1)).sum(1))[:, None, None]
