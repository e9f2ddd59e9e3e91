"""Check the codes and labels that estimators, scores and pictures are given."""

import numbers
from typing import Any

import numpy as np
from torch import Tensor

from pointcloud_manifold._validation import as_tensor


def as_codes(value: Any, name: str, dim: int | None = None) -> np.ndarray:
    """Return `value` as finite float64 codes ``(N, dim)``, which may share its memory."""
    codes = as_tensor(value, name).detach().cpu().double().numpy()
    if codes.ndim != 2 or codes.size == 0 or dim not in (None, codes.shape[1]):
        raise ValueError(
            f"{name} must have shape (N, {dim or 'dim'}) and not be empty, got {codes.shape}"
        )
    return codes


def spread(codes: np.ndarray, name: str) -> float:
    """Return the root mean square distance of the codes from their mean."""
    if (codes == codes[0]).all():
        raise ValueError(f"{name} must differ, got {len(codes)} times the same code")
    return float(np.sqrt(codes.var(0).sum()))


def as_labels(value: Any, name: str, count: int, width: int = 1) -> np.ndarray:
    """Return `count` labels, numbers or text; with `width`, also rows of that many labels."""
    labels = _as_label_array(value, name)
    if labels.shape not in ((count,), (count, 1), (count, width)):
        expected = f"({count},)" + (f" or ({count}, {width})" if width > 1 else "")
        raise ValueError(f"{name} must have shape {expected}, got {labels.shape}")
    return labels.reshape(count, -1) if width > 1 else labels.reshape(count)


def as_classes(
    value: Any, name: str, count: int, at_least: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct values among `count` labels, sorted, and each label's index in them."""
    names, classes = np.unique(as_labels(value, name, count), return_inverse=True)
    if len(names) < at_least:
        raise ValueError(f"{name} must hold {at_least} classes or more, got only {names.tolist()}")
    return names, classes


def as_parts(value: Any, name: str, shape: tuple[int, ...] | None = None) -> np.ndarray:
    """Return `value` as a label for each point of each cloud."""
    parts = _as_label_array(value, name)
    if parts.ndim != 2 or parts.size == 0 or shape not in (None, parts.shape):
        raise ValueError(
            f"{name} must have shape {shape or '(N, n)'}, a label for each point, got {parts.shape}"
        )
    return parts


def join_parts(value: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels of all points in one array, and the clouds' sizes, which may differ."""
    is_list = isinstance(value, list | tuple) or getattr(value, "ndim", None) == 1
    if is_list and len(value) and all(np.ndim(row) == 1 and len(row) for row in value):
        rows = [_as_label_array(row, name) for row in value]
    else:
        rows = list(as_parts(value, name))
    return np.concatenate(rows), np.array([len(row) for row in rows])


def positions(labels: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Return the index of each label among `names`, or -1 where it is not there."""
    index = {name: position for position, name in enumerate(names.tolist())}
    return np.array([index.get(x, -1) for x in labels.ravel().tolist()]).reshape(labels.shape)


def _as_label_array(value: Any, name: str) -> np.ndarray:
    """Return `value` as an array of whole numbers or text, of any shape."""
    if isinstance(value, Tensor):
        value = (as_tensor(value, name) if value.is_floating_point() else value).detach().cpu()
    try:
        labels = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of labels: {error}") from error
    if labels.dtype == object:  # as from pandas
        for label in labels.flat:
            if not isinstance(label, str | bytes | numbers.Real) or label != label:
                raise ValueError(f"{name} must be labels, whole numbers or text, got {label!r}")
        labels = np.array(labels.tolist())
    if labels.dtype.kind == "f" and (odd := (labels != labels.round()) | np.isinf(labels)).any():
        raise ValueError(f"{name} must be labels, whole numbers or text, got {labels[odd][0]}")
    return labels
