"""A linear layer, a maximum over each point's neighbours and a leaky ReLU, in one pass."""

import torch
from torch import Tensor
from torch.nn import functional

from pointcloud_manifold.ops.layers import _neighbor_pooling_numba
from pointcloud_manifold.ops.neighbors.graph import flat_rows
from pointcloud_manifold.ops.runtime import dispatch, threads
from pointcloud_manifold.ops.runtime.chunks import chunks
from pointcloud_manifold.ops.runtime.operators import torch_op


def max_over_neighbors(
    features: Tensor, graph: Tensor, weight: Tensor, bias: Tensor, slope: float
) -> Tensor:
    """Return ``leaky_relu(max_j A x_j + B x_i + bias)`` over the neighbours j of each point i.

    Of equal neighbours, one takes the whole gradient. On other devices than the CPU there is only
    a first backward pass.

    Parameters
    ----------
    features : Tensor, shape (B, n, F)
    graph : Tensor of int32, shape (B, n, k)
        From :func:`~pointcloud_manifold.ops.neighbors.graph.knn_graph`.
    weight : Tensor, shape (2 C, F) or (C, F)
        The rows of A and then those of B, or A alone if B is zero.
    bias : Tensor, shape (C,)
    slope : float
        Not negative.

    Returns
    -------
    Tensor, shape (B, n, C)
    """
    dtype = torch.promote_types(weight.dtype, torch.float32)
    if dispatch.uses_numba(features):
        inputs = [x.to(dtype).contiguous() for x in (features, weight, bias)]
        return _pool(*inputs, graph, slope).to(weight.dtype)
    values, *centres = functional.linear(features, weight).split(len(bias), dim=-1)
    # embedding_bag needs no tensor of all edges. Its backward pass on CUDA has no bfloat16.
    pooled = functional.embedding_bag(flat_rows(graph), values.flatten(0, 1).to(dtype), mode="max")
    return functional.leaky_relu(sum(centres, pooled.to(values).view_as(values) + bias), slope)


def _by_definition(
    features: Tensor, weight: Tensor, bias: Tensor, graph: Tensor, slope: float
) -> Tensor:
    values, *centres = functional.linear(features, weight).split(len(bias), dim=-1)
    pooled = values.flatten(0, 1)[flat_rows(graph)].max(dim=1).values
    return functional.leaky_relu(sum(centres, pooled.view_as(values) + bias), slope)


def _groups(features: Tensor, weight: Tensor) -> list[slice]:
    """Return groups of whole clouds whose products with the weight fit the cache."""
    return chunks(len(features), features.shape[1] * len(weight), in_cache=True)


def _empty(features: Tensor, weight: Tensor, bias: Tensor, *_: object) -> Tensor:
    return features.new_empty((*features.shape[:2], len(bias)))


def _backward(
    gradient: Tensor,
    saved: tuple[Tensor, Tensor],
    features: Tensor,
    weight: Tensor,
    bias: Tensor,
    graph: Tensor,
    slope: float,
) -> tuple[Tensor | None, ...]:
    arrays = [x.detach().contiguous().numpy() for x in (gradient, *saved, graph)]
    groups, width = _groups(features, weight), len(bias)
    has_centres = len(weight) > width
    grad_features = torch.empty_like(features) if features.requires_grad else None
    # Each group has its own sums, so that the result does not depend on the order of the threads.
    grad_weight = weight.new_empty((len(groups), *weight.shape))
    grad_bias = weight.new_empty((len(groups), width))

    def task(index: int) -> None:
        clouds = groups[index]
        points = features[clouds].flatten(0, 1)
        grad_values, grad_centres = weight.new_empty((2, len(points), width))
        centres = points.new_empty(len(points), dtype=torch.int64)
        results = grad_values.numpy(), grad_centres.numpy(), centres.numpy()
        count = _neighbor_pooling_numba.unpool_neighbors(
            *(x[clouds] for x in arrays), slope, *results
        )
        centres, grad_centres = centres[:count], grad_centres[:count]
        torch.sum(grad_centres, dim=0, out=grad_bias[index])
        torch.mm(grad_values.T, points, out=grad_weight[index, :width])
        if has_centres:
            torch.mm(
                grad_centres.T, points.index_select(0, centres), out=grad_weight[index, width:]
            )
        if grad_features is not None:
            grad_points = grad_features[clouds].flatten(0, 1)
            torch.mm(grad_values, weight[:width], out=grad_points)
            if has_centres:
                grad_points.index_add_(0, centres, grad_centres @ weight[width:])

    threads.for_each(task, range(len(groups)), 2 * (features.shape[2] + 32) * gradient.numel())
    return grad_features, grad_weight.sum(dim=0), grad_bias.sum(dim=0)


@torch_op(_empty, backward=_backward, definition=_by_definition)
def _pool(
    features: Tensor, weight: Tensor, bias: Tensor, graph: Tensor, slope: float
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    out = _empty(features, weight, bias)
    slots = torch.empty_like(out, dtype=torch.uint8 if graph.shape[2] <= 256 else torch.int32)
    near, shift, result, winners = (x.detach().numpy() for x in (graph, bias, out, slots))

    def task(clouds: slice) -> None:
        terms = functional.linear(features[clouds], weight).numpy()
        _neighbor_pooling_numba.pool_neighbors(
            terms, near[clouds], shift, slope, result[clouds], winners[clouds]
        )

    multiplications = (features.shape[2] + 4 * graph.shape[2]) * out.numel()
    threads.for_each(task, _groups(features, weight), multiplications)
    return out, (out, slots)
