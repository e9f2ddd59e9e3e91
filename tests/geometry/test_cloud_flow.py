"""exp, transport and walks between clouds: other units, and failure."""

import geomstats.backend as gs
import numpy as np
import pytest

import pointcloud_manifold as pcm


@pytest.mark.parametrize(
    ("unit", "offset", "dtype"),
    [(1.0, 5e6, np.float64), (1e3, 0, np.float32), (1e-6, 0, np.float32)],
    ids=["map coordinates", "millimetres", "micrometres"],
)
def test_results_do_not_depend_on_the_units(unit, offset, dtype):
    cloud, v, w = np.random.default_rng(0).normal(size=(3, 3, 2)) * [[[1]], [[0.2]], [[1]]]

    def results(unit, offset, dtype):
        metric = pcm.PointCloudStatisticalManifold(3, 2, 0.5 * unit).metric
        x, a, b = (
            gs.from_numpy(y.astype(dtype)) for y in (unit * cloud + offset, unit * v, unit * w)
        )
        return [
            (metric.exp(a, x) - x) / unit,
            metric.parallel_transport(b, x, direction=a) / unit,
            (metric.random_walk(x, 2, 0.2, random_state=0) - x) / unit,
            metric.sectional_curvature(a, b, x),
        ]

    for found, expected in zip(
        results(unit, offset, dtype), results(1, 0, np.float64), strict=True
    ):
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_a_chaotic_geodesic_is_given_up_early():
    cloud, _, v = np.random.default_rng(0).normal(size=(3, 20, 2))
    space = pcm.PointCloudStatisticalManifold.from_clouds(cloud, k=1.0)
    with pytest.raises(pcm.ConvergenceError, match="too sensitive to its start") as error:
        space.metric.exp(3 * space.bandwidth * v, cloud)
    assert error.value.result.shape[1] < 500  # The limit for one integration is 4,096 steps.
