"""
Two motions of equal Euclidean norm
===================================

The points of a circle move outwards (A), or along the circle (B), at the same speed. A changes the
shape. B hardly changes the density, and the Fisher metric finds it almost free. This is Figure 3 of
Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data".
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import pointcloud_manifold as pcm

N_POINTS = 32

parser = argparse.ArgumentParser(description="Compare two motions of equal Euclidean norm.")
parser.add_argument("--output", default="two_velocities.png", help="the picture to write")
args = parser.parse_args()

angles = 2 * np.pi * np.arange(N_POINTS) / N_POINTS
cloud = np.stack([np.cos(angles), np.sin(angles)], 1)
sigma = pcm.fisher.med_bandwidth(cloud, k=0.8)
velocities = {"A": cloud / N_POINTS**0.5, "B": cloud[:, ::-1] * [-1, 1] / N_POINTS**0.5}

figure, panels = plt.subplots(1, 2, figsize=(10, 4.9), layout="constrained")
norms = {}
for (name, v), ax in zip(velocities.items(), panels, strict=True):
    norms[name] = float(pcm.fisher.squared_norm(v, cloud, sigma).sqrt())
    text = f"Euclidean norm {np.linalg.norm(v):.2f}, Fisher norm {norms[name]:.2g}"
    print(f"Velocity {name}: {text}")
    pcm.plot.density_change(cloud, v, sigma, ax, limit=0.35)
    pcm.plot.velocity(cloud, v, ax, scale=1.7).set_title(f"Velocity {name}\n{text}")
figure.colorbar(ax.images[0], ax=panels, label="rate of change of the density", shrink=0.8)
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
