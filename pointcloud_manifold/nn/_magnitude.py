"""Keep the squares of very large and very small numbers in range."""

import math

#: Sizes between this and its inverse can be raised to the fourth power in single precision.
_ORDINARY = 2.0**20


def safe_unit(size: float) -> float:
    """Return a power of two just below `size`, by which division is exact; 1 if it is ordinary."""
    if size == 0 or 1 / _ORDINARY < size < _ORDINARY:
        return 1.0
    return math.ldexp(0.5, math.frexp(size)[1])
