"""Clouds from files, Datasets and lists of unequal sizes, against the same clouds in an array."""

import random
import sys
import types

import h5py
import numpy as np
import pytest
import torch
from torch.utils import data

from pointcloud_manifold.learning import PartSegmenter, part_iou
from tests.learning.models import (
    CLOUDS,
    LABELS,
    Apply,
    assert_same_model,
    embedding,
    interrupt,
    small,
)

PAIRS = data.TensorDataset(torch.tensor(CLOUDS), torch.tensor(LABELS))
UNEQUAL = [cloud[: 13 + index] for index, cloud in enumerate(CLOUDS)]


class Items(data.Dataset):
    """Makes each item by a function of its index, and notes which were asked for."""

    def __init__(self, make, count=12):
        self.make, self.count, self.asked = make, count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.asked.append(index)
        return self.make(index)


class Table:
    """Rows of plain lists, in an object that has a shape and is no Dataset, as Hugging Face's."""

    shape = (12, 2)

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return {"points": CLOUDS[index].tolist(), "label": int(LABELS[index])}


def jittered(index):
    return CLOUDS[index] + 0.01 * (np.random.rand(24, 3) + random.random() + torch.rand(1).item())  # noqa: NPY002


def supervised(**settings):
    return embedding(supervised=True, validation_fraction=0.25, **settings)


def test_files_give_the_model_of_an_array(tmp_path):
    expected = supervised().fit(CLOUDS, LABELS)
    np.save(tmp_path / "clouds.npy", CLOUDS)
    with h5py.File(tmp_path / "clouds.h5", "w") as file:
        file["data"] = CLOUDS
        for clouds in (np.load(tmp_path / "clouds.npy", mmap_mode="r"), file["data"]):
            assert_same_model(supervised().fit(clouds, LABELS), expected)
            np.testing.assert_array_equal(expected.transform(clouds), expected.transform(CLOUDS))


@pytest.mark.parametrize(
    "clouds",
    [
        PAIRS,
        Table(),
        data.DataLoader(PAIRS, batch_size=5, shuffle=True),
        Items(lambda i: {"points": CLOUDS[i], "label": "abc"[LABELS[i]]}),
        Items(lambda i: types.SimpleNamespace(pos=CLOUDS[i], y=torch.tensor([LABELS[i]]))),
        data.DataLoader(range(12), collate_fn=lambda rows: (CLOUDS[rows], LABELS[rows])),
    ],
)
def test_datasets_give_the_model_of_an_array_and_bring_their_labels(clouds):
    model = supervised().fit(clouds)
    assert_same_model(model, supervised().fit(CLOUDS, LABELS))
    np.testing.assert_array_equal(model.transform(clouds), model.transform(CLOUDS))


def test_a_loader_keeps_to_the_rows_of_its_sampler():
    loader = data.DataLoader(PAIRS, sampler=data.SubsetRandomSampler([1, 4, 5, 8, 9]))
    assert_same_model(small().fit(loader), small().fit(CLOUDS[[1, 4, 5, 8, 9]]))


def test_items_of_one_class_cannot_supervise():
    with pytest.raises(ValueError, match=r"labels must hold 2 classes or more, got only \[0\]"):
        supervised().fit(Items(lambda i: (CLOUDS[i], 0)))


def test_a_fit_reads_a_sample_and_its_batches_and_no_more():
    clouds = Items(lambda i: CLOUDS[i % 12], count=10**6)
    small().fit(clouds)
    assert len(clouds.asked) < 1200


def test_a_memory_map_is_checked_only_where_it_is_read(tmp_path):
    clouds = np.memmap(tmp_path / "clouds", float, "w+", shape=(50_000, 4, 1))
    clouds[:], clouds[777] = np.arange(4)[:, None], np.nan
    model = small().fit(clouds)
    with pytest.raises(ValueError, match=r"clouds\[777\] must be finite"):
        model.transform(clouds)


@pytest.mark.skipif(sys.platform != "linux", reason="forks, which starts workers quickly")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_random_transforms_follow_the_seed_through_workers_and_a_resume(tmp_path, steps):
    settings = {"n_steps": 7, "checkpoint_every": 3, "validation_fraction": 0.25}
    states = random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()  # noqa: NPY002
    expected = small(**settings).fit(Items(jittered))
    assert (random.getstate(), np.random.get_state()[2], torch.get_rng_state().tolist()) == states  # noqa: NPY002
    loader = data.DataLoader(Items(jittered), num_workers=1, multiprocessing_context="fork")
    model = small(**settings, checkpoint_dir=tmp_path)
    steps.before[steps.count + 4] = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.fit(loader)
    assert_same_model(model.fit(loader), expected)
    assert steps.count == 7 + 4 + 4
    assert not loader.dataset.asked


