"""
Five kernels on five outlines
=============================

The densities of evenly sampled outlines, at the bandwidth sigma = MED. The Gaussian and sigmoid
kernels give smooth densities, and have a Fisher metric; the three compact ones do not. This is
Figure 14 of Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data".
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import pointcloud_manifold as pcm

KERNELS = ("gaussian", "uniform", "triangular", "epanechnikov", "sigmoid")
N_POINTS, FRAME = 60, [[-1.3, -1.3], [1.3, 1.3]]

parser = argparse.ArgumentParser(description="Draw the densities of five kernels.")
parser.add_argument("--output", default="density_kernels.png", help="the picture to write")
args = parser.parse_args()

t = np.linspace(0, 2 * np.pi, 400, endpoint=False)
circle = np.stack([np.sin(t), np.cos(t)], 1)
height = 13 * np.cos(t) - 5 * np.cos(2 * t) - 2 * np.cos(3 * t) - np.cos(4 * t)
outlines = {
    "circle": circle,
    "ellipse": circle * [1, 0.55],
    "square": 1.2 * circle[50::100],
    "heart": np.stack([np.sin(t) ** 3, (height + 2.5) / 16], 1),
    "star": circle[::40] * np.tile([1.1, 0.45], 5)[:, None],
}
clouds = pcm.datasets.resample_curve(list(outlines.values()), N_POINTS)

figure, rows = plt.subplots(len(clouds), 1 + len(KERNELS), figsize=(12, 10), layout="constrained")
for cloud, (first, *panels) in zip(clouds, rows, strict=True):
    pcm.plot.cloud(cloud, first, color="black", frame=FRAME, s=8)
    sigma = pcm.fisher.med_bandwidth(cloud, k=1)
    for kernel, ax in zip(KERNELS, panels, strict=True):
        pcm.plot.density(cloud, sigma, ax, kernel=kernel, frame=FRAME)
for title, ax in zip(("points", *KERNELS), rows[0], strict=True):
    ax.set_title(title)
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
