"""Pre-train Wasserstein embeddings and their baselines, then classify their codes."""

import dataclasses
import functools

import jobs
import linear_svm
import matplotlib.pyplot as plt
import numpy as np
import torch
from transfer import FILES, hold_out

import pointcloud_manifold as pcm

#: The supplement gives neither the length of training nor the number of projections.
PRESETS = {
    "cpu": {"n_points": 128, "seeds": (0, 1), "settings": {"n_steps": 800}},
    "paper": {
        "n_points": 2048,
        "seeds": (0, 1, 2),
        "settings": {"n_epochs": 100, "n_projections": 300},
    },
}
METRICS = ("sw2", "l2")
MODES = {"supervised": True, "self-supervised": False}
#: Its weights stay as drawn, while its batch normalization learns the data's moments.
UNTRAINED = {"n_steps": 50, "learning_rate": 1e-12, "augmentation": {"rotate": False}}
COSTS = (1, 4, 16, 64)
JITTERS, SHARES = (0, 0.02, 0.04, 0.06, 0.08, 0.1), (1, 1 / 2, 1 / 4, 1 / 8, 1 / 16)


@functools.cache
def load(name, folder, n_points):
    """Return a set with z up, and at most `n_points` in a cloud."""
    if name == "ScanObjectNN":
        data = pcm.datasets.load_scanobjectnn(folder)
        points = pcm.datasets.normalize(np.roll(data.points, 2 - data.up_axis, axis=2))
        data = dataclasses.replace(data, points=points, up_axis=2)
    else:
        data = pcm.datasets.load_archive([folder / file for file in FILES[name]])
    points = pcm.datasets.thin(data.points, min(n_points, data.points.shape[1]), random_state=0)
    return dataclasses.replace(data, points=points)


def pretrain(job, folder, train, args, **more):
    run = {"checkpoint_dir": folder / "run", "accelerator": args.accelerator, "progress_bar": False}
    settings = job["settings"] | run | more
    if "augmentation" in settings:
        settings["augmentation"] = pcm.nn.Augmentation(**settings["augmentation"])
    model = pcm.learning.WassersteinEmbedding(**settings, random_state=job["seed"])
    return model.fit(train, train.labels)


def _set(name, job, args):
    return load(name, args.scanobjectnn if name == "ScanObjectNN" else args.data, job["n_points"])


def _hits(train, labels, test, truth):
    """Return which test codes the "rescaled" SVM gets right, with C chosen on training codes."""
    train, test, labels = torch.tensor(train), torch.tensor(test), torch.tensor(labels).long()
    centre, spread = train.mean(0), train.var(0).sum().sqrt()
    train, test = (((x - centre) / spread).float() for x in (train, test))
    fit, held = hold_out(len(train))
    trials = linear_svm.predictions(train[fit], labels[fit], train[held], COSTS, 15)
    cost = COSTS[np.argmax([int((x == labels[held]).sum()) for x in trials])]
    return linear_svm.predictions(train, labels, test, [cost], 40)[0].numpy() == truth


def _nearest(train, labels, test, truth):
    """Return the share of test rows whose nearest training row has their class."""
    known, asked = (torch.as_tensor(x - train.mean(0)).float() for x in (train, test))
    return float(np.mean(labels[torch.cdist(asked, known).argmin(1).numpy()] == truth))


def _as_the_loss_compares(model, clouds):
    """Return rows whose Euclidean distance is proportional to the metric of training."""
    projected = torch.from_numpy(model.project(clouds))
    if model.metric_ == "sw2":
        atoms = projected.unflatten(1, (-1, model.ground_dim_))
        return pcm.distances.sliced_features(atoms, 4 * model.ground_dim_)
    return torch.nn.functional.normalize(projected) if model.metric_ == "cosine" else projected


