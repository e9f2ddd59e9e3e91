"""
Mean shapes and clusters of real cells and hands
================================================

geomstats ships outlines of cancer cells, and hand poses from two actions. Each set is clustered by
its Fisher distances, and each cluster is drawn with its Frechet mean. The clouds are sets: neither
the order along an outline nor the names of the joints are used.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from geomstats.datasets.utils import load_cells, load_hands
from sklearn.cluster import AgglomerativeClustering

import pointcloud_manifold as pcm

N_SHAPES = 12
KINDS = {"cells": ["control", "cytd"], "hands": ["grab", "expand"]}

parser = argparse.ArgumentParser(description="Cluster real shapes, and draw the clusters' means.")
parser.add_argument("--output", default="mean_shapes.png", help="the picture to write")
args = parser.parse_args()


def aligned(outline):
    """Centre an outline, scale it and lay its long axis flat: the metric sees all three."""
    outline = outline - outline.mean(0)
    return outline @ np.linalg.svd(outline, full_matrices=False)[2].T / outline.std()


def some_of(clouds, labels, kinds):
    rng = np.random.default_rng(0)
    rows = [rng.choice(np.flatnonzero(labels == kind), N_SHAPES // 2, False) for kind in kinds]
    return [clouds[row] for row in np.concatenate(rows)]


outlines, _, treatments = load_cells()
outlines = some_of(outlines, np.array(treatments), KINDS["cells"])
cells = np.stack([aligned(x) for x in pcm.datasets.resample_curve(outlines, 48)])
hands = np.stack(some_of(*load_hands()[:2], [0, 1]))
hands -= hands.mean(1, keepdims=True)
hands = hands @ np.linalg.svd(hands.reshape(-1, 3), full_matrices=False)[2].T

figure, rows = plt.subplots(2, 3, figsize=(12, 7.5), layout="constrained")
kinds, scores = np.arange(N_SHAPES) // (N_SHAPES // 2), {}
for (name, clouds), axes in zip({"cells": cells, "hands": hands}.items(), rows, strict=True):
    metric = pcm.PointCloudStatisticalManifold.from_clouds(clouds, k=0.8).metric
    distances = metric.dist_pairwise(clouds)
    clusters = AgglomerativeClustering(metric="precomputed", linkage="complete").fit_predict(
        distances
    )
    scores[name] = max(np.mean(clusters == kinds), np.mean(clusters != kinds))
    pcm.plot.distance_map(
        distances, kinds, axes[0], class_names=KINDS[name], colorbar="Fisher distance"
    )
    axes[0].set_title(f"{name}: clusters match labels for {scores[name]:.0%}")
    for cluster, ax in enumerate(axes[1:]):
        members = clouds[clusters == cluster]
        mean, flat = metric.frechet_mean(members), members[..., :2].reshape(-1, 2)
        pcm.plot.cloud(flat, ax, color="silver", frame=clouds[..., :2], s=9)
        pcm.plot.cloud(mean[:, :2], ax, color=f"C{cluster}", s=30)
        ax.set_title(f"{len(members)} {name} and their mean")
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
