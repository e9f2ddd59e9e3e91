import functools

import numpy as np
import pytest
import torch

from pointcloud_manifold import distances
from tests.datasets.arrays import ARRAY_KINDS


def pairwise(a, b):
    a, b = (x[None] if hasattr(x, "shape") else [x] for x in (a, b))
    return distances.pairwise_sliced_wasserstein(a, b, 12)[0, 0]


#: Each distance, and the power of length that it has.
DISTANCES = {
    "chamfer": (distances.chamfer, 2),
    "hausdorff": (distances.hausdorff, 1),
    "averaged_hausdorff": (distances.averaged_hausdorff, 1),
    "earth_movers": (distances.earth_movers, 1),
    "sliced_wasserstein": (functools.partial(distances.sliced_wasserstein, n_projections=12), 1),
    "pairwise_sliced_wasserstein": (pairwise, 1),
}
each_distance = pytest.mark.parametrize(("distance", "degree"), DISTANCES.values(), ids=DISTANCES)


def clouds(dim, seed=0):
    a, b = np.random.default_rng(seed).integers(1, 60, size=(2, 140, dim)).astype(float)
    return {
        "ordinary": (a, b),
        "unequal": (a[:35], b[:20]),
        "single points": (a[:1], b[:1]),
        "one against many": (a[:1], b),
        "repeated": (a[np.arange(140) % 3], b[np.arange(140) % 7]),
        "collinear": (a[:, :1] * np.ones(dim), b[:, :1] * np.ones(dim)),
    }


@each_distance
@pytest.mark.parametrize("dim", [1, 3, 5])
def test_order_place_and_units_do_not_matter(distance, degree, dim):
    rng = np.random.default_rng(dim)
    rotation = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    for name, (a, b) in clouds(dim).items():
        expected = pytest.approx(float(distance(a, b)), rel=1e-12)
        assert float(distance(rng.permutation(b), rng.permutation(a))) == expected, name
        assert float(distance(np.r_[a, a], b)) == expected, name
        assert float(distance(a - 2.0**30, b - 2.0**30)) == expected, name
        for unit in 2.0**-39, 2.0**33:
            assert float(distance(unit * a, unit * b)) / unit**degree == expected, name
        if distance is not pairwise and not isinstance(distance, functools.partial):
            assert float(distance(a @ rotation, b @ rotation)) == expected, name
        a = torch.tensor(a, requires_grad=True)
        assert torch.autograd.grad(distance(a, b), a)[0].isfinite().all(), name
        assert distance(a, a.detach().flip(0)) == 0, name


@each_distance
def test_every_kind_of_array_gives_the_same(distance, degree):
    a, b = clouds(3)["unequal"]
    expected, before = float(distance(a, b)), a.copy()
    for name, convert in ARRAY_KINDS.items():
        assert distance(convert(a), convert(b)).item() == pytest.approx(expected, rel=1e-5), name
    np.testing.assert_array_equal(a, before)


@each_distance
@pytest.mark.parametrize(
    ("b", "message"),
    [
        (np.full((4, 3), np.inf), "b must be finite, got infinity"),
        (np.full((4, 3), np.nan), "b must be finite, got NaN"),
        (np.ones((0, 3)), "b is empty"),
        (np.ones((4, 2)), "a and b must have shapes"),
        (np.ones((4, 3), complex), "b must be real"),
        ([[1, 2, 3], [4, 5]], "b must be a rectangular array"),
    ],
)
def test_bad_clouds_are_named(distance, degree, b, message):
    with pytest.raises(ValueError, match=message):
        distance(np.ones((4, 3)), b)


@each_distance
@pytest.mark.parametrize(("unit", "origin"), [(1e-6, 0), (1e3, 0), (1, 5_400_000)])
def test_micrometres_millimetres_and_maps_in_single_precision(distance, degree, unit, origin):
    a, b = clouds(3)["unequal"]
    found = distance(*(np.float32(x * unit + origin) for x in (a, b)))
    assert float(found) / unit**degree == pytest.approx(float(distance(a, b)), rel=1e-5)
