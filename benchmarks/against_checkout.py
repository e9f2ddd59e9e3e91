"""Time the core of this checkout beside another one, to see what a change costs.

    python benchmarks/against_checkout.py OTHER_CHECKOUT

Each version runs in a process of its own, and the two take turns at every case. The other checkout
trains the decoder that both use, so it should be the older one.
"""

import os
import pathlib
import statistics
import subprocess
import sys
import tempfile

from common import least_seconds, warm_allocator

ROUNDS = 5


def make_cases(model_path):
    import torch
    from networks import training_step
    from regularizer import Training

    import pointcloud_manifold as pcm

    shapes, _ = pcm.datasets.make_shapes(96, classes=("cylinder", "cone"), random_state=0)
    autoencoder = pcm.learning.PointCloudAutoencoder
    if not os.path.exists(model_path):
        autoencoder(n_steps=600, progress_bar=False, random_state=0).fit(shapes).save(model_path)
    model = autoencoder.load(model_path)
    codes, latent = model.transform(shapes[:8]).astype(float), model.latent_space_.metric
    few = shapes[:4, :128]
    clouds = pcm.PointCloudStatisticalManifold.from_clouds(few).metric

    def with_gradient(function, n_points, *options):
        points = pcm.datasets.make_shapes(32, n_points, random_state=0)[0]
        inputs = [x.requires_grad_() for x in torch.tensor(points).float().chunk(2)]
        return lambda: torch.autograd.grad(function(*inputs, *options).sum(), inputs)

    training, fcnet = Training("dgcnn-small", 2, 512, 0.5), Training("fcnet", 512, 2048, 0.8)
    return {
        "metric, 16 x 512": with_gradient(pcm.fisher.squared_norm, 512, 0.04),
        "metric, 16 x 2,048": with_gradient(pcm.fisher.squared_norm, 2048, 0.03),
        "Chamfer, 16 x 512": with_gradient(pcm.distances.chamfer, 512),
        "Chamfer, 16 x 2,048": with_gradient(pcm.distances.chamfer, 2048),
        "4 latent geodesics": lambda: [latent.dist(*pair) for pair in codes.reshape(4, 2, 2)],
        "2 geodesics of clouds": lambda: [clouds.dist(*pair) for pair in few.reshape(2, 2, -1, 3)],
        "PointNet step": training_step("pointnet", textbook=False),
        "DGCNN step": training_step("dgcnn-small", textbook=False),
        "regularized DGCNN step": lambda: training.step(training.regularized),
        "regularized FcNet step": lambda: fcnet.step(fcnet.regularized),
    }


def serve(model_path):
    """Print the cases' names, and then the time of each case that is named on standard input."""
    warm_allocator()
    cases = make_cases(model_path)
    for call in cases.values():
        call()
    print("|".join(cases), flush=True)
    for name in sys.stdin:
        print(*least_seconds(cases[name.strip()], budget=0.25), flush=True)


def start(checkout, model_path):
    server = subprocess.Popen(
        [sys.executable, __file__, "--serve", model_path],
        env=os.environ | {"PYTHONPATH": str(checkout)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    print(server.stdout.readline(), end="")
    return server, server.stdout.readline().strip().split("|")


def ask(server, name):
    print(name, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main(other):
    with tempfile.TemporaryDirectory() as folder:
        here = pathlib.Path(__file__).resolve().parents[1]
        (theirs, names), (ours, _) = (
            start(x, f"{folder}/model.safetensors") for x in (other, here)
        )
        for name in names:
            rounds = [(ask(theirs, name), ask(ours, name)) for _ in range(ROUNDS)]
            ratio = statistics.median(new / old for old, new in rounds)
            old, new = (1e3 * min(times) for times in zip(*rounds, strict=True))
            print(
                f"{name:24}{old:9.1f} ms there{new:9.1f} ms here   median ratio {ratio:.2f}",
                flush=True,
            )
        for server in (theirs, ours):
            server.communicate()


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1] == "--serve" else main(sys.argv[1])
