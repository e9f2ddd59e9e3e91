"""Decoders whose points slide along the shape, under the Fisher and the Euclidean pull-back.

    python benchmarks/experiments/sliding.py all     # or speeds, geodesics, learned

The code sets the two axes of an ellipse. As it changes, the points also slide round the ellipse, by
an angle that is a random smooth function of the code. `slide` is that function's typical slope. The
shapes do not depend on it, so each metric is judged against its own answers without sliding.
"""

import argparse
import functools
import itertools
import pathlib

import jobs
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn

import pointcloud_manifold as pcm

N_POINTS, SEEDS, SLIDES, STEPS = 64, (0, 1, 2), (0.25, 0.5, 1.0), 1000
#: The bandwidth of each metric, in median distances between neighbours (MED).
METRICS = {"Euclidean": None, "Fisher, k = 0.5": 0.5, "Fisher, k = 1": 1.0}
COMPARED = ("Euclidean", "Fisher, k = 1")
LAYOUTS = ("even", "surface", "random")
#: Pairs of codes, of shape (2, 12, 2).
PAIRS = np.random.default_rng(0).uniform(-0.9, 0.9, (2, 12, 2))
TIMES = np.linspace(0, 1, 41)


def grid(size):
    axis = torch.linspace(-0.9, 0.9, size, dtype=torch.float64)
    return torch.cartesian_prod(axis, axis)


def sliding_decoder(slide, seed, layout="even"):
    """Return a decoder whose points slide by about `slide` radians for each unit of the code.

    The `layout` of its points is "even" in angle, "random", or the "surface" of an ellipsoid, which
    has 256 evenly spaced points.
    """
    rng = np.random.default_rng(seed)
    headings, phases = torch.from_numpy(rng.uniform(0, 2 * np.pi, (2, 3)))
    waves = 2 * torch.stack([headings.cos(), headings.sin()])
    steps = torch.arange(256 if layout == "surface" else N_POINTS, dtype=torch.float64)
    starts = {
        "random": torch.from_numpy(rng.uniform(0, 2 * np.pi, N_POINTS)),
        "surface": steps * np.pi * (3 - 5**0.5),
    }.get(layout, steps * 2 * np.pi / N_POINTS)

    def decode(z):
        # The slope of this sum of three waves has a root mean square of 1.
        shift = slide * (z @ waves + phases).sin().sum(1, keepdim=True) / 6**0.5
        angles = starts + shift
        points = torch.stack([angles.cos(), angles.sin()], 2) * (0.4 * z[:, None]).exp()
        if layout != "surface":
            return points
        heights = ((2 * steps + 1) / len(steps) - 1).expand(len(z), -1)[:, :, None]
        return torch.cat([points * (1 - heights**2).sqrt(), heights], 2)

    return decode


def cloud_space(k, seed=0, layout="even"):
    cloud = sliding_decoder(0, seed, layout)(torch.zeros(1, 2, dtype=torch.float64))
    return pcm.PointCloudStatisticalManifold.from_clouds(cloud, k=k or 1.0)


def latent_space(decoder, k, **layout):
    latent = pcm.LatentSpace(decoder, 2, cloud_space(k, **layout))
    return latent.equip_with_metric(pull_back="fisher" if k else "euclidean")


def lengths(latent, paths):
    """Return the lengths of paths ``(n_pairs, n_times, 2)``."""
    middles = (paths[:, 1:] + paths[:, :-1]) / 2
    return np.asarray(latent.metric.norm(np.diff(paths, axis=1), middles)).sum(1)


def shortest_paths(latent):
    return np.asarray(latent.metric.geodesic(*PAIRS)(TIMES))


@functools.cache
def truth(metric):
    """Return the space without sliding, and its geodesics and distances."""
    latent = latent_space(sliding_decoder(0, 0), METRICS[metric])
    paths = shortest_paths(latent)
    return latent, paths, lengths(latent, paths)


def distance_error(found, metric):
    """Return the mean relative error of distances, after the best common change of scale."""
    ratios = np.asarray(found) / truth(metric)[2]
    return float(np.abs(ratios / np.median(ratios) - 1).mean())


