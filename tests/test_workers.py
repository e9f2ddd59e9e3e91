import json
import os
import subprocess
import sys

import numpy as np
import pytest

from tests import workload


def test_threads_forks_and_joblib_agree_and_a_second_process_compiles_nothing():
    expected = [workload.job(seed) for seed in workload.SEEDS]
    run = subprocess.run(
        [sys.executable, workload.__file__],
        env={**os.environ, "OMP_WAIT_POLICY": "passive"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    results = json.loads(run.stdout)
    assert results.pop("compiled") == []
    assert results.pop("n_threads") == 2
    assert len(results) == 6
    for worker, values in results.items():
        np.testing.assert_allclose(values, expected, rtol=1e-4, err_msg=worker)


#: A forkserver runs the top level of the script too, and then forks the workers from itself.
SCRIPT = """
import multiprocessing, os, sys
import torch

hooks, register = [], os.register_at_fork
def record(**hook):
    hooks.append(sys._getframe(1).f_globals["__name__"])
    register(**hook)
os.register_at_fork = record
from pointcloud_manifold.distances import chamfer
assert not [name for name in hooks if name.startswith("pointcloud_manifold")]

torch.set_num_threads(2)

def job(_):
    a, b = torch.arange(2 * 8 * 3000 * 3.0).sin().view(2, 8, 3000, 3)
    return chamfer(a, b).tolist(), torch.get_num_threads()

expected = job(0)
if __name__ == "__main__":
    for method in ("fork", "forkserver"):
        assert job(0) == expected
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map_async(job, range(2)).get(timeout=120) == [expected] * 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP hangs after a fork")
def test_import_adds_no_fork_hook_and_workers_do_not_hang_after_threaded_calls(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    subprocess.run([sys.executable, tmp_path / "script.py"], check=True, timeout=300)
