"""Turn what users pass into tensors, or say what is wrong with it."""

import math
import numbers
import os
import pathlib
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

type PathLike = str | os.PathLike[str]
type RandomState = int | np.random.Generator | np.random.RandomState | None

#: Clouds with more coordinates per point than this are taken to be transposed.
MAX_AMBIENT_DIM = 64
#: The same limit for clouds of up to three points, whose shape (3, n) is nearly always a mistake.
_MAX_DIM_OF_FEW_POINTS = 8


def as_real(value: Any, name: str) -> Tensor:
    """Return `value` as a float32 or float64 tensor, keeping its graph and device.

    Half precision becomes float32; integers and Python numbers become float64.
    """
    if not isinstance(value, Tensor):
        if np.ma.isMaskedArray(value) and value.mask.any():
            raise ValueError(f"{name} has masked entries: leave out those points, or fill them")
        try:
            array = np.asarray(value)
            # torch refuses long doubles, foreign byte orders, negative strides and read-only data.
            dtype = np.float64 if array.dtype == np.longdouble else array.dtype.newbyteorder("=")
            value = torch.from_numpy(np.require(array, dtype, ["C", "W"]))
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(f"{name} must be a rectangular array of numbers: {error}") from error
    elif value.layout != torch.strided or value.is_nested:
        raise ValueError(f"{name} must be a dense tensor, got a sparse or nested one")
    if value.is_complex():
        raise ValueError(f"{name} must be real, got {value.dtype}")
    if value.dtype not in (torch.float32, torch.float64):
        value = value.to(torch.float32 if value.is_floating_point() else torch.float64)
    return value


def as_tensor(value: Any, name: str) -> Tensor:
    """Return `value` as :func:`as_real` does, if it is finite."""
    value = as_real(value, name)
    if not all_finite(value):
        index = tuple((~value.isfinite()).nonzero()[0].tolist())
        kind = "NaN" if value[index].isnan() else "infinity"
        raise ValueError(f"{name} must be finite, got {kind} at index {index}")
    return value


def all_finite(tensor: Tensor) -> bool:
    """Whether `tensor` holds neither NaN nor infinity."""
    # A sum is far cheaper than isfinite. If it is not finite, it may only have overflowed.
    return math.isfinite(tensor.detach().sum()) or bool(tensor.isfinite().all())


def as_cloud(value: Any, name: str) -> Tensor:
    """Return `value` as finite clouds of shape ``(..., n, D)``; the batch may be empty."""
    cloud = as_tensor(value, name)
    check_cloud_shape(tuple(cloud.shape), name)
    return cloud


def check_cloud_shape(shape: tuple[int, ...], name: str) -> None:
    """Refuse a shape that is not that of clouds ``(..., n, D)``."""
    if len(shape) < 2:
        raise ValueError(f"{name} must have shape (..., n_points, D), got {shape}")
    n_points, dim = shape[-2:]
    if n_points == 0 or dim == 0:
        raise ValueError(f"{name} is empty: got shape {shape}, expected (..., n_points, D)")
    if dim > (_MAX_DIM_OF_FEW_POINTS if n_points <= 3 else MAX_AMBIENT_DIM):
        raise ValueError(
            f"{name} looks transposed: shape {shape} means {n_points} points in {dim} dimensions, "
            f"expected (..., n_points, D) with D <= {MAX_AMBIENT_DIM} "
            f"(D <= {_MAX_DIM_OF_FEW_POINTS} for up to 3 points)"
        )


def as_shaped(value: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    """Return `value` as a finite tensor whose last axes are `shape`."""
    return check_last_axes(as_tensor(value, name), name, shape)


def check_last_axes(tensor: Tensor, name: str, shape: tuple[int, ...]) -> Tensor:
    """Return `tensor` if its last axes are `shape`."""
    tail = tensor.shape[-len(shape) :]
    if tail != shape:
        hint = ": it is empty" if 0 in tail else ": it looks transposed" * (tail == shape[::-1])
        expected = ", ".join(map(str, shape))
        raise ValueError(
            f"{name} must have shape (..., {expected}), got {tuple(tensor.shape)}{hint}"
        )
    return tensor


def as_triangles(value: Any, n_vertices: int) -> np.ndarray:
    """Return `value` as a mesh's triangles ``(m, 3)``, each three indices of its vertices."""
    rows = as_real(value, "triangles").detach().cpu().numpy()
    if rows.ndim != 2 or rows.shape[1] != 3 or not len(rows) or (rows != rows.round()).any():
        raise ValueError(f"triangles must be integers of shape (m, 3), got shape {rows.shape}")
    if len(wrong := rows[(rows < 0) | (rows >= n_vertices)]):
        raise ValueError(f"a face uses vertex {wrong[0]:,.0f}, expected 0 to {n_vertices - 1:,}")
    return rows.astype(np.int64)


def flatten_batches(**named: tuple[Tensor, int]) -> tuple[tuple[int, ...], list[Tensor]]:
    """Broadcast tensors to one dtype and one flat batch axis.

    Each keyword gives a tensor and how many of its last axes are not batch axes.
    Returns the common batch shape and the tensors, in the order given.
    """
    tensors = [tensor for tensor, _ in named.values()]
    if len({tensor.device for tensor in tensors}) > 1:
        found = ", ".join(f"{name} on {tensor.device}" for name, (tensor, _) in named.items())
        raise ValueError(f"expected one device, got {found}")
    batches = [tuple(tensor.shape[: tensor.ndim - ndim]) for tensor, ndim in named.values()]
    try:
        same = all(batch == batches[0] for batch in batches)
        batch = batches[0] if same else np.broadcast_shapes(*batches)
    except ValueError:
        found = ", ".join(f"{name} {tuple(tensor.shape)}" for name, (tensor, _) in named.items())
        raise ValueError(f"the batch axes do not broadcast: got shapes {found}") from None
    dtype = torch.float64 if any(t.dtype == torch.float64 for t in tensors) else torch.float32
    flat = []
    for tensor, own in zip(tensors, batches, strict=True):
        tail = tensor.shape[len(own) :]
        if len(own) != 1 or own != batch:
            tensor = tensor.expand((*batch, *tail)).reshape(math.prod(batch), *tail)
        flat.append(tensor.to(dtype))
    return batch, flat


def check_count(value: Any, name: str, minimum: int = 1, maximum: float = math.inf) -> int:
    """Return `value` as a Python int from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {int(value):,}")
    return int(value)


def check_positive(value: Any, name: str) -> float:
    """Return `value` as a positive, finite Python float."""
    if not isinstance(value, numbers.Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, got {value!r}")
    return float(value)


def check_not_negative(value: Any, name: str) -> float:
    """Return `value` as a finite Python float from zero up."""
    is_zero = isinstance(value, numbers.Real) and value == 0
    return 0.0 if is_zero else check_positive(value, f"nonzero {name}")


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")
    return value


def check_flag(value: Any, name: str) -> bool:
    """Return `value` as a Python bool, if it is a bool, 0 or 1."""
    if not isinstance(value, np.bool_ | numbers.Integral) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def as_path(value: Any, name: str) -> pathlib.Path:
    """Return `value` as a path, with ``~`` expanded."""
    if not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be a string or a path, got {value!r}")
    return pathlib.Path(value).expanduser()


def as_generator(random_state: RandomState) -> np.random.Generator:
    """Return a generator for `random_state`; None draws fresh entropy, not NumPy's global state."""
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31 - 1, size=4))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state)
    name = "random_state, unless None or a NumPy generator,"
    return np.random.default_rng(check_count(random_state, name, minimum=0))
