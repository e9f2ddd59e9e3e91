"""Figures 5 to 7 and Table 6 of "A Statistical Manifold Framework for Point Cloud Data".

    python benchmarks/experiments/synthetic.py {figure5,figure6,figure7,table6} [--preset paper]

The models of ``figure5`` are the quick start's, on ten seeds. ``length`` shows what a longer
training changes in Figure 7. Pictures are saved in the folder of the results. A stopped command
goes on where it was.
"""

import functools
import itertools

import jobs
import numpy as np
import synthetic_figures as figures

import pointcloud_manifold as pcm

VARIANTS = {"plain": None, "+E": "euclidean", "+I, points": "points", "+I, integral": "fisher"}
HEIGHTS = ["short", "normal", "tall"]
TABLE_4 = ["normal", "short", "normal"]
N_PAIRS, N_INTERPOLANTS = 45, 10
#: The CPU preset has the estimator's own networks and training. For interpolation it has the quick
#: start's 600 shapes and settings, and for the many clustering runs smaller clouds and decoders.
CPU_INTERPOLATION = {"n_steps": 1500}
CPU_CLUSTERING = {"n_steps": 2000, "decoder_widths": [128, 128]}
CPU_SIZES, CPU_CLUSTERING_POINTS = (600, 0, 300), 128


@functools.cache
def data_set(preset, *heights):
    if heights:
        n_points = CPU_CLUSTERING_POINTS if preset == "cpu" else 512
        return pcm.datasets.make_clustering_set(n_points, heights=heights, random_state=0)
    sizes = {"sizes": CPU_SIZES} if preset == "cpu" else {}
    return pcm.datasets.make_interpolation_set(**sizes, random_state=0)


def fitted(job, folder, accelerator):
    """Return the job's model, trained now or earlier, and its data."""
    data = data_set(job["preset"], *job["heights"])
    make, path = pcm.learning.PointCloudAutoencoder, folder / "model.safetensors"
    if not path.exists():
        if job["preset"] == "paper":
            name = "synthetic-clusters" if job["heights"] else "synthetic-geodesics"
            make = functools.partial(make.from_preset, name)
        model = make(**job["settings"], checkpoint_dir=folder, accelerator=accelerator)
        clouds = data["train"].points.astype(np.float32)
        model.set_params(checkpoint_every=1000, progress_bar=False).fit(clouds).save(path)
    return pcm.learning.PointCloudAutoencoder.load(path), data


def score(job, folder, accelerator):
    model, data = fitted(job, folder, accelerator)
    test, seen = data["test"], data[data.split != "test"]
    codes = model.transform(test.points)
    clusters = pcm.learning.gmm_clustering(model.transform(seen.points), codes, test.labels)
    distortion = pcm.learning.latent_distortion(model.latent_space_, codes)
    return {
        "chamfer": -model.score(test.points),
        "condition": distortion.median_condition_number,
        **{name: getattr(clusters, name) for name in ("nmi", "ari", "silhouette")},
    }


def interpolate(job, folder, accelerator, path):
    """Join random pairs of test shapes of one class, and classify what lies between."""
    model, data = fitted(job, folder, accelerator)
    test, train, rng = data["test"], data["train"], np.random.default_rng(0)
    labels = np.arange(N_PAIRS) % len(test.class_names)
    pairs = np.array([rng.choice(np.flatnonzero(test.labels == x), 2, False) for x in labels])
    starts, ends = model.transform(test.points)[pairs.T].astype(float)
    times = np.linspace(0, 1, N_INTERPOLANTS + 2)
    if path == "straight":
        codes = starts[:, None] + times[:, None] * (ends - starts)[:, None]
    else:
        codes = figures.latent_spaces(model)[path].metric.geodesic(starts, ends)(times)
    clouds = model.inverse_transform(codes)
    kept = pcm.learning.class_retention(clouds, labels, train.points, train.labels)
    return {"share": kept.share, "whole_paths": kept.whole_paths}


