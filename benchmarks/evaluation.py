"""The search for the nearest class, against measuring the Chamfer distance of every pair.

python benchmarks/evaluation.py
"""

import numpy as np
from common import timed, warm_allocator

import pointcloud_manifold as pcm


def nearest(rng, n_train=2000, n_queries=1000, n_checked=10):
    clouds, labels = pcm.datasets.make_shapes(n_train + n_queries, random_state=rng)
    train, queries = np.split(clouds.astype(np.float32), [n_train])
    queries += rng.normal(0, 0.01, queries.shape)
    pcm.learning.nearest_class(queries[:1], train[:9], labels[:9])  # compiles
    base, rows = timed(
        lambda: [int(pcm.distances.chamfer(x, train).argmin()) for x in queries[:n_checked]]
    )
    seconds, found = timed(lambda: pcm.learning.nearest_class(queries, train, labels[:n_train]))
    assert (found[:n_checked] == labels[rows]).all()
    ratio = base * n_queries / n_checked / seconds
    print(f"Classes of {n_queries} clouds among {n_train}: {seconds:.1f} s, {ratio:.0f}x all pairs")
    print(f"  (those timed on {n_checked} clouds)")


if __name__ == "__main__":
    warm_allocator()
    nearest(np.random.default_rng(0))
