"""Tables 1, 2 and 7 of "A Statistical Manifold Framework for Point Cloud Data".

    python benchmarks/experiments/modelnet.py EXPERIMENT DATA

DATA is a folder with modelnet40_train.npz, modelnet40_test.npz and modelnet10.npz, each with
`points`, `labels` and `split`, z up. Autoencoders are pre-trained on ModelNet40's training set,
without labels. `search` and `seeds` see no test data. A stopped command goes on where it was.
"""

import functools
import itertools
import pathlib

import jobs
import transfer

VARIANTS = {
    "plain": {"regularizer": None},
    "+E": {"regularizer": "euclidean"},
    "+I, points": {"regularizer": "points"},
    "+I, integral": {"regularizer": "fisher"},
    "+I, relaxed": {
        "regularizer": "fisher",
        "regularizer_weight": 0.1,
        "weight_unit": "bandwidth",
        "regularizer_options": {"form": "relaxed"},
    },
}
#: What the CPU preset changes in the paper's settings.
SHORT = {
    "learning_rate": 5e-4,
    "schedule": "linear",
    "augmentation": None,
    "regularizer": None,
    "checkpoint_every": 410,
}
TRIAL = SHORT | {"n_points": 256, "validating": True}
#: DGCNN with two layers of its four, fewer neighbours, and twice the channels.
SHALLOW = {"dgcnn": {"k": 10, "edge_widths": [64, 64]}, "latent_dim": 1024}
#: The paper's 500 epochs, in steps of 16 of ModelNet40's training shapes.
PAPER_STEPS = 500 * 615


def make_job(scored_at, architecture="dgcnn-fcnet", n_points=None, seed=0, **settings):
    """Return a job that trains up to the last step in `scored_at`."""
    job = {"architecture": architecture, "n_points": n_points, "seed": seed, "scored_at": scored_at}
    job |= {key: settings.pop(key) for key in ("dgcnn", "noise", "validating") if key in settings}
    return job | {"settings": settings | {"n_steps": max(scored_at[-1], 1)}}


def run(options, groups, work=None, name="result"):
    """Return the results of the jobs in each group."""
    work = work or functools.partial(
        transfer.train_and_score, data=options.data, accelerator=options.accelerator
    )
    jobs.run(options.out, [job for group in groups.values() for job in group], work, name)
    return {label: jobs.run(options.out, group, work, name) for label, group in groups.items()}


def print_accuracies(results, sets=tuple(transfer.FILES)):
    columns = list(itertools.product(sets, transfer.PROTOCOLS))
    rows = []
    for label, group in results.items():
        for i, step in enumerate(group[0]["job"]["scored_at"]):
            scores = [x["scores"][i] for x in group]
            rows.append([label, step])
            rows[-1] += [jobs.spread([x[a][b] for x in scores], scale=100) for a, b in columns]
            rows[-1].append(jobs.spread([x["chamfer"] for x in scores], scale=1e3))
            rows[-1].append(jobs.spread([x["MN40"]["spread"] for x in scores]))
    jobs.print_table(["", "steps", *map(", ".join, columns), "Chamfer x 1000", "spread"], rows)
    rows = [
        [
            label,
            jobs.spread([x["distortion"] for x in group], 2),
            jobs.spread([x["training_seconds"] for x in group], scale=1 / 60),
        ]
        for label, group in results.items()
    ]
    jobs.print_table(["", "final distortion", "CPU minutes of training"], rows)


def search(options):
    """Change one thing at a time, in short runs that are scored on validation shapes."""
    untrained, trained, both = [0], [500], [0, 500]
    fcnet = {"architecture": "fcnet"}
    recipes = {
        "shallow DGCNN": (both, SHALLOW),
        "shallow DGCNN, turned at random": (trained, SHALLOW | {"augmentation": {}}),
        "shallow DGCNN, 512 points": (untrained, SHALLOW | {"n_points": 512}),
        "DGCNN": (untrained, {}),
        "FcNet": (both, fcnet),
        "FcNet, four turns": (untrained, fcnet | {"n_turns": 4}),
    }
    groups = {label: [make_job(steps, **TRIAL | x)] for label, (steps, x) in recipes.items()}
    print_accuracies(run(options, groups), ["MN40"])


def seeds(options):
    """Compare the best recipe of the search with and without the regularizer, over three seeds."""
    groups = {
        name: [make_job([500], seed=seed, **TRIAL | SHALLOW | VARIANTS[name]) for seed in range(3)]
        for name in ("plain", "+I, integral", "+I, relaxed")
    }
    print_accuracies(run(options, groups), ["MN40"])


def table1_jobs(options, **data):
    if options.preset == "paper":
        scored_at = [0, PAPER_STEPS // 100, PAPER_STEPS // 10, PAPER_STEPS]
        return {
            f"{name}, {variant}": [
                make_job(scored_at, name, seed=seed, **settings, **data) for seed in range(3)
            ]
            for name in ("fcnet", "foldingnet", "pointcapsnet", "dgcnn-fcnet")
            for variant, settings in VARIANTS.items()
        }
    return {
        variant: [make_job(scored_at, **SHORT | SHALLOW | VARIANTS[variant], **data)]
        for variant, scored_at in (("plain", [0, 410, 1230]), ("+I, integral", [410, 1230]))
    }


def table1(options):
    groups = table1_jobs(options)
    print_accuracies(run(options, groups))
    label = next(iter(groups))
    print(
        label,
        "by svm_transfer:",
        jobs.run(options.out, groups[label], transfer.library_score, "svm"),
    )


def hellinger(options):
    work = functools.partial(transfer.hellinger_kernel, data=options.data)
    results = jobs.run(options.out, [{"hellinger": name} for name in transfer.FILES], work)
    rows = [
        [name, f"{100 * x['accuracy']:.1f}", x["gamma"], f"{x['cpu_seconds'] / 60:.1f}"]
        for name, x in zip(transfer.FILES, results, strict=True)
    ]
    jobs.print_table(["", "accuracy", "gamma", "CPU minutes"], rows)


def table2(options):
    for level in (0.01, 0.05, 0.1, 0.2):
        print(f"\nNoise of {level:.0%}")
        print_accuracies(run(options, table1_jobs(options, noise=level)))


def table7(options):
    groups = table1_jobs(options)
    run(options, groups)
    results = run(options, groups, transfer.few_labels, "few_labels")
    rows = [
        [name, label, protocol]
        + [
            jobs.spread([x[name][i][protocol] for x in group], scale=100)
            for i in range(len(transfer.FEW_LABELS))
        ]
        for name, protocol in itertools.product(transfer.FILES, transfer.PROTOCOLS)
        for label, group in results.items()
    ]
    jobs.print_table(["", "", "protocol", *(f"{x:.0%}" for x in transfer.FEW_LABELS)], rows)


if __name__ == "__main__":
    experiments = {
        work.__name__: work for work in (search, seeds, table1, hellinger, table2, table7)
    }
    parser = jobs.parser(__doc__, experiments)
    parser.add_argument("data", type=pathlib.Path)
    arguments = parser.parse_args()
    experiments[arguments.experiment](arguments)
