"""The conditions of a conditional decoder: tensors with one row for each code, perhaps nested."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` with `convert` applied to all that its tuples, lists and dicts hold."""
    if isinstance(value, tuple | list):
        make = value._make if hasattr(value, "_make") else type(value)  # That of a named tuple.
        return make([map_leaves(convert, x) for x in value])
    if isinstance(value, Mapping):
        return {name: map_leaves(convert, x) for name, x in value.items()}
    return convert(value)


def check_context(context: Any, n_codes: int) -> None:
    """Refuse a context unless each of its parts has `n_codes` rows or is a single value."""

    def check(part: Any) -> None:
        if isinstance(part, Tensor):
            valid, found = part.ndim == 0 or len(part) == n_codes, f"shape {tuple(part.shape)}"
        else:
            valid, found = part is None or isinstance(part, numbers.Real | str), type(part).__name__
        if not valid:
            raise ValueError(
                f"context must be a tensor with one row for each of the {n_codes} codes, or a "
                f"tuple, list or dict of such tensors, got {found}: expand what all rows share, "
                "and pad sets of unequal sizes"
            )

    map_leaves(check, context)


def select_rows(context: Any, rows: Tensor, codes: Tensor) -> Any:
    """Return a copy of these `rows` of the context, with floats in the dtype of the `codes`.

    The decoder runs without autocast, under which the context may have been made.
    """

    def select(part: Any) -> Any:
        if not isinstance(part, Tensor) or part.ndim == 0:
            return part
        part = part.index_select(0, rows.to(part.device))
        return part.to(codes.dtype) if part.is_floating_point() else part

    return map_leaves(select, context)
