"""Distances, resampling, loading and plots at all sizes: ``sweep_data.py [section ...]``.

A row gives the time in float32 and float64, a ratio to a peer where there is one, and the growth
in time and peak memory (Linux only) from a tenth of the size.
"""

import functools
import io
import pathlib
import tempfile

import matplotlib.pyplot as plt
import numpy as np
import ot
import torch
from clouds import make_cloud
from common import least_seconds, run_sections, seconds_and_mib
from scipy.spatial import KDTree

from pointcloud_manifold import datasets, distances, plot


def row(name, function, make, n, peer=None, memory=False):
    """Time ``function(*make(n))``."""

    def bound(function, n, dtype=np.float64):
        inputs = [x.astype(dtype) if isinstance(x, np.ndarray) else x for x in make(n)]
        return lambda: function(*inputs)

    small, large = bound(function, n // 10), bound(function, n)
    small(), bound(function, n // 10, np.float32)()
    (single,) = least_seconds(bound(function, n, np.float32))
    (double, mib), (tenth, less) = seconds_and_mib(large), seconds_and_mib(small)
    ratio = f"{least_seconds(bound(peer, n))[0] / double:.1f}x" if peer else ""
    growth = f"{mib / less:.1f}x" if memory else ""
    print(f"{name:48}{n:10,}{1e3 * single:9.1f}{1e3 * double:9.1f}{ratio:>8}", end="")
    print(f"{double / tenth:7.1f}x{growth:>8}", flush=True)


def one(kind, dim=3):
    return lambda n: (make_cloud(kind, n, dim),)


def pair(first, second, dim=3, share=1):
    return lambda n: (make_cloud(first, n, dim), make_cloud(second, n // share, dim, seed=1))


def with_trees(a, b):
    workers = torch.get_num_threads()
    return [KDTree(y).query(x, workers=workers)[0].max() for x, y in [(a, b), (b, a)]]


def nearest():
    for name in ("chamfer", "hausdorff", "averaged_hausdorff"):
        for n in (20, 2_000, 100_000):
            row(f"{name}, tori", getattr(distances, name), pair("torus", "torus"), n, with_trees)
    row("chamfer, tori", distances.chamfer, pair("torus", "torus"), 1_000_000)
    row("chamfer, 100 to 1", distances.chamfer, pair("torus", "torus", 3, 100), 100_000, with_trees)
    for kind in ("curve", "sheet", "scan", "repeats"):
        row(f"chamfer, {kind}", distances.chamfer, pair(kind, kind), 100_000, with_trees)
    for kinds in [("torus", "far"), ("torus", "sheet"), ("blob", "sphere")]:
        row(f"chamfer, {' and '.join(kinds)}", distances.chamfer, pair(*kinds), 10_000, with_trees)
        row(f"chamfer, {' and '.join(kinds)}", distances.chamfer, pair(*kinds), 100_000)


def dimensions():
    sizes = {1: 100_000, 2: 100_000, 4: 50_000, 6: 20_000, 8: 10_000, 16: 3_000, 64: 2_000}
    for dim, n in sizes.items():
        make = pair("volume", "volume", dim)
        row(f"chamfer, volumes, D = {dim}", distances.chamfer, make, n, with_trees)
    for dim in (6, 16, 64):
        make = pair("torus", "torus", dim)
        row(f"chamfer, tori, D = {dim}", distances.chamfer, make, 20_000, with_trees)


def transport():
    def simplex(a, b):
        return ot.emd2([], [], ot.dist(a, b), numItermax=10**9)

    def less_one(function):
        return lambda a, b: function(a, b[1:])

    function = distances.earth_movers
    for n in (20, 200, 2_000):
        row("earth_movers, tori", function, pair("torus", "torus"), n, simplex)
    for kinds in [("torus", "far"), ("scan", "scan"), ("repeats", "torus"), ("curve", "sheet")]:
        row(f"earth_movers, {' and '.join(kinds)}", function, pair(*kinds), 1_000, simplex)
    row("earth_movers, 4 to 1", function, pair("torus", "torus", 3, 4), 2_000, simplex)
    row(
        "earth_movers, n to n - 1",
        less_one(function),
        pair("torus", "torus"),
        1_000,
        less_one(simplex),
    )
    row("earth_movers, D = 64", function, pair("volume", "volume", 64), 2_000, simplex)
    row("earth_movers, tori", function, pair("torus", "torus"), 10_000)


def sliced():
    def with_pot(a, b):
        return ot.sliced_wasserstein_distance(a, b, n_projections=32, seed=0)

    def ours(a, b):
        return distances.sliced_wasserstein(a, b, 32)

    for n in (20, 2_000, 100_000):
        row("sliced_wasserstein, tori", ours, pair("torus", "torus"), n, with_pot)
    row("sliced_wasserstein, tori", ours, pair("torus", "torus"), 500_000)
    row("sliced_wasserstein, 3 to 1", ours, pair("scan", "repeats", 3, 3), 20_000, with_pot)
    for dim in (1, 64):
        make = pair("volume", "volume", dim)
        row(f"sliced_wasserstein, D = {dim}", ours, make, 20_000, with_pot)

    def sets(n):
        return (make_cloud("volume", 128 * n, 2).reshape(n, 128, 2),)

    def copies(n):
        return (np.tile(sets(2)[0], (n // 2, 1, 1)),)

    row("sliced_features, sets of 128", distances.sliced_features, sets, 500)
    row("pairwise_sliced_wasserstein, of 128", distances.pairwise_sliced_wasserstein, sets, 500)
    row("pairwise_sliced_wasserstein, copies", distances.pairwise_sliced_wasserstein, copies, 200)


def preparation():
    def batch(n):
        return (make_cloud("volume", 20 * n).reshape(n, 20, 3),)

    def resampled(share):
        return lambda cloud: datasets.resample(cloud, int(share * len(cloud)), 0)

    for kind, dim, n in [("torus", 3, 2_000), ("torus", 3, 100_000), ("scan", 3, 100_000)]:
        row(f"resample to a half, {kind}", resampled(0.5), one(kind, dim), n, memory=True)
    row("resample to a half, D = 64", resampled(0.5), one("volume", 64), 3_000)
    row("resample to a hundredth, torus", resampled(0.01), one("torus"), 1_000_000)
    for kind in ("torus", "curve"):
        row(f"resample to twice, {kind}", resampled(2), one(kind), 20_000, memory=True)
    calls = {
        "resample_curve": lambda x: datasets.resample_curve(x, x.shape[-2]),
        "thin": lambda x: datasets.thin(x, x.shape[-2] // 2),
        "normalize": datasets.normalize,
        "normalize by diameter": lambda x: datasets.normalize(x, "diameter"),
        "add_noise": lambda x: datasets.add_noise(x, 0.1),
        "augment": datasets.augment,
    }
    for name, call in calls.items():
        row(f"{name}, a sphere", call, one("sphere"), 100_000, memory=True)
        row(f"{name}, clouds of 20", call, batch, 2_000)


def sampling():
    cube = np.indices((2, 2, 2)).reshape(3, -1).T.astype(float)
    triangles = [[0, 1, 2], [1, 2, 3], [0, 1, 4], [1, 4, 5], [4, 5, 6], [5, 6, 7]]
    for even, n in [(True, 2_000), (True, 100_000), (False, 1_000_000)]:

        def sample(vertices, n, even=even):
            return datasets.sample_mesh(vertices, triangles, n, even=even)

        row(f"sample_mesh, even={even}", sample, lambda n: (cube, n), n, memory=True)
    row("make_shapes, of 512 points", datasets.make_shapes, lambda n: (n,), 100)
    row("make_shape, a sphere", datasets.make_shape, lambda n: ("ellipsoid", n), 50_000)
    row("make_part_set", lambda n: datasets.make_part_set(sizes=(n, 0, 0)), lambda n: (n,), 100)


def files():
    with tempfile.TemporaryDirectory() as scratch:

        def bare(cloud):
            np.savetxt(f"{scratch}/bare.csv", cloud)

        for suffix, n in [(".ply", 1_000_000), (".npy", 1_000_000), (".csv", 100_000)]:
            write = functools.partial(datasets.write_cloud, f"{scratch}/cloud{suffix}")
            row(
                f"write_cloud, {suffix}", write, one("torus"), n, bare if suffix == ".csv" else None
            )
        for suffix, size, n in [(".ply", 20_000, 20), (".xyz", 2_000, 20), (".ply", 300, 20)]:

            def folder(n, suffix=suffix, size=size):
                path = pathlib.Path(tempfile.mkdtemp(dir=scratch))
                for index in range(n):
                    datasets.write_cloud(
                        path / f"{index}{suffix}", make_cloud("torus", size, 3, index)
                    )
                return (path,)

            row(f"load_folder, {suffix} files of {size:,} points", datasets.load_folder, folder, n)


def plots():
    def saved(draw):
        def call(*inputs):
            figure = np.ravel(draw(*inputs))[0].figure
            figure.savefig(io.BytesIO(), format="raw")
            plt.close(figure)

        return call

    def bare(x):
        return plt.figure().add_subplot(projection="3d").scatter(*x.T).axes

    plt.switch_backend("agg")
    row("cloud", saved(plot.cloud), one("torus"), 50_000, saved(bare))
    pictures = {
        "velocity": (lambda x: plot.velocity(x, x), 5_000),
        "density": (lambda x: plot.density(x, 0.05), 50_000),
        "density_change": (lambda x: plot.density_change(x, x, 0.05), 50_000),
        "strip": (lambda x: plot.strip(np.linspace(x, 2 * x, 4)), 10_000),
        "latent_map": (lambda x: plot.latent_map(x[:, :2], x[:, 2] > 0), 50_000),
        "distance_map": (lambda x: plot.distance_map(x @ x.T, x[:, 2] > 0), 2_000),
    }
    for name, (draw, n) in pictures.items():
        row(name, saved(draw), one("torus"), n)


if __name__ == "__main__":
    print("Times in ms; peers are SciPy, POT and matplotlib")
    print(f"{'':48}{'n':>10}{'float32':>9}{'float64':>9}{'peer':>8}{'growth':>8}{'memory':>8}")
    run_sections(nearest, dimensions, transport, sliced, preparation, sampling, files, plots)
