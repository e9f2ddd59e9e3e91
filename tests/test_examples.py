"""Examples on a user's files. The build of the docs runs and checks them without arguments."""

import pathlib
import runpy
import sys

import matplotlib.pyplot as plt
import pytest

import pointcloud_manifold as pcm

SCRIPT = str(pathlib.Path(__file__).parents[1] / "examples" / "own_data.py")


@pytest.fixture
def run(tmp_path, monkeypatch):
    """A function that runs the example on `tmp_path`, and returns its names."""
    options = ["--points=32", "--steps=2", f"--output={tmp_path / 'picture.png'}"]
    monkeypatch.setattr(sys, "argv", [SCRIPT, str(tmp_path), *options])
    yield lambda: runpy.run_path(SCRIPT)
    plt.close("all")


@pytest.mark.parametrize("dim", [2, 3])
def test_own_data_draws_a_folder(run, tmp_path, dim):
    for kind in ("box", "cone"):
        (tmp_path / kind).mkdir()
        for name, n_points in [("few.csv", 20), ("many.ply", 50)]:
            cloud = pcm.datasets.make_shape(kind, n_points, random_state=0)
            pcm.datasets.write_cloud(tmp_path / kind / name, cloud[:, :dim])
    names = run()
    assert names["data"].class_names == ("box", "cone")
    assert (names["data"].points.shape, names["codes"].shape) == ((4, 32, dim), (4, 2))
    assert plt.imread(tmp_path / "picture.png").std() > 0.05


def test_own_data_names_a_bad_file(run, tmp_path, capsys):
    (tmp_path / "bad.ply").write_text("no cloud")
    with pytest.raises(SystemExit):
        run()
    assert "bad.ply" in capsys.readouterr().err
