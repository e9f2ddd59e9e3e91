"""Keep the latest state of a training run in a folder, and resume from it."""

import contextlib
import hashlib
import json
import pathlib
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold.learning.tensor_file import cpu_copies, read_file, with_prefix, write_file
from pointcloud_manifold.learning.training.config import TrainingConfig
from pointcloud_manifold.learning.training.objective import Objective

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_FILE_KIND = "training checkpoint"

type Curves = dict[str, list[float]]
#: A run's tensors, and its plain values: "seed", "step", the gradient "scaler", and a digest of
#: the initial weights as "start".
type Snapshot = tuple[dict[str, Any], dict[str, Tensor]]


class Checkpoint:
    """The checkpoint in `folder` of the run that `identity` describes.

    All ranks call its methods together, but only rank 0 touches the disk.

    Attributes
    ----------
    step : int
        How many steps the file holds; 0 if there is no file.
    """

    def __init__(
        self,
        folder: pathlib.Path,
        identity: dict[str, Any],
        config: TrainingConfig,
        fabric: "Fabric",
    ) -> None:
        self.path, self.step = folder / "checkpoint.safetensors", 0
        self._identity, self._config, self._fabric = identity, config, fabric

    def open(self, seed: int, stack: contextlib.ExitStack) -> int:
        """Lock the folder until `stack` closes, read any saved state, and return the run's seed."""
        self._on_rank_zero(lambda: self._lock(stack))
        self._state, self._tensors = self._on_rank_zero(lambda: self._read(seed))
        return self._state["seed"]

    def restore(self, objective: Objective, adam: torch.optim.Adam) -> Curves:
        """Load any saved state into a newly built `objective` and `adam`, and return the curves."""
        start = self._fabric.broadcast(_digest(objective.state_dict().values()))
        # Our own networks follow from the seed, though not to the last bit on every processor.
        if self._state.setdefault("start", start) != start and self._config.has_users_modules:
            cause = "its modules began with other weights"
            if self._config.random_state is not None:
                raise self._mismatch(f"{cause} (random_state=None accepts any initial weights)")
            warnings.warn(f"resuming from '{self.path}', though {cause}", stacklevel=4)
        tensors, self._tensors, self.step = self._tensors, {}, self._state["step"]
        if not tensors:
            return {}
        objective.load_state_dict(with_prefix("module/", tensors))
        for name, weight in objective.named_parameters():
            for key, value in with_prefix(f"adam/{name}/", tensors).items():
                # Fused Adam needs the moments to have the same memory layout as their weight.
                moment = value if key == "step" else torch.empty_like(weight).copy_(value)
                adam.state[weight][key] = moment.to(weight.device)
        self._fabric.strategy.precision.load_state_dict(self._state["scaler"])
        saved = with_prefix("settled/", tensors)
        objective.hyperparameters |= {name: float(value) for name, value in saved.items()}
        return {name: curve.tolist() for name, curve in with_prefix("curve/", tensors).items()}

    def snapshot(
        self, step: int, objective: Objective, adam: torch.optim.Adam, curves: Curves
    ) -> Snapshot:
        """Return a copy of the run's state after `step` steps, for :meth:`write`."""
        tensors = objective.state_dict(prefix="module/") | {
            f"adam/{name}/{key}": value
            for name, weight in objective.named_parameters()
            for key, value in adam.state.get(weight, {}).items()
        }
        for group, values in (("curve", curves), ("settled", objective.hyperparameters)):
            tensors |= {f"{group}/{k}": torch.from_numpy(np.array(x)) for k, x in values.items()}
        scaler = self._fabric.strategy.precision.state_dict()
        return self._state | {"step": step, "scaler": scaler}, cpu_copies(tensors)

    def write(self, snapshot: Snapshot) -> None:
        """Replace the saved state."""
        state, tensors = snapshot
        header = {"identity": self._identity, "state": state}
        self._on_rank_zero(lambda: write_file(self.path, _FILE_KIND, header, tensors))
        self.step = state["step"]

    def _lock(self, stack: contextlib.ExitStack) -> None:
        """Keep other runs out of the folder. The system frees the lock of a killed process."""
        folder = self.path.parent
        if folder.is_file():
            raise ValueError(f"checkpoint_dir must be a folder, got the file '{folder}'")
        folder.mkdir(parents=True, exist_ok=True)
        try:
            stack.enter_context(filelock.FileLock(folder / "checkpoint.lock", blocking=False))
        except filelock.Timeout:
            raise ValueError(
                f"checkpoint_dir '{folder}' is in use by another fit: give each its own"
            ) from None

    def _read(self, seed: int) -> Snapshot:
        if not self.path.exists():
            return {"seed": seed, "step": 0}, {}
        with read_file(self.path, _FILE_KIND) as (header, tensors):
            if found := differences(header["identity"], self._identity):
                raise self._mismatch(found)
            if header["state"]["seed"] != seed and self._config.random_state is not None:
                raise self._mismatch("random_state gave it another seed")
            return header["state"], tensors

    def _on_rank_zero(self, task: Callable[[], Any]) -> Any:
        """Run `task` on rank 0. All ranks get its result or its error, so none is left waiting."""
        try:
            outcome = task() if self._fabric.is_global_zero else None
        except (ValueError, OSError) as error:
            outcome = error
        if isinstance(outcome := self._fabric.broadcast(outcome), Exception):
            raise outcome
        return outcome

    def _mismatch(self, cause: str) -> ValueError:
        return ValueError(
            f"checkpoint_dir holds the checkpoint of another run: {cause}. Choose another folder, "
            f"or delete '{self.path}' to start again"
        )


def identify(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` as JSON values that are equal for equal runs, in any process."""
    return json.loads(json.dumps(settings, default=_describe))


def differences(there: Mapping[str, Any], here: Mapping[str, Any]) -> str:
    """Say how two results of :func:`identify` differ. The text is empty if they do not."""
    return "; ".join(
        f"{name} is {there[name]!r} there and {here.get(name)!r} here"
        for name in there
        if there[name] != here.get(name)
    )


def _describe(value: Any) -> Any:
    """Return a JSON value for an object that has none: a tensor's digest, or else its repr."""
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} of {value.dtype} with digest {_digest([value])}"
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    text = re.sub(r" at 0x\w+", "", " ".join(repr(value).split()))
    if isinstance(value, nn.Module):
        frozen = [name for name, x in value.named_parameters() if not x.requires_grad]
        text += f" with {frozen} frozen" if frozen else ""
    return text


def _digest(tensors: Iterable[Tensor]) -> str:
    """Return a short hash of the tensors' values."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()[:16]
