"""The mean intersection over union of part segmentations."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from pointcloud_manifold.learning.labels import as_labels, join_parts


@dataclass(frozen=True)
class PartScore:
    """The result of :func:`part_iou`. All three run from 0 to 1.

    Attributes
    ----------
    instance_iou : float
        The mean over the shapes.
    category_iou : float
        The mean over the categories, of the means over their shapes.
    accuracy : float
        The share of all points that got their own part.

    Examples
    --------
    >>> from pointcloud_manifold.learning import part_iou
    >>> part_iou([[0, 0, 0, 0, 1]], [[0, 0, 0, 1, 1]])
    PartScore(instance_iou=0.625, category_iou=0.625, accuracy=0.8)
    """

    instance_iou: float
    category_iou: float
    accuracy: float


def part_iou(parts: Any, predicted: Any, categories: Any = None) -> PartScore:
    """Return the mean intersection over union (mIoU) of predicted parts.

    A shape's IoU is the mean over the parts of its category, which are those that any shape of the
    category has in `parts`. A part that the shape lacks, and that is not predicted, counts as 1.
    A part's IoU is the number of points that both have it and are given it, over the number that
    do either.

    Parameters
    ----------
    parts, predicted : array-like of shape (N, n), or a list of an array for each shape
        Each point's true and predicted part: whole numbers or text.
    categories : array-like of shape (N,), optional
        By default, shapes that share a part in `parts` are of one category. That recovers the
        categories of ShapeNet-Part, which have no part in common.

    Returns
    -------
    PartScore

    Examples
    --------
    >>> from pointcloud_manifold.learning import part_iou
    >>> part_iou([[0, 0, 0, 0, 1]], [[0, 0, 0, 1, 1]]).instance_iou
    0.625
    """
    truth, sizes = join_parts(parts, "parts")
    found, found_sizes = join_parts(predicted, "predicted")
    if not np.array_equal(sizes, found_sizes):
        raise ValueError(
            "predicted must have the shape of parts, a label for each point, got clouds of sizes "
            f"{np.array2string(found_sizes, threshold=6)} for {np.array2string(sizes, threshold=6)}"
        )
    if (truth.dtype.kind in "US") != (found.dtype.kind in "US"):
        raise ValueError(f"predicted must be labels like parts' {truth.dtype}, got {found.dtype}")
    groups = (
        _infer_categories(truth, sizes)
        if categories is None
        else as_labels(categories, "categories", len(sizes))
    )
    scores = []
    for category in np.unique(groups):
        is_member = groups == category
        x, y = (labels[is_member.repeat(sizes)] for labels in (truth, found))
        starts, ious = sizes[is_member].cumsum() - sizes[is_member], []
        for part in np.unique(x):
            both = np.add.reduceat((x == part) & (y == part), starts, dtype=int)
            either = np.add.reduceat((x == part) | (y == part), starts, dtype=int)
            ious.append(np.where(either > 0, both / np.maximum(either, 1), 1))
        scores.append(np.mean(ious, axis=0))
    by_shape, by_category = np.concatenate(scores), [each.mean() for each in scores]
    return PartScore(*(float(np.mean(x)) for x in (by_shape, by_category, truth == found)))


def _infer_categories(parts: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return a category for each shape. Parts are in one category if any shape has them both."""
    names = np.unique(parts)
    rows = np.searchsorted(names, parts)
    firsts = rows[sizes.cumsum() - sizes]
    edges = firsts.repeat(sizes), rows
    graph = coo_array((np.ones(rows.size, bool), edges), shape=(len(names), len(names)))
    return connected_components(graph.tocsr(), directed=False)[1][firsts]
