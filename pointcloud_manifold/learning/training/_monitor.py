"""Feed a run's curves to Lightning's loggers, and call the hooks of its callbacks."""

import contextlib
import copy
import time
import types
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from pointcloud_manifold.learning._parameters import from_json, to_json

if TYPE_CHECKING:
    from pointcloud_manifold.learning.training.run import Run

_HOOKS = {
    f"on_{period}_{edge}"
    for period in ("fit", "train", "train_epoch", "train_batch", "validation", "validation_epoch")
    for edge in ("start", "end")
} | {"setup", "teardown", "on_exception"}
#: Lightning's own callbacks that work here. The first two are copied for each run, since they
#: would otherwise carry their counts from one run into the next.
_COPIED, _STATELESS = {"EarlyStopping", "Timer"}, {"Callback", "LambdaCallback"}
_ALTERNATIVES = {
    "Checkpoint": "use checkpoint_dir",
    "ProgressBar": "use progress_bar",
    "LearningRateMonitor": "a logger gets the learning rate anyway",
    "IsometricCallback": "use the autoencoder's regularizer",
}
#: The curves that Lightning's users know by other names.
_LOGGED_AS = {"loss": "train_loss", "validation": "val_loss"}
_SECONDS_BETWEEN_SAVES = 2.0


def as_loggers(value: Any) -> list[Any]:
    """Return the argument ``logger`` as a list."""
    loggers = _as_list(value or None)
    for logger in loggers:
        if isinstance(logger, type) or not hasattr(logger, "log_metrics"):
            raise ValueError(
                f"logger must be None, a Lightning logger or a list of them, got {logger!r}"
            )
    return loggers


def as_callbacks(value: Any) -> list[Any]:
    """Return the argument ``callbacks`` as a list, unless one of them cannot work here."""
    callbacks = _as_list(value)
    for callback in callbacks:
        if isinstance(callback, type) or not hasattr(callback, "state_key"):
            raise ValueError(
                f"callbacks must be instances of lightning.pytorch.Callback, got {callback!r}"
            )
        unknown = [
            name
            for name in dir(callback)
            if name.startswith("on_")
            and not name.startswith(("on_test", "on_predict"))  # No fit calls these.
            and name not in _HOOKS
            and _implements(callback, name)
        ]
        if _lightning_classes(callback) - _COPIED - _STATELESS:
            cause = "it needs Lightning's own Trainer"
        elif unknown:
            cause = f"they do not call {' or '.join(unknown)}"
        else:
            continue
        kinds = [kind.__name__ for kind in type(callback).__mro__]
        advice = "".join(f"; {_ALTERNATIVES[kind]}" for kind in kinds if kind in _ALTERNATIVES)
        raise ValueError(f"callbacks: {kinds[0]} cannot work with the estimators: {cause}{advice}")
    return callbacks


@contextlib.contextmanager
def open_loggers(loggers: list[Any], settings: Mapping[str, Any]) -> Iterator[None]:
    """Give the `loggers` the `settings` of a fit, and tell them how it ended."""
    for logger in loggers:
        with contextlib.suppress(NotImplementedError):  # Fabric's CSVLogger keeps no settings.
            logger.log_hyperparams(dict(settings))
    status = "failed"
    try:
        yield
        status = "success"
    finally:
        for logger in loggers:
            logger.save()
            logger.finalize(status)


class Monitor:
    """The loggers and callbacks of one of a fit's ``n_init`` runs.

    Callbacks get it in the place of Lightning's ``Trainer``, whose names its attributes have.
    They get the estimator under training, `model`, in the place of the ``LightningModule``.
    """

    # Lightning's EarlyStopping reads these. The last two make it check after each validation.
    state = types.SimpleNamespace(fn="fit")
    fast_dev_run = sanity_checking = False
    check_val_every_n_epoch = 1
    val_check_interval: float | None

    def __init__(self, run: "Run", model: Any, networks: nn.Module, init_index: int) -> None:
        fabric = run.fabric
        self.loggers, self.logger = run.config.loggers, next(iter(run.config.loggers), None)
        self.callbacks = [
            copy.deepcopy(x) if _lightning_classes(x) & _COPIED else x for x in run.config.callbacks
        ]
        self.strategy, self.world_size = fabric.strategy, fabric.world_size
        self.global_rank, self.is_global_zero = fabric.global_rank, fabric.is_global_zero
        self.init_index, self.max_steps = init_index, run.n_steps
        self.val_check_interval = 1.0 if run.held is None else None
        self.global_step, self.current_epoch, self.should_stop = 0, 0, False
        self.callback_metrics: dict[str, torch.Tensor] = {}
        self._model, self._networks, self._saved_at = model, networks, time.monotonic()

    def call(self, hook: str, *arguments: Any) -> None:
        """Call a hook of the callbacks, with the networks in evaluation mode."""
        if callbacks := [x for x in self.callbacks if _implements(x, hook)]:
            self._networks.eval()
            for callback in callbacks:
                getattr(callback, hook)(self, self._model, *arguments)
            self._networks.train()

    def record(self, values: Mapping[str, float]) -> None:
        """Log `values` for the step that was just taken, and show them to the callbacks."""
        metrics = {_LOGGED_AS.get(name, name): value for name, value in values.items()}
        if self.callbacks:
            self.callback_metrics |= {name: torch.tensor(x) for name, x in metrics.items()}
        if self.loggers and self.is_global_zero:
            step = self.init_index * self.max_steps + self.global_step - 1
            if is_due := time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
                self._saved_at = time.monotonic()
            for logger in self.loggers:
                logger.log_metrics(metrics | {"epoch": self.current_epoch}, step)
                if is_due:
                    logger.save()

    def is_stopped(self) -> bool:
        """Whether a callback on any rank has set `should_stop`."""
        return bool(self.callbacks) and self.strategy.reduce_boolean_decision(
            bool(self.should_stop), all=False
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the callbacks' states as JSON values."""
        return {
            x.state_key: to_json(x.state_dict(), f"the state_dict of {x.state_key}")
            for x in self.callbacks
        }

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """Undo :meth:`state_dict`, for the callbacks that had a state."""
        for callback in self.callbacks:
            if state := from_json(states.get(callback.state_key), "callbacks"):
                callback.load_state_dict(state)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _lightning_classes(callback: Any) -> set[str]:
    """Return the names of Lightning's classes that `callback` is an instance of."""
    packages = ("lightning.", "pytorch_lightning.")
    return {x.__name__ for x in type(callback).__mro__ if x.__module__.startswith(packages)}


def _implements(callback: Any, hook: str) -> bool:
    """Whether `callback` has replaced the empty `hook` of Lightning's base class."""
    method = getattr(callback, hook)
    module = getattr(method, "__module__", None) or ""
    return callable(method) and not module.endswith(".callbacks.callback")
