"""Random changes to clouds during training."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import (
    as_real,
    check_cloud_shape,
    check_count,
    check_flag,
    check_not_negative,
    check_positive,
)


class Augmentation(nn.Module):
    """Turn, scale, thin out and jitter clouds ``(..., n, D)``, each with its own random draws.

    Turning and scaling are about the origin, so centre the clouds first. The module acts in
    evaluation mode too, and is differentiable in the clouds.

    Parameters
    ----------
    up_axis : {0, 1, 2}, default=2
        The coordinate that turning leaves alone. Clouds in the plane turn about axis 2.
    rotate : bool, default=True
        Whether to turn by a uniform angle. It needs two or three dimensions.
    scale : (float, float), default=(1, 1)
        The range of a uniform factor, the same for all axes.
    jitter : float, default=0
        The standard deviation of Gaussian noise on each coordinate, in the clouds' units.
    n_points : int, optional
        Keep this many points, drawn without replacement. By default all stay, in their order.

    Examples
    --------
    >>> import torch
    >>> from pointcloud_manifold.nn import Augmentation
    >>> augment = Augmentation(jitter=0.01, n_points=50)
    >>> augment(torch.ones(4, 100, 3), torch.Generator().manual_seed(0)).shape
    torch.Size([4, 50, 3])
    """

    def __init__(
        self,
        up_axis: int = 2,
        rotate: bool = True,
        scale: Sequence[float] = (1, 1),
        jitter: float = 0.0,
        n_points: int | None = None,
    ) -> None:
        super().__init__()
        self.up_axis = check_count(up_axis, "up_axis", minimum=0, maximum=2)
        self.rotate = check_flag(rotate, "rotate")
        if not isinstance(scale, Sequence) or len(scale) != 2:
            raise ValueError(f"scale must be a pair (smallest, largest), got {scale!r}")
        self.scale = tuple(check_positive(factor, "each of scale") for factor in scale)
        if self.scale[0] > self.scale[1]:
            raise ValueError(f"scale must have its smallest factor first, got {scale!r}")
        self.jitter = check_not_negative(jitter, "jitter")
        self.n_points = None if n_points is None else check_count(n_points, "n_points")

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that build an equal module."""
        names = ("up_axis", "rotate", "scale", "jitter", "n_points")
        return {name: getattr(self, name) for name in names}

    def extra_repr(self) -> str:
        """Return the settings."""
        return ", ".join(f"{name}={value!r}" for name, value in self.settings.items())

    def forward(self, clouds: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return `clouds` after :meth:`move` and :meth:`degrade`, on their own device.

        Parameters
        ----------
        clouds : Tensor, shape (..., n, D)
        generator : torch.Generator, optional
            On any device; that of the clouds saves a copy. By default torch's own, as for dropout.

        Returns
        -------
        Tensor, shape (..., n_points, D)
        """
        return self.degrade(self.move(clouds, generator), generator)

    def move(self, clouds: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return `clouds` turned and scaled, which changes the shapes but not their sampling."""
        clouds = _checked(clouds, generator)
        one_each = (*clouds.shape[:-2], 1)
        if self.rotate:
            dim = clouds.shape[-1]
            if dim != 3 and (dim, self.up_axis) != (2, 2):
                raise ValueError(
                    f"rotate=True needs clouds in 3 dimensions, or in 2 with up_axis=2, got shape "
                    f"{tuple(clouds.shape)} and up_axis={self.up_axis}"
                )
            angles = 2 * math.pi * _draw(torch.rand, one_each, clouds, generator)
            cos, sin = angles.cos(), angles.sin()
            # A matrix product would be rounded to half precision under autocast.
            axes = list(clouds.unbind(-1))
            a, b = (self.up_axis + 1) % 3, (self.up_axis + 2) % 3
            axes[a], axes[b] = cos * axes[a] - sin * axes[b], sin * axes[a] + cos * axes[b]
            clouds = torch.stack(axes, dim=-1)
        if self.scale != (1, 1):
            low, high = self.scale
            shares = _draw(torch.rand, (*one_each, 1), clouds, generator)
            clouds = clouds * (low + (high - low) * shares)
        return clouds

    def degrade(self, clouds: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """Return `clouds` thinned out and jittered, which changes only how shapes are sampled."""
        clouds = _checked(clouds, generator)
        if self.n_points is not None:
            if self.n_points > clouds.shape[-2]:
                raise ValueError(
                    f"n_points must be at most the clouds' {clouds.shape[-2]} points, "
                    f"got {self.n_points}"
                )
            keys = _draw(torch.rand, clouds.shape[:-1], clouds, generator)
            rows = keys.topk(self.n_points, sorted=False).indices
            clouds = clouds.gather(-2, rows.unsqueeze(-1).expand(*rows.shape, clouds.shape[-1]))
        if self.jitter:
            clouds = clouds + self.jitter * _draw(torch.randn, clouds.shape, clouds, generator)
        return clouds


def _checked(clouds: Tensor, generator: torch.Generator | None) -> Tensor:
    """Check types and shapes. Checking the values would make the host wait for the device."""
    if generator is not None and not isinstance(generator, torch.Generator):
        raise ValueError(f"generator must be a torch.Generator or None, got {generator!r}")
    clouds = as_real(clouds, "clouds")
    check_cloud_shape(tuple(clouds.shape), "clouds")
    return clouds


def _draw(
    distribution: Callable[..., Tensor],
    shape: Sequence[int],
    like: Tensor,
    rng: torch.Generator | None,
) -> Tensor:
    device = like.device if rng is None else rng.device
    return distribution(shape, generator=rng, dtype=like.dtype, device=device).to(like.device)
