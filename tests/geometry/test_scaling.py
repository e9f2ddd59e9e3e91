"""Every public method under a scaled metric, whichever way it was scaled."""

import copy

import geomstats.backend as gs
import numpy as np
import pytest
from geomstats.geometry.scalar_product_metric import ScalarProductMetric

import pointcloud_manifold as pcm
from tests.surfaces import Sphere, latent_space

#: Inner products are scaled by the square of this, and lengths by this.
STRETCH = 2.0
#: The power of `STRETCH` on each result, and the arguments: points a and b, vectors v and w, and
#: the stack p of both points.
RULES = {
    "christoffels": (0, "a"),
    "closest_neighbor_index": (0, "bp"),
    "cometric_matrix": (-2, "a"),
    "covariant_riemann_tensor": (2, "a"),
    "curvature": (0, "vwwa"),
    "diameter": (1, "p"),
    "directional_curvature": (0, "vwa"),
    "dist": (1, "ab"),
    "dist_broadcast": (1, "ap"),
    "dist_pairwise": (1, "p"),
    "exp": (0, "va"),
    "frechet_mean": (0, "p"),
    "geodesic_equation": (0, "p"),
    "hamiltonian": (-2, "p"),
    "inner_coproduct": (-2, "vwa"),
    "inner_product": (2, "vwa"),
    "inner_product_derivative_matrix": (2, "a"),
    "log": (0, "ba"),
    "metric_matrix": (2, "a"),
    "norm": (1, "va"),
    "normal_basis": (-1, "pa"),
    "normalize": (-1, "va"),
    "parallel_transport": (0, "wav"),
    "ricci_tensor": (0, "a"),
    "riemann_tensor": (0, "a"),
    "scalar_curvature": (-2, "a"),
    "sectional_curvature": (-2, "vwa"),
    "squared_dist": (2, "ab"),
    "squared_norm": (2, "va"),
}
#: For the other methods, a value that must not change if the metric m is stretched by s.
INVARIANTS = {
    "euclidean_walk": lambda m, s, x: m.euclidean_walk(x["a"], 2, random_state=0),
    "euclidean_walk_like": lambda m, s, x: m.euclidean_walk_like(x["p"], random_state=0),
    "geodesic": lambda m, s, x: m.geodesic(x["a"], x["b"])(0.3),
    "ladder_parallel_transport": lambda m, s, x: m.ladder_parallel_transport(
        x["w"], x["a"], x["v"]
    )["transported_tangent_vec"],
    "log_volume_element": lambda m, s, x: m.log_volume_element(x["a"]) - 2 * np.log(s),
    "random_unit_tangent_vec": lambda m, s, x: s * m.random_unit_tangent_vec(x["a"], 2, 0),
    "random_walk": lambda m, s, x: m.random_walk(x["a"], 3, 0.1 * s, random_state=0),
    "solve_geodesic": lambda m, s, x: m.solve_geodesic(x["a"], x["b"]).length / s,
    "volume_element": lambda m, s, x: m.volume_element(x["a"]) / s**2,  # Both spaces are 2-D.
}
NOT_IMPLEMENTED = {"curvature_derivative", "directional_curvature_derivative", "injectivity_radius"}
#: geomstats' wrapper has no rule for these, and so must not offer them.
NOT_ON_THE_WRAPPER = {"log_volume_element", "random_walk", "solve_geodesic", "volume_element"}
SCALINGS = {
    "product": lambda space: 2.0 * space.metric * 2,
    "wrapper": lambda space: ScalarProductMetric(space, 4.0),
    "both": lambda space: ScalarProductMetric(space.equip_with_metric(8.0 * space.metric), 0.5),
}


def make_case(kind):
    """Return a space of dimension two, and the arguments that `RULES` names."""
    space = (
        latent_space(Sphere()) if kind == "latent" else pcm.PointCloudStatisticalManifold(2, 1, 0.5)
    )
    a, b, v, w = gs.array([[0.1, 0.9], [0.0, 1.1], [0.1, 0.05], [-0.1, 0.1]]).reshape(
        4, *space.shape
    )
    return space, {"a": a, "b": b, "v": v, "w": w, "p": gs.stack([a, b])}


def invariant(name, metric, stretch, arguments):
    if name in INVARIANTS:
        return INVARIANTS[name](metric, stretch, arguments)
    power, letters = RULES[name]
    return getattr(metric, name)(*(arguments[x] for x in letters)) / stretch**power


both_spaces = pytest.mark.parametrize("kind", ["clouds", "latent"])


@both_spaces
def test_every_public_method_has_a_rule(kind):
    metric = make_case(kind)[0].metric
    methods = {x for x in dir(type(metric)) if x[0] != "_" and callable(getattr(metric, x))}
    assert methods == RULES.keys() | INVARIANTS.keys() | NOT_IMPLEMENTED


@both_spaces
@pytest.mark.parametrize("name", RULES | INVARIANTS)
def test_a_method_follows_the_scale(kind, name):
    space, arguments = make_case(kind)
    expected = np.asarray(invariant(name, space.metric, 1.0, arguments))
    for scaling in SCALINGS.values():  # The last one equips the space.
        metric = scaling(space)
        if isinstance(metric, ScalarProductMetric) and name in NOT_ON_THE_WRAPPER:
            assert not hasattr(metric, name)
            metric = copy.copy(space).equip_with_metric().equip_with_metric(metric).metric
        found = invariant(name, metric, STRETCH, arguments)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3 * abs(expected).max())


@both_spaces
@pytest.mark.parametrize("scaling", SCALINGS)
def test_pymanopt_and_flat_spaces_follow_the_scale(kind, scaling):
    space, arguments = make_case(kind)
    a, b, v, w = (np.asarray(arguments[x]) for x in "abvw")

    def invariants(s):
        manifold = pcm.to_pymanopt(space, random_state=0)
        values = [
            manifold.inner_product(a, v, w) / s**2,
            manifold.norm(a, v) / s,
            manifold.dist(a, b) / s,
            manifold.euclidean_to_riemannian_gradient(a, v) * s**2,
            manifold.euclidean_to_riemannian_hessian(a, v, b, w) * s**2,
            manifold.random_tangent_vector(a) * s,
            manifold.log(a, b),
            space.flattened().metric.norm(v.ravel(), a.ravel()) / s,
        ]
        return np.concatenate([np.asarray(x).ravel() for x in values])

    expected = invariants(1.0)
    space.equip_with_metric(SCALINGS[scaling](space))
    np.testing.assert_allclose(invariants(STRETCH), expected, rtol=1e-3)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_latent_space_pulls_back_the_scaled_metric(scaling):
    latent = latent_space(Sphere())
    before = latent.metric.metric_matrix([0.1, 0.2])
    latent.cloud_space.equip_with_metric(SCALINGS[scaling](latent.cloud_space))
    np.testing.assert_allclose(latent.metric.metric_matrix([0.1, 0.2]), STRETCH**2 * before)


def test_a_factor_must_be_positive():
    with pytest.raises(ValueError, match="factor must be a positive"):
        -1.0 * make_case("clouds")[0].metric
