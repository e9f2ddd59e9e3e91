"""A linear layer, a maximum over each point's neighbours and a leaky ReLU, in one pass."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from pointcloud_manifold.ops.layers import _pooling_numba
from pointcloud_manifold.ops.neighbors.graph import flat_rows
from pointcloud_manifold.ops.runtime import blocks, dispatch


@dispatch.uncompiled
def max_over_neighbors(
    features: Tensor, graph: Tensor, weight: Tensor, bias: Tensor, slope: float
) -> Tensor:
    """Return ``leaky_relu(max_j A x_j + B x_i + bias)`` over the neighbours j of each point i.

    It has a first backward pass only. Of equal neighbours, one takes the whole gradient.

    Parameters
    ----------
    features : Tensor, shape (B, n, F)
    graph : Tensor of int32, shape (B, n, k)
        From :func:`~pointcloud_manifold.ops.neighbors.graph.knn_graph`.
    weight : Tensor, shape (2 C, F) or (C, F)
        A above B, or A alone if B is zero.
    bias : Tensor, shape (C,)
    slope : float
        Not negative.

    Returns
    -------
    Tensor, shape (B, n, C)
    """
    if dispatch.uses_numba(features):
        inputs = blocks.for_kernels(weight, bias, features)
        return _Fused.apply(graph, slope, *inputs).to(weight.dtype)
    values, *centres = functional.linear(features, weight).split(len(bias), dim=-1)
    # CUDA's backward pass of this maximum has no bfloat16.
    table = blocks.widened(values.flatten(0, 1))
    pooled = functional.embedding_bag(flat_rows(graph), table, mode="max").to(values.dtype)
    return functional.leaky_relu(sum(centres, pooled.view(values.shape) + bias), slope)


def _groups(features: Tensor, weight: Tensor) -> list[slice]:
    """Return runs of whole clouds, whose products with the weight stay in the cache."""
    row_size = features.shape[1] * len(weight)
    return [clouds for clouds, _ in blocks.blocks(len(features), 1, row_size, blocks.CACHED)]


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, graph: Tensor, slope: float, weight: Tensor, bias: Tensor, features: Tensor
    ) -> Tensor:
        out = features.new_empty((*features.shape[:2], len(bias)))
        slots = torch.empty_like(out, dtype=torch.uint8 if graph.shape[2] <= 256 else torch.int32)
        near, shift, result, winners = (x.detach().numpy() for x in (graph, bias, out, slots))
        groups = _groups(features, weight)

        def task(index: int) -> None:
            clouds = groups[index]
            terms = functional.linear(features[clouds], weight).numpy()
            _pooling_numba.pool_neighbors(
                terms, near[clouds], shift, slope, result[clouds], winners[clouds]
            )

        blocks.for_each(task, len(groups), (features.shape[2] + 4 * graph.shape[2]) * out.numel())
        ctx.save_for_backward(features, weight, out, graph, slots)
        ctx.slope = slope
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, *saved = ctx.saved_tensors
        arrays = [x.detach().contiguous().numpy() for x in (gradient, *saved)]
        groups, width = _groups(features, weight), gradient.shape[2]
        has_centres = len(weight) > width
        of_features = torch.empty_like(features) if ctx.needs_input_grad[4] else None
        # A sum for each group, so that the result does not depend on the threads' order.
        of_weight = weight.new_empty((len(groups), *weight.shape))
        of_bias = weight.new_empty((len(groups), width))

        def task(index: int) -> None:
            clouds = groups[index]
            points = features[clouds].flatten(0, 1)
            of_values, of_centres = weight.new_empty((2, len(points), width))
            centres = torch.empty_like(points[:, 0], dtype=torch.int64)
            results = of_values.numpy(), of_centres.numpy(), centres.numpy()
            count = _pooling_numba.unpool_neighbors(
                *(x[clouds] for x in arrays), ctx.slope, *results
            )
            centres, of_centres = centres[:count], of_centres[:count]
            torch.sum(of_centres, dim=0, out=of_bias[index])
            torch.mm(of_values.T, points, out=of_weight[index, :width])
            if has_centres:
                torch.mm(
                    of_centres.T, points.index_select(0, centres), out=of_weight[index, width:]
                )
            if of_features is not None:
                of_points = of_features[clouds].flatten(0, 1)
                torch.mm(of_values, weight[:width], out=of_points)
                if has_centres:
                    of_points.index_add_(0, centres, of_centres @ weight[width:])

        blocks.for_each(task, len(groups), 2 * (features.shape[2] + 32) * gradient.numel())
        return None, None, of_weight.sum(dim=0), of_bias.sum(dim=0), of_features
