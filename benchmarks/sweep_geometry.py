"""The geomstats and pymanopt interfaces at all sizes: ``sweep_geometry.py [section ...]``.

routes    each interface beside the torch function that it stands for, under both backends
clouds    solvers between clouds, and their growth from the size before
latent    solvers in latent spaces, and their growth from the size before

Peak memory is that above the process's level before the call, and needs Linux. A call
that fails, or takes more than 20 s, shows as nan.
"""

import functools
import os
import signal
import subprocess
import sys

import numpy as np
import torch
from clouds import make_cloud
from common import least_seconds, run_sections, seconds_and_mib
from scipy.sparse.linalg import LinearOperator, cg

import pointcloud_manifold as pcm
from pointcloud_manifold import fisher

Manifold = pcm.PointCloudStatisticalManifold


shape = functools.partial(make_cloud, even=True)


def race(*calls):
    for call in calls:
        call()
    return least_seconds(*calls, budget=0.3)


def cost(call):
    """The seconds and the peak MiB of a call; NaN if it fails, or is stopped after 20 s."""

    def stop(*_):
        raise TimeoutError

    signal.signal(signal.SIGALRM, stop)
    signal.alarm(20)
    try:
        return seconds_and_mib(call)
    except (pcm.ConvergenceError, ValueError, TimeoutError):
        return np.nan, np.nan
    finally:
        signal.alarm(0)


def latent_space(dim, n=256, dtype=torch.float32, smooth=False):
    """A random decoder that bends a torus, with ReLUs or with softplus."""
    generator = torch.Generator().manual_seed(0)
    widths = (max(256, 2 * dim), max(512, 2 * dim))
    network = pcm.nn.MLPDecoder(dim, n, widths=widths, dtype=dtype, generator=generator)
    if smooth:
        network.hidden[1] = network.hidden[3] = torch.nn.Softplus(3)
    cloud = shape("torus", n)
    with torch.no_grad():
        network.output.bias.copy_(torch.from_numpy(cloud).flatten())
    return pcm.LatentSpace(network, dim, Manifold.from_clouds(cloud))


def compare(name, size, make):
    """Print the torch route's time and the interface's ratio to it, in both precisions."""
    cells = []
    for dtype in (torch.float32, torch.float64):
        theirs, ours = race(*make(dtype))
        cells.append(f"{1e3 * theirs:9.2f} {ours / theirs:5.2f}x")
    print(f"{name:32} {size:>18}", *cells, flush=True)


def cloud_routes(kind, n, native, with_pymanopt):
    points = shape(kind, n)
    space = Manifold.from_clouds(points)
    metric, sigma, size = space.metric, space.bandwidth, f"{n:,} {kind}"
    arrays = np.stack([*np.random.default_rng(0).normal(size=(2, n, 3)), points])

    def route(function, method, count):
        def make(dtype):
            tensors = torch.from_numpy(arrays[-count:]).to(dtype).unbind()
            given = [native(x) for x in tensors]
            return lambda: function(*tensors, sigma), lambda: method(*given)

        return make

    compare("inner_product", size, route(fisher.inner_product, metric.inner_product, 3))
    compare("norm", size, route(fisher.squared_norm, metric.norm, 2))
    if n <= 512:
        compare("metric_matrix", size, route(fisher.metric_matrix, metric.metric_matrix, 1))
    if not with_pymanopt:
        return
    manifold, (u, v, x) = pcm.to_pymanopt(space), torch.from_numpy(arrays)

    def product(w):
        image = fisher.metric_vector_product(w.reshape(n, 3), x, sigma).numpy().ravel()
        return image + manifold.damping / (n * sigma**2) * w

    operator = LinearOperator((3 * n, 3 * n), product, dtype=float)
    a, b, base = arrays
    rows = {
        "inner_product": (
            lambda: fisher.inner_product(u, v, x, sigma),
            lambda: manifold.inner_product(base, a, b),
        ),
        "norm": (lambda: fisher.squared_norm(v, x, sigma), lambda: manifold.norm(base, b)),
        "gradient, beside SciPy's cg": (
            lambda: cg(operator, a.ravel(), rtol=manifold.damping),
            lambda: manifold.euclidean_to_riemannian_gradient(base, a),
        ),
    }
    for name, calls in list(rows.items())[: 3 if n <= 5000 else 2]:
        theirs, ours = race(*calls)
        print(f"pymanopt {name:27} {size:>14} {'':16} {1e3 * theirs:9.2f} {ours / theirs:5.2f}x")


