r"""
Train on several GPUs or machines
=================================

A regularized autoencoder on synthetic shapes. Every rank runs this whole script, and trains on
its share of each batch. If the run is killed, the same command resumes from its checkpoint.

.. code-block:: sh

    python examples/train_distributed.py --accelerator cpu --devices 2
    python examples/train_distributed.py --accelerator cuda --devices 4 --precision bf16-mixed

On two machines of four GPUs, run this on each, with node ranks 0 and 1:

.. code-block:: sh

    torchrun --nnodes 2 --node-rank 0 --nproc-per-node 4 --master-addr FIRST_MACHINE \
        examples/train_distributed.py --accelerator cuda --devices 4 --num-nodes 2

The tests run it on two CPU processes. It has not run on a GPU: see :doc:`/gpu`.
"""

# sphinx_gallery_thumbnail_path = "_static/ranks.svg"

import argparse
import pathlib

import torch

import pointcloud_manifold as pcm


def main():
    parser = argparse.ArgumentParser(description="Train an autoencoder on several devices.")
    parser.add_argument("--accelerator", default="auto")
    parser.add_argument("--devices", type=int, default=2, help="on each machine")
    parser.add_argument("--num-nodes", type=int, default=1)
    parser.add_argument("--precision", default="32-true")
    parser.add_argument("--epochs", type=int, default=50)
    parser.add_argument("--points", type=int, default=512)
    parser.add_argument("--clouds", type=int, default=600)
    parser.add_argument("--output", type=pathlib.Path, default="distributed_run", help="a folder")
    args = parser.parse_args()

    # Every rank needs the same clouds, hence the seed.
    clouds, _ = pcm.datasets.make_shapes(args.clouds, args.points, random_state=0)
    model = pcm.learning.PointCloudAutoencoder(
        regularizer="fisher",
        n_epochs=args.epochs,
        validation_fraction=0.1,
        checkpoint_dir=args.output,
        accelerator=args.accelerator,
        devices=args.devices,
        num_nodes=args.num_nodes,
        precision=args.precision,
        random_state=0,
    ).fit(clouds.astype("float32"))

    # All ranks now hold the same model.
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        model.save(args.output / "model.safetensors")
        print(f"Validation error {model.validation_curve_[-1]:.3g}")
        print(f"Distortion {model.distortion_curve_[-20:].mean():.3g}")
        print(f"Wrote {args.output / 'model.safetensors'}")


if __name__ == "__main__":
    main()
