"""Several starts of one fit, checkpoints as models, and training a model further."""

import copy

import numpy as np
import pytest
from lightning.pytorch.callbacks import LambdaCallback

from pointcloud_manifold.learning import PartSegmenter, PointCloudAutoencoder
from tests.learning.models import CLOUDS, ROOT, assert_same_model, embedding, interrupt, small

PARTS = np.where(CLOUDS[..., 2] > 0.5, "top", "leg")


def segmenter(**settings):
    defaults = {"n_steps": 5, "widths": (8,), "progress_bar": False, "random_state": 0}
    return PartSegmenter(embedding().fit(CLOUDS).encoder_, **defaults | settings)


def outputs(model):
    return model.predict(CLOUDS) if isinstance(model, PartSegmenter) else model.transform(CLOUDS)


def test_the_run_with_the_lowest_final_loss_is_kept():
    scores = []
    note = LambdaCallback(on_fit_end=lambda _, model: scores.append(model.score(CLOUDS)))
    model = small(n_init=4, callbacks=note).fit(CLOUDS)
    assert len(set(scores)) == 4
    assert model.score(CLOUDS) == max(scores)
    assert scores[0] == small(n_init=1).fit(CLOUDS).score(CLOUDS)
    variance = CLOUDS.reshape(-1, 3).var(0).mean()
    np.testing.assert_allclose(model.init_losses_, -np.array(scores) / variance, rtol=1e-5)


@pytest.mark.parametrize(("stop", "kept"), [(4, 3), (6, 5), (14, 13)])
def test_several_runs_resume_wherever_they_stopped(tmp_path, steps, stop, kept):
    model = small(n_init=3, checkpoint_every=3, checkpoint_dir=tmp_path)
    steps.before[stop] = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.fit(CLOUDS)
    model.fit(CLOUDS).fit(CLOUDS)
    assert steps.count == stop + 15 - kept
    assert_same_model(model, small(n_init=3).fit(CLOUDS))
    assert_same_model(PointCloudAutoencoder.load(tmp_path), model)


@pytest.mark.parametrize("make", [small, embedding, segmenter])
def test_a_checkpoint_opens_as_a_model_while_its_fit_runs(make, tmp_path, steps):
    model = make(n_steps=6, checkpoint_every=3, checkpoint_dir=tmp_path)
    seen, loaded = [], []
    model.callbacks = LambdaCallback(on_train_batch_start=lambda _, x, *__: seen.append(outputs(x)))
    steps.before[steps.count + 4] = lambda _: loaded.append(type(model).load(tmp_path))
    model.fit(CLOUDS, PARTS)
    np.testing.assert_array_equal(outputs(loaded[0]), seen[3])
    np.testing.assert_array_equal(loaded[0].loss_curve_, model.loss_curve_[:3])


def test_an_earlier_checkpoint_says_how_it_becomes_a_model():
    with pytest.raises(ValueError, match=r"version 1.*repeat the call of fit"):
        PointCloudAutoencoder.load(ROOT / "tests/learning/checkpoint_v1.safetensors")


@pytest.mark.parametrize("make", [small, embedding, segmenter])
def test_a_warm_start_begins_with_the_fitted_model(make, tmp_path):
    model, seen = make().fit(CLOUDS, PARTS), []
    model.save(tmp_path / "model")
    before, loaded = outputs(model), type(model).load(tmp_path / "model")
    note = LambdaCallback(on_fit_start=lambda _, x: seen.append(outputs(x)))
    for each in (model, loaded):
        each.set_params(warm_start=True, n_steps=9, callbacks=note).fit(CLOUDS[:8], PARTS[:8])
    np.testing.assert_array_equal(seen, [before, before])
    np.testing.assert_array_equal(loaded.loss_curve_, model.loss_curve_)
    assert len(model.loss_curve_) == 9
    assert (outputs(model) != before).any()


def test_each_warm_start_draws_other_batches_and_holds_out_the_same_clouds():
    seen = []
    note = LambdaCallback(on_train_batch_start=lambda *args: seen.extend(args[2][:, 0, 0].tolist()))
    model = small(warm_start=True, n_steps=2, validation_fraction=0.3, callbacks=note)
    for _ in range(3):
        model.fit(CLOUDS)
    assert len({tuple(fit) for fit in np.reshape(seen, (3, 8))}) == 3
    assert len(set(seen)) == 8


def test_a_warm_start_lowers_the_error_and_survives_an_interruption(tmp_path, steps):
    model = small(n_steps=20).fit(CLOUDS).set_params(warm_start=True, checkpoint_every=4)
    before, unbroken = model.score(CLOUDS), copy.deepcopy(model).fit(CLOUDS)
    steps.before[steps.count + 10] = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.set_params(checkpoint_dir=tmp_path).fit(CLOUDS)
    assert model.score(CLOUDS) == before < unbroken.score(CLOUDS)
    assert_same_model(model.fit(CLOUDS), unbroken)
    with pytest.raises(ValueError, match="another run: warm_start"):
        model.fit(CLOUDS)


@pytest.mark.parametrize(
    ("make", "change", "arguments", "message"),
    [
        (small, {"latent_dim": 3}, [CLOUDS], "latent_dim is 2 for those and 3 now"),
        (small, {}, [CLOUDS[..., :2]], "in the model's 3 dimensions"),
        (small, {}, [1000 * CLOUDS], "place and units of the first fit"),
        (segmenter, {}, [CLOUDS, np.char.upper(PARTS)], r"among the fitted \['leg', 'top'\]"),
    ],
)
def test_a_warm_start_refuses_another_model_or_other_data(make, change, arguments, message):
    model = make().fit(CLOUDS, PARTS).set_params(warm_start=True, **change)
    with pytest.raises(ValueError, match=message):
        model.fit(*arguments)
