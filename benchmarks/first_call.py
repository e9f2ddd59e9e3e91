"""Time what users do first, with an empty cache of compiled kernels, beside another checkout.

    python benchmarks/first_call.py [OTHER_CHECKOUT] [--cases metric float64 ...]

Each case runs in a new process, which has imported the package and made its inputs before the clock
starts. "Compiling" is the part of the first call that Numba's compiler took. Most of the rest is
the import of libraries that load on first use, such as Lightning for `fit`.
"""

import argparse
import functools
import os
import pathlib
import subprocess
import sys
import tempfile
import time


def metric(pcm, clouds):
    """Take `squared_norm` and its gradient."""
    points, vectors = (x.requires_grad_() for x in clouds.chunk(2))
    squared_norm = pcm.fisher.squared_norm
    return lambda: squared_norm(points, vectors, 0.1).sum().backward()


def float64(pcm, clouds):
    """Do the same in the other precision."""
    return metric(pcm, clouds.double())


def bandwidth(pcm, clouds):
    """Find the default bandwidth."""
    return functools.partial(pcm.fisher.med_bandwidth, clouds)


def chamfer(pcm, clouds):
    """Take the Chamfer distance and its gradient."""
    a, b = (x.requires_grad_() for x in clouds.chunk(2))
    distance = pcm.distances.chamfer
    return lambda: distance(a, b).sum().backward()


def dist(pcm, clouds):
    """Solve for a geodesic in the latent space of a small decoder."""
    import numpy as np
    from torch import nn

    layers = nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3 * 256), nn.Unflatten(-1, (256, 3))
    space = pcm.PointCloudStatisticalManifold(256, 3, bandwidth=0.1)
    return lambda: pcm.LatentSpace(nn.Sequential(*layers), 2, space).metric.dist(*np.eye(2))


def fit(pcm, clouds):
    """Train the default autoencoder for two steps."""
    model = pcm.learning.PointCloudAutoencoder(n_steps=2, progress_bar=False, random_state=0)
    return lambda: model.fit(clouds.numpy())


CASES = {case.__name__: case for case in (metric, float64, bandwidth, chamfer, dist, fit)}


def measure(name):
    """Print the seconds of a case's first call, and of the compiling within it."""
    import torch
    from numba.core import event

    import pointcloud_manifold as pcm

    torch.manual_seed(0)
    spheres = torch.nn.functional.normalize(torch.randn(32, 512, 3), dim=2)
    call, compiling = CASES[name](pcm, spheres), []
    with event.install_timer("numba:compile", compiling.append):
        start = time.perf_counter()
        call()
        seconds = time.perf_counter() - start
    print(seconds, sum(compiling))


def in_new_process(name, checkout):
    """Return both times of `measure`, for the package in `checkout`."""
    with tempfile.TemporaryDirectory() as cache:
        settings = os.environ | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": cache}
        command = [sys.executable, __file__, "--measure", name]
        return [float(x) for x in subprocess.check_output(command, env=settings).split()[-2:]]


def check_path(path):
    """Refuse a path without the package: the installed one would be timed in its place."""
    if not pathlib.Path(path, "pointcloud_manifold").is_dir():
        raise argparse.ArgumentTypeError(f"{path} has no folder pointcloud_manifold")
    return path


def main(names, other):
    for name in names:
        seconds, compiling = in_new_process(name, pathlib.Path(__file__).resolve().parents[1])
        line = f"{name:10}{seconds:6.1f} s here ({compiling:4.1f} s compiling)"
        if other:
            before, compiling = in_new_process(name, other)
            line += f"{before:8.1f} s there ({compiling:4.1f})   ratio {seconds / before:.2f}"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("other", nargs="?", type=check_path, help="the checkout to compare with")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    args = parser.parse_args()
    measure(args.measure) if args.measure else main(args.cases, args.other)