def _score(job, folder, args):
    model = pretrain(job, folder, _set(job["pretrain"], job, args)["train"], args)
    model.encoder_.to(args.accelerator)
    result = {}
    for name in job["scored"]:
        train, test = (_set(name, job, args)[part] for part in ("train", "test"))

        def sets(encode, train=train, test=test):
            return encode(train.points), train.labels, encode(test.points), test.labels

        codes = sets(model.encode)
        found = result[name] = {"nearest": _nearest(*codes)}
        if name == "MN40":
            found["svm"] = _hits(*codes).mean()
            found["own metric"] = _nearest(*sets(functools.partial(_as_the_loss_compares, model)))
            continue
        found |= _robustness(model, *codes[:2], test)
        found["svm"] = found["jitter"][0]
        turned = sets(lambda x: model.encode(pcm.datasets.augment(x, random_state=len(x))))
        found["turned"] = _hits(*turned).mean()
    return result


def _robustness(model, train_codes, train_labels, test):
    """Score one SVM, fitted to clean clouds, on jittered and on thinned test clouds."""
    clouds = [pcm.datasets.add_noise(test.points, x, "gaussian", 0) for x in JITTERS]
    clouds += [pcm.datasets.thin(test.points, int(x * test.points.shape[1]), 0) for x in SHARES]
    codes = np.concatenate([model.encode(each) for each in clouds])
    hits = _hits(train_codes, train_labels, codes, np.tile(test.labels, len(clouds)))
    shares = hits.reshape(len(clouds), -1).mean(1).tolist()
    return {"jitter": shares[: len(JITTERS)], "density": shares[len(JITTERS) :]}


def _compare(args, variants, seeds):
    """Train each of the `variants`, a dict of settings by name, with and without labels.

    Each also gets an untrained control, which has the same settings and is scored in the same way.
    """
    preset, rows = PRESETS[args.preset], {}
    for name, settings in variants.items():
        for mode, supervised in MODES.items():
            rows[f"{name}, {mode}"] = preset["settings"] | settings | {"supervised": supervised}
        rows[f"{name}, untrained"] = settings | UNTRAINED
    scored = ["MN40", "MN10", *(["ScanObjectNN"] if args.scanobjectnn else [])]
    for source in scored if args.preset == "paper" else scored[:1]:
        common = {"n_points": preset["n_points"], "pretrain": source, "scored": scored}
        todo = [common | {"settings": x, "seed": seed} for seed in seeds for x in rows.values()]
        done = jobs.run(args.out, todo, functools.partial(_score, args=args))
        for name in scored:
            results = {row: [x[name] for x in done[i :: len(rows)]] for i, row in enumerate(rows)}
            print(f"\nPre-trained on {source}, scored on {name}")
            _print_scores(results, ["svm", "nearest", "own metric" if name == "MN40" else "turned"])
            if name != "MN40" and len(seeds) > 1:
                _show_curves(results, args.out / f"robustness_{source}_{name}.png")


def _print_scores(results, keys):
    rows = [
        [name, *(jobs.spread([run[key] for run in runs], scale=100) for key in keys)]
        for name, runs in results.items()
    ]
    jobs.print_table(["encoder", *keys], rows)


def _show_curves(results, path):
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for ax, (key, levels) in zip(axes, {"jitter": JITTERS, "density": SHARES}.items(), strict=True):
        rows = []
        for name, runs in results.items():
            curves = 100 * np.array([run[key] for run in runs])
            rows.append([name, *map(jobs.spread, curves.T)])
            ax.errorbar(levels, curves.mean(0), curves.std(0, ddof=1), label=name, capsize=2)
        jobs.print_table([key, *(f"{level:g}" for level in levels)], rows)
    axes[0].set(xlabel="standard deviation of the jitter", ylabel="accuracy (%)")
    axes[1].set_xscale("log", base=2)
    axes[1].set(xlabel="share of the points kept", xlim=axes[1].get_xlim()[::-1])
    axes[1].legend()
    figure.savefig(path, dpi=90)


def headline(args):
    _compare(
        args, {metric: {"metric": metric} for metric in METRICS}, PRESETS[args.preset]["seeds"]
    )


def variants(args):
    turning = {"n_points": 1 / 3, "stretch": [0.55, 1.45], "jitter": 0.01, "rotate": True}
    changes = {
        "no head": {"projection_head": False},
        "turned views": {"augmentation": turning},
        "atoms in R^8": {"ground_dim": 8},
        "cosine": {"metric": "cosine"},
        "atoms in R^4": {"ground_dim": 4},
    }
    _compare(args, changes, PRESETS["paper"]["seeds"] if args.preset == "paper" else [0])
