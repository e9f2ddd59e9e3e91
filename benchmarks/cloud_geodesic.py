"""The geodesic from a cylinder to a cone of 512 points, beside geomstats' PathStraightening.

That solver gets this library's metric and matched rows. It is stopped as soon as the true length of
its path, measured on 1,000 segments, is within 1% of ours, or when it has had `--patience` times
our time. The measuring is not counted.
"""

import argparse
import os
import time

os.environ["GEOMSTATS_BACKEND"] = "pytorch"  # PathStraightening needs autodiff.

import torch
from common import timed, warm_allocator
from geomstats.numerics.path import UniformlySampledDiscretePath
from path_straightening import path_straightening

import pointcloud_manifold as pcm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--patience", type=float, default=30)
args = parser.parse_args()
warm_allocator()
a, b = (
    torch.tensor(pcm.datasets.make_shape(kind, radius=0.3, height=1.0, random_state=0))
    for kind in ("cylinder", "cone")
)
space = pcm.PointCloudStatisticalManifold.from_clouds(torch.stack([a, b]))


def true_length(nodes):
    path = UniformlySampledDiscretePath(nodes, point_ndim=2)(torch.linspace(0, 1, 1001))
    return float(space.metric.norm(path.diff(dim=0), (path[1:] + path[:-1]) / 2).sum())


def race(n_nodes, goal, limit):
    state = {"seconds": 0.0, "best": float("inf"), "calls": 0, "since": time.perf_counter()}

    def watch(intermediate_result):
        state["seconds"] += time.perf_counter() - state["since"]
        state["calls"] += 1
        if state["calls"] % 20 == 1:
            inner = torch.tensor(intermediate_result.x).view(-1, *a.shape)
            state["best"] = min(state["best"], true_length(torch.cat([a[None], inner, b[None]])))
        if state["best"] <= goal or state["seconds"] > limit:
            raise StopIteration
        state["since"] = time.perf_counter()

    path_straightening(space, watch, n_nodes=n_nodes).discrete_geodesic_bvp(b, a)
    return state["seconds"], state["best"]


space.metric.dist(a, a + 0.1 * a.flip(0))  # Load the compiled kernels.
ours, result = timed(lambda: space.metric.solve_geodesic(a, b))
b, length = result.nodes[-1], true_length(result.nodes)
print(f"ours              {ours:6.1f} s         true length {length:.3f}")
for n_nodes in (33, 100):
    seconds, best = race(n_nodes, 1.01 * length, args.patience * ours)
    print(f"theirs, {n_nodes:3} nodes {seconds:6.1f} s {seconds / ours:5.1f}x  best {best:.3f}")
print("target: 10x at equal true length, in about 5 s")
