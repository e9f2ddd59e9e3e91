"""The interface between the training loop and the model that it trains."""

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold.learning.training.data import Batch

if TYPE_CHECKING:
    from lightning.fabric import Fabric


class Step:
    """One training step. Its random numbers depend only on the run's seed and on `index`.

    Attributes
    ----------
    index, n_steps : int
    rows : Tensor
        The indices of the whole batch among the training clouds, on the CPU.
    parts : ndarray of shape (B, n), or None
        The part of each point of the whole batch, if the clouds are read with those.
    rng : numpy.random.Generator
        The same on all ranks.
    recorded : dict of float
        This step's entries of the training curves.
    """

    def __init__(self, index: int, n_steps: int, batch: Batch, seed: int, fabric: "Fabric") -> None:
        self.index, self.n_steps, self._fabric = index, n_steps, fabric
        self.rows, self.parts = batch.rows, batch.parts
        self.rng = np.random.default_rng([seed, index, 1])
        self.recorded: dict[str, float] = {}

    @functools.cached_property
    def generator(self) -> torch.Generator:
        """A torch generator on the training device, the same on all ranks."""
        return torch.Generator(self._fabric.device).manual_seed(int(self.rng.integers(2**63)))

    def shard(self, batch: Tensor) -> Tensor:
        """Return this rank's part of the whole `batch`."""
        return batch.tensor_split(self._fabric.world_size)[self._fabric.global_rank]

    def record(self, name: str, mean: Tensor) -> Tensor:
        """Add the `mean` over this rank's shard to the curve `name`, if it is finite.

        Shards may differ in size. So `mean` is returned with the weight that makes the average
        over the ranks, which DDP takes of the gradients, equal to the mean over the whole batch.
        """
        n_ranks = self._fabric.world_size
        mean = mean * (len(self.shard(self.rows)) * n_ranks / len(self.rows))
        self.recorded[name] = self.finite_sum(name, mean) / n_ranks
        return mean

    def finite_sum(self, name: str, value: Tensor) -> float:
        """Return :func:`finite_sum` over this step's ranks."""
        return finite_sum(self._fabric, name, value)


class Objective(nn.Module):
    """The networks under training, and their loss.

    Attributes
    ----------
    hyperparameters : dict of float
        Settings that may have been left to a default. A checkpoint keeps them, so that a resumed
        run goes on with the values that it began with, even if a new release has other defaults.
    held_back : list of Tensor
        Weights that begin better than the others. Their learning rate starts at zero, and reaches
        that of the others after 40% of the steps.
    """

    #: Whether a cloud's loss depends on the others in its batch. If so, validation batches have
    #: the full batch size on any number of ranks.
    compares_clouds = False

    def __init__(self, **hyperparameters: float) -> None:
        super().__init__()
        self.hyperparameters = hyperparameters
        self.held_back: list[Tensor] = []

    def forward(self, clouds: Tensor, step: Step) -> Tensor:
        """Return this rank's loss, given the whole batch. It must record a curve named "loss"."""
        raise NotImplementedError

    def validate(self, clouds: Tensor, rows: Tensor) -> Tensor:
        """Return the mean error of these `rows` of the held-out clouds, on this rank alone."""
        raise NotImplementedError

    def synchronize(self, enabled: bool) -> None:
        """Set whether the modules that join the batches of all ranks do so."""


def finite_sum(fabric: "Fabric", name: str, value: Tensor) -> float:
    """Return the sum of `value` over the ranks. If it is not finite, they all raise.

    On a GPU the losses return NaN without raising, so this is what stops a diverging run.
    """
    total = float(fabric.strategy.all_reduce(value.detach().clone(), reduce_op="sum"))
    if not math.isfinite(total):
        raise FloatingPointError(f"the {name} turned NaN or infinite")
    return total


@contextlib.contextmanager
def seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators of the CPU and `device`, and restore them afterwards."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            torch.get_device_module(device).manual_seed(seed)
        yield
