"""Run the slow baselines of latent_geodesic.py, and save each curve with its time.

That script starts this one, with the library under test on PYTHONPATH. A curve that is saved
already is not solved again, so a run that was interrupted resumes.
"""

import argparse
import os
import pathlib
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
    "stochman": lambda latent, a, b: ByNorms(latent).connecting_geodesic(a[None], b[None])[0],
    "matrices": lambda latent, a, b: ByMatrices(latent).connecting_geodesic(a[None], b[None])[0],
    "straightening": lambda latent, a, b: path_straightening(latent).geodesic_bvp(b, a),
}


def load(model_path, data_path):
    """Return a saved autoencoder, and the codes of up to 100 held-out clouds."""
    model = pcm.learning.PointCloudAutoencoder.load(model_path)
    codes = torch.as_tensor(model.transform(np.load(data_path)["test"][:100])).double()
    # Load the compiled kernels.
    model.latent_space_.metric.dist(codes[0], torch.lerp(codes[0], codes[1], 1e-3))
    return model, codes


def solve(name, latent, codes, pair):
    """Return the curve between the codes number 2 `pair` and the next, and its times."""
    start = np.array([time.perf_counter(), time.process_time()])
    curve = SOLVERS[name](latent, codes[2 * pair], codes[2 * pair + 1])
    wall, cpu = np.array([time.perf_counter(), time.process_time()]) - start
    return {"curve": curve(TIMES).detach().view(len(TIMES), -1).numpy(), "wall": wall, "cpu": cpu}


def saved_path(folder, model_path, name, pair):
    return pathlib.Path(folder) / f"{pathlib.Path(model_path).stem}, {name}, pair {pair}.npz"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("folder")
    parser.add_argument("jobs", nargs="+", help="a model, a solver and a pair's number, repeated")
    args = parser.parse_args()
    warm_allocator()
    pathlib.Path(args.folder).mkdir(parents=True, exist_ok=True)
    for model_path, name, pair in zip(*[iter(args.jobs)] * 3, strict=True):
        if not (path := saved_path(args.folder, model_path, name, pair)).exists():
            model, codes = load(model_path, args.data)
            result = solve(name, model.latent_space_, codes, int(pair))
            np.savez(path, **result)
            print(f"{path.stem}: {result['wall']:.1f} s", flush=True)


if __name__ == "__main__":
    main()
