import time

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import balanced_accuracy_score
from sklearn.svm import LinearSVC

import pointcloud_manifold as pcm
from pointcloud_manifold.learning import (
    few_label_transfer,
    noise_transfer,
    svm_transfer,
)
from pointcloud_manifold.learning.evaluation import transfer as _transfer


def blobs(n=150, dim=6, n_classes=4, seed=0):
    """Overlapping classes with correlated coordinates, as training and test sets."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(2 * n) % n_classes
    codes = rng.normal(size=(n_classes, dim))[labels] + rng.normal(size=(2 * n, dim))
    codes = codes @ rng.normal(size=(dim, dim)) + 2
    return codes[:n], labels[:n], codes[n:], labels[n:]


@pytest.mark.parametrize("n_classes", [2, 5])
def test_the_papers_protocol_is_linear_svc(n_classes):
    train, labels, test, truth = blobs(n_classes=n_classes)
    expected = LinearSVC(tol=1e-10, dual=False).fit(train, labels).predict(test)
    score = svm_transfer(train, labels, test, truth, protocol="paper")
    np.testing.assert_array_equal(score.predictions, expected)
    assert score.accuracy == np.mean(expected == truth)
    assert score.class_accuracy == pytest.approx(balanced_accuracy_score(truth, expected))
    assert (score.C, score.n_labels, score.validation_accuracy) == (1, 150, None)


def test_only_the_papers_protocol_sees_scale_and_position():
    train, labels, test, truth = data = blobs()
    turn = 1e-4 * np.linalg.qr(np.random.default_rng(0).normal(size=(6, 6)))[0]
    moved = train @ turn + 5, labels, test @ turn + 5, truth
    assert svm_transfer(*moved) == svm_transfer(*data)
    paper = [svm_transfer(*x, protocol="paper").accuracy for x in (moved, data)]
    assert paper[0] < paper[1] - 0.2


def test_validation_finds_the_large_c_that_a_faint_coordinate_needs():
    rng = np.random.default_rng(0)
    labels = np.arange(400) % 2
    codes = rng.normal(size=(400, 3)) * [1, 1, 1e-4] + labels[:, None] * [0, 0, 5e-3]
    data = codes[:200], labels[:200], codes[200:], labels[200:]
    score = svm_transfer(*data)
    assert score.accuracy > 0.95 > 0.7 > svm_transfer(*data, C=1).accuracy
    assert score.C > 16


def test_the_test_set_has_no_part_in_the_fit():
    train, labels, test, truth = blobs()
    whole = svm_transfer(train, labels, test, truth)
    other = svm_transfer(train, labels, np.r_[test[:9], 1e3 * test[9:]], truth[::-1])
    assert (other.C, other.validation_accuracy) == (whole.C, whole.validation_accuracy)
    np.testing.assert_array_equal(other.predictions[:9], whole.predictions[:9])


def test_validation_codes_are_held_out():
    train, labels, test, truth = blobs(60, 100)
    assert svm_transfer(train, labels[::-1], test, truth).validation_accuracy < 0.5


def test_an_interrupted_validation_drops_the_fits_that_have_not_begun(monkeypatch):
    costs = []

    def fit(svm, codes, classes):
        costs.append(svm.C)
        time.sleep(0.1)
        raise KeyboardInterrupt

    monkeypatch.setattr(LinearSVC, "fit", fit)
    with pytest.raises(KeyboardInterrupt):
        svm_transfer(*blobs(), C=np.arange(1, 201))
    assert 200 not in costs


def test_tensors_text_and_columns_are_accepted():
    train, labels, test, truth = data = blobs()
    names = np.array(list("abcd"))
    tensor = torch.tensor(train, requires_grad=True)
    score = svm_transfer(tensor, pd.Series(names[labels]), test.tolist(), names[truth, None])
    assert score == svm_transfer(*data)
    assert np.mean(score.predictions == names[truth]) == score.accuracy


def test_one_code_of_each_class_is_enough_and_numpys_generator_is_left_alone():
    before = repr(np.random.get_state())  # noqa: NPY002
    assert svm_transfer([[0], [1]], [0, 1], [[-1], [2]], [0, 1]).accuracy == 1
    assert repr(np.random.get_state()) == before  # noqa: NPY002


def test_unseen_classes_are_errors():
    score = svm_transfer([[0], [1]], [0, 1], [[0], [0], [1], [1]], [0, 0, 7, 8], C=1)
    assert (score.accuracy, score.class_accuracy) == (0.5, pytest.approx(1 / 3))


def test_few_labels_are_stratified_nested_and_miss_no_class():
    classes = np.repeat([0, 1, 2], [700, 297, 3])
    small, large = (
        _transfer._stratified_subset(classes, share, np.random.default_rng(0))
        for share in (0.01, 0.1)
    )
    assert (len(small), len(large)) == (10, 100)
    assert set(small) < set(large)
    assert set(classes[small]) == {0, 1, 2}
    np.testing.assert_allclose(np.bincount(classes[large]), [70, 29.7, 1], atol=1)


def test_accuracy_grows_with_the_labels():
    scores = few_label_transfer(*blobs(300), shares=(1.0, 0.001), n_draws=2)
    assert [score.draws[0].n_labels for score in scores.values()] == [300, 4]
    assert scores[1.0].mean > scores[0.001].mean + 0.1
    first, second = (draw.accuracy for draw in scores[0.001].draws)
    assert scores[0.001].std == pytest.approx(abs(first - second) / 2)
    assert first != second


def test_noise_reaches_both_sets_and_each_level_its_encoder():
    rng, labels, seen = np.random.default_rng(0), np.arange(60) % 2, []
    clouds = rng.normal(size=(60, 16, 3)) + 3 * labels[:, None, None]

    def centres(x):
        seen.append(x)
        return x.mean(1)

    data, options = (clouds, labels, clouds, labels), {"noise": pcm.datasets.add_noise, "C": 1}
    scores = noise_transfer({0: lambda x: x[:, 0], 30: centres}, *data, **options)
    assert scores[0].accuracy > 0.9 > 0.7 > scores[30].accuracy
    assert len(seen) == 2
    assert min(np.std(seen[0] - seen[1]), *(np.std(x - clouds) for x in seen)) > 10
    assert list(noise_transfer(centres, *data, **options)) == [0.01, 0.05, 0.1, 0.2]
    with pytest.raises(ValueError, match=r"for the level 0\.1: got NoneType"):
        noise_transfer({0: centres}, *data, levels=[0, 0.1], **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_codes": np.full((150, 6), np.nan)}, "train_codes must be finite"),
        ({"train_codes": np.ones((150, 6))}, "150 times the same code"),
        ({"train_codes": np.ones((150, 6, 3))}, r"train_codes must have shape \(N, dim\)"),
        ({"test_codes": np.ones((150, 5))}, r"test_codes must have shape \(N, 6\)"),
        ({"train_labels": np.zeros(150)}, "2 classes or more"),
        ({"train_labels": np.arange(9)}, r"train_labels must have shape \(150,\), got \(9,\)"),
        ({"train_labels": [0, 1, np.nan] * 50}, "whole numbers or text, got nan"),
        ({"train_labels": ["a", "b", None] * 50}, "whole numbers or text, got None"),
        ({"test_labels": ["0", "1"] * 75}, "must share classes"),
        ({"protocol": "raw"}, "protocol must be one of"),
        ({"C": [1, 0]}, "C must be a positive"),
        ({"C": []}, "at least one"),
        ({"label_share": 5}, "label_share must be at most 1"),
    ],
)
def test_bad_input_is_named(change, message):
    names = "train_codes", "train_labels", "test_codes", "test_labels"
    with pytest.raises(ValueError, match=message):
        svm_transfer(**dict(zip(names, blobs(), strict=True)) | change)
