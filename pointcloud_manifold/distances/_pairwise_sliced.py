"""The sliced Wasserstein distances of all pairs."""

import itertools

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold._validation import RandomState, as_cloud
from pointcloud_manifold.distances._common import root
from pointcloud_manifold.distances._quantiles import (
    MAX_RESULT_SIZE,
    Quantiles,
    check_kept,
    halved_from,
    paired,
)
from pointcloud_manifold.distances.directions import directions_for
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.scaling import magnitude
from pointcloud_manifold.ops.runtime.transforms import opaque
from pointcloud_manifold.ops.transport.slicing import fewest_directions

#: The clouds along a tile's side, and the projections of them that are held at once: as a rule,
#: and at most.
_MAX_SIDE, _VALUES_AT_ONCE, _MAX_VALUES = 1024, 2**21, 2**23
#: If a cloud is close to this many, they are measured together and not one by one.
_CROWD = 8


@opaque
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
    a, b = _as_lists(a, b)
    directions = directions_for(a, n_projections, directions, random_state)
    size = a.shape[1] if a.shape[1] == b.shape[1] else a.shape[1] + b.shape[1]
    fewest = max(map(fewest_directions, (a, b)))
    side = max(1, min(_MAX_SIDE, _MAX_VALUES // (size * max(fewest, a.shape[2]))))
    of_a, of_b = ([slice(i, i + side) for i in range(0, len(x), side)] for x in (a, b))
    if dispatch.needs_gradient(a, b, directions):
        sorts = len(a) * len(of_b) + (0 if alone else len(b) * len(of_a))
        check_kept(sorts, size * len(directions))
    distances = a.new_empty((len(a), len(b)))
    for rows, columns in itertools.product(of_a, of_b):
        if alone and rows == columns:
            upper = _tile(a[rows], None, directions).triu(1)
            distances[rows, rows] = upper + upper.T
        elif not alone or rows.start < columns.start:
            distances[rows, columns] = tile = _tile(a[rows], b[columns], directions)
            if alone:
                distances[columns, rows] = tile.T
    return distances


def _tile(a: Tensor, other: Tensor | None, directions: Tensor) -> Tensor:
    """Return all distances from `a` to `other`; without it, those within `a` above the diagonal."""
    distances, close = _by_products(a, other, directions)
    b, close = (a, close.triu(1)) if other is None else (other, close)
    while (counts := close.sum(1)).max() >= _CROWD:
        first = counts.argmax(0, keepdim=True)
        columns = close[first[0]].nonzero()[:, 0]
        rows = torch.cat([first, close[:, columns].any(1).index_fill(0, first, 0).nonzero()[:, 0]])
        block = rows[:, None], columns
        again, still = _by_products(a[rows], b[columns], directions)
        distances = distances.index_put(block, again.where(close[block], distances[block]))
        close[block] &= still
    if len(pairs := close.nonzero()):
        chunks = pairs.split(max(1, _VALUES_AT_ONCE // (a[0].numel() + b[0].numel())))
        exact = torch.cat([paired(a[x[:, 0]], b[x[:, 1]], directions) for x in chunks])
        distances = distances.index_put(pairs.unbind(1), exact)
    return distances


def _by_products(a: Tensor, b: Tensor | None, directions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distances, and which have lost digits. All is taken relative to the first cloud.

    So its own distances lose none, and nor do those among clouds that are close to it.
    """
    dtype = dispatch.widest_float(a.device)
    centre = a.detach()[0].amin(0).to(dtype)
    sets = [halved_from(centre, x.to(dtype)) for x in (a, b) if x is not None]
    unit = torch.stack([magnitude(x).max() for x in sets]).max()
    sets = [x / unit for x in sets]
    quantiles, fewest = Quantiles(a.shape[1], sets[-1].shape[1], unit), fewest_directions(a)
    step = fewest * max(1, _VALUES_AT_ONCE // (fewest * quantiles.size * max(map(len, sets))))
    products = unit.new_zeros((len(a), len(sets[-1])))
    norms = [unit.new_zeros(len(x)) for x in sets]
    with dispatch.no_autocast():
        for some in directions.to(dtype).split(step):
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
    return (root(squares / (quantiles.total * len(directions))) * unit * 2).to(a.dtype), close


def _as_lists(a: Tensor | ArrayLike, b: Tensor | ArrayLike | None) -> tuple[Tensor, Tensor]:
    a = as_cloud(a, "a")
    b = a if b is None else as_cloud(b, "b")
    if a.ndim != 3 or b.ndim != 3 or a.shape[2] != b.shape[2] or a.device != b.device:
        raise ValueError(
            "a and b must have shapes (N, n, D) and (M, m, D) on one device, got "
            f"{tuple(a.shape)} on {a.device} and {tuple(b.shape)} on {b.device}"
        )
    if len(a) * len(b) > MAX_RESULT_SIZE:
        raise ValueError(
            f"a and b must make at most {MAX_RESULT_SIZE:,} pairs, got {len(a):,} by {len(b):,}"
        )
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)
