import numpy as np
import pytest
import torch

from pointcloud_manifold.fisher import med, med_bandwidth


def dense_med(cloud):
    distances = np.linalg.norm(cloud[:, None] - cloud, axis=-1)
    np.fill_diagonal(distances, np.inf)
    return np.median(distances.min(axis=1))


def test_med_averages_the_two_middle_distances():
    assert med([[0.0], [1.0], [4.0], [9.0]]) == 2.0  # The distances are 1, 1, 3 and 5.


@pytest.mark.parametrize("dim", [1, 2, 3, 6])
def test_med_matches_all_pairs_for_each_cloud(dim):
    clouds = np.random.default_rng(dim).normal(size=(2, 3, 40, dim))
    np.testing.assert_allclose(med(clouds), [[dense_med(c) for c in row] for row in clouds])


def test_med_ignores_repeated_points():
    rng = np.random.default_rng(0)
    cloud = rng.normal(size=(20, 3))
    padded = rng.permutation(np.concatenate([cloud, cloud[rng.integers(5, size=500)]]))
    assert med(padded) == med(cloud)
    assert med([[0.0], [-0.0], [0.0], [3.0]]) == 3.0


def test_med_of_a_large_padded_grid():
    grid = np.stack(np.mgrid[:50, :50, :40], axis=-1).reshape(-1, 3) * 0.25
    assert med(np.concatenate([grid, np.zeros_like(grid)])) == 0.25


def test_med_follows_the_dtype_and_has_no_gradient():
    result = med(torch.eye(3, dtype=torch.float32, requires_grad=True))
    assert (result.dtype, result.shape, result.requires_grad) == (torch.float32, (), False)
    assert med(np.zeros((0, 5, 3))).shape == (0,)


def test_med_names_the_degenerate_cloud():
    clouds = np.random.default_rng(0).normal(size=(2, 3, 5, 3))
    clouds[1, 2] = 7.0
    with pytest.raises(ValueError, match=r"cloud\[1, 2\] has 5 points, all identical"):
        med(clouds)
    with pytest.raises(ValueError, match="clouds has a single point"):
        med_bandwidth([[1.0, 2.0]])


def test_med_bandwidth_scales_the_mean():
    clouds = [[[0.0], [1.0]], [[0.0], [3.0]]]
    assert med_bandwidth(clouds) == 1.0
    assert med_bandwidth(clouds, k=2) == 4.0
    with pytest.raises(ValueError, match="k must be a positive"):
        med_bandwidth(clouds, k=0)
    with pytest.raises(ValueError, match="clouds is empty"):
        med_bandwidth(np.zeros((0, 5, 3)))


@pytest.mark.parametrize("dim", [1, 2, 3])
@pytest.mark.parametrize(("n_points", "n_twinned", "copies"), [(2, 2, 1), (30, 1, 1), (30, 30, 20)])
def test_med_counts_twins_of_rounding_once(dim, n_points, n_twinned, copies):
    rng = np.random.default_rng(dim)
    cloud = np.float32(
        rng.permutation(n_points)[:, None] / 3 + rng.uniform(0, 0.1, (n_points, dim))
    )
    twins = cloud[:n_twinned].repeat(copies, 0)
    twins += np.spacing(twins) * rng.choice([-2, -1, 1, 2], twins.shape)
    both = rng.permutation(np.concatenate([cloud, twins]))
    for dtype in (np.float32, np.float64):
        assert med(both.astype(dtype)) == pytest.approx(dense_med(cloud), rel=1e-4)


@pytest.mark.parametrize("n_scans", [2, 5])
@pytest.mark.parametrize("noise", [1e-7, 1e-5, 1e-4])
def test_med_counts_merged_scans_once(n_scans, noise):
    rng = np.random.default_rng(n_scans)
    cloud = rng.uniform(size=(500, 3))
    merged = (cloud + noise * rng.normal(size=(n_scans, 500, 3))).reshape(-1, 3)
    assert med(merged) == pytest.approx(dense_med(cloud), rel=0.02)


@pytest.mark.parametrize("n_points", [3, 4, 10, 40, 300])
def test_med_sees_no_twins_in_ordinary_clouds(n_points):
    rng = np.random.default_rng(n_points)
    angles, sheets = rng.uniform(0, 6, (10, n_points, 1)), rng.uniform(size=(10, n_points, 2))
    outlier = np.concatenate([sheets[:, 1:], np.full((10, 1, 2), 1e9)], 1)
    for clouds in (np.sin(angles + np.array([0, 1])), sheets, sheets + 5e6, outlier):
        np.testing.assert_allclose(med(clouds), [dense_med(cloud) for cloud in clouds])


@pytest.mark.parametrize(("n_clusters", "size", "gap"), [(2, 8, 1e2), (4, 5, 1e2), (2, 22, 1e5)])
def test_med_sees_no_twins_in_a_few_clusters(n_clusters, size, gap):
    points = np.random.default_rng(size).normal(size=(n_clusters, size, 2))
    cloud = (points + gap * np.arange(n_clusters)[:, None, None]).reshape(-1, 2)
    assert med(cloud) == pytest.approx(dense_med(cloud))
