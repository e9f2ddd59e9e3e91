"""Latent geodesics of a trained 512-point decoder, beside the paper's solver and two peers.

The peers run with their default settings, on this library's metric. Every curve is measured in the
same way: by the decoded clouds at 1,025 evenly spaced times.
"""

import argparse
import os
import pathlib

os.environ["GEOMSTATS_BACKEND"] = "pytorch"  # PathStraightening needs autodiff.

import numpy as np
import stochman
import torch
from common import listing_1, median_seconds, timed, warm_allocator
from path_straightening import path_straightening

import pointcloud_manifold as pcm

TIMES = torch.linspace(0, 1, 1025)


class ByMatrices(stochman.manifold.Manifold):
    """stochman's own interface, which asks for the metric's matrices."""

    def __init__(self, latent):
        self.latent = latent

    def metric(self, points):
        return self.latent.metric.metric_matrix(points)


class ByNorms(ByMatrices):
    """The fastest way to give stochman this metric: it never forms a matrix."""

    def inner(self, base, u, v):
        assert u is v
        return self.latent.metric.squared_norm(u, base)


def paper_step(model, a, b):
    """One of the paper's 5,000 steps: Listing 1 and its gradient at 40 points of a curve."""
    z = torch.lerp(a, b, torch.linspace(0, 1, 40)[:, None]).float().requires_grad_()
    v = (b - a).float().expand(40, -1).requires_grad_()
    cloud, field = torch.autograd.functional.jvp(model.decoder_, z, v, create_graph=True)
    torch.autograd.grad(listing_1(field, cloud, model.bandwidth_).mean(), [z, v])


@torch.no_grad()
def length(latent, codes):
    clouds = latent.decode(codes).float()
    middles = (clouds[1:] + clouds[:-1]) / 2
    return float(latent.cloud_space.metric.norm(clouds.diff(dim=0), middles).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("npz", nargs="?", type=pathlib.Path, help="clouds, under the key 'points'")
    parser.add_argument("--pairs", type=int, default=8)
    args = parser.parse_args()
    warm_allocator()
    rng = np.random.default_rng(0)
    if args.npz:
        clouds = rng.permutation(np.load(args.npz)["points"])[:1000, :512]
    else:
        classes = ("cylinder", "cone", "ellipsoid")
        clouds, _ = pcm.datasets.make_shapes(600, classes=classes, random_state=0)
    model = pcm.learning.PointCloudAutoencoder(random_state=2).fit(clouds.astype(np.float32))
    latent, codes = model.latent_space_, model.transform(clouds)
    pairs = torch.tensor(rng.choice(codes, (args.pairs, 2), replace=False), dtype=torch.float64)

    solvers = {
        "ours": latent.metric.geodesic,
        "stochman": lambda a, b: ByMatrices(latent).connecting_geodesic(a[None], b[None])[0],
        "stochman, norms": lambda a, b: ByNorms(latent).connecting_geodesic(a[None], b[None])[0],
        "PathStraightening": lambda a, b: path_straightening(latent).geodesic_bvp(b, a),
        "straight line": lambda a, b: lambda t: torch.lerp(a, b, t[:, None]),
    }
    latent.metric.dist(*pairs[0])  # Load the compiled kernels.
    print(f"{'':18} {'seconds':>8} {'/ ours':>7}   lengths")
    ours = None
    for name, solve in solvers.items():
        seconds, curves = zip(*(timed(lambda f=solve, x=x: f(*x)) for x in pairs), strict=True)
        ours = ours or np.mean(seconds)
        lengths = " ".join(f"{length(latent, curve(TIMES).view(-1, 2)):6.2f}" for curve in curves)
        print(f"{name:18} {np.mean(seconds):8.3f} {np.mean(seconds) / ours:7.1f}   {lengths}")
    paper = 5000 * median_seconds(lambda: paper_step(model, *pairs[0]))
    print(
        f"{'paper':18} {paper:8.0f} {paper / ours:7.0f}   (5,000 times the median of a few steps)"
    )
    print("targets: 5x both peers, with curves no longer than theirs, and 2,000x the paper")


if __name__ == "__main__":
    main()
