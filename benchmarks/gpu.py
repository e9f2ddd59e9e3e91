"""All checks and benchmarks of a CUDA GPU, on the plain torch path and on Triton's.

    python benchmarks/gpu.py

It needs the project's test extras. The exit status is zero only if there is a GPU and every check
passes on both paths.
"""

import importlib.util
import pathlib
import subprocess
import sys

import torch
from chamfer import make_pairs
from common import listing_1, median_seconds
from regularizer import fcnet_overhead
from textbook import dense_chamfer

import pointcloud_manifold as pcm
from pointcloud_manifold.ops.runtime.dispatch import use_triton


def checks_pass():
    command = [sys.executable, "-m", "pytest", "-q", "tests/gpu", "-k", "cuda_"]
    return subprocess.run(command, cwd=pathlib.Path(__file__).parents[1]).returncode == 0


def seconds_with_gradient(function, arrays, device):
    """The time until the device has the value and its gradient in all the float32 inputs."""
    inputs = [torch.as_tensor(x).to(device, torch.float32).requires_grad_() for x in arrays]

    def run():
        torch.autograd.grad(function(*inputs).sum(), inputs)
        torch.get_device_module(device).synchronize()

    return median_seconds(run, budget=1.0)


def compare(title, ours, theirs, arrays, device):
    fast, slow = (seconds_with_gradient(f, arrays, device) for f in (ours, theirs))
    print(f"{title}: {1e3 * fast:.2f} ms against {1e3 * slow:.2f} ms, {slow / fast:.1f}x")


def measure(device, n_points=2048):
    clouds, _ = pcm.datasets.make_shapes(16, n_points, random_state=0)
    sigma = pcm.fisher.med_bandwidth(clouds, 0.8)
    v = torch.randn(clouds.shape, generator=torch.Generator().manual_seed(0))
    compare(
        f"The metric and Listing 1, 16 x {n_points:,} (target: 20x)",
        lambda v, cloud: pcm.fisher.squared_norm(v, cloud, sigma),
        lambda v, cloud: listing_1(v, cloud, sigma),
        (v, clouds),
        device,
    )
    pair = make_pairs(16, n_points)["close surfaces"]
    title = f"Chamfer and its dense form, 16 x {n_points:,}"
    compare(title, pcm.distances.chamfer, dense_chamfer, pair, device)
    for size in (8 * n_points, 50 * n_points, 500 * n_points):
        pair = make_pairs(1, size)["close surfaces"]
        seconds = seconds_with_gradient(pcm.distances.chamfer, pair, device)
        print(f"Chamfer, 1 x {size:,}: {1e3 * seconds:.2f} ms")
    print(f"The regularizer adds {fcnet_overhead(device):.0%} (target: at most 20%)")


def main():
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA GPU: nothing was checked or measured.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    passed, has_triton = checks_pass(), importlib.util.find_spec("triton") is not None
    for triton in (False, True)[: 1 + has_triton]:
        print("\nTriton" if triton else "\nPlain torch")
        with use_triton(triton):
            measure("cuda")
    if not passed:
        sys.exit("\nSome checks failed: see above.")
    if not has_triton:
        sys.exit("\nTriton is not installed: only the torch path was checked.")
    print("\nAll checks passed on both paths.")


if __name__ == "__main__":
    main()
