"""All Hellinger distances of 500 clouds beside pair by pair, and one distance beside the metric.

    python benchmarks/pairwise.py [clouds.npz]

The file holds ``points`` of shape (N, n, 3), within the unit ball, such as those of ModelNet.
Without one, the clouds are synthetic shapes. The time pair by pair is that of a random sample of
the pairs, measured in one batch and scaled to all of them.
"""

import sys

import numpy as np
import torch
from common import least_seconds, timed, warm_allocator

import pointcloud_manifold as pcm

N_CLOUDS, N_SAMPLED, BATCH = 500, 100, 8


def load_clouds(rng):
    if sys.argv[1:]:
        points = np.load(sys.argv[1])["points"]
        return torch.tensor(points[rng.permutation(len(points))[:N_CLOUDS]], dtype=torch.float32)
    kinds = rng.choice(["box", "cone", "cylinder", "ellipsoid"], N_CLOUDS)
    shapes = np.stack([pcm.datasets.make_shape(str(x), 1024, random_state=rng) for x in kinds])
    shapes *= rng.uniform(0.3, 1, (N_CLOUDS, 1, 3))
    shapes /= np.linalg.norm(shapes, axis=2).max(1)[:, None, None]
    return torch.tensor(shapes, dtype=torch.float32)


def all_pairs(clouds, sigma, rng):
    pairs = np.column_stack(np.triu_indices(len(clouds), 1))
    i, j = rng.choice(pairs, N_SAMPLED).T
    pcm.distances.pairwise(clouds[:12], bandwidth=sigma)
    pcm.distances.hellinger(clouds[0], clouds[1], sigma)
    ours, matrix = timed(lambda: pcm.distances.pairwise(clouds, bandwidth=sigma))
    sampled, values = timed(lambda: pcm.distances.hellinger(clouds[i], clouds[j], sigma))
    np.testing.assert_allclose(matrix[i, j], values, rtol=5e-3)
    theirs = sampled / N_SAMPLED * len(pairs)
    print(
        f"  sigma {sigma:.3f}: {ours:5.1f} s, pair by pair {theirs:5.0f} s, {theirs / ours:4.0f}x"
    )


def one_pair(clouds, sigma, gradient):
    a, unrelated = clouds[:BATCH].clone().requires_grad_(gradient), clouds[BATCH : 2 * BATCH]
    v = torch.randn(a.shape, generator=torch.Generator().manual_seed(0))
    others = [unrelated, *(a.detach() + step * sigma * v for step in (0.3, 0.01))]

    def task(function, *clouds):
        def run():
            value = function(*clouds, sigma).sum()
            return torch.autograd.grad(value, a) if gradient else value

        return run

    tasks = [task(pcm.distances.hellinger, a, b) for b in others]
    metric, *ours = least_seconds(task(pcm.fisher.squared_norm, v, a), *tasks)
    label = f"{a.shape[1]:5,} points, sigma {sigma:.3f}, {'gradient' if gradient else 'value'}"
    print(f"  {label:37}{1e3 * metric:7.1f} ms", *(f"{x / metric:10.1f}x" for x in ours))


if __name__ == "__main__":
    warm_allocator()
    rng = np.random.default_rng(0)
    clouds = load_clouds(rng)
    print(f"\nAll pairs of {len(clouds)} clouds of {clouds.shape[1]:,} points (target: 50x)")
    for sigma in (0.12, 0.04):
        all_pairs(clouds, sigma, rng)
    print(f"\nhellinger over squared_norm, {BATCH} clouds (target: at most 2x)")
    print(f"{'squared_norm':>49}", *(f"{x:>11}" for x in ("unrelated", "0.3 sigma", "0.01 sigma")))
    for n_points in (512, 2048):
        some = pcm.datasets.resample(clouds[: 2 * BATCH], n_points, random_state=0)
        some = torch.tensor(some, dtype=torch.float32)
        for sigma in (pcm.fisher.med_bandwidth(some), 0.12):
            for gradient in (False, True):
                one_pair(some, sigma, gradient)
