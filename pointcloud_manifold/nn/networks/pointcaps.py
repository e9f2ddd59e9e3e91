"""The encoder and decoder of 3D point capsule networks."""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from pointcloud_manifold._limits import MAX_POINTS
from pointcloud_manifold._validation import check_count
from pointcloud_manifold.nn.networks.batch_norm import (
    row_moments,
    scale_and_shift,
    up_to_last_layer,
)
from pointcloud_manifold.nn.networks.layers import (
    as_codes,
    check_weights,
    check_widths,
    flat_clouds,
    he_linear,
)
from pointcloud_manifold.ops.layers.pooling import max_over_points

_CAPSULE_DIM = 16
_ROUTING_ROUNDS = 3


def _capsule_shape(latent_dim: int, capsule_dim: int | None) -> tuple[int, int]:
    """Return the number and the size of the capsules in a code."""
    size = math.gcd(latent_dim, _CAPSULE_DIM) if capsule_dim is None else capsule_dim
    size = check_count(size, "capsule_dim")
    if latent_dim % size:
        raise ValueError(f"capsule_dim must divide latent_dim={latent_dim}, got {size}")
    return latent_dim // size, size


def _uniform(
    shape: Sequence[int], bound: float, dtype: torch.dtype, rng: torch.Generator | None
) -> nn.Parameter:
    check_weights(*shape)
    return nn.Parameter(torch.empty(*shape, dtype=dtype).uniform_(-bound, bound, generator=rng))


def _squash(vectors: Tensor) -> Tensor:
    lengths = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True)
    return vectors * (lengths / (1 + lengths.square()))


