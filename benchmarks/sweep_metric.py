"""Every function of pcm.fisher, and the Hellinger distance, at many sizes and on awkward shapes.

Usage: sweep_metric.py [functions] [shapes] [rules] [matrix]. Times are in ms and include the first
derivatives. "Growth" divides the last column by that of a tenth as many points: 10 is linear.
Linux only. sweep_geometry.py times the same metric through geomstats and pymanopt.
"""

import functools

import numpy as np
import torch
from clouds import make_cloud
from common import run_sections, seconds_and_mib

import pointcloud_manifold as pcm
from pointcloud_manifold import fisher

KINDS = ("torus", "curve", "sheet", "volume", "scan", "outliers", "far", "repeats")
SHAPES = {kind: functools.partial(make_cloud, kind) for kind in KINDS}
SHAPES |= {f"volume, {dim}-D": functools.partial(make_cloud, "volume", dim=dim) for dim in (2, 1)}
torus = SHAPES["torus"]
FUNCTIONS = {
    "squared_norm": fisher.squared_norm,
    "inner_product": lambda v, x, sigma: fisher.inner_product(v, x, x, sigma),
    "gram_matrix, m = 8": lambda v, x, sigma: fisher.gram_matrix(v.expand(8, -1, -1), x, sigma),
    "metric_vector_product": fisher.metric_vector_product,
    "density": lambda v, x, sigma: fisher.density(x + sigma * v, x, sigma),
    "log_density": lambda v, x, sigma: fisher.log_density(x + sigma * v, x, sigma),
    "hellinger": lambda v, x, sigma: pcm.distances.hellinger(x + sigma * v, x, sigma),
    "med": lambda v, x, sigma: fisher.med(x),
}


def measure(function, shape, n_points, dtype, k):
    """Return the least milliseconds of a few calls, and the MiB that they add at their peak."""
    rng = np.random.default_rng(0)
    cloud = shape(n_points)
    arrays = rng.normal(size=cloud.shape), cloud
    inputs = [torch.tensor(x, dtype=dtype, requires_grad=True) for x in arrays]
    sigma = fisher.med_bandwidth(cloud, k)

    def call():
        result = function(*inputs, sigma)
        if result.requires_grad:
            torch.autograd.grad(result.sum(), inputs, allow_unused=True)

    seconds, mib = seconds_and_mib(call)
    return 1e3 * seconds, mib


def table(title, sizes, rows):
    print(f"\n{title:34}", *(f"{n:9,}" for n in sizes), "   MiB   growth: time, memory")
    for name, (function, shape, dtype, k) in rows.items():
        measure(function, shape, sizes[0], dtype, k)  # The first call may compile.
        *_, small, large = costs = [measure(function, shape, n, dtype, k) for n in sizes]
        times = (f"{milliseconds:9.1f}" for milliseconds, _ in costs)
        growth = f"{large[1]:6.0f} {large[0] / small[0]:14.1f} {large[1] / small[1]:7.1f}"
        print(f"{name:34}", *times, growth, flush=True)


def functions():
    rows = {
        f"{name}, {str(dtype)[6:]}": (function, torus, dtype, 0.5)
        for name, function in FUNCTIONS.items()
        for dtype in (torch.float32, torch.float64)
    }
    table("on a torus", (20, 1_000, 10_000, 100_000), rows)


def shapes():
    rows = {name: (fisher.squared_norm, x, torch.float32, 0.5) for name, x in SHAPES.items()}
    for k in (0.01, 3, 1000):
        rows[f"torus, k = {k}"] = fisher.squared_norm, torus, torch.float32, k
    table("squared_norm, float32", (1_000, 10_000, 100_000), rows)


def rules():
    def row(dim=3, **options):
        function = functools.partial(fisher.squared_norm, **options)
        return function, functools.partial(torus, dim=dim), torch.float64, 0.5

    rows = {
        "default": row(),
        "rtol = 1e-6": row(rtol=1e-6),
        "points": row(quadrature="points"),
        "sigmoid": row(kernel="sigmoid"),
        "D = 4": row(4),
        "D = 8": row(8),
    }
    table("squared_norm, float64", (20, 100, 1_000), rows)


def matrix():
    def row(dtype, k, **options):
        return lambda v, x, s: fisher.metric_matrix(x.detach(), s, **options), torus, dtype, k

    rows = {
        "float32": row(torch.float32, 0.5),
        "float64": row(torch.float64, 0.5),
        "float64, k = 1": row(torch.float64, 1),
        "float64, rtol = 1e-4": row(torch.float64, 0.5, rtol=1e-4),
        "float64, points": row(torch.float64, 0.5, quadrature="points"),
    }
    table("metric_matrix (100 is quadratic)", (20, 200, 2_000), rows)


if __name__ == "__main__":
    print(f"{torch.get_num_threads()} threads, torch {torch.__version__}")
    run_sections(functions, shapes, rules, matrix)
