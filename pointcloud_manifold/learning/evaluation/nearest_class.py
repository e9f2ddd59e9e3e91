"""The class of a cloud, as that of its nearest labelled cloud by Chamfer distance."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold._validation import as_cloud
from pointcloud_manifold.distances import chamfer
from pointcloud_manifold.learning.evaluation._chamfer_bounds import ChamferBounds
from pointcloud_manifold.learning.labels import as_labels, positions
from pointcloud_manifold.ops.runtime.scaling import safe_unit

_CLOUDS_AT_ONCE = 256
#: The fewest and the most candidates whose distances are measured in one call.
_FIRST_BATCH, _LAST_BATCH = 4, 64


@dataclass(frozen=True)
class ClassRetention:
    """The result of :func:`class_retention`.

    Attributes
    ----------
    share : float
        The share of all interpolants that have the class of one of their path's ends.
    whole_paths : float
        The share of the paths whose interpolants all do.
    labels : ndarray of shape (P, T - 2)
        The class of each interpolant.

    Examples
    --------
    >>> import numpy as np
    >>> from pointcloud_manifold.learning import class_retention
    >>> train, labels = [[[0.0]], [[5.0]], [[9.0]]], ["a", "b", "c"]
    >>> path = np.reshape([0.0, 1.0, 5.0, 9.0], (1, 4, 1, 1))
    >>> class_retention(path, [["a", "c"]], train, labels).labels.tolist()
    [['a', 'b']]
    """

    share: float
    whole_paths: float
    labels: np.ndarray = field(repr=False, compare=False)


def class_distances(clouds: Any, train_clouds: Any, train_labels: Any) -> np.ndarray:
    r"""Return each cloud's Chamfer distance to the nearest training cloud of each class.

    For a cloud x and a class c, that is :math:`\min_{y \in c} \operatorname{chamfer}(x, y)`.
    The result is exact, though most pairs are ruled out by a lower bound and never measured.

    Parameters
    ----------
    clouds : array-like of shape (..., n, D)
    train_clouds : array-like of shape (N, m, D)
    train_labels : array-like of shape (N,)

    Returns
    -------
    ndarray of shape (..., n_classes)
        The classes are in the order of ``numpy.unique(train_labels)``.

    Examples
    --------
    >>> from pointcloud_manifold.learning import class_distances
    >>> class_distances([[1.0]], [[[0.0]], [[3.0]], [[5.0]]], ["a", "b", "b"]).tolist()
    [2.0, 8.0]
    """
    train = _Labelled(train_clouds, train_labels)
    return train.search(clouds, "clouds", every_class=True) * train.unit * train.unit


def nearest_class(clouds: Any, train_clouds: Any, train_labels: Any) -> np.ndarray:
    """Return the label of each cloud's nearest training cloud, by Chamfer distance.

    It is exact, and faster than :func:`class_distances`: the search ends once the class is sure.

    Parameters
    ----------
    clouds : array-like of shape (..., n, D)
    train_clouds : array-like of shape (N, m, D)
    train_labels : array-like of shape (N,)

    Returns
    -------
    ndarray of shape (...)

    Examples
    --------
    >>> from pointcloud_manifold.learning import nearest_class
    >>> train = [[[0, 0], [1, 0]], [[0, 0], [0, 1]]]
    >>> nearest_class([[[0, 0], [0.1, 0.8]]], train, ["flat", "upright"]).tolist()
    ['upright']
    """
    train = _Labelled(train_clouds, train_labels)
    return train.names[train.search(clouds, "clouds").argmin(-1)]


def class_retention(
    paths: Any, end_labels: Any, train_clouds: Any, train_labels: Any
) -> ClassRetention:
    """Measure how many interpolants stay in the classes that their paths join.

    An interpolant's class is its :func:`nearest_class`. The two ends of a path are not counted.

    Parameters
    ----------
    paths : array-like of shape (P, T, n, D)
        The decoded clouds along P paths, with both ends: T is at least 3.
    end_labels : array-like of shape (P,) or (P, 2)
        The class of both ends of each path, or of its start and its end.
    train_clouds : array-like of shape (N, m, D)
    train_labels : array-like of shape (N,)

    Returns
    -------
    ClassRetention

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", whose
    Figure 5 shows this for two pairs.

    Examples
    --------
    A path of one-point clouds from "a" to "c" that passes through "b":

    >>> import numpy as np
    >>> from pointcloud_manifold.learning import class_retention
    >>> train, labels = [[[0.0]], [[5.0]], [[9.0]]], ["a", "b", "c"]
    >>> path = np.reshape([0.0, 1.0, 5.0, 9.0], (1, 4, 1, 1))
    >>> class_retention(path, [["a", "c"]], train, labels)
    ClassRetention(share=0.5, whole_paths=0.0)
    """
    paths, train = as_cloud(paths, "paths"), _Labelled(train_clouds, train_labels)
    if paths.ndim != 4 or len(paths) == 0 or paths.shape[1] < 3:
        raise ValueError(
            "paths must be decoded clouds of shape (P, T, n, D) with P >= 1 and T >= 3, "
            f"got {tuple(paths.shape)}"
        )
    labels = as_labels(end_labels, "end_labels", len(paths), width=2)
    if ((ends := positions(labels, train.names)) < 0).any():
        raise ValueError(
            f"end_labels must be among train_labels, got {labels[ends < 0][0].item()!r}"
        )
    found = train.search(paths[:, 1:-1], "paths").argmin(-1)
    kept = (found[..., None] == ends[:, None]).any(2)
    return ClassRetention(float(kept.mean()), float(kept.all(1).mean()), train.names[found])


class _Labelled:
    """Training clouds with their classes. Lengths are measured in `unit`."""

    def __init__(self, clouds: Any, labels: Any) -> None:
        self.clouds = as_cloud(clouds, "train_clouds").detach()
        if self.clouds.ndim != 3 or len(self.clouds) == 0:
            raise ValueError(
                f"train_clouds must have shape (N, m, D) with N >= 1, got {(*self.clouds.shape,)}"
            )
        labels = as_labels(labels, "train_labels", len(self.clouds))
        self.names, self.classes = np.unique(labels, return_inverse=True)
        sizes = self.clouds.amax((1, 2)).maximum(-self.clouds.amin((1, 2)))
        self.unit = safe_unit(float(sizes.median()))
        self.clouds = self._in_unit(self.clouds)

    def _in_unit(self, clouds: Tensor) -> Tensor:
        return clouds if self.unit == 1 else clouds / self.unit

    def search(self, clouds: Any, name: str, every_class: bool = False) -> np.ndarray:
        """Return distances ``(..., n_classes)``: exact, or just with the right class least."""
        clouds = as_cloud(clouds, name).detach().to(self.clouds.device)
        if clouds.shape[-1] != self.clouds.shape[-1]:
            raise ValueError(
                f"{name} must have the {self.clouds.shape[-1]} coordinates of train_clouds, "
                f"got {clouds.shape[-1]}"
            )
        flat, bound = (
            self._in_unit(clouds).reshape(-1, *clouds.shape[-2:]),
            ChamferBounds(self.clouds),
        )
        distances = np.full((len(flat), len(self.names)), np.inf)
        for start in range(0, len(flat), _CLOUDS_AT_ONCE):
            for row, bounds in enumerate(bound(flat[start : start + _CLOUDS_AT_ONCE]), start):
                self._narrow(flat[row], bounds.cpu().numpy(), distances[row], every_class)
        if np.isinf(distances.min(1)).any():
            raise ValueError(
                f"{name} must be in the units of train_clouds, got distances whose squares overflow"
            )
        return distances.reshape(*clouds.shape[:-2], len(self.names))

    def _narrow(
        self, cloud: Tensor, bounds: np.ndarray, best: np.ndarray, every_class: bool
    ) -> None:
        """Lower `best` by measuring candidates, the likeliest first, until none can matter."""
        waiting, size = np.ones(len(bounds), bool), _FIRST_BATCH
        while True:
            if every_class:
                matters = bounds < best[self.classes]
            else:
                leads = (self.classes == best.argmin()) & (best.min() < np.inf)
                matters = (bounds < best.min()) & ~leads
            if not len(rows := np.flatnonzero(waiting & matters)):
                return
            rows = rows[bounds[rows].argsort()[:size]]
            found = chamfer(cloud, self.clouds[torch.from_numpy(rows)])
            np.minimum.at(best, self.classes[rows], found.cpu().numpy())
            waiting[rows], size = False, min(2 * size, _LAST_BATCH)
