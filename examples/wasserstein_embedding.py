"""
Shapes as atoms in the plane
============================

A Wasserstein embedding learns, here without labels, to map each cloud to 128 atoms. The picture
shows one shape of each kind with its atoms, and the sliced Wasserstein distances between unseen
shapes.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from scipy.spatial.distance import cdist

import pointcloud_manifold as pcm

parser = argparse.ArgumentParser(description="Embed shapes, and retrieve similar ones.")
parser.add_argument("--steps", type=int, default=80, help="of training")
parser.add_argument("--shapes", type=int, default=200, help="to train on")
parser.add_argument("--output", default="wasserstein_embedding.png", help="the picture to write")
args = parser.parse_args()

data = pcm.datasets.make_part_set(256, sizes=(args.shapes, 0, 40), random_state=0)
train, test = data["train"], data["test"]
model = pcm.learning.WassersteinEmbedding(n_steps=args.steps, batch_size=16, random_state=0)
known, asked = model.fit_transform(train), model.transform(test)
retrieved = np.mean(train.labels[cdist(asked, known).argmin(1)] == test.labels)
print(f"The nearest training shape is of the same kind for {retrieved:.0%} of the test shapes")

figure = plt.figure(figsize=(13, 4.6), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=(5, 3))
atoms = model.project(test).reshape(len(test), -1, 2)
distances = pcm.distances.pairwise_sliced_wasserstein(atoms)
for kind, (above, below) in enumerate(left.subplots(2, 4).T):
    pcm.plot.cloud(test.points[kind], above, color=f"C{kind}", frame=test.points[:4], s=5)
    above.set_title(data.class_names[kind])
    pcm.plot.cloud(atoms[kind], below, color=f"C{kind}", frame=atoms[:4], s=8).set_title(
        "its atoms"
    )
pcm.plot.distance_map(
    distances, test.labels, right.subplots(), class_names=data.class_names, colorbar="SW2"
)
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
