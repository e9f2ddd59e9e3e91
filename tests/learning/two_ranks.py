"""A user's script of several fits on two ranks. Each rank leaves its results in a folder."""

import os
import pathlib
import sys

import numpy as np
import torch
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import TensorDataset

from tests.learning.models import CLOUDS, LABELS, busy, busy_embedding, own_networks, small

#: Batches of five are shared unevenly.
JOINED = {"batch_size": 5, "precision": "64-true"}


def watched(folder, **settings):
    """Return a model of two runs, which log their curves and which a callback stops."""
    stopping = EarlyStopping("val_loss", min_delta=99, patience=1)
    logger = CSVLogger(folder, version=0)
    return busy(**JOINED, n_init=2, logger=logger, callbacks=stopping, **settings)


def main(folder):
    def attempt(name, model, clouds=CLOUDS):
        try:
            model.fit(clouds, LABELS).save(folder / f"{name}{rank}")
        except (ValueError, FloatingPointError) as error:
            (folder / f"{name}{rank}").write_text(str(error))

    rank, before = int(os.environ.get("LOCAL_RANK", 0)), dict(os.environ)
    attempt("joined", busy(**JOINED, devices=2))
    attempt("resumed", busy(**JOINED, devices=2, checkpoint_dir=folder / "begun"))
    networks = own_networks(rank)
    networks["decoder"].unused = torch.nn.Parameter(torch.ones(1))
    attempt("own", busy(**networks, devices=2, random_state=None, checkpoint_dir=folder / "own"))
    attempt("used", busy(**own_networks(), devices=2))
    attempt("refused", small(devices=2, checkpoint_dir=folder / "begun"))
    attempt("diverged", small(devices=2, learning_rate=1e12))
    attempt("unequal", small(devices=2), np.roll(CLOUDS, rank, axis=0))
    attempt("supervised", busy_embedding(devices=2))
    attempt("self-supervised", busy_embedding(devices=2, supervised=False))
    attempt("watched", watched(folder / "logs", devices=2), TensorDataset(torch.tensor(CLOUDS)))
    if rank == 0:
        attempt("alone", busy(**JOINED))
    assert dict(os.environ) == before
    torch.distributed.barrier()


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
