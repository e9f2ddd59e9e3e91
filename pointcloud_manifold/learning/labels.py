"""Check the codes and labels that scores and pictures are made from."""

import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold._validation import as_tensor

#: Scores hold a few matrices of the codes' length squared: 2 GiB each at this limit.
_MAX_DIM = 16384
#: Squared lengths must stay well within double precision.
_MAX_SPREAD = 1e100


def as_codes(value: Any, name: str, dim: int | None = None) -> np.ndarray:
    """Return `value` as finite float64 codes ``(N, dim)``, which may share its memory."""
    codes = as_tensor(value, name).detach().cpu().double().numpy()
    if codes.ndim != 2 or codes.size == 0 or dim not in (None, codes.shape[1]):
        raise ValueError(
            f"{name} must have shape (N, {dim or 'dim'}) and not be empty, got {codes.shape}"
        )
    return codes


def as_training_codes(value: Any) -> np.ndarray:
    """Return the argument "train_codes" as :func:`as_codes` does, if they are not too long."""
    codes = as_codes(value, "train_codes")
    if codes.shape[1] > _MAX_DIM:
        raise ValueError(f"train_codes must have dim <= {_MAX_DIM:,}, got shape {codes.shape}")
    return codes


def as_label_array(value: Any, name: str) -> np.ndarray:
    """Return `value` as an array, of any shape."""
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = value.float() if value.dtype == torch.bfloat16 else value
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of labels: {error}") from error


def as_labels(value: Any, name: str, count: int, width: int = 1) -> np.ndarray:
    """Return `count` labels, numbers or text; with `width`, also rows of that many labels."""
    labels = as_label_array(value, name)
    if labels.shape not in ((count,), (count, 1), (count, width)):
        expected = f"({count},)" + (f" or ({count}, {width})" if width > 1 else "")
        raise ValueError(f"{name} must have shape {expected}, got {labels.shape}")
    if labels.dtype == object:  # as from pandas
        for label in labels.flat:
            if not isinstance(label, str | bytes | numbers.Real) or label != label:
                raise ValueError(f"{name} must be whole numbers or text, got {label!r}")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f" and (odd := (labels != labels.round()) | np.isinf(labels)).any():
        raise ValueError(f"{name} must be whole numbers or text, got {labels[odd][0]}")
    return labels.reshape(count, -1) if width > 1 else labels.reshape(count)


def positions(labels: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Return the index of each label among `names`, or -1 where it is not there."""
    index = {name: position for position, name in enumerate(names.tolist())}
    return np.array([index.get(x, -1) for x in labels.ravel().tolist()]).reshape(labels.shape)


def spread(codes: np.ndarray, name: str) -> float:
    """Return the root mean square distance of the codes from their mean."""
    if (codes == codes[0]).all():
        raise ValueError(f"{name} must differ, got {len(codes)} times the same code")
    with np.errstate(over="ignore", invalid="ignore"):
        return check_spread(float(np.sqrt(codes.var(0).sum())), name)


def check_spread(spread: float, name: str) -> float:
    """Return the standard deviation `spread` of data that do differ, if it can be worked with."""
    if not 1 / _MAX_SPREAD <= spread <= _MAX_SPREAD:
        raise ValueError(
            f"{name} must have a spread between {1 / _MAX_SPREAD:g} and {_MAX_SPREAD:g}, got a "
            f"{'smaller' if spread < 1 else 'larger'} one: change their unit"
        )
    return spread
