"""Set up Lightning Fabric for a run: its device, its precision and its other ranks."""

import atexit
import contextlib
import logging
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from lightning.fabric import Fabric
from lightning.fabric.plugins import MixedPrecision
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from torch import distributed

from pointcloud_manifold.learning.training.config import TrainingConfig

_BANNER_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.distributed",
)


@contextlib.contextmanager
def launch(config: TrainingConfig, batch_size: int) -> Iterator[Fabric]:
    """Yield the Fabric that `config` asks for, after starting its other ranks.

    The process group of several ranks stays open, since they all go on through the same script.
    """
    with _quiet():
        fabric = _make_fabric(config)
    if fabric.world_size > batch_size:
        raise ValueError(
            f"batch_size and the number of clouds must be at least the {fabric.world_size} "
            f"ranks that share each batch, got batches of {batch_size}"
        )
    # Launching changes the current CUDA device, and this changes it back. At -1 it does nothing.
    with torch.cuda.device(fabric.device if fabric.device.type == "cuda" else -1):
        if isinstance(fabric.strategy, DDPStrategy):
            if not _has_process_group():
                atexit.register(_close_process_group)
            with _quiet():
                fabric.launch()
        yield fabric


def _make_fabric(config: TrainingConfig) -> Fabric:
    hardware = config.hardware
    try:
        # Left to detect its environment, a single device would join a surrounding SLURM job.
        found = Fabric(**hardware, plugins=[LightningEnvironment()])
    except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
        raise ValueError(
            "accelerator and devices must name hardware that is here, got "
            f"{hardware['accelerator']!r} and {hardware['devices']!r}: {error}"
        ) from error
    # "64-true" needs no plugin, as the networks are built in float64. Lightning's own would change
    # torch's default dtype, for all threads.
    is_mixed = config.precision.endswith("mixed")
    plugins: list[Any] = [_Autocast(config.precision, found.device.type)] if is_mixed else []
    if isinstance(found.strategy, SingleDeviceStrategy):
        return Fabric(**hardware, plugins=[LightningEnvironment(), *plugins]) if plugins else found
    if not (hasattr(sys, "ps1") or sys.flags.interactive):
        strategy: Any = DDPStrategy(find_unused_parameters=bool(config.users_modules))
        plugins += [_RunningRanks()] if _has_process_group() else []
        fabric = Fabric(**hardware, strategy=strategy, plugins=plugins)
        _check_process_group(fabric)
        script = getattr(sys.modules["__main__"], "__file__", "")
        can_start_ranks = os.path.isfile(script) and multiprocessing.parent_process() is None
        if can_start_ranks or strategy.cluster_environment.creates_processes_externally:
            return fabric
    raise ValueError(
        f"devices={hardware['devices']!r} and num_nodes={hardware['num_nodes']} need a script, "
        "since each further rank runs it again from the top. In a notebook, at a prompt or in a "
        "worker of n_jobs, use one device"
    )


class _Autocast(MixedPrecision):
    """Mixed precision without autocast's cache of weights.

    Our encoders make a pass without gradients first. In older versions of torch, a weight that is
    cached during that pass gets no gradient in the next.
    """

    def forward_context(self) -> torch.autocast:
        dtype = torch.float16 if self.precision == "16-mixed" else torch.bfloat16
        return torch.autocast(self.device, dtype, cache_enabled=False)


class _RunningRanks(LightningEnvironment):
    """Tells Fabric not to start ranks, since those of an earlier fit are still running."""

    creates_processes_externally = True


def _check_process_group(fabric: Fabric) -> None:
    """Refuse devices that differ from those of a process group that is already open."""
    asked = (fabric.global_rank, fabric.world_size)
    if _has_process_group() and asked != (
        found := (distributed.get_rank(), distributed.get_world_size())
    ):
        raise ValueError(
            "devices, num_nodes and LOCAL_RANK must match the open process group, in which "
            f"(rank, size) is {found}, got {asked}"
        )


def _has_process_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _close_process_group() -> None:
    if _has_process_group():
        distributed.destroy_process_group()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide Lightning's banners and tips, and warnings that our users cannot act on."""

    def is_serious(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        for logger in map(logging.getLogger, _BANNER_LOGGERS):
            logger.addFilter(is_serious)
            stack.callback(logger.removeFilter, is_serious)
        yield
