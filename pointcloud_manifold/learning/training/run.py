"""Prepare a fit (its ranks, checkpoint, settings and data), and train its ``n_init`` runs."""

import contextlib
import copy
import functools
import math
import os
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold._progress import TextBar, bars_are_shown, progress_bars
from pointcloud_manifold._validation import as_generator
from pointcloud_manifold.fisher import med_bandwidth
from pointcloud_manifold.learning.sources import CloudSource
from pointcloud_manifold.learning.training._checkpoint import (
    Checkpoint,
    Curves,
    Draft,
    differences,
    identify,
)
from pointcloud_manifold.learning.training._loop import Loop
from pointcloud_manifold.learning.training._monitor import Monitor, open_loggers
from pointcloud_manifold.learning.training.config import TrainingConfig
from pointcloud_manifold.learning.training.data import CheckedClouds
from pointcloud_manifold.learning.training.objective import Objective
from pointcloud_manifold.ops.runtime import dispatch

if TYPE_CHECKING:
    from lightning.fabric import Fabric

    from pointcloud_manifold.learning.training.trainable import Trainable

#: Gives a copy of an estimator its initial networks, and returns the objective that trains them.
type Start = Callable[[Any, "Run"], Objective]


@contextlib.contextmanager
def start_run(
    estimator: "Trainable",
    clouds: Any,
    validation_clouds: Any,
    labels: tuple[Any, Any] | None,
    inputs: Mapping[str, Any],
) -> Iterator["Run"]:
    """Start the ranks, open the checkpoint, and yield the run of `estimator` on `clouds`.

    `labels` holds the arguments ``y`` and ``validation_labels``, if training is supervised.
    `inputs` is whatever else decides the result. Like the data and the parameters, it must be the
    same on all ranks and in the checkpoint.
    """
    config = TrainingConfig(estimator._settings())
    seed = int(as_generator(config.random_state).integers(2**63))
    with _own_process_state(), contextlib.ExitStack() as stack:
        data, held = _open_data(clouds, validation_clouds, labels, config, stack)
        # Importing Lightning changes the environment and draws from Python's global generator.
        python_random_state = random.getstate()
        from pointcloud_manifold.learning.training._launch import launch

        random.setstate(python_random_state)
        n_training = len(data) - _n_held(config, len(data))
        fabric = stack.enter_context(launch(config, min(config.batch_size, n_training)))
        checkpoint = Checkpoint(config, fabric)
        seed = checkpoint.open(fabric.broadcast(seed), stack)
        config = TrainingConfig(checkpoint.settings_for(estimator))
        if config.checkpoint_dir or fabric.world_size > 1:
            described = _describe_data(data, held, whole=checkpoint.began_before_version_3)
            origin = {"estimator": type(estimator).__name__, "warm_start": estimator._warm_digest()}
            identity = identify(origin | described | dict(inputs) | config.identifying)
            _check_ranks_agree(identity, fabric)
            checkpoint.claim(identity, estimator._EARLIER_SETTINGS)
        run = Run(estimator, config, fabric, checkpoint, seed, data, held)
        for part in filter(None, (run.training, run.held)):
            stack.callback(part.source.close)
        yield run


