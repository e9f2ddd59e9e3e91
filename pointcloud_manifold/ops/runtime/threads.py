"""Run kernels that release the GIL on as many threads as torch uses.

On Linux they run on torch's own OpenMP threads, for two reasons. Those threads spin for some
milliseconds after every torch operation, so a second pool would compete with them for the cores.
And a torch operation inside a task stays on one thread there, whereas each thread of a second pool
would start a full set of OpenMP threads of its own. With a persistent pool on two cores, the metric
and Chamfer take 1.1 to 2.4 times as long. Numba's thread pools are no option either: they abort on
concurrent calls or after a fork, or reset torch's thread count.
"""

import contextvars
import ctypes
import functools
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch

from pointcloud_manifold._progress import progress
from pointcloud_manifold.ops.runtime import dispatch

#: Work shorter than this is not worth waking a thread for.
_MIN_SECONDS = 1e-4
#: Several pieces for each thread even out the threads' loads.
_MAX_PIECES_PER_THREAD = 8
#: A piece takes at most about this long, unless it is one job: Ctrl-C cannot stop one that runs.
_MAX_SECONDS = 0.1
#: Work longer than this reports its progress, and runs while the calling thread waits for Ctrl-C.
_LONG_SECONDS = 1.0

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_OMP_PAUSE_SOFT = 1


def parallel_for(task: Callable[[int, int], object], n_jobs: int, seconds: float) -> None:
    """Call ``task(start, stop)`` on ranges that together cover ``range(n_jobs)``.

    `seconds` is a rough guess of the serial time: short work stays on the calling thread. After
    Ctrl-C, a long job may still be running, and writing its outputs, when this raises.
    """
    openmp, all_threads = _openmp(), torch.get_num_threads()
    n_threads = max(1, min(all_threads, n_jobs, int(seconds / _MIN_SECONDS)))
    if n_threads == 1 and seconds < _MAX_SECONDS:
        task(0, n_jobs)
        return
    per_thread = min(_MAX_PIECES_PER_THREAD, 1 + int(seconds / n_threads / (5 * _MIN_SECONDS)))
    n_pieces = min(n_jobs, max(n_threads * per_thread, int(seconds / _MAX_SECONDS)))
    pieces, lock = iter(range(n_pieces)), threading.Lock()
    errors: list[BaseException] = []

    def next_piece() -> int | None:
        with lock:
            piece = None if errors else next(pieces, None)
            if piece is not None and seconds > _LONG_SECONDS:
                bar.reach(piece)
            return piece

    def work(_: object) -> None:
        try:
            while (piece := next_piece()) is not None:
                task(piece * n_jobs // n_pieces, (piece + 1) * n_jobs // n_pieces)
        except BaseException as error:  # An exception cannot pass through OpenMP's C frames.
            errors.append(error)

    def run_all() -> None:
        if n_threads == 1:
            work(None)
        elif openmp is not None:
            # Ask for all threads: OpenMP would end those that a smaller number leaves out.
            openmp.GOMP_parallel(_Callback(work), None, all_threads, 0)
        else:
            with ThreadPoolExecutor(n_threads - 1) as pool:
                pool.map(work, range(n_threads - 1))
                work(None)

    with progress("Computing", n_pieces) as bar:
        try:
            if seconds > _LONG_SECONDS and threading.current_thread() is threading.main_thread():
                _run_interruptibly(run_all)
            else:
                run_all()
        except BaseException as error:
            with lock:  # From here on, no piece is handed out and the bar is not drawn.
                errors.append(error)
    if errors:
        raise errors[0]


def _run_interruptibly(function: Callable[[], None]) -> None:
    """Call `function` on a new thread. Ctrl-C cannot interrupt a kernel, but it ends this wait."""
    runner = ThreadPoolExecutor(1)
    try:
        future = runner.submit(contextvars.copy_context().run, function)
        while not wait([future], _MAX_SECONDS).done:  # Windows cannot interrupt an endless wait.
            pass
    except BaseException:
        runner.shutdown(wait=False)  # The thread ends when `function` returns.
        raise
    runner.shutdown()
    future.result()


def for_each[Job](
    task: Callable[[Job], object], jobs: Sequence[Job], multiplications: float
) -> None:
    """Call ``task(job)`` for all `jobs` in parallel. The task may use torch, without gradients.

    `multiplications` is a rough count for all jobs together.
    """

    def run(start: int, stop: int) -> None:
        # torch's modes belong to a thread. These make all threads compute alike, and let them
        # write to tensors that the caller made in inference mode.
        with torch.inference_mode(), dispatch.no_autocast():
            for job in jobs[start:stop]:
                task(job)

    parallel_for(run, len(jobs), seconds=2e-11 * multiplications)


@functools.cache
def _openmp() -> Any:
    """Return the OpenMP library that torch has loaded, or None. The first call makes forks safe.

    A forked child inherits OpenMP's record of its threads but not the threads, and would wait for
    them forever in its first parallel operation. So the idle threads are ended before each fork.
    Both processes start the same number again when they need them.
    """
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    if library is None or not hasattr(library, "omp_pause_resource_all"):
        return None
    os.register_at_fork(before=lambda: library.omp_pause_resource_all(_OMP_PAUSE_SOFT))
    return library
