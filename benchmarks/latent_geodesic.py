"""Latent geodesics of trained autoencoders, beside an earlier checkout and stochman.

    python benchmarks/latent_geodesic.py clouds.npz CHECKOUT --relu MODEL... [--smooth MODEL...]

The models are saved PointCloudAutoencoders, and the pairs join the codes of the clouds under the
key "test". A smooth model is compared with the checkout on the ReLU model of its dimension. Every
curve is measured in the same way: by its decoded clouds at 1,025 evenly spaced times.

The baselines' curves and times are kept in the folder --saved. Delete it to time them again.
"""

import argparse
import functools
import itertools
import os
import pathlib
import subprocess
import sys

import latent_baselines
import numpy as np
import torch
from common import listing_1, median_seconds, warm_allocator

HERE = pathlib.Path(__file__).resolve().parents[1]
#: Beyond this dimension, the checkout's default solver takes minutes for some pairs.
FEW_DIMENSIONS = 16
LABELS = {
    "default": "the checkout",
    "rtol=0.01": "the checkout, rtol=0.01",
    "stochman": "stochman, given norms",
    "matrices": "stochman, given matrices",
    "straightening": "PathStraightening",
}


def paper_step(model, a, b):
    """One of the paper's 5,000 steps: Listing 1 and its gradient at 40 points of a curve."""
    z = torch.lerp(a, b, torch.linspace(0, 1, 40)[:, None]).float().requires_grad_()
    v = (b - a).float().expand(40, -1).requires_grad_()
    cloud, field = torch.autograd.functional.jvp(model.decoder_, z, v, create_graph=True)
    torch.autograd.grad(listing_1(field, cloud, model.bandwidth_).mean(), [z, v])


@torch.no_grad()
def length(latent, curve):
    clouds = latent.decode(torch.as_tensor(curve)).float()
    middles = (clouds[1:] + clouds[:-1]) / 2
    return float(latent.cloud_space.metric.norm(clouds.diff(dim=0), middles).sum())


def plan(args, dims):
    """Return the number of pairs for each ReLU model's path and the name of a baseline."""
    counts, smooth = {}, {dims[path] for path in args.smooth}
    for path in args.relu:
        if dims[path] <= FEW_DIMENSIONS:
            counts[path, "default"] = args.pairs
        else:
            counts[path, "rtol=0.01"] = args.pairs
            counts[path, "default"] = args.slow_pairs if dims[path] in smooth else 0
        counts[path, "stochman"] = args.pairs if dims[path] <= 128 else 0
        for name in ("matrices", "straightening"):
            counts[path, name] = args.slow_pairs if args.peers and dims[path] == 2 else 0
    return {key: count for key, count in counts.items() if count}


def run_baselines(args, counts):
    """Solve what is not saved yet, and return the results for each key of `counts`."""
    files = {
        key: [latent_baselines.saved_path(args.saved, *key, i) for i in range(count)]
        for key, count in counts.items()
    }
    jobs = {args.checkout: [], HERE: []}
    for (path, name), own in files.items():
        library = args.checkout if name in ("default", "rtol=0.01") else HERE
        jobs[library] += [x for i, f in enumerate(own) if not f.exists() for x in (path, name, i)]
    for library, missing in jobs.items():
        if missing:
            command = [sys.executable, latent_baselines.__file__, args.data, args.saved, *missing]
            command += ["--limit", args.limit]
            environment = os.environ | {"PYTHONPATH": str(library)}
            subprocess.run(list(map(str, command)), env=environment, check=True)
    return {key: [dict(np.load(f)) for f in own] for key, own in files.items()}


def compare(label, theirs, ours, clock, latent=None):
    """Print a baseline's mean time over ours, and how much longer each of our curves is."""
    ours = ours[: len(theirs)]
    seconds, own = (np.mean([x[clock] for x in results]) for results in (theirs, ours))
    line = f"  {label:32}{seconds:8.2f} s{seconds / own:7.1f}x   pairs: {len(theirs)}"
    if any("curve" not in x for x in theirs):
        line += "   stopped unfinished"
    elif latent is not None:
        ratios = [
            x["length"] / length(latent, y["curve"]) for x, y in zip(ours, theirs, strict=True)
        ]
        line += "   ours longer by " + " ".join(f"{ratio - 1:+.1%}" for ratio in ratios)
    print(line, flush=True)


