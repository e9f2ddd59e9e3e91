"""The processes of a training run, which leaves each of them as it was found."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from pointcloud_manifold.learning.training.config import Plan

T = TypeVar("T")


class Team:
    """The processes that train one model, as one of them sees them.

    Without a Lightning `fabric`, it is this process on the CPU.
    """

    def __init__(self, fabric: Any = None, may_skip_weights: bool = False) -> None:
        self.device, self.rank, self.size = torch.device("cpu"), 0, 1
        if fabric is not None:
            self.device, self.rank, self.size = fabric.device, fabric.global_rank, fabric.world_size
        self._fabric, self._may_skip_weights = fabric, may_skip_weights

    def share(self, batch: Tensor) -> Tensor:
        """Return this rank's rows of `batch`."""
        return batch if self.size == 1 else batch.tensor_split(self.size)[self.rank]

    def sum(self, value: Tensor) -> float:
        """Return the sum of a scalar over the ranks."""
        if self.size > 1:
            value = value.detach().clone()
            distributed.all_reduce(value)
        return value.item()

    def gather(self, value: T) -> list[T]:
        """Return the values of all ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def on_first(self, task: Callable[[], Any]) -> Any:
        """Run `task` on rank 0 alone; all ranks get its result, or its error."""
        if self.size == 1:
            return task()
        outcome: tuple[Any, Exception | None] = (None, None)
        try:
            outcome = (task() if self.rank == 0 else None, None)
        except (ValueError, OSError) as error:
            outcome = (None, error)
        result, failure = self._fabric.strategy.broadcast(outcome)
        if failure is not None:
            raise failure
        return result

    def averaging(self, module: nn.Module) -> nn.Module:
        """Return `module` wrapped so that its gradients are averaged over the ranks."""
        if self._fabric is None:
            return module
        if self.size > 1 and self._may_skip_weights:
            module = _WithSpareWeight(module, self.device)
        return self._fabric.strategy.setup_module(module)

    def copy_buffers(self, module: nn.Module) -> None:
        """Give all ranks the buffers of rank 0, as DDP does before each step."""
        if self.size > 1:
            for buffer in module.buffers():
                distributed.broadcast(buffer, 0)


class _WithSpareWeight(nn.Module):
    """DDP, when told to look for unused weights, writes a warning to stderr if it finds none."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.module = module
        self.spare = nn.Parameter(torch.zeros(1, device=device))

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)


@contextlib.contextmanager
def launched(plan: Plan, batch_size: int) -> Iterator[Team]:
    """Yield the team that `plan` asks for."""
    with _restoring_process():
        hardware = {name: str(value) for name, value in plan.hardware.items()}
        if hardware == {"accelerator": "cpu", "devices": "1", "num_nodes": "1"}:
            yield Team()
        else:  # Importing Lightning takes seconds.
            from pointcloud_manifold.learning.training._launch import launched_fabric

            with launched_fabric(plan, batch_size) as fabric:
                yield Team(fabric, plan.has_users_modules)


@contextlib.contextmanager
def _restoring_process() -> Iterator[None]:
    """Undo what Lightning and torch's optimizers do to the environment, warnings and threads."""
    before, n_threads = dict(os.environ), torch.get_num_threads()
    try:
        with warnings.catch_warnings():
            yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())
        if torch.get_num_threads() != n_threads:
            torch.set_num_threads(n_threads)
