"""The clouds that the sweeps share: ordinary shapes, and awkward ones."""

import numpy as np


def make_cloud(kind, n_points, dim=3, seed=0, even=False):
    """Return a cloud ``(n_points, dim)``. Its points are independent, or else spread `even`ly."""
    rng = np.random.default_rng([seed, n_points])
    noise, steps = rng.normal(size=(n_points, dim)), np.arange(n_points)
    shares = (
        [(steps + 0.5) / n_points, steps * 0.618034 % 1]
        if even
        else rng.uniform(size=(2, n_points))
    )
    u, v = 2 * np.pi * np.array(shares)
    # Shapes are made in three dimensions, and laid askew into any other number.
    frame = np.linalg.qr(np.random.default_rng(0).normal(size=(max(dim, 3), 3)))[0].T[:, :dim]
    frame = np.eye(3) if dim == 3 else frame
    ring = 1 + 0.4 * np.cos(u)
    torus = np.c_[ring * np.cos(v), ring * np.sin(v), 0.4 * np.sin(u)] @ frame
    is_stray = (steps % 100 == 0)[:, None]
    return {
        "torus": lambda: torus,
        "sphere": lambda: noise / np.linalg.norm(noise, axis=1, keepdims=True),
        "curve": lambda: np.c_[np.cos(2 * u), np.sin(3 * u), u / 3] @ frame,
        "sheet": lambda: np.c_[u, v, 0 * u] @ frame / 3 - 1,
        "volume": lambda: noise,
        "blob": lambda: 0.01 * noise,
        "scan": lambda: torus.round() + noise * rng.lognormal(-3, 1, (n_points, 1)).clip(max=1),
        "outliers": lambda: torus * np.where(is_stray, 1e4, 1),
        "repeats": lambda: np.repeat(torus, 100, 0)[:n_points],
        "far": lambda: torus + 1e3,
    }[kind]()
