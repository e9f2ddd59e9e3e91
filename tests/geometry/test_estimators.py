"""geomstats' estimators, on points along geodesics through one centre, where answers are known."""

import pathlib
import re
import textwrap

import geomstats.backend as gs
import numpy as np
import pytest
from geomstats.geometry.euclidean import Euclidean
from geomstats.learning.agglomerative_hierarchical_clustering import (
    AgglomerativeHierarchicalClustering,
)
from geomstats.learning.frechet_mean import FrechetMean
from geomstats.learning.geodesic_regression import GeodesicRegression
from geomstats.learning.geometric_median import GeometricMedian
from geomstats.learning.incremental_frechet_mean import IncrementalFrechetMean
from geomstats.learning.kernel_density_estimation_classifier import (
    KernelDensityEstimationClassifier,
)
from geomstats.learning.kmeans import RiemannianKMeans
from geomstats.learning.kmedoids import RiemannianKMedoids
from geomstats.learning.knn import KNearestNeighborsClassifier
from geomstats.learning.mdm import RiemannianMinimumDistanceToMean
from geomstats.learning.online_kmeans import OnlineKMeans
from geomstats.learning.pca import TangentPCA
from geomstats.learning.preprocessing import ToTangentSpace
from geomstats.learning.riemannian_mean_shift import RiemannianMeanShift
from geomstats.learning.wrapped_gaussian_process import WrappedGaussianProcess
from geomstats.test.test_case import np_only, torch_only
from sklearn.decomposition import PCA
from sklearn.gaussian_process.kernels import DotProduct

import pointcloud_manifold as pcm
from tests.surfaces import Sphere, latent_space

MANUAL = pathlib.Path(__file__).parents[2] / "docs" / "geomstats.rst"
#: The error allowed in a distance or a coordinate: the solvers' 0.2% of moves of up to about one.
ATOL = 3e-3
#: Two clusters in normal coordinates, each along one axis; their means, and their medians' rows.
CLUSTERS = np.array([[0.5, 0], [0.6, 0], [1.0, 0], [0, -0.6], [0, -0.9], [0, -0.93]])
LABELS, MEANS, MEDIANS = [0, 0, 0, 1, 1, 1], [[0.7, 0], [0, -0.81]], [1, 4]
#: Normal coordinates that average to zero, so that the centre is their points' mean.
BALANCED = np.array([[1.0, 0], [-0.5, 0.2], [-0.5, -0.2]])


class Case:
    """A space, a `centre` in it, and two orthogonal `axes` there, each of the length `unit`."""

    def vectors(self, coordinates):
        return np.asarray(coordinates, float) @ self.axes

    def points(self, coordinates):
        """Return the points that have these normal coordinates."""
        return gs.array(self.exp(self.vectors(coordinates)).reshape(-1, *self.space.shape))

    def assert_at(self, points, coordinates):
        assert self.space.metric.dist(points, self.points(coordinates)).max() < ATOL


class Codes(Case):
    """The unit sphere about its pole, with `exp` in closed form."""

    unit = 1.0

    def __init__(self):
        self.space, self.centre = latent_space(Sphere()), gs.zeros(2)
        self.axes = np.array([[0.6, 0.8], [-0.8, 0.6]]) / 2

    def exp(self, vectors):
        norms = np.linalg.norm(vectors, axis=1, keepdims=True)
        return vectors * np.sinc(norms / np.pi) / np.cos(norms)


class Clouds(Case):
    """Three overlapping kernels. Points are shot, and each has its rows in another order."""

    unit = 0.5

    def __init__(self, flat=False):
        space = pcm.PointCloudStatisticalManifold(3, 2, bandwidth=0.5)
        self.space = space.flattened() if flat else space
        self.centre = gs.array([0.0, 0.0, 1.1, 0.1, 0.4, 1.0]).reshape(self.space.shape)
        axes = np.array([[-1.0, -1, 2, 0, 0, 1], [1, 0, 1, 1, 2, -1]])
        gram = axes @ np.asarray(self.space.metric.metric_matrix(self.centre)) @ axes.T
        self.axes = self.unit * np.linalg.solve(np.linalg.cholesky(gram), axes)

    def exp(self, vectors):
        ends = self.space.metric.exp(vectors.reshape(-1, *self.space.shape), self.centre)
        return np.stack([np.roll(x, 2 * i) for i, x in enumerate(np.asarray(ends))])


CASES = {"codes": Codes, "flat": lambda: Clouds(flat=True), "clouds": Clouds}
any_shape = pytest.mark.parametrize("case", ["codes", "clouds"], indirect=True)
flat_only = pytest.mark.parametrize("case", ["codes", "flat"], indirect=True)