def latent_routes(dim, native, with_pymanopt):
    def route(method, count, batch=16):
        def make(dtype):
            latent = latent_space(dim, 512, dtype)
            decoder, sigma = latent.decoder.requires_grad_(False), latent.cloud_space.bandwidth
            arrays = np.random.default_rng(0).normal(size=(count + 1, batch, dim))
            *vectors, z = tensors = torch.from_numpy(arrays).to(dtype).unbind()
            directions = (
                torch.stack(vectors)
                if count
                else torch.eye(dim).to(z)[:, None].expand(-1, *z.shape)
            )

            def by_torch():
                push = torch.func.vmap(lambda v: torch.func.jvp(decoder, (z,), (v,)))
                clouds, fields = push(directions.contiguous())
                return fisher.gram_matrix(fields.transpose(0, 1), clouds[0], sigma)

            if method == "pymanopt":  # Each call is at a new point, as in an optimizer.
                manifold, (v, code) = pcm.to_pymanopt(latent), (arrays[0, 0].copy(), arrays[0, 0])
                return by_torch, lambda: manifold.euclidean_to_riemannian_gradient(
                    np.add(code, 1e-3, out=code), v
                )
            given = [native(x) for x in tensors]
            return by_torch, lambda: getattr(latent.metric, method)(*given)

        return make

    size, batch = f"{dim} latent", max(1, 32 // dim)
    compare("inner_product of 16", size, route("inner_product", 2))
    compare("norm of 16", size, route("norm", 1))
    compare(f"metric_matrix of {batch}", size, route("metric_matrix", 0, batch))
    if with_pymanopt:
        compare("pymanopt gradient, beside matrix", size, route("pymanopt", 0, 1))


def routes():
    if "GEOMSTATS_BACKEND" not in os.environ:
        for backend in ("numpy", "pytorch"):
            environment = {**os.environ, "GEOMSTATS_BACKEND": backend}
            subprocess.run([sys.executable, __file__, "routes"], env=environment, check=True)
        return
    numpy = os.environ["GEOMSTATS_BACKEND"] == "numpy"
    native = torch.Tensor.numpy if numpy else torch.Tensor.detach
    title = f"{os.environ['GEOMSTATS_BACKEND']} backend (target: 1.2x)"
    print(f"\n{title:51} {'float32: torch ms':>16} {'float64: torch ms':>16}")
    for kind, n in [("curve", 20), ("torus", 512), ("far", 5000), ("outliers", 100_000)]:
        cloud_routes(kind, n, native, numpy)
    for dim in (2, 32, 512):
        latent_routes(dim, native, numpy)


def solver_calls(metric, a, b, v, w):
    return {
        "dist": lambda: metric.dist(a, b),
        "geodesic": lambda: metric.geodesic(a, b)(np.linspace(0, 1, 16)),
        "log": lambda: metric.log(b, a),
        "exp": lambda: metric.exp(v, a),
        "parallel_transport": lambda: metric.parallel_transport(w, a, direction=v),
        "frechet_mean of 3": lambda: metric.frechet_mean(np.stack([a, b, a + v])),
        "random_walk of 5": lambda: metric.random_walk(a, 5, random_state=0),
        "geodesic_equation": lambda: metric.geodesic_equation(np.stack([a, v])),
        "sectional_curvature": lambda: metric.sectional_curvature(v, w, a),
        "log_volume_element": lambda: metric.log_volume_element(a),
    }


def table(title, calls_at, sizes, largest):
    """Print each call's time at each size, and its peak memory at the largest that it takes."""
    for call in calls_at(sizes[0]).values():  # Load the compiled kernels.
        cost(call)
    print(f"\n{title:22}", *(f"{size:9,}" for size in sizes), "   growth       MiB")
    calls = {size: calls_at(size) for size in sizes}
    for name in calls[sizes[0]]:
        costs = [cost(calls[size][name]) for size in sizes if size <= largest.get(name, np.inf)]
        cells = [f"{seconds:9.3f}" for seconds, _ in costs] + [" " * 9] * (len(sizes) - len(costs))
        (before, small), (after, large) = costs[-2:]
        memory = f"{small:5.0f} to {large:.0f}"
        print(f"{name:22}", *cells, f"{after / before:8.1f}x", memory, flush=True)


def clouds():
    def calls_at(n, kind="torus"):
        """The other cloud is a wave away, of two bandwidths; vectors move by half of one."""
        a = shape(kind, n).astype(np.float32)
        space, rng = Manifold.from_clouds(a), np.random.default_rng(0)
        v, w = (0.15 * space.bandwidth * rng.normal(size=(2, n, 3))).astype(np.float32)
        b = rng.permutation(a + 2 * space.bandwidth * np.sin(3 * np.roll(a, 1, 1)))
        return solver_calls(space.metric, a, b, v, w)

    largest = dict.fromkeys(calls_at(20), 200) | {"dist": 2000, "random_walk of 5": 20_000}
    largest |= dict.fromkeys(
        ["geodesic_equation", "sectional_curvature", "log_volume_element"], 2000
    )
    table("seconds, by points", calls_at, [20, 200, 2000, 20_000], largest)


def latent():
    def calls_at(dim, smooth):
        """Points lie at a distance of about one, and vectors have the norm one half."""
        latent = latent_space(dim, dtype=torch.float64 if smooth else torch.float32, smooth=smooth)
        a, *directions = np.random.default_rng(0).normal(size=(4, dim))
        u, v, w = latent.metric.normalize(np.stack(directions), a)
        return solver_calls(latent.metric, a, a + u, v / 2, w)

    largest = dict.fromkeys(
        ["geodesic", "log", "exp", "parallel_transport", "frechet_mean of 3"], 64
    )
    table("smooth float64, by dim", lambda dim: calls_at(dim, True), [2, 8, 64, 512], largest)
    names, largest = ["dist", "log", "exp", "random_walk of 5"], {"log": 64, "exp": 8}
    table(
        "ReLU float32, by dim",
        lambda dim: {k: call for k, call in calls_at(dim, False).items() if k in names},
        [2, 8, 64, 512],
        largest,
    )


if __name__ == "__main__":
    run_sections(routes, clouds, latent)
