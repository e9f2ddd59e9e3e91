"""
Random walks from a sphere
==========================

Walk from an evenly sampled sphere under the Fisher metric, and under the Euclidean metric with
steps that move the points just as far. The Fisher walk spends its moves on sliding the points
along the surface, which hardly changes the density, so it keeps the shape. This is Figure 4 of
Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data".
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import pointcloud_manifold as pcm

N_POINTS, N_STEPS, N_SHOWN = 512, 80, 5


def fibonacci_sphere(n_points):
    heights = 1 - (2 * np.arange(n_points) + 1) / n_points
    angles, radii = np.pi * (1 + 5**0.5) * np.arange(n_points), np.sqrt(1 - heights**2)
    return np.stack([radii * np.cos(angles), radii * np.sin(angles), heights], axis=1)


def draw(walks, heights, drifts):
    """Clouds along each walk, coloured by their height above the sphere, and its spread."""
    figure = plt.figure(figsize=(15, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[3, 1])
    ax, limit = right.subplots(), 2 * max(height[-1].std() for height in heights.values())
    for (name, walk), row in zip(walks.items(), left.subfigures(len(walks)), strict=True):
        row.suptitle(f"{name} walk", x=0.01, ha="left")
        panels = row.subplots(1, N_SHOWN)
        scale = {"cmap": "coolwarm", "vmin": -limit, "vmax": limit}
        pcm.plot.strip(walk, panels, values=heights[name], s=32, **scale)
        for step, panel in zip(np.linspace(0, N_STEPS, N_SHOWN), panels, strict=True):
            panel.set_title(f"step {step:.0f}")
        row.colorbar(panel.collections[0], ax=panels, shrink=0.8, label="height above the sphere")
        ax.plot(drifts[name], label=name)
    ax.set(xlabel="step", ylabel="root mean square distance from the sphere")
    ax.legend(frameon=False)
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Draw random walks that start from a sphere.")
    parser.add_argument("--output", default="random_walks.png", help="the picture to write")
    args = parser.parse_args()
    sphere = fibonacci_sphere(N_POINTS)
    metric = pcm.PointCloudStatisticalManifold.from_clouds(sphere, k=0.5).metric
    fisher = metric.random_walk(sphere, n_steps=N_STEPS, step_size=0.02, random_state=0)
    euclidean = metric.euclidean_walk_like(fisher, random_state=1)

    walks = {"Euclidean": np.asarray(euclidean), "Fisher": np.asarray(fisher)}
    heights = {name: np.linalg.norm(walk, axis=2) - 1 for name, walk in walks.items()}
    drifts = {name: np.sqrt(np.square(height).mean(axis=1)) for name, height in heights.items()}
    for name, drift in drifts.items():
        print(f"The {name} walk ends off the sphere by {drift[-1]:.4f}")
    draw(walks, heights, drifts).savefig(args.output, dpi=110)
    print(f"Wrote {args.output}")