class Run:
    """A fit that is ready to train.

    Attributes
    ----------
    settings : dict
        The estimator's parameters, or those of the recipe under which its checkpoint began.
    seed : int
        That of the current one of the ``n_init`` runs, the same on all ranks.
    generator : torch.Generator
        For the initial weights. The order of the batches is drawn from it afterwards.
    training, held : CheckedClouds
        The clouds to train on and those to validate on. `held` may be None.
    sample : Tensor
        Training clouds ``(N, n, D)`` in the data's units: all, or a random sample if they are many.
    clouds : Tensor
        That sample in the networks' units and precision.
    units : Units or None
        None if the networks take the clouds as they are.
    is_warm : bool
        Whether the networks are those of an earlier fit.
    """

    #: The model of the best finished run, or None.
    _best: Any

    def __init__(
        self,
        estimator: "Trainable",
        config: TrainingConfig,
        fabric: "Fabric",
        checkpoint: Checkpoint,
        seed: int,
        data: CheckedClouds,
        held: CheckedClouds | None,
    ) -> None:
        self.config, self.settings, self.fabric = config, config.settings, fabric
        self._estimator, self.checkpoint, self._first_seed = estimator, checkpoint, seed
        self.training, self.held, self.is_warm = data, held, estimator._is_warm
        if n_held := _n_held(config, len(data)):
            order = np.random.default_rng([seed, 0, 0]).permutation(len(data))
            self.training, self.held = map(data.subset, (np.sort(order[n_held:]), order[:n_held]))
            data.source.close()
        self.batch_size = min(config.batch_size, len(self.training))
        self.steps_per_epoch = len(self.training) // self.batch_size
        self.n_steps = config.n_steps(self.steps_per_epoch)
        self._n_init = 1 if self.is_warm else config.n_init
        self.sample = self.training.sample(whole=checkpoint.began_before_version_3)
        if not data.source.in_memory:  # A Dataset may give each rank other random clouds.
            self.sample = fabric.broadcast(self.sample)
        self.units = estimator._units_for(self.sample)
        self.clouds = self.standardize(self.sample)

    @functools.cached_property
    def bandwidth(self) -> float:
        """The setting ``k`` times the mean MED of `sample`."""
        return med_bandwidth(self.sample, self.settings["k"])

    @property
    def labels(self) -> Any:
        """The `classes` of `training` and those of `held`, or None if training is unsupervised."""
        if self.training.classes is None:
            return None
        return self.training.classes, None if self.held is None else self.held.classes

    def standardize(self, clouds: Tensor) -> Tensor:
        """Return `clouds` in the networks' units and precision."""
        return clouds if self.units is None else self.units.remove(clouds, self.config.dtype)

    def train(self, start: Start) -> "Trainable":
        """Return a fitted copy of the estimator: that of the run with the lowest final loss.

        It is on the CPU and in evaluation mode, and the same on all ranks.
        """
        checkpoint, is_first_rank = self.checkpoint, self.fabric.is_global_zero
        model, objective = self._begin(0, start)
        checkpoint.check_initial_weights(objective)
        self._losses = checkpoint.final_losses
        self._best = checkpoint.model(self._estimator) if self._losses else None
        if len(self._losses) == self._n_init:
            return self._best
        with (
            open_loggers(self.config.loggers * is_first_rank, identify(self.config.identifying)),
            TextBar(
                desc="Training",
                total=self._n_init * self.n_steps,
                initial=len(self._losses) * self.n_steps + checkpoint.n_steps_to_resume,
                unit="step",
                miniters=1,
                disable=not (is_first_rank and bars_are_shown()),
            ) as bar,
            progress_bars(False),
        ):
            for index in range(len(self._losses), self._n_init):
                if index:
                    model, objective = self._begin(index, start)
                if self._n_init > 1:
                    bar.set_description(f"Training, run {index + 1} of {self._n_init}", False)
                self._train_one(index, model, objective, bar)
        return self._best

    def _begin(self, index: int, start: Start) -> tuple[Any, Objective]:
        """Seed the run `index`, and return a copy of the estimator with its initial networks."""
        self._reseed(index)
        model = copy.copy(self._estimator)
        model.set_params(**{name: self.settings[name] for name in model.get_params(deep=False)})
        model._set_curves({})
        objective = start(model, self)
        if weights := self._estimator._warm_digest():
            self._reseed(int(weights, 16))  # Else it would repeat the batches of the earlier fit.
        return model, objective

    def _reseed(self, key: int) -> None:
        """Set `seed` and `generator`: to the fit's seed if `key` is 0, and else to another one."""
        rng = np.random.default_rng([self._first_seed, key, 0, 2])
        self.seed = int(rng.integers(2**63)) if key else self._first_seed
        self.generator = torch.Generator().manual_seed(self.seed)

    def _train_one(self, index: int, model: Any, objective: Objective, bar: TextBar) -> None:
        """Train `model`, and keep it if it is the best so far."""
        config, checkpoint = self.config, self.checkpoint
        fitted = [x for name, x in vars(model).items() if name[-1] == "_"]
        networks = nn.ModuleList([objective, *(x for x in fitted if isinstance(x, nn.Module))])
        networks.to(self.fabric.device)
        loop = Loop(self, objective, Monitor(self, model, objective, index))
        if snapshot := checkpoint.take_unfinished_run():
            loop.restore(snapshot)

        def draft() -> Draft:
            kept = self._best or self._finished(model, objective, loop.curves)
            return checkpoint.draft(loop.snapshot(), index, self._losses, kept)

        try:
            loop.train(draft, bar)
            loss = loop.final_loss() if self._n_init > 1 else 0.0
        except FloatingPointError as error:
            advice = f"try a learning_rate below {config.learning_rate:g}"
            if config.precision == "16-mixed":
                advice += ", or precision='bf16-mixed'"
            if checkpoint.step:
                advice += f". '{checkpoint.path}' keeps step {checkpoint.step}"
            raise FloatingPointError(
                f"training diverged: {error} after {loop.n_done} steps; {advice}"
            ) from error
        bar.total -= self.n_steps - loop.n_done  # A callback may have stopped the run.
        networks.cpu().eval()
        if loss < min(self._losses, default=math.inf):
            self._best = self._finished(model, objective, loop.curves)
        self._losses.append(loss)
        if self._n_init > 1:
            self._best.init_losses_ = np.array(self._losses)
        if checkpoint.path:
            checkpoint.write(draft())

    @torch.no_grad()
    def _finished(self, model: Any, objective: Objective, curves: Curves) -> Any:
        """Return a copy of `model` that shares its networks, with all the fitted attributes."""
        model, was_training = copy.copy(model), objective.training
        model._set_curves({name: np.array(values) for name, values in curves.items()})
        objective.eval()
        model._finish(self)
        objective.train(was_training)
        return model


