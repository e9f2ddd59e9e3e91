"""Compile kernels with Numba, once for all processes.

Numba's ``cache=True`` falls short in four ways. Processes that compile at once share an index,
which can then name one signature's code for another. It overlooks changes to inlined code from
other files, so stale kernels outlive an upgrade. It raises if no folder is writable. And it prefers
the package's folder, which then outlives ``pip uninstall`` and hides a later editable install.
"""

import contextlib
import functools
import hashlib
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import caching, serialize

from pointcloud_manifold._atomic import replacing

_ROOT = Path(__file__).parents[3]
_IMPORT = re.compile(rb"^from (pointcloud_manifold\.ops\.[\w.]+) import", re.MULTILINE)


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return ``numba.njit(**options)`` for kernels that release the GIL and are kept on disk.

    One that Python calls must not return a tuple of arrays: Ctrl-C would become a SystemError.
    """

    def decorate(function: Callable[..., Any]) -> Any:
        compiled = numba.njit(nogil=True, **options)(function)
        with contextlib.suppress(RuntimeError):  # No folder is writable.
            compiled._cache = _Cache(function)
        return compiled

    return decorate


#: For a kernel whose divisions go unchecked, and for the functions that are inlined into one.
kernel = jit(error_model="numpy", no_cfunc_wrapper=True)
inline = numba.njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)


class _Folders(caching.CompileResultCacheImpl):
    _locator_classes = (
        caching.UserProvidedCacheLocator,
        caching.UserWideCacheLocator,
        caching.InTreeCacheLocator,
    )


class _Cache(caching.FunctionCache):
    _impl_class = _Folders

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Numba names the folder after the source's path. The stamp already identifies the source,
        # so all installations share one folder, and a new environment compiles nothing.
        stem = Path(self.cache_path).with_name("pointcloud_manifold") / self._impl.filename_base
        stem.parent.mkdir(exist_ok=True)
        self._cache_file = _Files(stem, _stamp(function.__module__))


@functools.cache
def _stamp(module: str) -> bytes:
    """Hash Numba's version, a module's source, and all that it imports by name from ``ops``."""
    path = _ROOT.joinpath(*module.split("."))
    source = (path / "__init__.py" if path.is_dir() else path.with_suffix(".py")).read_bytes()
    imported = (_stamp(name.decode()) for name in _IMPORT.findall(source))
    return hashlib.sha256(b"".join([numba.__version__.encode(), source, *imported])).digest()


class _Files:
    """A kernel's code, in one file for each signature and processor, and with no index."""

    def __init__(self, stem: Path, stamp: bytes) -> None:
        self._stem, self._stamp = stem, stamp

    def _path(self, key: object) -> str:
        digest = hashlib.sha256(self._stamp + repr(key).encode()).hexdigest()
        return f"{self._stem}.{digest[:24]}.nbc"

    def load(self, key: object) -> Any:
        with contextlib.suppress(OSError), open(self._path(key), "rb") as file:
            if file.read(len(self._stamp)) == self._stamp:
                return pickle.load(file)
        return None

    def save(self, key: object, code: object) -> None:
        with contextlib.suppress(OSError), replacing(self._path(key)) as file:
            file.write(self._stamp + serialize.dumps(code))
