"""Colours for classes, and for clouds that lie between classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgba_array
from scipy.special import softmax
from torch import Tensor

from pointcloud_manifold._validation import check_positive
from pointcloud_manifold.learning.labels import as_classes
from pointcloud_manifold.plot._canvas import as_array


def class_colors(distances: Any, *, palette: Any = None, sharpness: float = 1.0) -> np.ndarray:
    r"""Blend the classes' colours by how near a cloud is to each.

    With the distances d scaled to unit 2-norm, the weights are
    :math:`\mathrm{softmax}(\text{sharpness} / d)`. A cloud that clearly belongs to a class gets
    its pure colour, as in :func:`latent_map`.

    Parameters
    ----------
    distances : array-like of shape (..., n_classes)
        From :func:`~pointcloud_manifold.learning.class_distances`.
    palette : sequence of colours, optional
        One for each class.
    sharpness : float
        Lower values blend more.

    Returns
    -------
    ndarray of shape (..., 3)
        RGB colours.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Appendix D.2.
    Its weights are 0.2 times these, and are used as a ratio, from which that factor drops out.

    Examples
    --------
    >>> from pointcloud_manifold.plot import class_colors
    >>> class_colors([[0.0, 3.0], [2.0, 2.0]], palette=["red", "blue"]).tolist()
    [[1.0, 0.0, 0.0], [0.5, 0.0, 0.5]]
    """
    distances = as_array(distances, "distances")
    if distances.ndim == 0 or distances.shape[-1] == 0:
        raise ValueError(f"distances must have shape (..., n_classes), got {distances.shape}")
    if (distances < 0).any():
        raise ValueError(f"distances must be at least 0, got {distances.min()}")
    distances = distances.clip(min=1e-100)  # A distance of zero gives its class all the weight.
    nearness = np.linalg.norm(distances, axis=-1, keepdims=True) / distances
    weights = softmax(check_positive(sharpness, "sharpness") * nearness, axis=-1)
    return (weights @ as_palette(palette, distances.shape[-1])[:, :3]).clip(0, 1)


def as_colors(value: Any, name: str, count: int) -> np.ndarray:
    """Return one colour, or `count` colours, as RGBA rows ``(count, 4)``."""
    try:
        colors = to_rgba_array(as_array(value, name) if isinstance(value, Tensor) else value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be one colour or {count} colours: {error}") from None
    if len(colors) not in (1, count):
        raise ValueError(f"{name} must be one colour or {count} colours, got {len(colors)}")
    return np.broadcast_to(colors, (count, 4))


def as_palette(palette: Any, count: int) -> np.ndarray:
    """Return RGBA rows for `count` classes: those of `palette`, or distinct ones."""
    if palette is not None:
        return as_colors(palette, "palette", count)
    if count > 20:
        return colormaps["turbo"](np.linspace(0, 1, count))
    return colormaps["tab20"](np.r_[0:20:2, 1:20:2][:count])  # "tab10", then its paler shades


def name_classes(
    labels: Any, count: int, class_names: Sequence[str] | None
) -> tuple[np.ndarray, list[str]]:
    """Return each of `count` labels' index among the sorted classes, and the classes' names."""
    present, classes = as_classes(labels, "labels", count)
    if class_names is None:
        return classes, [str(label) for label in present.tolist()]
    if present.dtype.kind not in "iuf" or not 0 <= present[0] <= present[-1] < len(class_names):
        raise ValueError(
            f"labels must be indices into the {len(class_names)} class_names, "
            f"got {present[0]} to {present[-1]}"
        )
    return classes, [str(class_names[int(label)]) for label in present]