def _open_data(
    clouds: Any,
    validation_clouds: Any,
    labels: tuple[Any, Any] | None,
    config: TrainingConfig,
    stack: contextlib.ExitStack,
) -> tuple[CheckedClouds, CheckedClouds | None]:
    """Return the arguments ``clouds`` and ``validation_clouds``, which `stack` will close."""

    def checked(value: Any, name: str) -> CheckedClouds:
        source = stack.enter_context(contextlib.closing(CloudSource.data_set(value, name)))
        return CheckedClouds(source, config.n_points)

    data, held = checked(clouds, "clouds"), None
    if getattr(clouds, "batch_size", None) not in (None, 1, config.batch_size):
        warnings.warn(
            f"the estimator draws its own batches, of batch_size={config.batch_size}: set that to "
            f"train on the DataLoader's {clouds.batch_size}",
            stacklevel=7,
        )
    if _n_held(config, len(data)) >= len(data):
        raise ValueError(
            f"validation_fraction must leave clouds to train on, got {config.held_fraction} "
            f"of {len(data)}"
        )
    if validation_clouds is not None:
        if config.held_fraction:
            raise ValueError("give validation_clouds or a validation_fraction, got both")
        held = checked(validation_clouds, "validation_clouds")
        if held.dim != data.dim:
            raise ValueError(
                f"validation_clouds must have the clouds' {data.dim} dimensions, got {held.dim}"
            )
    if labels is not None:
        data.set_labels(labels[0], "y", at_least=2)
        if held is not None:
            held.set_labels(labels[1], "validation_labels", at_least=1)
    return data, held


def _n_held(config: TrainingConfig, n_clouds: int) -> int:
    return math.ceil(round(config.held_fraction * n_clouds, 6))


def _describe_data(data: CheckedClouds, held: CheckedClouds | None, whole: bool) -> dict[str, Any]:
    # The classes come first in time, as reading a Dataset enters more of them.
    labels = identify({"y": data.classes, "validation_labels": held and held.classes})
    return {
        "clouds": data.fingerprint(whole=whole),
        "validation_clouds": held and held.fingerprint(whole=whole),
    } | labels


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
