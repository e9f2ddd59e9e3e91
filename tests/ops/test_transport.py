import math

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from pointcloud_manifold.ops.transport import exact as module
from pointcloud_manifold.ops.transport.exact import transport
from tests.ops.hard_pairs import pairs


def assert_optimal(a, b, power, name=""):
    (rows, columns, masses), costs = transport(a, b, power), cdist(a, b) ** power
    assert masses.min() >= 0, name
    np.testing.assert_allclose(np.bincount(rows, masses), np.full(len(a), 1 / len(a)))
    np.testing.assert_allclose(np.bincount(columns, masses), np.full(len(b), 1 / len(b)))
    repeated = np.tile(costs, [math.lcm(*costs.shape) // size for size in costs.shape])
    least = repeated[linear_sum_assignment(repeated)].mean()
    assert masses @ costs[rows, columns] == pytest.approx(least, rel=1e-12, abs=0), name


@pytest.mark.parametrize("power", [1, 2, 3.5, 8])
@pytest.mark.parametrize(("n", "m"), [(1, 1), (1, 9), (11, 12), (60, 40), (30, 90)])
def test_costs_as_little_as_an_assignment_of_repeated_points(n, m, power):
    for name, (a, b) in pairs(max(n, m, 4), np.random.default_rng(n)).items():
        assert_optimal(a[-n:], b[:m], power, name)


@pytest.mark.parametrize("power", [2, 8])
@pytest.mark.parametrize("noise", [0, 1e-12, 1e-7, 1e-2])
def test_tiny_costs_beside_large_ones(noise, power):
    rng = np.random.default_rng(0)
    centres = np.tile(rng.normal(size=(20, 3)), (5, 1))
    assert_optimal(*np.split(centres + noise * rng.normal(size=(100, 3)), [60]), power)


def test_a_cap_that_proves_too_low_is_raised(monkeypatch):
    rounded, caps = module._rounded, []

    def too_low_at_first(costs, cap):
        caps.append(cap)
        return rounded(costs, 1e-6 if cap == np.inf else cap)

    monkeypatch.setattr(module, "_rounded", too_low_at_first)
    assert_optimal(*np.split(np.random.default_rng(0).normal(size=(50, 2)), [20]), 2)
    assert caps[2] > caps[1]
