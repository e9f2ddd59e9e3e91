import functools
import itertools

import numpy as np
import ot
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

from pointcloud_manifold.distances import (
    averaged_hausdorff,
    chamfer,
    earth_movers,
    hausdorff,
    hellinger,
)

DISTANCES = [
    hausdorff,
    *(
        functools.partial(distance, power=power)
        for distance in (averaged_hausdorff, earth_movers)
        for power in (1, 2, 3)
    ),
]


@pytest.mark.parametrize("power", [1, 2, 3.5])
def test_against_the_definitions(power, path):
    a, b, c = (np.random.default_rng(n).normal(size=(n, 3)) for n in (6, 9, 7))
    there, back = cdist(a, b).min(1), cdist(a, b).min(0)
    assert float(hausdorff(a, b)) == pytest.approx(max(there.max(), back.max()))
    averaged = np.mean(there**power) + np.mean(back**power)
    assert float(averaged_hausdorff(a, b, power=power)) ** power == pytest.approx(averaged)
    costs = cdist(a, c[:6]) ** power
    best = costs[np.arange(6), list(itertools.permutations(range(6)))].mean(1).min()
    assert float(earth_movers(a, c[:6], power=power)) ** power == pytest.approx(best)


def test_unequal_sizes_carry_equal_mass():
    a, b = (np.random.default_rng(n).normal(size=n) for n in (12, 9))
    value = earth_movers(a[:, None], b[:, None], power=1)
    assert float(value) == pytest.approx(wasserstein_distance(a, b))


def test_sizes_without_a_large_common_divisor():
    a, b = (np.random.default_rng(n).normal(size=(n, 3)) for n in (1000, 1024))
    plan = ot.emd([], [], costs := cdist(a, b) ** 2, numItermax=10**8)
    x = torch.tensor(a, requires_grad=True)
    value = earth_movers(x, b) ** 2
    assert value.item() == pytest.approx((plan * costs).sum(), rel=1e-12)
    np.testing.assert_allclose(torch.autograd.grad(value, x)[0], 2 * (a / 1000 - plan @ b))


def test_how_the_distances_relate():
    a, b = np.random.default_rng(0).normal(size=(2, 10, 12, 2))
    np.testing.assert_allclose(averaged_hausdorff(a, b) ** 2, chamfer(a, b))
    np.testing.assert_allclose(averaged_hausdorff(a, b, power=1e4), hausdorff(a, b), rtol=1e-3)
    np.testing.assert_allclose(earth_movers(a, a[:, ::-1] + [3, 4]), 5)
    assert (2 * torch.arccos(1 - hellinger(a, b, 0.5) ** 2) <= earth_movers(a, b) / 0.5).all()


@pytest.mark.parametrize("distance", DISTANCES)
def test_batches_broadcast_and_keep_their_dtype(distance):
    rng = np.random.default_rng(0)
    a, b = rng.random((2, 1, 4, 2), np.float32), rng.random((3, 6, 2), np.float32)
    value = distance(a, b)
    assert value.dtype == torch.float32
    np.testing.assert_allclose(value, [[distance(y, x[0]) for y in b] for x in a], rtol=1e-5)
    assert distance(a, b[:0]).shape == (2, 0)


@pytest.mark.parametrize("distance", DISTANCES)
def test_gradients_also_where_points_coincide(distance):
    rng = np.random.default_rng(0)
    a, b = (torch.tensor(rng.normal(size=(n, 2)), requires_grad=True) for n in (4, 6))
    assert torch.autograd.gradcheck(distance, (a, b))
    value = distance(a, a.detach().flip(0))
    assert value == 0
    assert not torch.autograd.grad(value, a)[0].any()


@pytest.mark.parametrize("scale", [2.0**-39, 2.0**38])
@pytest.mark.parametrize("distance", DISTANCES)
def test_float32_at_the_limits_of_units(distance, scale):
    a, b = torch.tensor(np.random.default_rng(0).normal(size=(2, 20, 3)), dtype=torch.float32)
    a, far = a.requires_grad_(), (scale * a.detach()).requires_grad_()
    value, scaled = distance(a, b), distance(far, scale * b)
    torch.testing.assert_close(scaled / scale, value)
    torch.testing.assert_close(torch.autograd.grad(scaled, far), torch.autograd.grad(value, a))


@pytest.mark.parametrize(
    ("distance", "sizes", "options", "message"),
    [
        (earth_movers, (10_001, 10_001), {}, "the limit is 10,000"),
        (earth_movers, (5, 10_001), {}, "10,001 points.*resample"),
        (earth_movers, (4, 4), {"power": 0.5}, "power must be at least 1"),
        (earth_movers, (4, 4), {"power": 100}, "power must be at most 8"),
        (averaged_hausdorff, (4, 4), {"power": np.inf}, "power must be"),
        (hausdorff, (0, 4), {}, "a is empty"),
    ],
)
def test_bad_input(distance, sizes, options, message):
    with pytest.raises(ValueError, match=message):
        distance(*(np.zeros((n, 2)) for n in sizes), **options)
