"""Reach the OpenMP runtime that torch has loaded, without importing torch."""

import os
import sys
from typing import Any

_SOFT_PAUSE = 1


def find(name: str) -> Any:
    """Return the runtime's C function `name`, or None if torch is not loaded or lacks it."""
    import ctypes

    core = sys.modules.get("torch._C")
    return None if core is None else getattr(ctypes.CDLL(core.__file__), name, None)


def survive_forks() -> None:
    """Dismiss the idle team before each fork; both processes start a new one when they need it.

    A child of GNU OpenMP would else wait forever for threads that it did not inherit. The number
    of threads is kept.
    """
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_dismiss_team)


def _dismiss_team() -> None:
    if pause := find("omp_pause_resource_all"):
        pause(_SOFT_PAUSE)
