"""The class of a cloud, as that of its nearest labelled cloud by Chamfer distance."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold._limits import check_length
from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import as_cloud
from pointcloud_manifold.distances import chamfer
from pointcloud_manifold.learning.evaluation._chamfer_bounds import ChamferBounds
from pointcloud_manifold.learning.labels import as_classes, as_labels, positions
from pointcloud_manifold.ops.runtime.chunks import chunks

#: Candidates are measured in batches that double from the first size to the last.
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
    return _ClassSearch(train_clouds, train_labels).distances(clouds, "clouds", every_class=True)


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
    train = _ClassSearch(train_clouds, train_labels)
    return train.names[train.distances(clouds, "clouds").argmin(-1)]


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
    paths, train = as_cloud(paths, "paths"), _ClassSearch(train_clouds, train_labels)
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
    found = train.distances(paths[:, 1:-1], "paths").argmin(-1)
    kept = (found[..., None] == ends[:, None]).any(2)
    return ClassRetention(float(kept.mean()), float(kept.all(1).mean()), train.names[found])


class _ClassSearch:
    """Branch and bound over labelled clouds: a pair is measured only if its bound might win."""

    def __init__(self, clouds: Any, labels: Any) -> None:
        self.clouds = as_cloud(clouds, "train_clouds").detach()
        if self.clouds.ndim != 3 or len(self.clouds) == 0:
            raise ValueError(
                f"train_clouds must have shape (N, m, D) with N >= 1, got {(*self.clouds.shape,)}"
            )
        self.names, self.classes = as_classes(labels, "train_labels", len(self.clouds))

    def distances(self, clouds: Any, name: str, every_class: bool = False) -> np.ndarray:
        """Return the distances ``(..., n_classes)`` from `clouds` to the classes.

        Unless `every_class`, they are only upper bounds, of which the nearest class has the least.
        """
        clouds = as_cloud(clouds, name).detach().to(self.clouds.device)
        if clouds.shape[-1] != self.clouds.shape[-1]:
            raise ValueError(
                f"{name} must have the {self.clouds.shape[-1]} coordinates of train_clouds, "
                f"got {clouds.shape[-1]}"
            )
        flat = clouds.reshape(-1, *clouds.shape[-2:])
        size = max(float(x.norm(np.inf)) for x in (flat, self.clouds) if len(x))
        check_length(size or 1, f"the largest coordinate of {name} and train_clouds")
        lower_bounds = ChamferBounds(self.clouds)
        distances = np.full((len(flat), len(self.names)), np.inf)
        with progress("Finding the nearest shapes", len(flat)) as bar:
            for rows in chunks(len(flat), lower_bounds.entries_each):
                all_bounds = lower_bounds(flat[rows]).cpu().numpy()
                for cloud, bounds, best in zip(
                    flat[rows], all_bounds, distances[rows], strict=True
                ):
                    self._search(cloud, bounds, best, every_class)
                    bar.update()
        return distances.reshape(*clouds.shape[:-2], len(self.names))

    def _search(
        self, cloud: Tensor, bounds: np.ndarray, best: np.ndarray, every_class: bool
    ) -> None:
        """Lower `best` by measuring candidates, lowest bound first, until none can change it."""
        unmeasured, size = np.ones(len(bounds), bool), _FIRST_BATCH
        while True:
            if every_class:
                might_win = bounds < best[self.classes]
            else:  # A nearer cloud of the leading class would not change the answer.
                is_leading = (self.classes == best.argmin()) & (best.min() < np.inf)
                might_win = (bounds < best.min()) & ~is_leading
            if not len(rows := np.flatnonzero(unmeasured & might_win)):
                return
            rows = rows[bounds[rows].argsort()[:size]]
            found = chamfer(cloud, self.clouds[torch.from_numpy(rows)])
            np.minimum.at(best, self.classes[rows], found.cpu().numpy())
            unmeasured[rows], size = False, min(2 * size, _LAST_BATCH)
