import importlib.util
import sys
import tempfile

import numba
import numpy as np
import pytest

from pointcloud_manifold.ops.runtime import jit

KERNEL = """
from pointcloud_manifold.ops.runtime.jit import jit

@jit()
def first(x):
    return x[0]
"""


@pytest.fixture
def ops(tmp_path, monkeypatch):
    """A folder that stands for ``ops``, with a kernel's module in it."""
    folder = tmp_path / "pointcloud_manifold" / "ops"
    folder.mkdir(parents=True)
    (folder / "sample.py").write_text(KERNEL)
    (folder / "runtime").mkdir()
    (folder / "runtime" / "jit.py").write_text("from pointcloud_manifold.ops.inlined import x")
    (folder / "inlined.py").write_text("x = 1")
    monkeypatch.setattr(jit, "_ROOT", tmp_path)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    yield folder
    jit._stamp.cache_clear()


@pytest.fixture
def start(ops, monkeypatch):
    """A function that gives the kernel as a new process would find it."""

    def start():
        jit._stamp.cache_clear()
        name = "pointcloud_manifold.ops.sample"
        spec = importlib.util.spec_from_file_location(name, ops / "sample.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, name, module)
        spec.loader.exec_module(module)
        return module.first

    return start


def compilations(kernel, dtype=np.float64):
    assert kernel(np.array([3, 4], dtype)) == 3
    return sum(kernel.stats.cache_misses.values())


def test_each_signature_has_its_own_file_outside_the_package_and_no_index(ops, start, tmp_path):
    assert compilations(start()) == compilations(start(), np.int32) == 1
    assert [path.suffix for path in tmp_path.rglob("*.nb?")] == [".nbc", ".nbc"]
    assert not list(ops.rglob("*.nb?"))
    assert compilations(start()) == compilations(start(), np.int32) == 0


def test_a_change_two_imports_away_compiles_again(ops, start):
    assert compilations(start()) == 1
    (ops / "inlined.py").write_text("x = 2")
    assert [compilations(start()), compilations(start())] == [1, 0]


def test_kernels_run_where_nothing_can_be_written(start, monkeypatch):
    def refuse(*args, **kwargs):
        raise PermissionError

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # Numba's probe of a folder.
    assert compilations(start()) == compilations(start()) == 1


def test_kernels_run_on_a_full_disk(start, monkeypatch):
    def refuse(path):
        raise OSError("No space left on device")

    monkeypatch.setattr(jit, "replacing", refuse)
    assert compilations(start()) == compilations(start()) == 1
