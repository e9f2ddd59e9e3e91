"""A folder that keeps the latest state of one training run."""

import contextlib
import hashlib
import json
import pathlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import filelock
import numpy as np
import torch
from torch import Tensor, nn

from pointcloud_manifold.learning.tensor_file import read_file, write_file

_FILE_KIND = "training checkpoint"


class State(NamedTuple):
    """A run after `step` steps. Its `start` is a digest of the initial weights."""

    seed: int
    start: str
    step: int
    scaler: dict[str, Any]
    tensors: dict[str, Tensor]


class Checkpoint:
    """The checkpoint in `folder` of the run that `identity` describes."""

    def __init__(self, folder: pathlib.Path, identity: dict[str, Any]) -> None:
        self.folder, self.identity = folder, identity
        self.path = folder / "checkpoint.safetensors"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs out of the folder. The system frees the lock of a killed process."""
        if self.folder.exists() and not self.folder.is_dir():
            raise ValueError(f"checkpoint_dir must be a folder, got the file '{self.folder}'")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            lock = filelock.FileLock(self.folder / "checkpoint.lock").acquire(blocking=False)
        except filelock.Timeout:
            raise ValueError(
                f"checkpoint_dir '{self.folder}' is in use by another fit: give each its own"
            ) from None
        with lock:
            yield

    def read(self) -> State | None:
        """Return the saved state, if there is one. That of another run is refused."""
        if not self.path.exists():
            return None
        with read_file(self.path, _FILE_KIND) as (header, tensors):
            if found := differences(header["identity"], self.identity):
                raise self.refusal(found)
            return State(**header["state"], tensors=tensors)

    def write(self, state: State) -> None:
        """Replace the saved state."""
        plain = state._asdict()
        tensors = plain.pop("tensors")
        write_file(self.path, _FILE_KIND, {"identity": self.identity, "state": plain}, tensors)

    def refusal(self, cause: str) -> ValueError:
        """Return the error for a checkpoint that differs from this run by `cause`."""
        return ValueError(
            f"checkpoint_dir holds the checkpoint of another run: {cause}. Choose another folder, "
            f"or delete '{self.path}' to start again"
        )


def identify(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return `settings` as plain values that are equal for equal runs, in any process."""
    return json.loads(json.dumps(settings, default=_describe))


def differences(there: Mapping[str, Any], here: Mapping[str, Any]) -> str:
    """Say how two results of :func:`identify` differ, if they do."""
    return "; ".join(
        f"{name} is {there[name]!r} there and {here.get(name)!r} here"
        for name in there
        if there[name] != here.get(name)
    )


def digest(tensors: Iterable[Tensor]) -> str:
    """Return a short hash of the tensors' values."""
    state = hashlib.sha256()
    for tensor in tensors:
        state.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return state.hexdigest()[:16]


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return f"{tuple(value.shape)} of {value.dtype} with digest {digest([value])}"
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    text = re.sub(r" at 0x\w+", "", " ".join(repr(value).split()))
    if isinstance(value, nn.Module):
        frozen = [name for name, x in value.named_parameters() if not x.requires_grad]
        text += f" with {frozen} frozen" if frozen else ""
    return text
