"""Check a CUDA GPU, and print the table of the manual's page on GPUs.

    python benchmarks/gpu.py [checks] [timings]

The checks are the CUDA tests in tests/gpu, and need the project's test extras. The exit status is
zero only if there is a GPU with Triton and every check passes.
"""

import importlib.util
import os
import pathlib
import subprocess
import sys

import torch
from common import listing_1, median_seconds, run_sections
from regularizer import fcnet_overhead
from textbook import dense_chamfer

import pointcloud_manifold as pcm


def checks():
    workers = min(12, len(os.sched_getaffinity(0)))
    command = [sys.executable, "-m", "pytest", "-q", f"-n{workers}", "tests/gpu", "-k", "cuda_t"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    if subprocess.run(command, cwd=pathlib.Path(__file__).parents[1], env=environment).returncode:
        sys.exit("Some checks failed: see above.")


def with_gradient(function, inputs):
    return lambda: torch.autograd.grad(function(*inputs).sum(), inputs)


def milliseconds(job):
    """The median time from the call until the device has finished."""
    return 1e3 * median_seconds(lambda: (job(), torch.cuda.synchronize()), budget=0.25)


def replayed(job):
    """Capture `job` in a CUDA graph, and return the function that replays it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        job()
    return graph.replay


def launches(job):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        job()
        torch.cuda.synchronize()
    return sum(event.device_type.name == "CUDA" for event in profile.events())


def timings():
    clouds, _ = pcm.datasets.make_shapes(16, 2048, random_state=0)
    sigma = pcm.fisher.med_bandwidth(clouds, 0.8)
    x = torch.as_tensor(clouds).float()
    v = torch.randn(x.shape, generator=torch.Generator().manual_seed(0))
    inputs = [each.cuda().requires_grad_() for each in (v, x)]
    fisher, distances = pcm.fisher, pcm.distances
    calls = {
        "Listing 1": lambda v, x: listing_1(v, x, sigma),
        "squared_norm": lambda v, x: fisher.squared_norm(v, x, sigma),
        "  points": lambda v, x: fisher.squared_norm(v, x, sigma, quadrature="points"),
        "  float64": lambda v, x: fisher.squared_norm(v.double(), x.double(), sigma),
        "inner_product": lambda v, x: fisher.inner_product(v, x, x, sigma),
        "hellinger": lambda v, x: distances.hellinger(x + sigma * v, x, sigma),
        "dense Chamfer": lambda v, x: dense_chamfer(x + sigma * v, x),
        "chamfer": lambda v, x: distances.chamfer(x + sigma * v, x),
        "sliced_wasserstein": lambda v, x: distances.sliced_wasserstein(v, x, random_state=0),
    }
    print("16 x 2,048 points, value and gradients, in ms")
    print(f"{'':20}{'default':>10}{'in a graph':>12}{'launches':>10}{'no Triton':>11}")
    times = {}
    for name, function in calls.items():
        job = with_gradient(function, inputs)
        times[name], in_graph = milliseconds(job), milliseconds(replayed(job))
        with pcm.use_triton(False):
            plain = milliseconds(job)
        row = f"{times[name]:10.2f}{in_graph:12.2f}{launches(job):10}{plain:11.2f}"
        print(f"{name:20}{row}", flush=True)
    print(
        f"squared_norm: {times['Listing 1'] / times['squared_norm']:.1f}x Listing 1 (target: 20x)"
    )

    for n_points in (100_000, 1_000_000):
        v, x = torch.nn.functional.normalize(torch.randn(2, n_points, 3, device="cuda"), dim=2)
        large, width = [v.requires_grad_(), x.requires_grad_()], 1.3 / n_points**0.5
        norm = with_gradient(lambda v, x, width=width: fisher.squared_norm(v, x, width), large)
        print(
            f"1 x {n_points:,} on a sphere: squared_norm {milliseconds(norm):.1f} ms, "
            f"chamfer {milliseconds(with_gradient(distances.chamfer, large)):.1f} ms"
        )
    print(f"The regularizer adds {fcnet_overhead('cuda'):.0%} (target: at most 20%)")


if __name__ == "__main__":
    if not (torch.cuda.is_available() and importlib.util.find_spec("triton")):
        sys.exit("This needs a CUDA GPU and Triton: nothing was checked or measured.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    run_sections(checks, timings)
