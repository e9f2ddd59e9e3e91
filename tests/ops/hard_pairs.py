"""Pairs of clouds that are hard to match."""

import numpy as np


def pairs(n, rng):
    a, b = rng.normal(size=(2, n, 3))
    duplicates = a[rng.integers(4, size=n)]
    return {
        "volumes": (a, b),
        "one coordinate": (a[:, :1], b[:, :1].round(1)),
        "on a line": (a[:, :1] * [1, 2], b[:, :1] * [1, 2]),
        "many coordinates": rng.normal(size=(2, n, 64)),
        "far apart": (a, b + 1e3),
        "almost equal": (a, rng.permutation(a) + 1e-9 * b),
        "on a grid": (a.round(), b.round()),
        "duplicates first": (duplicates, b),
        "duplicates second": (b, duplicates),
        "almost duplicates": (duplicates + 1e-8 * a, b),
        "one point": (0 * a, 0 * b + 1),
        "an outlier": (np.r_[a[1:], [[1e6, 0, 0]]], b),
        "all scales": (a * rng.lognormal(0, 6, (n, 1)), duplicates),
        "map coordinates": [x + np.array([5e5, 4e6, 0]) for x in (a, b)],
        "tight clusters": (duplicates + 1e-6 * a, duplicates + 1e-6 * b),
    }
