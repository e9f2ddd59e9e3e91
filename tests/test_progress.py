"""Progress bars, on a clock that advances by a fixed time whenever it is read."""

import itertools
import re
import threading

import pytest
import torch

import pointcloud_manifold as pcm
from pointcloud_manifold import _progress
from pointcloud_manifold._progress import progress


@pytest.fixture
def clock(monkeypatch):
    def advance_by(seconds):
        monkeypatch.setattr(_progress, "monotonic", itertools.count(0, seconds).__next__)

    return advance_by


def percentages(text):
    return [int(x) for x in re.findall(r"(\d+)%\|", text)]


def count_to(total, description="Counting"):
    with progress(description, total) as bar:
        for _ in range(total):
            bar.update()


def test_a_short_call_prints_nothing(clock, capsys):
    clock(0.1)
    count_to(20)
    assert capsys.readouterr() == ("", "")


def test_a_long_call_shows_its_time_left_and_clears_it(clock, capsys):
    clock(1.0)
    threads = threading.enumerate()
    count_to(10)
    out, err = capsys.readouterr()
    assert not out
    assert percentages(err) == list(range(30, 101, 10))
    assert re.match(r"\s*Counting:  30%\|.*\| 00:03 gone, 00:07 left", err)
    assert not err.split("\r")[-2].strip()
    assert threading.enumerate() == threads


def test_bars_can_be_turned_off_and_on_again(clock, capsys):
    clock(10.0)
    with pcm.progress_bars(False):
        count_to(2)
        assert not capsys.readouterr().err
        with pcm.progress_bars(True):
            count_to(2)
    assert percentages(capsys.readouterr().err) == [50, 100]


def test_an_inner_bar_moves_the_outer_one_through_its_item(clock, capsys):
    clock(10.0)
    with progress("Outer", 5) as bar:
        for _ in bar.each(["a", "bcde"], len):
            count_to(2, "Inner")
    err = capsys.readouterr().err
    assert percentages(err) == [10, 20, 20, 60, 100, 100]
    assert "Inner" not in err


def test_a_failed_call_leaves_no_bar_open(clock, capsys):
    clock(10.0)
    with pytest.raises(ZeroDivisionError), progress("Failing", 2) as bar:
        [1 / x for x in bar.each([1, 0])]
    capsys.readouterr()
    count_to(1)
    assert "Counting" in capsys.readouterr().err


def test_a_loop_with_a_bar_compiles_to_one_graph():
    def doubled(x):
        with progress("Doubling", 3) as bar:
            for _ in bar.each(range(3)):
                x = 2 * x
        return x

    assert torch.compile(doubled, backend="eager", fullgraph=True)(torch.ones(())) == 8
