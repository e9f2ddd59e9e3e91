"""Tell which clouds of a set are in other units than the rest."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

#: Clouds are taken to be in other units if they are this many times as large as all the rest, or as
#: small. Small ones do less harm.
_TOO_LARGE, _TOO_SMALL = 20, 100


def check_one_unit(clouds: Tensor, suspects: NDArray | bool = True) -> None:
    """Refuse clouds ``(..., n, D)`` if any of the `suspects` stands apart by its width."""
    widths = (clouds.amax(-2) - clouds.amin(-2)).amax(-1).cpu().numpy()
    check_alike(widths, lambda *index: f"clouds{list(index)}", suspects)


def check_alike(
    widths: NDArray, name_of: Callable[..., str], suspects: NDArray | bool = True
) -> None:
    """Do :func:`check_one_unit` given the clouds' `widths`, and a cloud's name for its index."""
    if (odd := stands_apart(widths) & suspects).any():
        first = tuple(np.argwhere(odd)[0].tolist())
        raise ValueError(
            f"{name_of(*first)} seems to be in other units: it is {widths[first]:.3g} wide, "
            f"against {np.median(widths[~odd]):.3g} for the rest ({odd.sum()} of {odd.size} clouds "
            "differ so). Rescale them"
        )


def stands_apart(lengths: NDArray) -> NDArray:
    """Mark the smaller group, if `lengths` fall into two with a wide gap between them.

    Lengths that cover a wide range evenly have no such gap.
    """
    ordered = np.sort(lengths[lengths > 0])
    few_are_large = 2 * np.arange(1, len(ordered)) > len(ordered)
    ratios = np.where(few_are_large, _TOO_LARGE, _TOO_SMALL)
    if len(gaps := np.flatnonzero(ordered[1:] / ratios > ordered[:-1])):
        return (lengths > ordered[gaps[0]]) == few_are_large[gaps[0]]
    return np.zeros(lengths.shape, bool)
