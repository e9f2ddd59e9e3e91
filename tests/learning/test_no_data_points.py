import numpy as np
import pytest

from pointcloud_manifold.learning import PartSegmenter
from pointcloud_manifold.learning.clouds import check_no_data_points
from tests.learning.models import CLOUDS, embedding, small

MAP_ORIGIN = np.array([5e5, 4.2e6, 300])
PARTS = (CLOUDS[..., 2] > 0.5).astype(int)


def marked(clouds, index, marker=-9999):
    clouds = clouds.copy()
    clouds[index] = marker
    return clouds


def scans(count=12, n_points=256):
    return np.random.default_rng(0).uniform(-1, 1, (count, n_points, 3))


def test_every_estimator_names_the_cloud_and_the_row():
    autoencoder, embedded = small(n_steps=1).fit(CLOUDS), embedding(n_steps=1).fit(CLOUDS)
    segmenter = PartSegmenter(embedded.encoder_, n_steps=1, progress_bar=False).fit(CLOUDS, PARTS)
    for use in (
        autoencoder.fit,
        embedded.fit,
        lambda clouds: segmenter.fit(clouds, PARTS),
        autoencoder.transform,
        embedded.critical_points,
        segmenter.predict,
        lambda clouds: autoencoder.fit(CLOUDS, validation_clouds=clouds),
    ):
        with pytest.raises(ValueError, match=r"no-data point in cloud 7, row 5: \[-9999.0, "):
            use(marked(CLOUDS, (7, 5)))


@pytest.mark.parametrize(
    "clouds",
    [
        marked(scans(), (3, 9)),
        marked(scans(), (3, 9, 2)),
        marked(100 * scans(), (3, 9), 9999),
        marked(1000 * scans(), (3, 9)),  # a scan in millimetres
        marked(scans() * [1000, 1000, 50] + MAP_ORIGIN, (3, 9, 2)),  # a terrain
        marked(scans().astype("f4"), (3, 9), np.finfo("f4").min),
        marked(scans(), (3, 9), np.finfo("f8").min),
        marked(50 * scans() + MAP_ORIGIN, (3, 9), 0),
        marked(50 * scans() + MAP_ORIGIN, (3, 9, 2)),
        marked(scans(), np.s_[3:, 9:200]),
        marked(scans(), np.s_[3:, 9:100, 2]),
        marked(marked(scans(), (3, 9)), (3, 50), 1e30),
        [*scans(3, 40) + MAP_ORIGIN, marked(scans(1, 500)[0], 9)],
    ],
)
def test_markers_of_any_value_and_number_are_found(clouds):
    with pytest.raises(ValueError, match="shapes has a no-data point in cloud 3, row 9:"):
        check_no_data_points(clouds, "shapes")


def test_real_data_are_accepted():
    rng = np.random.default_rng(1)
    for clouds in (
        marked(scans(), np.s_[:, :3], rng.uniform(-20, 20, (12, 3, 3))),  # stray points
        marked(scans(), np.s_[:, 50:], 0),  # padding
        marked(scans(), np.s_[0, 5:], 1e-3 * scans()[0, 5:]),  # a shape that is mostly one detail
        scans() * rng.lognormal(0, 1.5, (12, 256, 1)),  # a scanner's ranges thin out gradually
        scans() * [1000, 1, 0],
        marked((2000 * scans()).round(), (3, 9, 0), -999),  # an ordinary coordinate
        (50 * scans() + MAP_ORIGIN).astype("f4"),
        1e-6 * scans() + rng.normal(size=(12, 1, 3)),
    ):
        check_no_data_points(clouds, "clouds")
        assert np.isfinite(small(n_steps=1).fit(clouds - clouds[:, :1]).loss_curve_).all()


@pytest.mark.parametrize("factor", [1000, 0.001])
def test_every_estimator_names_a_cloud_in_other_units(factor):
    encoder = embedding(n_steps=1).fit(CLOUDS).encoder_
    for model in (small(), embedding(), PartSegmenter(encoder, n_steps=1, progress_bar=False)):
        with pytest.raises(ValueError, match=r"clouds\[7\] seems to be in other units"):
            model.fit(marked(CLOUDS, 7, factor * CLOUDS[7]), PARTS)


def test_sizes_may_cover_a_wide_range_evenly():
    clouds = CLOUDS * np.geomspace(1, 1000, len(CLOUDS))[:, None, None]
    assert np.isfinite(embedding(n_steps=1).fit(clouds).loss_curve_).all()
