"""Let networks that work on clouds of unit size take and give the data's own units."""

import itertools
import warnings
from collections.abc import Callable
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import all_finite
from pointcloud_manifold.learning.labels import check_spread
from pointcloud_manifold.nn import MLPDecoder

#: Clouds whose centroids scatter by more than this many cloud radii draw a warning.
_MAX_SCATTER = 10
#: The most points, and the most clouds, that `in_chunks` sends through a network at once.
_POINTS_PER_CHUNK, _CLOUDS_PER_CHUNK = 2**15, 64


def check_output(output: Tensor, name: str) -> Tensor:
    """Return a network's `output` for the finite input `name`, unless that made it overflow."""
    if not all_finite(output):
        raise ValueError(
            f"{name} made the network's output NaN or infinite: expected {name} of about the size "
            "of those in fit"
        )
    return output


class Units(nn.Module):
    """One shift and one scale, applied in their own precision, which may exceed the networks'."""

    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)

    @classmethod
    def of(cls, clouds: Tensor) -> Self:
        """Return those that give `clouds`, ``(N, n, D)``, zero mean and unit variance."""
        # A part at a time is widened to float64, so the data set is not copied.
        parts = clouds.split(max(1, _POINTS_PER_CHUNK // clouds.shape[1]))
        if all((part == part[:, :1]).all() for part in parts):
            raise ValueError("clouds must have distinct points, got all identical ones in each")
        moments = [torch.var_mean(part.double(), dim=1, correction=0) for part in parts]
        variances, centroids = (torch.cat(column) for column in zip(*moments, strict=True))
        within, between = variances.mean(), centroids.var(dim=0, correction=0).mean()
        check_spread(float(within.sqrt()), "clouds")
        check_spread(float((within + between).sqrt()), "clouds")
        if between > _MAX_SCATTER**2 * within:
            warnings.warn(
                f"the clouds lie about {float(between / within) ** 0.5:.3g} times their own radius "
                "apart, so the codes will describe their places rather than their shapes: "
                "subtract each cloud's mean first",
                stacklevel=4,
            )
        centre, scale = centroids.mean(dim=0), (within + between).sqrt()
        return cls(centre.to(clouds.dtype), scale.to(clouds.dtype))

    def remove(self, clouds: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `clouds` standardized, and only then rounded to `dtype`."""
        return (clouds - self.centre).div_(self.scale).to(dtype)

    def restore(self, clouds: Tensor) -> Tensor:
        """Return standardized `clouds` in the data's units and precision."""
        return torch.addcmul(self.centre, clouds.to(self.centre.dtype), self.scale)


class _InUnits(nn.Module):
    #: What the network takes, and how many axes one of them has.
    _INPUT: str
    _ROW_NDIM: int

    def __init__(self, network: nn.Module, units: Units) -> None:
        super().__init__()
        self.network = network
        self.units = units

    @property
    def _network_dtype(self) -> torch.dtype:
        tensors = itertools.chain(self.network.parameters(), self.network.buffers())
        return next((x.dtype for x in tensors if x.is_floating_point()), self.units.centre.dtype)

    def _call(self, rows: Tensor) -> Tensor:
        """Give the network one batch axis, which is all that a user's module may take."""
        if rows.ndim == self._ROW_NDIM + 1:
            return self.network(rows)
        result = self.network(self._flat(rows))
        return result.reshape(*rows.shape[: -self._ROW_NDIM], *result.shape[1:])

    def _flat(self, rows: Tensor) -> Tensor:
        return rows.reshape(rows.shape[: -self._ROW_NDIM].numel(), *rows.shape[-self._ROW_NDIM :])

    @torch.no_grad()
    def in_chunks(
        self, data: Tensor, n_points: int, function: Callable[[Tensor], Tensor] | None = None
    ) -> np.ndarray:
        """Return the output, or `function`, of many inputs, each for a cloud of `n_points`."""
        size = min(_CLOUDS_PER_CHUNK, max(1, _POINTS_PER_CHUNK // n_points))
        if isinstance(self.network, MLPDecoder):  # It holds nothing for a point but its output.
            size = _CLOUDS_PER_CHUNK
        call, device = function or self, self.units.centre.device
        chunks = (call(chunk.to(device)).cpu() for chunk in self._flat(data).split(size))
        result = torch.cat([check_output(chunk, self._INPUT) for chunk in chunks])
        return result.reshape(*data.shape[: -self._ROW_NDIM], *result.shape[1:]).numpy()


class EncoderInUnits(_InUnits):
    """An encoder of clouds in the data's units."""

    _INPUT, _ROW_NDIM = "clouds", 2

    def forward(self, clouds: Tensor) -> Tensor:
        """Return codes in the data's precision."""
        codes = self._call(self.units.remove(clouds, self._network_dtype))
        return codes.to(self.units.centre.dtype)

    def point_features(self, clouds: Tensor) -> Tensor:
        """Return the features ``(B, n, C)`` that the network pools, in its own precision."""
        method = getattr(self.network, "point_features", None)
        if method is None:
            raise ValueError(
                "the encoder must have a method point_features, as that of architecture='mlp' "
                f"has, got a {type(self.network).__name__}"
            )
        return method(self.units.remove(clouds, self._network_dtype))


class DecoderInUnits(_InUnits):
    """A decoder to clouds in the data's units."""

    _INPUT, _ROW_NDIM = "codes", 1

    def forward(self, codes: Tensor) -> Tensor:
        """Return clouds in the data's precision, from codes of any precision."""
        return self.units.restore(self._call(codes.to(self._network_dtype, copy=True)))
