import json
import os
import subprocess
import sys

import numpy as np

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
