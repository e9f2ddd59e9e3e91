"""FoldingNet's graph encoder and folding decoder."""

import itertools
import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor, nn

from pointcloud_manifold._limits import MAX_POINTS
from pointcloud_manifold._validation import check_count
from pointcloud_manifold.nn.networks.layers import (
    as_codes,
    check_widths,
    flat_clouds,
    he_linear,
    head_layers,
    hidden_layers,
    linear,
)
from pointcloud_manifold.nn.networks.stock import is_stock
from pointcloud_manifold.ops.layers.folding import can_fold, fold_along
from pointcloud_manifold.ops.layers.neighbor_pooling import max_over_neighbors
from pointcloud_manifold.ops.layers.pooling import max_over_points
from pointcloud_manifold.ops.neighbors.graph import flat_rows, knn_graph

#: The grid extends this far on either side of the origin.
_GRID_HALF_WIDTH = 0.3


class FoldingNetEncoder(nn.Module):
    r"""Map clouds ``(..., n, ambient_dim)`` to codes ``(..., latent_dim)``, for any n.

    Each point and the covariance matrix of its k nearest points pass through a ReLU network.
    Graph layers :math:`y_i = W \operatorname{ReLU}(\max_{j \in N(i)} x_j) + b` follow, on the same
    neighbours. Their maximum over the points passes through a second ReLU network.

    Parameters
    ----------
    latent_dim : int
    ambient_dim : int, default=3
    k : int, default=16
        Neighbours of a point, itself included. A cloud of fewer points uses them all.
    point_widths : sequence of int, default=(64, 64, 64)
        Of the layers of the first network.
    graph_widths : sequence of int, default=(128, 1024)
        Of the graph layers. The last is the number of pooled channels.
    head_widths : sequence of int, default=(512,)
        Of the hidden layers of the second network.
    dtype : torch.dtype, default=torch.float32
        Of the weights, whatever torch's default dtype is.
    generator : torch.Generator, optional
        Draws the initial weights. By default torch's own does, as for any torch layer.

    References
    ----------
    Yang, Feng, Shen and Tian, "FoldingNet: Point Cloud Auto-encoder via Deep Grid Deformation".

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import FoldingNetEncoder
    >>> FoldingNetEncoder(32)(torch.rand(4, 50, 3)).shape
    torch.Size([4, 32])
    """

    def __init__(
        self,
        latent_dim: int,
        ambient_dim: int = 3,
        *,
        k: int = 16,
        point_widths: Sequence[int] = (64, 64, 64),
        graph_widths: Sequence[int] = (128, 1024),
        head_widths: Sequence[int] = (512,),
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.latent_dim = check_count(latent_dim, "latent_dim")
        self.ambient_dim = check_count(ambient_dim, "ambient_dim")
        self.k = check_count(k, "k")
        sizes = [self.ambient_dim + self.ambient_dim**2]
        sizes += check_widths(point_widths, "point_widths", allow_empty=False)
        graph_sizes = [sizes[-1], *check_widths(graph_widths, "graph_widths", allow_empty=False)]
        head_sizes = [graph_sizes[-1], *check_widths(head_widths, "head_widths")]
        self.pointwise, self.graph = (
            nn.ModuleList(he_linear(*pair, dtype, generator) for pair in itertools.pairwise(each))
            for each in (sizes, graph_sizes)
        )
        self.head = head_layers([*head_sizes, self.latent_dim], dtype, generator, slope=0.0)

    def forward(self, clouds: Tensor) -> Tensor:
        """Encode `clouds`."""
        flat = flat_clouds(clouds, self.ambient_dim, self)
        graph = knn_graph(flat, self.k)
        features = torch.cat([flat, _local_covariances(flat, graph)], dim=-1)
        *hidden, last = cast(list[nn.Linear], [*self.pointwise, *self.graph])
        for index, layer in enumerate(hidden, start=1):
            if index < len(self.pointwise):
                features = layer(features.flatten(0, 1)).relu_().unflatten(0, flat.shape[:2])
            else:  # The next graph layer's maximum and ReLU are applied at once.
                features = max_over_neighbors(features, graph, layer.weight, layer.bias, 0.0)
        pooled = max_over_points([features], last.weight) + last.bias
        return self.head(pooled).reshape(*clouds.shape[:-2], self.latent_dim)


def _local_covariances(clouds: Tensor, graph: Tensor) -> Tensor:
    """Return the flattened covariance matrices ``(B, n, D D)`` of each point's neighbours."""
    rows = flat_rows(graph).T
    # With the points on the last axis, every operation below is vectorized.
    near = torch.stack([x.index_select(0, rows.flatten()) for x in clouds.flatten(0, 1).T])
    near = near.unflatten(1, rows.shape)
    near = near - near.mean(dim=1, keepdim=True)
    entries = torch.cat([(axis * near).mean(dim=1) for axis in near])
    return entries.T.unflatten(0, clouds.shape[:2])


class FoldingNetDecoder(nn.Module):
    """Map codes ``(..., latent_dim)`` to clouds ``(..., n_points, ambient_dim)``.

    A square grid is folded twice, each time by a ReLU network of a point and the code: the node
    :math:`g_i` goes to :math:`f_2(z, f_1(z, g_i))`.

    The code's share of each first layer is computed once for a cloud, not for every point. On
    the CPU, a fold with two hidden layers is updated from one grid point to the next, which
    costs only as much as the few ReLUs that switch between them.

    Parameters
    ----------
    latent_dim, n_points : int
        Unless `n_points` is a square, evenly spread nodes of the next larger grid are left out.
    ambient_dim : int, default=3
    widths : sequence of int, default=(512, 512)
        Of the hidden layers of each fold.
    dtype : torch.dtype, default=torch.float32
        Of the weights, whatever torch's default dtype is.
    generator : torch.Generator, optional
        Draws the initial weights. By default torch's own does, as for any torch layer.

    References
    ----------
    Yang, Feng, Shen and Tian, "FoldingNet: Point Cloud Auto-encoder via Deep Grid Deformation".

    Examples
    --------
    The weights do not depend on the number of points:

    >>> import torch
    >>> from pointcloud_manifold.nn import FoldingNetDecoder
    >>> coarse, fine = (FoldingNetDecoder(8, n, widths=(32, 32)) for n in (100, 900))
    >>> fine.folds = coarse.folds
    >>> fine(torch.rand(4, 8)).shape
    torch.Size([4, 900, 3])
    """

    grid: Tensor

    def __init__(
        self,
        latent_dim: int,
        n_points: int,
        ambient_dim: int = 3,
        *,
        widths: Sequence[int] = (512, 512),
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.latent_dim = check_count(latent_dim, "latent_dim")
        self.n_points = check_count(n_points, "n_points", maximum=MAX_POINTS)
        self.ambient_dim = check_count(ambient_dim, "ambient_dim")
        sizes = [*check_widths(widths, "widths", allow_empty=False), self.ambient_dim]
        side, nodes = _grid_nodes(self.n_points)
        ticks = torch.linspace(-_GRID_HALF_WIDTH, _GRID_HALF_WIDTH, side, dtype=dtype)
        self.register_buffer("grid", torch.cartesian_prod(ticks, ticks)[nodes])
        self.folds = nn.ModuleList(
            _Fold(self.latent_dim, dim, sizes, dtype, generator) for dim in (2, self.ambient_dim)
        )
        # Initialize as for a grid from -1 to 1, or the first clouds are tiny and grow slowly.
        cast(_Fold, self.folds[0]).of_point.weight.detach().div_(_GRID_HALF_WIDTH)

    def forward(self, codes: Tensor) -> Tensor:
        """Decode `codes`."""
        codes = as_codes(codes, self.latent_dim, self)
        points = self.grid
        for fold in self.folds:
            points = fold(codes, points)
        return points


def _grid_nodes(n_points: int) -> tuple[int, Tensor]:
    """Return the side of the square grid, and the nodes that are used, numbered row by row."""
    side = math.isqrt(n_points - 1) + 1
    return side, torch.arange(n_points) * side**2 // n_points


def _zigzag_order(n_points: int) -> Tensor:
    """Return the grid's points in an order that runs along its rows, and back along the next."""
    side, nodes = _grid_nodes(n_points)
    rows, columns = nodes // side, nodes % side
    return (rows * side + columns.where(rows % 2 == 0, side - 1 - columns)).argsort()


class _Fold(nn.Module):
    """A ReLU network of a code and a point, whose first layer is kept in two parts."""

    def __init__(
        self,
        latent_dim: int,
        dim: int,
        sizes: Sequence[int],
        dtype: torch.dtype,
        rng: torch.Generator | None,
    ) -> None:
        super().__init__()
        self.of_code = linear(latent_dim, sizes[0], dtype, rng)
        self.of_point = he_linear(dim, sizes[0], dtype, rng, bias=False)
        self.hidden = hidden_layers(sizes[:-1], dtype, rng, he_linear)
        self.output = he_linear(sizes[-2], sizes[-1], dtype, rng)

    def forward(self, codes: Tensor, points: Tensor) -> Tensor:
        shifts = self.of_code(codes)
        if not torch.compiler.is_compiling() and self._has_two_stock_layers():
            layer = cast(nn.Linear, self.hidden[0])
            flat = points if points.ndim == 2 else points.reshape(-1, *points.shape[-2:])
            entry = flat, self.of_point.weight, shifts.reshape(-1, layer.in_features)
            inputs = *entry, layer.weight, layer.bias, self.output.weight
            if can_fold(*inputs):
                folded = fold_along(_zigzag_order(points.shape[-2]), *inputs)
                return (folded + self.output.bias).view(*codes.shape[:-1], *folded.shape[1:])
        first = (self.of_point(points) + shifts.unsqueeze(-2)).relu_()
        # On more than two axes, an in-place ReLU would act on a view, and be slow to differentiate.
        return self.output(self.hidden(first.flatten(0, -2))).unflatten(0, first.shape[:-1])

    def _has_two_stock_layers(self) -> bool:
        """Whether the fused kernel, which calls no layer, computes what the layers would."""
        if not (is_stock(self.hidden, nn.Sequential) and len(self.hidden) == 2):
            return False
        layer, activation = self.hidden
        biased = [(self.of_point, False), (layer, True), (self.output, True)]
        return is_stock(activation, nn.ReLU) and all(
            is_stock(x, nn.Linear) and (x.bias is not None) == has_bias for x, has_bias in biased
        )