@pytest.fixture
def case(request):
    return CASES[request.param]()


@pytest.fixture
def draws(monkeypatch):
    """A function that fixes the rows that an estimator draws from geomstats' global generator."""

    def fix(function, *rows):
        queue = iter(rows)
        monkeypatch.setattr(gs.random, function, lambda *_, **__: gs.array(next(queue)))

    return fix


def assert_close(actual, expected):
    np.testing.assert_allclose(np.ravel(actual), np.ravel(expected), rtol=0, atol=ATOL)


@any_shape
@pytest.mark.parametrize(("method", "epsilon"), [("default", 1e-8), ("adaptive", 1e-3)])
def test_frechet_mean(case, method, epsilon):
    mean = FrechetMean(case.space, method=method).set(epsilon=epsilon)
    case.assert_at(mean.fit(case.points(BALANCED)).estimate_, [[0, 0]])
    ends, weights = case.points([[1, 0], [-0.6, 0]]), gs.array([1.0, 3.0])
    case.assert_at(mean.fit(ends, weights=weights).estimate_, [[-0.2, 0]])


@any_shape
def test_k_means(case):
    points = case.points(CLUSTERS)
    k_means = RiemannianKMeans(case.space, 2, init=points[[2, 0]]).fit(points)
    assert k_means.labels_.tolist() == LABELS
    case.assert_at(k_means.cluster_centers_, MEANS)
    assert k_means.predict(case.points([[0.1, -0.4], [0.4, -0.1]])).tolist() == [1, 0]


@any_shape
def test_k_medoids(case, draws):
    draws("choice", [2, 0])
    k_medoids = RiemannianKMedoids(case.space, 2).fit(case.points(CLUSTERS))
    assert k_medoids.labels_.tolist() == LABELS
    assert k_medoids.medoid_indices_.tolist() == MEDIANS
    assert k_medoids.predict(case.points([[0.1, -0.4], [0.4, -0.1]])).tolist() == [1, 0]


@flat_only
def test_nearest_neighbours(case):
    points, query = case.points([[0, 0], [1, 0], [-0.3, 0]]), case.points([[0.52, 0]])
    assert np.linalg.norm(points - query, axis=1).argmin() == 0  # Coordinates mislead.
    knn = KNearestNeighborsClassifier(case.space, 1).fit(points, [0, 1, 0])
    assert knn.predict(query).tolist() == [1]
    distances, rows = knn.kneighbors(query, 3)
    assert rows.tolist() == [[1, 0, 2]]
    assert_close(distances, case.unit * np.array([0.48, 0.52, 0.82]))


@np_only
@flat_only
def test_tangent_pca_is_that_of_the_logarithms_coordinates(case):
    pca, points = TangentPCA(case.space, 2), case.points(BALANCED)
    pca.mean_estimator.set(epsilon=1e-8)
    scores = pca.fit(points).transform(points)
    vectors = case.vectors(BALANCED)
    left, singular, _ = np.linalg.svd(vectors, full_matrices=False)
    assert_close(pca.base_point_, case.centre)
    assert_close(pca.singular_values_, singular[:2])
    assert_close(abs(scores), abs(left * singular)[:, :2])
    case.assert_at(pca.inverse_transform(scores), BALANCED)


@flat_only
def test_pca_under_the_metric(case):
    metric = case.space.metric
    logs = np.asarray(metric.log(case.points(BALANCED), case.centre))
    root = np.linalg.cholesky(np.asarray(metric.metric_matrix(case.centre)))
    scores = PCA(2).fit_transform(logs @ root)
    assert_close(abs(scores), case.unit * abs(BALANCED))


@any_shape
def test_the_manuals_recipe_for_geodesic_regression(case):
    times = gs.array([0.0, 1.0, 3.0, 4.0])
    points = case.points([[0.4 * (t - 2), 0] for t in times])
    section = MANUAL.read_text().split("Geodesic regression\n~")[1]
    recipe, variables = re.search(r"python\n((?:\n|   .*\n)+)", section)[1], {"space": case.space}
    exec(textwrap.dedent(recipe), variables)
    regression = variables["regression"]
    regression.fit(times, points)
    assert_close(regression.intercept_, case.centre)
    assert_close(regression.coef_, case.vectors([0.4, 0]))
    case.assert_at(regression.predict(gs.array([2.5])), [[0.2, 0]])


