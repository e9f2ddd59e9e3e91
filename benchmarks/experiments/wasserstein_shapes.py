"""Part segmentation and interpolation with Wasserstein embeddings."""

import dataclasses
import functools

import jobs
import numpy as np
import torch
from wasserstein_classification import METRICS, PRESETS, UNTRAINED, load, pretrain

import pointcloud_manifold as pcm

SEGMENTATION = {
    "cpu": {"encoder": {"n_steps": 200}, "head": {"n_steps": 250}},
    "paper": {"encoder": PRESETS["paper"]["settings"], "head": {"n_epochs": 100}},
}
INTERPOLATION = {
    "cpu": {
        "n_points": 256,
        "settings": {"latent_dim": 128, "decoder_widths": [128, 128]}
        | {"n_steps": 1000, "batch_size": 16, "learning_rate": 0.002},
        "encoder": {"point_widths": [32, 32], "graph_widths": [64, 256], "head_widths": [128]},
        "n_pairs": 20,
    },
    "paper": {
        "n_points": 2048,
        "settings": PRESETS["paper"]["settings"] | {"latent_dim": 512, "learning_rate": 1e-4},
        "encoder": {},
        "n_pairs": 200,
    },
}
#: The ends, and between them the paper's four steps.
TIMES = (0, 0.2, 0.4, 0.6, 0.8, 1)


@functools.cache
def _parts(folder, n_points):
    if folder is None:
        return pcm.datasets.make_part_set(n_points, random_state=0)
    return pcm.datasets.load_shapenet_part(folder, n_points=n_points, random_state=0)


def _segment(job, folder, args):
    data = _parts(args.shapenet_part, job["n_points"])
    train, test = data["train"], data["test"]
    run = {"checkpoint_dir": folder / "head", "accelerator": args.accelerator}
    segmenter = pcm.learning.PartSegmenter(
        pretrain(job, folder, train, args).encoder_,
        **job["head"] | run,
        progress_bar=False,
        random_state=job["seed"],
    )
    found = segmenter.fit(train, train.parts, train.labels).predict(test, test.labels)
    return dataclasses.asdict(pcm.learning.part_iou(test.parts, found, test.labels))


def segmentation(args):
    preset, seeds = SEGMENTATION[args.preset], PRESETS[args.preset]["seeds"]
    encoders = {metric: preset["encoder"] | {"metric": metric} for metric in METRICS}
    common = {"parts": "ShapeNet-Part" if args.shapenet_part else "generated"}
    common |= {"n_points": PRESETS[args.preset]["n_points"], "head": preset["head"]}
    keys, rows = ["instance_iou", "category_iou", "accuracy"], []
    for name, settings in (encoders | {"untrained": UNTRAINED}).items():
        todo = [common | {"settings": settings, "seed": seed} for seed in seeds]
        runs = jobs.run(args.out, todo, functools.partial(_segment, args=args))
        rows.append([name, *(jobs.spread([x[key] for x in runs], scale=100) for key in keys)])
    jobs.print_table(["encoder", *keys], rows)


def _encoder(job):
    generator = torch.Generator().manual_seed(job["seed"])
    length = job["settings"]["latent_dim"]
    return pcm.nn.FoldingNetEncoder(length, **job["encoder"], generator=generator)


def _train_decoder(job, folder, args):
    data = load("MN10", args.data, job["n_points"])
    model = pretrain(job, folder, data["train"], args, encoder=_encoder(job))
    model.save(folder / "model.safetensors")
    test = data["test"].points
    decoded = model.decode(model.encode(test))
    return {"chamfer": float(pcm.distances.chamfer(decoded, test).mean())}


def _walk(job, folder, args):
    """Decode one path between two test clouds of different classes."""
    trained = job["model"]
    model = pcm.learning.WassersteinEmbedding.load(
        jobs.folder_of(args.out, trained) / "model.safetensors", encoder=_encoder(trained)
    )
    test = load("MN10", args.data, trained["n_points"])["test"]
    rng = np.random.default_rng(job["pair"])
    classes = rng.choice(len(test.class_names), 2, replace=False)
    ends = test.points[[rng.choice(np.flatnonzero(test.labels == each)) for each in classes]]
    if job["method"] == "fisher":
        model.latent_space_.equip_with_metric(solver=pcm.solvers.SecantSolver(rtol=0.02))
    clouds = model.decode(model.interpolate(*model.encode(ends), TIMES, job["method"]))
    np.save(folder / "clouds.npy", clouds)
    return {
        "noise": pcm.learning.surface_noise(clouds).tolist(),
        "size": np.sqrt(clouds.var(1).sum(1)).tolist(),
        "noise_of_data": float(pcm.learning.surface_noise(ends).mean()),
    }


def interpolation(args):
    preset, rows = INTERPOLATION[args.preset], []
    for metric, methods in {
        "sw2": ["straight", "barycentric", "fisher"],
        "l2": ["straight"],
    }.items():
        settings = {"metric": metric, "supervised": True, "reconstruction_weight": 0.8}
        settings["projection_head"] = False  # Barycenters need codes that are atoms themselves.
        model = {"n_points": preset["n_points"], "encoder": preset["encoder"]}
        model |= {"settings": preset["settings"] | settings, "seed": 0}
        (trained,) = jobs.run(args.out, [model], functools.partial(_train_decoder, args=args))
        for method in methods:
            todo = [{"model": model, "method": method, "pair": i} for i in range(preset["n_pairs"])]
            runs = jobs.run(args.out, todo, functools.partial(_walk, args=args))
            noise, size = (np.array([run[key] for run in runs]) for key in ("noise", "size"))
            inner = noise[:, 1:-1].mean(1)
            if method == "straight":
                straight = inner
            cells = [f"{1e3 * x:.1f}" for x in [noise[:, [0, -1]].mean(), *noise.mean(0)[1:-1]]]
            cells += [jobs.spread(inner - straight, scale=1e3), np.sum(inner < straight)]
            cells += [f"{x[:, 1:-1].mean():.3f}" for x in (size, noise / size)]
            rows.append([metric, method, *cells])
        print(f"{metric}: Chamfer distance of the test clouds {trained['chamfer']:.4f}")
    print(f"Noise of the real ends: {1e3 * np.mean([run['noise_of_data'] for run in runs]):.1f}")
    header = ["metric", "path", "ends", *TIMES[1:-1], "less straight", "smoother"]
    jobs.print_table([*header, "size", "noise / size"], rows)
