"""
From a folder of files to a latent map
======================================

Load clouds and meshes of any formats and sizes as one array, train an autoencoder on them, and
draw their codes. Subfolders name the classes.

.. code-block:: sh

    python examples/own_data.py               # writes some scans and meshes, and reads those
    python examples/own_data.py my_shapes/    # your own files
"""

import argparse
import pathlib
import tempfile

import matplotlib.pyplot as plt
import numpy as np
import trimesh

import pointcloud_manifold as pcm

N_SHOWN = 4


def write_files(folder):
    """Write scans of cones and discs in map coordinates, and meshes of boxes."""
    rng = np.random.default_rng(0)
    for name in ("box", "cone", "disc"):
        (folder / name).mkdir()
    for number, suffix in enumerate(["ply", "pcd", "xyz", "csv", "npy", "pts"] * 2):
        for name, kind, height in [("cone", "cone", 2), ("disc", "cylinder", 0.2)]:
            n_points, height = rng.integers(100, 600), height * rng.uniform(0.7, 1.3)
            scan = pcm.datasets.make_shape(kind, n_points, height=height, random_state=rng)
            scan += [665187, 5648349, 241]
            pcm.datasets.write_cloud(folder / name / f"{number}.{suffix}", scan)
        box = trimesh.creation.box(rng.uniform(0.7, 1.3, 3))
        path = folder / "box" / f"{number}.{['obj', 'stl', 'off'][number % 3]}"
        pcm.datasets.write_mesh(path, box.vertices, box.faces)


parser = argparse.ArgumentParser(description="Draw the latent map of a folder of shapes.")
parser.add_argument("folder", nargs="?", help="by default, one that this script writes")
parser.add_argument("--points", type=int, help="for each shape: 512, or 128 without a folder")
parser.add_argument("--steps", type=int, help="of training: 1,000, or 60 without a folder")
parser.add_argument("--output", default="own_data.png", help="the picture to write")
args = parser.parse_args()
n_points, n_steps = (512, 1000) if args.folder else (128, 60)

with tempfile.TemporaryDirectory() as scratch:
    if not args.folder:
        write_files(pathlib.Path(scratch))
    try:
        data = pcm.datasets.load_folder(
            args.folder or scratch, args.points or n_points, random_state=0
        )
    except (ImportError, OSError, ValueError) as error:
        parser.error(str(error))
print(data)

model = pcm.learning.PointCloudAutoencoder(n_steps=args.steps or n_steps, random_state=0)
codes = model.fit_transform(data.points)

figure = plt.figure(figsize=(11, 5.5), layout="constrained")
left, right = figure.subfigures(1, 2)
shown = np.unique(np.linspace(0, len(data) - 1, N_SHOWN).round().astype(int))
for place, row in enumerate(shown, 1):
    ax = left.add_subplot(2, 2, place, projection="3d" if data.points.shape[2] == 3 else None)
    pcm.plot.cloud(data.points[row], ax).set_title(data.files[row])
ax = pcm.plot.latent_map(codes, data.labels, right.subplots(), class_names=data.class_names)
ax.set_title(f"the codes of {len(data)} files")
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
