"""One ModelNet job: pre-train an autoencoder without labels, and classify its codes as it goes."""

import functools
import json
import time

import linear_svm
import numpy as np
import torch
from lightning.pytorch import Callback
from sklearn.svm import SVC

import pointcloud_manifold as pcm

FILES = {"MN40": ["modelnet40_train.npz", "modelnet40_test.npz"], "MN10": ["modelnet10.npz"]}
PROTOCOLS = ("paper", "rescaled")
COSTS = (1, 4, 16, 64, 256)
FEW_LABELS = (0.5, 0.1, 0.05, 0.01)


@functools.cache
def split(data, name, n_points=None, noise=0.0, validating=False):
    """Return clouds and labels for fitting, then for scoring.

    When `validating`, a fifth of the training set stands in for the test set.
    """
    whole = pcm.datasets.load_archive([data / x for x in FILES[name][: 1 if validating else None]])
    clouds = whole.points
    if n_points and n_points < clouds.shape[1]:
        clouds = pcm.datasets.thin(clouds, n_points, random_state=0)
    if noise:
        clouds = pcm.datasets.add_noise(clouds, noise, random_state=0)
    fit, scored = (np.flatnonzero(whole.split == part) for part in ("train", "test"))
    if validating:
        fit, scored = hold_out(fit)
    clouds = clouds.astype(np.float32)
    return clouds[fit], whole.labels[fit], clouds[scored], whole.labels[scored]


def hold_out(rows):
    """Return four random fifths of the `rows`, and the last fifth."""
    order = np.random.default_rng(0).permutation(rows)
    return order[len(order) // 5 :], order[: len(order) // 5]


def _split_for(job, data, name):
    return split(data, name, job["n_points"], job.get("noise", 0.0), job.get("validating", False))


class Scoring(Callback):
    """Scores the model at each of the job's steps `scored_at`, once, into the job's folder."""

    def __init__(self, job, folder, data, accelerator):
        self.job, self.folder, self.data, self.accelerator = job, folder, data, accelerator
        self.seconds = 0.0

    def on_train_start(self, trainer, model):
        self.on_train_batch_end(trainer, model)

    def on_train_batch_end(self, trainer, model, *batch):
        path = self.folder / f"step{trainer.global_step}.json"
        if trainer.global_step in self.job["scored_at"] and not path.exists():
            start = time.process_time()
            path.write_text(json.dumps(self.scores(model)))
            self.seconds += time.process_time() - start

    def scores(self, model):
        unseen = _split_for(self.job, self.data, "MN40")[2]
        result = {"chamfer": -model.score(unseen[::8])}
        for name in ["MN40"] if self.job.get("validating") else FILES:
            train, train_labels, test, test_labels = _split_for(self.job, self.data, name)
            sets = model.transform(train), train_labels, model.transform(test), test_labels
            np.savez(self.folder / f"{name}.npz", *sets)
            result[name] = accuracies(*sets, self.accelerator)
            result[name]["spread"] = float(np.sqrt(sets[0].var(axis=0).sum()))
        return result


def train_and_score(job, folder, data, accelerator):
    settings = {**job["settings"], "random_state": job["seed"], "progress_bar": False}
    if settings.get("augmentation") is not None:
        settings["augmentation"] = pcm.nn.Augmentation(**settings["augmentation"])
    if "dgcnn" in job:
        generator = torch.Generator().manual_seed(job["seed"])
        settings["encoder"] = pcm.nn.DGCNNEncoder(
            settings["latent_dim"], head_widths=(), **job["dgcnn"], generator=generator
        )
    scoring = Scoring(job, folder, data, accelerator)
    model = pcm.learning.PointCloudAutoencoder.from_preset(
        job["architecture"],
        **settings,
        checkpoint_dir=folder / "run",
        accelerator=accelerator,
        callbacks=[scoring],
    )
    clouds, _, unseen, _ = _split_for(job, data, "MN40")
    start = time.process_time()
    model.fit(clouds)
    return {
        "training_seconds": time.process_time() - start - scoring.seconds,
        "distortion": _distortion(model, unseen[:: len(unseen) // 128]),
        "scores": [json.loads((folder / f"step{i}.json").read_text()) for i in job["scored_at"]],
    }


def accuracies(train, train_labels, test, test_labels, device="cpu"):
    """Return the test accuracy under each protocol of ``svm_transfer``, and the chosen C."""
    train, test = (torch.as_tensor(x, device=device).float() for x in (train, test))
    labels, truth = (torch.as_tensor(x, device=device).long() for x in (train_labels, test_labels))
    found = {"paper": linear_svm.predictions(train, labels, test, [1], 150)[0]}
    centre, spread = train.mean(dim=0), train.var(dim=0).sum().sqrt()
    train, test = (train - centre) / spread, (test - centre) / spread
    fit, held = hold_out(len(train))
    trials = linear_svm.predictions(train[fit], labels[fit], train[held], COSTS, 20)
    cost = COSTS[np.argmax([int((x == labels[held]).sum()) for x in trials])]
    found["rescaled"] = linear_svm.predictions(train, labels, test, [cost], 60)[0]
    return {name: float((x == truth).double().mean()) for name, x in found.items()} | {"C": cost}


def _distortion(model, clouds):
    """Return the probe form under the Fisher integral, whatever the model was trained on."""
    regularizer = pcm.nn.IsometricRegularizer(model.bandwidth_, form="probe", random_state=0)
    with torch.no_grad():
        return regularizer(model.decoder_, torch.from_numpy(model.transform(clouds))).item()


def library_score(job, folder):
    """Score the last codes of `train_and_score` by the library's own SVM, with the same C."""
    last = json.loads((folder / "result.json").read_text())["scores"][-1]
    codes = {name: np.load(folder / f"{name}.npz").values() for name in FILES}
    return {x: pcm.learning.svm_transfer(*codes[x], C=last[x]["C"]).accuracy for x in FILES}


def few_labels(job, folder):
    """Score the last codes of `train_and_score` with each share of the labels in `FEW_LABELS`."""
    result, rng = {}, np.random.default_rng(job["seed"])
    for name in FILES:
        train, labels, *test = np.load(folder / f"{name}.npz").values()
        classes = [rng.permutation(np.flatnonzero(labels == x)) for x in np.unique(labels)]
        kept = [
            np.concatenate([x[: max(1, round(share * len(x)))] for x in classes])
            for share in FEW_LABELS
        ]
        result[name] = [accuracies(train[rows], labels[rows], *test) for rows in kept]
    return result


def hellinger_kernel(job, folder, data):
    """Classify with no training of codes: by an SVM on the kernel exp(-gamma Hellinger²)."""
    train, train_labels, test, test_labels = split(data, job["hellinger"])
    n = len(train)
    squares = pcm.distances.pairwise(np.concatenate([train, test])).square_()[:, :n].numpy()

    def accuracy(gamma, fit, scored, truth):
        kernel = np.exp(-gamma * squares[np.concatenate([fit, scored])][:, fit])
        svm = SVC(C=30, kernel="precomputed").fit(kernel[: len(fit)], train_labels[fit])
        return svm.score(kernel[len(fit) :], truth)

    fit, held = hold_out(n)
    gamma = max((1, 2, 4, 8), key=lambda gamma: accuracy(gamma, fit, held, train_labels[held]))
    found = accuracy(gamma, np.arange(n), np.arange(n, len(squares)), test_labels)
    return {"accuracy": found, "gamma": gamma}
