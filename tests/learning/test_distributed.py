import socket
import subprocess
import sys

import pandas as pd
import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pointcloud_manifold.learning import (
    PointCloudAutoencoder,
    WassersteinEmbedding,
)
from tests.learning import two_ranks
from tests.learning.models import (
    CLOUDS,
    LABELS,
    ROOT,
    Steps,
    assert_same_model,
    busy,
    busy_embedding,
    child_environment,
    interrupt,
    own_networks,
    small,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
load = PointCloudAutoencoder.load


def run_on_loopback(*arguments, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    network = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(
        [sys.executable, *(str(word).replace("{port}", port) for word in arguments)],
        env=child_environment(**network, OMP_NUM_THREADS="1"),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr
    return run


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The results of the script, which goes on from a run of one process among other things."""
    folder = tmp_path_factory.mktemp("ranks")
    steps = Steps()
    steps.before[4] = interrupt
    with register_optimizer_step_pre_hook(steps), pytest.raises(KeyboardInterrupt):
        busy(**two_ranks.JOINED, checkpoint_dir=folder / "begun").fit(CLOUDS)
    assert (folder / "begun" / "checkpoint.safetensors").exists()
    run = run_on_loopback(two_ranks.__file__, folder, folder=folder)
    # With a user's modules, torch's DDP says so once if it finds no unused weights.
    said = [line for line in run.stderr.splitlines() if "find_unused_parameters" not in line]
    assert (run.stdout, said) == ("", [])
    return folder


def test_two_ranks_end_with_the_weights_of_one_process_on_the_joined_batch(folder):
    expected = busy(**two_ranks.JOINED).fit(CLOUDS)
    for name in ("joined0", "joined1", "resumed0", "resumed1", "alone0"):
        assert_same_model(load(folder / name), expected, tolerance=1e-7)


@pytest.mark.parametrize("name", ["supervised", "self-supervised"])
def test_two_ranks_embed_as_one_process_does(folder, name):
    expected = busy_embedding(supervised=name == "supervised").fit(CLOUDS, LABELS)
    for rank in (0, 1):
        assert_same_model(WassersteinEmbedding.load(folder / f"{name}{rank}"), expected, 1e-6)


def test_two_ranks_restart_stop_and_log_as_one_process_does(folder, tmp_path):
    expected = two_ranks.watched(tmp_path).fit(CLOUDS)
    assert len(expected.loss_curve_) == 2
    for rank in (0, 1):
        assert_same_model(load(folder / f"watched{rank}"), expected, tolerance=1e-7)
    logs = (next(x.rglob("metrics.csv")) for x in (folder, tmp_path))
    pd.testing.assert_frame_equal(*map(pd.read_csv, logs))


def test_unseeded_ranks_with_batch_norm_and_dropout_end_with_one_model(folder):
    networks = own_networks()
    networks["decoder"].unused = torch.nn.Parameter(torch.ones(1))
    assert_same_model(load(folder / "own0", **networks), load(folder / "own1", **networks))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("refused", "checkpoint of another run"),
        ("diverged", "training diverged"),
        ("unequal", "rank 1 differs from rank 0: clouds"),
    ],
)
def test_all_ranks_stop_with_the_cause(folder, name, message):
    assert all(message in (folder / f"{name}{rank}").read_text() for rank in (0, 1))


def test_the_example_under_torchrun(tmp_path):
    run = run_on_loopback(
        *("-m", "torch.distributed.run", "--nproc-per-node=2"),
        *("--master-addr=127.0.0.1", "--master-port={port}"),
        ROOT / "examples" / "train_distributed.py",
        *("--accelerator=cpu", "--epochs=2", "--points=32", "--clouds=40"),
        folder=tmp_path,
    )
    assert run.stdout.count("Wrote") == 1
    model = load(tmp_path / "distributed_run" / "model.safetensors")
    assert model.validation_steps_.tolist() == [2, 4]


def test_a_notebook_is_told_to_use_a_script(monkeypatch):
    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
    with pytest.raises(ValueError, match=r"devices=2 .* need a script.*notebook"):
        small(devices=2).fit(CLOUDS)


def test_each_rank_needs_a_cloud_of_each_batch(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(ValueError, match=r"batch_size .* at least the 6 ranks.*of 4"):
        small(devices=3, num_nodes=2).fit(CLOUDS)
