"""The fully connected decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import check_count, check_not_negative
from pointcloud_manifold.nn.networks.layers import as_codes, check_widths, hidden_layers, linear


class MLPDecoder(nn.Module):
    r"""Map codes ``(..., latent_dim)`` to clouds ``(..., n_points, ambient_dim)``.

    Fully connected layers are followed by a linear one with an output for each coordinate:

    .. math::

        x = W \, h_L(\dots h_1(z)) + b + A z,
        \qquad h_l(u) = \operatorname{activation}(W_l u + b_l).

    Parameters
    ----------
    latent_dim, n_points : int
    ambient_dim : int, default=3
    widths : sequence of int, default=(256, 512)
        Of the hidden layers.
    activation : {"relu", "silu"}, default="relu"
        The paper has ReLUs, at whose kinks the pulled-back metric jumps. With SiLUs it is smooth,
        which makes geodesics much quicker to find.
    skip : float, default=0
        A is a random matrix that is not trained. For standard normal z, the coordinates of A z have
        this standard deviation. It keeps the pulled-back metric well conditioned along the
        directions that the data do not use.
    dtype : torch.dtype, default=torch.float32
        Of the weights, whatever torch's default dtype is.
    generator : torch.Generator, optional
        Draws the initial weights. By default torch's own does, as for any torch layer.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data",
    Appendix D.2.

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import MLPDecoder
    >>> MLPDecoder(2, n_points=100, widths=(32,))(torch.rand(4, 2)).shape
    torch.Size([4, 100, 3])
    """

    skip: Tensor | None

    def __init__(
        self,
        latent_dim: int,
        n_points: int,
        ambient_dim: int = 3,
        *,
        widths: Sequence[int] = (256, 512),
        activation: str = "relu",
        skip: float = 0.0,
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.latent_dim = check_count(latent_dim, "latent_dim")
        self.n_points = check_count(n_points, "n_points")
        self.ambient_dim = check_count(ambient_dim, "ambient_dim")
        sizes = [self.latent_dim, *check_widths(widths, "widths")]
        self.hidden = hidden_layers(sizes, dtype, generator, activation=activation)
        self.output = linear(sizes[-1], self.n_points * self.ambient_dim, dtype, generator)
        self.register_buffer("skip", None)
        if check_not_negative(skip, "skip"):
            layer = linear(self.latent_dim, self.output.out_features, dtype, generator, bias=False)
            self.skip = layer.weight.detach() * (skip * 3**0.5)  # Its variance was a third.

    def forward(self, codes: Tensor) -> Tensor:
        """Decode `codes`."""
        codes = as_codes(codes, self.latent_dim, self)
        flat = self.output(self.hidden(codes))
        if self.skip is not None:
            flat = flat + nn.functional.linear(codes, self.skip)
        return flat.unflatten(-1, (self.n_points, self.ambient_dim))
