"""What the networks share: checks, and layers with an explicit dtype and source of randomness."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from pointcloud_manifold._limits import check_size
from pointcloud_manifold._validation import check_choice, check_count


def check_widths(widths: Sequence[int], name: str, *, allow_empty: bool = True) -> list[int]:
    """Return `widths` as a list of positive integers."""
    if not isinstance(widths, Sequence):
        raise ValueError(f"{name} must be a sequence of layer widths, got {widths!r}")
    if not widths and not allow_empty:
        raise ValueError(f"{name} must hold at least one width, got {widths!r}")
    return [check_count(width, f"each of {name}") for width in widths]


def flat_clouds(clouds: Tensor, dim: int, network: nn.Module, name: str = "clouds") -> Tensor:
    """Return clouds ``(..., n, dim)`` as `network` takes them, with exactly one batch axis."""
    shape = _shape(clouds, name)
    if len(shape) < 2 or shape[-1] != dim or shape[-2] == 0:
        raise ValueError(
            f"{name} must have shape (..., n_points, {dim}) with at least one point, got {shape}"
        )
    return _like_weights(clouds, name, network).reshape(-1, *shape[-2:])


def as_codes(codes: Tensor, latent_dim: int, network: nn.Module) -> Tensor:
    """Return codes ``(..., latent_dim)`` as `network` takes them."""
    if (shape := _shape(codes, "codes"))[-1:] != (latent_dim,):
        raise ValueError(f"codes must have shape (..., {latent_dim}), got {shape}")
    return _like_weights(codes, "codes", network)


def _shape(value: Tensor, name: str) -> tuple[int, ...]:
    if not isinstance(value, Tensor):
        raise ValueError(f"{name} must be a torch tensor, got {type(value).__name__}")
    return tuple(value.shape)


def _like_weights(value: Tensor, name: str, network: nn.Module) -> Tensor:
    """Convert integers and half precision to the weights' dtype. Refuse to round float64."""
    weight = next(network.parameters(), value)
    if value.device != weight.device:
        raise ValueError(f"{name} must be on the weights' {weight.device}, got {value.device}")
    if value.dtype == weight.dtype:
        return value
    if value.dtype == torch.float64 or value.is_complex():
        raise ValueError(
            f"the weights and the {name} must have one dtype, got {weight.dtype} and {value.dtype}"
        )
    mixed = value.is_floating_point() and weight.dtype != torch.float64
    return value if mixed and torch.is_autocast_enabled(value.device.type) else value.to(weight)


def check_weights(*shape: int) -> None:
    """Refuse a layer whose weights of this `shape` would not fit in memory."""
    advice = "reduce latent_dim, n_points or the widths; 'foldingnet' suits very large clouds"
    check_size(math.prod(shape), "weights in one layer", advice=advice)


def linear(
    n_in: int,
    n_out: int,
    dtype: torch.dtype,
    rng: torch.Generator | None,
    *,
    slope: float | None = None,
    bias: bool = True,
) -> nn.Linear:
    """Return a layer whose weights are drawn from `rng`.

    They have torch's default distribution, or with a `slope` He's for a leaky ReLU of that slope.
    """
    check_weights(n_in, n_out)
    layer = nn.utils.skip_init(nn.Linear, n_in, n_out, bias=bias, dtype=dtype)
    for name, parameter in layer.named_parameters():
        if name == "weight" and slope is not None:
            nn.init.kaiming_uniform_(parameter, slope, generator=rng)
        else:
            nn.init.uniform_(parameter, -1 / math.sqrt(n_in), 1 / math.sqrt(n_in), generator=rng)
    return layer


#: A layer with He's initialization, by default for a plain ReLU.
he_linear = functools.partial(linear, slope=0.0)


def head_layers(
    widths: Sequence[int], dtype: torch.dtype, rng: torch.Generator | None, slope: float
) -> nn.Sequential:
    """Return linear layers with leaky ReLUs between them, to follow a maximum over points.

    Such maxima are positive, and similar for all channels and clouds. Each row of weights starts
    with a sum of zero, so that this common part does not hide the differences between clouds.
    """
    layers = nn.Sequential()
    for n_in, n_out in itertools.pairwise(widths):
        layer = he_linear(n_in, n_out, dtype, rng, slope=slope)
        if n_in > 1:
            layer.weight.detach().sub_(layer.weight.detach().mean(dim=1, keepdim=True))
        layers.extend([nn.LeakyReLU(slope), layer] if layers else [layer])
    return layers


_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": functools.partial(nn.ReLU, inplace=True),
    "silu": nn.SiLU,
}


def hidden_layers(
    widths: Sequence[int],
    dtype: torch.dtype,
    rng: torch.Generator | None,
    make: Callable[..., nn.Linear] = linear,
    activation: str = "relu",
) -> nn.Sequential:
    """Return linear layers from ``widths[0]`` to ``widths[-1]``, each with an `activation`."""
    make_unit = _ACTIVATIONS[check_choice(activation, "activation", _ACTIVATIONS)]
    layers = nn.Sequential()
    for n_in, n_out in itertools.pairwise(widths):
        layers.extend([make(n_in, n_out, dtype, rng), make_unit()])
    return layers