class PointCapsEncoder(nn.Module):
    """Map clouds ``(..., n, ambient_dim)`` to codes ``(..., latent_dim)``, for any n.

    A network with batch normalization maps each point to ``n_primary * primary_dim`` channels,
    whose maxima over the points form the primary capsules. Three rounds of routing by agreement
    combine them into latent capsules, each shorter than 1. The code is these, end to end.
    As in the original, the routing weights count as constants in all derivatives.

    Parameters
    ----------
    latent_dim : int
    ambient_dim : int, default=3
    capsule_dim : int, optional
        The size of a latent capsule, a divisor of `latent_dim`. By default it is the greatest
        common divisor of that and 16.
    point_widths : sequence of int, default=(64, 128)
        Of the hidden layers for each point.
    n_primary, primary_dim : int, default=1024 and 16
        The number and the size of the primary capsules.
    dtype : torch.dtype, default=torch.float32
        Of the weights, whatever torch's default dtype is.
    generator : torch.Generator, optional
        Draws the initial weights. By default torch's own does, as for any torch layer.

    References
    ----------
    Zhao, Birdal, Deng and Tombari, "3D Point Capsule Networks".

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import PointCapsEncoder
    >>> codes = PointCapsEncoder(32, n_primary=16)(torch.rand(4, 50, 3))
    >>> capsules = codes.reshape(4, 2, 16)
    >>> bool((capsules.norm(dim=2) < 1).all())
    True
    """

    def __init__(
        self,
        latent_dim: int,
        ambient_dim: int = 3,
        *,
        capsule_dim: int | None = None,
        point_widths: Sequence[int] = (64, 128),
        n_primary: int = 1024,
        primary_dim: int = 16,
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.latent_dim = check_count(latent_dim, "latent_dim")
        self.ambient_dim = check_count(ambient_dim, "ambient_dim")
        self.n_capsules, self.capsule_dim = _capsule_shape(self.latent_dim, capsule_dim)
        primary = check_count(n_primary, "n_primary"), check_count(primary_dim, "primary_dim")
        sizes = [self.ambient_dim, *check_widths(point_widths, "point_widths"), math.prod(primary)]
        self.pointwise = nn.ModuleList(
            he_linear(*pair, dtype, generator, bias=False) for pair in itertools.pairwise(sizes)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(size, dtype=dtype) for size in sizes[1:])
        # Latent capsules start at a length near 1 / 2, where the squashing is steep.
        bound = self.n_capsules * math.sqrt(3 / (primary[0] * self.capsule_dim))
        self.votes = _uniform((*primary, self.latent_dim), bound, dtype, generator)

    def forward(self, clouds: Tensor) -> Tensor:
        """Encode `clouds`."""
        flat = flat_clouds(clouds, self.ambient_dim, self)
        features, weight, bias = up_to_last_layer(flat, self.pointwise, self.norms)
        primary = (max_over_points([features], weight) + bias).unflatten(1, self.votes.shape[:2])
        votes = torch.bmm(_squash(primary).transpose(0, 1), self.votes)
        votes = votes.unflatten(2, (self.n_capsules, self.capsule_dim)).permute(1, 2, 0, 3)
        return _route(votes.contiguous()).reshape(*clouds.shape[:-2], self.latent_dim)


def _route(votes: Tensor) -> Tensor:
    """Return capsules ``(B, J, 1, d)`` from the votes ``(B, J, I, d)`` of I primary ones."""
    fixed = votes.detach()
    logits = torch.zeros_like(fixed[..., 0]).unsqueeze(2)
    for _ in range(_ROUTING_ROUNDS - 1):
        logits += _squash(logits.softmax(dim=1) @ fixed) @ fixed.mT
    return _squash(logits.softmax(dim=1) @ votes)


class PointCapsDecoder(nn.Module):
    """Map codes ``(..., latent_dim)`` to clouds ``(..., n_points, ambient_dim)``.

    The code is cut into capsules. Each of many small networks with batch normalization maps every
    capsule, joined to a point of the unit square, to one output point. Those points of the square
    are drawn once and kept, so that the decoder is a function. The output layer is linear.

    Parameters
    ----------
    latent_dim, n_points : int
        There are just enough networks for `n_points`, and any surplus points are dropped.
    ambient_dim : int, default=3
    capsule_dim : int, optional
        As for :class:`PointCapsEncoder`.
    widths : sequence of int, default=(18, 9, 4)
        Of the hidden layers of each network.
    dtype : torch.dtype, default=torch.float32
        Of the weights, whatever torch's default dtype is.
    generator : torch.Generator, optional
        Draws the initial weights and the points of the square. By default torch's own does.

    References
    ----------
    Zhao, Birdal, Deng and Tombari, "3D Point Capsule Networks".

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import PointCapsDecoder
    >>> PointCapsDecoder(32, n_points=100)(torch.rand(4, 32)).shape
    torch.Size([4, 100, 3])
    """

    grid: Tensor

    def __init__(
        self,
        latent_dim: int,
        n_points: int,
        ambient_dim: int = 3,
        *,
        capsule_dim: int | None = None,
        widths: Sequence[int] = (18, 9, 4),
        dtype: torch.dtype = torch.float32,
        generator: torch.Generator | None = None,
    ) -> None:
        super().__init__()
        self.latent_dim = check_count(latent_dim, "latent_dim")
        self.n_points = check_count(n_points, "n_points", maximum=MAX_POINTS)
        self.ambient_dim = check_count(ambient_dim, "ambient_dim")
        self.n_capsules, self.capsule_dim = _capsule_shape(self.latent_dim, capsule_dim)
        sizes = [self.capsule_dim + 2, *check_widths(widths, "widths"), self.ambient_dim]
        count = math.ceil(self.n_points / self.n_capsules)
        grid = torch.rand(count, 2, self.n_capsules, dtype=dtype, generator=generator)
        self.register_buffer("grid", grid)
        self.weights = nn.ParameterList(
            _uniform((count, n_out, n_in), 1 / math.sqrt(n_in), dtype, generator)
            for n_in, n_out in itertools.pairwise(sizes)
        )
        self.norms = nn.ModuleList(nn.BatchNorm1d(count * n, dtype=dtype) for n in sizes[1:-1])
        self.bias = nn.Parameter(torch.zeros(count, self.ambient_dim, 1, dtype=dtype))

    def forward(self, codes: Tensor) -> Tensor:
        """Decode `codes`."""
        codes = as_codes(codes, self.latent_dim, self)
        count, n_codes = len(self.grid), codes.numel() // self.latent_dim
        capsules = codes.reshape(-1, self.capsule_dim).T.expand(count, -1, -1)
        # The axes are network, channel, and every capsule of every code.
        features = torch.cat([self.grid.repeat(1, 1, n_codes), capsules], dim=1)
        for index, norm in enumerate(self.norms):
            features = self.weights[index] @ features
            rows = features.flatten(0, 1).to(self.grid.dtype)
            # The decoder wrapper's torch function mode must see a call of the layer itself.
            if norm.training and not torch.overrides.has_torch_function((rows,)):
                scale, shift = scale_and_shift(norm, functools.partial(row_moments, rows))
                rows = rows * scale[:, None] + shift[:, None]
            else:
                rows = norm(rows[None])
            features = rows.relu().view(features.shape)
        points = (self.weights[-1] @ features + self.bias).unflatten(2, (n_codes, self.n_capsules))
        points = points.permute(2, 0, 3, 1).flatten(1, 2)[:, : self.n_points]
        return points.reshape(*codes.shape[:-1], self.n_points, self.ambient_dim)
