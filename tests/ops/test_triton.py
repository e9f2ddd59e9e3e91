"""What can be checked of the Triton kernels without a GPU."""

import os
import pathlib
import re
import subprocess
import sys
import threading
import warnings
from types import SimpleNamespace

import pytest
import torch

import pointcloud_manifold as pcm
from pointcloud_manifold.fisher.quadrature.lattice_rule import DEFAULT_RTOL, device_grid
from pointcloud_manifold.ops.runtime import dispatch

triton = pytest.importorskip("triton")

from pointcloud_manifold.ops.lattice import _triton  # noqa: E402
from pointcloud_manifold.ops.neighbors import _all_pairs_triton  # noqa: E402

ROOT = pathlib.Path(__file__).parents[2]
ON_CUDA = SimpleNamespace(
    is_cuda=True, untyped_storage=lambda: SimpleNamespace(device=torch.device("cuda"))
)


def test_the_interpreted_kernels_give_what_the_cpu_gives():
    # Triton decides whether to interpret as it is imported.
    options = ["-q", "-p", "no:cacheprovider", "tests/gpu/test_triton_kernels.py"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options],
        cwd=ROOT,
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


class CompileInstead:
    """Stands in for a kernel, and compiles it for a GPU with the arguments of each launch."""

    def __init__(self, kernel, capability, compiled):
        self.kernel, self.capability, self.compiled = kernel, capability, compiled

    def __getitem__(self, programs):
        return self.compile

    def compile(self, *args, **options):
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        values = dict(zip(self.kernel.params, args, strict=True))
        constants = {p.name: x for p, x in values.items() if p.is_constexpr or x is None}
        signature = {
            p.name: "constexpr" if p.name in constants else mangle_type(x)
            for p, x in values.items()
        }
        source = triton.compiler.ASTSource(self.kernel, signature, constants)
        self.compiled.append(
            triton.compile(source, GPUTarget("cuda", self.capability, 32), options)
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("capability", [80, 90])
def test_the_kernels_compile_without_spills(monkeypatch, tmp_path, capability, dtype):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compiled = []
    kernels = [(_triton, "list"), (_triton, "integrate"), (_all_pairs_triton, "pairs")]
    for module, name in kernels:
        stand_in = CompileInstead(getattr(module, f"{name}_kernel"), capability, compiled)
        monkeypatch.setattr(module, f"{name}_kernel", stand_in)
    clouds, vectors = torch.zeros(2, 5, 3).double(), torch.zeros(2, 1, 5, 3, dtype=dtype)
    _triton.integrate(clouds, vectors, device_grid(DEFAULT_RTOL, 3), False, True)
    _triton.integrate(clouds, vectors[..., :2], device_grid(DEFAULT_RTOL, 3), True, True)
    _all_pairs_triton.estimate(clouds, vectors, True)
    _all_pairs_triton.nearest(vectors[:, 0], vectors[:, 0])
    assert len(compiled) == 7
    for kernel in compiled:
        (tmp_path / "kernel.cubin").write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", tmp_path / "kernel.cubin"]
        usage = subprocess.check_output(command, text=True)
        assert re.search(r"STACK:(\d+)", usage)[1] == "0", f"{kernel.name} spills: {usage}"


@pytest.mark.parametrize("fault", ["differs", "stops after 64 points", "cannot compile"])
def test_a_faulty_kernel_is_reported_once_and_torch_stands_in(monkeypatch, use_torch_path, fault):
    def nearest(queries, targets):
        if fault == "cannot compile":
            raise RuntimeError("Failed to find C compiler")
        seen = targets[:, : 1 if fault == "differs" else 64]
        return (torch.cdist(queries.double(), seen.double()).argmin(2),)

    a, b = torch.rand(2, 3, 30, 3, generator=torch.Generator().manual_seed(0))
    expected = pcm.distances.chamfer(a, b)
    use_torch_path()
    monkeypatch.setattr(dispatch, "uses_triton", lambda tensor: True)
    monkeypatch.setattr(dispatch, "_faulty", set())
    monkeypatch.setattr(_all_pairs_triton, "nearest", nearest)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            torch.testing.assert_close(pcm.distances.chamfer(a, b), expected)
            pcm.fisher.squared_norm(a, b, 0.3, quadrature="points")
    assert ["takes the slower torch path" in str(x.message) for x in caught] == [True]


def test_triton_is_the_default_and_the_choice_holds_for_one_block_and_thread():
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(dispatch.uses_triton(ON_CUDA)))
    with pcm.use_triton(False):
        thread.start()
        thread.join()
        with pytest.raises(ZeroDivisionError), pcm.use_triton():
            1 / (not dispatch.uses_triton(ON_CUDA))
        assert not dispatch.uses_triton(ON_CUDA)
    assert elsewhere == [True]
    assert dispatch.uses_triton(ON_CUDA)
    assert not dispatch.uses_triton(torch.zeros(1))


def test_a_choice_that_cannot_be_met_is_refused(monkeypatch):
    monkeypatch.setattr(dispatch, "_has_triton", lambda: False)
    with pytest.raises(ImportError, match="pip install triton"), pcm.use_triton():
        pass
    with pytest.raises(ValueError, match="enabled must be"), pcm.use_triton("off"):
        pass


def test_deterministic_algorithms_avoid_atomic_sums(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not dispatch.uses_triton(ON_CUDA)
