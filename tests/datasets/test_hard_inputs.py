import numpy as np
import pytest
from scipy.spatial.distance import pdist

from pointcloud_manifold import datasets
from tests.datasets.arrays import ARRAY_KINDS

X = np.random.default_rng(0).integers(1, 60, size=(30, 3)).astype(float)
TRIANGLES = [[0, 1, 2], [3, 4, 5]]
#: Each function of a cloud, and the power of length that its result has.
CALLS = {
    "fewer": (lambda x: datasets.resample(x, 7, 0), 1),
    "more": (lambda x: datasets.resample(x, 50, 0), 1),
    "curve": (lambda x: datasets.resample_curve(x, 40, closed=False), 1),
    "thin": (lambda x: datasets.thin(x, 7, 0), 1),
    "sphere": (datasets.normalize, 0),
    "diameter": (lambda x: datasets.normalize(x, "diameter"), 0),
    "noise": (lambda x: datasets.add_noise(x, 0.1, random_state=0), 1),
    "turn": (lambda x: datasets.augment(x, random_state=0), 1),
    "mesh": (lambda x: datasets.sample_mesh(x, TRIANGLES, 20, random_state=0), 1),
}
pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("name", CALLS)
def test_every_kind_of_array_gives_the_same(name):
    call, cloud = CALLS[name][0], X.copy()
    for kind, convert in ARRAY_KINDS.items():
        found = call(convert(cloud))
        # torch draws other numbers in single precision.
        expected = call(X.astype(found.dtype) if name == "turn" else X)
        np.testing.assert_allclose(found, expected, atol=1e-5, err_msg=kind)
    np.testing.assert_array_equal(cloud, X)


@pytest.mark.parametrize("unit", [2.0**-30, 2.0**30])
@pytest.mark.parametrize("name", CALLS)
def test_any_units(name, unit):
    call, degree = CALLS[name]
    np.testing.assert_allclose(call(unit * X) / unit**degree, call(X), atol=1e-12)


@pytest.mark.parametrize("name", [name for name in CALLS if name != "mesh"])
def test_empty_batches_and_collinear_repeats(name):
    call = CALLS[name][0]
    assert call(np.ones((2, 0, 30, 3))).shape == (2, 0, *call(X).shape)
    assert np.isfinite(call(np.sort(X[:, :1] // 9, 0) * [1, 2, 3])).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", CALLS)
def test_numbers_that_are_not_finite_are_named(name, bad):
    with pytest.raises(ValueError, match=r"must be finite, got \w+ at index \(30, 0\)"):
        CALLS[name][0](np.r_[X, [[bad, 0, 0]]])


@pytest.mark.parametrize("dim", [2, 3, 6])
def test_the_diameter_of_a_round_cloud(dim):
    rng = np.random.default_rng(dim)
    cloud = rng.normal(size=(1500, dim))
    cloud *= rng.uniform(0.999, 1, (1500, 1)) / np.linalg.norm(cloud, axis=1, keepdims=True)
    assert pdist(datasets.normalize(cloud, "diameter")).max() == pytest.approx(1, rel=1e-14)


@pytest.mark.parametrize(("unit", "origin"), [(1e-6, 0), (1e3, 0), (1, 5e6)])
@pytest.mark.parametrize("name", ["fewer", "thin", "sphere", "diameter", "mesh"])
def test_micrometres_millimetres_and_maps_in_single_precision(name, unit, origin):
    call, degree = CALLS[name]
    found = call(np.float32(unit * X + origin)).astype(float)
    np.testing.assert_allclose((found - degree * origin) / unit**degree, call(X), atol=1e-4)


def test_large_samples_are_drawn_in_independent_parts():
    cloud = datasets.sample_mesh(np.eye(3), [[0, 1, 2]], 1_500_000, even=False, random_state=0)
    assert len(np.unique(cloud[:, 0])) == len(cloud)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: datasets.normalize(np.stack([[X, 0 * X]])), r"clouds\[0, 1\] has no size"),
        (lambda: datasets.resample(X, 10**9), "n_points must be at most 10,000,000"),
        (lambda: datasets.resample(np.tile(X, (99, 1, 1)), 10**7), "but the limit is"),
        (lambda: datasets.resample([X] * 99, 10**7), "but the limit is"),
        (lambda: datasets.resample_curve([[0, 0], [1, 0]] * 50, 100), "runs over itself"),
        (lambda: datasets.resample_curve(X, 9, closed="no"), "closed must be True or False"),
        (lambda: datasets.sample_mesh(X, TRIANGLES, 9, even="no"), "even must be True or False"),
        (lambda: datasets.make_shape("box", width=1e-200), "width must be between"),
        (lambda: datasets.make_shapes(10**12), "but the limit is"),
        (lambda: datasets.make_shapes(2, classes=None), "classes must be"),
        (lambda: datasets.make_shapes(2, ranges={"box": (1, 2)}), "ranges must be like"),
        (lambda: datasets.make_shapes(2, ranges={"box": {"width": 1}}), r"\(low, high\)"),
        (lambda: datasets.make_part_set(sizes=(10**12, 0, 0)), "but the limit is"),
        (lambda: datasets.make_clustering_set(sizes=(1, [1], 1)), "each of sizes must be"),
        (lambda: datasets.CloudSet(X[None].astype(str)), "points must be real numbers"),
        (lambda: datasets.read_cloud(None), "path must be a string or a path"),
        (lambda: datasets.read_mesh(3), "path must be a string or a path"),
        (lambda: datasets.write_cloud(X, "a.ply"), "path must be a string or a path"),
        (lambda: datasets.load_archive(None), "paths must be a string or a path"),
        (lambda: datasets.load_folder(None), "folder must be a string or a path"),
        (lambda: datasets.load_hdf5(None), "folder must be a string or a path"),
        (lambda: datasets.load_scanobjectnn(None), "folder must be a string or a path"),
        (lambda: datasets.load_shapenet_part(None), "folder must be a string or a path"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
