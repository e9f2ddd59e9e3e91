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
@pytest.mark.parametrize("n", [5, 129, 160])
def test_costs_as_little_as_scipys(n, power):
    for name, (a, b) in pairs(n, np.random.default_rng(n)).items():
        assert_optimal(a, b, power, name)


@pytest.mark.parametrize("kernel", ["bid", "augment"])
def test_an_auction_that_converges_slowly_is_handed_to_pot(kernel, monkeypatch):
    monkeypatch.setattr(assignment, kernel, lambda *arguments: 1)  # One bidder always waits.
    for name, (a, b) in pairs(150, np.random.default_rng(0)).items():
        assert_optimal(a, b, 2, name)


@pytest.mark.parametrize("n", [20, 150])
@pytest.mark.parametrize("power", [2, 8])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_units_do_not_matter(n, power, scale):
    a, b = np.random.default_rng(0).normal(size=(2, n, 2))
    np.testing.assert_array_equal(assign(scale * a, scale * b, power), assign(a, b, power))


def test_points_at_all_scales():
    rng = np.random.default_rng(0)
    for trial in range(30):
        a, b = rng.normal(size=(2, 130, 3))
        assert_optimal(a * rng.lognormal(0, 6, (130, 1)), b.round(), (2, 3, 8)[trial % 3], trial)
