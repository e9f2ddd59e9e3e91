"""
What a motion costs, as the bandwidth grows
===========================================

A sphere inflates, which changes its shape, or spins, which does not. Each cost is the squared
Fisher norm, as a share of its value for points that lie far apart. The metric tells the two motions
apart once the kernels overlap, which takes a larger k for independent points than for even ones.
The paper's estimator, ``quadrature="points"``, misses most of the cost of inflating.
"""

# sphinx_gallery_dummy_images = 1

import argparse

import matplotlib.pyplot as plt
import numpy as np

import pointcloud_manifold as pcm

N_POINTS = 512
FACTORS = (0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.65, 0.8, 1, 1.5, 2, 3)

parser = argparse.ArgumentParser(description="Draw the cost of two motions against the bandwidth.")
parser.add_argument("--output", default="cost_of_motions.png", help="the picture to write")
args = parser.parse_args()


def cost(v, cloud, k, quadrature="integral"):
    sigma = pcm.fisher.med_bandwidth(cloud, k)
    bound = np.square(v).sum() / (N_POINTS * sigma**2)
    return float(pcm.fisher.squared_norm(v, cloud, sigma, quadrature=quadrature)) / bound


normal = np.random.default_rng(0).normal(size=(N_POINTS, 3))
spheres = {
    "even": pcm.datasets.make_shape("ellipsoid", N_POINTS, random_state=0),
    "independent": normal / np.linalg.norm(normal, axis=1, keepdims=True),
}
figure, panels = plt.subplots(1, 2, figsize=(9, 3.6), sharey=True, layout="constrained")
costs = {}
for (name, cloud), ax in zip(spheres.items(), panels, strict=True):
    costs[name] = {
        "inflating": [cost(cloud, cloud, k) for k in FACTORS],
        "spinning": [cost(np.cross([0, 0, 1], cloud), cloud, k) for k in FACTORS],
        'inflating, by "points"': [cost(cloud, cloud, k, "points") for k in FACTORS],
    }
    for (label, values), style in zip(costs[name].items(), ["C0", "C1", "C0:"], strict=True):
        ax.plot(FACTORS, values, style, linewidth=2, label=label)
    ax.set(title=f"{N_POINTS} {name} points on a sphere", xscale="log", xlabel="k")
    ax.set_xticks([0.1, 0.2, 0.5, 1, 2], ["0.1", "0.2", "0.5", "1", "2"])
    ax.grid(alpha=0.4)
panels[0].set_ylabel(r"$n \sigma^2 \langle V, V \rangle \,/\, |V|^2$")
figure.legend(handles=panels[0].lines, loc="outside lower center", ncols=3, frameon=False)
figure.savefig(args.output, dpi=110)
print(f"Wrote {args.output}")
