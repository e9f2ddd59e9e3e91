"""The noise of decoded surfaces."""

from typing import Any

import numpy as np
import torch

from pointcloud_manifold._validation import as_cloud, check_count, flatten_batches
from pointcloud_manifold.ops.neighbors.graph import knn_graph
from pointcloud_manifold.ops.runtime.chunks import chunk_size

_MAX_NEIGHBORS = 1024


def surface_noise(clouds: Any, k: int = 16) -> np.ndarray:
    r"""Return how far the points of each cloud scatter about their local tangent planes.

    .. math:: \frac1n \sum_i \sqrt{\frac{1}{k - D} \sum_{j \in N(i)} r_{ij}^2},

    where :math:`r_{ij}` is the distance of point j from the hyperplane that best fits the k points
    :math:`N(i)` nearest to point i. On a flat surface with Gaussian noise that is small beside the
    points' spacing, it estimates the noise's standard deviation. Curvature, edges and thin parts
    add to it, so compare only clouds of equal size and number of points.

    Parameters
    ----------
    clouds : array-like, shape (..., n, D)
    k : int, default=16
        Above D, and at most n and 1,024. A point is its own first neighbour.

    Returns
    -------
    ndarray of float64, shape (...)
        In units of length.

    Examples
    --------
    >>> from pointcloud_manifold.learning import surface_noise
    >>> round(float(surface_noise([[0, 1], [0, -1], [9, 1], [9, -1]], k=4)) ** 2, 6)
    2.0
    """
    batch, (flat,) = flatten_batches(clouds=(as_cloud(clouds, "clouds").detach().cpu(), 2))
    n_points, dim = flat.shape[1:]
    k = check_count(k, "k", minimum=dim + 1, maximum=min(n_points, _MAX_NEIGHBORS))
    noise = np.zeros(len(flat))
    for index, cloud in enumerate(map(torch.Tensor.double, flat)):
        for rows in knn_graph(cloud[None], k)[0].split(chunk_size(k * dim)):
            near = cloud[rows] - cloud[rows[:, :1]]
            # The smallest singular value is the norm of the residuals from the best plane.
            noise[index] += float(torch.linalg.svdvals(near - near.mean(1, True))[:, -1].sum())
    return noise.reshape(batch) / (n_points * (k - dim) ** 0.5)
