import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

from pointcloud_manifold.datasets import sample_mesh

BOX = trimesh.creation.box([1, 2, 3])


def gaps(cloud):
    return KDTree(cloud).query(cloud, k=[2])[0]


@pytest.mark.parametrize("even", [False, True])
def test_each_side_gets_its_share_of_the_area(even):
    triangles = np.vstack([BOX.faces, [[0, 0, 1]] * 50])
    cloud = sample_mesh(BOX.vertices, triangles, 5000, even=even, random_state=0)
    on_sides = np.isclose(np.abs(cloud), [0.5, 1, 1.5], atol=1e-12, rtol=0)
    assert on_sides.any(1).all()
    np.testing.assert_allclose(on_sides.mean(0), np.array([12, 6, 4]) / 22, atol=0.02)


@pytest.mark.parametrize(("stretch", "copies"), [(1, 1), (1, 30), ([1e-6, 1, 1], 1)])
def test_even_samples_have_no_close_pairs(stretch, copies):
    mesh = BOX.vertices * stretch, np.tile(BOX.faces, (copies, 1))
    even, uneven = (gaps(sample_mesh(*mesh, 400, even=e, random_state=0)) for e in (True, False))
    assert even.min() > 0.7 * np.median(even) > np.median(uneven)


@pytest.mark.parametrize(("scale", "shift"), [(2.0**-30, 0), (2.0**30, 0), (1, 2.0**23)])
def test_units_and_map_coordinates_do_not_matter(scale, shift):
    expected = sample_mesh(BOX.vertices, BOX.faces, 50, random_state=0)
    moved = sample_mesh(BOX.vertices * scale + shift, BOX.faces, 50, random_state=0)
    np.testing.assert_allclose((moved - shift) / scale, expected, atol=1e-8)


@pytest.mark.parametrize("n_points", [1, 2, 30])
def test_a_triangle_in_the_plane(n_points):
    cloud = sample_mesh([[0, 0], [1, 0], [0, 1]], [[0, 1, 2]], n_points, random_state=0)
    assert cloud.shape == (n_points, 2)
    assert 0 <= cloud.min() <= cloud.sum(1).max() <= 1


@pytest.mark.parametrize(
    ("vertices", "triangles", "n_points", "message"),
    [
        (np.eye(3), [[0, 1, 1]], 5, "no area"),
        (np.eye(3), [[0, 1, 3]], 5, "uses vertex 3"),
        (np.eye(3), [[0, 1, -1]], 5, "uses vertex -1"),
        (np.eye(3), [[0, 1, 1.5]], 5, "triangles must be integers"),
        (np.eye(4), [[0, 1, 2]], 5, "vertices must have shape"),
        (np.eye(3), [[0, 1, 2]], 10**9, "n_points must be at most"),
    ],
)
def test_bad_input(vertices, triangles, n_points, message):
    with pytest.raises(ValueError, match=message):
        sample_mesh(vertices, triangles, n_points)
