"""The public features on real shapes, and on autoencoders that were trained on them.

    python benchmarks/sweep_trained.py SHAPES.npz [MODEL.safetensors ...] [--only SECTION ...]

SHAPES.npz holds clouds ``(N, n, 3)`` under "test", which the models have not seen. The sections:

directions  Gram matrices of many directions, and the metric's matrix
fits        pymanopt's conjugate gradients, with the Euclidean and the natural gradient
failures    how long exp between clouds takes to arrive or to give up
shapes      alignment, warps, and the matrices of set distances
latent      each model's latent space; with two or three dimensions, also through `GridSolver`
roundtrip   how far ``exp(log(b, a), a)`` misses b, in each model's latent space

A call is stopped after --limit seconds (Linux only).
"""

import argparse
import functools
import signal

import numpy as np
import pymanopt
import torch
from common import least_seconds, timed

import pointcloud_manifold as pcm
from pointcloud_manifold import fisher

Manifold = pcm.PointCloudStatisticalManifold


def attempt(call):
    """Return the seconds that a call took, and its result or the name of its error."""

    def stop(*_):
        raise TimeoutError

    def guarded():
        try:
            return call()
        except (pcm.ConvergenceError, ValueError, TimeoutError) as error:
            return type(error).__name__
        finally:
            signal.alarm(0)

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(args.limit)
    return timed(guarded)


def report(calls):
    """Print each call's time. A quick one is run again, since the first may load kernels."""
    for name, call in calls.items():
        seconds, result = attempt(call)
        if seconds < 1:
            seconds, result = attempt(call)
        print(f"  {name:44} {seconds:8.3f} s", result if isinstance(result, str) else "")


def directions():
    cloud = torch.from_numpy(clouds[0]).float()
    for k in (0.5, 1.0):
        sigma = fisher.med_bandwidth(cloud, k)
        calls = {
            f"gram_matrix of {m}, k = {k}": functools.partial(
                fisher.gram_matrix, torch.from_numpy(draw(m, *cloud.shape)).float(), cloud, sigma
            )
            for m in (16, 128, 512)
        }
        calls[f"metric_matrix, k = {k}"] = functools.partial(fisher.metric_matrix, cloud, sigma)
        for name, call in calls.items():
            call()
            print(f"  {name:44} {1e3 * least_seconds(call, budget=0.5)[0]:8.1f} ms")


def fits():
    def descend(manifold, function, n_iterations):
        problem = pymanopt.Problem(manifold, pymanopt.function.pytorch(manifold)(function))
        optimizer = pymanopt.optimizers.ConjugateGradient(max_iterations=n_iterations, verbosity=0)
        return optimizer.run(problem, initial_point=start).cost

    start, target = clouds[0], torch.from_numpy(clouds[1])
    for k in (0.5, 1.5):
        space = Manifold.from_clouds(clouds[:20], k=k)
        hellinger = functools.partial(pcm.distances.hellinger, b=target, bandwidth=space.bandwidth)
        costs = {
            "Chamfer": lambda x: pcm.distances.chamfer(x, target),
            "Hellinger": lambda x, distance=hellinger: distance(x) ** 2,
        }
        for name, cost in costs.items():
            cells = []
            for manifold in (pymanopt.manifolds.Euclidean(*start.shape), pcm.to_pymanopt(space)):
                descend(manifold, cost, 2)
                seconds, value = timed(functools.partial(descend, manifold, cost, 30))
                cells.append(f"{seconds:.2f} s to {value / cost(torch.from_numpy(start)):.3f}")
            print(f"  30 steps on {name}, k = {k}: Euclidean {cells[0]}, natural {cells[1]}")


def failures():
    for n, k in ((64, 1.0), (200, 1.0), (512, 0.5), (512, 1.0)):
        cloud = clouds[0, :n]
        space = Manifold.from_clouds(cloud, k=k)
        for size in (0.1, 3):
            call = functools.partial(space.metric.exp, size * space.bandwidth * draw(n, 3), cloud)
            report({f"{n} points, k = {k}, moves of {size} sigma": call})


