"""Flattened, copied and pickled spaces."""

import copy
import pickle

import numpy as np
import pytest

import pointcloud_manifold as pcm
from tests.reference import even_sphere
from tests.surfaces import Sphere, latent_space


@pytest.fixture(params=["clouds", "latent"])
def case(request):
    if request.param == "latent":
        return latent_space(Sphere()), np.array([0.1, 0.4]), np.array([0.5, -0.2])
    cloud = even_sphere(4)
    return pcm.PointCloudStatisticalManifold(4, 3, 0.6), cloud, cloud * [1.2, 0.9, 1.0]


def test_flattened_copied_and_pickled_spaces_are_the_same_space(case):
    space, a, b = case
    space.equip_with_metric(2.0 * space.metric)
    log, flat = space.metric.log(b, a), space.flattened()
    assert (flat.shape, space.shape) == ((space.dim,), a.shape)
    assert flat.belongs(flat.projection(0 * a.ravel()))
    for twin in (flat, copy.deepcopy(flat), pickle.loads(pickle.dumps(flat))):
        np.testing.assert_array_equal(twin.metric.log(b.ravel(), a.ravel()), log.ravel())
        assert twin.metric.dist(a.ravel(), b.ravel()) == space.metric.dist(a, b)
