"""Centre clouds and give them one size."""

import math
from typing import Any

import numpy as np
import torch
from scipy.spatial.distance import pdist

from pointcloud_manifold._validation import as_cloud, check_choice
from pointcloud_manifold.ops.neighbors.nearest import nearest_indices
from pointcloud_manifold.ops.runtime.chunks import chunks

METHODS = ("sphere", "diameter")
#: Up to this many candidates for the ends of a diameter, all their pairs are measured.
_FEW_ENDS = 1024


def normalize(clouds: Any, method: str = "sphere") -> np.ndarray:
    r"""Move each cloud's mean to the origin, and scale the cloud to a unit size.

    .. math:: x_i \mapsto (x_i - \bar x) / s

    The arithmetic is in float64, so map coordinates keep their detail.

    Parameters
    ----------
    clouds : array-like of shape (..., n, D)
    method : {"sphere", "diameter"}
        With "sphere", :math:`s = \max_i |x_i - \bar x|`, as both papers treat their benchmarks.
        With "diameter", :math:`s = \max_{i,j} |x_i - x_j|`, as Lee et al. treat their synthetic
        shapes.

    Returns
    -------
    ndarray of shape (..., n, D)
        In float32 for single or half precision input, else in float64.

    Examples
    --------
    >>> from pointcloud_manifold.datasets import normalize
    >>> normalize([[10, 0], [14, 0]]).tolist()
    [[-1.0, 0.0], [1.0, 0.0]]
    >>> normalize([[10, 0], [14, 0]], "diameter").tolist()
    [[-0.5, 0.0], [0.5, 0.0]]
    """
    method, array = check_choice(method, "method", METHODS), as_array(clouds)
    result = np.empty(array.shape, array.dtype)
    flat, out = (x.reshape(-1, *array.shape[-2:]) for x in (array, result))
    for chunk in chunks(len(flat), 8 * math.prod(array.shape[-2:]), in_cache=True):
        # Subtracting a point first makes a cloud of repeats exactly zero, which the mean would not.
        some = np.subtract(flat[chunk], flat[chunk, :1], dtype=np.float64)
        some -= some.mean(1, keepdims=True)
        sizes = _radii(some).max(1) if method == "sphere" else np.array([*map(diameter, some)])
        if not sizes.all():
            where = [*map(int, np.unravel_index(chunk.start + sizes.argmin(), array.shape[:-2]))]
            raise ValueError(
                f"clouds{where or ''} has no size: expected at least two distinct points"
            )
        np.divide(some, sizes[:, None, None], out=out[chunk])
    return result


def as_array(clouds: Any) -> np.ndarray:
    """Return checked clouds as a float32 or float64 array, which may share their memory."""
    return as_cloud(clouds, "clouds").detach().cpu().numpy()


def diameter(cloud: np.ndarray) -> float:
    """Return the largest distance between two points of a float64 cloud around the origin."""
    radii = _radii(cloud)
    reached = _radii(cloud - cloud[radii.argmax()]).max()
    # By the triangle inequality, only points far from the origin can do better.
    rows = radii + radii.max() >= reached * (1 - 1e-12)
    if len(ends := cloud[rows]) <= _FEW_ENDS:
        return float(pdist(ends).max(initial=0))
    # With h(y)^2 = 2 (R^2 - |y|^2), the point (y, h) nearest to (-x, 0) has the y farthest from x.
    heights = np.sqrt(2 * (radii.max() ** 2 - radii[rows] ** 2))
    lifted = (torch.from_numpy(x[None]) for x in (np.c_[-ends, 0 * heights], np.c_[ends, heights]))
    return float(_radii(ends - ends[nearest_indices(*lifted)[0].numpy()]).max())


def _radii(points: np.ndarray) -> np.ndarray:
    # Column by column, as NumPy is slow to sum along a short last axis.
    return np.sqrt(sum(np.square(column) for column in np.moveaxis(points, -1, 0)))
