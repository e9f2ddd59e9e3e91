import copy

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.metrics import jaccard_score

from pointcloud_manifold.datasets import make_part_set
from pointcloud_manifold.learning import PartSegmenter, part_iou
from pointcloud_manifold.nn import SharedMLPEncoder
from tests.learning.models import ROOT, embedding

DATA = make_part_set(64, sizes=(32, 0, 16), random_state=0)
TRAIN, TEST = DATA["train"], DATA["test"]


@pytest.fixture(scope="module")
def encoder():
    return embedding(latent_dim=32).fit(TRAIN).encoder_


def segmenter(encoder, **settings):
    defaults = {"n_steps": 60, "batch_size": 8, "learning_rate": 0.03, "widths": (32,)}
    return PartSegmenter(encoder, **defaults | settings, progress_bar=False, random_state=0)


def test_the_generated_parts_lie_where_they_belong():
    data = make_part_set(400, sizes=(8, 0, 0), random_state=1)
    np.testing.assert_allclose(np.linalg.norm(data.points, axis=2).max(1), 1)
    upwards = {"table": [1, 0], "chair": [3, 2, 4], "lamp": [5, 6, 7], "airplane": [9, 10]}
    for cloud, parts, label in zip(data.points, data.parts, data.labels, strict=True):
        heights = [cloud[parts == part, 2] for part in upwards[data.class_names[label]]]
        ranges = np.ravel([(x.min(), x.max()) for x in heights])
        assert (np.diff(ranges) > -1e-9).all()


def test_the_head_learns_and_the_encoder_stays_frozen(encoder):
    before = copy.deepcopy(encoder.state_dict())
    model = clone(segmenter(encoder)).fit(TRAIN, TRAIN.parts.astype(str), TRAIN.labels)
    assert model.score(TEST, TEST.parts.astype(str), TEST.labels) > 0.6
    torch.testing.assert_close(model.encoder_.state_dict(), before, rtol=0, atol=0)
    assert set(model.predict(TEST, np.zeros(16)).ravel()) == {"0", "1"}
    with pytest.raises(ValueError, match=r"among those given to fit, \[0, 1, 2, 3\], got 4"):
        model.predict(TEST, TEST.labels + 1)


def test_a_checkpoint_knows_its_encoder_and_parts(encoder, tmp_path):
    segmenter(encoder, n_steps=1, checkpoint_dir=tmp_path).fit(TRAIN, TRAIN.parts)
    other = copy.deepcopy(encoder)
    other.units.scale *= 2
    for given, parts, cause in [
        (other, TRAIN.parts, "encoder_weights"),
        (encoder, -TRAIN.parts, "parts"),
    ]:
        with pytest.raises(ValueError, match=f"another run: {cause}"):
            segmenter(given, n_steps=1, checkpoint_dir=tmp_path).fit(TRAIN, parts)


@pytest.mark.parametrize("kind", [int, str, bytes, "T"])
def test_a_loaded_model_is_whole(encoder, tmp_path, kind):
    if kind == "T" and not hasattr(np.dtypes, "StringDType"):
        pytest.skip("needs NumPy 2")
    parts, categories = TRAIN.parts.astype(kind), TRAIN.labels.astype(kind)
    model = segmenter(encoder, n_steps=2).fit(TRAIN, parts, categories)
    model.set_params(widths=[5]).save(tmp_path / "model")
    loaded = PartSegmenter.load(tmp_path / "model")
    assert repr(loaded.get_params()) == repr(model.get_params())
    np.testing.assert_array_equal(loaded.loss_curve_, model.loss_curve_)
    for known in (None, categories):
        found, expected = (x.predict(TRAIN, known) for x in (loaded, model))
        np.testing.assert_array_equal(found, expected, strict=True)
    again = (x.fit(TRAIN, parts).loss_curve_ for x in (loaded, model))
    np.testing.assert_array_equal(*again)


def test_an_own_encoder_is_given_to_load_again(tmp_path):
    class Own(SharedMLPEncoder):
        pass

    first, second = (Own(8, generator=torch.Generator().manual_seed(seed)) for seed in (0, 1))
    encoder = embedding(encoder=first, precision="64-true").fit(TRAIN).encoder_
    model = segmenter(encoder, n_steps=2).fit(TRAIN, TRAIN.parts)
    model.save(tmp_path / "model")
    with pytest.raises(ValueError, match="encoder must be your own module"):
        PartSegmenter.load(tmp_path / "model")
    for given in (second, encoder):
        loaded = PartSegmenter.load(tmp_path / "model", encoder=given)
        states = loaded.encoder_.state_dict(), encoder.state_dict()
        torch.testing.assert_close(*states, rtol=0, atol=0)
        np.testing.assert_array_equal(loaded.predict(TEST), model.predict(TEST))


@pytest.mark.parametrize("version", [1, 2])
def test_files_of_every_format_version_open(version):
    """These files are never written again: a new version of the format gets its own."""
    model = PartSegmenter.load(ROOT / f"tests/learning/segmenter_v{version}.safetensors")
    cloud = [[[0.5, 0.5, 0.05], [0.5, 0.5, 1.5]]]
    assert model.predict(cloud, ["table"]).tolist() == [["leg", "top"]]
    assert model.predict(cloud, ["lamp"]).tolist() == [["base", "shade"]]
    assert (model.widths, len(model.loss_curve_), model.loss_curve_[-1]) == (
        (8,),
        150,
        0.06622504442930222,
    )


def test_iou_against_scikit_learn():
    rng, categories = np.random.default_rng(0), np.array([0, 0, 0, 1])
    truth, found = rng.integers(3, size=(2, 4, 30)) + 3 * categories[:, None]
    truth[0] = found[0] = 0
    each = [
        jaccard_score(x, y, labels=3 * c + np.arange(3), average="macro", zero_division=1)
        for x, y, c in zip(truth, found, categories, strict=True)
    ]
    score = part_iou(truth, found, categories)
    assert each[0] == 1
    assert score.instance_iou == pytest.approx(np.mean(each))
    assert score.category_iou == pytest.approx((np.mean(each[:3]) + each[3]) / 2)
    assert score.accuracy == np.mean(truth == found)


def test_without_categories_a_shape_gains_nothing_from_the_parts_of_others():
    """Scikit-learn's searches score without them."""
    assert part_iou(TEST.parts, 0 * TEST.parts - 1).instance_iou == 0
    found = np.roll(TEST.parts, 1, axis=1)
    assert part_iou(TEST.parts, found) == part_iou(TEST.parts, found, TEST.labels)
    chain = np.array([list("aabb"), list("ccbb"), list("ddcc"), list("eeee")])
    assert part_iou(chain, chain[:, ::-1]) == part_iou(chain, chain[:, ::-1], [0, 0, 0, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda e: segmenter(None).fit(TRAIN, TRAIN.parts), "encoder must be the encoder_"),
        (lambda e: segmenter(e).fit(TRAIN, TRAIN.labels), r"parts must have shape \(32, 64\)"),
        (lambda e: segmenter(e).fit(TRAIN.points[..., :2], TRAIN.parts), r"n_points, 3\)"),
        (lambda e: part_iou(TEST.parts, TEST.parts.astype(str)), "labels like parts"),
    ],
)
def test_bad_input(encoder, call, message):
    with pytest.raises(ValueError, match=message):
        call(encoder)
