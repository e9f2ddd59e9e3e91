"""A disk cache of compiled kernels. It builds on private names of Numba.

Numba's own ``cache=True`` has these problems:

- Processes that compile at the same time share an index file, which can end up pointing one
  signature at the code of another.
- It overlooks changes to code that is inlined from other files, so it loads outdated kernels.
- It raises an error if no folder is writable, or if a file is damaged.
- It prefers the package's folder, which then survives ``pip uninstall`` and hides a later
  editable install.

``tests/ops/test_jit.py`` fails if a new Numba no longer calls the classes below.
"""

import contextlib
import functools
import hashlib
import importlib
import inspect
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

from pointcloud_manifold._atomic import replacing

_IMPORT = re.compile(rb"^from (pointcloud_manifold\.ops\.[\w.]+) import", re.MULTILINE)


def enable_disk_cache(compiled: Any) -> Any:
    """Give a function from ``numba.njit`` the cache, if any folder is writable, and return it."""
    with contextlib.suppress(RuntimeError, OSError):
        compiled._cache = _Cache(inspect.unwrap(compiled))
    return compiled


class _Folders(caching.CompileResultCacheImpl):
    """Where the cache may be, in order of preference."""

    _locator_classes = (
        caching.UserProvidedCacheLocator,
        caching.UserWideCacheLocator,
        caching.InTreeCacheLocator,
    )


class _Cache(caching.FunctionCache):
    _impl_class = _Folders

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba names the folder after the source's path. Our file names hold a hash of the source
        # instead, so all installations share one folder, and a new environment compiles nothing.
        stem = Path(self.cache_path).with_name("pointcloud_manifold") / self._impl.filename_base
        stem.parent.mkdir(exist_ok=True)
        self._cache_file = _Files(stem, _source_hash(function.__module__))


@functools.cache
def _source_hash(module: str) -> bytes:
    """Hash Numba's version, a module's source, and all that it imports by name from ``ops``."""
    source = Path(inspect.getfile(importlib.import_module(module))).read_bytes()
    imported = (_source_hash(name.decode()) for name in _IMPORT.findall(source))
    return hashlib.sha256(b"".join([numba.__version__.encode(), source, *imported])).digest()


class _Files:
    """Stores a kernel in one file for each signature and processor, without an index.

    A file starts with a checksum of the rest. A damaged file counts as missing, so the kernel is
    compiled again and the file replaced.
    """

    def __init__(self, stem: Path, source_hash: bytes) -> None:
        self._stem, self._source_hash = stem, source_hash

    def _path(self, key: object) -> str:
        digest = hashlib.sha256(self._source_hash + repr(key).encode()).hexdigest()
        return f"{self._stem}.{digest[:24]}.nbc"

    def load(self, key: object) -> Any:
        with contextlib.suppress(OSError), open(self._path(key), "rb") as file:
            checksum, code = file.read(hashlib.sha256().digest_size), file.read()
            if checksum == hashlib.sha256(code).digest():
                return pickle.loads(code)
        return None

    def save(self, key: object, compiled: object) -> None:
        code = serialize.dumps(compiled)
        with contextlib.suppress(OSError), replacing(self._path(key)) as file:
            file.write(hashlib.sha256(code).digest() + code)
