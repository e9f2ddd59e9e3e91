import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from pointcloud_manifold.learning import PointCloudAutoencoder

CLOUDS = np.random.default_rng(0).random((8, 16, 3))

FIRST_FIT = """
import logging, multiprocessing, os, pickle, random, signal, sys, threading, warnings
import numpy as np, torch
from pointcloud_manifold.learning import PointCloudAutoencoder
from pointcloud_manifold.nn import Augmentation, PointNetEncoder

def state():
    # Importing Lightning configures its own top loggers, which are not ours to restore.
    names = ["", "lightning.fabric.utilities.rank_zero", "lightning.pytorch.utilities.rank_zero"]
    return {
        "rng": pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        ),
        "logs": [(log.level, log.filters[:]) for log in map(logging.getLogger, names)],
        "environment": dict(os.environ),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "threads": threading.enumerate(),
        "warnings": warnings.filters[:],
        "signals": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "torch": (
            torch.get_default_dtype(),
            torch.get_num_threads(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
        ),
    }

dropping = torch.nn.Sequential(torch.nn.Dropout(), PointNetEncoder(2))
torch.use_deterministic_algorithms(True)
before = state()
clouds = np.random.default_rng(0).random((8, 16, 3))
model = PointCloudAutoencoder(n_steps=3, progress_bar=False).fit(clouds)
model.set_params(encoder=dropping, regularizer="euclidean", augmentation=Augmentation())
for precision in ("64-true", "bf16-mixed", "16-mixed"):
    model.set_params(validation_fraction=0.2, devices="auto", precision=precision).fit(clouds)
pickle.loads(pickle.dumps(model)).inverse_transform(model.transform(clouds))
changed = [name for name, value in state().items() if value != before[name]]
assert not changed, changed
assert "PointCloudAutoencoder" in model._repr_html_()
assert "geomstats" not in sys.modules

# Ctrl-C, from outside, in the middle of a long fit.
endless = PointCloudAutoencoder(n_steps=10**9, progress_bar=False)
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    print("fitting", flush=True)
    endless.fit(clouds)
except KeyboardInterrupt:
    assert not hasattr(endless, "encoder_")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGINT")
def test_a_first_fit_is_silent_and_leaves_no_trace_and_ctrl_c_stops_one(tmp_path):
    # Lightning would refuse this job's task count, and delete WORLD_SIZE when done.
    job = {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "train", "WORLD_SIZE": "1"}
    with subprocess.Popen(
        [sys.executable, "-c", FIRST_FIT],
        cwd=tmp_path,
        env=os.environ | job | {"PYTHONPATH": os.pathsep.join(sys.path)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as child:
        try:
            if (line := child.stdout.readline()) != "fitting\n":
                time.sleep(1)  # For the rest of a traceback.
                child.kill()
                pytest.fail(line + child.stdout.read())
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert (child.communicate(timeout=60)[0], child.returncode) == ("", 0)
        finally:
            child.kill()
    assert not list(tmp_path.iterdir())


def test_one_progress_bar_counts_all_steps(capsys):
    PointCloudAutoencoder(n_steps=7).fit(CLOUDS)
    bar = capsys.readouterr().err
    assert "7/7" in bar
    assert "loss=" in bar
    assert bar.count("\n") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_signals_reach_the_programs_own_handlers(steps, number):
    steps.before[1] = lambda _: signal.raise_signal(number)
    inherited = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            PointCloudAutoencoder(n_steps=5, progress_bar=False).fit(CLOUDS)
        assert signal.getsignal(number) == signal.default_int_handler
    finally:
        signal.signal(number, inherited)


def test_fits_outside_the_main_thread():
    model = PointCloudAutoencoder(n_steps=2, progress_bar=False)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(model.fit_transform, CLOUDS).result().shape == (8, 2)
