"""A linear layer followed by the maximum over each cloud's points.

Only the point that attains a channel's maximum, its *winner*, gets a gradient. So the backward
pass does not grow with the number of points, and the layer's outputs need not be stored.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pointcloud_manifold.ops.layers import _screening_numba
from pointcloud_manifold.ops.runtime import dispatch, threads
from pointcloud_manifold.ops.runtime.chunks import blocks
from pointcloud_manifold.ops.runtime.operators import torch_op

#: Screening is quicker than BLAS from this many points and input features on.
_SCREENED_MIN_POINTS, _SCREENED_MIN_WIDTH = 128, 32
#: It also needs a cloud's features to fit the cache.
_SCREENED_MAX_SIZE = 2**21
#: Channels in one thread's job.
_SCREENED_CHANNELS = 1024
#: Larger clouds are pooled in halves, so that their features fit the cache.
_MAX_POINTS = 4096


def max_over_points(parts: Sequence[Tensor], weight: Tensor) -> Tensor:
    """Return ``(cat(parts, dim=2) @ weight.T).amax(dim=1)``, holding few of the products at once.

    Of equal points, one takes the whole gradient.

    Parameters
    ----------
    parts : sequence of Tensor, shapes (B, n, F_i)
    weight : Tensor, shape (C, F), where F is the sum of the F_i

    Returns
    -------
    Tensor, shape (B, C)
    """
    if not dispatch.uses_numba(weight):
        return _in_torch(weight, *parts)
    dtype = torch.promote_types(weight.dtype, torch.float32)
    return _pool(*(x.to(dtype).contiguous() for x in (weight, *parts))).to(weight.dtype)


def _in_torch(weight: Tensor, *parts: Tensor) -> Tensor:
    """Find the winners without gradient, and then apply the layer to them alone."""
    features = _joined(parts)
    n_clouds, n_points, width = features.shape
    winners = features.new_empty((n_clouds, len(weight)), dtype=torch.int64)
    with torch.no_grad():
        for clouds, channels in blocks(n_clouds, len(weight), n_points, weight.device):
            winners[clouds, channels] = (features[clouds] @ weight[channels].T).argmax(dim=1)
    return (features.gather(1, winners.unsqueeze(2).expand(-1, -1, width)) * weight).sum(dim=2)


def max_over_rows(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return ``scores.max(dim=1)`` for `scores` ``(B, n, C)``: the maxima and their rows."""
    # Pooling a channels-last image is vectorized across channels, and max is not.
    image = scores.unsqueeze(2).permute(0, 3, 1, 2)
    best, rows = functional.max_pool2d(image, (scores.shape[1], 1), return_indices=True)
    return best.flatten(1), rows.flatten(1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=-1)


def _worth_screening(n_points: int, weight: Tensor) -> bool:
    """Whether `_screening_numba` is quicker than BLAS. With AVX-512 it is not."""
    width = weight.shape[1]
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX2"
        and weight.dtype == torch.float32
        and width >= _SCREENED_MIN_WIDTH
        and _SCREENED_MIN_POINTS <= n_points <= _SCREENED_MAX_SIZE // width
    )


def _by_screening(parts: Sequence[Tensor], weight: Tensor, best: Tensor, winners: Tensor) -> bool:
    """Fill `best` and `winners`, or return False if the numbers cannot be rounded."""
    if not weight.sum().isfinite():
        return False
    rows = weight.detach().numpy()
    runs = [slice(i, i + _SCREENED_CHANNELS) for i in range(0, len(rows), _SCREENED_CHANNELS)]
    rounded = [_screening_numba.round_weights(rows[run]) for run in runs]
    done = np.zeros((len(best), len(runs)), bool)

    def task(index: int) -> None:
        cloud, i = divmod(index, len(runs))
        points = _joined([part[cloud] for part in parts]).detach().numpy()
        results = (x[cloud, runs[i]].numpy() for x in (best, winners))
        done[cloud, i] = _screening_numba.pool_screened(points, rows[runs[i]], rounded[i], *results)

    threads.for_each(task, range(done.size), len(best) * parts[0].shape[1] * weight.numel())
    return bool(done.all())


def _maxima(parts: Sequence[Tensor], weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maxima ``(B, C)`` and the rows of their winners."""
    n_clouds, n_points, _ = parts[0].shape
    if n_points > _MAX_POINTS:
        half = n_points // 2
        best, winners = _maxima([part[:, :half] for part in parts], weight)
        other, rows = _maxima([part[:, half:] for part in parts], weight)
        return best.maximum(other), torch.where(other > best, rows + half, winners)
    best = _empty(weight, *parts)
    winners = torch.empty_like(best, dtype=torch.int64)

    def by_products(block: tuple[slice, slice]) -> None:
        clouds, channels = block
        scores = _joined([part[clouds] for part in parts]) @ weight[channels].T
        best[block], winners[block] = max_over_rows(scores)

    if not (_worth_screening(n_points, weight) and _by_screening(parts, weight, best, winners)):
        # Blocks of twice the usual size pay here, since each one joins the parts again.
        pieces = blocks(n_clouds, len(weight), n_points // 2)
        threads.for_each(by_products, pieces, n_clouds * n_points * weight.numel())
    return best, winners


def _empty(weight: Tensor, *parts: Tensor) -> Tensor:
    return weight.new_empty((len(parts[0]), len(weight)))


def _backward(
    gradient: Tensor, saved: tuple[Tensor], weight: Tensor, *parts: Tensor
) -> tuple[Tensor | None, ...]:
    """Return both gradients as weighted sums of rows, which is what `embedding_bag` computes."""
    (n_clouds, n_points, _), n_channels = parts[0].shape, len(weight)
    rows = saved[0] + n_points * torch.arange(n_clouds)[:, None]  # among the points of all clouds
    # A channel's weights get the features of its winner in each cloud.
    starts = n_clouds * torch.arange(n_channels)
    grad_weight = [
        _sum_rows(part.flatten(0, 1), rows.T.flatten(), gradient.T.flatten(), starts)
        for part in parts
    ]
    # A point's features get the weights of the channels that it has won.
    rows, order = rows.flatten().sort(stable=True)
    starts = torch.searchsorted(rows, torch.arange(n_clouds * n_points))
    won = order % n_channels, gradient.flatten()[order], starts
    weights = weight.split([part.shape[2] for part in parts], dim=1)
    grad_parts = [
        _sum_rows(columns.contiguous(), *won).view_as(part) if part.requires_grad else None
        for columns, part in zip(weights, parts, strict=True)
    ]
    return torch.cat(grad_weight, dim=1), *grad_parts


def _sum_rows(table: Tensor, rows: Tensor, factors: Tensor, starts: Tensor) -> Tensor:
    """Return the sums of ``factors * table[rows]`` over runs that begin at `starts`."""
    return functional.embedding_bag(
        rows, table.detach(), starts, mode="sum", per_sample_weights=factors
    )


@torch_op(_empty, backward=_backward, definition=_in_torch)
def _pool(weight: Tensor, *parts: Tensor) -> tuple[Tensor, tuple[Tensor]]:
    best, winners = _maxima(parts, weight)
    return best, (winners,)