def test_unequal_clouds_are_drawn_afresh_in_training_and_encoded_whole():
    seen = []

    def note(clouds):
        seen.extend(clouds.numpy().copy())
        return clouds.amax(1)[:, :2]

    model = small(encoder=Apply(note), n_steps=6, batch_size=12, precision="64-true").fit(UNEQUAL)
    assert model.n_points_ == 18
    centre, scale = (x.numpy() for x in model.encoder_.units.buffers())
    drawn = [[] for _ in UNEQUAL]
    for cloud in seen[-6 * 12 :]:
        gaps = np.abs((cloud * scale + centre)[:, None, None] - CLOUDS).max(-1)
        _, owners, rows = np.nonzero(gaps < 1e-12)
        (owner,) = set(owners)
        assert len(set(rows)) == min(18, len(UNEQUAL[owner]))
        drawn[owner] += rows.tolist()
    assert set(drawn[0]) == set(range(13))
    assert len(set(drawn[-1])) > 18
    expected = [((cloud - centre) / scale).max(0)[:2] for cloud in UNEQUAL]
    np.testing.assert_allclose(model.transform(UNEQUAL), expected)
    assert model.score(UNEQUAL) == pytest.approx(np.mean([model.score([x]) for x in UNEQUAL]))
    assert small(n_points=7).fit(UNEQUAL).inverse_transform([0, 0]).shape == (7, 3)


def test_the_parts_stay_with_their_points(tmp_path):
    encoder = embedding(latent_dim=32).fit(CLOUDS).encoder_
    parts = [np.where(cloud[:, 2] > 0.5, "top", "leg") for cloud in UNEQUAL]
    settings = {"n_points": 10, "n_steps": 60, "learning_rate": 0.03, "widths": (16,)}
    settings |= {"progress_bar": False, "random_state": 0}
    model = PartSegmenter(encoder, **settings, checkpoint_dir=tmp_path).fit(UNEQUAL, parts)
    assert [len(x) for x in model.predict(UNEQUAL)] == [len(x) for x in UNEQUAL]
    assert model.score(UNEQUAL, parts) > 0.8
    triples = Items(lambda i: (UNEQUAL[i], LABELS[i], parts[i]))
    other = PartSegmenter(encoder, **settings).fit(triples)
    np.testing.assert_array_equal(other.loss_curve_, model.loss_curve_)
    assert other.score(triples) == PartSegmenter.load(tmp_path).score(UNEQUAL, parts)
    with pytest.raises(ValueError, match=r"the parts of clouds\[0\] must have shape \(13,\)"):
        other.fit(UNEQUAL, parts[::-1])


def test_a_segmenters_checkpoint_takes_other_categories_but_not_other_parts(tmp_path):
    encoder, parts = embedding().fit(CLOUDS).encoder_, CLOUDS > 0.5
    model = PartSegmenter(encoder, n_steps=2, progress_bar=False, checkpoint_dir=tmp_path)
    items = Items(lambda i: (CLOUDS[i], parts[i, :, 0]))
    assert model.fit(items).fit(items, categories=LABELS).predict(items, LABELS).shape == (12, 24)
    with pytest.raises(ValueError, match="another run: clouds is"):
        model.fit(Items(lambda i: (CLOUDS[i], parts[i, :, 1])))


def test_the_iou_of_unequal_clouds():
    score = part_iou([[0, 0, 1], [0, 1], [2]], [[0, 1, 1], [0, 1], [0]])
    assert (score.instance_iou, score.category_iou, score.accuracy) == (0.5, 0.375, 4 / 6)


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        (iter(CLOUDS), "must have a length and be read by index"),
        (data.DataLoader(data.ChainDataset([])), "must have a length and be read by index"),
        (Items(lambda i: {"scan": CLOUDS[i]}), r"clouds\[0\] must be a cloud.*keys \['scan'\]"),
        (Items(lambda i: CLOUDS[i : i + 2]), r"clouds\[0\] must be one cloud"),
        (Items(lambda i: CLOUDS[i] * (1000 if i == 7 else 1)), "clouds.*7"),
        (Items(None, count=0), "at least one cloud"),
        (data.DataLoader(PAIRS, sampler=data.WeightedRandomSampler([1] * 12, 12)), "own batches"),
    ],
)
def test_bad_sources(clouds, message):
    with pytest.raises(ValueError, match=message):
        small().fit(clouds)


def test_a_loaders_own_batch_size_draws_a_warning():
    with pytest.warns(UserWarning, match="batch_size=4: set that.*DataLoader's 6") as caught:
        small().fit(data.DataLoader(PAIRS, batch_size=6))
    assert caught[0].filename == __file__
