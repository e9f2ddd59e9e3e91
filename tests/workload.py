"""One job through every family of kernels. As a script, it runs from each kind of worker."""

import json
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import torch

import pointcloud_manifold as pcm

SEEDS = [0, 1, 2, 3]


def job(seed):
    rng = np.random.default_rng(seed)
    a, b = torch.from_numpy(rng.random((2, 4, 3000, 3), np.float32)).requires_grad_()
    small = a[:, :128]
    encoder = pcm.nn.DGCNNEncoder(4, generator=torch.Generator().manual_seed(0))
    values = [
        pcm.fisher.squared_norm(b, a, 0.05),
        pcm.fisher.metric_vector_product(b, a, 0.05).square(),
        pcm.distances.chamfer(a, b),
        pcm.distances.chamfer(small, b[:, :100]),
        pcm.distances.sliced_wasserstein(small, b[:, :128], random_state=0),
        encoder(small).square(),
    ]
    (gradient,) = torch.autograd.grad(sum(value.sum() for value in values), a)
    sample = pcm.datasets.resample(a[0].detach().numpy(), 50, random_state=0)
    return [
        float(np.abs(sample).sum()),
        *(x.detach().abs().sum().item() for x in [*values, gradient]),
    ]


class Jobs(torch.utils.data.Dataset):
    def __len__(self):
        return len(SEEDS)

    def __getitem__(self, index):
        return job(SEEDS[index])


def from_each_worker():
    results = {}
    with ThreadPoolExecutor(4) as pool:  # First, so that the threads race to load the kernels.
        results["threads"] = list(pool.map(job, SEEDS))
    results["serial"] = [job(seed) for seed in SEEDS]
    with joblib.parallel_config("loky", inner_max_num_threads=2):
        results["joblib"] = joblib.Parallel(2)(map(joblib.delayed(job), SEEDS))
    forks = "fork" in multiprocessing.get_all_start_methods()
    context = multiprocessing.get_context("fork" if forks else "spawn")
    results["loader"] = list(
        torch.utils.data.DataLoader(Jobs(), None, num_workers=2, multiprocessing_context=context)
    )
    job(0)  # The team of threads is alive again at the next fork.
    with context.Pool(2) as pool:
        results["pool"] = pool.map(job, SEEDS)
    results["afterwards"] = [job(seed) for seed in SEEDS]
    return results


if __name__ == "__main__":
    from numba.core import event

    torch.set_num_threads(2)
    with event.install_recorder("numba:compile") as recorder:
        results = from_each_worker()
    compiled = [str(item.data["dispatcher"]) for _, item in recorder.buffer]
    print(json.dumps({**results, "compiled": compiled, "n_threads": torch.get_num_threads()}))
