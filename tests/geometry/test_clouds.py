import copy
import pickle

import geomstats.backend as gs
import numpy as np
import pytest
from geomstats.geometry.manifold import Manifold
from geomstats.geometry.riemannian_metric import RiemannianMetric

import pointcloud_manifold as pcm
from tests.reference import fisher_gram, spacing_of


@pytest.fixture(params=[1, 2, 3])
def space(request):
    return pcm.PointCloudStatisticalManifold(6, request.param, bandwidth=0.3)


def test_it_is_a_geomstats_manifold(space):
    assert isinstance(space, Manifold)
    assert isinstance(space.metric, RiemannianMetric)
    assert type(space.metric) is pcm.InfoRiemannianMetric
    assert (type(space.dim), space.dim) == (int, 6 * space.ambient_dim)


def test_inner_products_and_matrices_match_the_reference(space):
    cloud = space.random_point(random_state=0)
    fields = space.random_tangent_vec(cloud, 3, random_state=1)
    expected = fisher_gram(np.asarray(fields), np.asarray(cloud), 0.3)
    gram = space.metric.inner_product(fields[:, None], fields, cloud)
    flat = fields.reshape(3, -1)
    assert gs.is_array(gram)
    np.testing.assert_allclose(gram, expected, atol=1e-3 * expected.max())
    np.testing.assert_allclose(flat @ space.metric.metric_matrix(cloud) @ flat.T, gram, rtol=1e-9)
    np.testing.assert_allclose(space.metric.norm(fields, cloud) ** 2, gram.diagonal(), rtol=1e-9)


def test_unit_vectors_differ_and_keep_their_dtype(space):
    clouds = gs.cast(gs.stack([space.random_point(random_state=0)] * 4), gs.float32)
    vectors = space.metric.random_unit_tangent_vec(clouds, random_state=0)
    assert vectors.dtype == gs.float32
    assert vectors.min() < 0 < vectors.max()
    assert not gs.allclose(vectors[0], vectors[1])
    np.testing.assert_allclose(space.metric.norm(vectors, clouds), 1, rtol=1e-5)


def test_from_clouds_takes_k_times_the_mean_med():
    clouds = np.random.default_rng(0).normal(size=(3, 30, 2))
    space = pcm.PointCloudStatisticalManifold.from_clouds(clouds, k=0.8, rtol=1e-4)
    assert space.bandwidth == pytest.approx(0.8 * np.mean([spacing_of(x) for x in clouds]))
    assert (space.shape, space.rtol) == ((30, 2), 1e-4)


@pytest.mark.parametrize(("dtype", "offset"), [(gs.float64, 0), (gs.float32, 1e5)])
def test_projection_parts_coincident_points(space, dtype, offset):
    clouds = gs.cast(space.random_point(3, bound=5.0, random_state=0) + offset, dtype)
    clouds[1, 3:] = clouds[1, 0]
    assert space.belongs(clouds).tolist() == [True, False, True]
    parted = space.projection(clouds)
    assert space.belongs(parted).all()
    np.testing.assert_array_equal(parted[:, :3], clouds[:, :3])
    np.testing.assert_allclose(parted, clouds, atol=2e-3, rtol=1e-6)
    assert gs.all(space.metric.squared_norm(clouds, clouds) > 0)


def test_what_is_no_cloud_does_not_belong(space):
    cloud = space.random_point(random_state=0)
    assert not space.belongs(cloud * np.nan)
    assert not space.belongs(cloud.T)
    assert space.is_tangent(cloud, gs.stack([cloud] * 2)).tolist() == [True, True]
    assert not space.is_tangent(cloud[1:], cloud)


def test_a_new_space_has_the_same_arguments_and_shape():
    space = pcm.PointCloudStatisticalManifold(4, 2, 0.3, rtol=1e-3, kernel="sigmoid")
    for old in (space, space.flattened()):
        new, cloud = old.new(), old.random_point(random_state=0)
        assert new.metric.norm(cloud, cloud) == old.metric.norm(cloud, cloud)
        assert not hasattr(old.new(equip=False), "metric")


def test_landmarks_keep_their_rows():
    # The two points trade sides along parallel lines, 20 bandwidths apart.
    a, b = np.array([[0.0, 0], [30, 20]]), np.array([[30.0, 0], [0, 20]])
    space = pcm.PointCloudStatisticalManifold(2, 2, 1.0, landmarks=True)
    metric, sets = space.new().metric, pcm.PointCloudStatisticalManifold(2, 2, 1.0).metric
    np.testing.assert_allclose([metric.dist(a, b), sets.dist(a, b)], [30, 20], rtol=1e-2)
    np.testing.assert_allclose(metric.log(b, a), b - a, atol=0.1)
    np.testing.assert_allclose(metric.geodesic(a, b)(1.0)[0], b)
    np.testing.assert_allclose(metric.frechet_mean([a, b]), (a + b) / 2, atol=0.1)


def test_spaces_pickle_and_copy(space):
    cloud = space.random_point(random_state=0)
    for twin in (pickle.loads(pickle.dumps(space)), copy.deepcopy(space)):
        assert twin.metric.norm(cloud, cloud) == space.metric.norm(cloud, cloud)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((0, 3, 1.0), "n_points must be an integer"),
        ((3, 512, 1.0), "transposed"),
        ((5, 3, 0.0), "bandwidth must be a positive"),
        ((5, 3, np.eye(2)), "bandwidth must be a number or a matrix"),
    ],
)
def test_bad_spaces_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pcm.PointCloudStatisticalManifold(*arguments)


def test_bad_points_are_refused(space):
    cloud = space.random_point(random_state=0)
    for bad, message in [(cloud.T, "transposed"), (cloud * np.nan, "NaN"), (None, "is needed")]:
        with pytest.raises(ValueError, match=f"base_point.*{message}"):
            space.metric.inner_product(cloud, cloud, bad)
    with pytest.raises(ValueError, match="all identical"):
        pcm.PointCloudStatisticalManifold.from_clouds(np.ones((2, 9, 3)))
