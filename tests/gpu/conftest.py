"""The tests here compare a GPU with the CPU's kernels, and skip without one.

Each is also rehearsed at a small size, by sending CPU tensors down the GPU's torch path. With
TRITON_INTERPRET=1, which tests/ops/test_triton.py sets in a subprocess, the Triton kernels run on
the CPU too.
"""

import contextlib
import os
from typing import NamedTuple

import pytest
import torch

from pointcloud_manifold.fisher import placement
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime import inputs as checks

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


class Target(NamedTuple):
    device: str
    triton: bool

    def size(self, on_gpu, in_rehearsal):
        return on_gpu if self.device == "cuda" else in_rehearsal

    @contextlib.contextmanager
    def selected(self):
        with pytest.MonkeyPatch.context() as patch, dispatch.use_triton(self.triton):
            patch.setattr(dispatch, "_faulty", faulty := set())
            if self.device == "cpu":
                patch.setattr(dispatch, "uses_numba", lambda tensor: False)
                patch.setattr(dispatch, "may_wait", lambda tensor: False)
                patch.setattr(dispatch, "uses_triton", lambda tensor: self.triton)
                for module in (checks, placement):
                    patch.setattr(module, "is_readable", lambda tensor: False)
            yield
            assert not faulty, "a Triton kernel failed its check, and torch stood in for it"

    def assert_like_cpu(self, function, *inputs, tolerance, order=1):
        """Compare the value and `order` derivatives, each relative to its largest entry."""
        with pytest.MonkeyPatch.context() as patch:  # The CPU's kernels, on the GPU's lattice.
            patch.setattr(dispatch, "may_wait", lambda tensor: False)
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


@pytest.fixture(params=["cuda_torch", "cuda_triton", "rehearsal_torch"])
def target(request):
    """Each path of the code that has Triton kernels."""
    return _target(request.param)


@pytest.fixture(params=["cuda_torch", "cuda_triton"])
def cuda_target(request):
    """Both paths, for what only a real GPU can show."""
    return _target(request.param)


@pytest.fixture(params=["cuda_torch", "rehearsal_torch"])
def torch_target(request):
    """The one path of the code that has none."""
    return _target(request.param)


@pytest.fixture(params=["interpreted_triton" if INTERPRETED else "cuda_triton"])
def triton_target(request):
    """The Triton kernels, on a GPU or in the interpreter."""
    return _target(request.param)


@pytest.fixture
def draw():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape, dtype=torch.float64: torch.randn(shape, dtype=dtype, generator=generator)
