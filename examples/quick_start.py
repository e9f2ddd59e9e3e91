"""
Quick start: the Fisher geodesic between two shapes
===================================================

Train an autoencoder with a two-dimensional latent space, then join two shapes in three ways: by
the straight line, by the geodesic of the Euclidean metric on clouds, and by the geodesic of the
Fisher metric. This is Figure 5 of Lee, Kim, Choi and Park, "A Statistical Manifold Framework for
Point Cloud Data".

.. code-block:: sh

    python examples/quick_start.py              # cylinders, cones and ellipsoids
    python examples/quick_start.py clouds.npz   # your own clouds
"""

import argparse
import pathlib
import time

import matplotlib.pyplot as plt
import numpy as np

import pointcloud_manifold as pcm

MAX_CLOUDS, MAX_POINTS = 1000, 512
N_SHOWN = 8
STYLES = {"straight": ":", "Euclidean": "--", "Fisher": "-"}


def load(path):
    """Return up to MAX_CLOUDS clouds of up to MAX_POINTS points, their labels and class names."""
    data = pcm.datasets.load_archive(path)
    if len(data) < 2 or data.points.shape[2] not in (2, 3):
        raise ValueError(
            f"{path}: expected shape (2 or more clouds, points, 2 or 3), got {data.points.shape}"
        )
    if not (varied := np.ptp(data.points, axis=1).any(1)).all():
        raise ValueError(f"{path}: all points of cloud {varied.argmin()} are identical")
    rng = np.random.default_rng(0)
    data = data[rng.permutation(len(data))[:MAX_CLOUDS]]
    clouds = data.points[:, rng.permutation(data.points.shape[1])[:MAX_POINTS]].astype(np.float64)
    labels = np.zeros(len(data), int) if data.labels is None else data.labels
    classes, labels = np.unique(labels, return_inverse=True)
    return (
        clouds,
        labels,
        classes if data.class_names is None else np.take(data.class_names, classes),
    )


def choose_ends(codes, labels):
    """Return two shapes that lie far apart, but are no outliers, from the two largest classes."""
    largest = np.argsort(-np.bincount(labels), kind="stable")[[0, min(1, labels.max())]]
    ends, other = [], np.median(codes[labels == largest[1]], axis=0)
    for label in largest:
        rows = np.flatnonzero(labels == label)
        by_distance = rows[np.argsort(np.linalg.norm(codes[rows] - other, axis=1))]
        ends.append(by_distance[int(0.9 * len(rows))])
        other = codes[ends[-1]]
    return ends


def draw(model, clouds, codes, labels, names, paths):
    """The latent map, beside decoded shapes in the colours of the classes nearest to them."""
    figure = plt.figure(figsize=(12, 4.4), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[2, 5])
    ax = pcm.plot.latent_map(codes, labels, left.subplots(), class_names=names, legend=False)
    steps = np.stack([path[:: (len(path) - 1) // (N_SHOWN - 1)] for path, _ in paths.values()])
    shapes = np.stack([model.inverse_transform(row) for row in steps])
    colors = pcm.plot.class_colors(pcm.learning.class_distances(shapes, clouds, labels))
    rows = right.subfigures(len(paths))
    for index, (name, (path, length)) in enumerate(paths.items()):
        pcm.plot.latent_path(path, ax, linestyle=STYLES[name], label=name)
        panels = rows[index].subplots(1, N_SHOWN)
        pcm.plot.strip(shapes[index], panels, color=colors[index], frame=shapes, s=4)
        rows[index].suptitle(f"{name} path: Fisher length {length:.2f}", x=0.02, ha="left")
    ax.set(title="Latent space", aspect="auto")
    left.legend(loc="outside lower center", ncols=2, markerscale=2, frameon=False)
    return figure


parser = argparse.ArgumentParser(description="Draw the Fisher geodesic between two shapes.")
parser.add_argument("npz", nargs="?", help="'points' (N, n, 3); optional 'labels', 'class_names'")
parser.add_argument("--output", default="quick_start.png", help="the picture to write")
parser.add_argument("--steps", type=int, default=1500, help="training steps")
parser.add_argument("--seed", type=int, default=0, help="of the training")
args = parser.parse_args()
if not pathlib.Path(args.output).parent.is_dir():
    parser.error(f"the folder of {args.output} does not exist")
if args.npz is None:
    names = ["cylinder", "cone", "ellipsoid"]
    clouds, labels = pcm.datasets.make_shapes(600, classes=names, random_state=0)
else:
    try:
        clouds, labels, names = load(args.npz)
    except (OSError, ValueError) as error:
        parser.error(str(error))
print(f"Training on {len(clouds)} clouds of {clouds.shape[1]} points")
clouds = (clouds - np.median(clouds, axis=(0, 1))).astype(np.float32)  # twice as fast
model = pcm.learning.PointCloudAutoencoder(latent_dim=2, n_steps=args.steps, random_state=args.seed)
codes = model.fit_transform(clouds)
start, end = codes[choose_ends(codes, labels)]

fisher = model.latent_space_
euclidean = pcm.LatentSpace(fisher.decoder, 2, fisher.cloud_space)
euclidean.equip_with_metric(pull_back="euclidean")
times = np.linspace(0, 1, 40 * (N_SHOWN - 1) + 1)
curves = {"straight": start + times[:, None] * (end - start)}
for name, space in {"Euclidean": euclidean, "Fisher": fisher}.items():
    began = time.perf_counter()
    curves[name] = space.metric.geodesic(start, end)(times)
    print(f"{name} geodesic solved in {time.perf_counter() - began:.1f} s")

paths = {}
for name, curve in curves.items():
    length = fisher.metric.norm(np.diff(curve, axis=0), (curve[1:] + curve[:-1]) / 2).sum()
    paths[name] = curve, length
    print(f"Fisher length of the {name} path: {length:.2f}")
draw(model, clouds, codes, labels, names, paths).savefig(args.output, dpi=110)
print(f"Wrote {args.output}")
