"""Time the networks, the losses, the estimators and the scores, from small inputs to large.

    python benchmarks/sweep_learning.py [fit transform encoders decoders losses scores]

Each row is one call, with its backward pass where it has one: the time in float32 and in float64,
and the peak memory in float32 (Linux only). "Growth" is that of both from a tenth of the size.
The clouds are tori, curves, sheets and clustered scans.
"""

import functools
import subprocess
import sys

import numpy as np
import torch
from clouds import make_cloud
from common import run_sections, seconds_and_mib, timed

import pointcloud_manifold as pcm

QUIET = {"progress_bar": False, "random_state": 0}


def shapes(n_clouds, n, dtype=torch.float32):
    kinds, stretches = (
        ("torus", "scan", "curve", "sheet"),
        np.random.default_rng(0).uniform(0.7, 1.3, (n_clouds, 3)),
    )
    clouds = [make_cloud(kinds[i % 4], n, seed=i) * x for i, x in enumerate(stretches)]
    return torch.tensor(np.stack(clouds), dtype=dtype)


def draw(*shape, dtype):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0))


def row(name, make, size, grows=True):
    """Time ``make(size, dtype)()``."""
    dtypes, small = (torch.float32, torch.float64), min(size, 300)
    for dtype in dtypes:  # Kernels load at first use.
        make(small, dtype)()
    (single, memory), (double, _) = (seconds_and_mib(make(size, dtype)) for dtype in dtypes)
    growth = ""
    if grows:
        time, less = seconds_and_mib(make(size // 10, torch.float32))
        growth = f"{single / time:7.1f}x{memory / less:6.1f}x"
    print(
        f"{name:46}{size:8,}{1e3 * single:9.1f}{1e3 * double:9.1f}{memory:6.0f}{growth}", flush=True
    )


def seeded(name, *sizes, dtype):
    return getattr(pcm.nn, name)(*sizes, dtype=dtype, generator=torch.Generator().manual_seed(0))


def bare_loop(clouds, n_steps):
    networks = pcm.nn.make_networks("smooth-pointnet", 2, clouds.shape[1])
    model = torch.nn.Sequential(*networks)
    adam = torch.optim.Adam(model.parameters(), fused=True)
    for _ in range(n_steps):
        batch = clouds[torch.randperm(len(clouds))[:16]]
        adam.zero_grad()
        pcm.distances.chamfer(model(batch), batch).mean().backward()
        adam.step()


def fit():
    def training(kind, n_steps, n_clouds=16, **settings):
        def make(n, dtype):
            precision = f"{torch.finfo(dtype).bits}-true"
            model = kind(n_steps=n_steps, precision=precision, **settings, **QUIET)
            clouds = shapes(n_clouds, n, dtype) + 1000
            return lambda: model.fit(clouds)

        return make

    auto, embedding = pcm.learning.PointCloudAutoencoder, pcm.learning.WassersteinEmbedding
    row("autoencoder, 5 steps", training(auto, 5), 5120)
    row("autoencoder, 5 steps", training(auto, 5), 20, grows=False)
    row("  regularized", training(auto, 5, regularizer="fisher"), 2048)
    row(
        "  512 dimensions, regularized",
        training(auto, 5, latent_dim=512, regularizer="fisher"),
        512,
        grows=False,
    )
    folding = training(auto, 1, n_clouds=1, architecture="foldingnet")
    row("  foldingnet, 1 step on 1 cloud", folding, 100_000)
    row("embedding, 2 steps", training(embedding, 2), 2048)
    for n in (20, 512):
        clouds = shapes(64, n)
        one, ours = (
            seconds_and_mib(training(auto, steps, 64)(n, torch.float32))[0] for steps in (1, 100)
        )
        bare = seconds_and_mib(lambda clouds=clouds: bare_loop(clouds, 100))[0]
        print(
            f"  {n} points: 100 steps, {ours / bare:.2f}x a bare loop; 1 step, {1e3 * one:.0f} ms"
        )
    start = "import torch, pointcloud_manifold as pcm; clouds = torch.rand(16, 64, 3); "
    ours, bare = (
        timed(lambda code=code: subprocess.run([sys.executable, "-c", start + code], check=True))[0]
        for code in (
            "pcm.learning.PointCloudAutoencoder(n_steps=1, progress_bar=False).fit(clouds)",
            "net = torch.nn.Sequential(*pcm.nn.make_networks('smooth-pointnet', 2, 64));"
            "pcm.distances.chamfer(net(clouds), clouds).sum().backward();"
            "torch.optim.Adam(net.parameters()).step()",
        )
    )
    print(f"  a new process, to its first step: {ours:.1f} s, {ours / bare:.2f}x a bare loop's")


def transform():
    def using(estimator, method, n_clouds=1):
        def make(n, dtype):
            if dtype not in models:
                settings = {"n_steps": 1, "precision": f"{torch.finfo(dtype).bits}-true"} | QUIET
                models[dtype] = estimator(**settings).fit(shapes(2, 512, dtype))
            model, clouds = models[dtype], shapes(n_clouds, n, dtype)
            given = model.transform(clouds) if method == "inverse_transform" else clouds
            return lambda: getattr(model, method)(given)

        models = {}
        return make

    auto, embedding = pcm.learning.PointCloudAutoencoder, pcm.learning.WassersteinEmbedding
    for method in ("transform", "inverse_transform", "score"):
        row(f"autoencoder.{method}, 1,000 clouds", using(auto, method, 1000), 20, grows=False)
    for method in ("transform", "score"):
        row(f"autoencoder.{method}, 4 clouds", using(auto, method, 4), 100_000)
    for method in ("transform", "critical_points"):
        row(f"embedding.{method}, 2 clouds", using(embedding, method, 2), 100_000)

    def predicting(n, dtype):
        clouds = shapes(2, 64, dtype)
        encoder = embedding(n_steps=1, **QUIET).fit(clouds).encoder_
        model = pcm.learning.PartSegmenter(encoder, n_steps=1, **QUIET).fit(
            clouds, clouds[..., 0] > 0
        )
        return functools.partial(model.predict, shapes(1, n, dtype))

    row("segmenter.predict", predicting, 100_000)


def encoders():
    for name in ("PointNet", "SharedMLP", "FoldingNet", "DGCNN", "PointCaps"):
        for n_clouds, n, dim in [(16, 20, 2), (4, 2048, 512), (1, 100_000, 512)]:

            def make(n, dtype, name=name, n_clouds=n_clouds, dim=dim):
                network, clouds = (
                    seeded(f"{name}Encoder", dim, dtype=dtype),
                    shapes(n_clouds, n, dtype),
                )
                return lambda: network(clouds).sum().backward()

            row(f"{name}Encoder({dim}), {n_clouds} clouds", make, n, grows=n_clouds == 1)


def decoders():
    for name in ("MLP", "FoldingNet", "PointCaps"):
        for n_codes, n, dim in [(16, 20, 2), (16, 2048, 512), (4, 100_000, 512)]:

            def make(n, dtype, name=name, n_codes=n_codes, dim=dim):
                network = seeded(f"{name}Decoder", dim, n, dtype=dtype)
                return lambda: network(draw(n_codes, dim, dtype=dtype)).sum().backward()

            row(f"{name}Decoder({dim}), {n_codes} codes", make, n, grows=n_codes == 4)


def losses():
    def regularizing(dim, **options):
        def make(n, dtype):
            decoder = pcm.nn.MLPDecoder(dim, n, widths=(64, 64), dtype=dtype)
            cloud, codes = shapes(1, n, dtype), draw(16, dim, dtype=dtype)
            decoder.output.bias.detach().copy_(cloud.flatten())
            decoder.output.weight.detach().mul_(0.01)
            loss = pcm.nn.IsometricRegularizer(pcm.fisher.med_bandwidth(cloud), **options)
            return lambda: loss(decoder, codes).backward()

        return make

    row("regularizer, full, 2", regularizing(2), 20, grows=False)
    row("regularizer, full, 2", regularizing(2), 100_000)
    row("regularizer, full, 32", regularizing(32, form="full"), 1024)
    for form in ("probe", "relaxed"):
        row(f"regularizer, {form}, 512", regularizing(512, form=form), 20_480)
    row("  at the points", regularizing(512, quadrature="points"), 20_480)
    row("  Euclidean", regularizing(512, metric="euclidean"), 20_480)
    for metric in ("sw2", "l2", "cosine"):

        def make(n, dtype, metric=metric):
            codes = draw(2, n, 512, dtype=dtype).requires_grad_()
            return lambda: pcm.nn.ContrastiveLoss(metric)(*codes).backward()

        row(f"contrastive loss, {metric}, by clouds", make, 320)
    augment = pcm.nn.Augmentation(scale=(0.8, 1.2), jitter=0.01, n_points=16)
    row(
        "augmentation, 16 clouds",
        lambda n, dtype: functools.partial(augment, shapes(16, n, dtype)),
        100_000,
    )


def scores():
    def of_codes(function, dim):
        def make(n, dtype):
            labels = torch.arange(n) % 10
            codes = draw(n, dim, dtype=dtype) + 3 / dim**0.5 * draw(dim, 10, dtype=dtype).T[labels]
            return lambda: function(codes, labels, codes[: n // 4], labels[: n // 4])

        return make

    def clustering(train, _, test, labels):
        return pcm.learning.gmm_clustering(train, test, labels, n_init=1)

    def nearest(function):
        def make(n, dtype):
            clouds = shapes(120, n, dtype)
            return lambda: function(clouds[100:], clouds[:100], np.arange(100) % 4)

        return make

    def distortion(n, dtype):
        space = pcm.PointCloudStatisticalManifold(n, 3, bandwidth=0.02)
        latent = pcm.LatentSpace(seeded("MLPDecoder", 8, n, dtype=dtype), 8, space)
        return lambda: pcm.learning.latent_distortion(latent, draw(16, 8, dtype=dtype))

    def parts(n, _):
        labels = np.arange(200 * n).reshape(200, n) % 3 + 3 * (np.arange(200)[:, None] % 16)
        return lambda: pcm.learning.part_iou(labels, labels[:, ::-1])

    for dim, n in [(2, 20_000), (512, 1000)]:
        row(f"svm_transfer, {dim}, by codes", of_codes(pcm.learning.svm_transfer, dim), n)
    row("few_label_transfer, 32", of_codes(pcm.learning.few_label_transfer, 32), 2000)
    row("gmm_clustering, 2, by codes", of_codes(clustering, 2), 20_000)
    for function in (pcm.learning.nearest_class, pcm.learning.class_distances):
        row(f"{function.__name__}, 20 of 100 clouds", nearest(function), 5120)
    row(
        "surface_noise",
        lambda n, dtype: functools.partial(pcm.learning.surface_noise, shapes(2, n, dtype)),
        100_000,
    )
    row("latent_distortion, 16 codes of 8", distortion, 5120)
    row("part_iou, 200 clouds", parts, 20_480)


if __name__ == "__main__":
    print(f"{'':46}{'size':>8}{'ms, 32':>9}{'ms, 64':>9}{'MiB':>6}{'growth':>15}")
    run_sections(fit, transform, encoders, decoders, losses, scores)
