import signal
import subprocess
import sys
import time

import pytest

#: Each of the long calls would take from seconds to minutes.
CHILD = """
import signal
import numpy as np
from pointcloud_manifold.datasets import resample
from pointcloud_manifold.distances import chamfer, earth_movers, sliced_wasserstein

signal.signal(signal.SIGINT, signal.default_int_handler)
a, b = np.random.default_rng(0).random((2, 150_000, 32))
for call in [
    lambda n: chamfer(a[:n], b[:n]),
    lambda n: resample(a[:n], n - 1),
    lambda n: sliced_wasserstein(a[:n, :2], b[:n, :2], n),
    lambda n: earth_movers(a[: min(n, 6000)], b[: min(n, 6000)], power=1.5),
]:
    call(150)
    try:
        print("started", flush=True)
        call(len(a))
        print("finished", flush=True)
    except KeyboardInterrupt:
        print("stopped", flush=True)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_ctrl_c_stops_long_calls():
    lines = []
    with subprocess.Popen(
        [sys.executable, "-c", CHILD], stdout=subprocess.PIPE, text=True
    ) as child:
        try:
            for line in child.stdout:
                lines.append(line.strip())
                if lines[-1] == "started":
                    time.sleep(0.3)
                    child.send_signal(signal.SIGINT)
        finally:
            child.kill()
    assert lines == ["started", "stopped"] * 4
