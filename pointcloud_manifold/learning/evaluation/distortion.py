"""How far a latent space's metric is from a multiple of the identity."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import as_real
from pointcloud_manifold.learning.labels import as_codes
from pointcloud_manifold.ops.runtime.chunks import chunks


@dataclass(frozen=True)
class Distortion:
    r"""The result of :func:`latent_distortion`. Scaling the codes or the metric changes none of it.

    Attributes
    ----------
    relaxed : float
        :math:`m \, \mathrm{E}[\mathrm{tr}\, G^2] / \mathrm{E}[\mathrm{tr}\, G]^2 - 1` for codes of
        length m: the variance of all eigenvalues at all codes, over their squared mean. It is 0
        only if G is the same multiple of the identity at every code, and NaN if G is always 0.
    median_condition_number : float
    condition_numbers : ndarray of shape (N,)
        G's largest eigenvalue over its smallest, at each code; infinite where that is not
        positive. With a float32 decoder, a value past a million says only that G is near singular.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> from pointcloud_manifold.learning import latent_distortion
    >>> space = pcm.PointCloudStatisticalManifold(1, 2, bandwidth=1.0)
    >>> latent = pcm.LatentSpace(lambda z: z[:, None] ** 2, 2, space)
    >>> latent_distortion(latent, [[1.0, 1.0], [1.0, 2.0]]).condition_numbers.round(1).tolist()
    [1.0, 4.0]
    """

    relaxed: float
    median_condition_number: float
    condition_numbers: np.ndarray = field(repr=False, compare=False)


def latent_distortion(latent: Any, codes: Any) -> Distortion:
    """Measure the distortion of a latent space from the eigenvalues of its metric G.

    G is formed exactly, for a few codes at a time. Each code costs one Jacobian-vector product for
    each latent dimension: pass a subset of long codes.

    Parameters
    ----------
    latent : LatentSpace
        Such as a fitted autoencoder's ``latent_space_``, with the metric to be measured.
    codes : array-like of shape (N, dim)

    Returns
    -------
    Distortion

    References
    ----------
    Lee, Yoon, Son and Park, "Regularized Autoencoders for Isometric Representation Learning", for
    the relaxed distortion.

    Examples
    --------
    A decoder that moves one point twice as fast along one axis:

    >>> import torch
    >>> import pointcloud_manifold as pcm
    >>> from pointcloud_manifold.learning import latent_distortion
    >>> space = pcm.PointCloudStatisticalManifold(1, 2, bandwidth=1.0)
    >>> latent = pcm.LatentSpace(lambda z: (z * torch.tensor([2, 1]))[:, None], 2, space)
    >>> distortion = latent_distortion(latent, [[0.0, 0.0], [1.0, 2.0]])
    >>> round(distortion.median_condition_number, 1), round(distortion.relaxed, 2)
    (4.0, 0.36)
    """
    codes = as_codes(codes, "codes", latent_dim(latent))
    parts = [codes[rows] for rows in chunks(len(codes), codes.shape[1] ** 2)]
    with progress("Measuring the metric", len(codes)) as bar:
        values = np.concatenate(
            [np.linalg.eigvalsh(metric_matrices(latent, part)) for part in bar.each(parts, len)]
        )
    least, most = values[:, 0], values[:, -1]
    conditions = np.divide(most, least, out=np.full(len(codes), np.inf), where=least > 0)
    relaxed = float(np.var(values / values.mean())) if values.any() else math.nan
    return Distortion(relaxed, float(np.median(conditions)), conditions)


def latent_dim(latent: Any) -> int:
    """Return the length of the codes of `latent`, if it is a space of vectors with a metric."""
    if not hasattr(latent, "metric") or len(getattr(latent, "shape", ())) != 1:
        raise ValueError(
            "latent must be a LatentSpace with a metric, such as a fitted model's latent_space_, "
            f"got {type(latent).__name__}"
        )
    return latent.shape[0]


@torch.no_grad()
def metric_matrices(latent: Any, codes: np.ndarray) -> np.ndarray:
    """Return G ``(N, dim, dim)`` as a NumPy array, whichever backend geomstats uses."""
    return as_real(latent.metric.metric_matrix(codes), "G").detach().cpu().double().numpy()
