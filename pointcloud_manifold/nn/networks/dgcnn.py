"""The dynamic graph CNN."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import check_count
from pointcloud_manifold.nn.networks.batch_norm import edge_moments, fold, point_moments
from pointcloud_manifold.nn.networks.layers import check_widths, flat_clouds, he_linear, head_layers
from pointcloud_manifold.ops.layers.neighbor_pooling import max_over_neighbors
from pointcloud_manifold.ops.layers.pooling import max_over_points
from pointcloud_manifold.ops.neighbors.graph import flat_rows, knn_graph

#: Of every leaky ReLU.
_SLOPE = 0.2


class EdgeConv(nn.Module):
    r"""Map features ``(..., n, in_channels)`` to ``(..., n, out_channels)`` along a graph.

    .. math:: y_i = \max_{j \in N(i)} \phi(W_1 (x_j - x_i) + W_2 x_i)

    N(i) holds the k points whose features are nearest to :math:`x_i`, itself included, and
    :math:`\phi` is a leaky ReLU of slope 0.2. As it is monotone, the layer is computed as
    :math:`\phi(\max_j W_1 x_j + (W_2 - W_1) x_i)`, with no product or tensor for each edge.

    Parameters
    ----------
    in_channels, out_channels : int
    k : int, default=20
        A cloud of fewer points uses them all.
    batch_norm : bool, default=False
        Whether to normalize before :math:`\phi`, with statistics over all edges of the batch.
    dtype : torch.dtype, default=torch.float32
        Of the weights, whatever torch's default dtype is.
    generator : torch.Generator, optional
        Draws the initial weights. By default torch's own does, as for any torch layer.

    References
    ----------
    Wang, Sun, Liu, Sarma, Bronstein and Solomon, "Dynamic Graph CNN for Learning on Point Clouds".

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import EdgeConv
    >>> EdgeConv(3, 16, k=8)(torch.rand(2, 50, 3)).shape
    torch.Size([2, 50, 16])
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        k: int = 20,
        *,
        batch_norm: bool = False,
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.in_channels = check_count(in_channels, "in_channels")
        self.out_channels = check_count(out_channels, "out_channels")
        self.k = check_count(k, "k")
        self.linear = he_linear(
            2 * self.in_channels, self.out_channels, dtype, generator, slope=_SLOPE, bias=False
        )
        self.norm = nn.BatchNorm1d(self.out_channels, dtype=dtype) if batch_norm else None

    def forward(self, features: Tensor) -> Tensor:
        """Convolve `features`."""
        flat = flat_clouds(features, self.in_channels, self, "features")
        graph = knn_graph(flat, self.k)
        weight: Tensor = self.linear.weight
        bias = weight.new_zeros(self.out_channels)
        if self.norm is not None:
            dtype = weight.dtype
            weight, bias = fold(
                weight, self.norm, lambda: edge_moments(flat.to(dtype), flat_rows(graph))
            )
        of_step, of_centre = weight.chunk(2, dim=1)
        weight = torch.cat([of_step, of_centre - of_step])
        pooled = max_over_neighbors(flat, graph, weight, bias, _SLOPE)
        return pooled.reshape(*features.shape[:-1], self.out_channels)


class DGCNNEncoder(nn.Module):
    """Map clouds ``(..., n, ambient_dim)`` to codes ``(..., latent_dim)``, for any n.

    The outputs of a chain of :class:`EdgeConv` layers are joined, mapped linearly to channels,
    and pooled by their maximum over the points. Fully connected layers follow. The defaults are
    those of Lee et al., Appendix D.2.

    Parameters
    ----------
    latent_dim : int
    ambient_dim : int, default=3
    k : int, default=20
        Neighbours of a point, itself included.
    edge_widths : sequence of int, default=(64, 64, 128, 256)
        Of the EdgeConv layers.
    head_widths : sequence of int, default=(1024, 512, 256)
        The number of pooled channels, then the widths of the hidden layers after them. If it is
        empty, `latent_dim` channels are pooled, and they are the code.
    batch_norm : bool, default=False
        Whether the layers before the pooling normalize their batch.
    dtype : torch.dtype, default=torch.float32
        Of the weights, whatever torch's default dtype is.
    generator : torch.Generator, optional
        Draws the initial weights. By default torch's own does, as for any torch layer.

    References
    ----------
    Wang, Sun, Liu, Sarma, Bronstein and Solomon, "Dynamic Graph CNN for Learning on Point Clouds".

    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data".

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import DGCNNEncoder
    >>> encoder = DGCNNEncoder(8, k=10, edge_widths=(16, 32), head_widths=(64,))
    >>> encoder(torch.rand(4, 50, 3)).shape
    torch.Size([4, 8])
    """

    def __init__(
        self,
        latent_dim: int,
        ambient_dim: int = 3,
        *,
        k: int = 20,
        edge_widths: Sequence[int] = (64, 64, 128, 256),
        head_widths: Sequence[int] = (1024, 512, 256),
        batch_norm: bool = False,
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.latent_dim = check_count(latent_dim, "latent_dim")
        self.ambient_dim = check_count(ambient_dim, "ambient_dim")
        widths = check_widths(edge_widths, "edge_widths", allow_empty=False)
        sizes = [*check_widths(head_widths, "head_widths"), self.latent_dim]
        self.edges = nn.ModuleList(
            EdgeConv(n_in, n_out, k, batch_norm=batch_norm, dtype=dtype, generator=generator)
            for n_in, n_out in itertools.pairwise([self.ambient_dim, *widths])
        )
        self.channels = he_linear(sum(widths), sizes[0], dtype, generator, slope=_SLOPE, bias=False)
        self.norm = nn.BatchNorm1d(sizes[0], dtype=dtype) if batch_norm else None
        self.head = nn.Sequential(
            nn.LeakyReLU(_SLOPE), *head_layers(sizes, dtype, generator, _SLOPE)
        )

    def forward(self, clouds: Tensor) -> Tensor:
        """Encode `clouds`."""
        features, parts = flat_clouds(clouds, self.ambient_dim, self), []
        for layer in self.edges:
            features = layer(features)
            parts.append(features)
        weight = self.channels.weight
        if self.norm is None:
            pooled = max_over_points(parts, weight)
        else:
            scaled, bias = fold(
                weight, self.norm, lambda: point_moments(torch.cat(parts, -1).to(weight.dtype))
            )
            pooled = max_over_points(parts, scaled) + bias
        return self.head(pooled).reshape(*clouds.shape[:-2], self.latent_dim)
