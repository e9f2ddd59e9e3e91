"""The conditions of a conditional decoder: tensors with one row for each code, perhaps nested."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

_PLAIN = (int, float, str)


def map_leaves(convert: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` with `convert` applied to each leaf of its nested tuples, lists and dicts.

    A sequence of plain numbers or strings, such as a shape or a list of labels, is one leaf.
    """
    if isinstance(value, tuple | list) and not all(isinstance(x, _PLAIN) for x in value):
        make = getattr(value, "_make", type(value))  # A named tuple has `_make`.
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
                f"tuple, list or dict of such tensors, got {found}: convert labels to a tensor, "
                "expand what all rows share, and pad sets of unequal sizes"
            )

    map_leaves(check, context)


def select_rows(context: Any, rows: Tensor, codes: Tensor) -> Any:
    """Return a copy of these `rows` of the context, with floats in the dtype of the `codes`.

    The context may have been computed under autocast, but the decoder will run without it.
    """

    def select(part: Any) -> Any:
        if not isinstance(part, Tensor) or part.ndim == 0:
            return part
        part = part.index_select(0, rows.to(part.device))
        return part.to(codes.dtype) if part.is_floating_point() else part

    return map_leaves(select, context)
