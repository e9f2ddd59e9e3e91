import subprocess
import sys

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from matplotlib.figure import Figure

from pointcloud_manifold import plot

X = np.random.default_rng(0).normal(size=(12, 3))
PICTURES = {
    "cloud": lambda x, ax: plot.cloud(x, ax, values=x[:, 0]),
    "velocity": lambda x, ax: plot.velocity(x, x, ax),
    "density": lambda x, ax: plot.density(x, 0.5, ax, resolution=20),
    "density_change": lambda x, ax: plot.density_change(x, x, 0.5, ax, resolution=20),
    "strip": lambda x, ax: plot.strip(x[None], ax)[0],
    "latent_map": lambda x, ax: plot.latent_map(x, x[:, 0] > 0, ax),
    "latent_path": lambda x, ax: plot.latent_path(x, ax),
    "distance_map": lambda x, ax: plot.distance_map(abs(x @ x.T), x[:, 0] > 0, ax),
}


def rendered(ax):
    ax.figure.set(dpi=30, layout_engine="none")
    ax.figure.canvas.draw()
    return np.array(ax.figure.canvas.buffer_rgba())


@pytest.mark.parametrize("dim", [2, 3])
@pytest.mark.parametrize("name", PICTURES)
def test_tensors_draw_like_arrays_on_one_new_figure_and_change_no_setting(name, dim):
    plt.close(plt.figure())  # The first figure settles the backend.
    settings, x = mpl.rcParams.copy(), X[:, :dim].copy()
    first, second = (PICTURES[name](v, None) for v in (x, torch.tensor(x, requires_grad=True)))
    assert len(plt.get_fignums()) == 2
    assert mpl.rcParams == settings
    np.testing.assert_array_equal(x, X[:, :dim])
    np.testing.assert_array_equal(picture := rendered(first), rendered(second))
    assert picture[..., :3].min() < 200


@pytest.mark.parametrize("points", [X[:, :2], X[:1, :2], X[:, :2] * [1, 0]])
@pytest.mark.parametrize("name", PICTURES)
@pytest.mark.filterwarnings("error")
def test_given_axes_are_returned_and_pyplot_is_left_alone(name, points, ax):
    assert PICTURES[name](points, ax) is ax
    assert ax.has_data()
    assert not plt.get_fignums()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot.cloud(X.T), r"points must have shape \(n, 2 or 3\).*got \(3, 12\)"),
        (lambda: plot.cloud(X[:0]), "not be empty"),
        (lambda: plot.cloud(X * np.nan), "points must be finite"),
        (lambda: plot.cloud(X, up_axis="z"), "up_axis must be 0, 1 or 2"),
        (lambda: plot.cloud(X, color=["red"] * 5), "color must be one colour or 12 colours"),
        (lambda: plot.cloud(X, up_axis=np.arange(2)), "up_axis must be 0, 1 or 2"),
        (lambda: plot.cloud(X, s=-1), "s must not be negative"),
        (lambda: plot.gif(X[None], None), "file must be a string or a path"),
        (lambda: plot.cloud(X, c=X[:, 0]), "numbers as values"),
        (lambda: plot.cloud(X, values=[1, 2]), r"values must have shape \(12,\)"),
        (lambda: plot.cloud(X, frame=X[:, :2]), "frame must be points"),
        (lambda: plot.cloud(X, Figure()), "ax must be one matplotlib Axes, got Figure"),
        (lambda: plot.cloud(X, values=X[:, 0], cmap="no such"), "no such"),
        (lambda: plot.velocity(X, X[:5]), r"vectors must have shape \(12, 3\)"),
        (lambda: plot.density(X, -1), "bandwidth must be a positive"),
        (lambda: plot.density(X, 1, kernel="box"), "kernel must be one of"),
        (lambda: plot.density(X, 1, resolution=10**6), "at most 4,096"),
        (lambda: plot.density(X, 1, Figure().add_subplot(projection="3d")), "ax must be flat"),
        (lambda: plot.strip(X), r"path must have shape \(T, n, 2 or 3\)"),
        (lambda: plot.strip(X[None], Figure().subplots(2)), "axes must be 1 to 1"),
        (lambda: plot.gif(X[None], "walk.png"), "file must end in '.gif'"),
        (lambda: plot.gif(X[None], "walk.gif", fps=100), "fps must be at most 50"),
        (lambda: plot.latent_map(X, None, Figure().subplots()), "projection='3d'"),
        (lambda: plot.latent_map(X, range(12), class_names=["a"]), "indices into the 1 class_n"),
        (lambda: plot.metric_ellipses(None, X), "latent must be a LatentSpace"),
        (lambda: plot.mixture_ellipses(None), "mixture must be fitted"),
        (lambda: plot.distance_map(X), r"distances must have shape \(N, N\)"),
        (lambda: plot.class_colors([1, -1]), "distances must be at least 0"),
    ],
)
def test_bad_input_is_named_and_leaves_no_figure(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not plt.get_fignums()


def test_importing_loads_no_geomstats_and_changes_no_setting():
    code = (
        "import sys, matplotlib as mpl; before = dict.copy(mpl.rcParams);"
        "from pointcloud_manifold.plot import *;"
        "print('geomstats' in sys.modules, dict.copy(mpl.rcParams) == before)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "False",
        "True",
    ]
