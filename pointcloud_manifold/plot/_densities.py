"""Heat maps of a cloud's kernel density, and of its rate of change."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from scipy.linalg import block_diag

from pointcloud_manifold import fisher
from pointcloud_manifold._validation import check_choice, check_count, check_positive
from pointcloud_manifold.fisher.kernels import COMPACT, KERNELS
from pointcloud_manifold.fisher.placement import make_frame
from pointcloud_manifold.ops.runtime.chunks import chunks
from pointcloud_manifold.plot._canvas import VIEW, Camera, as_like, as_points, box, canvas

_MAX_RESOLUTION = 4096
#: The number of nodes in the integral along the line of sight, and how many bandwidths it covers
#: for the sigmoid kernel, which has no compact support.
_N_DEPTHS, _SIGMOID_DEPTH = 12, 12.0
#: Gaussians are cut off at this many bandwidths. Further out, their products would be subnormal
#: numbers, on which arithmetic is slow.
_CUTOFF = 26.0


def density(
    points: Any,
    bandwidth: Any,
    ax: Axes | None = None,
    *,
    kernel: str = "gaussian",
    resolution: int | None = None,
    frame: Any = None,
    up_axis: int | None = 2,
    view: tuple[float, float] = VIEW,
    **style: Any,
) -> Axes:
    r"""Draw a cloud's kernel density; in 3-D, its integral along the line of sight.

    Parameters
    ----------
    points : array-like of shape (n, 2) or (n, 3)
    bandwidth : float or array-like of shape (D, D)
    ax : Axes, optional
        Flat axes; by default those of a new figure.
    kernel : str
        As for :func:`~pointcloud_manifold.fisher.density`, like `bandwidth`.
    resolution : int, optional
        Pixels along the longer side, up to 4,096. By default three to a bandwidth, within 160
        to 800.
    frame : array-like of shape (..., D), optional
        Points whose bounding box is shown, with a margin of 5%. By default the cloud's, with a
        margin of three bandwidths.
    up_axis, view
        As for :func:`cloud`, which can draw over the map.
    **style
        Passed to ``imshow``, such as `cmap` and `vmax`.

    Returns
    -------
    Axes

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Figures 2
    and 14.

    Examples
    --------
    A lone point's density peaks at :math:`1 / (2 \pi \sigma^2)`:

    >>> import matplotlib.pyplot as plt
    >>> from pointcloud_manifold.plot import density
    >>> ax = density([[0.0, 0.0]], 1.0)
    >>> round(float(ax.images[0].get_array().max()), 3)
    0.159
    >>> plt.close(ax.figure)
    """
    points = as_points(points, "points")
    grid = _Grid(points, bandwidth, resolution, frame, Camera(points.shape[1], up_axis, view))
    defaults = {"cmap": "Greens"} | ({} if "norm" in style else {"vmin": 0})
    kernel = check_choice(kernel, "kernel", KERNELS)
    with canvas(ax) as ax:
        return grid.draw(ax, grid.density(points, kernel), defaults | style)


def density_change(
    points: Any,
    vectors: Any,
    bandwidth: Any,
    ax: Axes | None = None,
    *,
    limit: float | None = None,
    resolution: int | None = None,
    frame: Any = None,
    up_axis: int | None = 2,
    view: tuple[float, float] = VIEW,
    **style: Any,
) -> Axes:
    """Draw how fast the Gaussian :func:`density` changes as the points move: red where it grows.

    Parameters
    ----------
    points, vectors : array-like of shape (n, 2) or (n, 3)
        The cloud and its velocity.
    bandwidth, ax
        As for :func:`density`.
    limit : float, optional
        The rate that gets the deepest colour. By default the largest: give one to compare panels.
    resolution, frame, up_axis, view, **style
        As for :func:`density`.

    Returns
    -------
    Axes

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Figure 3.

    Examples
    --------
    The density grows ahead of a point that moves to the right:

    >>> import matplotlib.pyplot as plt
    >>> import numpy as np
    >>> from pointcloud_manifold.plot import density_change
    >>> ax = density_change([[0.0, 0.0]], [[1.0, 0.0]], 1.0)
    >>> np.sign(ax.images[0].get_array()[80, [40, 120]]).tolist()
    [-1.0, 1.0]
    >>> plt.close(ax.figure)
    """
    points = as_points(points, "points")
    vectors = as_like(vectors, "vectors", points.shape)
    grid = _Grid(points, bandwidth, resolution, frame, Camera(points.shape[1], up_axis, view))
    step, speed = 1e-3 * grid.narrowest, np.abs(vectors).max() or 1.0
    with canvas(ax) as ax:
        ends = (points + t * (vectors / speed) for t in (-step, step))
        before, after = (grid.density(end, "gaussian") for end in ends)
        rate = (after - before) * (speed / (2 * step))
        limit = (np.abs(rate).max() or 1.0) if limit is None else check_positive(limit, "limit")
        return grid.draw(ax, rate, {"cmap": "RdBu_r", "norm": CenteredNorm(0, limit)} | style)


class _Grid:
    """The square pixels of a map, in the camera's plane."""

    def __init__(
        self, points: np.ndarray, bandwidth: Any, resolution: int | None, frame: Any, camera: Camera
    ) -> None:
        whitening = make_frame(bandwidth, points.shape[1], False).detach().numpy()
        factor = camera.basis[:2] @ np.linalg.inv(whitening).T
        self.camera, self.covariance = camera, factor @ factor.T
        self.narrowest = np.linalg.eigvalsh(self.covariance)[0] ** 0.5
        low, high = box(camera.project(points if frame is None else camera.as_frame(frame)))
        margin = 3 * self.covariance.diagonal() ** 0.5
        if frame is not None:
            margin = np.where(high > low, 0.05 * (high - low), margin)
        sides = high - low + 2 * margin
        if resolution is None:
            resolution = int(np.clip(3 * sides.max() / self.narrowest, 160, 800))
        pixel = sides.max() / check_count(resolution, "resolution", maximum=_MAX_RESOLUTION)
        counts = np.ceil(sides / pixel - 1e-6).clip(min=1)
        corner = (low + high - counts * pixel) / 2
        self.extent = np.c_[corner, corner + counts * pixel].ravel().tolist()
        ticks = [x + pixel * (np.arange(n) + 0.5) for x, n in zip(corner, counts, strict=True)]
        self.ticks, self.shape = ticks, (len(ticks[1]), len(ticks[0]))

    def density(self, points: np.ndarray, kernel: str) -> np.ndarray:
        """Return the density of `points` at the pixels, integrated over any depth."""
        flat, is_gaussian = self.camera.project(points), kernel == "gaussian"
        if is_gaussian and abs(self.covariance[0, 1]) <= 1e-12 * self.narrowest**2:
            return self._separable(flat)
        centres = np.stack(np.meshgrid(*self.ticks), -1).reshape(-1, 2)
        if is_gaussian or points.shape[1] == 2:
            values = fisher.density(centres, flat, self.covariance, kernel=kernel).numpy()
            return values.reshape(self.shape)
        # The integral does not depend on the points' depths or on the bandwidth in depth. So put
        # all points at depth 0, integrate over positive depths, and double the result.
        step = (1.0 if kernel in COMPACT else _SIGMOID_DEPTH) / _N_DEPTHS
        flat, covariance = np.insert(flat, 2, 0, axis=1), block_diag(self.covariance, 1.0)
        total = sum(
            fisher.density(np.insert(centres, 2, depth, 1), flat, covariance, kernel=kernel).numpy()
            for depth in step * (np.arange(_N_DEPTHS) + 0.5)
        )
        return 2 * step * np.reshape(total, self.shape)

    def _separable(self, flat: np.ndarray) -> np.ndarray:
        """Return a Gaussian density whose axes are the map's, as a product of rows and columns."""
        total, sigmas = np.zeros(self.shape), self.covariance.diagonal() ** 0.5
        for rows in chunks(len(flat), sum(self.shape), in_cache=True):
            across, up = map(_gaussians, self.ticks, flat[rows].T, sigmas)
            total += up.T @ across
        return total / len(flat) / (2 * np.pi * sigmas.prod())

    def draw(self, ax: Axes, values: np.ndarray, style: dict[str, Any]) -> Axes:
        """Show `values` on `ax`."""
        ax.imshow(values, origin="lower", extent=self.extent, aspect="equal", **style)
        ax.set_axis_off()
        return ax


def _gaussians(ticks: np.ndarray, centres: np.ndarray, sigma: float) -> np.ndarray:
    """Return the unnormalized Gaussian of each centre at each tick."""
    gaps = np.abs(ticks - centres[:, None]) / sigma
    return np.exp(-0.5 * gaps.clip(max=_CUTOFF) ** 2) * (gaps < _CUTOFF)
