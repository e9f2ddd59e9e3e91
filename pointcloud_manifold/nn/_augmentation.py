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
from pointcloud_manifold.nn.turns import turn


class Augmentation(nn.Module):
    """Turn, scale, stretch, thin out and jitter clouds ``(..., n, D)``, each by its own draws.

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
    n_points : int or float, optional
        Keep this many points, or this share if below 1, drawn without replacement. By default all
        stay, in their order.
    stretch : (float, float), default=(1, 1)
        The range of a uniform factor that each axis draws for itself, before the turn.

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
        n_points: float | None = None,
        stretch: Sequence[float] = (1, 1),
    ) -> None:
        super().__init__()
        self.up_axis = check_count(up_axis, "up_axis", minimum=0, maximum=2)
        self.rotate = check_flag(rotate, "rotate")
        self.scale, self.stretch = _check_range(scale, "scale"), _check_range(stretch, "stretch")
        self.jitter = check_not_negative(jitter, "jitter")
        is_count = not (n_points is None or (isinstance(n_points, float) and 0 < n_points < 1))
        self.n_points: Any = check_count(n_points, "n_points") if is_count else n_points

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments that build an equal module."""
        names = ("up_axis", "rotate", "scale", "jitter", "n_points")
        # Checkpoints know a module by its repr, and those from before `stretch` must still match.
        more = () if self.stretch == (1, 1) else ("stretch",)
        return {name: getattr(self, name) for name in names + more}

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
        """Return `clouds` stretched, turned and scaled, which changes shapes but not sampling."""
        clouds = _checked(clouds, generator)
        one_each = (*clouds.shape[:-2], 1)
        clouds = _times_factors(clouds, self.stretch, (*one_each, clouds.shape[-1]), generator)
        if self.rotate:
            angles = 2 * math.pi * _draw(torch.rand, one_each, clouds, generator)
            clouds = turn(clouds, angles.cos(), angles.sin(), self.up_axis, "rotate=True")
        return _times_factors(clouds, self.scale, (*one_each, 1), generator)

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
            count = self.n_points * (clouds.shape[-2] if self.n_points < 1 else 1)
            rows = keys.topk(max(1, round(count)), sorted=False).indices
            clouds = clouds.gather(-2, rows.unsqueeze(-1).expand(*rows.shape, clouds.shape[-1]))
        if self.jitter:
            clouds = clouds + self.jitter * _draw(torch.randn, clouds.shape, clouds, generator)
        return clouds


def _check_range(factors: Sequence[float], name: str) -> tuple[float, float]:
    if not isinstance(factors, Sequence) or len(factors) != 2:
        raise ValueError(f"{name} must be a pair (smallest, largest), got {factors!r}")
    low, high = (check_positive(factor, f"each of {name}") for factor in factors)
    if low > high:
        raise ValueError(f"{name} must have its smallest factor first, got {factors!r}")
    return low, high


def _times_factors(
    clouds: Tensor, bounds: tuple[float, float], shape: Sequence[int], rng: torch.Generator | None
) -> Tensor:
    """Multiply `clouds` by uniform factors of this `shape`. Bounds of (1, 1) draw nothing."""
    if bounds == (1, 1):
        return clouds
    low, high = bounds
    return clouds * (low + (high - low) * _draw(torch.rand, shape, clouds, rng))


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
