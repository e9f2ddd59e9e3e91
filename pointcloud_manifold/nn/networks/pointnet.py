"""The PointNet encoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import check_count
from pointcloud_manifold.nn.networks.layers import check_widths, flat_clouds, hidden_layers, linear
from pointcloud_manifold.ops.layers.pooling import max_over_rows
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunk_size, map_chunks


class PointNetEncoder(nn.Module):
    r"""Map clouds ``(..., n, ambient_dim)`` to codes ``(..., latent_dim)``, for any n.

    The code is :math:`g(\max_i h(x_i))` for two networks g and h, so it ignores the order of
    the points. There are no alignment networks and no batch normalization.

    Only the point that wins a channel's maximum carries gradient. The winners are found without
    a graph and h is evaluated again on them alone, so the backward pass does not grow with n.

    Parameters
    ----------
    latent_dim : int
    ambient_dim : int, default=3
    point_widths : sequence of int, default=(32, 64, 128)
        Of the layers of h. The last is the number of pooled channels.
    head_widths : sequence of int, default=(128, 64)
        Of the hidden layers of g.
    activation : {"relu", "silu"}, default="relu"
        Of g. With "relu", the maxima pass through one too. The hidden layers of h have ReLUs.
    dtype : torch.dtype, default=torch.float32
        Of the weights, whatever torch's default dtype is.
    generator : torch.Generator, optional
        Draws the initial weights. By default torch's own does, as for any torch layer.

    References
    ----------
    Qi, Su, Mo and Guibas, "PointNet: Deep Learning on Point Sets for 3D Classification and
    Segmentation".

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import PointNetEncoder
    >>> encoder, clouds = PointNetEncoder(2), torch.rand(4, 50, 3)
    >>> encoder(clouds).shape
    torch.Size([4, 2])
    >>> torch.allclose(encoder(clouds), encoder(clouds.flip(1)), atol=1e-5)
    True
    """

    def __init__(
        self,
        latent_dim: int,
        ambient_dim: int = 3,
        *,
        point_widths: Sequence[int] = (32, 64, 128),
        head_widths: Sequence[int] = (128, 64),
        activation: str = "relu",
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.latent_dim = check_count(latent_dim, "latent_dim")
        self.ambient_dim = check_count(ambient_dim, "ambient_dim")
        self.activation = activation
        sizes = [self.ambient_dim, *check_widths(point_widths, "point_widths", allow_empty=False)]
        head_sizes = [sizes[-1], *check_widths(head_widths, "head_widths")]
        self.pointwise = hidden_layers(sizes[:-1], dtype, generator)
        self.channels = linear(sizes[-2], sizes[-1], dtype, generator)
        self.head = hidden_layers(head_sizes, dtype, generator, activation=activation)
        self.head.append(linear(head_sizes[-1], self.latent_dim, dtype, generator))

    def forward(self, clouds: Tensor) -> Tensor:
        """Encode `clouds`."""
        pooled = self.pool(clouds)
        return self.head(pooled.relu() if self.activation == "relu" else pooled)

    def pool(self, clouds: Tensor) -> Tensor:
        """Return the maximum of h over each cloud's points, ``(..., point_widths[-1])``."""
        flat = flat_clouds(clouds, self.ambient_dim, self)
        rows = self._winners(flat).unsqueeze(-1).expand(-1, -1, self.ambient_dim)
        features = self.pointwise(flat.gather(1, rows))
        pooled = (features * self.channels.weight).sum(dim=-1) + self.channels.bias
        return pooled.reshape(*clouds.shape[:-2], self.channels.out_features)

    @torch.no_grad()
    def _winners(self, clouds: Tensor) -> Tensor:
        """Return the row of each channel's maximum, which the bias and the ReLU do not change."""
        # Autocast would cache half-precision copies of the weights, which have no gradient here.
        with dispatch.no_autocast():
            clouds = clouds.to(self.channels.weight.dtype)
            if torch.compiler.is_compiling():  # Chunks would tie the graph to one input size.
                return self._winners_at_once(clouds)
            entries_each = 2 * self.channels.out_features * clouds.shape[1]
            return map_chunks(self._winners_by_halves, clouds, entries_each=entries_each)

    def _winners_at_once(self, clouds: Tensor) -> Tensor:
        return max_over_rows(self.pointwise(clouds) @ self.channels.weight.T)[1]

    def _winners_by_halves(self, clouds: Tensor) -> Tensor:
        """In a large cloud, find the winners of each half, and then the winners among those."""
        half, n_finalists = clouds.shape[1] // 2, 2 * self.channels.out_features
        if clouds.shape[1] <= max(chunk_size(n_finalists, clouds.device), n_finalists):
            return self._winners_at_once(clouds)
        first = self._winners_by_halves(clouds[:, :half])
        finalists = torch.cat([first, half + self._winners_by_halves(clouds[:, half:])], dim=1)
        among_finalists = self._winners_at_once(clouds.take_along_dim(finalists[..., None], 1))
        return finalists.gather(1, among_finalists)
