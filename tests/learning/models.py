"""Small models and data for the estimator's tests, and for the processes that they start."""

import os
import pathlib
import sys

import numpy as np
import torch
from torch import nn

from pointcloud_manifold.learning import PointCloudAutoencoder, WassersteinEmbedding
from pointcloud_manifold.nn import Augmentation

ROOT = pathlib.Path(__file__).parents[2]
_rng = np.random.default_rng(0)
CLOUDS = _rng.random((12, 24, 3)) * _rng.uniform(0.5, 2, (12, 1, 3))
LABELS = np.arange(12) % 3


class Steps:
    """Counts optimizer steps. `before` maps a count to a function of the optimizer, called then."""

    def __init__(self):
        self.count, self.before = 0, {}

    def __call__(self, optimizer, args, kwargs):
        if self.count in self.before:
            self.before.pop(self.count)(optimizer)
        self.count += 1


def interrupt(_):
    raise KeyboardInterrupt


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def small(**settings):
    defaults = {"n_steps": 5, "batch_size": 4, "progress_bar": False, "random_state": 0}
    if not {"architecture", "decoder"} & settings.keys():
        defaults["decoder_widths"] = (16,)
    return PointCloudAutoencoder(**defaults | settings)


class Encoder(nn.Module):
    """Takes exactly one batch axis, draws dropout from torch, and has running statistics."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(3, 8, 1), nn.BatchNorm1d(8), nn.Dropout(0.2))
        self.head = nn.Linear(8, 2)

    def forward(self, clouds):
        return self.head(self.layers(clouds.permute(0, 2, 1)).amax(2))


def own_networks(seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 30), nn.Unflatten(1, (10, 3))]
        return {"encoder": Encoder(), "decoder": nn.Sequential(*layers)}


def busy(**settings):
    """Return a model that uses every source of randomness but dropout."""
    augmentation = Augmentation(scale=(0.9, 1.1), jitter=0.01, n_points=20)
    defaults = {"regularizer": "fisher", "augmentation": augmentation, "validation_fraction": 0.25}
    return small(**defaults | {"n_steps": 9, "checkpoint_every": 3} | settings)


def embedding(**settings):
    defaults = {"latent_dim": 8, "n_steps": 4, "batch_size": 5, "decoder_widths": (8,)}
    return WassersteinEmbedding(**defaults | {"progress_bar": False, "random_state": 0} | settings)


def busy_embedding(**settings):
    """Return an embedding with labels, a decoder and validation, on batches that split unevenly."""
    defaults = {"supervised": True, "reconstruction_weight": 0.8, "validation_fraction": 0.25}
    defaults |= {"n_steps": 6, "checkpoint_every": 3, "precision": "64-true"}
    return embedding(**defaults | settings)


def assert_same_model(found, expected, tolerance=0):
    close = {"rtol": tolerance, "atol": tolerance}
    fitted, theirs = (
        {name for name in vars(model) if name.endswith("_")} - {"latent_space_"}
        for model in (expected, found)
    )
    assert fitted == theirs
    for name in fitted:
        pair = [getattr(model, name) for model in (found, expected)]
        pair = [x.state_dict() if isinstance(x, nn.Module) else x for x in pair]
        if isinstance(pair[0], str):
            assert pair[0] == pair[1]
            continue
        torch.testing.assert_close(*pair, **close, msg=lambda text, name=name: f"{name}: {text}")


def child_environment(**more):
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])} | more
