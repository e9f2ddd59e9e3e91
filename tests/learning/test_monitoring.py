"""Lightning's loggers and callbacks on the estimators, and their progress bars."""

import itertools

import numpy as np
import pandas as pd
import pytest
from lightning.pytorch.callbacks import (
    Callback,
    EarlyStopping,
    LambdaCallback,
    ModelCheckpoint,
    Timer,
)
from lightning.pytorch.loggers import CSVLogger

import pointcloud_manifold as pcm
from pointcloud_manifold import _progress
from pointcloud_manifold.learning import PartSegmenter, PointCloudAutoencoder
from tests.learning.models import CLOUDS, assert_same_model, embedding, interrupt, small


def segmenter(**settings):
    return PartSegmenter(embedding().fit(CLOUDS).encoder_, **{"progress_bar": False} | settings)


@pytest.mark.parametrize("make", [small, embedding, segmenter])
def test_a_logger_gets_the_curves(make, tmp_path):
    logger = CSVLogger(tmp_path)
    model = make(n_steps=6, logger=logger).fit(CLOUDS, CLOUDS[..., 2] > 0.5)
    rows = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    assert rows.step.tolist() == list(range(6))
    np.testing.assert_allclose(rows.train_loss, model.loss_curve_)
    model.save(tmp_path / "model")
    assert type(model).load(tmp_path / "model").logger is None


def test_a_callback_may_use_and_save_the_model_without_changing_the_run(tmp_path):
    errors, settings = [], {"n_steps": 7, "validate_every": 3}

    def look(trainer, model):
        error = -model.score(CLOUDS[8:]) / float(model.encoder_.units.scale) ** 2
        errors.append([trainer.global_step, error, float(trainer.callback_metrics["val_loss"])])
        model.save(tmp_path / "model")

    model = small(**settings, callbacks=LambdaCallback(on_validation_end=look))
    model.fit(CLOUDS[:8], validation_clouds=CLOUDS[8:])
    assert_same_model(model, small(**settings).fit(CLOUDS[:8], validation_clouds=CLOUDS[8:]))
    expected = np.c_[[3, 6, 7], model.validation_curve_, model.validation_curve_]
    np.testing.assert_allclose(errors, expected, rtol=1e-5)
    assert PointCloudAutoencoder.load(tmp_path / "model").score(CLOUDS) == model.score(CLOUDS)


def test_early_stopping_keeps_its_count_over_a_resume_and_not_over_fits(tmp_path, steps):
    stopping = EarlyStopping("val_loss", min_delta=99, patience=3)
    settings = {"n_steps": 50, "validation_fraction": 0.25, "validate_every": 2}
    model = small(**settings, callbacks=[stopping], checkpoint_every=5, checkpoint_dir=tmp_path)
    steps.before[6] = interrupt
    with pytest.raises(KeyboardInterrupt):
        model.fit(CLOUDS)
    assert model.fit(CLOUDS).fit(CLOUDS).validation_steps_.tolist() == [2, 4, 6, 8]
    assert steps.count == 6 + 3
    assert_same_model(model, small(**settings, callbacks=[stopping]).fit(CLOUDS))


def test_a_timer_stops_a_run_and_is_left_as_it_was():
    timer = Timer({"seconds": 0}, verbose=False)
    assert len(small(callbacks=timer).fit(CLOUDS).loss_curve_) == 1
    assert timer.start_time() is timer.end_time() is None


def test_a_checkpoint_leaves_no_outdated_attributes_on_the_model_of_callbacks(tmp_path):
    seen = []
    note = LambdaCallback(on_fit_end=lambda _, model: seen.append(model.loss_curve_))
    small(callbacks=note, checkpoint_every=2, checkpoint_dir=tmp_path).fit(CLOUDS)
    assert seen == [None]


class Clipping(Callback):
    def on_after_backward(self, trainer, module):
        pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"logger": True}, "logger must be None, a Lightning logger"),
        ({"callbacks": [print]}, "callbacks must be instances of"),
        ({"callbacks": ModelCheckpoint()}, "ModelCheckpoint cannot work.*use checkpoint_dir"),
        ({"callbacks": Clipping()}, "do not call on_after_backward"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        small(**settings).fit(CLOUDS)


def test_progress_bars_and_their_two_switches(capsys, monkeypatch):
    monkeypatch.setattr(_progress, "monotonic", itertools.count(0, 10).__next__)
    small(progress_bar=True, n_init=2).fit(CLOUDS).transform(CLOUDS)
    shown = capsys.readouterr().err
    assert all(text in shown for text in ("run 2 of 2", "10/10", "Encoding", "left"))
    small(progress_bar=False).fit(CLOUDS).transform(CLOUDS)
    with pcm.progress_bars(False):
        small(progress_bar=True).fit(CLOUDS).transform(CLOUDS)
    assert capsys.readouterr() == ("", "")