def run_speeds(job, folder):
    """How much faster, by each metric, shapes seem to change at slide 1 than without sliding."""

    def speed(slide, k):
        latent = latent_space(sliding_decoder(slide, **layout), k, **layout)
        return np.trace(np.mean(np.asarray(latent.metric.metric_matrix(grid(5))), 0)) ** 0.5

    layout = {"seed": job["seed"], "layout": job["layout"]}
    return {"ratios": [speed(1, k) / speed(0, k) for k in (None, 0.5, 1, 2, 4)]}


def run_geodesics(job, folder):
    """Compare the exact decoder's geodesics with those without sliding.

    "excess" is the share that sliding adds to distances, and "error" is their `distance_error`.
    "detour" is the share by which the paths are too long when they are measured without sliding.
    """
    latent = latent_space(sliding_decoder(job["slide"], job["seed"]), METRICS[job["metric"]])
    paths, (plain, _, distances) = shortest_paths(latent), truth(job["metric"])
    found = lengths(latent, paths)
    np.save(folder / "paths.npy", paths)
    return {
        "excess": float(np.mean(found / distances - 1)),
        "error": distance_error(found, job["metric"]),
        "detour": float(np.mean(lengths(plain, paths) / distances - 1)),
    }


def mlp(*widths):
    layers = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def run_learned(job, folder):
    """Train an autoencoder point by point, on clouds whose correspondences slide.

    Return the reconstruction's "rms" error, and the `distance_error` of straight lines between
    codes. Without a regularizer, also return that of geodesics.
    """
    torch.manual_seed(job["seed"])
    shapes = sliding_decoder(job["slide"], job["seed"])
    encoder = nn.Sequential(nn.Flatten(), mlp(2 * N_POINTS, 64, 64, 2)).float()
    decoder = nn.Sequential(mlp(2, 64, 64, 2 * N_POINTS), nn.Unflatten(1, (-1, 2))).float()
    kind = "fisher" if METRICS.get(job["regularizer"]) else "euclidean"
    regularizer = pcm.nn.IsometricRegularizer(
        cloud_space(1).bandwidth, metric=kind, random_state=job["seed"]
    )
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=job["steps"])
    for _ in range(job["steps"]):
        clouds = shapes(2 * torch.rand(32, 2, dtype=torch.float64) - 1).float()
        codes = encoder(clouds)
        loss = (decoder(codes) - clouds).square().sum(2).mean()
        if job["regularizer"] != "none":
            loss = loss + regularizer.default_weight(2) * regularizer(decoder, codes)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        starts, ends = (encoder(shapes(torch.from_numpy(x)).float()).numpy() for x in PAIRS)
        clouds = shapes(grid(9)).float()
        np.save(folder / "grid.npy", encoder(clouds).numpy())
        error = (decoder(encoder(clouds)) - clouds).square().sum(2).mean().sqrt()
    result = {"rms": error.item()}
    for metric in COMPARED:
        result[f"straight, {metric}"] = distance_error(np.hypot(*(ends - starts).T), metric)
        if job["regularizer"] == "none":
            found = latent_space(decoder, METRICS[metric]).metric.dist(starts, ends)
            result[f"geodesic, {metric}"] = distance_error(found, metric)
    return result


def over_seeds(out, work, **settings):
    return jobs.run(out, [{**settings, "seed": seed} for seed in SEEDS], work)


def percent(results, name):
    return jobs.spread([x[name] for x in results], scale=100) if name in results[0] else ""


def speeds(out):
    rows = []
    for layout in LAYOUTS:
        ratios = [x["ratios"] for x in over_seeds(out, run_speeds, layout=layout)]
        rows.append([layout, *(jobs.spread(x, 2) for x in np.transpose(ratios))])
    jobs.print_table(["points", "Euclidean", "k = 0.5", "k = 1", "k = 2", "k = 4"], rows)


def geodesics(out):
    rows, names = [], ("excess", "error", "detour")
    for metric, slide in itertools.product(METRICS, SLIDES):
        results = over_seeds(out, run_geodesics, metric=metric, slide=slide)
        rows.append([metric, slide, *(percent(results, name) for name in names)])
    jobs.print_table(["metric", "slide", *(f"{name}, %" for name in names)], rows)


def learned(out):
    rows = []
    names = ["rms", *map(", ".join, itertools.product(("geodesic", "straight"), COMPARED))]
    for slide, regularizer in itertools.product((0.0, 1.0), ("none", *COMPARED)):
        results = over_seeds(out, run_learned, regularizer=regularizer, slide=slide, steps=STEPS)
        rows.append([slide, regularizer, *(percent(results, name) for name in names)])
    jobs.print_table(["slide", "regularizer", *(f"{name}, %" for name in names)], rows)


