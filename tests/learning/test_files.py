"""What all saved files share: the checksum, and replacement in one step."""

import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from pointcloud_manifold._atomic import replacing
from pointcloud_manifold.learning.tensor_file import read_file, write_file
from tests.learning.models import ROOT, child_environment

KIND, KEY = "saved model", "pointcloud_manifold"
TENSORS = {"a": torch.arange(6.0).view(2, 3), "b": torch.tensor([7], dtype=torch.int32)}

PAUSED_SAVE = """
import sys
from pointcloud_manifold._atomic import replacing

with replacing(sys.argv[1]) as file:
    file.write(b"theirs")
    print(flush=True)
    input()
"""


def read(path, kind=KIND):
    with read_file(path, kind) as contents:
        return contents


def test_every_flipped_bit_is_noticed(tmp_path):
    path = tmp_path / "model"
    write_file(path, KIND, {"bandwidth": 0.09}, TENSORS)
    header, tensors = read(path)
    assert header["bandwidth"] == 0.09
    torch.testing.assert_close(tensors, TENSORS)
    content = path.read_bytes()
    for bit in range(8 * len(content)):
        damaged = bytearray(content)
        damaged[bit // 8] ^= 1 << bit % 8
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="model'"):
            read(path)


@pytest.mark.parametrize(("old", "new"), [(b': 3, \\"band', b': 1, \\"band'), (b"crc32", b"crc33")])
def test_a_damaged_file_does_not_pass_for_one_of_version_1(tmp_path, old, new):
    path = tmp_path / "model"
    write_file(path, KIND, {"bandwidth": 0.09}, TENSORS)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        read(path)


def test_the_tensors_of_version_1_are_still_checked(tmp_path):
    path = shutil.copy(ROOT / "tests/learning/segmenter_v1.safetensors", tmp_path / "model")
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        read(path, "saved PartSegmenter")


def test_a_newer_file_asks_for_an_upgrade(tmp_path):
    header = json.dumps({"kind": KIND, "version": 99})
    safetensors.torch.save_file(TENSORS, tmp_path / "model", {KEY: header})
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        read(tmp_path / "model")


def test_a_save_removes_the_drafts_of_killed_saves_and_spares_running_ones(tmp_path):
    path, pipes = tmp_path / "model", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", PAUSED_SAVE, path]
    with (
        subprocess.Popen(command, env=child_environment(), **pipes) as killed,
        subprocess.Popen(command, env=child_environment(), **pipes) as running,
    ):
        for child in (killed, running):
            child.stdout.readline()
        killed.kill()
        killed.wait()
        assert len(list(tmp_path.glob("*.partial"))) == 2
        with replacing(path) as file:
            file.write(b"ours")
        assert len(list(tmp_path.glob("*.partial"))) == 1
        running.communicate(b"\n")
    assert (running.returncode, path.read_bytes()) == (0, b"theirs")
    assert list(tmp_path.iterdir()) == [path]
