import geomstats.backend as gs
import numpy as np
import pytest

import pointcloud_manifold as pcm
from tests.shape_data import outline, posed, rotation

A, B = outline(1.5, 0.5, 24), outline(1.6, 0.4, 24)
RIGID = ("rotations", "translations")


def quotient(action=RIGID, bandwidth=0.25, **options):
    space = pcm.PointCloudStatisticalManifold(24, 2, bandwidth, **options)
    return space, space.equip_with_group_action(action).equip_with_quotient()


@pytest.mark.parametrize("landmarks", [False, True])
@pytest.mark.parametrize(
    ("action", "moved"),
    [(RIGID, posed(B, 1)), ("rotations", B @ rotation(2, 1)), ("translations", B + 3)],
)
def test_distances_ignore_the_group(action, moved, landmarks):
    space, shapes = quotient(action, landmarks=landmarks)
    distance = float(shapes.metric.dist(A, B))
    assert float(shapes.metric.dist(A, moved)) == pytest.approx(distance, rel=0.01)
    assert float(shapes.metric.dist(B, moved)) < 0.01 * distance
    assert 0.5 < distance / float(space.metric.dist(A, B)) < 1.02


def test_a_group_forgives_nothing_else():
    assert float(quotient("rotations")[1].metric.dist(A, A + 0.1)) > 0.1
    assert float(quotient("translations")[1].metric.dist(A, A @ [[0.99, -0.1], [0.1, 0.99]])) > 0.1


def test_horizontal_vectors_are_orthogonal_to_rigid_motions():
    space, shapes = quotient()
    motions = np.stack([A @ [[0, 1], [-1, 0]], np.ones_like(A) * [1, 0], np.ones_like(A) * [0, 1]])
    vector = np.random.default_rng(0).normal(size=A.shape)
    horizontal = space.fiber_bundle.horizontal_projection(gs.array(vector), gs.array(A))
    np.testing.assert_allclose(space.metric.inner_product(motions, horizontal, A), 0, atol=0.01)
    np.testing.assert_allclose(
        shapes.metric.squared_norm(gs.array(motions), gs.array(A)), 0, atol=1e-9
    )


def test_the_mean_and_the_matrix_ignore_poses():
    _, shapes = quotient()
    points = np.stack([posed(A, 0), posed(B, 1), posed(A, 2), posed(B, 3)])
    distance = float(shapes.metric.dist(A, B))
    expected = distance * (np.add.outer(range(4), range(4)) % 2)
    np.testing.assert_allclose(shapes.metric.dist_pairwise(points), expected, atol=0.02 * distance)
    mean = shapes.metric.frechet_mean(points)
    np.testing.assert_allclose(shapes.metric.dist(mean, points), distance / 2, rtol=0.05)


def test_rotations_need_a_round_kernel():
    with pytest.raises(ValueError, match="scalar bandwidth"):
        quotient(bandwidth=np.diag([0.1, 0.2]))
