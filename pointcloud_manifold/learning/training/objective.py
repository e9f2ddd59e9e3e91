"""What a run asks of the model that it trains, and what it gives it at each step."""

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold.learning.training.team import Team


class Step:
    """One step of a run. Its draws depend only on the run's seed and on `index`.

    Attributes
    ----------
    index, n_steps : int
    rows : Tensor
        Of the whole batch among the training clouds, on the CPU.
    team : Team
        Its ``share`` picks this rank's part of the batch.
    terms : dict of float
        What was recorded.
    """

    def __init__(self, index: int, n_steps: int, rows: Tensor, seed: int, team: Team) -> None:
        self.index, self.n_steps, self.rows, self.team = index, n_steps, rows, team
        self.terms: dict[str, float] = {}
        self._seed = seed

    @functools.cached_property
    def rng(self) -> np.random.Generator:
        """A NumPy generator, the same on all ranks."""
        return np.random.default_rng([self._seed, self.index, 1])

    @functools.cached_property
    def generator(self) -> torch.Generator:
        """A torch generator on the team's device, the same on all ranks."""
        return torch.Generator(self.team.device).manual_seed(int(self.rng.integers(2**63)))

    def own_seed(self) -> int:
        """Return a seed that no other rank has."""
        entropy = [self._seed, self.index, 2 + self.team.rank]
        return int(np.random.default_rng(entropy).integers(2**63))

    def record(self, name: str, mean: Tensor) -> Tensor:
        """Add a term to the curve `name`, and stop all ranks together if it is not finite.

        Returns this rank's `mean` weighted so that the ranks' average is the whole batch's mean.
        """
        if self.team.size > 1:
            mean = mean * (len(self.team.share(self.rows)) * self.team.size / len(self.rows))
        self.terms[name] = self.team.sum(mean) / self.team.size
        if not math.isfinite(self.terms[name]):
            raise FloatingPointError(f"the {name} turned NaN or infinite")
        return mean


class Objective(nn.Module):
    """The networks under training, and their loss.

    Attributes
    ----------
    settled : dict of float
        Settings that may have been left to a default. A checkpoint keeps them, so a resumed run
        goes on with its own, whatever the default has become.
    """

    def __init__(self, **settled: float) -> None:
        super().__init__()
        self.settled = settled

    def forward(self, clouds: Tensor, step: Step) -> Tensor:
        """Return this rank's loss, given the whole batch. A term "loss" must be recorded."""
        raise NotImplementedError

    def validate(self, clouds: Tensor, rows: Tensor) -> Tensor:
        """Return the mean error of these `rows` of the held-out clouds, telling no other rank."""
        raise NotImplementedError

    def validation_batches(self, count: int, batch_size: int, team: Team) -> Sequence[Tensor]:
        """Return this rank's batches of rows among `count` held-out clouds."""
        return team.share(torch.arange(count)).split(math.ceil(batch_size / team.size))


@contextlib.contextmanager
def seeded_torch(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators of the CPU and `device`, and put them back afterwards."""
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        torch.default_generator.manual_seed(seed)
        if not on_cpu:
            torch.get_device_module(device).manual_seed(seed)
        yield
