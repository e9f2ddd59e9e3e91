"""A linear layer and a maximum over each cloud's points, with gradient for the winners alone."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from pointcloud_manifold.ops.layers import _pooling_numba, _screening_numba
from pointcloud_manifold.ops.runtime import blocks, dispatch, threads

#: Screening pays for its rounding from these sizes on, and while a cloud's features stay cached.
_SCREENED_MIN_POINTS, _SCREENED_MIN_WIDTH, _SCREENED_MAX_SIZE = 128, 32, 2**21
#: Channels in one thread's job.
_SCREENED_CHANNELS = 1024
#: Points that are pooled in one go.
_MAX_POINTS = 4096


@dispatch.uncompiled
def max_over_points(parts: Sequence[Tensor], weight: Tensor) -> Tensor:
    """Return ``(cat(parts, dim=2) @ weight.T).amax(dim=1)``, holding few of the products at once.

    It has a first backward pass only. Of equal points, one takes the whole gradient.

    Parameters
    ----------
    parts : sequence of Tensor, shapes (B, n, F_i)
    weight : Tensor, shape (C, F), where F is the sum of the F_i

    Returns
    -------
    Tensor, shape (B, C)
    """
    if dispatch.uses_numba(weight):
        return _Fused.apply(*blocks.for_kernels(weight, *parts)).to(weight.dtype)
    features = _joined(parts)
    n_clouds, n_points, width = features.shape
    winners = features.new_empty((n_clouds, len(weight)), dtype=torch.int64)
    with torch.no_grad():
        for clouds, channels in blocks.blocks(n_clouds, len(weight), n_points, blocks.RESIDENT):
            winners[clouds, channels] = (features[clouds] @ weight[channels].T).argmax(dim=1)
    return (features.gather(1, winners.unsqueeze(2).expand(-1, -1, width)) * weight).sum(dim=2)


def winning_rows(scores: Tensor) -> Tensor:
    """Return ``scores.argmax(dim=1)`` for `scores` ``(B, n, C)``."""
    # Pooling a channels-last image is vectorized across channels, and argmax is not.
    image = scores.unsqueeze(2).permute(0, 3, 1, 2)
    _, rows = torch.nn.functional.max_pool2d(image, (scores.shape[1], 1), return_indices=True)
    return rows.flatten(1)


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=-1)


def _worth_screening(n_points: int, weight: Tensor) -> bool:
    """Whether 16-bit integers beat BLAS here: not where it has wider registers than they do."""
    width = weight.shape[1]
    return (
        torch.backends.cpu.get_cpu_capability() == "AVX2"
        and weight.dtype == torch.float32
        and width >= _SCREENED_MIN_WIDTH
        and _SCREENED_MIN_POINTS <= n_points <= _SCREENED_MAX_SIZE // width
    )


def _by_screening(
    parts: Sequence[Tensor], weight: Tensor, best: np.ndarray, winners: np.ndarray
) -> bool:
    """Fill `best` and `winners`, or return False if the numbers cannot be rounded."""
    if not weight.sum().isfinite():
        return False
    rows = weight.detach().numpy()
    starts = range(0, len(rows), _SCREENED_CHANNELS)
    runs = [slice(start, start + _SCREENED_CHANNELS) for start in starts]
    rounded = [_screening_numba.round_weights(rows[run]) for run in runs]
    done = np.zeros((len(best), len(runs)), bool)

    def task(index: int) -> None:
        cloud, i = divmod(index, len(runs))
        points = _joined([part[cloud] for part in parts]).detach().numpy()
        done[cloud, i] = _screening_numba.pool_screened(
            points, rows[runs[i]], rounded[i], best[cloud, runs[i]], winners[cloud, runs[i]]
        )

    blocks.for_each(task, done.size, len(best) * parts[0].shape[1] * weight.numel())
    return bool(done.all())


def _by_products(
    parts: Sequence[Tensor], weight: Tensor, best: np.ndarray, winners: np.ndarray
) -> None:
    n_clouds, n_points, _ = parts[0].shape
    pieces = blocks.blocks(n_clouds, len(weight), n_points, 2 * blocks.CACHED)

    def task(index: int) -> None:
        clouds, channels = block = pieces[index]
        scores = _joined([part[clouds] for part in parts]) @ weight[channels].T
        _pooling_numba.pool_points(scores.numpy(), best[block], winners[block])

    blocks.for_each(task, len(pieces), n_clouds * n_points * weight.numel())


def _maxima(parts: Sequence[Tensor], weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maxima ``(B, C)`` and their rows. Large clouds are halved, to stay cached."""
    n_clouds, n_points, _ = parts[0].shape
    if n_points > _MAX_POINTS:
        half = n_points // 2
        (best, winners), (other, rows) = (
            _maxima([part[:, side] for part in parts], weight)
            for side in (slice(half), slice(half, None))
        )
        return best.maximum(other), torch.where(other > best, rows + half, winners)
    best = weight.new_empty((n_clouds, len(weight)))
    winners = torch.empty_like(best, dtype=torch.int32)
    arguments = parts, weight, best.numpy(), winners.numpy()
    if not (_worth_screening(n_points, weight) and _by_screening(*arguments)):
        _by_products(*arguments)
    return best, winners


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, *parts: Tensor) -> Tensor:
        best, winners = _maxima(parts, weight)
        ctx.save_for_backward(winners, weight, *parts)
        return best

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        winners, weight, *parts = ctx.saved_tensors
        weights = weight.split([part.shape[2] for part in parts], dim=1)
        arrays = gradient.contiguous().numpy(), winners.numpy()
        of_weight = torch.cat([_of_weight(*arrays, part) for part in parts], dim=1)
        of_parts = [
            _of_features(*arrays, columns.contiguous(), part) if needed else None
            for columns, part, needed in zip(weights, parts, ctx.needs_input_grad[1:], strict=True)
        ]
        return of_weight, *of_parts


def _of_weight(gradient: np.ndarray, winners: np.ndarray, features: Tensor) -> Tensor:
    out = features.new_zeros((gradient.shape[1], features.shape[2]))
    source, target = features.detach().numpy(), out.numpy()

    def task(start: int, stop: int) -> None:
        _pooling_numba.gather_from_winners(gradient, winners, source, start, target[start:stop])

    threads.parallel_for(task, len(out), seconds=2e-10 * len(gradient) * out.numel())
    return out


def _of_features(
    gradient: np.ndarray, winners: np.ndarray, weight: Tensor, features: Tensor
) -> Tensor:
    out = torch.zeros_like(features)
    source, target = weight.detach().numpy(), out.numpy()

    def task(start: int, stop: int) -> None:
        clouds = slice(start, stop)
        _pooling_numba.spread_to_winners(gradient[clouds], winners[clouds], source, target[clouds])

    threads.parallel_for(task, len(out), seconds=2e-10 * len(gradient) * weight.numel())
    return out
