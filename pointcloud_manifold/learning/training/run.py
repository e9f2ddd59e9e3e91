"""The training loop.

Every rank holds the whole data set, draws the same batches, and computes the loss on its shard of
each. All random numbers follow from one seed and the step's index. So the result does not depend
on the number of ranks, and a resumed run ends exactly where an uninterrupted one does.
"""

import contextlib
import itertools
import math
import os
import random
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, distributed
from tqdm import tqdm  # type: ignore[import-untyped]

from pointcloud_manifold._units import check_one_unit
from pointcloud_manifold._validation import as_generator
from pointcloud_manifold.learning._units import Units
from pointcloud_manifold.learning.clouds import as_data_set, check_no_data_points
from pointcloud_manifold.learning.training._checkpoint import (
    Checkpoint,
    Curves,
    Snapshot,
    differences,
    identify,
)
from pointcloud_manifold.learning.training.config import TrainingConfig
from pointcloud_manifold.learning.training.objective import Objective, Step, seeded_torch
from pointcloud_manifold.ops.runtime import dispatch

if TYPE_CHECKING:
    from lightning.fabric import Fabric

#: A run has diverged if it ends at this many times its first loss, which is of order one.
_DIVERGENCE_RATIO = 1e6


@contextlib.contextmanager
def start_run(
    estimator: Any, config: TrainingConfig, clouds: Tensor, validation_clouds: Any, **inputs: Any
) -> Iterator["Run"]:
    """Start the ranks, open the checkpoint, and yield the run of `estimator` on `clouds`.

    `inputs` is whatever else decides the result, such as labels. Like the clouds and the
    parameters, it must be the same on all ranks and in the checkpoint.
    """
    check_no_data_points(clouds, "clouds")
    check_one_unit(clouds)
    held = None if validation_clouds is None else _check_held(validation_clouds, clouds, config)
    n_held = math.ceil(round(config.held_fraction * len(clouds), 6))
    if n_held >= len(clouds):
        raise ValueError(
            f"validation_fraction must leave clouds to train on, got {config.held_fraction} "
            f"of {len(clouds)}"
        )
    seed = int(as_generator(config.random_state).integers(2**63))
    with _own_process_state(), contextlib.ExitStack() as stack:
        # Importing Lightning changes the environment and draws from Python's global generator.
        python_random_state = random.getstate()
        from pointcloud_manifold.learning.training._launch import launch

        random.setstate(python_random_state)
        fabric = stack.enter_context(launch(config, min(config.batch_size, len(clouds) - n_held)))
        seed, checkpoint = fabric.broadcast(seed), None
        if config.checkpoint_dir or fabric.world_size > 1:
            inputs |= {"clouds": clouds, "validation_clouds": held}
            identity = identify(
                {"estimator": type(estimator).__name__} | inputs | config.identifying
            )
            _check_ranks_agree(identity, fabric)
            if config.checkpoint_dir:
                checkpoint = Checkpoint(config.checkpoint_dir, identity, config, fabric)
                seed = checkpoint.open(seed, stack)
        yield Run(config, fabric, checkpoint, seed, clouds, held, n_held)