@torch_only
@any_shape
def test_riemannian_geodesic_regression(case):
    times = gs.array([-1.0, 0.25, 0.75])
    regression = GeodesicRegression(case.space, method="riemannian", initialization="frechet")
    regression.set(tol=1e-7).fit(times, case.points([[0.8 * t, 0] for t in times]))
    assert_close(regression.intercept_, case.centre)
    assert_close(regression.coef_, case.vectors([0.8, 0]))


@any_shape
def test_geometric_median(case):
    star = [[0.9, 0], [-0.5, 0], [0, 0.7], [0, -0.4]]  # Its directions cancel at the centre.
    median = GeometricMedian(case.space, epsilon=3e-4).fit(case.points(star))
    case.assert_at(median.estimate_, [[0, 0]])


@any_shape
def test_incremental_mean_along_a_geodesic(case):
    mean = IncrementalFrechetMean(case.space).fit(case.points(CLUSTERS[:3]))
    case.assert_at(mean.estimate_, MEANS[:1])


@any_shape
def test_minimum_distance_to_mean(case):
    points = case.points(CLUSTERS)
    classifier = RiemannianMinimumDistanceToMean(case.space).fit(points, gs.array(LABELS))
    case.assert_at(classifier.mean_estimates_, MEANS)
    assert classifier.predict(points).tolist() == LABELS


@any_shape
def test_mean_shift(case, draws):
    draws("randint", MEDIANS)
    shift = RiemannianMeanShift(case.space, 0.6 * case.unit, n_clusters=2)
    shift.fit(case.points(CLUSTERS))
    case.assert_at(shift.cluster_centers_, MEANS)


@any_shape
def test_online_k_means(case, draws):
    draws("randint", [0, 3], [2], [4])  # Each centre moves half way to the point drawn.
    k_means = OnlineKMeans(case.space, 2, max_iter=2).fit(case.points(CLUSTERS))
    assert k_means.labels_.tolist() == LABELS
    case.assert_at(k_means.cluster_centers_, [[0.75, 0], [0, -0.75]])


@flat_only
def test_agglomerative_clustering(case):
    labels = AgglomerativeHierarchicalClustering(case.space, 2).fit(case.points(CLUSTERS)).labels_
    assert (labels != labels[0]).tolist() == LABELS


@flat_only
def test_kernel_density_classifier(case):
    classifier = KernelDensityEstimationClassifier(case.space)
    classifier.fit(case.points([[0, 0], [1, 0]]), [0, 1])
    assert_close(classifier.predict_proba(case.points([[0.7, 0]])), [0.3, 0.7])


@flat_only
def test_to_tangent_space(case):
    points = case.points(BALANCED)
    transformer = ToTangentSpace(case.space).fit(points, base_point=case.centre)
    vectors = transformer.transform(points)
    assert_close(vectors, case.vectors(BALANCED))
    case.assert_at(transformer.inverse_transform(vectors), BALANCED)


@any_shape
def test_wrapped_gaussian_process(case):
    times = gs.linspace(-1.0, 1.0, 5)[:, None]
    process = WrappedGaussianProcess(case.space, lambda x: gs.stack([case.centre] * len(x)))
    process.set(kernel=DotProduct(), alpha=1e-6, optimizer=None)  # A linear model is exact here.
    process.fit(times, case.points([[0.8 * float(t[0]), 0] for t in times]))
    case.assert_at(process.predict(gs.array([[0.25]])), [[0.2, 0]])


# What the manual says cannot work.


@pytest.mark.parametrize(
    "estimator",
    [
        KNearestNeighborsClassifier,
        KernelDensityEstimationClassifier,
        AgglomerativeHierarchicalClustering,
    ],
)
def test_scikit_learn_refuses_clouds_that_are_not_flat(estimator):
    case = Clouds()
    with pytest.raises(ValueError, match="dim 3"):
        estimator(case.space).fit(case.points(CLUSTERS), LABELS)


@np_only
def test_tangent_coordinates_take_clouds_for_square_matrices():
    case = Clouds()
    points = case.points(BALANCED)
    with pytest.raises(ValueError, match="could not be broadcast"):
        ToTangentSpace(case.space).fit(points, base_point=case.centre).transform(points)
    pca = TangentPCA(case.space, 2).fit(points, base_point=case.centre)
    with pytest.raises(ValueError, match="cannot reshape"):
        pca.inverse_transform(np.zeros((1, 2)))


@torch_only
@pytest.mark.filterwarnings("ignore:__array_wrap__")
def test_tangent_pca_fails_on_tensors_in_any_space():
    with pytest.raises(TypeError, match="Cannot interpret 'torch"):
        TangentPCA(Euclidean(2)).fit(gs.array(BALANCED))
