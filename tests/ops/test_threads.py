import signal
import sys
import threading

import numpy as np
import pytest
import torch

from pointcloud_manifold.ops.runtime import threads

pytestmark = pytest.mark.usefixtures("_threads")


@pytest.fixture(params=["two threads", "two threads without OpenMP", "one thread"])
def _threads(request, monkeypatch):
    if request.param.endswith("without OpenMP"):
        monkeypatch.setattr(threads, "_openmp", lambda: None)
    before = torch.get_num_threads()
    torch.set_num_threads(1 if request.param == "one thread" else 2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("n_jobs", [0, 1, 5, 1000])
@pytest.mark.parametrize("seconds", [0.0, 1.0, 10.0])
def test_each_job_runs_once(n_jobs, seconds):
    seen = []
    threads.parallel_for(lambda start, stop: seen.extend(range(start, stop)), n_jobs, seconds)
    np.testing.assert_array_equal(sorted(seen), np.arange(n_jobs))


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("seconds", [1.0, 10.0])
def test_an_error_reaches_the_caller(error, seconds):
    def task(start, stop):
        if stop == 100:
            raise error

    with pytest.raises(error):
        threads.parallel_for(task, 100, seconds)


def test_long_work_comes_in_short_pieces_so_that_ctrl_c_can_stop_it():
    sizes = []
    threads.parallel_for(lambda start, stop: sizes.append(stop - start), 10_000, seconds=100.0)
    assert max(sizes) <= 10


@pytest.mark.skipif(sys.platform == "win32", reason="needs pthread_kill")
def test_ctrl_c_does_not_wait_for_a_long_job_and_starts_no_more():
    others, may_end, started, ended = set(threading.enumerate()), threading.Event(), [], []

    def task(start, stop):
        started.append(start)
        if start == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_end.wait(30)
        ended.append(start)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threads.parallel_for(task, 100, seconds=1000.0)
        assert not ended
    finally:
        signal.signal(signal.SIGINT, before)
        may_end.set()
    for thread in set(threading.enumerate()) - others:
        if not thread.daemon:  # OpenMP's threads are listed as daemons, and cannot be joined.
            thread.join(30)
            assert not thread.is_alive()
    assert len(started) <= 2
