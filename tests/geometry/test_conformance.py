"""geomstats' own test cases for a manifold and its metric, each run once on seeded data.

A case that takes an expected value has none to go by, so it serves to compare batches with items.
"""

import inspect
import itertools

import geomstats.backend as gs
import numpy as np
import pytest
import torch
from geomstats.test import vectorization
from geomstats.test_cases.geometry import manifold, mixins, riemannian_metric

import pointcloud_manifold as pcm
from tests.surfaces import Sphere

#: The tolerance of a case that solves nothing. It is geomstats' own.
EXACT = 1e-6
#: Distances hold to 0.2% and `exp` to 0.1%. No move here is longer than about one, in coordinates
#: or under the metric, so this bounds the error of a case that compares one solver with another.
SOLVED = 3e-3
COMPARE_SOLVERS = {
    "dist_is_log_norm",
    "exp_after_log",
    "log_after_exp",
    "parallel_transport_ivp_norm",
}
SIZES = {"n_points": [1, 3], "n_reps": [2], "n_times": [1, 3]}
#: The methods that geomstats has a case for and these metrics lack.
MISSING = {
    "curvature_derivative": "not implemented, as in geomstats' own base class",
    "directional_curvature_derivative": "not implemented: it needs curvature_derivative",
    "injectivity_radius": "not implemented: it has no closed form",
}


class SpaceCases(mixins.ProjectionTestCaseMixins, manifold.ManifoldTestCase):
    tangent_to_multiple = True


class MetricCases(riemannian_metric.RiemannianMetricTestCase):
    tangent_to_multiple = True


class NearbyData:
    """Points so near `centre` that geodesics are unique, and clouds' rows are matched in order."""

    def __init__(self, space, centre, radius):
        self.space, self.centre, self.radius = space, gs.array(centre), radius
        self.generator = np.random.default_rng(0)

    def random_point(self, n_points=1):
        return self.centre + self.space.random_point(n_points, self.radius, self.generator)

    def random_tangent_vec(self, base_point):
        return self.space.random_tangent_vec(base_point, 1, self.generator) * self.radius / 2

    point_to_project = random_point


def clouds():
    """Three kernels in the plane that overlap, so that the space is curved."""
    space = pcm.PointCloudStatisticalManifold(3, 2, bandwidth=0.5)
    return NearbyData(space, [[0.0, 0.0], [1.1, 0.1], [0.4, 1.0]], 0.2)


def latent():
    """Codes for two overlapping kernels, each on the shadow of a sphere of its own."""
    sphere = Sphere()

    def decoder(z):
        return torch.cat([sphere(z), 0.5 * sphere(z.flip(1) + 0.3)], 1)[..., :2]

    space = pcm.LatentSpace(decoder, 2, pcm.PointCloudStatisticalManifold(2, 2, bandwidth=1.0))
    return NearbyData(space, [0.2, -0.1], 0.4)


def arguments(cases):
    """Return the names of each shipped case's arguments, but for the tolerance."""
    return {
        name.removeprefix("test_"): set(inspect.signature(method).parameters) - {"atol"}
        for name, method in inspect.getmembers(cases(), inspect.ismethod)
        if name.startswith("test_")
    }


def self_contained():
    """Yield the cases that draw their own data, at each size."""
    for cases in (SpaceCases, MetricCases):
        for name, needs in arguments(cases).items():
            if needs <= SIZES.keys():
                for values in itertools.product(*(SIZES[key] for key in sorted(needs))):
                    sizes = dict(zip(sorted(needs), values, strict=True))
                    yield pytest.param(cases, name, sizes, id="-".join(map(str, [name, *values])))


def vectorizable():
    """Yield the cases of one method of points and vectors, from which geomstats derives another."""
    for cases in (SpaceCases, MetricCases):
        shipped = arguments(cases)
        for name, needs in shipped.items():
            if needs - set(vectorization.KNOWN_ARGS) == {"expected"} != needs and not any(
                f"{name}_{kind}" in shipped for kind in ("vec", "ivp_vec")
            ):
                skip = pytest.mark.skipif(name in MISSING, reason=MISSING.get(name, ""))
                yield pytest.param(cases, name, id=name, marks=skip)


@pytest.fixture(params=[clouds, latent])
def equip(request, monkeypatch):
    """A function that gives test cases their space and data. No global generator is drawn from."""
    data = request.param()
    monkeypatch.setattr(gs.random, "rand", lambda n: gs.array(data.generator.random(n)))

    def equipped(cases):
        instance = cases()
        instance.space, instance.data_generator = data.space, data
        return instance

    return equipped


@pytest.mark.parametrize(("cases", "name", "sizes"), list(self_contained()))
def test_shipped_case(equip, cases, name, sizes):
    method = getattr(equip(cases), f"test_{name}")
    if "atol" in inspect.signature(method).parameters:
        sizes = {**sizes, "atol": SOLVED if name in COMPARE_SOLVERS else EXACT}
    method(**sizes)


@pytest.mark.parametrize(("cases", "name"), list(vectorizable()))
def test_a_batch_gives_what_each_item_does(equip, cases, name):
    method = getattr(cases, f"test_{name}")
    vectorization.test_vectorization(equip(cases), method, *SIZES["n_reps"], EXACT)
