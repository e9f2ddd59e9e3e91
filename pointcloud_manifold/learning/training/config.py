"""The parameters that all our trained estimators share, checked."""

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
from pointcloud_manifold.nn import Augmentation

DEFAULT_STEPS = 3000

_WARM_UP_SHARE = 0.05
#: Lightning's names, with the dtypes of the weights and of autocast.
_PRECISIONS = {
    "32-true": (torch.float32, None),
    "64-true": (torch.float64, None),
    "bf16-mixed": (torch.float32, torch.bfloat16),
    "16-mixed": (torch.float32, torch.float16),
}
#: These may change between a killed run and its resumption; `random_state` counts by its seed.
_INCIDENTAL = (
    "accelerator",
    "devices",
    "num_nodes",
    "checkpoint_dir",
    "checkpoint_every",
    "progress_bar",
    "random_state",
)


class Plan:
    """How to train, from an estimator's ``get_params(deep=False)``.

    The names are those of :class:`~pointcloud_manifold.learning.PointCloudAutoencoder`.
    """

    def __init__(self, parameters: Mapping[str, Any]) -> None:
        def optional_count(name: str) -> int | None:
            return None if parameters[name] is None else check_count(parameters[name], name)

        self._n_steps, self._n_epochs = optional_count("n_steps"), optional_count("n_epochs")
        if self._n_epochs and self._n_steps not in (None, DEFAULT_STEPS):
            raise ValueError(
                f"give n_steps or n_epochs, got both: {self._n_steps} and {self._n_epochs}"
            )
        self.batch_size = check_count(parameters["batch_size"], "batch_size")
        self.learning_rate = check_positive(parameters["learning_rate"], "learning_rate")
        self.schedule = check_choice(parameters["schedule"], "schedule", ("linear", "constant"))
        betas = parameters["betas"]
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise ValueError(f"betas must be a pair of numbers, got {betas!r}")
        self.betas = (_share(betas[0], "each of betas"), _share(betas[1], "each of betas"))
        self.weight_decay = check_not_negative(parameters["weight_decay"], "weight_decay")
        self.validation_fraction = _share(parameters["validation_fraction"], "validation_fraction")
        self.validate_every = optional_count("validate_every")
        self.precision = check_choice(parameters["precision"], "precision", _PRECISIONS)
        self.dtype, self.autocast_dtype = _PRECISIONS[self.precision]
        self.hardware = {name: parameters[name] for name in ("accelerator", "devices")}
        self.hardware["num_nodes"] = check_count(parameters["num_nodes"], "num_nodes")
        folder = parameters["checkpoint_dir"]
        self.checkpoint_dir = (
            None if folder is None else as_path(folder, "checkpoint_dir").resolve()
        )
        self.checkpoint_every = check_count(parameters["checkpoint_every"], "checkpoint_every")
        self.progress_bar = bool(parameters["progress_bar"])
        self.random_state = parameters["random_state"]
        # These may draw from torch's global generators, and may leave weights unused.
        self.has_users_modules = any(
            isinstance(x, torch.nn.Module) and type(x) is not Augmentation
            for x in parameters.values()
        )
        self.decisive = {name: x for name, x in parameters.items() if name not in _INCIDENTAL}

    def n_steps(self, steps_per_epoch: int) -> int:
        """Return the length of the run."""
        if self._n_epochs:
            return self._n_epochs * steps_per_epoch
        return self._n_steps or DEFAULT_STEPS

    def rate(self, step: int, n_steps: int) -> float:
        """Return the learning rate: constant, or rising briefly and then falling to zero."""
        if self.schedule == "constant":
            return self.learning_rate
        rising = (step + 1) / (_WARM_UP_SHARE * n_steps)
        return self.learning_rate * min(rising, 1, (1 - step / n_steps) / (1 - _WARM_UP_SHARE))


def check_augmentation(value: Any) -> Augmentation | None:
    """Return `value` if it is an augmentation, or None."""
    if not isinstance(value, Augmentation | None):
        raise ValueError(f"augmentation must be None or a pcm.nn.Augmentation, got {value!r}")
    return value


def _share(value: Any, name: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise ValueError(f"{name} must be a number from 0 to below 1, got {value!r}")
    return float(value)
