import numpy as np
import pytest
from scipy.spatial.distance import pdist

from pointcloud_manifold.datasets import (
    CloudSet,
    add_noise,
    augment,
    make_clustering_set,
    make_interpolation_set,
    normalize,
    thin,
)

CLOUDS = np.random.default_rng(0).exponential(size=(2, 3, 300, 3)) * [1, 2, 3]


@pytest.mark.parametrize("method", ["sphere", "diameter"])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-12, 0), (1e12, 0), (1, 5e6)])
def test_normalizing_matches_its_formula_in_any_units(method, scale, shift):
    result = normalize(CLOUDS * scale + shift, method)
    for where in np.ndindex(2, 3):
        centred = CLOUDS[where] - CLOUDS[where].mean(0)
        sizes = np.linalg.norm(centred, axis=1) if method == "sphere" else pdist(centred)
        np.testing.assert_allclose(result[where], centred / sizes.max(), atol=1e-9)


def test_radial_noise_has_normal_lengths_in_units_of_each_diagonal():
    clouds = np.tile([[0.0, 0, 0], [2, 3, 6]], (2, 20_000, 1)) * [[[1]], [[10]]]
    moves = (add_noise(clouds, 0.1, random_state=0) - clouds) / [[[0.7]], [[7]]]
    np.testing.assert_allclose(np.mean(moves**2, 1), 1 / 3, rtol=0.04)
    np.testing.assert_allclose(np.linalg.norm(moves, axis=2).mean(1), (2 / np.pi) ** 0.5, rtol=0.02)


def test_gaussian_noise_is_in_the_clouds_units():
    moves = add_noise(CLOUDS, 0.01, "gaussian", 0) - CLOUDS
    assert moves.std() == pytest.approx(0.01, rel=0.03)


def test_thinning_keeps_distinct_rows_in_order():
    kept = thin(np.tile(np.arange(50.0)[:, None], (2, 1, 1)), 20, 0)[..., 0]
    assert (np.diff(kept) > 0).all()
    assert not np.array_equal(*kept)


def test_a_set_turns_about_its_own_up_axis():
    clouds = CLOUDS[0]
    for given, up in [(clouds, 2), (CloudSet(clouds, up_axis=1), 1)]:
        turned = augment(given, random_state=0)
        np.testing.assert_array_equal(turned[..., up], clouds[..., up])
        np.testing.assert_allclose(pdist(turned[0]), pdist(clouds[0]))
        assert not np.allclose(turned, clouds)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, seed: normalize(x) + seed,
        lambda x, seed: add_noise(x, 0.1, random_state=seed),
        lambda x, seed: thin(x, 9, seed),
        lambda x, seed: augment(x, random_state=seed, scale=(0.8, 1.25), jitter=0.01),
    ],
)
def test_the_seed_decides_and_the_input_is_left_alone(function):
    clouds = CLOUDS.astype(np.float32)
    first, again, other = (function(clouds, seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert first.dtype == np.float32
    assert not np.array_equal(first, other)
    np.testing.assert_array_equal(clouds, CLOUDS.astype(np.float32))


def test_table_3():
    data = make_interpolation_set(16, sizes=(9, 0, 3), random_state=0)
    assert data.class_names == ("cylinder", "cone", "ellipsoid")
    assert [np.bincount(data[s].labels).tolist() for s in ("train", "test")] == [[3] * 3, [1] * 3]


@pytest.mark.parametrize(
    ("options", "spans"),
    [
        ({}, [(0.33, 3), (0.125, 0.33), (0.33, 3)]),
        ({"heights": ("short", "tall", "tall")}, [(0.125, 0.33), (3, 8), (3, 8)]),
    ],
)
def test_tables_4_and_5(options, spans):
    data = make_clustering_set(400, sizes=(18, 3, 3), random_state=0, **options)
    width, depth, height = np.ptp(data.points, axis=1).T
    low, high = np.array(spans)[data.labels].T
    # Samples fall a little short of a cone's tip and rim.
    assert ((0.85 * low < height / width) & (height / width < 1.1 * high)).all()
    assert 0.3 < min(depth / width) < 1 < max(depth / width) < 3.3


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: normalize(np.ones((2, 5, 3))), r"clouds\[0\] has no size"),
        (lambda: normalize(CLOUDS, "cube"), "method must be"),
        (lambda: add_noise(CLOUDS, -1), "level must be"),
        (lambda: thin(CLOUDS, 301), "at most the clouds' 300"),
        (lambda: augment(CLOUDS * np.nan), "finite"),
        (lambda: make_clustering_set(heights="tall"), "heights must name"),
        (lambda: make_interpolation_set(sizes=(0, 0, 0)), "sizes must be"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
