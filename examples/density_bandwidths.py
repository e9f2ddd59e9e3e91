"""
The density of a cloud, for various bandwidths
==============================================

A cloud stands for its kernel density. With the bandwidth sigma = k MED, where MED is the points'
spacing, a small k shows each point and a large one blurs the shape. This is Figure 2 of Lee, Kim,
Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", on made shapes. Each panel
shows the density integrated along the line of sight.
"""

import argparse

import matplotlib.pyplot as plt

import pointcloud_manifold as pcm

SHAPES = {
    "cone": {"radius": 0.45},
    "cylinder": {"radius": 0.3},
    "box": {"width": 1.0, "depth": 0.5, "height": 0.6},
}
FACTORS = (0.2, 0.5, 1, 2)
FRAME = [[-0.5, -0.5, -0.65], [0.5, 0.5, 0.65]]

parser = argparse.ArgumentParser(description="Draw densities for various bandwidths.")
parser.add_argument("--output", default="density_bandwidths.png", help="the picture to write")
args = parser.parse_args()

figure, rows = plt.subplots(len(SHAPES), 1 + len(FACTORS), figsize=(12, 7.6), layout="constrained")
for (kind, sizes), (first, *panels) in zip(SHAPES.items(), rows, strict=True):
    cloud = pcm.datasets.make_shape(kind, 256, random_state=0, **sizes)
    pcm.plot.cloud(cloud, first, color="black", frame=FRAME).set_title(kind)
    for k, ax in zip(FACTORS, panels, strict=True):
        pcm.plot.density(cloud, pcm.fisher.med_bandwidth(cloud, k), ax, frame=FRAME)
        ax.set_title(f"k = {k}")
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
