"""The training parameters that all estimators share, checked."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from pointcloud_manifold._validation import (
    as_path,
    check_choice,
    check_count,
    check_not_negative,
    check_positive,
)
from pointcloud_manifold.learning.training._monitor import as_callbacks, as_loggers
from pointcloud_manifold.nn import Augmentation

DEFAULT_STEPS = 3000

_WARM_UP_SHARE = 0.05
_PRECISIONS = ("32-true", "64-true", "bf16-mixed", "16-mixed")
#: These may differ when a run is resumed. `random_state`, `up_axis` and `warm_start` are compared
#: by what they give: a seed, an axis and initial weights.
_MAY_CHANGE_ON_RESUME = (
    "accelerator",
    "devices",
    "num_nodes",
    "checkpoint_dir",
    "checkpoint_every",
    "progress_bar",
    "random_state",
    "logger",
    "callbacks",
    "n_turns",
    "up_axis",
    "warm_start",
)


class TrainingConfig:
    """How to train, from an estimator's ``get_params(deep=False)``.

    The names are those of :class:`~pointcloud_manifold.learning.PointCloudAutoencoder`.

    Attributes
    ----------
    settings : dict
        The parameters as they were given.
    hardware : dict
        The arguments that choose Lightning Fabric's devices.
    users_modules : list of str
        The parameters that are a user's own modules. Unlike ours, these may draw from torch's
        global generators, and may leave some of their weights unused.
    identifying : dict
        The parameters that must be equal on all ranks, and when a run is resumed.
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        self.settings = dict(parameters)
        self._n_steps, self._n_epochs, self.validate_every, self.n_points = (
            None if parameters.get(name) is None else check_count(parameters[name], name)
            for name in ("n_steps", "n_epochs", "validate_every", "n_points")
        )
        self.n_init = check_count(parameters.get("n_init", 1), "n_init")
        if self._n_epochs and self._n_steps not in (None, DEFAULT_STEPS):
            raise ValueError(
                f"give n_steps or n_epochs, got both: {self._n_steps} and {self._n_epochs}"
            )
        self.batch_size = check_count(parameters["batch_size"], "batch_size")
        self.learning_rate = check_positive(parameters["learning_rate"], "learning_rate")
        self._schedule = check_choice(parameters["schedule"], "schedule", ("linear", "constant"))
        if not isinstance(betas := parameters["betas"], Sequence) or len(betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, got {betas!r}")
        self.betas = (_fraction(betas[0], "each of betas"), _fraction(betas[1], "each of betas"))
        self.weight_decay = check_not_negative(parameters["weight_decay"], "weight_decay")
        self.held_fraction = _fraction(parameters["validation_fraction"], "validation_fraction")
        self.precision: Any = check_choice(parameters["precision"], "precision", _PRECISIONS)
        self.dtype = torch.float64 if self.precision == "64-true" else torch.float32
        self.hardware = {
            "accelerator": parameters["accelerator"],
            "devices": parameters["devices"],
            "num_nodes": check_count(parameters["num_nodes"], "num_nodes"),
        }
        folder = parameters["checkpoint_dir"]
        self.checkpoint_dir = (
            None if folder is None else as_path(folder, "checkpoint_dir").resolve()
        )
        self.checkpoint_every = check_count(parameters["checkpoint_every"], "checkpoint_every")
        self.loggers = as_loggers(parameters["logger"])
        self.callbacks = as_callbacks(parameters["callbacks"])
        self.random_state = parameters["random_state"]
        self.users_modules = [
            name
            for name, value in parameters.items()
            if isinstance(value, torch.nn.Module) and type(value) is not Augmentation
        ]
        self.identifying = {
            name: value for name, value in parameters.items() if name not in _MAY_CHANGE_ON_RESUME
        }

    def n_steps(self, steps_per_epoch: int) -> int:
        """Return the length of the run."""
        if self._n_epochs:
            return self._n_epochs * steps_per_epoch
        return self._n_steps or DEFAULT_STEPS

    def learning_rate_at(self, step: int, n_steps: int) -> float:
        """Return the learning rate: constant, or a short warm-up and then a linear decay to 0."""
        if self._schedule == "constant":
            return self.learning_rate
        warm_up = (step + 1) / (_WARM_UP_SHARE * n_steps)
        return self.learning_rate * min(warm_up, 1, (1 - step / n_steps) / (1 - _WARM_UP_SHARE))


def _fraction(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be a number from 0 to below 1, got {value!r}")
    return float(value)
