import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from pointcloud_manifold.ops.transport import assignment
from pointcloud_manifold.ops.transport.assignment import assign
from tests.ops.hard_pairs import pairs


def assert_optimal(a, b, power, name):
    rows, costs = assign(a, b, power), cdist(a, b) ** power
    assert sorted(rows) == list(range(len(a))), name
    least = costs[linear_sum_assignment(costs)].sum()
    assert costs[np.arange(len(a)), rows].sum() == pytest.approx(least, rel=1e-12, abs=0), name


@pytest.mark.parametrize("power", [1, 2, 3.5, 8])
@pytest.mark.parametrize("n", [5, 16, 33, 150])
def test_costs_as_little_as_scipys(n, power, monkeypatch):
    monkeypatch.setattr(assignment, "_FEW_POINTS", 0)
    for name, (a, b) in pairs(n, np.random.default_rng(n)).items():
        assert_optimal(a, b, power, name)


@pytest.mark.parametrize("last_step", [np.inf, 1.0, 1e-14])
def test_is_exact_wherever_the_auction_stops(last_step, monkeypatch):
    monkeypatch.setattr(assignment, "_LAST_STEP", last_step)
    for name, (a, b) in pairs(150, np.random.default_rng(0)).items():
        if name != "one point":
            assert_optimal(a, b, 2, name)


@pytest.mark.parametrize("kernel", ["bid", "augment"])
def test_work_that_drags_on_is_handed_over(kernel, monkeypatch):
    monkeypatch.setattr(assignment, kernel, lambda *arguments: 1)
    for name, (a, b) in pairs(150, np.random.default_rng(0)).items():
        assert_optimal(a, b, 2, name)


@pytest.mark.parametrize("n", [20, 150])
@pytest.mark.parametrize("scale", [2.0**-1000, 2.0**1021])
def test_any_units(n, scale):
    a, b = np.random.default_rng(0).normal(size=(2, n, 2))
    np.testing.assert_array_equal(assign(scale * a, scale * b), assign(a, b))


def test_points_at_all_scales_start_no_price_war(monkeypatch):
    monkeypatch.setattr(assignment, "_FEW_POINTS", 0)
    bid, rng = assignment.bid, np.random.default_rng(0)

    def within_one_call(*arguments):
        assert bid(*arguments) == 0
        return 0

    monkeypatch.setattr(assignment, "bid", within_one_call)
    for trial in range(100):
        a, b = rng.normal(size=(2, 60, 3))
        assert_optimal(a * rng.lognormal(0, 6, (60, 1)), b.round(), (2, 3, 8)[trial % 3], trial)
