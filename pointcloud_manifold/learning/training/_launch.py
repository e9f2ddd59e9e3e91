"""Find devices and start ranks through Lightning, quietly."""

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
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.fabric.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.fabric.utilities.warnings import PossibleUserWarning
from torch import distributed

from pointcloud_manifold.learning.training.config import Plan

_BANNER_LOGGERS = (
    "lightning.pytorch.utilities.rank_zero",
    "lightning.fabric.utilities.rank_zero",
    "lightning.fabric.utilities.distributed",
)


@contextlib.contextmanager
def launched_fabric(plan: Plan, batch_size: int) -> Iterator[Fabric]:
    """Yield the hardware that `plan` asks for, starting its other ranks.

    The process group of several ranks stays open, as they all go on through the same script.
    """
    hardware = plan.hardware
    with _quiet(), contextlib.ExitStack() as stack:
        try:
            # With its own choice of environment, Lightning would join a surrounding SLURM job.
            fabric = Fabric(**hardware, plugins=[LightningEnvironment()])
        except (ValueError, TypeError, RuntimeError, MisconfigurationException) as error:
            raise ValueError(
                "accelerator and devices must name hardware that is here, got "
                f"{hardware['accelerator']!r} and {hardware['devices']!r}: {error}"
            ) from error
        if hardware["num_nodes"] > 1 or not isinstance(fabric.strategy, SingleDeviceStrategy):
            fabric = _distributed(hardware, plan.has_users_modules)
        if fabric.world_size > batch_size:
            raise ValueError(
                f"batch_size and the number of clouds must be at least the {fabric.world_size} "
                f"ranks that share each batch, got batches of {batch_size}"
            )
        if fabric.device.type == "cuda":
            stack.enter_context(torch.cuda.device(fabric.device))
        had_group = _has_group()
        fabric.launch()
        if _has_group() and not had_group:
            atexit.register(_close_group)
        yield fabric


class _RunningRanks(LightningEnvironment):
    """The ranks of a process group that is already open, as after an earlier fit."""

    @property
    def creates_processes_externally(self) -> bool:
        return True


def _distributed(hardware: dict[str, Any], may_skip_weights: bool) -> Fabric:
    if not (hasattr(sys, "ps1") or sys.flags.interactive):
        strategy = DDPStrategy(find_unused_parameters=may_skip_weights)
        plugins: list[Any] = [_RunningRanks()] if _has_group() else []
        fabric = Fabric(**hardware, strategy=strategy, plugins=plugins)
        if _has_group():
            asked = (fabric.global_rank, fabric.world_size)
            found = (distributed.get_rank(), distributed.get_world_size())
            if asked != found:
                raise ValueError(
                    "devices, num_nodes and LOCAL_RANK must match the open process group, in which "
                    f"(rank, size) is {found}, got {asked}"
                )
        script = getattr(sys.modules["__main__"], "__file__", "")
        environment: Any = strategy.cluster_environment
        if environment.creates_processes_externally or (
            os.path.isfile(script) and multiprocessing.parent_process() is None
        ):
            return fabric
    raise ValueError(
        f"devices={hardware['devices']!r} and num_nodes={hardware['num_nodes']} need a script, "
        "since each further rank runs it again from the top. In a notebook, at a prompt or in a "
        "worker of n_jobs, use one device"
    )


def _has_group() -> bool:
    return distributed.is_available() and distributed.is_initialized()


def _close_group() -> None:
    if _has_group():
        distributed.destroy_process_group()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hide Lightning's banners and tips, and warnings that our users cannot act on."""

    def is_serious(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING

    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        for category in (DeprecationWarning, FutureWarning):
            warnings.filterwarnings("ignore", category=category, module=r"lightning\.")
        for logger in map(logging.getLogger, _BANNER_LOGGERS):
            logger.addFilter(is_serious)
            stack.callback(logger.removeFilter, is_serious)
        yield
