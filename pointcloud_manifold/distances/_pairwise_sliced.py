"""The sliced Wasserstein distances of all pairs."""

import itertools

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import RandomState
from pointcloud_manifold.distances._common import root
from pointcloud_manifold.distances.directions import directions_for
from pointcloud_manifold.distances.sliced import Quantiles, check_kept, paired
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunk_size
from pointcloud_manifold.ops.runtime.inputs import as_input_cloud
from pointcloud_manifold.ops.runtime.operators import torch_op
from pointcloud_manifold.ops.runtime.scaling import magnitude
from pointcloud_manifold.ops.transport.slicing import fewest_directions

#: The most clouds along a side of a tile of the matrix.
_MAX_SIDE = 1024
#: A cloud that is close to this many others is measured again by a product, not pair by pair.
_MIN_CLUSTER = 8


def pairwise_sliced_wasserstein(
    a: Tensor | ArrayLike,
    b: Tensor | ArrayLike | None = None,
    n_projections: int = 300,
    *,
    directions: Tensor | ArrayLike | None = None,
    random_state: RandomState = 0,
) -> Tensor:
    """Return :func:`sliced_wasserstein` between each cloud of `a` and each cloud of `b`.

    The pairs are products of the clouds' sorted projections in float64, a tile of the matrix at a
    time. Pairs so close that a product would lose their digits are measured again. Without
    gradient, this takes less than a gigabyte beside the clouds and the result. A gradient
    keeps every tile's sorted projections, at most 2**31 in all.

    Parameters
    ----------
    a : array-like, shape (N, n, D)
    b : array-like, shape (M, m, D), optional
        By default `a`. N M may be at most 2**31.
    n_projections, directions, random_state
        As for :func:`sliced_wasserstein`.

    Returns
    -------
    Tensor, shape (N, M)
        Without `b` it is symmetric, with a zero diagonal.

    Examples
    --------
    >>> import numpy as np
    >>> from pointcloud_manifold.distances import pairwise_sliced_wasserstein
    >>> square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    >>> pairwise_sliced_wasserstein([square, square + 1, square + 3]).round(decimals=6).tolist()
    [[0.0, 1.0, 3.0], [1.0, 0.0, 2.0], [3.0, 2.0, 0.0]]
    """
    alone = b is None
    a = as_input_cloud(a, "a")
    b = a if b is None else as_input_cloud(b, "b")
    if a.ndim != 3 or b.ndim != 3 or a.shape[2] != b.shape[2] or a.device != b.device:
        raise ValueError(
            "a and b must have shapes (N, n, D) and (M, m, D) on one device, got "
            f"{tuple(a.shape)} on {a.device} and {tuple(b.shape)} on {b.device}"
        )
    check_size(len(a) * len(b), "pairs of clouds")
    a, b = (x.to(torch.promote_types(a.dtype, b.dtype)) for x in (a, b))
    return _all_pairs(a, b, directions_for(a, n_projections, directions, random_state), alone)


@torch_op(lambda a, b, *_: a.new_empty(len(a), len(b)))
def _all_pairs(a: Tensor, b: Tensor, directions: Tensor, alone: bool) -> Tensor:
    """Return the matrix of distances. If `alone`, `b` is `a`, and half of it is computed."""
    size = a.shape[1] if a.shape[1] == b.shape[1] else a.shape[1] + b.shape[1]
    fewest = max(*map(fewest_directions, (a, b)), a.shape[2])
    # Every tile sorts its clouds again, so tiles are larger than an ordinary chunk.
    side = min(_MAX_SIDE, 2 * chunk_size(size * fewest))
    of_a, of_b = ([slice(i, i + side) for i in range(0, len(x), side)] for x in (a, b))
    if dispatch.needs_gradient(a, b, directions):
        sorts = len(a) * len(of_b) + (0 if alone else len(b) * len(of_a))
        check_kept(sorts * size * len(directions))
    distances = a.new_empty((len(a), len(b)))
    tiles = [(x, y) for x, y in itertools.product(of_a, of_b) if not alone or x.start <= y.start]
    with progress("Comparing clouds", len(tiles)) as bar:
        for rows, columns in bar.each(tiles):
            if alone and rows == columns:
                upper = _tile(a[rows], None, directions).triu(1)
                distances[rows, rows] = upper + upper.T
            else:
                distances[rows, columns] = tile = _tile(a[rows], b[columns], directions)
                if alone:
                    distances[columns, rows] = tile.T
    return distances


def _tile(a: Tensor, other: Tensor | None, directions: Tensor) -> Tensor:
    """Return all distances from `a` to `other`; without it, those within `a` above the diagonal."""
    distances, close = _by_products(a, other, directions)
    b, close = (a, close.triu(1)) if other is None else (other, close)
    # Products relative to one member of a cluster keep the digits of the distances within it.
    while (counts := close.sum(1)).max() >= _MIN_CLUSTER:
        first = counts.argmax(0, keepdim=True)
        columns = close[first[0]].nonzero()[:, 0]
        rows = torch.cat([first, close[:, columns].any(1).index_fill(0, first, 0).nonzero()[:, 0]])
        block = rows[:, None], columns
        again, still = _by_products(a[rows], b[columns], directions)
        distances = distances.index_put(block, again.where(close[block], distances[block]))
        close[block] &= still
    if len(pairs := close.nonzero()):
        chunks = pairs.split(chunk_size(2 * (a[0].numel() + b[0].numel())))
        exact = torch.cat([paired(a[x[:, 0]], b[x[:, 1]], directions) for x in chunks])
        distances = distances.index_put(pairs.unbind(1), exact)
    return distances


def _by_products(a: Tensor, b: Tensor | None, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distances by ``|x|^2 + |y|^2 - 2 x.y``, and which lost digits to cancellation.

    The features x and y are taken relative to those of the first cloud. So its own distances lose
    no digits, and nor do those among clouds that are close to it.
    """
    dtype = dispatch.widest_float(a.device)
    centre = a.detach()[0].amin(0).to(dtype)
    sets = [x.to(dtype) - centre for x in (a, b) if x is not None]
    unit = torch.stack([magnitude(x).max() for x in sets]).max()
    sets = [x / unit for x in sets]
    quantiles, fewest = Quantiles(a.shape[1], sets[-1].shape[1], unit), fewest_directions(a)
    step = fewest * chunk_size(2 * fewest * quantiles.size * max(map(len, sets)))
    products = unit.new_zeros((len(a), len(sets[-1])))
    norms = [unit.new_zeros(len(x)) for x in sets]
    with dispatch.no_autocast(), progress("Comparing clouds", len(directions)) as bar:
        for some in bar.each(directions.to(dtype).split(step), len):
            features = [quantiles.of(x, some).flatten(1) for x in sets]
            features = [x - features[0][0].detach() for x in features]
            products.addmm_(features[0], features[-1].T)
            norms = [
                t + torch.einsum("ij,ij->i", x, x) for t, x in zip(norms, features, strict=True)
            ]
    sizes = norms[0][:, None] + norms[-1]
    squares = torch.add(sizes, products, alpha=-2)
    close = squares < 1e9 * torch.finfo(dtype).eps * sizes
    close[0] = False
    return (root(squares / (quantiles.total * len(directions))) * unit).to(a.dtype), close
