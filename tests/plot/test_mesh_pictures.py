import matplotlib.pyplot as plt
import numpy as np
import pytest

import pointcloud_manifold as pcm
from tests.shape_data import SPHERE, TRIANGLES, pebble

BALL = np.array(SPHERE.vertices)


def pixel(ax, x, y):
    ax.figure.canvas.draw()
    column, row = ax.transData.transform((x, y)).astype(int)
    return np.asarray(ax.figure.canvas.buffer_rgba())[-row, column, :3] / 255


def test_a_ball_is_lit_from_the_upper_left_whichever_way_its_triangles_wind():
    for triangles in (TRIANGLES, TRIANGLES[:, ::-1]):
        ax = pcm.plot.mesh(BALL, triangles, color="white")
        assert pixel(ax, -0.35, 0.45).min() > 0.95 > 0.5 > pixel(ax, 0.55, -0.6).max()


@pytest.mark.parametrize(("elevation", "channel"), [(90, 0), (-90, 2)])
def test_the_near_side_hides_the_far_one(elevation, channel):
    ax = pcm.plot.mesh(
        BALL, TRIANGLES, values=BALL[:, 2], cmap="bwr", colorbar="z", view=(elevation, 0)
    )
    assert pixel(ax, 0, 0).argmax() == channel
    assert ax.figure.axes[1].get_ylabel() == "z"


def test_a_mesh_goes_onto_3d_axes():
    ax = pcm.plot.mesh(BALL, TRIANGLES, plt.subplot(projection="3d"))
    ax.figure.canvas.draw()
    assert len(ax.collections[0].get_paths()) == len(TRIANGLES)


def test_a_mode_of_size_is_blue_where_it_shrinks_and_red_where_it_grows():
    meshes = [(size * pebble(), TRIANGLES) for size in (0.8, 0.9, 1.0, 1.3)]
    atlas = pcm.learning.ShapeAtlas(1, n_points=150, progress_bar=False, random_state=0).fit(meshes)
    ((smaller, mean, larger),) = pcm.plot.modes(atlas)
    assert [ax.get_title() for ax in (smaller, mean, larger)] == ["-2 SD", "mean", "+2 SD"]
    assert smaller.get_xlim() == larger.get_xlim()
    red, _, blue, _ = np.array(
        [ax.collections[0].get_facecolor().mean(0) for ax in (smaller, larger)]
    ).T
    assert (red > blue).tolist() == [False, True]


def test_triangles_that_miss_the_vertices_are_refused():
    with pytest.raises(ValueError, match="vertex 642"):
        pcm.plot.mesh(BALL, TRIANGLES + 1)
