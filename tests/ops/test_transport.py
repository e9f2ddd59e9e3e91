import math

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist

from pointcloud_manifold.ops.transport.exact import transport
from tests.ops.hard_pairs import pairs


def assert_optimal(a, b, power, name=""):
    (rows, columns, masses), costs = transport(a, b, power), cdist(a, b) ** power
    assert masses.min() > 0, name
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


def test_a_long_chain_of_cheap_moves_beats_one_costly_move():
    step = np.array([1.0, 0.0])
    a = np.arange(400)[:, None] * step
    assert_optimal(a, a[::2] + 3 * step, 2)
    assert_optimal(a, a + step, 1.5)


def test_gives_a_plan_where_pot_would_stop_at_its_default_iteration_limit():
    a, b = np.random.default_rng(0).random((2, 2500, 1))
    plans = transport(a * [1, 0], b[1:] * [1, 0]), transport(a, b[1:])
    found, expected = (masses @ (a[rows] - b[1:][columns]) ** 2 for rows, columns, masses in plans)
    assert found == pytest.approx(expected, rel=1e-9)