def solve_pairs(name, latent, codes, n_pairs):
    """Return this checkout's curves, each with its times and its length."""
    results = [latent_baselines.solve(name, latent, codes, i) for i in range(n_pairs)]
    return [x | {"length": length(latent, x["curve"])} for x in results]


def time_ours(path, latent, codes, args):
    latent.metric.dist(codes[-1], torch.lerp(codes[-1], codes[-2], 0.3))  # Warm the caches.
    ours = solve_pairs("default", latent, codes, args.pairs)
    reported = latent.metric.dist(*codes[: 2 * args.pairs].view(args.pairs, 2, -1).unbind(1))
    error = max(abs(float(x) / y["length"] - 1) for x, y in zip(reported, ours, strict=True))
    seconds = np.mean([x[args.clock] for x in ours])
    print(f"{path.stem}, {codes.shape[1]} dimensions")
    print(f"  {'ours':32}{seconds:8.2f} s   a batch's dist is within {error:.2%} of these lengths")
    return ours


def time_matrix(latent, codes, args):
    """Time the matrix of a sample of the codes, and its pairs one by one."""
    codes = codes[: args.codes or (8 if codes.shape[1] <= FEW_DIMENSIONS else 5)]
    pairs, start = list(itertools.combinations(codes, 2)), latent_baselines.clocks()
    latent.metric.dist_pairwise(codes)
    together = latent_baselines.since(start)[args.clock]
    for a, b in pairs:
        latent.metric.dist(a, b)
    apart, each = latent_baselines.since(start)[args.clock] - together, together / len(pairs)
    label = f"a pair in a matrix of {len(codes)} codes"
    print(
        f"  {label:32}{each:8.2f} s{apart / together:7.1f}x as quick as alone; "
        f"100 codes would take {each * 4950 / 60:.0f} minutes"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=pathlib.Path)
    parser.add_argument("checkout", type=pathlib.Path)
    parser.add_argument("--relu", type=pathlib.Path, nargs="+", required=True)
    parser.add_argument("--smooth", type=pathlib.Path, nargs="+", default=[])
    parser.add_argument("--saved", type=pathlib.Path, default="latent_baselines")
    parser.add_argument("--pairs", type=int, default=5)
    parser.add_argument("--slow-pairs", type=int, default=2, help="for the slowest baselines")
    parser.add_argument("--limit", type=float, default=600, help="CPU seconds for one baseline")
    parser.add_argument("--codes", type=int, help="of the distance matrix; by default a few")
    parser.add_argument("--peers", action="store_true", help="add more peers in two dimensions")
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall")
    args = parser.parse_args()
    warm_allocator()
    loaded = {path: latent_baselines.load(path, args.data) for path in args.relu + args.smooth}
    dims = {path: codes.shape[1] for path, (_, codes) in loaded.items()}
    baselines = run_baselines(args, plan(args, dims))
    for path, (model, codes) in loaded.items():
        latent = model.latent_space_
        ours = time_ours(path, latent, codes, args)
        time_matrix(latent, codes, args)
        for (other, name), theirs in baselines.items():
            if other == path:
                compare(LABELS[name], theirs, ours, args.clock, latent)
            elif path in args.smooth and dims[other] == dims[path] and name == "default":
                compare("the checkout, on the ReLU model", theirs, ours, args.clock)
        if dims[path] > FEW_DIMENSIONS and (theirs := baselines.get((path, "stochman"))):
            rough = solve_pairs("rtol=0.1", latent, codes, args.pairs)
            compare("stochman, over ours at rtol=0.1", theirs, rough, args.clock, latent)
        if args.peers and dims[path] == 2:
            step = median_seconds(functools.partial(paper_step, model, *codes[:2]))
            print(f"  {'the paper, from a few steps':32}{5000 * step:8.0f} s of wall time")


if __name__ == "__main__":
    main()
