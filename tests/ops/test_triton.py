"""What can be checked of the Triton kernels without a GPU."""

import os
import pathlib
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
import torch

from pointcloud_manifold.ops import lattice
from pointcloud_manifold.ops.lattice import _transfer, _transfer_torch
from pointcloud_manifold.ops.lattice._grid import Tiles
from pointcloud_manifold.ops.runtime import dispatch

ROOT = pathlib.Path(__file__).parents[2]
ON_CUDA = SimpleNamespace(device=torch.device("cuda"))


@pytest.fixture
def triton():
    return pytest.importorskip("triton")


def test_the_interpreted_kernels_give_what_the_cpu_gives(triton):
    # Triton decides whether to interpret as it is imported.
    # Training and many directions take long in it, and launch no kernel that the others do not.
    chosen = "(rehearsal_triton or interpreted_triton) and not (training_on_device or many)"
    options = ["-q", "-p", "no:cacheprovider", "-k", chosen]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, "tests/gpu"],
        cwd=ROOT,
        env={**os.environ, "TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout


class CompileInstead:
    """Stands in for a kernel, and compiles it for the H100 with the arguments of each launch."""

    def __init__(self, kernel):
        self.kernel, self.compiled = kernel, []

    def __getitem__(self, programs):
        return self.compile

    def compile(self, *args, **constants):
        import triton
        from triton.backends.compiler import GPUTarget
        from triton.runtime.jit import mangle_type

        values = dict(zip(self.kernel.arg_names, args, strict=False))
        # A launch turns integers that equal one into constants.
        constants |= {name: 1 for name, x in values.items() if isinstance(x, int) and x == 1}
        signature = {
            name: "constexpr" if name in constants else mangle_type(values[name])
            for name in self.kernel.arg_names
        }
        source = triton.compiler.ASTSource(self.kernel, signature, constants)
        self.compiled.append(triton.compile(source, target=GPUTarget("cuda", 90, 32)))


@pytest.mark.parametrize(
    ("dtype", "shape", "window", "order"),
    [(torch.float32, (2, 5, 3), 8, 1), (torch.float64, (1, 1, 2), 13, 0)],
)
def test_the_kernels_compile_for_sm_90(triton, monkeypatch, tmp_path, dtype, shape, window, order):
    from pointcloud_manifold.ops.lattice import _transfer_triton
    from pointcloud_manifold.ops.neighbors import _nearest_triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    scan = CompileInstead(_nearest_triton.scan_kernel)
    transfer = CompileInstead(_transfer_triton.transfer_kernel)
    monkeypatch.setattr(_nearest_triton, "scan_kernel", scan)
    monkeypatch.setattr(_transfer_triton, "transfer_kernel", transfer)
    clouds = torch.zeros(shape, dtype=dtype)
    tiles = Tiles.under(clouds, lattice.Grid(1.0, window), dtype)
    moments = clouds.new_zeros((len(tiles.start), shape[0], *[order + 1] * 3))
    _transfer_triton.gather(tiles, _transfer_triton.spread(tiles, moments), order + 1)
    _nearest_triton.scan(clouds, clouds)
    assert len(scan.compiled + transfer.compiled) == 3
    for kernel in scan.compiled + transfer.compiled:
        assert ".target sm_90" in kernel.asm["ptx"]
        assert kernel.asm["cubin"].startswith(b"\x7fELF")


def test_the_choice_holds_for_one_block_thread_and_device(triton):
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(dispatch.uses_triton(ON_CUDA)))
    with dispatch.use_triton(not dispatch.TRITON_BY_DEFAULT):
        thread.start()
        thread.join()
    assert elsewhere == [dispatch.TRITON_BY_DEFAULT]
    with dispatch.use_triton():
        with pytest.raises(ZeroDivisionError), dispatch.use_triton(False):
            1 / dispatch.uses_triton(ON_CUDA)
        assert dispatch.uses_triton(ON_CUDA)
        assert not dispatch.uses_triton(torch.zeros(1))
    assert dispatch.uses_triton(ON_CUDA) == dispatch.TRITON_BY_DEFAULT


def test_a_choice_that_cannot_be_met_is_refused(monkeypatch):
    monkeypatch.setattr(dispatch, "_has_triton", lambda: False)
    with pytest.raises(ImportError, match="pip install triton"), dispatch.use_triton():
        pass
    with pytest.raises(ValueError, match="enabled must be"), dispatch.use_triton("off"):
        pass


def test_deterministic_algorithms_avoid_atomic_sums(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert _transfer._implementation(ON_CUDA, SimpleNamespace(triton=True), 1) is _transfer_torch
