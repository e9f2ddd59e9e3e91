"""Run the slow baselines of latent_geodesic.py, and save each curve with its time.

That script starts this one for the curves that are missing, with the library to use on PYTHONPATH.
So a run that was interrupted resumes. A solve that outlasts --limit is saved without a curve.
"""

import argparse
import functools
import os
import pathlib
import signal
import time

os.environ["GEOMSTATS_BACKEND"] = "pytorch"  # The peers need autodiff.

import numpy as np
import stochman
import torch
from common import warm_allocator
from path_straightening import path_straightening

import pointcloud_manifold as pcm

TIMES = torch.linspace(0, 1, 1025, dtype=torch.float64)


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


def secant(latent, a, b, rtol=None):
    return latent.equip_with_metric(solver=pcm.solvers.SecantSolver(rtol)).metric.geodesic(a, b)


#: Each takes a latent space and two codes, and returns a function of time.
SOLVERS = {
    "default": secant,
    "rtol=0.01": lambda latent, a, b: secant(latent, a, b, 0.01),
    "rtol=0.1": lambda latent, a, b: secant(latent, a, b, 0.1),
    "stochman": lambda latent, a, b: ByNorms(latent).connecting_geodesic(a[None], b[None])[0],
    "matrices": lambda latent, a, b: ByMatrices(latent).connecting_geodesic(a[None], b[None])[0],
    "straightening": lambda latent, a, b: path_straightening(latent).geodesic_bvp(b, a),
}


@functools.cache
def load(model_path, data_path):
    """Return a saved autoencoder, and the codes of up to 100 held-out clouds."""
    model = pcm.learning.PointCloudAutoencoder.load(model_path)
    return model, torch.as_tensor(model.transform(np.load(data_path)["test"][:100])).double()


def clocks():
    return {"wall": time.perf_counter(), "cpu": time.process_time()}


def since(start):
    return {clock: now - start[clock] for clock, now in clocks().items()}


class OutOfTime(BaseException):
    """Stops a solve, as an interrupt from the keyboard would."""


def stop(*_):
    raise OutOfTime


def solve(name, latent, codes, pair):
    """Return the curve between the codes number 2 `pair` and the next, and its times."""
    start = clocks()
    try:
        curve = SOLVERS[name](latent, codes[2 * pair], codes[2 * pair + 1])
    except OutOfTime:
        return since(start)
    return since(start) | {"curve": curve(TIMES).detach().view(len(TIMES), -1).numpy()}


def saved_path(folder, model_path, name, pair):
    return pathlib.Path(folder) / f"{pathlib.Path(model_path).stem}, {name}, pair {pair}.npz"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("folder")
    parser.add_argument("jobs", nargs="+", help="a model, a solver and a pair's number, repeated")
    parser.add_argument("--limit", type=float, required=True, help="CPU seconds for one solve")
    args = parser.parse_args()
    warm_allocator()
    signal.signal(signal.SIGPROF, stop)
    pathlib.Path(args.folder).mkdir(parents=True, exist_ok=True)
    for model_path, name, pair in zip(*[iter(args.jobs)] * 3, strict=True):
        model, codes = load(model_path, args.data)
        latent, near = model.latent_space_, torch.lerp(codes[0], codes[1], 0.01)
        # Load the compiled kernels, and torch's code for derivatives.
        secant(latent, codes[0], near, rtol=0.05)
        latent.metric.squared_norm(codes[0], near.requires_grad_()).backward()
        signal.setitimer(signal.ITIMER_PROF, args.limit)
        result = solve(name, latent, codes, int(pair))
        signal.setitimer(signal.ITIMER_PROF, 0)
        np.savez(path := saved_path(args.folder, model_path, name, pair), **result)
        print(f"{path.stem}: {result['cpu']:.1f} CPU seconds", flush=True)


if __name__ == "__main__":
    main()
