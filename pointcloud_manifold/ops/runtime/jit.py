"""The decorators that compile kernels with Numba."""

from collections.abc import Callable
from typing import Any

import numba

from pointcloud_manifold.ops.runtime.numba_cache import enable_disk_cache


def jit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return ``numba.njit(**options)`` for kernels that release the GIL and are cached on disk.

    A kernel that is called from Python must not return a tuple of arrays, or Numba turns Ctrl-C
    into a SystemError.
    """
    return lambda function: enable_disk_cache(numba.njit(nogil=True, **options)(function))


#: Compiles a kernel that does not check for division by zero.
kernel = jit(error_model="numpy", no_cfunc_wrapper=True)
#: Compiles a helper function that is inlined into the kernels that call it.
inline = numba.njit(
    forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
)
