"""
A shape study of a folder of meshes
===================================

Meshes in any pose, with no corresponding vertices, become a mean shape, its modes of variation, and
a score for each specimen. SciPy then tests whether two groups differ, and the difference is painted
on the mean. Give a folder with one subfolder for each group, or a flat one for no test. Without a
folder, the script makes molars of two species, one of which has a taller fourth cusp.
"""

import argparse
import pathlib
import tempfile

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats
from scipy.spatial import Delaunay
from scipy.spatial.transform import Rotation

import pointcloud_manifold as pcm

parser = argparse.ArgumentParser(description="Find the mean and the modes of a folder of meshes.")
parser.add_argument("folder", nargs="?", help="meshes, in one subfolder for each group")
parser.add_argument("--reflect", action="store_true", help="match left and right specimens")
parser.add_argument("--scale", action="store_true", help="leave size out of the study")
parser.add_argument("--output", default="mesh_study.png", help="the picture to write")
args = parser.parse_args()


def make_molar(rng, fourth_cusp):
    """A crown with four cusps, with its own vertices and in its own pose."""
    n_vertices = rng.integers(2500, 4000)
    radii = np.sqrt((np.arange(n_vertices) + 0.5) / n_vertices)
    disc = (radii * np.exp(2.39996j * np.arange(n_vertices))).view(float).reshape(-1, 2)
    centres = [[0.33, 0.25], [-0.3, 0.32], [0.27, -0.33], [-0.34, -0.25]]
    heights = np.array([0.75, 0.5, 0.6, fourth_cusp]) + rng.normal(0, 0.02, 4)
    cusps = np.exp(-np.square(disc[:, None] - centres).sum(2) / 0.08) @ heights
    outline = disc * (np.sin(radii * np.pi / 2) / radii * (1 + 0.15 * disc[:, 0]))[:, None]
    crown = np.c_[outline * [rng.normal(1.25, 0.04), 1], cusps - 0.7 * radii**5]
    return 5 * Rotation.random(rng=rng).apply(crown) + rng.normal(0, 20, 3), Delaunay(
        disc
    ).simplices


with tempfile.TemporaryDirectory() as scratch:
    if args.folder is None:
        rng = np.random.default_rng(0)
        for species, cusp in {"low cusp": 0.25, "tall cusp": 0.5}.items():
            (folder := pathlib.Path(scratch, species)).mkdir()
            for index in range(8):
                pcm.datasets.write_mesh(folder / f"{index}.ply", *make_molar(rng, cusp))
    data = pcm.datasets.load_folder(args.folder or scratch, n_points=None, normalize=None)

atlas = pcm.learning.ShapeAtlas(reflect=args.reflect, scale=args.scale, random_state=0)
scores = atlas.fit_transform(data)
worst = atlas.fit_errors_.argmax()
print(f"Median error {np.median(atlas.fit_errors_):.2f}; at most {atlas.fit_errors_[worst]:.2f},")
print(f"for {data.files[worst]}")

figure = plt.figure(figsize=(12, 5), layout="constrained")
left, right = figure.subfigures(1, 2, width_ratios=[1.9, 1])
pcm.plot.modes(atlas, left.subplots(2, 3), n_modes=2)
above, below = right.subplots(2)
groups = np.zeros(len(data), int) if data.labels is None else data.labels
for label, name in enumerate(data.class_names or ["specimens"]):
    above.scatter(*scores[groups == label, :2].T, label=name)
above.set(xlabel="mode 1", ylabel="mode 2")
above.legend()


def gap(a, b):
    """The Fisher distance between the means of two groups of specimens."""
    return np.linalg.norm(scores[a].mean(0) - scores[b].mean(0))


# Compare the first two groups, or else the worst-fitting specimen with the others.
first, second = (np.flatnonzero(groups == label) for label in (0, 1))
if len(second):
    p_value = stats.permutation_test([first, second], gap, alternative="greater", rng=0).pvalue
    below.set_title(f"the groups differ with p = {p_value:.2g}")
else:
    second = [worst]
    below.set_title("the worst fit, against the mean")
(a, _), (b, _) = atlas.to_shapes([scores[first].mean(0), scores[second].mean(0)])
difference = np.asarray(pcm.distances.nearest_distances(a, b))
pcm.plot.mesh(*atlas.mean_mesh_, below, values=difference, colorbar="distance", view=None)
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
