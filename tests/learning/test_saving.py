import os
import pathlib
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from sklearn.exceptions import NotFittedError

from pointcloud_manifold.learning import PointCloudAutoencoder
from tests.learning.models import CLOUDS, assert_same_model, busy, own_networks, small

load = PointCloudAutoencoder.load


@pytest.fixture(scope="module")
def model():
    return busy(n_steps=3).fit(CLOUDS)


@pytest.fixture
def file(model, tmp_path):
    model.save(tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(("dtype", "precision"), [("f4", "64-true"), ("f8", "32-true")])
def test_a_loaded_model_is_whole(tmp_path, dtype, precision):
    clouds = (CLOUDS + 100).astype(dtype)
    model = busy(precision=precision, checkpoint_dir=tmp_path / "run", decoder_widths=[8, 4])
    model.set_params(regularizer_options={"mixup": None}).fit(clouds)
    model.set_params(latent_dim=7).save(str(tmp_path / "model"))
    loaded = load(tmp_path / "model")
    assert repr(loaded.get_params()) == repr(model.get_params())
    assert_same_model(loaded, model)
    np.testing.assert_array_equal(loaded.transform(clouds), model.transform(clouds), strict=True)
    assert len(loaded.get_feature_names_out()) == 2


@pytest.mark.parametrize("kind", [np.random.default_rng, np.random.RandomState, np.int64])
def test_the_random_state_is_kept(tmp_path, kind):
    model = small(random_state=kind(3), n_steps=np.int32(1)).fit(CLOUDS)
    model.save(tmp_path / "model")
    assert_same_model(load(tmp_path / "model").fit(CLOUDS), model.fit(CLOUDS))


def test_own_modules_are_given_again(tmp_path, file):
    model = small(**own_networks(0)).fit(CLOUDS)
    model.save(tmp_path / "own")
    fresh = own_networks(1)
    assert_same_model(load(tmp_path / "own", **fresh), model)
    assert torch.equal(fresh["encoder"].head.weight, own_networks(1)["encoder"].head.weight)
    with pytest.raises(ValueError, match=r"decoder must be given to load again.*Sequential"):
        load(tmp_path / "own", encoder=fresh["encoder"])
    with pytest.raises(ValueError, match="decoder does not fit the saved weights"):
        load(tmp_path / "own", encoder=fresh["encoder"], decoder=torch.nn.Linear(2, 3))
    with pytest.raises(ValueError, match="encoder must be None"):
        load(file, encoder=fresh["encoder"])


def test_a_failed_save_leaves_the_old_file_and_nothing_else(file, monkeypatch):
    def full_disk(_):
        raise OSError("No space left on device")

    before = file.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        small().fit(CLOUDS).save(file)
    assert list(file.parent.iterdir()) == [file]
    assert file.read_bytes() == before


@pytest.mark.parametrize("length", [0, 5, 300, -1])
def test_truncated_files(file, length):
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"model\.safetensors' is truncated"):
        load(file)


def test_a_file_of_full_length_whose_end_never_arrived(file):
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        load(file)


def test_foreign_files(file):
    file.write_bytes(pickle.dumps(list(range(99))))
    with pytest.raises(ValueError, match="is no saved PointCloudAutoencoder file"):
        load(file)
    safetensors.torch.save_file({"weight": torch.ones(2)}, file)
    with pytest.raises(ValueError, match="another program's tensors"):
        load(file)


def test_a_changed_bandwidth_is_noticed(model, file):
    digits = repr(model.bandwidth_).encode()
    file.write_bytes(file.read_bytes().replace(digits, b"9" + digits[1:]))
    with pytest.raises(ValueError, match=r"damaged.*checksum"):
        load(file)


def test_bad_paths(model, tmp_path):
    with pytest.raises(NotFittedError):
        small().save(tmp_path / "model")
    for path in (tmp_path, tmp_path / "missing" / "model", None):
        with pytest.raises(ValueError, match="path must"):
            model.save(path)
    with pytest.raises(ValueError, match="got the folder"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "model")


@pytest.mark.parametrize("version", [1, 2])
def test_files_of_every_format_version_open(version):
    """These files are never written again: a new version of the format gets its own."""
    model = load(pathlib.Path(__file__).with_name(f"autoencoder_v{version}.safetensors"))
    np.testing.assert_allclose(model.transform(np.eye(3)), [2.471466, -1.266935], atol=1e-5)
    first_point = model.inverse_transform([1, -1])[0]
    np.testing.assert_allclose(first_point, [0.919463, 0.771485, -0.074113], atol=1e-5)
    assert (model.bandwidth_, model.loss_curve_[-1]) == (0.15455373861087393, 1.3304297924041748)
    assert model.validation_steps_.tolist() == list(range(2, 21, 2))
    assert (model.decoder_widths, model.regularizer_options) == ((4,), {"form": "full"})
    assert model.augmentation.scale == (0.9, 1.1)
