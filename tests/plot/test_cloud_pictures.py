import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure
from mpl_toolkits.mplot3d import proj3d
from PIL import Image
from scipy.stats import multivariate_normal

from pointcloud_manifold import plot

POINTS = np.random.default_rng(0).normal(size=(30, 3)) * [1, 2, 0.5]
PATH = POINTS + np.arange(9)[:, None, None] * [0, 0, 1.0]


@pytest.mark.parametrize("up_axis", [0, 1, 2])
def test_flat_axes_show_what_3d_axes_do_at_equal_scales(up_axis, ax):
    options = {"up_axis": up_axis, "view": (25, 40), "values": np.arange(30)}
    dots = plot.cloud(POINTS, ax, **options).collections[0]
    flat = dots.get_offsets()[np.argsort(dots.get_array())]
    solid = Figure().add_subplot(projection="3d", proj_type="ortho")
    plot.cloud(POINTS, solid, **options)
    seen = np.stack(proj3d.proj_transform(*POINTS.T, solid.get_proj())[:2], 1)
    flat, seen = ((x - x.mean(0)) / x[:, 0].std() for x in (flat, seen))
    np.testing.assert_allclose(flat, seen, atol=1e-9)
    assert ax.get_aspect() == 1


def test_up_is_up_and_near_points_cover_far_ones(ax):
    points = [[0, 5, 1], [0, 0, -1]]
    dots = plot.cloud(points, ax, color=["red", "blue"], up_axis=1, view=(0, 0)).collections[0]
    np.testing.assert_allclose(dots.get_offsets(), [[0, 0], [0, 5]], atol=1e-12)
    np.testing.assert_allclose(dots.get_facecolors(), [[0, 0, 1, 0.3], [1, 0, 0, 1]])


def test_limits_grow_to_hold_all_that_is_drawn(ax):
    plot.cloud([[0, 0], [1, 1]], ax, frame=[[-9, 0]])
    plot.cloud([[0, 7]], ax)
    assert -10 < ax.get_xlim()[0] < -9
    assert 7 < ax.get_ylim()[1] < 8


def test_arrows_have_the_stated_length(ax):
    arrows = plot.velocity([[0, 0], [10, 0]], [[0, 1], [2, 0]], ax, scale=3).collections[1]
    np.testing.assert_array_equal([arrows.U, arrows.V], [[0, 6], [3, 0]])
    assert ax.get_xlim()[1] > 16
    arrows = plot.velocity([[0, 0], [10, 0]], [[0, 1], [2, 0]], ax).collections[-1]
    assert arrows.U.max() == pytest.approx(1.5)


def pixels(ax):
    """The values of the last map, and the centres of its pixels."""
    values, extent = np.asarray(ax.images[-1].get_array()), ax.images[-1].get_extent()
    x, y = (
        np.linspace(*ends, 2 * count + 1)[1::2]
        for ends, count in zip(np.reshape(extent, (2, 2)), values.shape[::-1], strict=True)
    )
    assert ax.images[-1].origin == "lower"
    return values, *np.meshgrid(x, y)


def test_a_gaussian_is_drawn_as_its_marginal(ax):
    bandwidth = [[9, 1, 0], [1, 1, 0], [0, 0, 4]]
    values, y, z = pixels(plot.density([[7, 1, 2]], bandwidth, ax, view=(0, 0), resolution=30))
    expected = np.exp(-((y - 1) ** 2 + (z - 2) ** 2 / 4) / 2) / (4 * np.pi)
    np.testing.assert_allclose(values, expected, atol=1e-9)


@pytest.mark.parametrize("bandwidth", [[[0.09, 0], [0, 0.04]], [[0.09, 0.03], [0.03, 0.04]]])
def test_a_density_of_many_points_is_the_mean_of_their_gaussians(ax, bandwidth):
    points = np.random.default_rng(0).normal(size=(300, 2)) * [2, 1] + 1e4
    values, x, y = pixels(plot.density(points, bandwidth, ax, resolution=12))
    gaps = np.stack([x, y], -1)[:, :, None] - points
    expected = multivariate_normal(cov=bandwidth).pdf(gaps).mean(2)
    np.testing.assert_allclose(values, expected, atol=1e-9)


def test_other_kernels_are_integrated_through_the_depth(ax):
    options = {"view": (0, 0), "resolution": 40}
    values, y, z = pixels(plot.density([[5, 0, 0]], 2, ax, kernel="epanechnikov", **options))
    expected = 5 / (8 * np.pi) * (1 - (y**2 + z**2) / 4).clip(0) ** 1.5
    np.testing.assert_allclose(values, expected, atol=1e-3)
    frame = [[0, -13, -13], [0, 13, 13]]
    values, y, _ = pixels(
        plot.density([[5, 0, 0]], 1, ax, kernel="sigmoid", frame=frame, **options)
    )
    assert values.sum() * (y[0, 1] - y[0, 0]) ** 2 == pytest.approx(1, abs=0.005)


def test_the_density_grows_ahead_of_a_moving_point(ax):
    values, x, y = pixels(plot.density_change([[0, 0]], [[3, 0]], 1, ax, resolution=30))
    np.testing.assert_allclose(values, 3 * x * np.exp(-(x**2 + y**2) / 2) / (2 * np.pi), atol=1e-6)
    assert ax.images[0].norm(0) == 0.5


def test_a_strip_spans_the_path_on_one_scale():
    values = np.arange(9)[:, None] + np.zeros(30)
    axes = plot.strip(PATH, n_shown=3, values=values, vmin=-1)
    assert [ax.collections[0].get_array()[0] for ax in axes] == [0, 4, 8]
    assert {ax.collections[0].get_clim() for ax in axes} == {(-1, 8)}
    np.testing.assert_allclose([ax.axis() for ax in axes], [axes[0].axis()] * 3)
    axes = plot.strip(PATH, n_shown=3, values=values + 1, norm="log")
    assert {ax.collections[0].get_clim() for ax in axes} == {(1, 9)}
    axes = plot.strip(PATH[:2, :, :2], color=["red", "blue"])
    assert [ax.collections[0].get_facecolors()[0, 0] for ax in axes] == [1, 0]


def test_a_gif_shows_one_rising_cloud_at_a_time(tmp_path):
    with mpl.rc_context({"savefig.bbox": "tight", "savefig.transparent": True}):
        ax = plot.gif(PATH, tmp_path / "a.gif", fps=10, max_frames=3, color="black")
    assert len(ax.collections) == 1
    with Image.open(tmp_path / "a.gif") as image:
        assert (image.n_frames, image.size, image.info["duration"]) == (3, (400, 400), 100)
        rows = []
        for index in range(3):
            image.seek(index)
            rows.append(np.nonzero(np.asarray(image.convert("L")) < 200)[0].mean())
    assert rows[0] - 100 > rows[1] > rows[2] + 100


def test_a_failed_gif_leaves_the_old_file(tmp_path):
    (tmp_path / "a.gif").write_bytes(b"old")
    with pytest.raises(AttributeError, match="colour"):
        plot.gif(PATH, tmp_path / "a.gif", colour="red")
    assert (tmp_path / "a.gif").read_bytes() == b"old"
