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
def test_med_counts_copies_of_rounding_once(dim, n_points, n_twinned, copies):
    rng = np.random.default_rng(dim)
    cloud = np.float32(
        rng.permutation(n_points)[:, None] / 3 + rng.uniform(0, 0.1, (n_points, dim))
    )
    twins = cloud[:n_twinned].repeat(copies, 0)
    twins += np.spacing(twins) * rng.choice([-2, -1, 1, 2], twins.shape)
    both = rng.permutation(np.concatenate([cloud, twins]))
    for dtype in (np.float32, np.float64):
        assert med(both.astype(dtype)) == pytest.approx(dense_med(cloud), rel=1e-4)


@pytest.mark.parametrize("n_scans", [2, 8, 9, 40])
@pytest.mark.parametrize("noise", [1e-7, 2e-6, 1e-4])
def test_med_counts_merged_scans_once(n_scans, noise):
    rng = np.random.default_rng(n_scans)
    cloud = rng.uniform(size=(500, 3))
    merged = (cloud + noise * rng.normal(size=(n_scans, 500, 3))).reshape(-1, 3)
    assert med(merged) == pytest.approx(dense_med(cloud), rel=0.02)


def test_med_counts_hundreds_of_scans_and_partial_ones_once():
    rng = np.random.default_rng(0)
    cloud = rng.uniform(size=(100, 2))
    for counts in (300, rng.integers(1, 12, 100), np.arange(100) % 2 + 1):
        merged = cloud.repeat(counts, 0)
        merged += 2e-5 * rng.normal(size=merged.shape)
        assert med(merged) == pytest.approx(dense_med(cloud), rel=0.02)


def test_med_of_a_double_plate_passes_smoothly_from_its_pitch_to_its_thickness():
    plate = np.stack(np.mgrid[:8, :8, :2], axis=-1).reshape(-1, 3)
    thickness = np.geomspace(0.01, 1, 200)
    found = med([plate * [1, 1, x] for x in thickness]).numpy()
    np.testing.assert_allclose(found[thickness <= 0.05], 1)
    np.testing.assert_allclose(found[thickness >= 0.15], thickness[thickness >= 0.15])
    assert np.abs(np.diff(np.log(found)) / np.diff(np.log(thickness))).max() < 3


@pytest.mark.parametrize(
    "counts",
    [[3] * 40, [3] * 4, [2] * 5 + [1] * 35, [45] + [1] * 60, [100] + [1] * 20],
    ids=["all", "few points", "some", "a large set", "most of the cloud"],
)
def test_med_is_continuous_as_repeated_points_move_apart(counts):
    rng = np.random.default_rng(0)
    cloud = rng.uniform(size=(len(counts), 3)).repeat(counts, 0)
    noise, sizes = rng.normal(size=cloud.shape), np.geomspace(1e-15, 0.1, 60)
    assert med(cloud + sizes[0] * noise) == pytest.approx(float(med(cloud)), rel=1e-9)
    for _ in range(8):  # Close in on the largest step. A jump would keep its height.
        steps = med(cloud + sizes[:, None, None] * noise).diff().abs()
        sizes = np.geomspace(*sizes[int(steps.argmax()) :][:2], 4)
    assert steps.max() < 0.01 * med(cloud)


def test_med_ignores_the_order_of_the_points():
    rng = np.random.default_rng(0)
    merged = rng.uniform(size=(100, 2)).repeat(3, 0) + 2e-3 * rng.normal(size=(300, 2))
    assert med(merged) == med(rng.permutation(merged))


@pytest.mark.parametrize("unit", [1e3, 1e2, 1e-3])
@pytest.mark.parametrize("odd", [[17], [17, 30, 41]])
def test_med_bandwidth_names_a_cloud_in_other_units(unit, odd):
    clouds = np.random.default_rng(0).normal(size=(50, 30, 3))
    clouds[odd] *= unit
    with pytest.raises(ValueError, match=rf"clouds\[17\] seems .* other units.*{len(odd)} of 50"):
        med_bandwidth(clouds)


def test_med_bandwidth_takes_clouds_of_widely_spread_sizes():
    cloud, sizes = np.random.default_rng(0).normal(size=(30, 3)), np.geomspace(0.01, 10, 12)
    expected = dense_med(cloud) * sizes.mean()
    assert med_bandwidth(sizes[:, None, None] * cloud, k=1) == pytest.approx(expected)


@pytest.mark.parametrize("n_points", [3, 4, 10, 40, 300])
def test_med_sees_no_copies_in_ordinary_clouds(n_points):
    rng = np.random.default_rng(n_points)
    angles, sheets = rng.uniform(0, 6, (10, n_points, 1)), rng.uniform(size=(10, n_points, 2))
    outlier = np.concatenate([sheets[:, 1:], np.full((10, 1, 2), 1e9)], 1)
    for clouds in (np.sin(angles + np.array([0, 1])), sheets, sheets + 5e6, outlier):
        np.testing.assert_allclose(med(clouds), [dense_med(cloud) for cloud in clouds])


@pytest.mark.parametrize(("n_clusters", "size", "gap"), [(2, 8, 1e2), (4, 5, 1e2), (2, 22, 1e5)])
def test_med_sees_no_copies_in_a_few_clusters(n_clusters, size, gap):
    points = np.random.default_rng(size).normal(size=(n_clusters, size, 2))
    cloud = (points + gap * np.arange(n_clusters)[:, None, None]).reshape(-1, 2)
    assert med(cloud) == pytest.approx(dense_med(cloud))


def test_a_dense_detail_or_a_far_outlier_is_not_taken_for_other_units():
    clouds = np.random.default_rng(0).normal(size=(6, 100, 3))
    clouds[1, 10:] *= 1e-3
    clouds[4, 0] = 1e5
    assert med_bandwidth(clouds, k=1) == pytest.approx(float(med(clouds).mean()))
