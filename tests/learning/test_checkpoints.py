import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from pointcloud_manifold.nn import Augmentation, IsometricRegularizer, make_networks
from pointcloud_manifold.nn.losses.contrastive import TEMPERATURES
from tests.learning.models import (
    CLOUDS,
    LABELS,
    ROOT,
    assert_same_model,
    busy,
    busy_embedding,
    child_environment,
    embedding,
    interrupt,
    own_networks,
    small,
)

# The second checkpoint is on its way to the disk when the process dies.
KILLED = """
import os, signal, sys
from tests.learning.models import CLOUDS, busy, own_networks

first = os.path.join(sys.argv[1], "checkpoint.safetensors")
os.fsync = lambda _: os.path.exists(first) and os.kill(os.getpid(), signal.SIGKILL)
busy(**own_networks(), checkpoint_dir=sys.argv[1]).fit(CLOUDS)
"""


def spoil(value):
    """Return a function that sets the last weights that an optimizer holds: the decoder's bias."""
    return lambda optimizer: optimizer.param_groups[0]["params"][-1].data.fill_(value)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_ends_where_an_unbroken_one_does(tmp_path, steps):
    run = subprocess.run([sys.executable, "-c", KILLED, tmp_path], env=child_environment())
    assert run.returncode == -signal.SIGKILL
    assert list(tmp_path.glob("*.partial"))
    resumed = busy(**own_networks(), checkpoint_dir=tmp_path).fit(CLOUDS)
    assert steps.count == 6
    assert not list(tmp_path.glob("*.partial"))
    assert_same_model(resumed, busy(**own_networks()).fit(CLOUDS))


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_an_interrupted_run_goes_on_and_a_finished_one_is_kept(tmp_path, steps, precision):
    model = busy(checkpoint_dir=tmp_path / "new" / "folder", precision=precision)
    steps.before[7] = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.fit(CLOUDS)
    # Without a seed of its own, a run takes the checkpoint's.
    model.set_params(random_state=None, checkpoint_every=2, decoder_widths=[16]).fit(CLOUDS)
    model.fit(CLOUDS)
    assert steps.count == 7 + 3
    assert_same_model(model, busy(precision=precision).fit(CLOUDS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"clouds": CLOUDS[::-1]}, r"clouds is '\(12, 24, 3\).*digest"),
        ({"validation_clouds": CLOUDS}, "validation_clouds is None there"),
        ({"learning_rate": 0.1}, "learning_rate is 0.002 there and 0.1 here"),
        ({"n_steps": 3}, "n_steps is 2 there and 3 here"),
        ({"augmentation": Augmentation()}, "augmentation is None there and 'Augmentation.*up_axis"),
        ({"random_state": 1}, "random_state gave it another seed"),
        (own_networks(1), "began with other weights"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused_and_kept(tmp_path, change, cause):
    model = small(**own_networks(), n_steps=2, checkpoint_dir=tmp_path).fit(CLOUDS)
    before = (tmp_path / "checkpoint.safetensors").read_bytes()
    data = {name: value for name, value in change.items() if "clouds" in name}
    model.set_params(**{name: value for name, value in change.items() if name not in data})
    with pytest.raises(ValueError, match=f"checkpoint of another run: .*{cause}"):
        model.fit(**{"clouds": CLOUDS} | data)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == before


def test_an_unseeded_run_may_resume_with_freshly_built_modules(tmp_path):
    settings = {"random_state": None, "checkpoint_dir": tmp_path}
    first = small(**own_networks(0), **settings).fit(CLOUDS)
    with pytest.warns(UserWarning, match="began with other weights"):
        assert_same_model(small(**own_networks(1), **settings).fit(CLOUDS), first)


def test_only_the_users_own_initial_weights_must_be_the_same(tmp_path, monkeypatch):
    """Ours come from sums over the data, which another processor rounds differently."""
    model = small(decoder=own_networks()["decoder"], checkpoint_dir=tmp_path)
    expected, var_mean = model.fit(CLOUDS).score(CLOUDS), torch.var_mean
    monkeypatch.setattr(
        torch, "var_mean", lambda *args, **kw: tuple(x * 1.0001 for x in var_mean(*args, **kw))
    )
    assert model.fit(CLOUDS).score(CLOUDS) == expected


def test_two_fits_cannot_share_a_folder(tmp_path, steps):
    steps.before[0] = lambda _: small(checkpoint_dir=tmp_path).fit(CLOUDS)
    with pytest.raises(ValueError, match="in use by another fit"):
        small(checkpoint_dir=tmp_path).fit(CLOUDS)


def test_a_truncated_checkpoint_is_refused(tmp_path):
    model, path = small(checkpoint_dir=tmp_path).fit(CLOUDS), tmp_path / "checkpoint.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        model.fit(CLOUDS)


@pytest.mark.parametrize(
    ("step", "value", "cause"),
    [(4, np.nan, "the loss"), (5, np.nan, "the weights"), (5, 1e30, "the loss")],
)
@pytest.mark.usefixtures("path")
def test_divergence_keeps_the_last_good_checkpoint(tmp_path, steps, step, value, cause):
    steps.before[step] = spoil(value)
    settings = {"regularizer": "points", "validation_fraction": 0}
    model = busy(checkpoint_dir=tmp_path, **settings)
    with pytest.raises(FloatingPointError, match=rf"{cause}.* after {step + 1} .*keeps step 3"):
        model.fit(CLOUDS)
    kept = safetensors.torch.load_file(tmp_path / "checkpoint.safetensors")
    assert kept["module/decoder.output.bias"].abs().max() < 10
    assert_same_model(model.fit(CLOUDS), busy(**settings).fit(CLOUDS))


@pytest.mark.parametrize(("value", "cause"), [(1e30, "turned NaN or infinite"), (1e9, "rose from")])
def test_divergence_in_the_last_step_raises_too(tmp_path, steps, value, cause):
    steps.before[8] = spoil(value)
    model = busy(checkpoint_dir=tmp_path, validation_fraction=0)
    with pytest.raises(FloatingPointError, match=rf"the loss {cause}.* after 9 .*keeps step 6"):
        model.fit(CLOUDS)
    assert not hasattr(model, "encoder_")


@pytest.mark.parametrize("make", [busy, busy_embedding])
def test_a_resumed_run_keeps_the_defaults_that_it_began_with(tmp_path, steps, monkeypatch, make):
    unbroken = make().fit(CLOUDS, LABELS)
    steps.before[steps.count + 4] = interrupt
    with pytest.raises(KeyboardInterrupt):
        make(checkpoint_dir=tmp_path).fit(CLOUDS, LABELS)
    monkeypatch.setattr(IsometricRegularizer, "default_weight", lambda *_: 99.0)
    monkeypatch.setitem(TEMPERATURES, "sw2", 99.0)
    assert_same_model(make(checkpoint_dir=tmp_path).fit(CLOUDS, LABELS), unbroken)


@pytest.mark.parametrize("term", ["regularizer", "validation error"])
def test_a_nan_that_no_loss_raises_on_stops_the_run(term, monkeypatch):
    """On a GPU the losses return NaN, as they are made to here."""
    forward, model = IsometricRegularizer.forward, busy(validation_fraction=0)
    if term == "regularizer":
        monkeypatch.setattr(
            IsometricRegularizer, "forward", lambda *args, **kw: forward(*args, **kw) * np.nan
        )
    with pytest.raises(FloatingPointError, match=f"the {term} turned NaN or infinite"):
        model.fit(CLOUDS, validation_clouds=1e30 * CLOUDS)


@pytest.mark.parametrize("learning_rate", [1e5, 1e12])
def test_a_regularized_run_that_runs_away_says_that_it_diverged(learning_rate):
    model = busy(learning_rate=learning_rate)
    with pytest.raises(FloatingPointError, match=r"training diverged: .*try a learning_rate below"):
        model.fit(CLOUDS)
    assert not hasattr(model, "encoder_")


def test_a_checkpoints_weights_can_start_another_run(tmp_path):
    model = small(architecture="pointnet", checkpoint_dir=tmp_path).fit(CLOUDS)
    kept = safetensors.torch.load_file(tmp_path / "checkpoint.safetensors")
    networks = dict(zip(("encoder", "decoder"), make_networks("pointnet", 2, 24), strict=True))
    for part, network in networks.items():
        network.load_state_dict(
            {name: kept[f"module/{part}.{name}"] for name in network.state_dict()}
        )
    assert small(**networks, learning_rate=1e-30).fit(CLOUDS).score(CLOUDS) == model.score(CLOUDS)


def stored_run(folder):
    """Fit the run that the stored checkpoints hold after two of its four steps."""
    networks = {
        "encoder": nn.Flatten(),
        "decoder": nn.Sequential(nn.PReLU(), nn.Unflatten(1, (2, 2))),
    }
    settings = {"latent_dim": 4, "n_steps": 4, "checkpoint_every": 2, "checkpoint_dir": folder}
    return small(**networks, **settings).fit(np.arange(24.0).reshape(6, 2, 2) % 7)


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints_of_every_format_version_resume(tmp_path, steps, version):
    """These files are never written again: a new version of the format gets its own."""
    stored = ROOT / f"tests/learning/checkpoint_v{version}.safetensors"
    shutil.copy(stored, tmp_path / "checkpoint.safetensors")
    resumed = stored_run(tmp_path)
    assert steps.count == 2
    assert_same_model(resumed, stored_run(None), tolerance=1e-6)


@pytest.mark.parametrize(
    ("make", "name", "losses"),
    [
        (small, "autoencoder_checkpoint_v1", [1.69375, 1.44168, 1.16873, 1.22987]),
        (embedding, "embedding_checkpoint_v2", [20.15338, 22.03806, 6.14849, 12.38397]),
    ],
)
def test_earlier_checkpoints_resume_under_their_own_recipe(tmp_path, steps, make, name, losses):
    """The code that wrote these files, with its defaults, went on to these losses."""
    shutil.copy(ROOT / f"tests/learning/{name}.safetensors", tmp_path / "checkpoint.safetensors")
    model = make(n_steps=6, checkpoint_every=2, checkpoint_dir=tmp_path)
    steps.before[3] = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.fit(CLOUDS)
    np.testing.assert_allclose(model.fit(CLOUDS).loss_curve_[2:], losses, rtol=1e-3)
    assert steps.count == 3 + 2
    assert_same_model(type(model).load(tmp_path), model)