def make_job(options, variant, seed=0, heights=(), **settings):
    if options.preset == "cpu":
        settings = (CPU_CLUSTERING if heights else CPU_INTERPOLATION) | settings
    settings |= {"regularizer": VARIANTS[variant], "random_state": seed}
    return {"preset": options.preset, "heights": list(heights), "settings": settings}


def run(options, todo, work, **arguments):
    work_here = functools.partial(work, accelerator=options.accelerator, **arguments)
    return jobs.run(options.out, todo, work_here, "_".join([work.__name__, *arguments.values()]))


def load(options, job):
    return fitted(job, jobs.folder_of(options.out, job), options.accelerator)


def print_shares(results):
    rows = [
        [name, *(jobs.spread([x[key] for x in found], 1, 100) for key in ("share", "whole_paths"))]
        for name, found in results.items()
    ]
    jobs.print_table(["", "interpolants in class, %", "whole paths in class, %"], rows)


def figure5(options):
    todo = [make_job(options, "plain", seed) for seed in range(10)]
    paths = ("Fisher", "straight", "Euclidean")
    results = {path: run(options, todo, interpolate, path=path) for path in paths}
    print_shares(results)
    print("Fisher interpolants in class:", [round(x["share"], 3) for x in results["Fisher"]])
    figures.interpolation(*load(options, todo[0])).savefig(options.out / "figure5.png")


def figure6(options):
    todo = {name: make_job(options, name) for name in ("plain", "+E", "+I, integral")}
    print_shares({name: run(options, [todo[name]], interpolate, path="straight") for name in todo})
    models = {name: load(options, job) for name, job in todo.items()}
    figures.latent_maps(models).savefig(options.out / "figure6.png")


def print_scores(options, groups):
    run(options, list(itertools.chain(*zip(*groups.values(), strict=True))), score)
    rows = []
    for name, group in groups.items():
        results = run(options, group, score)
        columns = [("condition", 2, 1), ("chamfer", 2, 1e3)]
        columns += [(key, 2, 1) for key in ("nmi", "ari", "silhouette")]
        cells = [jobs.spread([x[key] for x in results], *style) for key, *style in columns]
        rows.append([name, len(group), *cells])
    jobs.print_table(["", "runs", "cond G", "Chamfer x 1000", "NMI", "ARI", "silhouette"], rows)


def figure7(options):
    groups = {name: [make_job(options, name, 0, TABLE_4)] for name in VARIANTS}
    print_scores(options, groups)
    models = {name: load(options, groups[name][0]) for name in ("plain", "+I, integral")}
    figures.clusters(models).savefig(options.out / "figure7.png")


def table6(options):
    sets, names = list(itertools.product(HEIGHTS, repeat=3)), VARIANTS
    settings = {"n_epochs": 500} if options.preset == "paper" else {}
    if options.preset == "cpu":
        # A Latin square with Table 4's set: any two classes have each pair of heights once.
        sets = [heights for heights in sets if sum(map(HEIGHTS.index, heights)) % 3 == 2]
        names = ("plain", "+I, integral")
    groups = {
        name: [make_job(options, name, 0, heights, **settings) for heights in sets]
        for name in names
    }
    untrained = {"n_epochs": None, "n_steps": 1, "learning_rate": 1e-12}
    groups["untrained"] = [make_job(options, "plain", 0, x, **untrained) for x in sets]
    print_scores(options, groups)


def length(options):
    groups = {
        f"{name}, {n_steps} steps": [make_job(options, name, 0, TABLE_4, n_steps=n_steps)]
        for name in ("plain", "+I, integral")
        for n_steps in (2000, 4000)
    }
    print_scores(options, groups)


if __name__ == "__main__":
    experiments = {x.__name__: x for x in (figure5, figure6, figure7, table6, length)}
    arguments = jobs.parser(__doc__, experiments).parse_args()
    experiments[arguments.experiment](arguments)
