import numpy as np
import pytest
from scipy.spatial import KDTree

from pointcloud_manifold.ops.neighbors import sampling
from pointcloud_manifold.ops.neighbors.sampling import eliminate_samples, farthest_points


def one_by_one(points, count, gaps, least):
    squared, chosen = np.full(len(points), np.square(gaps)), []
    while len(chosen) < count and squared[best := squared.argmax()] >= least**2:
        chosen.append(best)
        squared = np.minimum(squared, sum(np.square(points - points[best]).T))
        squared[best] = -1
    return chosen


@pytest.mark.parametrize("dim", [1, 3, 9])
@pytest.mark.parametrize("n", [1, 17, 300])
def test_farthest_points_are_those_of_the_definition(n, dim):
    rng = np.random.default_rng([n, dim])
    cloud = rng.normal(size=(n, dim))
    for points in (cloud, cloud.round(), 0 * cloud, np.exp(9 * cloud)):
        for options in [(n + 5, np.inf, 0), (n // 2, np.inf, 0), (n, rng.random(n), 0.5)]:
            assert farthest_points(points, *options).tolist() == one_by_one(points, *options)


def test_long_sampling_resumes_where_it_paused():
    points = np.random.default_rng(0).normal(size=(600, 64))
    assert farthest_points(points, 600).tolist() == one_by_one(points, 600, np.inf, 0)


@pytest.mark.parametrize("area", [1.0, None])
def test_regions_are_thinned_without_seams(area, monkeypatch):
    candidates = np.random.default_rng(0).random((15_005, 2))

    def measures():
        rows = eliminate_samples(candidates, 3001, area)
        assert len(rows) == 3001
        assert (np.diff(rows) > 0).all()
        tree = KDTree(candidates[rows])
        gaps = tree.query(candidates[rows], k=2)[0][:, 1]
        return gaps.min(), gaps.mean(), tree.query(candidates)[0].max()

    whole = measures()
    monkeypatch.setattr(sampling, "_CANDIDATES_AT_ONCE", 4000)
    assert measures() == pytest.approx(whole, rel=0.1)
