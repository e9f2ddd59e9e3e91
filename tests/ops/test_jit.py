"""Compiling and caching kernels. Both build on Numba's private names: these show if they move."""

import importlib
import re
import sys
import tempfile

import numba
import numpy as np
import pytest

from pointcloud_manifold import ops
from pointcloud_manifold.ops.runtime import numba_cache
from pointcloud_manifold.ops.runtime.numba_helpers import KernelCompiler, inline
from pointcloud_manifold.ops.runtime.simd import zeros

SOURCES = {
    "sample": """
from pointcloud_manifold.ops.runtime.jit import jit
from pointcloud_manifold.ops.sample_direct import OFFSET

@jit()
def first(x):
    return x[0] + OFFSET
""",
    "sample_direct": "from pointcloud_manifold.ops.sample_indirect import OFFSET",
    "sample_indirect": "OFFSET = 0",
}


@pytest.fixture
def start(tmp_path, monkeypatch):
    """A function that imports a kernel as a new process would, from an installation's folder."""
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    installed = list(ops.__path__)

    def start(folder="package", **changed):
        (tmp_path / folder).mkdir(exist_ok=True)
        for name, source in (SOURCES | changed).items():
            (tmp_path / folder / f"{name}.py").write_text(source)
            sys.modules.pop(f"{ops.__name__}.{name}", None)
        monkeypatch.setattr(ops, "__path__", [*installed, str(tmp_path / folder)])
        numba_cache._source_hash.cache_clear()
        return importlib.import_module(f"{ops.__name__}.sample").first

    return start


def compilations(kernel, dtype=np.float64, expected=3):
    assert kernel(np.array([3, 4], dtype)) == expected
    return sum(kernel.stats.cache_misses.values())


def test_each_signature_has_its_own_file_and_there_is_no_index(start, tmp_path):
    assert compilations(start()) == compilations(start(), np.int32) == 1
    files = [(path.parent, path.suffix) for path in tmp_path.rglob("*.nb?")]
    assert files == [(tmp_path / "cache" / "pointcloud_manifold", ".nbc")] * 2
    assert compilations(start()) == compilations(start(), np.int32) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="the user's cache is elsewhere")
def test_installations_share_the_users_cache(start, tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user"))
    assert [compilations(start("one")), compilations(start("another"))] == [1, 0]
    assert len(list((tmp_path / "user").rglob("*.nbc"))) == 1


def test_a_change_two_imports_away_compiles_again(start):
    assert compilations(start()) == 1
    assert compilations(start(sample_indirect="OFFSET = 2"), expected=5) == 1
    assert compilations(start(sample_indirect="OFFSET = 2"), expected=5) == 0


def flip_a_bit(data, index):
    return data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(lambda data: b"", id="empty"),
        pytest.param(lambda data: data[: len(data) // 2], id="truncated"),
        pytest.param(lambda data: flip_a_bit(data, 3), id="a bit of the checksum"),
        pytest.param(lambda data: flip_a_bit(data, len(data) // 4), id="a bit of the code"),
    ],
)
def test_a_damaged_file_is_compiled_again_and_replaced(start, tmp_path, damage):
    assert compilations(start()) == 1
    (file,) = tmp_path.rglob("*.nbc")
    file.write_bytes(damage(file.read_bytes()))
    assert [compilations(start()), compilations(start())] == [1, 0]


@pytest.mark.parametrize(
    ("module", "name"),
    [(tempfile, "TemporaryFile"), (numba_cache, "replacing")],
    ids=["no folder passes Numba's probe", "the disk is full"],
)
def test_kernels_run_where_nothing_can_be_written(start, monkeypatch, module, name):
    def refuse(*args, **kwargs):
        raise OSError

    monkeypatch.setattr(module, name, refuse)
    assert compilations(start()) == compilations(start()) == 1


@inline
def _larger(a, b):
    return a if a > b else b


@inline
def _maxima(values, count):
    found = zeros((2, count), values.dtype)
    for i in range(count):
        found[1, i] = _larger(values[i], found[1, i - 1])
    return found


def test_helpers_are_compiled_into_each_kernel_for_its_own_types():
    # This is `jit` without the disk cache.
    compile_kernel = numba.njit(pipeline_class=KernelCompiler)
    running = compile_kernel(lambda x, count: _maxima(x, count))
    for dtype in (np.int32, np.float32):
        expected = np.array([[0, 0, 0], [2, 2, 3]], dtype)
        np.testing.assert_array_equal(running(np.array([2, 1, 3], dtype), 3), expected, strict=True)
    assert compile_kernel(lambda a, b: _larger(a, b))(1.5, 2) == 2
    for code in running.inspect_llvm().values():
        assert not re.search(r"^define.*(_larger|_maxima)", code, re.MULTILINE)
    with pytest.raises(MemoryError):
        running(np.zeros(1, np.float32), 2**57)
