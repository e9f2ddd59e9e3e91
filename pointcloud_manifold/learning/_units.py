"""Standardize clouds for the networks, and let fitted networks work in the data's own units."""

import itertools
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold._limits import check_length
from pointcloud_manifold._validation import all_finite, as_cloud
from pointcloud_manifold.learning.clouds import check_no_data_points
from pointcloud_manifold.nn import MLPDecoder
from pointcloud_manifold.ops.runtime.chunks import chunk_size, map_chunks

#: Clouds whose centroids scatter by more than this many cloud radii draw a warning.
_MAX_SCATTER = 10
#: About how many activations a network holds for each point, and for each cloud as a whole.
_ACTIVATIONS_PER_POINT, _ACTIVATIONS_PER_CLOUD = 128, 2**16


class Units(nn.Module):
    """One shift and one scale, applied in the data's precision, which may exceed the networks'."""

    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)

    @classmethod
    def of(cls, clouds: Tensor) -> Self:
        """Return the units that give `clouds`, ``(N, n, D)``, zero mean and unit variance."""
        variances, centroids = map_chunks(
            lambda part: torch.stack(torch.var_mean(part.double(), dim=1, correction=0), dim=1),
            clouds,
            entries_each=clouds[0].numel(),
        ).unbind(1)
        within, between = variances.mean(), centroids.var(dim=0, correction=0).mean()
        if within == 0:
            raise ValueError("clouds must have distinct points, got all identical ones in each")
        check_length(float(within.sqrt()), "the clouds' standard deviation")
        if between > _MAX_SCATTER**2 * within:
            warnings.warn(
                f"the clouds lie about {float(between / within) ** 0.5:.3g} times their own radius "
                "apart, so the codes will describe their places rather than their shapes: "
                "subtract each cloud's mean first",
                stacklevel=4,
            )
        return cls(centroids.mean(dim=0).to(clouds.dtype), (within + between).sqrt().to(clouds))

    def remove(self, clouds: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `clouds` standardized, and only then rounded to `dtype`."""
        return (clouds - self.centre).div_(self.scale).to(dtype)

    def restore(self, clouds: Tensor) -> Tensor:
        """Return standardized `clouds` in the data's units and precision."""
        return torch.addcmul(self.centre, clouds.to(self.centre.dtype), self.scale)


class _InUnits(nn.Module):
    #: What the network's inputs are called in errors, and how many axes one of them has.
    _INPUT_NAME: str
    _INPUT_NDIM: int

    def __init__(self, network: nn.Module, units: Units) -> None:
        super().__init__()
        self.network = network
        # Each network has its own module of units, so that it can move to another device alone.
        self.units = Units(units.centre.clone(), units.scale.clone())

    @property
    def _network_dtype(self) -> torch.dtype:
        tensors = itertools.chain(self.network.parameters(), self.network.buffers())
        return next((x.dtype for x in tensors if x.is_floating_point()), self.units.centre.dtype)

    def _batched(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """Call `function` with exactly one batch axis, which is all that a user's module takes."""
        batch, shape = inputs.shape[: -self._INPUT_NDIM], inputs.shape[-self._INPUT_NDIM :]
        if len(batch) == 1:
            return function(inputs)
        result = function(inputs.reshape(batch.numel(), *shape))
        return result.reshape(*batch, *result.shape[1:])

    @torch.no_grad()
    def in_chunks(
        self, inputs: Tensor, n_points: int, function: Callable[[Tensor], Tensor] | None = None
    ) -> np.ndarray:
        """Apply this module, or `function`, to many inputs, each for a cloud of `n_points`."""
        per_point = 1 if isinstance(self.network, MLPDecoder) else _ACTIVATIONS_PER_POINT
        size = chunk_size(max(n_points * per_point, _ACTIVATIONS_PER_CLOUD))
        call, device = function or self, self.units.centre.device
        result = self._batched(
            lambda flat: torch.cat([call(part.to(device)).cpu() for part in flat.split(size)]),
            inputs,
        )
        return check_output(result, self._INPUT_NAME).numpy()


class EncoderInUnits(_InUnits):
    """An encoder of clouds in the data's units."""

    _INPUT_NAME, _INPUT_NDIM = "clouds", 2

    def forward(self, clouds: Tensor) -> Tensor:
        """Return codes in the data's precision."""
        codes = self._batched(self.network, self.units.remove(clouds, self._network_dtype))
        return codes.to(self.units.centre.dtype)

    def point_features(self, clouds: Tensor) -> Tensor:
        """Return the features ``(B, n, C)`` that the network pools, in its own precision."""
        if (method := getattr(self.network, "point_features", None)) is None:
            raise ValueError(
                "the encoder must have a method point_features, as that of architecture='mlp' "
                f"has, got a {type(self.network).__name__}"
            )
        return method(self.units.remove(clouds, self._network_dtype))

    def as_input(self, clouds: Any) -> Tensor:
        """Return the argument `clouds` on the CPU, if they are like the training clouds."""
        data, dim = as_cloud(clouds, "clouds").detach().cpu(), len(self.units.centre)
        if data.shape[-1] != dim:
            raise ValueError(
                f"clouds must have shape (..., n_points, {dim}) as in fit, got {tuple(data.shape)}"
            )
        check_no_data_points(data.reshape(-1, *data.shape[-2:]), "clouds", float(self.units.scale))
        return data


class DecoderInUnits(_InUnits):
    """A decoder to clouds in the data's units."""

    _INPUT_NAME, _INPUT_NDIM = "codes", 1

    def forward(self, codes: Tensor) -> Tensor:
        """Return clouds in the data's precision, from codes of any precision."""
        # The network gets a copy, since a user's may work in place.
        clouds = self._batched(self.network, codes.to(self._network_dtype, copy=True))
        return self.units.restore(clouds)


def check_output(output: Tensor, name: str) -> Tensor:
    """Return a network's `output` for the finite input `name`, unless it has overflowed."""
    if not all_finite(output):
        raise ValueError(
            f"{name} made the network's output NaN or infinite: expected {name} of about the size "
            "of those in fit"
        )
    return output
