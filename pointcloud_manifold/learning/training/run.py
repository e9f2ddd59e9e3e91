"""A training run: one seed, any number of ranks, and a checkpoint to go on from."""

import collections
import contextlib
import itertools
import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm  # type: ignore[import-untyped]

from pointcloud_manifold._validation import as_generator
from pointcloud_manifold.learning.clouds import as_data_set, check_no_data_points
from pointcloud_manifold.learning.tensor_file import cpu_copies, with_prefix
from pointcloud_manifold.learning.training._checkpoint import (
    Checkpoint,
    State,
    differences,
    digest,
    identify,
)
from pointcloud_manifold.learning.training._optimization import Optimization
from pointcloud_manifold.learning.training.config import Plan
from pointcloud_manifold.learning.training.objective import Objective, Step, seeded_torch
from pointcloud_manifold.learning.training.team import Team, launched
from pointcloud_manifold.learning.units import Units

#: A run has diverged if it ends at this many times its first loss, which is of order one.
_RUNAWAY = 1e6
#: Standardized clouds much larger than this would overflow the validation error.
_MAX_HELD_SIZE = 1e12


@contextlib.contextmanager
def start_run(
    estimator: Any, plan: Plan, clouds: Tensor, held: Any, **further: Any
) -> Iterator["Run"]:
    """Yield the run of `estimator` on `clouds`; `held` is the user's validation clouds, or None.

    `further` is all else that decides the run, such as labels: ranks and checkpoints must share it.
    """
    check_no_data_points(clouds, "clouds")
    if held is not None:
        if plan.validation_fraction:
            raise ValueError("give validation_clouds or a validation_fraction, got both")
        held = as_data_set(held, "validation_clouds")
        check_no_data_points(held, "validation_clouds")
        if held.shape[-1] != clouds.shape[-1]:
            raise ValueError(
                f"validation_clouds must have the clouds' {clouds.shape[-1]} dimensions, "
                f"got shape {tuple(held.shape)}"
            )
    n_held = math.ceil(round(plan.validation_fraction * len(clouds), 6))
    if n_held >= len(clouds):
        raise ValueError(
            f"validation_fraction must leave clouds to train on, got {plan.validation_fraction} "
            f"of {len(clouds)}"
        )
    seed = int(as_generator(plan.random_state).integers(2**63))
    batch_size = min(plan.batch_size, len(clouds) - n_held)
    with contextlib.ExitStack() as stack:
        team = stack.enter_context(launched(plan, batch_size))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        identity = {}
        if plan.checkpoint_dir or team.size > 1:
            data = {"clouds": clouds, "validation_clouds": held} | further
            identity = identify({"estimator": type(estimator).__name__} | data | plan.decisive)
            first, *others = team.gather(identity)
            for rank, other in enumerate(others, 1):
                if found := differences(other, first):
                    raise ValueError(
                        "every rank must be given the same clouds and settings, but rank "
                        f"{rank} differs from rank 0: {found}"
                    )
        checkpoint = Checkpoint(plan.checkpoint_dir, identity) if plan.checkpoint_dir else None

        def begin() -> tuple[int, State | None]:
            if checkpoint is None:
                return seed, None
            stack.enter_context(checkpoint.held())
            state = checkpoint.read()
            if state and state.seed != seed and plan.random_state is not None:
                raise checkpoint.refusal("random_state gave it another seed")
            return state.seed if state else seed, state

        agreed, state = team.on_first(begin)
        rows = torch.arange(len(clouds))
        if n_held:
            order = torch.from_numpy(np.random.default_rng([agreed, 0, 0]).permutation(len(clouds)))
            rows = torch.cat([order[n_held:].sort().values, order[:n_held]])
            clouds, held = clouds[rows[:-n_held]], clouds[rows[-n_held:]]
        yield Run(plan, team, agreed, clouds, held, rows, checkpoint, state)


