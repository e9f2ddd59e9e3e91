"""
The points that decide a code
=============================

Each entry of a code is a maximum over the cloud's points. The points that give these maxima are
critical: without all others, the code stays the same. One encoder is trained with the sliced
Wasserstein distance, and one with the Euclidean distance.
"""

import argparse

import matplotlib.pyplot as plt

import pointcloud_manifold as pcm

parser = argparse.ArgumentParser(description="Draw the critical points of two encoders.")
parser.add_argument("--steps", type=int, default=80, help="of training")
parser.add_argument("--shapes", type=int, default=200, help="to train on")
parser.add_argument("--output", default="critical_points.png", help="the picture to write")
args = parser.parse_args()

train = pcm.datasets.make_part_set(256, sizes=(args.shapes, 0, 0), random_state=0)
shown = pcm.datasets.make_part_set(2048, sizes=(0, 0, 4), random_state=1).points
figure, rows = plt.subplots(2, 4, figsize=(12, 6), layout="constrained")
for metric, row in zip(["sw2", "l2"], rows, strict=True):
    model = pcm.learning.WassersteinEmbedding(
        metric=metric, n_steps=args.steps, batch_size=16, random_state=0
    )
    counts = model.fit(train).critical_points(shown)
    for cloud, count, ax in zip(shown, counts, row, strict=True):
        pcm.plot.critical_points(cloud, count, ax, frame=shown)
        ax.set_title(f"{metric.upper()}: {(count > 0).sum()} critical points")
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
