"""What each example must find. A check has its script's name, and gets its global variables."""

import numpy as np
from scipy.spatial import KDTree

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


@check
def quick_start(run):
    straight, euclidean, fisher = (length for _, length in run.paths.values())
    assert 0 < fisher <= 1.003 * min(straight, euclidean), (straight, euclidean, fisher)
    nearest = KDTree(run.codes).query(run.codes, k=[2])[1][:, 0]
    assert np.mean(run.labels[nearest] == run.labels) > 0.98  # The classes lie apart.


@check
def mesh_study(run):
    assert run.p_value < 0.01, run.p_value
    assert run.atlas.fit_errors_.max() < 0.12, run.atlas.fit_errors_
    assert 0.5 < run.difference.max() < 1.5, run.difference.max()  # The cusps differ by 1.25.


@check
def cell_study(run):
    assert run.accuracy > 0.65, run.accuracy
    gaps = [KDTree(cloud).query(cloud, k=[2])[0].max() for cloud in run.path]
    assert max(gaps) < 1.5 * max(gaps[0], gaps[-1]), gaps


@check
def two_velocities(run):
    np.testing.assert_allclose([np.linalg.norm(v) for v in run.velocities.values()], 1)
    assert 0 < 1000 * run.norms["B"] < run.norms["A"], run.norms


@check
def density_bandwidths(run):
    for row in run.rows:
        peaks = [ax.images[0].get_array().max() for ax in row[1:]]
        assert (np.diff(peaks) < 0).all(), peaks


@check
def density_kernels(run):
    images = [ax.images[0] for ax in run.rows[:, 1:].flat]
    masses = [
        image.get_array().mean() * np.diff(image.get_extent())[::2].prod() for image in images
    ]
    np.testing.assert_allclose(masses, np.ones(25), atol=0.04)


@check
def cost_of_motions(run):
    half = list(run.FACTORS).index(0.5)
    inflating, spinning, estimate = run.costs["even"].values()
    np.testing.assert_allclose([inflating[0], spinning[0]], 1, atol=0.01)
    assert inflating[half] > 0.99 > 0.1 > spinning[half] > 0.01 > estimate[half], run.costs
    assert run.costs["independent"]["spinning"][half] > 5 * spinning[half], run.costs


@check
def cylinder_to_cone(run):
    assert 0 < run.lengths["Fisher geodesic"] < 0.7 * run.lengths["straight"], run.lengths


@check
def random_walks(run):
    assert run.drifts["Euclidean"][-1] >= 2 * run.drifts["Fisher"][-1] > 0, run.drifts


@check
def mean_shapes(run):
    assert run.scores["hands"] > 0.6, run.scores


@check
def fit_with_pymanopt(run):
    (_, euclidean), (_, fisher) = run.fits.values()
    assert fisher[-1] < euclidean[-1] < fisher[0], (fisher, euclidean)


@check
def regularize_your_autoencoder(run):
    assert run.conditions["regularized"] < 1.5 < 2 < run.conditions["plain"], run.conditions


@check
def own_data(run):
    nearest = KDTree(run.codes).query(run.codes, k=[2])[1][:, 0]
    assert np.mean(run.data.labels[nearest] == run.data.labels) > 0.8


@check
def wasserstein_embedding(run):
    assert run.retrieved > 0.9, run.retrieved


@check
def critical_points(run):
    assert (run.counts.sum(1) == 256).all()
    assert (run.counts > 0).mean() < 0.1


@check
def three_interpolations(run):
    straight, *others = run.paths.values()
    for path in others:
        np.testing.assert_allclose(path[[0, -1]], straight[[0, -1]], atol=1e-5)
        assert np.abs(path - straight).max() > 1e-3
