"""Keep the latest state of a training run in a folder, and resume from it."""

import contextlib
import hashlib
import inspect
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import filelock
import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold._validation import PathLike, as_path
from pointcloud_manifold.learning.tensor_file import (
    VERSION,
    cpu_copies,
    read_file,
    with_prefix,
    write_file,
)
from pointcloud_manifold.learning.training.config import TrainingConfig
from pointcloud_manifold.learning.training.objective import Objective

if TYPE_CHECKING:
    from lightning.fabric import Fabric

_FILE_KIND, _FILE_NAME = "training checkpoint", "checkpoint.safetensors"
#: The trainer's own settings that format versions 1 and 2 lacked, as they were then.
_EARLIER_IDENTITY = {"n_points": None, "warm_start": None}

type Curves = dict[str, list[float]]
#: One run's plain values ("step", the gradient "scaler", the states of "callbacks"), and tensors.
type Snapshot = tuple[dict[str, Any], dict[str, Tensor]]
#: The header and the tensors of a checkpoint that is yet to be written.
type Draft = tuple[dict[str, Any], dict[str, Tensor]]


class Checkpoint:
    """The checkpoint of a fit. Without a ``checkpoint_dir`` it is empty, and is never written.

    The file holds the fit's identity, a snapshot of its latest run, and the contents of a saved
    model: the best finished one of the ``n_init`` runs, or else the first run so far.
    All ranks call the methods together, but only rank 0 touches the disk.

    Attributes
    ----------
    step : int
        How many steps of its latest run the file holds; 0 if there is no file.
    """

    def __init__(self, config: TrainingConfig, fabric: "Fabric") -> None:
        self.path: Any = config.checkpoint_dir and config.checkpoint_dir / _FILE_NAME
        self._config, self._fabric = config, fabric

    def open(self, seed: int, stack: contextlib.ExitStack) -> int:
        """Lock the folder until `stack` closes, read any saved state, and return the fit's seed."""
        if self.path:
            self._on_rank_zero(lambda: self._lock(stack))
        self._header, self._tensors = self._on_rank_zero(self._read)
        # Besides a snapshot's values, the state has the fit's "seed", a digest of the user's
        # initial weights as "start", the index of the latest run as "init", the "final_losses" of
        # the finished runs, and the format version that the fit "began_in".
        new = {"seed": seed, "step": 0, "init": 0, "final_losses": []}
        new["began_in"] = self._header.get("version", VERSION)
        self._state: dict[str, Any] = new | self._header.get("state", {})
        self.step, self._asked_seed = self._state["step"], seed
        return self._state["seed"]

    @property
    def began_before_version_3(self) -> bool:
        """Whether the fit has the earlier recipe, which took statistics from all the clouds."""
        return self._state["began_in"] < 3

    @property
    def final_losses(self) -> list[float]:
        """Those of the runs that are finished."""
        return list(self._state["final_losses"])

    @property
    def n_steps_to_resume(self) -> int:
        """How many steps the unfinished run has taken."""
        return self.step if self._state["init"] == len(self.final_losses) else 0

    def settings_for(self, estimator: Any) -> dict[str, Any]:
        """Return the estimator's settings, with the defaults that the fit began with."""
        settings = estimator._settings()
        if not self.began_before_version_3:
            return settings
        signature = inspect.signature(type(estimator)).parameters
        defaults = identify({name: parameter.default for name, parameter in signature.items()})
        here, there = identify(settings), self._header["identity"]
        for name, earlier in identify(estimator._EARLIER_SETTINGS).items():
            # The earlier call may have asked for what is the default today.
            if here.get(name) == defaults.get(name) and there.get(name, earlier) == earlier:
                settings[name] = estimator._EARLIER_SETTINGS[name]
        return settings

    def claim(self, identity: dict[str, Any], earlier_settings: Mapping[str, Any]) -> None:
        """Refuse a file that is not of the fit which `identity` describes."""
        self._identity, there = identity, self._header.get("identity", identity)
        if self.began_before_version_3:
            earlier = identify(_EARLIER_IDENTITY | dict(earlier_settings))
            there = there | {x: earlier[x] for x in earlier.keys() & identity.keys() - there.keys()}
        if found := differences(there, identity):
            raise self._mismatch(found)
        if self._state["seed"] != self._asked_seed and self._config.random_state is not None:
            raise self._mismatch("random_state gave it another seed")

    def check_initial_weights(self, objective: Objective) -> None:
        """Refuse a file whose first run began with other weights in the user's modules."""
        if not (self.path and self._config.users_modules):
            return
        # Our own networks follow from the seed, though not to the last bit on every processor.
        # Earlier formats have them in the digest all the same.
        prefixes = "" if self.began_before_version_3 else tuple(self._config.users_modules)
        weights = [x for name, x in objective.state_dict().items() if name.startswith(prefixes)]
        start = self._fabric.broadcast(digest(weights))
        if self._state.setdefault("start", start) != start:
            cause = "its modules began with other weights"
            if self._config.random_state is not None:
                raise self._mismatch(f"{cause} (random_state=None accepts any initial weights)")
            warnings.warn(f"resuming from '{self.path}', though {cause}", stacklevel=6)

    def model(self, estimator: Any) -> Any:
        """Return the file's model, given the `estimator` that has the user's own modules."""
        modules = {"encoder": None, "decoder": None} | estimator.get_params(deep=False)
        tensors = with_prefix("model/", self._tensors)
        return estimator._from_contents(self._header["model"], tensors, modules)

    def take_unfinished_run(self) -> Snapshot | None:
        """Return the snapshot that was read, if its run is unfinished; the second time, None."""
        tensors, self._tensors = self._tensors, {}
        return (self._state, tensors) if tensors and self.n_steps_to_resume else None

    def draft(self, snapshot: Snapshot, init: int, final_losses: list[float], model: Any) -> Draft:
        """Copy what the file will hold: a `snapshot` of the run number `init`, and `model`."""
        state = self._state | snapshot[0] | {"init": init, "final_losses": final_losses}
        contents, weights = model._contents()
        contents["kind"] = model._FILE_KIND
        header = {"identity": self._identity, "state": state, "model": contents}
        return header, snapshot[1] | cpu_copies({f"model/{name}": x for name, x in weights.items()})

    def write(self, draft: Draft) -> None:
        """Replace the file by a `draft`."""
        self._on_rank_zero(lambda: write_file(self.path, _FILE_KIND, *draft))
        self.step = draft[0]["state"]["step"]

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

    def _read(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if not (self.path and self.path.exists()):
            return {}, {}
        with read_file(self.path, _FILE_KIND) as contents:
            return contents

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


@contextlib.contextmanager
def read_model(path: PathLike, kind: str) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Yield the contents of a saved model, from its file, a checkpoint or a checkpoint's folder."""
    path = as_path(path, "path")
    path = path / _FILE_NAME if (path / _FILE_NAME).is_file() else path
    with read_file(path, kind, _FILE_KIND) as (header, tensors):
        if header["kind"] == _FILE_KIND:
            if "model" not in header:
                raise ValueError(
                    f"'{path}' is a checkpoint of format version {header['version']}, which lacks "
                    "the data's units: repeat the call of fit that wrote it, which resumes it"
                )
            header, tensors = header["model"], with_prefix("model/", tensors)
            if header["kind"] != kind:
                raise ValueError(f"'{path}' holds a {header['kind']}, expected a {kind}")
        yield header, tensors


def take_snapshot(
    objective: Objective, adam: torch.optim.Adam, curves: Curves
) -> dict[str, Tensor]:
    """Return copies of a run's tensors."""
    tensors = objective.state_dict(prefix="module/") | {
        f"adam/{name}/{key}": value
        for name, weight in objective.named_parameters()
        for key, value in adam.state.get(weight, {}).items()
    }
    for group, values in (("curve", curves), ("settled", objective.hyperparameters)):
        tensors |= {f"{group}/{k}": torch.from_numpy(np.array(x)) for k, x in values.items()}
    return cpu_copies(tensors)


def restore_state(
    tensors: dict[str, Tensor], objective: Objective, adam: torch.optim.Adam
) -> Curves:
    """Undo :func:`take_snapshot` in a newly built `objective` and `adam`, and return the curves."""
    objective.load_state_dict(with_prefix("module/", tensors))
    for name, weight in objective.named_parameters():
        for key, value in with_prefix(f"adam/{name}/", tensors).items():
            # Fused Adam needs the moments to have the same memory layout as their weight.
            moment = value if key == "step" else torch.empty_like(weight).copy_(value)
            adam.state[weight][key] = moment.to(weight.device)
    saved = with_prefix("settled/", tensors)
    objective.hyperparameters |= {name: float(value) for name, value in saved.items()}
    return {name: curve.tolist() for name, curve in with_prefix("curve/", tensors).items()}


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
        return f"{tuple(value.shape)} of {value.dtype} with digest {digest([value])}"
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    text = re.sub(r" at 0x\w+", "", " ".join(repr(value).split()))
    if isinstance(value, nn.Module):
        frozen = [name for name, x in value.named_parameters() if not x.requires_grad]
        text += f" with {frozen} frozen" if frozen else ""
    return text


def digest(tensors: Iterable[Tensor]) -> str:
    """Return a short hash of the tensors' values."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()[:16]