class Run:
    """A run that is ready to train.

    Attributes
    ----------
    seed : int
        The same on all ranks, and the checkpoint's if there is one.
    generator : torch.Generator
        For the initial weights. The order of the batches is drawn from it afterwards.
    clouds, held : Tensor
        Those to train on and to validate on, as given. `held` may be None.
    """

    def __init__(
        self,
        plan: Plan,
        team: Team,
        seed: int,
        clouds: Tensor,
        held: Tensor | None,
        rows: Tensor,
        checkpoint: Checkpoint | None,
        state: State | None,
    ) -> None:
        self.plan, self.team, self.seed, self.clouds, self.held = plan, team, seed, clouds, held
        self.generator = torch.Generator().manual_seed(seed)
        self._rows, self._checkpoint, self._resumed = rows, checkpoint, state
        self._batch_size = min(plan.batch_size, len(clouds))
        self._curves: dict[str, list[float]] = collections.defaultdict(list)
        self._start, self._saved_step, self._done = "", 0, 0

    def standardized(self) -> tuple[Units, Tensor, Tensor | None]:
        """Return the units of the training clouds, and in them `clouds` and `held`."""
        units, dtype = Units.of(self.clouds), self.plan.dtype
        held = None if self.held is None else units.remove(self.held, dtype)
        if held is not None and (size := max(held.max(), -held.min())) > _MAX_HELD_SIZE:
            raise ValueError(
                "validation_clouds must be in the units of the training clouds, got points at "
                f"{size:.3g} times their spread, expected at most {_MAX_HELD_SIZE:g}"
            )
        return units, units.remove(self.clouds, dtype), held

    def split(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return the `labels` of the clouds to train on, and of a held-out fraction, if any."""
        return labels[self._rows[: len(self.clouds)]], labels[self._rows[len(self.clouds) :]]

    def train(
        self, objective: Objective, clouds: Tensor, held: Tensor | None
    ) -> dict[str, np.ndarray]:
        """Train `objective` on the run's clouds as the estimator has prepared them.

        It ends on the CPU and in evaluation mode, the same on all ranks. Returns the recorded
        curves, with "validation" and "validation_steps" if there are `held` clouds.
        """
        objective.to(self.team.device).train()
        optimization = Optimization(objective, self.plan, self.team.device)
        self._resume(optimization)
        try:
            self._loop(objective, optimization, clouds, held)
        except FloatingPointError as error:
            advice = f"try a learning_rate below {self.plan.learning_rate:g}"
            if self.plan.precision == "16-mixed":
                advice += ", or precision='bf16-mixed'"
            if self._checkpoint and self._saved_step:
                advice += f". '{self._checkpoint.path}' keeps step {self._saved_step}"
            raise FloatingPointError(
                f"training diverged: {error} after {self._done} steps; {advice}"
            ) from error
        self.team.copy_buffers(objective)
        objective.cpu().eval()
        return {name: np.array(values) for name, values in self._curves.items()}

    def _loop(
        self, objective: Objective, optimization: Optimization, clouds: Tensor, held: Tensor | None
    ) -> None:
        plan, team, first = self.plan, self.team, self._saved_step
        per_epoch = len(clouds) // self._batch_size
        n_steps, validate_every = plan.n_steps(per_epoch), plan.validate_every or per_epoch
        model = team.averaging(objective)
        batches = shuffled_batches(len(clouds), self._batch_size, self.generator)
        hidden = not plan.progress_bar or team.rank > 0
        with tqdm(
            total=n_steps, initial=first, desc="Training", unit="step", disable=hidden
        ) as bar:
            for index, rows in enumerate(itertools.islice(batches, first, n_steps), first):
                self._done = index
                due = index > first and index % plan.checkpoint_every == 0
                state = self._state(optimization) if due else None
                step = Step(index, n_steps, rows, self.seed, team)
                with self._own_draws(step):
                    with optimization.autocast():
                        loss = model(clouds[rows].to(team.device, non_blocking=True), step)
                    # Only now are the weights before this step known to give a finite loss.
                    self._save(state)
                    optimization.descend(loss, plan.rate(index, n_steps))
                    self._done = done = index + 1
                    if held is not None and (done % validate_every == 0 or done == n_steps):
                        with optimization.autocast():
                            error = self._validate(objective, held)
                        step.terms |= {"validation": error, "validation_steps": done}
                for name, value in step.terms.items():
                    self._curves[name].append(value)
                bar.set_postfix_str(f"loss={step.terms['loss']:.3g}", refresh=False)
                bar.update()
        if first < n_steps:
            _check_weights(optimization)
            self._check_result(objective, clouds, Step(n_steps, n_steps, rows, self.seed, team))
            self._save(self._state(optimization))

    @torch.no_grad()
    def _check_result(self, objective: Objective, clouds: Tensor, step: Step) -> None:
        """Try the model as users will get it, since no later step will show what the last did."""
        self.team.copy_buffers(objective)
        with self._own_draws(step):
            objective.eval()(clouds[step.rows].to(self.team.device), step)
        first, last = self._curves["loss"][0], step.terms["loss"]
        if last > _RUNAWAY * max(first, 1):
            raise FloatingPointError(f"the loss rose from {first:.3g} to {last:.3g}")

    def _own_draws(self, step: Step) -> contextlib.AbstractContextManager[None]:
        """Return the context in which a user's modules draw from the run's seed."""
        if self.plan.has_users_modules:
            return seeded_torch(step.own_seed(), self.team.device)
        return contextlib.nullcontext()

    @torch.no_grad()
    def _validate(self, objective: Objective, clouds: Tensor) -> float:
        self.team.copy_buffers(objective)
        objective.eval()
        total = clouds.new_zeros((), device=self.team.device)
        for rows in objective.validation_batches(len(clouds), self._batch_size, self.team):
            if len(rows):
                total += objective.validate(clouds[rows].to(self.team.device), rows) * len(rows)
        objective.train()
        return self.team.sum(total) / len(clouds)

    def _resume(self, optimization: Optimization) -> None:
        if self._checkpoint is None:
            return
        self._start = self.team.on_first(lambda: digest(optimization.module.state_dict().values()))
        state, self._resumed = self._resumed, None
        if state is None:
            return
        # Our own networks follow from the seed, though not to the last bit on every processor.
        if state.start != self._start and self.plan.has_users_modules:
            cause = "its modules began with other weights"
            if self.plan.random_state is not None:
                raise self._checkpoint.refusal(f"{cause} (random_state=None accepts any start)")
            warnings.warn(f"resuming from '{self._checkpoint.path}', though {cause}", stacklevel=4)
        try:
            optimization.restore(state.tensors)
        except RuntimeError as error:
            raise self._checkpoint.refusal(f"its weights do not fit ({error})") from error
        optimization.scaler.load_state_dict(state.scaler)
        optimization.module.settled |= {
            k: float(x) for k, x in with_prefix("settled/", state.tensors).items()
        }
        self._curves |= {
            name: x.tolist() for name, x in with_prefix("curve/", state.tensors).items()
        }
        self._start, self._saved_step = state.start, state.step

    def _state(self, optimization: Optimization) -> State | None:
        if self._checkpoint is None:
            return None
        _check_weights(optimization)
        tensors = {}
        if self.team.rank == 0:
            tensors = cpu_copies(optimization.tensors())
            plain = {f"curve/{name}": np.array(x) for name, x in self._curves.items()}
            plain |= {f"settled/{k}": np.array(x) for k, x in optimization.module.settled.items()}
            tensors |= {name: torch.from_numpy(x) for name, x in plain.items()}
        return State(self.seed, self._start, self._done, optimization.scaler.state_dict(), tensors)

    def _save(self, state: State | None) -> None:
        if (checkpoint := self._checkpoint) and state:
            self.team.on_first(lambda: checkpoint.write(state))
            self._saved_step = state.step


def shuffled_batches(n_rows: int, batch_size: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield the rows of full batches without end, in a new order on each pass."""
    while True:
        yield from torch.randperm(n_rows, generator=generator).split(batch_size)[
            : n_rows // batch_size
        ]


def _check_weights(optimization: Optimization) -> None:
    for name, weight in optimization.weights.items():
        if not weight.isfinite().all():
            raise FloatingPointError(f"the weights {name!r} turned NaN or infinite")
