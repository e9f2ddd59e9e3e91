"""Run kernels that release the GIL on as many threads as torch uses.

They run on torch's own OpenMP team where there is one. Its workers spin for a while after every
torch operation, so a second pool would compete with them for the cores. Numba's pools are no
option either: they abort on concurrent calls or after a fork, or reset torch's thread count.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from pointcloud_manifold.ops.runtime import openmp

#: Work shorter than this is not worth waking a thread for.
_MIN_SECONDS = 1e-4
_MAX_PIECES_PER_THREAD = 8
#: Ctrl-C is heard between pieces, so long work has more of them.
_MAX_SECONDS = 0.1

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_run_on_team = openmp.find("GOMP_parallel")
_team_process = os.getpid()  # An old runtime leaves a forked child a team without threads.


def parallel_for(task: Callable[[int, int], object], n_jobs: int, seconds: float) -> None:
    """Call ``task(start, stop)`` on ranges that together cover ``range(n_jobs)``.

    `seconds` is a rough guess of the serial time: short work stays on the calling thread.
    """
    n_threads = max(1, min(torch.get_num_threads(), n_jobs, int(seconds / _MIN_SECONDS)))
    if n_threads == 1 and (seconds < _MAX_SECONDS or n_jobs < 2):
        task(0, n_jobs)
        return
    per_thread = min(_MAX_PIECES_PER_THREAD, 1 + int(seconds / n_threads / (5 * _MIN_SECONDS)))
    n_pieces = min(n_jobs, max(n_threads * per_thread, int(seconds / _MAX_SECONDS)))
    pieces, errors = iter(range(n_pieces)), []

    def work(_: object) -> None:
        try:
            for piece in pieces:
                task(piece * n_jobs // n_pieces, (piece + 1) * n_jobs // n_pieces)
        except BaseException as error:  # It cannot pass through OpenMP's C frames.
            errors.append(error)
            list(pieces)

    if n_threads == 1:
        work(None)
    elif _run_on_team is not None and os.getpid() == _team_process:
        # Always the whole team: OpenMP would end the threads that a smaller one leaves out.
        _run_on_team(_Callback(work), None, torch.get_num_threads(), 0)
    else:
        with ThreadPoolExecutor(n_threads - 1) as pool:
            pool.map(work, range(n_threads - 1))
            work(None)
    if errors:
        raise errors[0]
