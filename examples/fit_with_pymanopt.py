"""
Fit a cloud to a target with pymanopt
=====================================

Move 96 points until their kernel density explains 600 samples of a trefoil. The cost is the
negative log-likelihood of the samples. The same steepest descent runs twice: with the Euclidean
gradient, and with the natural gradient of the Fisher metric.
"""

import argparse
import time

import matplotlib.pyplot as plt
import numpy as np
import pymanopt
import torch
from pymanopt.optimizers.line_search import BackTrackingLineSearcher

import pointcloud_manifold as pcm

N_POINTS, N_SAMPLES, BANDWIDTH = 96, 600, 0.12
SHOWN = (0, 3, 10)


def trefoil(n_samples, rng):
    angle = rng.uniform(0, 2 * np.pi, n_samples)
    curve = [np.sin(angle) + 2 * np.sin(2 * angle), np.cos(angle) - 2 * np.cos(2 * angle)]
    return np.stack(curve, 1) / 2 + BANDWIDTH * rng.normal(size=(n_samples, 2))


def fit(manifold, start, target, n_iterations):
    """Return the clouds and the costs along the way."""
    samples = torch.from_numpy(target)

    @pymanopt.function.pytorch(manifold)
    def cost(cloud):
        exponents = (samples[:, None] - cloud).square().sum(2) / (-2 * BANDWIDTH**2)
        return np.log(2 * np.pi * BANDWIDTH**2 * len(cloud)) - exponents.logsumexp(1).mean()

    # A strict line search: a point that is thrown clear of all samples never comes back.
    search = BackTrackingLineSearcher(sufficient_decrease=0.5)
    optimizer = pymanopt.optimizers.SteepestDescent(
        search, max_iterations=n_iterations + 1, verbosity=0, log_verbosity=1
    )
    log = optimizer.run(pymanopt.Problem(manifold, cost), initial_point=start).log["iterations"]
    return log["point"], np.array(log["cost"])


def draw(target, fits):
    figure = plt.figure(figsize=(13, 5), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=[2, 1])
    rows = left.subplots(len(fits), len(SHOWN) + 1)
    curves = right.subplots()
    for row, (name, (clouds, costs)) in zip(rows, fits.items(), strict=True):
        (line,) = curves.plot(costs, label=name)
        for panel, step in zip(row, (*SHOWN, len(costs) - 1), strict=True):
            pcm.plot.cloud(target, panel, color="0.75", s=4)
            pcm.plot.cloud(clouds[step], panel, color=line.get_color(), frame=clouds, s=14)
            panel.set_title(f"{name}, step {step}")
    curves.set(xlabel="step", ylabel="negative log-likelihood")
    curves.legend(frameon=False)
    return figure


parser = argparse.ArgumentParser(description="Fit a cloud to a target with pymanopt.")
parser.add_argument("--output", default="fit_with_pymanopt.png", help="the picture to write")
args = parser.parse_args()
rng = np.random.default_rng(0)
target, start = trefoil(N_SAMPLES, rng), 0.5 * rng.normal(size=(N_POINTS, 2))

space = pcm.PointCloudStatisticalManifold(N_POINTS, 2, BANDWIDTH)
manifolds = {
    "Euclidean": pymanopt.manifolds.Euclidean(N_POINTS, 2),
    "Fisher": pcm.to_pymanopt(space),
}
fits = {}
for name, manifold in manifolds.items():
    began = time.perf_counter()
    _, costs = fits[name] = fit(manifold, start, target, n_iterations=40)
    print(f"{name}: {time.perf_counter() - began:.1f} s, cost {costs[0]:.3f} to {costs[-1]:.3f}")
draw(target, fits).savefig(args.output, dpi=110)
print(f"Wrote {args.output}")
