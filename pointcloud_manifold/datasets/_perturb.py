"""Noise, thinning and augmentation."""

import math
from typing import Any

import numpy as np
import torch

from pointcloud_manifold import nn
from pointcloud_manifold._validation import (
    RandomState,
    as_generator,
    check_choice,
    check_count,
    check_not_negative,
)
from pointcloud_manifold.datasets._cloud_set import CloudSet
from pointcloud_manifold.datasets._normalize import as_array


def add_noise(
    clouds: Any, level: float, kind: str = "radial", random_state: RandomState = None
) -> np.ndarray:
    r"""Move every point at random.

    Parameters
    ----------
    clouds : array-like of shape (..., n, D)
    level : float
        At least 0. Lee et al. use 0.01, 0.05, 0.1 and 0.2; Katageri et al. use 0.01.
    kind : {"radial", "gaussian"}
        "radial" is Appendix D.4 of Lee et al.: :math:`x + m v`, with v uniform on the unit sphere
        and m normal, of standard deviation `level` times the diagonal of the cloud's bounding box.
        "gaussian" is the jitter of Katageri et al.: every coordinate gets normal noise of standard
        deviation `level`, in the cloud's own units.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

    Returns
    -------
    ndarray of shape (..., n, D)
        In float32 for single or half precision input, else in float64. It is not normalized again.

    Examples
    --------
    >>> import numpy as np
    >>> from pointcloud_manifold.datasets import add_noise
    >>> add_noise(np.eye(3), 0.05, random_state=0).shape
    (3, 3)
    """
    level = check_not_negative(level, "level")
    kind, rng = check_choice(kind, "kind", ("radial", "gaussian")), as_generator(random_state)
    result = as_array(clouds).copy()
    for cloud in result.reshape(-1, *result.shape[-2:]):
        noise = rng.standard_normal(cloud.shape)
        if kind == "radial":
            lengths = rng.normal(0, math.hypot(*np.ptp(cloud, axis=0)), len(cloud))
            noise *= (lengths / np.linalg.norm(noise, axis=1))[:, None]
        cloud += level * noise
    return result


def thin(clouds: Any, n_points: int, random_state: RandomState = None) -> np.ndarray:
    """Keep `n_points` of each cloud's points, drawn uniformly without replacement.

    Parameters
    ----------
    clouds : array-like of shape (..., n, D)
    n_points : int
        At most n.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

    Returns
    -------
    ndarray of shape (..., n_points, D)
        The points kept, in their order. In float32 for single or half precision input, else in
        float64.

    See Also
    --------
    resample : An even subset, or more points than there are.

    Examples
    --------
    >>> import numpy as np
    >>> from pointcloud_manifold.datasets import thin
    >>> thin(np.zeros((4, 100, 3)), 25, random_state=0).shape
    (4, 25, 3)
    """
    array, n_points = as_array(clouds), check_count(n_points, "n_points")
    *batch, size, dim = array.shape
    if n_points > size:
        raise ValueError(f"n_points must be at most the clouds' {size} points, got {n_points}")
    rng, result = as_generator(random_state), np.empty((*batch, n_points, dim), array.dtype)
    for where in np.ndindex(*batch):
        result[where] = array[where][np.sort(rng.choice(size, n_points, replace=False))]
    return result


def augment(clouds: Any, *, random_state: RandomState = None, **options: Any) -> np.ndarray:
    """Apply :class:`~pointcloud_manifold.nn.Augmentation` to an array of clouds.

    Parameters
    ----------
    clouds : array-like of shape (..., n, D), or CloudSet
        Centred clouds: they are turned and scaled about the origin. A set turns about its own
        `up_axis`, and an array about z, unless `up_axis` is given.
    random_state : int, numpy.random.Generator or numpy.random.RandomState, optional
    **options
        Those of the module: `up_axis`, `rotate`, `scale`, `jitter`, `n_points` and `stretch`.
        Katageri et al. use ``scale=(0.8, 1.25), jitter=0.01``.

    Returns
    -------
    ndarray of shape (..., n_points, D)
        Each cloud has its own draws.

    Examples
    --------
    By default a cloud is only turned about z:

    >>> import numpy as np
    >>> from pointcloud_manifold.datasets import augment
    >>> x, y, z = augment([[3.0, 4.0, 1.0]], random_state=0)[0]
    >>> round(float(np.hypot(x, y)), 6), float(z)
    (5.0, 1.0)
    """
    if isinstance(clouds, CloudSet) and clouds.up_axis is not None:
        options.setdefault("up_axis", clouds.up_axis)
    generator = torch.Generator().manual_seed(int(as_generator(random_state).integers(2**63)))
    return nn.Augmentation(**options)(torch.tensor(as_array(clouds)), generator).numpy()
