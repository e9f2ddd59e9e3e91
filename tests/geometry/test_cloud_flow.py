"""exp, transport and walks between clouds: other units, and failure."""

import functools

import geomstats.backend as gs
import numpy as np
import pytest

import pointcloud_manifold as pcm


@functools.cache
def results_in(unit, offset, dtype):
    """Return the moves of exp, transport and a walk in the `unit`, and a curvature."""
    cloud, v, w = unit * np.random.default_rng(0).normal(size=(3, 3, 2))
    metric = pcm.PointCloudStatisticalManifold(3, 2, 0.5 * unit).metric
    x, v, w = (gs.from_numpy(y.astype(dtype)) for y in (cloud + offset, 0.1 * v, w))
    return [
        (metric.exp(v, x) - x) / unit,
        metric.parallel_transport(w, x, direction=v) / unit,
        (metric.random_walk(x, 2, 0.2, random_state=0) - x) / unit,
        metric.sectional_curvature(v, w, x),
    ]


@pytest.mark.parametrize(
    "units",
    [(1.0, 5e6, np.float64), (1e3, 0, np.float32), (1e-6, 0, np.float32)],
    ids=["map coordinates", "millimetres", "micrometres"],
)
def test_results_do_not_depend_on_the_units(units):
    for found, expected in zip(results_in(*units), results_in(1, 0, np.float64), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_chaotic_geodesic_is_given_up_early():
    cloud, _, v = np.random.default_rng(0).normal(size=(3, 20, 2))
    space = pcm.PointCloudStatisticalManifold.from_clouds(cloud, k=1.0)
    with pytest.raises(pcm.ConvergenceError, match="too sensitive to its start") as error:
        space.metric.exp(3 * space.bandwidth * v, cloud)
    assert error.value.result.shape[1] < 250  # The limit for one integration is 4,096 steps.
