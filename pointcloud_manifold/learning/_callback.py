"""The isometric regularizer as a Lightning callback."""

import copy
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from pointcloud_manifold._validation import (
    RandomState,
    as_generator,
    check_not_negative,
)
from pointcloud_manifold.decoders.context import map_leaves, select_rows
from pointcloud_manifold.decoders.evaluation import unwrapped
from pointcloud_manifold.nn import IsometricRegularizer


class IsometricCallback(Callback):
    """Add the isometric regularizer to the loss of any Lightning autoencoder.

    The callback captures the codes that ``training_step`` first gives to the decoder, and adds the
    regularizer at those codes to the loss before the backward pass. The module's own logged loss
    stays without it. It logs ``isometry/distortion`` and ``isometry/condition_number``. Where the
    regularizer never forms G, the latter is measured at one code, at the end of each epoch.

    Parameters
    ----------
    bandwidth : float
        In the units of the decoded clouds.
    weight : float, optional
        By default the regularizer's ``default_weight``, which suits a Chamfer loss.
    decoder : str, default="decoder"
        The module's attribute, perhaps dotted, that maps codes ``(B, m)`` to clouds ``(B, n, D)``.
    context : str or sequence of str, optional
        For a conditional decoder, the names of the tensors that its ``forward`` is given beside the
        codes: "labels" for ``forward(self, z, labels)``. They are captured with the codes, and are
        the regularizer's `context`. Flags, numbers and None are passed on, and need no mention.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
        Its stream is kept in Lightning's checkpoints.
    **options
        Those of :class:`~pointcloud_manifold.nn.IsometricRegularizer`.

    Examples
    --------
    For a decoder at ``self.net.decoder``, pass this as ``Trainer(callbacks=[callback])``:

    >>> from pointcloud_manifold.learning import IsometricCallback
    >>> callback = IsometricCallback(bandwidth=0.1, decoder="net.decoder", form="probe")
    >>> round(callback.regularizer.default_weight(latent_dim=2), 3)
    0.1
    """

    def __init__(
        self,
        bandwidth: float | None = None,
        weight: float | None = None,
        *,
        decoder: str = "decoder",
        context: str | Sequence[str] | None = None,
        random_state: RandomState = None,
        **options: Any,
    ) -> None:
        self.regularizer = IsometricRegularizer(bandwidth, **options)
        if weight is None:
            self.regularizer.default_weight(1)  # Raise early if there is no default weight.
        self.weight = None if weight is None else check_not_negative(weight, "weight")
        self.decoder = decoder
        names = context if isinstance(context, tuple | list) else [context]
        self.context = () if context is None else tuple(names)
        if not all(isinstance(name, str) for name in self.context):
            raise ValueError(
                "context must be the names of the decoder's arguments that hold its conditions, "
                f"such as 'labels', got {type(context).__name__}"
            )
        self._seed, self._calls = int(as_generator(random_state).integers(2**62)), 0
        self._hook: RemovableHandle | None = None
        self._inputs: tuple[tuple, dict[str, Any]] | None = None
        self._last_row: tuple[nn.Module, Tensor, Any] | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the random stream, for Lightning's checkpoint."""
        return {"seed": self._seed, "calls": self._calls}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from that position."""
        self._seed, self._calls = state_dict["seed"], state_dict["calls"]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Refuse manual optimization, under which Lightning has no loss to add to."""
        if not pl_module.automatic_optimization:
            raise ValueError(
                "IsometricCallback needs automatic optimization: under manual optimization, add "
                "pointcloud_manifold.nn.IsometricRegularizer to the loss in training_step"
            )

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        """Register a hook on the decoder that captures what it is given."""
        decoder = self._find_decoder(pl_module)
        self._hook = decoder.register_forward_pre_hook(self._capture, with_kwargs=True)

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: Tensor
    ) -> None:
        """Add the regularizer to `loss`, which Lightning has already scaled."""
        if self._inputs is None:
            raise ValueError(
                f"training_step must call {self.decoder!r} on the codes, with gradients, but did "
                "not: pass the name of the module that decodes as decoder="
            )
        rng = np.random.default_rng([self._seed, self._calls])
        decoder, codes, context = self._split(self._find_decoder(pl_module), *self._inputs)
        term = self.regularizer(decoder, codes, rng, context=context)
        dim, self._inputs = codes.shape[1], None
        term = term * (self.regularizer.default_weight(dim) if self.weight is None else self.weight)
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        loss += (term if scaler is None else scaler.scale(term)) / trainer.accumulate_grad_batches
        _log(pl_module, self.regularizer, "distortion")
        if not _log(pl_module, self.regularizer, "condition_number"):
            with torch.no_grad():
                first = codes.new_zeros(1, dtype=torch.int64)
                self._last_row = decoder, codes[first], select_rows(context, first, codes)

    def on_train_batch_end(self, *args: Any, **kwargs: Any) -> None:
        """Remove the hook, so that the module is as it was."""
        self._remove_hook()
        self._calls += 1

    def on_exception(self, *args: Any, **kwargs: Any) -> None:
        """Remove the hook."""
        self._remove_hook()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Log the condition number, if the steps did not."""
        if self._last_row is not None:
            (decoder, code, context), self._last_row = self._last_row, None
            full = copy.copy(self.regularizer)
            full.form, full.mixup = "full", None
            with torch.no_grad():
                full(decoder, code, 0, context=context)
            _log(pl_module, full, "condition_number", sync_dist=True)

    def _find_decoder(self, pl_module: LightningModule) -> nn.Module:
        try:
            decoder = operator.attrgetter(self.decoder)(pl_module)
        except (AttributeError, TypeError):
            decoder = None
        if not isinstance(decoder, nn.Module):
            names = ", ".join(repr(name) for name, _ in pl_module.named_children())
            raise ValueError(
                f"decoder must name a torch module within {type(pl_module).__name__} (it has "
                f"{names}), got {self.decoder!r}"
            )
        return decoder

    def _capture(self, decoder: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        if self._inputs is None and torch.is_grad_enabled():
            # The decoder may work in place.
            self._inputs = map_leaves(
                lambda x: x.clone() if isinstance(x, Tensor) else x, (args, kwargs)
            )

    def _split(
        self, decoder: nn.Module, args: tuple, kwargs: dict[str, Any]
    ) -> tuple[nn.Module, Tensor, Any]:
        """Return the decoder as the regularizer calls it, the codes, and the context if any."""
        # The key of an argument is its position or its keyword, whichever it was passed by.
        given: dict[Any, Any] = dict(enumerate(args)) | kwargs
        parameters = list(inspect.signature(unwrapped(decoder).forward).parameters)
        names = {key: dict(enumerate(parameters)).get(key, key) for key in given}
        tensors = [key for key, value in given.items() if isinstance(value, Tensor)]
        unnamed = [key for key in tensors if names[key] not in self.context]
        if len(unnamed) != 1 or not set(self.context) <= {*parameters, *kwargs}:
            raise ValueError(
                f"context= must name the conditions of {self.decoder!r}: every tensor that it is "
                f"given but its codes. It was given {[names[key] for key in tensors]}, and "
                f"context is {list(self.context)}"
            )
        codes = given.pop(unnamed[0])
        if not given:
            return decoder, codes, None
        return _Conditional(decoder, unnamed[0]), codes, given

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
        self._hook = self._inputs = None


class _Conditional(nn.Module):
    """Calls a decoder with the codes and a dict of its other arguments, by position or keyword."""

    def __init__(self, decoder: nn.Module, codes_key: int | str) -> None:
        super().__init__()
        self.decoder, self.codes_key = decoder, codes_key

    def forward(self, codes: Tensor, context: dict[Any, Any]) -> Tensor:
        kwargs: dict[Any, Any] = context | {self.codes_key: codes}
        args = [kwargs.pop(position) for position in range(len(kwargs)) if position in kwargs]
        return self.decoder(*args, **kwargs)


def _log(module: LightningModule, regularizer: nn.Module, name: str, **options: Any) -> bool:
    """Log an attribute of the regularizer, and say whether it had a value."""
    if (value := getattr(regularizer, name)) is not None:
        # Lightning reduces a tensor on its own device, and NCCL cannot reduce CPU tensors.
        module.log(f"isometry/{name}", value.to(module.device), batch_size=1, **options)
    return value is not None
