"""The mean and the covariance of many rows."""

from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold.ops.runtime import blocks, dispatch
from pointcloud_manifold.ops.runtime.eager import are_plain


def mean_and_covariance(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean ``(C,)`` and the biased covariance ``(C, C)`` of `rows` ``(N, C)``."""
    if are_plain(rows) and rows.numel() > blocks.CACHED:
        return _Blockwise.apply(rows)
    mean = rows.mean(dim=0)
    centred = rows - mean
    return mean, centred.T @ centred / len(rows)


class _Blockwise(torch.autograd.Function):
    """It keeps no centred copy of the rows, and its backward pass is one product and not two."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        mean, total = rows.mean(dim=0), rows.new_zeros((rows.shape[1], rows.shape[1]))
        for block in rows.split(max(1, blocks.CACHED // rows.shape[1])):
            centred = block - mean
            total.addmm_(centred.T, centred)
        ctx.save_for_backward(rows, mean)
        return mean, total / len(rows)

    @staticmethod
    def backward(ctx: Any, of_mean: Tensor, of_covariance: Tensor) -> Tensor:
        rows, mean = ctx.saved_tensors
        with dispatch.no_autocast():
            slopes = (of_covariance + of_covariance.T) / len(rows)
            return torch.addmm(of_mean / len(rows) - mean @ slopes, rows, slopes)