def shapes():
    space = pcm.DeformationSpace(clouds[0])
    metric, (a, b, c) = space.metric, space.encode(clouds[1:4])
    calls = {
        "align 20": lambda: pcm.align(clouds[:20], clouds[20]),
        "encode 10 as warps": lambda: space.encode(clouds[:10]),
        "warps: metric_matrix": lambda: metric.metric_matrix(a),
        "warps: dist": lambda: metric.dist(a, b),
        "warps: exp by a tenth of the way": lambda: metric.exp((b - a) / 10, a),
        "warps: random_walk of 20": lambda: metric.random_walk(a, 20, random_state=0),
        "warps: log_volume_element": lambda: metric.log_volume_element(a),
        "warps: sectional_curvature": lambda: metric.sectional_curvature(b, c, a),
    }
    for name in ("hellinger", "chamfer", "hausdorff", "sliced_wasserstein", "earth_movers"):
        some = clouds[: 15 if name == "earth_movers" else 100]
        call = functools.partial(pcm.distances.pairwise, some, metric=name)
        calls[f"pairwise {name} of {len(some)}"] = call
    report(calls)


def latent_calls(space, codes):
    metric, (a, b, c) = space.metric, codes[:3]
    v, w = metric.normalize(np.stack([b - a, c - a]), a)
    manifold = pcm.to_pymanopt(space)
    return {
        "metric_matrix of 20": lambda: metric.metric_matrix(codes[:20]),
        "dist": lambda: metric.dist(a, b),
        "log": lambda: metric.log(b, a),
        "exp of a unit vector": lambda: metric.exp(v, a),
        "parallel_transport along it": lambda: metric.parallel_transport(w, a, v),
        "frechet_mean of 5": lambda: metric.frechet_mean(codes[:5]),
        "random_walk of 20": lambda: metric.random_walk(a, 20, random_state=0),
        "log_volume_element of 20": lambda: metric.log_volume_element(codes[:20]),
        "sectional_curvature": lambda: metric.sectional_curvature(v, w, a),
        "encode": lambda: space.encode(clouds[0], a),
        "MetricPCA of 5": lambda: pcm.learning.MetricPCA(space).fit(codes[:5]),
        "pymanopt's gradient at 20": lambda: [
            manifold.euclidean_to_riemannian_gradient(code, v) for code in codes[:20]
        ],
    }


def latent():
    for space, codes in models():
        report(latent_calls(space, codes))
        if space.dim <= 3:
            metric = space.equip_with_metric(solver=pcm.solvers.GridSolver(codes)).metric
            seconds, _ = timed(functools.partial(metric.dist_pairwise, codes))
            print(
                f" GridSolver: its table and the distances of {len(codes)} codes, {seconds:.2f} s"
            )
            calls = latent_calls(space, codes)
            names = "dist", "log", "exp of a unit vector", "frechet_mean of 5", "MetricPCA of 5"
            report({name: calls[name] for name in names})


def roundtrip():
    for space, codes in models():
        metric, gaps = space.metric, np.linalg.norm(codes[:, None] - codes, axis=2)
        for kind, partners in (("nearest", gaps.argsort(1)[:, 1]), ("random", -1 - np.arange(9))):
            for a, b in zip(codes[: args.pairs], codes[partners[: args.pairs]], strict=True):
                seconds, v = timed(functools.partial(metric.log, b, a))
                more, end = attempt(functools.partial(metric.exp, v, a))
                length = metric.norm(v, a)
                miss = end if isinstance(end, str) else f"{metric.norm(end - b, b) / length:.2%}"
                print(f"  {kind:8}{length:5.1f} long: log {seconds:.2f} s, exp {more:.2f} s,", miss)


def models():
    for path in args.models:
        model = pcm.learning.PointCloudAutoencoder.load(path)
        print(f" {path}: {model.latent_dim_} dimensions")
        yield model.latent_space_, model.transform(clouds).astype(float)


def draw(*shape):
    return np.random.default_rng(0).normal(size=shape)


if __name__ == "__main__":
    sections = {x.__name__: x for x in (directions, fits, failures, shapes, latent, roundtrip)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("shapes")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--limit", type=int, default=15)
    parser.add_argument("--pairs", type=int, choices=range(1, 10), default=3)
    args = parser.parse_args()
    clouds = np.load(args.shapes)["test"].astype(float)
    for name in args.only:
        print(name)
        sections[name]()