def draw_shapes(ax):
    codes = torch.tensor([[-0.6, -0.6], [0.0, -0.5], [0.6, 0.3]], dtype=torch.float64)
    for row, slide in enumerate((0, 1)):
        for column, cloud in enumerate(sliding_decoder(slide, 1)(codes).numpy()):
            placed = cloud + np.array([column * (2.1 + 0.3 * column), -3.6 * row])
            ax.scatter(*placed.T, c=np.arange(N_POINTS), cmap="twilight", s=9)
            ax.scatter(*placed[0], color="black", s=45)
        ax.text(2.9, 1.5 - 3.6 * row, ("without sliding", "slide = 1")[row], ha="center")
    ax.set(title="The same shapes, with other points", aspect="equal", ylim=(-5.3, 2.2))
    ax.set_axis_off()


def draw_geodesics(ax, out, metric, color):
    job = {"metric": metric, "slide": 1.0, "seed": 0}
    paths = np.load(jobs.folder_of(out, job) / "paths.npy")
    longest = np.argsort(np.hypot(*(PAIRS[1] - PAIRS[0]).T))[-6:]
    ax.plot(*truth(metric)[1][longest].T, color="0.75", linewidth=4)
    ax.plot(*paths[longest].T, color=color)
    ax.scatter(*PAIRS[:, longest].T, color="black", s=10, zorder=3)
    ax.set(title=f"Geodesics: {metric}", xlabel="grey: without sliding", aspect="equal")
    ax.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), xticks=[], yticks=[])


def draw_codes(ax, out, metric, color):
    for slide, style in [(0.0, {"color": "0.75", "linewidth": 3}), (1.0, {"color": color})]:
        job = {"regularizer": metric, "slide": slide, "steps": STEPS, "seed": 0}
        codes = np.load(jobs.folder_of(out, job) / "grid.npy")
        # Codes are arbitrary up to a rigid motion and a scale, so they are turned onto the grid.
        codes -= codes.mean(0)
        left, _, right = np.linalg.svd(codes.T @ grid(9).numpy())
        codes = (codes @ left @ right / codes.std()).reshape(9, 9, 2)
        ax.plot(*codes.T, *codes.swapaxes(0, 1).T, **style)
    ax.set(title=f"Codes, regularized: {metric}", xlabel="grey: trained without sliding")
    ax.set(aspect="equal", xlim=(-3.4, 3.4), ylim=(-3.4, 3.4), xticks=[], yticks=[])


def picture(out):
    figure = Figure(figsize=(10.5, 7), layout="constrained")
    axes, colors = figure.subplots(2, 3), dict(zip(METRICS, ("C1", "C9", "C0"), strict=True))
    draw_shapes(axes[0, 0])
    for metric, color in colors.items():
        runs = [over_seeds(out, run_geodesics, metric=metric, slide=slide) for slide in SLIDES]
        excess = 100 * np.array([[0] * len(SEEDS), *([x["excess"] for x in run] for run in runs)])
        axes[1, 0].plot([0, *SLIDES], excess.mean(1), "o-", color=color, label=metric)
        axes[1, 0].fill_between([0, *SLIDES], excess.min(1), excess.max(1), color=color, alpha=0.2)
    axes[1, 0].set(
        title="Distance added by sliding",
        xlabel="slide, in radians per unit of code",
        ylabel="percent",
    )
    axes[1, 0].legend()
    for column, metric in enumerate(COMPARED, 1):
        draw_geodesics(axes[0, column], out, metric, colors[metric])
        draw_codes(axes[1, column], out, metric, colors[metric])
    figure.savefig(out / "results_sliding.png", dpi=90)


def main():
    experiments = {"speeds": speeds, "geodesics": geodesics, "learned": learned}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("experiment", choices=[*experiments, "all"])
    parser.add_argument("--out", type=pathlib.Path, default="runs", help="where the results stay")
    args = parser.parse_args()
    for name, experiment in experiments.items():
        if args.experiment in (name, "all"):
            experiment(args.out)
    if args.experiment == "all":
        picture(args.out)


if __name__ == "__main__":
    main()
