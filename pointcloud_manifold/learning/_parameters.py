"""An estimator's parameters: as attributes, as JSON, and back."""

import os
import pathlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from pointcloud_manifold.nn import Augmentation

_BIT_GENERATORS = {
    name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
}
#: These parameters watch a fit, and are no part of its result. Files hold them as None.
_OBSERVERS = ("logger", "callbacks")


def keep_arguments(estimator: Any, arguments: Mapping[str, Any]) -> None:
    """Store a constructor's ``locals()`` unchanged under their names, as scikit-learn asks."""
    vars(estimator).update({name: x for name, x in arguments.items() if name != "self"})


def parameters_as_json(estimator: Any) -> dict[str, Any]:
    """Return :func:`to_json` of each of the estimator's parameters."""
    parameters = estimator.get_params(deep=False).items()
    return {name: None if name in _OBSERVERS else to_json(x, name) for name, x in parameters}


def parameters_from_json(saved: Mapping[str, Any], modules: Mapping[str, Any]) -> dict[str, Any]:
    """Undo :func:`parameters_as_json`, given the user's own `modules` again."""
    return {name: from_json(x, name, modules.get(name)) for name, x in saved.items()}


def to_json(value: Any, name: str) -> Any:
    """Return the parameter `name` as plain values. A user's module leaves only its class name."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, list | range):
        return [to_json(item, name) for item in value]
    if isinstance(value, tuple):
        return {"tuple": to_json(list(value), name)}
    if isinstance(value, Mapping):
        return {"dict": {key: to_json(item, name) for key, item in value.items()}}
    if isinstance(value, np.ndarray):
        # NumPy cannot read the name that it gives to strings of any length.
        dtype = "T" if value.dtype.kind == "T" else value.dtype.str
        return {"array": [to_json(value.tolist(), name), dtype]}
    if isinstance(value, torch.Tensor):
        return {"tensor": to_json(value.numpy(force=True), name)}
    if isinstance(value, os.PathLike):
        return {"path": os.fspath(value)}
    if isinstance(value, np.random.Generator):
        return {"generator": to_json(value.bit_generator.state, name)}
    if isinstance(value, np.random.RandomState):
        return {"random_state": to_json(value.get_state(legacy=False), name)}
    if type(value) is Augmentation:
        return {"augmentation": to_json(value.settings, name)}
    if isinstance(value, nn.Module):
        return {"module": type(value).__name__}
    raise ValueError(f"{name} cannot be saved: expected numbers, text or modules, got {value!r}")


def from_json(value: Any, name: str, module: nn.Module | None = None) -> Any:
    """Undo :func:`to_json`, with `module` in the place of a user's module."""
    match value:
        case list():
            return [from_json(item, name) for item in value]
        case {"tuple": items}:
            return tuple(from_json(items, name))
        case {"dict": items}:
            return {key: from_json(item, name) for key, item in items.items()}
        case {"array": [items, dtype]}:
            return np.array(from_json(items, name), dtype)
        case {"tensor": array}:
            return torch.from_numpy(from_json(array, name))
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"path": text}:
            return pathlib.Path(text)
        case {"generator": state}:
            return np.random.Generator(_bit_generator(from_json(state, name)))
        case {"random_state": state}:
            state = from_json(state, name)
            generator = np.random.RandomState(_bit_generator(state))
            generator.set_state(state)
            return generator
        case {"augmentation": settings}:
            return Augmentation(**from_json(settings, name))
        case {"module": kind}:
            if not isinstance(module, nn.Module):
                raise ValueError(
                    f"{name} must be given to load again, since files hold no code: "
                    f"expected a {kind}, got {module!r}"
                )
            return module
    return value


def _bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    source = _BIT_GENERATORS[state["bit_generator"]](0)
    source.state = state
    return source
