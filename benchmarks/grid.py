"""All distances between 1,000 codes by GridSolver, beside SecantSolver and stochman's grid.

SecantSolver is timed on a sample of the pairs: by default, and at a tolerance that follows every
kink, whose lengths are the reference. stochman's DiscretizedManifold measures its edges with this
library's norm, and is searched once for each code.
"""

import argparse
import pathlib
import warnings

import networkx
import numpy as np
import stochman
import torch
from common import timed, warm_allocator
from scipy.spatial import KDTree

import pointcloud_manifold as pcm
from pointcloud_manifold.solvers import GridSolver, SecantSolver


class ByNorms(stochman.manifold.Manifold):
    """The quickest way to give stochman this metric. Without matrices it skips their regression."""

    def __init__(self, metric):
        self.ours = metric

    def metric(self, points):
        raise NotImplementedError

    def inner(self, base, u, v):
        return torch.as_tensor(self.ours.squared_norm(u, base))


def load(args):
    """Return a latent space and its codes. Mirror images fill up a data set that is too small."""
    if args.npz:
        arrays = np.load(args.npz).values()
        clouds = np.concatenate([x[:, : args.points] for x in arrays if x.ndim == 3])
        clouds = np.concatenate([clouds, clouds * [-1, 1, 1]])
    else:
        clouds, _ = pcm.datasets.make_shapes(args.codes, args.points, random_state=0)
    clouds = clouds[: args.codes].astype(np.float32)
    if args.model:
        model = pcm.learning.PointCloudAutoencoder.load(args.model)
    else:
        model = pcm.learning.PointCloudAutoencoder(args.dim, progress_bar=False, random_state=0)
        model.fit(clouds)
    return model.latent_space_, model.transform(clouds).astype(np.float64)


def sample_pairs(codes, matrix, count):
    """Return random pairs, near ones, and those that a detour by a third code shortens most."""
    rng, detours = np.random.default_rng(0), matrix.copy()
    first = rng.choice(len(codes), count, replace=False)
    others = (first + rng.integers(1, len(codes), count)) % len(codes)
    ranks = np.geomspace(1, len(codes) // 10, count).astype(int)
    near = KDTree(codes).query(codes[first], ranks[-1] + 1)[1][np.arange(count), ranks]
    for row in matrix:
        np.minimum(detours, row[:, None] + row, out=detours)
    worst = np.triu(matrix / (detours + 1e-300), 1).argsort(None)[-(count // 4) :]
    return {"random": (first, others), "near": (first, near), "worst": np.divmod(worst, len(codes))}


def stochman_matrix(metric, codes, resolution):
    """Return the distances on stochman's graph, between the nodes nearest to the codes."""
    low, high = codes.min(0) - 0.1 * np.ptp(codes, 0), codes.max(0) + 0.1 * np.ptp(codes, 0)
    axes = [torch.linspace(a, b, resolution) for a, b in zip(low, high, strict=True)]
    grid = stochman.discretized_manifold.DiscretizedManifold()
    with warnings.catch_warnings(action="ignore"):
        grid.fit(ByNorms(metric), axes, batch_size=256)
    nodes = KDTree(torch.cartesian_prod(*axes)).query(codes)[1].tolist()
    rows = {x: networkx.single_source_dijkstra_path_length(grid.G, x) for x in set(nodes)}
    return np.array([[rows[x][y] for y in nodes] for x in nodes])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("npz", nargs="?", type=pathlib.Path, help="clouds; by default make_shapes")
    parser.add_argument("--model", type=pathlib.Path, help="an autoencoder that was fitted to them")
    parser.add_argument("--dim", type=int, default=2, help="without --model, the latent dimension")
    parser.add_argument("--points", type=int, default=512)
    parser.add_argument("--codes", type=int, default=1000)
    parser.add_argument("--pairs", type=int, default=40, help="of each kind, for the reference")
    parser.add_argument("--resolution", type=int, help="that of GridSolver")
    parser.add_argument("--stochman", type=int, default=64, help="its nodes along each axis")
    args = parser.parse_args()
    warm_allocator()
    latent, codes = load(args)
    default, n_pairs = latent.metric, len(codes) * (len(codes) - 1) // 2
    tight, coarse, metric = (
        latent.equip_with_metric(solver=solver).metric
        for solver in (
            SecantSolver(rtol=0.002),
            GridSolver(codes, 8),
            GridSolver(codes, args.resolution),
        )
    )
    default.dist(*codes[:2]), coarse.dist(*codes[:2])  # Load the compiled kernels.

    tabulation, _ = timed(lambda: metric.dist(*codes[:2]))
    rest, matrix = timed(lambda: metric.dist_pairwise(codes))
    results = {"GridSolver": (tabulation + rest, matrix)}
    if codes.shape[1] == 2:
        results["stochman"] = timed(lambda: stochman_matrix(default, codes, args.stochman))

    def one_by_one(metric, rows):
        return timed(lambda: [metric.dist(*codes[[i, j]]) for i, j in zip(*rows, strict=True)])

    pairs = sample_pairs(codes, matrix, args.pairs)
    reference = {kind: one_by_one(tight, rows) for kind, rows in pairs.items()}
    single, usual = (one_by_one(x, pairs["random"])[0] / args.pairs for x in (metric, default))
    each = {"default": usual, "rtol=0.002": reference["random"][0] / args.pairs}
    print(f"{len(codes)} codes in {codes.shape[1]} dimensions")
    print(f"GridSolver: tabulation {tabulation:.1f} s, then {1e3 * single:.1f} ms for one pair")
    for name, seconds in each.items():
        print(f"{name}: {1e3 * seconds:.0f} ms for one pair, so {seconds * n_pairs:.0f} s for all")
    for name, (seconds, distances) in results.items():
        gains = ", ".join(f"{x * n_pairs / seconds:.0f}x {other}" for other, x in each.items())
        print(f"{name}: {seconds:.1f} s for all; {gains}")
        for kind, rows in pairs.items():
            errors = distances[*rows] / reference[kind][1] - 1
            low, median, high = np.quantile(errors, [0, 0.5, 1])
            print(f"  {kind:6} pairs: least {low:+.2%}, median {median:+.2%}, most {high:+.2%}")
    print("targets: 3,000x, with no distance over 1% longer, and the median within 0.5%")


if __name__ == "__main__":
    main()
