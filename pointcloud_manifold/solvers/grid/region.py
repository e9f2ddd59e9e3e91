"""The box that a table covers, and the coordinates in which its cells are evenly spaced."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

#: The margin on each side of the codes, as a share of their largest extent.
_MARGIN = 0.25
#: The share of the box at each side that is at least half a cell of the coarsest table.
_BORDER = 1 / 64
#: No axis is treated as thinner than this share of the widest.
_MIN_SPREAD = 0.1
#: The share of the box over which `density` spreads a code.
_SMOOTHING = 0.02


class Region:
    """A box around `codes` ``(N, dim)``, mapped to the unit cube.

    Each axis is ``z = median + spread sinh(u)`` for evenly spaced u. So cells are small among the
    codes and grow outwards, and neither a wide margin nor a stray code costs much resolution.
    """

    def __init__(self, codes: NDArray) -> None:
        quartiles, extents = np.quantile(codes, [0.25, 0.5, 0.75], axis=0), np.ptp(codes, axis=0)
        spread = quartiles[2] - quartiles[0]
        self._center = quartiles[1]
        self._spread = spread.clip(min=_MIN_SPREAD * (spread.max() or extents.max()))
        margin = _MARGIN * extents.max()
        self.bounds = np.stack([codes.min(0) - margin, codes.max(0) + margin])
        self._low, high = np.arcsinh((self.bounds - self._center) / self._spread)
        self._size = high - self._low
        self._units = self.to_unit(codes)

    @property
    def dim(self) -> int:
        """The length of a code."""
        return len(self._center)

    def contains(self, codes: NDArray) -> NDArray:
        """Mark the `codes` ``(..., dim)`` that lie within the box, clear of its outermost cells."""
        return (np.abs(self.to_unit(codes) - 0.5) < 0.5 - _BORDER).all(-1)

    def to_unit(self, codes: NDArray) -> NDArray:
        """Return the places of `codes` ``(..., dim)`` in the unit cube."""
        return (np.arcsinh((codes - self._center) / self._spread) - self._low) / self._size

    def to_codes(self, units: NDArray) -> NDArray:
        """Undo `to_unit`."""
        return self._center + self._spread * np.sinh(self._low + units * self._size)

    def slopes(self, units: NDArray) -> NDArray:
        """Return the derivative of `to_codes` along each axis."""
        return self._spread * self._size * np.cosh(self._low + units * self._size)

    def density(self, size: int) -> NDArray:
        """Return the codes' smoothed density in ``size ** dim`` cells. Its mean is one."""
        counts = np.histogramdd(self._units, size, [(0, 1)] * self.dim)[0]
        return gaussian_filter(counts / counts.mean(), _SMOOTHING * size)
