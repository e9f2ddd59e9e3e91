"""
A shape study of cancer cells
=============================

geomstats ships outlines of bone cancer cells, some treated with drugs that act on the cytoskeleton.
An atlas aligns them and finds their modes of variation. Its scores go to scikit-learn, which tells
treated cells from untreated ones. A geodesic in the atlas's space joins two cells by closed curves.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np
from geomstats.datasets.utils import load_cells
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC

import pointcloud_manifold as pcm

TREATMENTS = ["control", "cytd"]

parser = argparse.ArgumentParser(description="Compare the shapes of treated and untreated cells.")
parser.add_argument("--cells", type=int, default=40, help="how many of each treatment")
parser.add_argument("--output", default="cell_study.png", help="the picture to write")
args = parser.parse_args()

outlines, lines, treatments = load_cells()
kinds = np.where(np.array(lines) == "dunn", treatments, "")  # One of the two cell lines
rows = [np.flatnonzero(kinds == name)[: args.cells] for name in TREATMENTS]
labels = np.repeat([0, 1], [len(x) for x in rows])
cells = pcm.datasets.resample_curve([outlines[i] for i in np.concatenate(rows)], 200)

atlas = pcm.learning.ShapeAtlas(10, reflect=True, scale=True, random_state=0)
scores = atlas.fit_transform(cells)
accuracy = cross_val_score(SVC(), scores, labels).mean()

figure = plt.figure(figsize=(11, 7), layout="constrained")
top, bottom = figure.subfigures(2, height_ratios=[3, 1])
left, right = top.subfigures(1, 2, width_ratios=[1.3, 1])
pcm.plot.modes(atlas, left.subplots(3, 3))
ax = right.subplots()
for label, name in enumerate(TREATMENTS):
    ax.scatter(*scores[labels == label, :2].T, label=name)
ax.set(xlabel="mode 1", ylabel="mode 2", title=f"cross-validated accuracy: {accuracy:.0%}")
ax.legend()

space = atlas.space_
ends = atlas.mean_code_ + scores[[0, -1]] @ atlas.components_
path = space.decode(space.metric.geodesic(*ends)(np.linspace(0, 1, 7)))
pcm.plot.strip(path, bottom.subplots(1, 7))
bottom.suptitle("the geodesic from an untreated cell to a treated one")
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