class Run:
    """A run that is ready to train.

    Attributes
    ----------
    seed : int
        The same on all ranks, and the checkpoint's if there is one.
    generator : torch.Generator
        For the initial weights. The order of the batches is drawn from it afterwards.
    clouds, held : Tensor
        The clouds to train on and those to validate on. `held` may be None.
    rows, held_rows : Tensor
        Their indices among the clouds given to ``fit``, as split by a ``validation_fraction``.
    """

    def __init__(
        self,
        config: TrainingConfig,
        fabric: "Fabric",
        checkpoint: Checkpoint | None,
        seed: int,
        clouds: Tensor,
        held: Tensor | None,
        n_held: int,
    ) -> None:
        self.config, self.fabric, self._checkpoint, self.seed = config, fabric, checkpoint, seed
        self.generator = torch.Generator().manual_seed(seed)
        order = torch.from_numpy(np.random.default_rng([seed, 0, 0]).permutation(len(clouds)))
        self.rows, self.held_rows = order[n_held:].sort().values, order[:n_held]
        self.clouds = clouds[self.rows] if n_held else clouds
        self.held = clouds[self.held_rows] if n_held else held
        self._batch_size = min(config.batch_size, len(self.clouds))

    def standardize(self) -> Units:
        """Give `clouds` and `held` the networks' units and precision, and return those units."""
        units, dtype = Units.of(self.clouds), self.config.dtype
        self.clouds = units.remove(self.clouds, dtype)
        self.held = None if self.held is None else units.remove(self.held, dtype)
        return units

    def train(self, objective: Objective) -> dict[str, np.ndarray]:
        """Train `objective` on the run's clouds.

        It ends on the CPU and in evaluation mode, the same on all ranks. Returns the recorded
        curves, with "validation" and "validation_steps" if there are `held` clouds.
        """
        config, checkpoint = self.config, self._checkpoint
        self._objective = objective.to(self.fabric.device).train()
        weights = [weight for weight in objective.parameters() if weight.requires_grad]
        self._adam = torch.optim.Adam(
            weights, betas=config.betas, weight_decay=config.weight_decay, fused=True
        )
        self._curves: Curves = checkpoint.restore(objective, self._adam) if checkpoint else {}
        self._n_done = checkpoint.step if checkpoint else 0
        try:
            self._take_steps(self.clouds, self.held)
        except FloatingPointError as error:
            advice = f"try a learning_rate below {config.learning_rate:g}"
            if config.precision == "16-mixed":
                advice += ", or precision='bf16-mixed'"
            if checkpoint and checkpoint.step:
                advice += f". '{checkpoint.path}' keeps step {checkpoint.step}"
            raise FloatingPointError(
                f"training diverged: {error} after {self._n_done} steps; {advice}"
            ) from error
        objective.cpu().eval()
        return {name: np.array(values) for name, values in self._curves.items()}

    def _take_steps(self, clouds: Tensor, held: Tensor | None) -> None:
        config, fabric, first = self.config, self.fabric, self._n_done
        per_epoch = len(clouds) // self._batch_size
        n_steps, validate_every = config.n_steps(per_epoch), config.validate_every or per_epoch
        if first == n_steps:
            return
        # Unlike this, `fabric.setup` would round the clouds to half precision, targets and all.
        model = fabric.strategy.setup_module(self._objective)
        hidden = not (config.progress_bar and fabric.is_global_zero)
        batches = itertools.islice(self._shuffled_batches(len(clouds)), first, n_steps)
        bar = tqdm(total=n_steps, initial=first, desc="Training", unit="step", disable=hidden)
        with bar:
            for index, rows in enumerate(batches, first):
                is_due = index > first and index % config.checkpoint_every == 0
                snapshot = self._snapshot() if is_due and self._checkpoint else None
                step = Step(index, n_steps, rows, self.seed, fabric)
                with self._seeded_modules(index):
                    with fabric.autocast():
                        loss = model(clouds[rows].to(fabric.device, non_blocking=True), step)
                    # Only now are the snapshot's weights known to give a finite loss.
                    self._save(snapshot)
                    self._adam.param_groups[0]["lr"] = config.learning_rate_at(index, n_steps)
                    fabric.backward(loss)
                    fabric.strategy.optimizer_step(self._adam)
                    self._adam.zero_grad()
                    self._n_done = done = index + 1
                    if held is not None and (done % validate_every == 0 or done == n_steps):
                        error = step.finite_sum("validation error", self._validate(held))
                        step.recorded |= {"validation": error, "validation_steps": done}
                for name, value in step.recorded.items():
                    self._curves.setdefault(name, []).append(value)
                bar.set_postfix_str(f"loss={step.recorded['loss']:.3g}", refresh=False)
                bar.update()
        self._finish(clouds[rows], Step(n_steps, n_steps, rows, self.seed, fabric))

    @torch.no_grad()
    def _finish(self, batch: Tensor, step: Step) -> None:
        """Check the final model and save it. No later step would show that the last one failed."""
        self._broadcast_buffers()
        snapshot = self._snapshot()
        with self._seeded_modules(step.index):
            self._objective.eval()(batch.to(self.fabric.device), step)
        first, last = self._curves["loss"][0], step.recorded["loss"]
        if last > _DIVERGENCE_RATIO * max(first, 1):
            raise FloatingPointError(f"the loss rose from {first:.3g} to {last:.3g}")
        self._save(snapshot)

    @torch.no_grad()
    def _validate(self, clouds: Tensor) -> Tensor:
        """Return this rank's part of the mean error of the held-out `clouds`."""
        objective, fabric, count = self._objective, self.fabric, len(clouds)
        size = self._batch_size / (1 if objective.compares_clouds else fabric.world_size)
        # A contrastive loss needs batches of mixed classes, and of at least two clouds.
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        batches = order.tensor_split(max(1, min(math.ceil(count / size), count // 2)))
        total = clouds.new_zeros((), device=fabric.device)
        self._broadcast_buffers()
        objective.eval()
        with fabric.autocast():
            for rows in batches[fabric.global_rank :: fabric.world_size]:
                total += objective.validate(clouds[rows].to(fabric.device), rows) * len(rows)
        objective.train()
        return total / count

    def _shuffled_batches(self, n_clouds: int) -> Iterator[Tensor]:
        """Yield the rows of full batches without end, in a new order for each epoch."""
        while True:
            order = torch.randperm(n_clouds, generator=self.generator)
            yield from order.split(self._batch_size)[: n_clouds // self._batch_size]

    def _seeded_modules(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Return a context that seeds a user's dropout and the like, differently on each rank."""
        if not self.config.has_users_modules:
            return contextlib.nullcontext()
        rng = np.random.default_rng([self.seed, index, 2 + self.fabric.global_rank])
        return seeded_torch(int(rng.integers(2**63)), self.fabric.device)

    def _broadcast_buffers(self) -> None:
        """Give all ranks the running statistics of rank 0, as DDP does before each step."""
        if self.fabric.world_size > 1:
            for buffer in self._objective.buffers():
                distributed.broadcast(buffer, 0)

    def _snapshot(self) -> Snapshot | None:
        """Check that the weights are finite, and copy the run's state if it has a checkpoint."""
        for name, weight in self._objective.named_parameters():
            if weight.requires_grad and not weight.isfinite().all():
                raise FloatingPointError(f"the weights {name!r} turned NaN or infinite")
        state = self._n_done, self._objective, self._adam, self._curves
        return self._checkpoint.snapshot(*state) if self._checkpoint else None

    def _save(self, snapshot: Snapshot | None) -> None:
        if self._checkpoint and snapshot:
            self._checkpoint.write(snapshot)


def _check_held(value: Any, clouds: Tensor, config: TrainingConfig) -> Tensor:
    """Return the argument ``validation_clouds`` as a data set that goes with `clouds`."""
    if config.held_fraction:
        raise ValueError("give validation_clouds or a validation_fraction, got both")
    held = as_data_set(value, "validation_clouds")
    if held.shape[-1] != clouds.shape[-1]:
        raise ValueError(
            f"validation_clouds must have the clouds' {clouds.shape[-1]} dimensions, "
            f"got shape {tuple(held.shape)}"
        )
    check_no_data_points(held, "validation_clouds")
    return held


def _check_ranks_agree(identity: dict[str, Any], fabric: "Fabric") -> None:
    first = fabric.broadcast(identity)
    for rank in range(1, fabric.world_size):
        if found := fabric.broadcast(differences(identity, first), src=rank):
            raise ValueError(
                "every rank must be given the same clouds and settings, but rank "
                f"{rank} differs from rank 0: {found}"
            )


@contextlib.contextmanager
def _own_process_state() -> Iterator[None]:
    """Train with gradients and without the caller's autocast, and leave the process as it was.

    Lightning and torch's optimizers set environment variables, warning filters and thread counts.
    """
    environment, n_threads = dict(os.environ), torch.get_num_threads()
    try:
        with (
            warnings.catch_warnings(),
            torch.inference_mode(False),
            torch.enable_grad(),
            dispatch.no_autocast(),
        ):
            yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment.items() - os.environ.items())
        if torch.get_num_threads() != n_threads:
            torch.set_num_threads(n_threads)
