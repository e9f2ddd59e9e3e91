"""The quick start on a user's file. The build of the docs runs and checks it without one."""

import pathlib
import runpy
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest

import pointcloud_manifold as pcm

SCRIPT = str(pathlib.Path(__file__).parents[1] / "examples" / "quick_start.py")


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(*arguments):
        picture = tmp_path / "picture.png"
        arguments = [*arguments, "--steps", 100, "--output", picture]
        monkeypatch.setattr(sys, "argv", [SCRIPT, *map(str, arguments)])
        runpy.run_path(SCRIPT, run_name="__main__")
        plt.close("all")
        return plt.imread(picture)

    return run


@pytest.mark.parametrize(
    ("dim", "labels"), [(2, {}), (3, {"labels": ["mug", "hat"] * 10, "meta": {}})]
)
def test_it_runs_on_a_file(run, tmp_path, dim, labels):
    clouds, _ = pcm.datasets.make_shapes(20, 64, random_state=0)
    np.savez(tmp_path / "clouds.npz", points=clouds[..., :dim] + 5e6, **labels)
    assert run(tmp_path / "clouds.npz").std() > 0.05


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        (np.ones((4, 3, 50)), "(4, 3, 50) means 3 points in 50 dimensions"),
        (np.full((4, 50, 3), np.nan), "cloud 0 of 'points' holds NaN"),
        (np.array([[1], [2, 3]], object), "'points': it holds Python objects"),
        (np.ones((4, 50, 3)), "cloud 0 are identical"),
    ],
)
def test_a_bad_file_is_named(run, tmp_path, capsys, clouds, message):
    np.savez(tmp_path / "bad.npz", points=clouds)
    with pytest.raises(SystemExit):
        run(tmp_path / "bad.npz")
    error = capsys.readouterr().err
    assert "bad.npz" in error
    assert message in error
