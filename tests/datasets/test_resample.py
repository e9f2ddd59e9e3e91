import numpy as np
import pytest
import torch
from scipy.spatial import KDTree

from pointcloud_manifold.datasets import load_folder, resample, resample_curve, write_cloud
from tests.reference import even_sphere, spacing_of


def circle(n_points):
    angles = 2 * np.pi * np.arange(n_points) / n_points
    return np.stack([np.cos(angles), np.sin(angles)], 1)


def gaps(cloud):
    return KDTree(cloud).query(cloud, k=2)[0][:, 1]


def scan(n_points, share=0.0, reach=1.0, dim=3):
    """Random points of the unit sphere, of which a share are strays in a box."""
    rng = np.random.default_rng(0)
    cloud = rng.normal(size=(n_points, dim))
    cloud /= np.linalg.norm(cloud, axis=1, keepdims=True)
    n_strays = round(share * n_points)
    cloud[:n_strays] = rng.uniform(-reach, reach, (n_strays, dim))
    return cloud


def is_stray(cloud, tolerance=1e-9):
    return np.abs(np.linalg.norm(cloud, axis=1) - 1) > tolerance


def test_fewer_points_are_an_even_subset_of_an_uneven_cloud():
    cloud = np.random.default_rng(0).uniform(size=(1600, 3)) ** 2 * [1, 1, 0]
    result = resample(cloud, 100, random_state=0)
    assert KDTree(cloud).query(result)[0].max() == 0
    assert KDTree(result).query(cloud)[0].max() <= gaps(result).min()


def test_a_thinly_scanned_half_is_not_taken_for_strays():
    cloud = scan(8000)
    cloud = cloud[(cloud[:, 2] > 0) | (np.arange(8000) % 10 == 0)]
    assert np.mean(resample(cloud, 300, random_state=0)[:, 2] < 0) > 0.4


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize(
    ("n_points", "share", "reach"), [(3000, 0.01, 1), (50_000, 0.01, 5), (20_000, 0.1, 2)]
)
def test_a_subset_keeps_the_share_of_strays_and_is_even(n_points, share, reach, dim):
    result = resample(scan(n_points, share, reach, dim), 512, random_state=0)
    assert is_stray(result).mean() == pytest.approx(share, rel=0.2, abs=0.008)
    spacings = gaps(result[~is_stray(result)])
    assert np.quantile(spacings, 0.01) > 0.6 * np.median(spacings)


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize(("share", "reach"), [(0.01, 5), (0.05, 2)])
def test_added_points_do_not_go_to_the_strays(share, reach, dim):
    result = resample(scan(1000, share, reach, dim), 2000, random_state=0)
    assert is_stray(result, 0.05).mean() <= share


def test_a_folder_keeps_the_share_of_strays(tmp_path):
    write_cloud(tmp_path / "scan.ply", scan(50_000, 0.01, 5))
    cloud = load_folder(tmp_path, 512, normalize=None, random_state=0).points[0]
    assert is_stray(cloud).mean() == pytest.approx(0.01, abs=0.005)


@pytest.mark.parametrize(("make", "n_points"), [(circle, 47), (circle, 700), (even_sphere, 1500)])
def test_more_points_lie_evenly_on_the_shape(make, n_points):
    cloud = make(40 if make is circle else 150)
    result = resample(cloud, n_points, random_state=0)
    np.testing.assert_array_equal(result[: len(cloud)], cloud)
    assert np.abs(np.linalg.norm(result, axis=1) - 1).max() < 0.15 * spacing_of(cloud)
    assert gaps(result).min() > 0.45 * spacing_of(make(n_points))
    assert KDTree(result).query(make(5000))[0].max() < 1.2 * spacing_of(make(n_points))


def test_parts_and_outliers_are_not_bridged():
    cloud = np.concatenate([circle(30), circle(30) + 5, [[20.0, 0.0]]])
    added = resample(cloud, 300, random_state=0)[len(cloud) :]
    assert KDTree(cloud[:-1]).query(added)[0].max() < 0.11


@pytest.mark.parametrize("function", [resample, resample_curve])
def test_ragged_clouds_with_repeats_come_back_distinct(function):
    rng = np.random.default_rng(0)
    clouds = [rng.integers(5, size=(n, 2)) for n in rng.integers(4, 80, size=20)]
    result = function([torch.tensor(clouds[0]), clouds[1].tolist(), *clouds[2:]], 21)
    assert result.shape == (20, 21, 2)
    assert min(gaps(cloud).min() for cloud in result) > 0
    assert function(np.stack([clouds[:1]] * 3), 9).shape == (3, 1, 9, 2)


def test_the_seed_decides():
    first, again, other = (resample(even_sphere(200), 20, seed) for seed in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.array_equal(first, other)


def test_curves_get_equal_steps():
    uneven = circle(4000)[np.arange(200) ** 2 // 10]
    np.testing.assert_allclose(resample_curve(uneven, 16), circle(16), atol=1e-3)
    corner = resample_curve([[0, 0], [0, 0], [2, 0], [2, 1]], 4, closed=False)
    np.testing.assert_allclose(corner, [[0, 0], [1, 0], [2, 0], [2, 1]])


def test_an_outline_that_doubles_back_gets_distinct_points():
    assert gaps(resample_curve([[0, 0], [1, 0]], 8)).min() > 0.1


@pytest.mark.parametrize(
    ("function", "clouds", "n_points", "message"),
    [
        (resample, circle(5), 0, "n_points must be"),
        (resample, [], 4, "clouds must have shape"),
        (resample, [circle(5), np.ones((3, 2))], 4, r"clouds\[1\] can be filled to only 1"),
        (resample, [[1.0], [1 + 2**-52]], 4, "filled to only 2"),
        (resample, [circle(5), even_sphere(6)], 4, r"clouds\[1\] has shape \(6, 3\)"),
        (resample, [circle(5), circle(6) * np.nan], 4, r"clouds\[1\] must be finite"),
        (resample_curve, np.ones((3, 2)), 4, "curves has length zero"),
        (resample_curve, np.tile(circle(5), (2, 1)), 8, "runs over itself"),
    ],
)
def test_bad_input(function, clouds, n_points, message):
    with pytest.raises(ValueError, match=message):
        function(clouds, n_points)


def test_small_clusters_and_outliers_are_not_bridged():
    cluster = np.random.default_rng(0).normal(size=(8, 2))
    far = np.array([100.0, 0.0])
    for cloud in (np.vstack([cluster, far]), np.vstack([cluster, cluster + far])):
        assert (np.abs(resample(cloud, 40, 0)[:, 0] - 50) > 45).all()
