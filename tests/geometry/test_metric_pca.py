import numpy as np
import pytest
import torch
from sklearn.decomposition import PCA

import pointcloud_manifold as pcm
from pointcloud_manifold.learning import MetricPCA
from tests.shape_data import outline, posed


def test_under_a_constant_metric_it_is_the_pca_of_the_decoded_points():
    rng = np.random.default_rng(0)
    matrix, codes = rng.normal(size=(4, 4)), rng.normal(size=(12, 4))
    clouds = pcm.PointCloudStatisticalManifold(2, 2, 1.0)
    space = pcm.LatentSpace(lambda z: (z @ torch.tensor(matrix)).view(-1, 2, 2), 4, clouds)
    space.equip_with_metric(pull_back="euclidean")
    ours, theirs = MetricPCA(space, None).fit(codes), PCA().fit(codes @ matrix)
    scores = ours.transform(codes)
    np.testing.assert_allclose(abs(scores), abs(theirs.transform(codes @ matrix)), atol=1e-4)
    np.testing.assert_allclose(
        ours.explained_variance_ratio_, theirs.explained_variance_ratio_, atol=1e-5
    )
    np.testing.assert_allclose(ours.inverse_transform(scores), codes, atol=1e-3)


def test_a_ring_varies_by_its_radius_and_not_by_its_spin():
    spins, radii = np.array([0.12, -0.12, -0.12, 0.12]), np.array([1.02, 1.02, 0.98, 0.98])
    angles = np.arange(24) * np.pi / 12 + spins[:, None]
    rings = radii[:, None, None] * np.stack([np.cos(angles), np.sin(angles)], 2)
    assert abs(np.corrcoef(PCA(1).fit_transform(rings.reshape(4, -1)).T, spins)[0, 1]) > 0.99
    pca = MetricPCA(pcm.PointCloudStatisticalManifold(24, 2, 0.2), 1)
    assert abs(np.corrcoef(pca.fit_transform(rings).T, radii)[0, 1]) > 0.99
    assert float(pca.space.metric.norm(pca.components_[0], pca.mean_)) == pytest.approx(1, 0.01)


def test_landmarks_keep_their_rows_and_a_base_point_is_respected():
    clouds = np.array([[[0.0, 0], [9, 0]], [[0, 1], [9, 0]], [[9, 2], [0, 9]]])
    pca = MetricPCA(pcm.PointCloudStatisticalManifold(2, 2, 0.3, landmarks=True))
    scores = pca.fit_transform(clouds, base_point=clouds[0])
    np.testing.assert_array_equal(pca.mean_, clouds[0])
    np.testing.assert_allclose(pca.inverse_transform(scores), clouds, atol=0.05)


def test_in_a_quotient_pose_has_no_variance():
    lengths = np.array([1.4, 1.5, 1.45, 1.6])
    clouds = np.stack([posed(outline(x, 0.5, 24), seed) for seed, x in enumerate(lengths)])
    space = pcm.PointCloudStatisticalManifold(24, 2, 0.25)
    shapes = space.equip_with_group_action(("rotations", "translations")).equip_with_quotient()
    pca = MetricPCA(shapes, 1)
    assert abs(np.corrcoef(pca.fit_transform(clouds).T, lengths)[0, 1]) > 0.99
    assert pca.explained_variance_ratio_[0] > 0.95


def test_a_cloud_too_large_for_a_dense_matrix():
    grid = 3 * np.arange(24_000.0)[:, None]
    clouds = np.stack([grid - 0.1, grid, grid + 0.1])
    space = pcm.PointCloudStatisticalManifold(len(grid), 1, 0.3, landmarks=True)
    scores = MetricPCA(space, 1).fit_transform(clouds, base_point=grid)
    np.testing.assert_allclose(abs(scores.ravel()), [1 / 3, 0, 1 / 3], atol=0.005)


def test_too_few_points_are_refused():
    space = pcm.PointCloudStatisticalManifold(2, 1, 1.0)
    with pytest.raises(ValueError, match="2 components need at least 3 shapes, got 2"):
        MetricPCA(space).fit(np.arange(4.0).reshape(2, 2, 1))
