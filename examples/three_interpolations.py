"""
Three paths from a chair to a lamp
==================================

A FoldingNet decoder is trained beside a Wasserstein embedding. Two codes are joined by a straight
line, by the barycenters of their atoms, and by a Fisher geodesic. Each decoded cloud is titled with
its surface noise, in thousandths. The decoder is small and briefly trained, so shapes are rough.
"""

import argparse

import matplotlib.pyplot as plt
import numpy as np

import pointcloud_manifold as pcm

parser = argparse.ArgumentParser(description="Interpolate between two shapes in three ways.")
parser.add_argument("--steps", type=int, default=900, help="of training")
parser.add_argument("--shapes", type=int, default=40, help="to train on")
parser.add_argument("--points", type=int, default=400, help="in a cloud")
parser.add_argument("--output", default="three_interpolations.png", help="the picture to write")
args = parser.parse_args()

data = pcm.datasets.make_part_set(args.points, sizes=(2 * args.shapes, 0, 4), random_state=0)
data = data[np.isin(data.labels, [1, 2])]  # chairs and lamps
model = pcm.learning.WassersteinEmbedding(
    latent_dim=16,
    supervised=True,
    projection_head=False,  # The codes themselves are then the atoms.
    reconstruction_weight=0.99,  # The paper's 0.8 needs a longer training.
    decoder_widths=(32, 32, 32),
    n_steps=args.steps,
    batch_size=4,
    random_state=0,
).fit(data["train"], data["train"].labels)
model.latent_space_.equip_with_metric(solver=pcm.solvers.SecantSolver(rtol=0.02))
ends = data["test"].points
chair, lamp = model.encode(ends)

figure, rows = plt.subplots(3, 6, figsize=(12, 6.5), layout="constrained")
paths = {}
for method, row in zip(["straight", "barycentric", "fisher"], rows, strict=True):
    paths[method] = model.decode(model.interpolate(chair, lamp, np.linspace(0, 1, 6), method))
    pcm.plot.strip(paths[method], row, frame=ends, s=8)
    for ax, noise in zip(row, pcm.learning.surface_noise(paths[method]), strict=True):
        ax.set_title(f"{method}: {1000 * noise:.0f}")
figure.savefig(args.output, dpi=100)
print(f"Wrote {args.output}")
