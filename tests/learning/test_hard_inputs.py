from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from pointcloud_manifold import learning
from tests.learning.models import CLOUDS, LABELS, embedding, small

CODES = np.random.default_rng(0).normal(size=(12, 3)) + 9 * np.eye(3)[LABELS]
PARTS = (CLOUDS[..., 2] > 0.5).astype(int)


def segmenter(encoder):
    return learning.PartSegmenter(encoder, widths=(4,), n_steps=2, progress_bar=False)


@pytest.fixture(scope="module")
def autoencoder():
    return small().fit(CLOUDS)


@pytest.fixture(scope="module")
def embedded():
    return embedding(reconstruction_weight=0.5).fit(CLOUDS)


@pytest.mark.parametrize("unit", [1e-6, 1e3, 1e9])
def test_small_and_large_units_in_single_precision(unit):
    clouds = CLOUDS.astype("f4")
    plain, scaled = (small(n_steps=2).fit(x) for x in (clouds, unit * clouds))
    np.testing.assert_allclose(scaled.transform(unit * clouds), plain.transform(clouds), atol=1e-4)
    assert scaled.score(unit * clouds) / unit**2 == pytest.approx(plain.score(clouds), rel=1e-5)


@pytest.mark.parametrize("make", [small, embedding])
@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        (1e20 * CLOUDS, "express the coordinates in other units"),
        (1e-20 * CLOUDS, "express the coordinates in other units"),
        (CLOUDS[:, :1], "must have distinct points"),
        (CLOUDS[:, :1].repeat(24, 1), "must have distinct points"),
    ],
)
def test_clouds_that_cannot_be_learned(make, clouds, message):
    with pytest.raises(ValueError, match=message):
        make().fit(clouds)


@pytest.mark.parametrize("make", [small, embedding])
@pytest.mark.parametrize("clouds", [CLOUDS[:, :2], CLOUDS * [1, 0, 0], CLOUDS.repeat(2, 1)])
def test_degenerate_clouds_can_be(make, clouds):
    assert np.isfinite(make(n_steps=2).fit_transform(clouds)).all()


def test_map_coordinates_in_single_precision():
    origin = np.float32([5e5, 4.2e6, 300])
    clouds = (100 * CLOUDS + origin).astype("f4")
    codes = (small(n_steps=2).fit_transform(x) for x in (clouds, clouds - origin))
    np.testing.assert_allclose(*codes, atol=0.02)


def test_input_that_overflows_the_networks(autoencoder, embedded):
    parts = segmenter(embedded.encoder_).fit(CLOUDS, PARTS)
    methods = autoencoder.transform, autoencoder.score, embedded.transform, parts.predict
    for method in (*methods, embedded.critical_points):
        with pytest.raises(ValueError, match="clouds made the network's output NaN"):
            method(1e40 * CLOUDS)
    for method, dim in [(autoencoder.inverse_transform, 2), (embedded.decode, 8)]:
        with pytest.raises(ValueError, match="codes made the network's output NaN"):
            method(np.full(dim, 1e40))


def test_threads_share_a_model(autoencoder, embedded):
    def use(clouds):
        codes = autoencoder.transform(clouds), embedded.encode(clouds)
        return autoencoder.inverse_transform(codes[0]), embedded.decode(codes[1])

    batches = [CLOUDS[i : i + 5, i:] for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(use, batches)), list(map(use, batches)))


def test_transform_takes_a_few_clouds_at_a_time(autoencoder):
    sizes, clouds = [], np.tile(CLOUDS[:, :1], (50, 1, 1))
    with autoencoder.encoder_.register_forward_hook(lambda _, __, z: sizes.append(len(z))):
        codes = autoencoder.transform(clouds)
    assert 1 < max(sizes) < sum(sizes) == 600
    np.testing.assert_allclose(codes[-12:], codes[:12], atol=1e-5)


def test_searches_over_an_embedding_and_a_segmenter(embedded):
    grid = {"wassersteinembedding__metric": ["sw2", "l2"]}
    pipeline = make_pipeline(embedding(n_steps=1, supervised=True), LinearSVC())
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(CLOUDS, LABELS)
    assert search.predict(CLOUDS).shape == (12,)
    search = GridSearchCV(segmenter(embedded.encoder_), {"n_steps": [1]}, cv=2, error_score="raise")
    assert search.fit(CLOUDS, PARTS).predict(CLOUDS).shape == PARTS.shape


@pytest.mark.parametrize(("dtype", "unit"), [("f4", 1e-9), ("f4", 1e9), ("f8", 1e-6)])
def test_scores_of_clouds_ignore_their_unit(dtype, unit):
    clouds = (unit * CLOUDS).astype(dtype)
    np.testing.assert_array_equal(learning.nearest_class(clouds, clouds, LABELS), LABELS)
    noise = learning.surface_noise(clouds, 8) / unit
    np.testing.assert_allclose(noise, learning.surface_noise(CLOUDS, 8), rtol=1e-5)


def test_class_distances_keep_their_unit():
    found, expected = (
        learning.class_distances(x[:3], x[3:], LABELS[3:]) for x in (1e9 * CLOUDS, CLOUDS)
    )
    np.testing.assert_allclose(found, 1e18 * expected)


@pytest.mark.parametrize(
    "codes", [1e-12 * CODES, 1e12 * CODES, CODES + 1e9, CODES.astype(int), CODES.astype("f2")]
)
def test_scores_of_codes_ignore_their_unit_and_type(codes):
    labels = torch.tensor(LABELS).bfloat16()
    assert learning.svm_transfer(codes, labels, codes, labels).accuracy == 1
    assert learning.gmm_clustering(codes, codes, labels, n_init=1).ari == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: learning.nearest_class(1e30 * CLOUDS, CLOUDS, LABELS), "in other units"),
        (lambda: learning.gmm_clustering(*[np.eye(12, 20_000)] * 2, LABELS), "fewer dimensions"),
        (lambda: learning.gmm_clustering(CODES, CODES, LABELS + np.inf), "whole numbers.*inf"),
        (lambda: learning.gmm_clustering(CODES, CODES, [[0], [0, 1]]), "test_labels.*rectangular"),
        (lambda: learning.part_iou([[0], [0, 1]], PARTS), r"sizes .*24\] for \[1 2\]"),
    ],
)
def test_refusals_of_the_scores(call, message):
    with pytest.raises(ValueError, match=message):
        call()
