"""Standardize clouds for the networks, and let fitted networks work in the data's own units."""

import contextlib
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold._limits import check_length
from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import all_finite
from pointcloud_manifold.learning.clouds import check_no_data_point
from pointcloud_manifold.learning.sources import CloudSource
from pointcloud_manifold.nn import MLPDecoder
from pointcloud_manifold.nn.turns import turn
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
        check_length(float(within.sqrt()), "the clouds' standard deviation")
        if between > _MAX_SCATTER**2 * within:
            warnings.warn(
                f"the clouds lie about {float(between / within) ** 0.5:.3g} times their own radius "
                "apart, so the codes will describe their places rather than their shapes: "
                "subtract each cloud's mean first",
                stacklevel=9,
            )
        return cls(centroids.mean(dim=0).to(clouds.dtype), (within + between).sqrt().to(clouds))

    def remove(self, clouds: Tensor, dtype: torch.dtype) -> Tensor:
        """Return `clouds` standardized, and only then rounded to `dtype`."""
        return (clouds - self.centre).div_(self.scale).to(dtype)

    def restore(self, clouds: Tensor) -> Tensor:
        """Return standardized `clouds` in the data's units and precision."""
        return torch.addcmul(self.centre, clouds.to(self.centre.dtype), self.scale)


class _InUnits(nn.Module):
    #: How many axes one of the network's inputs has.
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

    def _chunk_size(self, n_points: int) -> int:
        """Return how many clouds of `n_points` the network takes or gives at a time."""
        per_point = 1 if isinstance(self.network, MLPDecoder) else _ACTIVATIONS_PER_POINT
        return chunk_size(max(n_points * per_point, _ACTIVATIONS_PER_CLOUD))


class EncoderInUnits(_InUnits):
    """An encoder of clouds in the data's units."""

    _INPUT_NDIM = 2

    def forward(self, clouds: Tensor) -> Tensor:
        """Return codes in the data's precision."""
        codes = self._batched(self.network, self.units.remove(clouds, self._network_dtype))
        return codes.to(self.units.centre.dtype)

    def weights(self) -> dict[str, Tensor]:
        """Return the state, by the names that it has in a file."""
        return self.units.state_dict(prefix="units/") | self.network.state_dict(prefix="encoder/")

    def pooled_over_turns(self, clouds: Tensor, n_turns: int, up_axis: int) -> Tensor:
        """Return the maximum of the codes over `n_turns` equal turns about the data's centre."""
        codes = self(clouds)
        for angle in (2 * math.pi * index / n_turns for index in range(1, n_turns)):
            centred = self.units.remove(clouds, self._network_dtype)
            turned = turn(centred, math.cos(angle), math.sin(angle), up_axis, f"n_turns={n_turns}")
            codes = torch.maximum(codes, self.network(turned))
        return codes

    def point_features(self, clouds: Tensor) -> Tensor:
        """Return the features ``(B, n, C)`` that the network pools, in its own precision."""
        if (method := getattr(self.network, "point_features", None)) is None:
            raise ValueError(
                "the encoder must have a method point_features, as that of architecture='mlp' "
                f"has, got a {type(self.network).__name__}"
            )
        return method(self.units.remove(clouds, self._network_dtype))

    @torch.no_grad()
    def map_clouds(self, clouds: Any, function: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Apply `function` to a user's `clouds`, in checked batches ``(B, n, D)`` on our device.

        The result has the clouds' batch axes. If its entries differ in shape, they are objects.
        """
        source = clouds if isinstance(clouds, CloudSource) else CloudSource(clouds, "clouds")
        results = []
        with contextlib.closing(source), progress("Encoding", len(source)) as bar:
            for batch in self._batches(source):
                result = function(batch.to(self.units.centre.device))
                results.append(check_output(result, "clouds").cpu().numpy())
                bar.update(len(batch))
        if len({result.shape[1:] for result in results}) > 1:
            return np.fromiter(itertools.chain.from_iterable(results), object)
        return np.concatenate(results).reshape(*source.batch_shape, *results[0].shape[1:])

    def _batches(self, source: CloudSource) -> Iterator[Tensor]:
        """Yield batches of neighbours that have the same size; for no clouds, one empty batch."""
        dim, radius = len(self.units.centre), float(self.units.scale)
        if not len(source):
            yield self.units.centre.new_zeros(0, source.n_points or 1, dim)
        for items in source.read_rows(range(len(source))):
            for row, cloud in zip(items.request.rows, items.clouds, strict=True):
                if cloud.shape[1] != dim:
                    raise ValueError(
                        f"clouds must have shape (..., n_points, {dim}) as in fit, got "
                        f"{cloud.shape} for cloud {source.index_of(row)}"
                    )
                check_no_data_point(cloud, "clouds", source.index_of(row), radius)
            for n_points, alike in itertools.groupby(items.clouds, len):
                yield from torch.from_numpy(np.stack(list(alike))).split(self._chunk_size(n_points))


class DecoderInUnits(_InUnits):
    """A decoder to clouds in the data's units."""

    _INPUT_NDIM = 1

    def forward(self, codes: Tensor) -> Tensor:
        """Return clouds in the data's precision, from codes of any precision."""
        # The network gets a copy, since a user's may work in place.
        clouds = self._batched(self.network, codes.to(self._network_dtype, copy=True))
        return self.units.restore(clouds)

    @torch.no_grad()
    def in_chunks(self, codes: Tensor, n_points: int) -> np.ndarray:
        """Decode many `codes`, each to a cloud of `n_points`."""
        size, device = self._chunk_size(n_points), self.units.centre.device
        clouds = self._batched(
            lambda flat: torch.cat([self(part.to(device)).cpu() for part in flat.split(size)]),
            codes,
        )
        return check_output(clouds, "codes").numpy()


def check_output(output: Tensor, name: str) -> Tensor:
    """Return a network's `output` for the finite input `name`, unless it has overflowed."""
    if not all_finite(output):
        raise ValueError(
            f"{name} made the network's output NaN or infinite: expected {name} of about the size "
            "of those in fit"
        )
    return output
