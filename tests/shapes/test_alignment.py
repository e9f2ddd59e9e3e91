import numpy as np
import pytest
import torch

import pointcloud_manifold as pcm
from tests.shape_data import outline, pebble, posed, rotation, sample


def shape(dim, n_points, seed=0):
    return sample(pebble(), n_points, seed, even=False) if dim == 3 else outline(n_points=n_points)


def degrees_between(a, b):
    return np.degrees(2 * np.arcsin(np.linalg.norm(a - b) / np.sqrt(8)))


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_a_shuffled_copy_is_put_back_exactly(dim, seed):
    target = shape(dim, 200)
    order = np.random.default_rng(seed).permutation(200)
    pose = pcm.align(posed(target, seed)[order], target)
    np.testing.assert_allclose(pose.points, target[order], atol=1e-3)
    assert pose.scale == 1


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("seed", range(3))
def test_another_noisy_sample_with_strays_is_found(dim, seed):
    rng, turn = np.random.default_rng(seed), rotation(dim, seed)
    cloud = shape(dim, 900, seed + 1) + 0.01 * rng.normal(size=(900, dim))
    cloud = np.r_[cloud, rng.uniform(-4, 4, (45, dim))]
    pose = pcm.align(3 * cloud @ turn + 10, shape(dim, 700), scale=True)
    assert degrees_between(pose.rotation, turn) < 3
    assert pose.scale == pytest.approx(1 / 3, rel=0.02)


@pytest.mark.parametrize("dim", [2, 3])
def test_a_cloud_is_mirrored_only_on_request(dim):
    target = shape(dim, 200)
    mirrored = posed(target * [-1, 1, 1][:dim], 0)
    assert np.linalg.det(pcm.align(mirrored, target).rotation) == pytest.approx(1)
    pose = pcm.align(mirrored, target, reflect=True)
    assert np.linalg.det(pose.rotation) == pytest.approx(-1)
    np.testing.assert_allclose(pose.points, target, atol=1e-3)


def test_a_rigid_pose_centres_a_cloud_of_another_size():
    target = shape(2, 200)
    pose = pcm.align(posed(0.5 * target, 0), target)
    assert degrees_between(pose.rotation, rotation(2, 0).T) < 5
    assert np.linalg.norm(pose.points.mean(0) - target.mean(0)) < 0.1


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e3, 5e6)])
def test_units_and_map_coordinates_do_not_matter(unit, offset):
    target = unit * shape(3, 200) + offset
    pose = pcm.align(unit * posed(shape(3, 200), 0) - offset, target)
    np.testing.assert_allclose(pose.points, target, rtol=0, atol=1e-3 * unit)


def test_batches_broadcast_and_tensors_keep_their_dtype():
    target = shape(2, 60)
    clouds = torch.tensor(np.stack([posed(target, seed) for seed in range(4)])).float()
    pose = pcm.align(clouds.view(2, 2, 60, 2), torch.tensor(target).float())
    assert (pose.rotation.shape, pose.translation.shape) == ((2, 2, 2, 2), (2, 2, 2))
    assert pose.points.dtype == torch.float32
    np.testing.assert_allclose(pose.points, np.broadcast_to(target, (2, 2, 60, 2)), atol=1e-3)
    np.testing.assert_allclose(pose.apply(clouds.view(2, 2, 60, 2)), pose.points, atol=1e-5)
    assert pcm.align(clouds[:0], target).points.shape == (0, 60, 2)


def test_flat_and_symmetric_shapes_get_one_of_their_best_poses():
    ring = np.pad(outline(1, 0), [(0, 0), (0, 1)])
    ring /= np.linalg.norm(ring, axis=1, keepdims=True)
    points = pcm.align(posed(ring, 0), ring).points
    np.testing.assert_allclose(points[:, 2], 0, atol=0.01)
    np.testing.assert_allclose(np.linalg.norm(points, axis=1), 1, atol=0.01)


@pytest.mark.parametrize(
    ("cloud", "target", "message"),
    [
        (np.eye(4), np.eye(4), "two or both have three"),
        (np.eye(3), np.eye(3)[:, :2], "two or both have three"),
        (np.ones((5, 3)), np.eye(3), "cloud has no extent"),
        (np.eye(3), np.full((3, 3), np.nan), "target must be finite"),
    ],
)
def test_bad_input_is_named(cloud, target, message):
    with pytest.raises(ValueError, match=message):
        pcm.align(cloud, target)
