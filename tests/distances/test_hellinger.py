import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

import pointcloud_manifold as pcm
from pointcloud_manifold.distances import hellinger
from tests.reference import even_sphere, make_cloud, spacing_of


def reference(a, b, sigma, spacing=0.3):
    """The definition, on an upright grid over the whole bounding box."""
    both = np.concatenate([a, b]) / sigma
    axes = [np.arange(x.min() - 8, x.max() + 8, spacing) for x in both.T]
    nodes = np.stack(np.meshgrid(*axes), -1).reshape(-1, len(axes))
    p, q = (np.exp(-cdist(nodes, x / sigma, "sqeuclidean") / 2).mean(1) for x in (a, b))
    volume = (spacing / np.sqrt(2 * np.pi)) ** len(axes)
    return np.sqrt(np.sum((np.sqrt(p) - np.sqrt(q)) ** 2) * volume / 2)


@pytest.mark.parametrize(
    ("dim", "rtol"), [(1, 5e-3), (2, 5e-3), (3, 5e-3), (5, 5e-3), (1, 1e-7), (2, 1e-7)]
)
def test_two_lone_points(dim, rtol):
    gaps = np.array([1e-7, 1e-3, 0.5, 2, 4, 6, 9, 100])
    b = 0.3 * gaps[:, None, None] * np.full(dim, dim**-0.5)
    expected = np.sqrt(-np.expm1(-(gaps**2) / 8))
    np.testing.assert_allclose(hellinger(np.zeros((1, dim)), b, 0.3, rtol=rtol), expected, rtol)


@pytest.mark.parametrize("k", [0.3, 1, 4])
@pytest.mark.parametrize(("dim", "rtol"), [(1, 5e-3), (2, 5e-3), (2, 1e-5)])
def test_it_meets_rtol_for_unequal_sizes_and_for_tiny_moves(dim, rtol, k):
    rng = np.random.default_rng(dim)
    a = make_cloud("random", 12, dim, rng)
    sigma = k * spacing_of(a)
    moved = [a + size * sigma * rng.normal(size=a.shape) for size in (1, 1e-2, 1e-7)]
    for b in (make_cloud("random", 17, dim, rng), a[1:], *moved):
        value = float(hellinger(a, b, sigma, rtol=rtol))
        assert value == pytest.approx(reference(a, b, sigma, 0.15), rel=rtol, abs=0)


@pytest.mark.parametrize("k", [0.5, 1.5])
def test_a_short_step_has_its_fisher_length(k):
    cloud = even_sphere(128)
    sigma = k * spacing_of(cloud)
    fields = np.stack([cloud, np.cross(cloud, [0, 0, 1])])
    steps = hellinger(cloud - 1e-5 * fields, cloud + 1e-5 * fields, sigma)
    lengths = 2e-5 * pcm.fisher.squared_norm(fields, cloud, sigma, rtol=1e-4).sqrt()
    np.testing.assert_allclose(8**0.5 * steps, lengths, rtol=5e-3)


def test_flat_clouds_in_four_dimensions_are_as_far_apart_as_in_two():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(7, 2)), rng.normal(size=(2, 4, 2))
    value = hellinger(np.pad(a, [(0, 0), (0, 2)]), np.pad(b, [(0, 0), (0, 0), (0, 2)]), 0.6)
    np.testing.assert_allclose(value, [reference(a, x, 0.6) for x in b], rtol=5e-3)


@pytest.mark.parametrize("dim", [2, 4])
def test_gradients(dim, path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3, dim)), rng.normal(size=(2, dim)), 0.8
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in values]
    rtol = 1e-7 if dim == 2 else 0.1
    assert torch.autograd.gradcheck(lambda *x: hellinger(*x, rtol=rtol), inputs, fast_mode=True)


def test_equal_densities_have_distance_zero_and_gradient_zero():
    a = torch.tensor(even_sphere(20), requires_grad=True)
    value = hellinger(a, a.detach(), 0.3)
    value.backward()
    assert value == 0
    assert not a.grad.any()
    assert hellinger(a, torch.cat([a, a.flip(0)]), 0.3) < 1e-14


def test_batches_dtype_offset_and_bandwidth_matrix():
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, 1, 5, 2)), rng.normal(size=(3, 8, 2))
    expected = np.array([[reference(x[0], y, 0.5) for y in b] for x in a])
    single = hellinger(a.astype(np.float32), b.astype(np.float32), 0.5)
    assert single.dtype == torch.float32
    np.testing.assert_allclose(single, expected, rtol=5e-3)
    shear = np.array([[2.0, 1.0], [0.0, 0.5]])
    sheared = hellinger(a @ shear + 1e7, b @ shear + 1e7, 0.25 * shear.T @ shear)
    np.testing.assert_allclose(sheared, expected, rtol=5e-3)
    assert hellinger(a, b[:0], 0.5).shape == (2, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": np.zeros((4, 3))}, "same D"),
        ({"a": np.full((4, 2), np.nan)}, "a must be finite"),
        ({"bandwidth": 0}, "bandwidth must be"),
        ({"rtol": 1e-12}, "rtol must be"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        hellinger(**{"a": np.zeros((4, 2)), "b": np.ones((5, 2)), "bandwidth": 1.0, **change})


@pytest.mark.parametrize("side", [0, 8])
def test_large_clouds_meet_rtol_with_stray_points_and_small_moves(side):
    rng = np.random.default_rng(0)
    a = (rng.uniform(0, side, (8, 128, 3)) * [1, 1, 0] + rng.uniform(0, 9, (8, 1, 3))).astype("f4")
    b = a.copy()
    b[:5, :3, 2] += np.linspace(3, 7, 5)[:, None]
    b[5:] += np.array([0.3, 1e-2, 1e-4])[:, None, None] * rng.normal(size=(3, 128, 3))
    expected = hellinger(a.astype("f8"), b.astype("f8"), 1.0, rtol=1e-4)
    np.testing.assert_allclose(hellinger(a, b, 1.0), expected, rtol=5e-3)
