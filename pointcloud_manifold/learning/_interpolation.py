"""Paths between the codes of a Wasserstein embedding."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pointcloud_manifold._validation import as_shaped, as_tensor, check_choice, flatten_batches
from pointcloud_manifold.fisher.matching import match_rows
from pointcloud_manifold.nn import ContrastiveLoss


def code_path(
    start: Any,
    end: Any,
    times: Any,
    method: str,
    latent_dim: int,
    ground_dim: int,
    metric: Callable[[], Any],
) -> np.ndarray:
    """Return the codes ``(..., T, latent_dim)``; `metric` gives that of the latent space."""
    check_choice(method, "method", ("straight", "barycentric", "fisher"))
    ends = {"start": start, "end": end}
    shaped = {name: (as_shaped(x, name, (latent_dim,)), 1) for name, x in ends.items()}
    batch, codes = flatten_batches(**shaped)
    a, b = (x.detach().cpu().numpy() for x in codes)
    t = as_tensor(times, "times").detach().cpu().numpy().astype(a.dtype)
    if t.ndim != 1 or ((t < 0) | (t > 1)).any():
        raise ValueError(f"times must be a list of numbers from 0 to 1, got {t!r:.80}")
    path = (1 - t[:, None]) * a[:, None] + t[:, None] * b[:, None]
    if method == "barycentric":
        ContrastiveLoss(ground_dim=ground_dim).check_length(a.shape[1], "latent_dim")
        for row, *pair in zip(path, a, b, strict=True):
            x, y = (code.reshape(-1, ground_dim) for code in pair)
            row[:] = _barycentric_path(x, y, t).reshape(row.shape)
    if method == "fisher" and path.size:
        path[:] = np.asarray(metric().geodesic(a, end_point=b)(t))
    return path.reshape(*batch, *path.shape[1:])


def _barycentric_path(a: np.ndarray, b: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the W2 barycenters ``(T, n, D)`` of the atoms `a` and `b`, both ``(n, D)``.

    A barycenter is a set, and a decoder reads its atoms in order. So each comes in the order that
    is nearest to the straight line's atoms at its time, which at the ends is that of `a` and `b`.
    """
    frame = np.eye(a.shape[1])
    of_a, of_b = match_rows(a, b, frame)
    path = np.empty((len(times), *a.shape), a.dtype)
    for atoms, t in zip(path, times, strict=True):
        barycenter = (1 - t) * a[of_a] + t * b[of_b]
        rows, places = match_rows(barycenter, (1 - t) * a + t * b, frame)
        atoms[places] = barycenter[rows]
    return path
