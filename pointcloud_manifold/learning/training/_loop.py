"""The training loop.

Every rank reads the whole data set, draws the same batches, and computes the loss on its shard of
each. All random numbers follow from one seed and the step's index. So the result does not depend
on the number of ranks, and a resumed run ends exactly where an uninterrupted one does.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, distributed

from pointcloud_manifold.learning.sources import Request
from pointcloud_manifold.learning.training._checkpoint import (
    Curves,
    Draft,
    Snapshot,
    restore_state,
    take_snapshot,
)
from pointcloud_manifold.learning.training._monitor import Monitor
from pointcloud_manifold.learning.training.data import Batch
from pointcloud_manifold.learning.training.objective import (
    Objective,
    Step,
    finite_sum,
    seeded_torch,
)

if TYPE_CHECKING:
    from pointcloud_manifold.learning.training.run import Run

#: A run has diverged if it ends at this many times its first loss, which is of order one.
_DIVERGENCE_RATIO = 1e6
#: The share of the steps after which weights that are held back learn at the full rate.
_HELD_BACK_SHARE = 0.4


class Loop:
    """Trains an `objective`, which is on the run's device, from the `run`'s current seed.

    Attributes
    ----------
    n_done : int
        The number of steps taken.
    curves : dict of list
        What the steps recorded, with "validation" and "validation_steps" if clouds are held out.
    """

    def __init__(self, run: "Run", objective: Objective, monitor: Monitor) -> None:
        self._run, self._config, self._fabric = run, run.config, run.fabric
        self._objective, self._monitor, self.n_done = objective.train(), monitor, 0
        held_back = set(objective.held_back)
        others = [x for x in objective.parameters() if x.requires_grad and x not in held_back]
        groups: list[dict[str, Any]] = [{"params": others}, {"params": objective.held_back}]
        self._adam = torch.optim.Adam(
            groups, betas=run.config.betas, weight_decay=run.config.weight_decay, fused=True
        )
        self.curves: Curves = {}

    def restore(self, snapshot: Snapshot) -> None:
        """Go on from a `snapshot`."""
        state, tensors = snapshot
        self.n_done = state["step"]
        self.curves = restore_state(tensors, self._objective, self._adam)
        self._fabric.strategy.precision.load_state_dict(state["scaler"])
        self._monitor.load_state_dict(state.get("callbacks", {}))

    def snapshot(self) -> Snapshot:
        """Return a copy of the state."""
        state = {
            "step": self.n_done,
            "scaler": self._fabric.strategy.precision.state_dict(),
            "callbacks": self._monitor.state_dict(),
        }
        return state, take_snapshot(self._objective, self._adam, self.curves)

    def train(self, draft: Callable[[], Draft], bar: Any) -> None:
        """Take the remaining steps, and write a `draft` of the checkpoint whenever one is due."""
        monitor = self._monitor
        monitor.global_step = self.n_done
        self._objective.synchronize(self._fabric.world_size > 1)
        try:
            monitor.call("setup", "fit")
            monitor.call("on_fit_start")
            monitor.call("on_train_start")
            if self.n_done < self._run.n_steps:
                self._check_final_model(self._take_steps(draft, bar))
            monitor.call("on_train_end")
            monitor.call("on_fit_end")
            monitor.call("teardown", "fit")
        except BaseException as error:
            monitor.call("on_exception", error)
            raise
        self._objective.synchronize(False)

    def final_loss(self) -> float:
        """Return the mean error on the sample of the training clouds, which all runs share."""
        sample = self._run.clouds
        batches = ((rows, sample[rows]) for rows in self._evaluation_rows(len(sample)))
        return self._mean_error("final loss", batches, len(sample))

    def _take_steps(self, draft: Callable[[], Draft], bar: Any) -> Batch:
        """Train until the last step, or until a callback says stop. Returns the last batch."""
        run, monitor, first = self._run, self._monitor, self.n_done
        validate_every = self._config.validate_every or run.steps_per_epoch
        # Unlike this, `fabric.setup` would round the clouds to half precision, targets and all.
        model = self._fabric.strategy.setup_module(self._objective)
        for index, batch in enumerate(run.training.batches(self._requests()), first):
            monitor.current_epoch, position = divmod(index, run.steps_per_epoch)
            pending = None
            if run.checkpoint.path and index > first and index % self._config.checkpoint_every == 0:
                self._check_weights()
                pending = draft()
            if position == 0 or index == first:
                monitor.call("on_train_epoch_start")
            monitor.call("on_train_batch_start", batch.clouds, position)
            clouds = run.standardize(batch.clouds).to(self._fabric.device, non_blocking=True)
            step = Step(index, run.n_steps, batch, run.seed, self._fabric)
            rate = self._config.learning_rate_at(index, run.n_steps)
            with self._seeded_modules(index):
                with self._fabric.autocast():
                    loss = model(clouds, step)
                if pending:  # Only now are its weights known to give a finite loss.
                    run.checkpoint.write(pending)
                others, held_back = self._adam.param_groups
                others["lr"] = rate
                held_back["lr"] = rate * min(1, index / (_HELD_BACK_SHARE * run.n_steps)) ** 2
                self._fabric.backward(loss)
                self._fabric.strategy.optimizer_step(self._adam)
                self._adam.zero_grad()
            self.n_done = monitor.global_step = index + 1
            self._record(step.recorded)
            monitor.record(step.recorded | {"learning_rate": rate})
            bar.set_postfix_str(f"loss={step.recorded['loss']:.3g}", refresh=False)
            bar.update()
            monitor.call("on_train_batch_end", {"loss": loss.detach()}, batch.clouds, position)
            if self.n_done % validate_every == 0 or self.n_done == run.n_steps:
                self._validate()
            if position + 1 == run.steps_per_epoch or self.n_done == run.n_steps:
                monitor.call("on_train_epoch_end")
            if monitor.is_stopped():
                self._validate()
                break
        return batch

    def _requests(self) -> Iterator[Request]:
        """Yield the full batches of the remaining steps, in a new order for each epoch."""
        run, generator = self._run, self._run.generator
        orders = (torch.randperm(len(run.training), generator=generator) for _ in itertools.count())
        shape = run.steps_per_epoch, run.batch_size
        batches = itertools.chain.from_iterable(np.resize(order.numpy(), shape) for order in orders)
        for index, rows in itertools.islice(enumerate(batches), self.n_done, run.n_steps):
            seed = np.random.SeedSequence([run.seed, index, 0, 1]).generate_state(1)
            yield Request(rows.tolist(), int(seed[0]))

    def _record(self, values: dict[str, float]) -> None:
        for name, value in values.items():
            self.curves.setdefault(name, []).append(value)

    def _check_weights(self) -> None:
        for name, weight in self._objective.named_parameters():
            if weight.requires_grad and not weight.isfinite().all():
                raise FloatingPointError(f"the weights {name!r} turned NaN or infinite")

    @torch.no_grad()
    def _check_final_model(self, batch: Batch) -> None:
        """Raise if the last step diverged, which no later step would show."""
        self._broadcast_buffers()
        self._check_weights()
        step = Step(self.n_done, self._run.n_steps, batch, self._run.seed, self._fabric)
        clouds = self._run.standardize(batch.clouds).to(self._fabric.device)
        with self._seeded_modules(step.index):
            self._objective.eval()(clouds, step)
        first, last = self.curves["loss"][0], step.recorded["loss"]
        if last > _DIVERGENCE_RATIO * max(first, 1):
            raise FloatingPointError(f"the loss rose from {first:.3g} to {last:.3g}")

    def _validate(self) -> None:
        """Record the held-out clouds' error, unless there are none or this step has it already."""
        run, monitor = self._run, self._monitor
        if run.held is None or self.curves.get("validation_steps", [0])[-1] == self.n_done:
            return
        monitor.call("on_validation_start")
        monitor.call("on_validation_epoch_start")
        requests = (Request(x.tolist(), int(x[0])) for x in self._evaluation_rows(len(run.held)))
        batches = ((x.rows, run.standardize(x.clouds)) for x in run.held.batches(requests))
        error = self._mean_error("validation error", batches, len(run.held))
        self._record({"validation": error, "validation_steps": self.n_done})
        monitor.record({"validation": error})
        monitor.call("on_validation_epoch_end")
        monitor.call("on_validation_end")

    def _evaluation_rows(self, count: int) -> tuple[Tensor, ...]:
        """Return this rank's batches of `count` clouds, the same each time."""
        n_ranks = self._fabric.world_size
        size = self._run.batch_size / (1 if self._objective.compares_clouds else n_ranks)
        # A contrastive loss needs batches of mixed classes, and of at least two clouds.
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        batches = order.tensor_split(max(1, min(math.ceil(count / size), count // 2)))
        return batches[self._fabric.global_rank :: n_ranks]

    @torch.no_grad()
    def _mean_error(self, name: str, batches: Iterable[tuple[Tensor, Tensor]], count: int) -> float:
        """Return the mean error of `count` clouds, given this rank's `batches` of them."""
        objective, fabric = self._objective, self._fabric
        total = torch.zeros((), dtype=self._config.dtype, device=fabric.device)
        self._broadcast_buffers()
        objective.eval()
        with self._seeded_modules(self.n_done):
            for rows, clouds in batches:
                with fabric.autocast():
                    total += objective.validate(clouds.to(fabric.device), rows) * len(rows)
        objective.train()
        return finite_sum(fabric, name, total / count)

    def _seeded_modules(self, index: int) -> contextlib.AbstractContextManager[None]:
        """Return a context that seeds a user's dropout and the like, differently on each rank."""
        if not self._config.users_modules:
            return contextlib.nullcontext()
        rng = np.random.default_rng([self._run.seed, index, 2 + self._fabric.global_rank])
        return seeded_torch(int(rng.integers(2**63)), self._fabric.device)

    def _broadcast_buffers(self) -> None:
        """Give all ranks the running statistics of rank 0, as DDP does before each step."""
        if self._fabric.world_size > 1:
            for buffer in self._objective.buffers():
                distributed.broadcast(buffer, 0)
