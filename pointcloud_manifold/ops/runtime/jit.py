"""The decorators that compile with Numba: `kernel` for entry points, and `inline` for helpers.

Users wait for the compiler on their first call. It is quickest on plain loops: each new use of a
NumPy function compiles functions of Numba's own, for a tenth of a second or more. So kernels
allocate with `simd.zeros`. ``benchmarks/first_call.py`` times the wait.
"""

from collections.abc import Callable
from typing import Any

import numba

from pointcloud_manifold.ops.runtime.numba_cache import enable_disk_cache
from pointcloud_manifold.ops.runtime.numba_helpers import KernelCompiler, inline

__all__ = ["inline", "jit", "kernel"]


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return ``numba.njit(**options)`` for kernels that release the GIL and are cached on disk.

    They do not check for division by zero. A kernel that is called from Python must not return a
    tuple of arrays, or Numba turns Ctrl-C into a SystemError.
    """
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    decorate = numba.njit(pipeline_class=KernelCompiler, **options)
    return lambda function: enable_disk_cache(decorate(function))


#: Compiles a kernel that needs no further options.
kernel = jit()
