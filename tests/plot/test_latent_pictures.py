import numpy as np
import pytest
import torch
from matplotlib.colors import to_rgb
from sklearn.mixture import GaussianMixture

import pointcloud_manifold as pcm
from pointcloud_manifold import plot


def surface(function, dim):
    space = pcm.PointCloudStatisticalManifold(1, 3, 1.0)
    latent = pcm.LatentSpace(lambda z: function(z.double())[:, None], dim, space)
    latent.equip_with_metric(pull_back="euclidean")
    return latent


def ring(ax):
    line = ax.lines[-1]
    points = np.stack(line.get_data_3d() if ax.name == "3d" else line.get_data(), 1)
    return points[~np.isnan(points[:, 0])]


def test_classes_get_their_names_and_the_colours_of_class_colors(ax):
    plot.latent_map([[0, 0], [1, 1], [2, 2]], [2, 0, 2], ax, class_names=list("abc"))
    assert [text.get_text() for text in ax.get_legend().texts] == ["a", "c"]
    assert ax.collections[1].get_offsets().tolist() == [[0, 0], [2, 2]]
    colors = [dots.get_facecolors()[0, :3] for dots in ax.collections]
    np.testing.assert_allclose(colors, plot.class_colors([[0, 1], [1, 0]]))
    np.testing.assert_allclose(colors, [to_rgb("tab:blue"), to_rgb("tab:orange")])


@pytest.mark.parametrize("count", [3, 15, 40])
def test_no_two_classes_share_a_colour(count):
    assert len(np.unique(plot.class_colors(1 - np.eye(count)), axis=0)) == count


def test_colours_blend_by_the_papers_rule():
    weights = np.exp(7 / np.array([2, 3, 6]))
    colors = plot.class_colors([[2e-24, 3e-24, 6e-24], [0, 0, 0]], palette=np.eye(3))
    np.testing.assert_allclose(colors, [weights / weights.sum(), [1 / 3] * 3])


@pytest.mark.parametrize("dim", [2, 3])
def test_ellipses_hold_the_steps_of_one_length(dim):
    matrix = np.random.default_rng(0).normal(size=(dim, 3))
    latent = surface(lambda z: z @ torch.from_numpy(matrix), dim)
    steps = ring(plot.metric_ellipses(latent, np.ones((1, dim)), radius=0.3)) - 1
    np.testing.assert_allclose(np.linalg.norm(steps @ matrix, axis=1), 0.3)
    assert np.linalg.matrix_rank(steps) == dim


def test_ellipses_are_spread_out_and_finite_where_the_metric_is_singular(ax):
    codes = np.c_[np.r_[np.zeros(50), 5, 10], np.zeros(52)]
    points = ring(plot.metric_ellipses(surface(lambda z: z[:, [0, 0, 0]], 2), codes, ax, n_shown=3))
    np.testing.assert_allclose(points.reshape(3, -1, 2)[:, :-1, 0].mean(1), [0, 5, 10], atol=1e-9)
    assert np.abs(points[:, 1]).max() == pytest.approx(5)


def test_a_geodesic_in_polar_coordinates_decodes_to_a_line(ax):
    latent = surface(lambda z: z[:, :1] * torch.stack([z.cos(), z.sin(), 0 * z], 1)[..., 1], 2)
    radii, angles = ring(plot.geodesic(latent, [2, -1], [2, 1], ax, label="Fisher", ls=":")).T
    np.testing.assert_allclose(radii * np.cos(angles), 2 * np.cos(1), atol=0.02)
    assert ax.get_legend_handles_labels()[1] == ["Fisher"]


def test_a_mixture_is_drawn_at_its_standard_deviations(ax):
    codes = np.random.default_rng(0).normal(size=(50, 2)) @ [[2, 1], [0, 1]]
    mixture = GaussianMixture(1, init_params="random", random_state=0).fit(codes)
    steps = ring(plot.mixture_ellipses(mixture, ax, n_std=3)) - mixture.means_
    np.testing.assert_allclose((steps @ mixture.precisions_[0] * steps).sum(1), 9)


def test_distances_are_grouped_by_class(ax):
    x = np.array([0, 10, 1])
    plot.distance_map(abs(x - x[:, None]), list("bab"), ax)
    assert ax.images[0].get_array().tolist() == [[0, 10, 9], [10, 0, 1], [9, 1, 0]]
    ticks = [(text.get_text(), text.get_position()[0]) for text in ax.get_xticklabels()]
    assert ticks == [("a", 0), ("b", 1.5)]
