"""Every test here compares a GPU with the CPU's kernels, and skips without one.

Each is also rehearsed at a small size, by sending CPU tensors down the GPU's paths. The Triton
path is rehearsed when TRITON_INTERPRET=1, as tests/ops/test_triton.py sets it in a subprocess.
"""

import contextlib
import os
from typing import NamedTuple

import pytest
import torch

from pointcloud_manifold.ops.runtime import dispatch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class Target(NamedTuple):
    device: str
    triton: bool

    def size(self, on_gpu, in_rehearsal):
        return on_gpu if self.device == "cuda" else in_rehearsal

    @contextlib.contextmanager
    def selected(self):
        with pytest.MonkeyPatch.context() as patch, dispatch.use_triton(self.triton):
            if self.device == "cpu":
                patch.setattr(dispatch, "uses_numba", lambda tensor: False)
                patch.setattr(dispatch, "_TRITON_DEVICE", "cpu")
            yield

    def assert_like_cpu(self, function, *inputs, tolerance, order=1):
        """Compare the value and `order` derivatives, each relative to its largest entry."""
        expected = _derivatives(function, inputs, order)
        with self.selected():
            found = _derivatives(function, [x.to(self.device) for x in inputs], order)
        for ours, theirs in zip(found, expected, strict=True):
            assert ours.device.type == self.device
            limit = tolerance * float(theirs.abs().max())
            torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=limit)


def _derivatives(function, inputs, order):
    inputs = [x.detach().requires_grad_(order > 0) for x in inputs]
    latest = [function(*inputs)]
    results = latest.copy()
    for remaining in reversed(range(order)):
        total = sum(x.square().sum() for x in latest)
        latest = torch.autograd.grad(total, inputs, create_graph=remaining > 0)
        results += latest
    return [x.detach() for x in results]


def _target(name):
    place, kernels = name.split("_")
    if place == "cuda" and not torch.cuda.is_available():
        pytest.skip("no CUDA GPU")
    if kernels == "triton":
        pytest.importorskip("triton")
    return Target("cuda" if place == "cuda" else "cpu", kernels == "triton")


@pytest.fixture(
    params=["rehearsal_triton"] if INTERPRETED else ["cuda_torch", "cuda_triton", "rehearsal_torch"]
)
def target(request, monkeypatch):
    """Each path of the code that has Triton kernels."""
    if INTERPRETED:  # The interpreter's time goes by programs, not by lanes.
        monkeypatch.setattr("pointcloud_manifold.ops.lattice._transfer_triton._LANES", 2**14)
        monkeypatch.setattr("pointcloud_manifold.ops.lattice._transfer_triton._MAX_NODES", 2**10)
    return _target(request.param)


@pytest.fixture(params=["cuda_torch", "rehearsal_torch"])
def torch_target(request):
    """The one path of the code that has none."""
    return _target(request.param)


@pytest.fixture(params=["interpreted_triton" if INTERPRETED else "cuda_triton"])
def triton_target(request):
    """The Triton kernels, in blocks of their real sizes."""
    return _target(request.param)


@pytest.fixture
def draw():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float64: torch.randn(shape, dtype=dtype, generator=generator)
