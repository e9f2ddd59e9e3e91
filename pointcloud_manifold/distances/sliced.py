"""The sliced Wasserstein distance: of pairs, and as Euclidean features."""

import math

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import RandomState, flatten_batches
from pointcloud_manifold.distances._common import as_pairs, root
from pointcloud_manifold.distances.directions import directions_for
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.inputs import as_input_cloud, constant_on
from pointcloud_manifold.ops.runtime.operators import torch_op
from pointcloud_manifold.ops.runtime.scaling import magnitude
from pointcloud_manifold.ops.transport.slicing import block_size, sorted_projections

#: A block of work takes whole multiples of this many directions, which fill the sorting kernel.
_DIRECTIONS_STEP = 16


def sliced_wasserstein(
    a: Tensor | ArrayLike,
    b: Tensor | ArrayLike,
    n_projections: int = 300,
    *,
    directions: Tensor | ArrayLike | None = None,
    random_state: RandomState = 0,
) -> Tensor:
    r"""Return the sliced Wasserstein distance :math:`SW_2`, not its square.

    .. math:: SW_2^2 = \frac1L \sum_{l=1}^L \int_0^1 (A_l(q) - B_l(q))^2 \, dq,

    where :math:`A_l` and :math:`B_l` are the quantile functions of the two clouds' projections on
    direction l. Each cloud has mass one, shared equally among its points. The integral is exact.

    Parameters
    ----------
    a : array-like, shape (..., n, D)
    b : array-like, shape (..., m, D)
        Clouds. Their batch axes broadcast.
    n_projections : int, default=300
        The number L of :func:`slicing_directions`, which all pairs share.
    directions : array-like, shape (L, D), optional
        In place of those. They are scaled to length one.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=0
        By default every call has the same directions. In a loss, pass a generator. In a compiled
        graph or a CUDA graph, which cannot hold one, pass `directions` that ``torch.randn`` draws
        on the clouds' device.

    Returns
    -------
    Tensor, shape (...)
        In units of length, with the inputs' device and wider dtype. Derivatives are exact away
        from ties, and zero where the distance is. They keep all ``L (n + m)`` projections of each
        pair, at most 2**31 in all; without gradient, memory is linear in ``n + m``.

    References
    ----------
    Rabin, Peyré, Delon and Bernot, "Wasserstein Barycenter and Its Application to Texture Mixing".

    Examples
    --------
    A shift by v has the distance :math:`|v| / \sqrt{D}`:

    >>> from pointcloud_manifold.distances import sliced_wasserstein
    >>> round(float(sliced_wasserstein([[0, 0], [5, 0]], [[6, 1], [1, 1]])), 6)
    1.0
    """
    batch, a, b = as_pairs(a, b)
    directions = directions_for(a, n_projections, directions, random_state)
    if dispatch.needs_gradient(a, b, directions):
        check_kept(len(a) * (a.shape[1] + b.shape[1]) * len(directions))
    return paired(a, b, directions).reshape(batch)


def sliced_features(
    clouds: Tensor | ArrayLike,
    n_projections: int = 300,
    *,
    directions: Tensor | ArrayLike | None = None,
    random_state: RandomState = 0,
) -> Tensor:
    r"""Return vectors whose Euclidean distance is :func:`sliced_wasserstein` of their clouds.

    They are the sorted projections, divided by :math:`\sqrt{n L}`. Compare only those of clouds
    of one size, on the same directions.

    Parameters
    ----------
    clouds : array-like, shape (..., n, D)
    n_projections, directions, random_state
        As for :func:`sliced_wasserstein`.

    Returns
    -------
    Tensor, shape (..., n L)
        Of at most 2**31 numbers.

    Examples
    --------
    >>> from pointcloud_manifold.distances import sliced_features
    >>> a, b = sliced_features([[[0, 0], [5, 0]], [[6, 1], [1, 1]]], 10)
    >>> len(a), round(float((a - b).norm()), 6)
    (20, 1.0)
    """
    batch, (clouds,) = flatten_batches(clouds=(as_input_cloud(clouds, "clouds"), 2))
    directions = directions_for(clouds, n_projections, directions, random_state)
    features = quantile_features(clouds, directions)
    return features.reshape(*batch, features.shape[1])


def quantile_features(clouds: Tensor, directions: Tensor) -> Tensor:
    """Return :func:`sliced_features` of clouds ``(B, n, D)`` on unit directions."""
    width = clouds.shape[1] * len(directions)
    check_kept(len(clouds) * width)
    return sorted_projections(clouds, directions / math.sqrt(width)).flatten(1)


def check_kept(count: int) -> None:
    """Refuse to keep too many sorted projections."""
    what = "sorted projections to keep, as features or for a gradient"
    check_size(count, what, advice="lower n_projections, or take fewer clouds at a time")


class Quantiles:
    """The intervals on which the quantile functions of n and of m points are both constant."""

    def __init__(self, n: int, m: int, like: Tensor) -> None:
        #: The number of intervals, and their total length in the units of the weights.
        self.size, self.total = n, n
        self._rows: dict[int, Tensor] = {}
        if n != m:
            # In units of 1 / (n m), all steps of both quantile functions lie at whole numbers.
            starts = np.union1d(np.arange(n) * m, np.arange(m) * n)
            self.size, self.total = len(starts), n * m
            self._rows = {
                k: constant_on(torch.from_numpy(starts // (n * m // k)), like.device)
                for k in (n, m)
            }
            weights = torch.from_numpy(np.diff(starts, append=n * m) ** 0.5)
            self._weights = constant_on(weights.to(like.dtype), like.device)

    def of(self, clouds: Tensor, directions: Tensor) -> Tensor:
        """Return the quantiles ``(B, size, L)``, each times the root of its interval's length."""
        values = sorted_projections(clouds, directions)
        if not self._rows:
            return values
        return values.index_select(1, self._rows[clouds.shape[1]]) * self._weights[:, None]


@torch_op(lambda a, *_: a.new_empty(len(a)))
def paired(a: Tensor, b: Tensor, directions: Tensor) -> Tensor:
    """Return the distances ``(B,)`` of clouds ``(B, n, D)`` and ``(B, m, D)``, on unit vectors."""
    # Far from the origin, projections would round away the gaps.
    corner = torch.minimum(*(x.detach().amin(1, keepdim=True) for x in (a, b)))
    a, b = a - corner, b - corner
    unit = torch.maximum(magnitude(a), magnitude(b))
    quantiles, sums = Quantiles(a.shape[1], b.shape[1], a), []
    # A block holds `n_sorts` pairs of a cloud and a direction. It takes 64 directions if they fit,
    # and more if the whole batch fits with them.
    n_sorts = block_size(a) // quantiles.size
    width = min(n_sorts, max(64, n_sorts // max(1, len(a))))
    width = max(1, width // _DIRECTIONS_STEP) * _DIRECTIONS_STEP
    step = max(1, n_sorts // width)
    pieces = list(zip((a / unit).split(step), (b / unit).split(step), strict=True))
    with progress("Comparing clouds", len(pieces)) as bar:
        for x, y in bar.each(pieces):
            gaps = (quantiles.of(x, u) - quantiles.of(y, u) for u in directions.split(width))
            sums.append(torch.stack([(gap * gap).sum((1, 2)) for gap in gaps]).sum(0))
    return root(torch.cat(sums) / (quantiles.total * len(directions))) * unit.flatten()
