import numpy as np
import pytest
import torch

import pointcloud_manifold as pcm
from pointcloud_manifold.learning import gmm_clustering, latent_distortion


def test_clusters_of_points_score_as_worked_by_hand():
    train = np.random.default_rng(0).normal(size=(60, 1)) + [[0], [100]] * 30
    test = [[0.0], [2.0], [100.0], [102.0]]
    right = gmm_clustering(train, test, list("aabb"), n_init=1)
    assert (right.nmi, right.ari) == (1, 1)
    assert right.silhouette == pytest.approx(1 - (2 / 101 + 2 / 99) / 2)
    np.testing.assert_allclose(np.sort(right.mixture.means_[:, 0]), [0, 100], atol=0.5)
    wrong = gmm_clustering(train, test, list("abab"), n_init=1)
    assert (wrong.nmi, wrong.ari, wrong.silhouette) == pytest.approx((0, -0.5, right.silhouette))
    assert np.isnan(gmm_clustering(train, test[:2], [0, 1], n_init=1).silhouette)


def test_clustering_ignores_the_codes_scale():
    labels = np.arange(200) % 3
    codes = np.random.default_rng(0).normal(size=(200, 2)) + 4 * np.eye(3, 2)[labels]
    large, tiny = (gmm_clustering(z[:120], z[120:], labels[120:]) for z in (codes, 1e-6 * codes))
    assert 0.7 < large.nmi == tiny.nmi
    assert tiny.silhouette == pytest.approx(large.silhouette)
    with pytest.raises(ValueError, match="train_codes must hold 3 codes or more, got 2"):
        gmm_clustering(codes[:2], codes, labels)


def lone_point(decoder, dim):
    space = pcm.PointCloudStatisticalManifold(1, 3, bandwidth=0.3)
    return pcm.LatentSpace(lambda z: decoder(z)[:, None], dim, space)


def test_polar_coordinates_have_their_known_distortion():
    latent = lone_point(lambda z: z[:, :1] * torch.stack([z.cos(), z.sin(), 0 * z], 1)[..., 1], 2)
    result = latent_distortion(latent, torch.tensor([[0.5, 1], [1, 2], [3, 0]], requires_grad=True))
    np.testing.assert_allclose(result.condition_numbers, [4, 1, 9], rtol=0.02)
    assert result.median_condition_number == pytest.approx(4, rel=0.02)
    values = np.array([1, 1, 1, 0.25, 1, 9])
    assert result.relaxed == pytest.approx(np.mean(values**2) / values.mean() ** 2 - 1, rel=0.02)


def test_a_scaled_isometry_of_any_size_has_no_distortion():
    basis = torch.linalg.qr(torch.tensor(np.random.default_rng(0).normal(size=(60, 24))))[0]
    space = pcm.PointCloudStatisticalManifold(20, 3, bandwidth=1.0)
    latent = pcm.LatentSpace(lambda z: (7 * z.double() @ basis.T).view(-1, 20, 3), 24, space)
    latent.equip_with_metric(pull_back="euclidean")
    result = latent_distortion(latent, np.eye(24)[:3])
    assert (result.relaxed, result.median_condition_number) == pytest.approx((0, 1), abs=1e-6)


def test_an_ignored_coordinate_gives_an_infinite_condition_number():
    latent = lone_point(lambda z: z[:, :1].expand(-1, 3), 2)
    result = latent_distortion(latent, [[1.0, 2.0]])
    assert (result.relaxed, result.median_condition_number) == (pytest.approx(1), np.inf)
    with pytest.raises(ValueError, match=r"codes must have shape \(N, 2\)"):
        latent_distortion(latent, [[1.0]])
    with pytest.raises(ValueError, match="latent must be a LatentSpace"):
        latent_distortion(latent.decoder, [[1.0, 2.0]])
