import numpy as np
import pytest
import trimesh
from scipy.spatial import KDTree

from pointcloud_manifold.datasets import load_folder, load_modelnet, resample, write_cloud
from tests.reference import even_sphere

BOX = trimesh.exchange.off.export_off(trimesh.creation.box([2, 2, 2]))
MAP = np.array([665187.0, 5648349.0, 241.0])
ROWS = "0 0 0\n1 0 0\n0 1 0\n"


@pytest.fixture
def folder(tmp_path, save):
    for name, n_points in {"train/s10.ply": 3000, "train/s2.csv": 40, "test/s3.PCD": 64}.items():
        write_cloud(save(f"round/{name}", ""), MAP + 0.1 * even_sphere(n_points))
    save("box/train/b.off", BOX)
    for clutter in ("README.txt", "box/.DS_Store", "box/._b.off", "box/b.png", ".git/a.txt"):
        save(clutter, "clutter")
    return tmp_path


@pytest.mark.parametrize("even", [True, False])
def test_files_of_any_kind_and_size_become_one_array(folder, even):
    data = load_folder(folder, 64, even=even, random_state=0)
    assert (data.points.shape, data.points.dtype) == ((4, 64, 3), np.float32)
    assert [name.split("/")[-1] for name in data.files] == ["b.off", "s3.PCD", "s2.csv", "s10.ply"]
    assert (data.labels.tolist(), data.class_names) == ([0, 1, 1, 1], ("box", "round"))
    assert data.split.tolist() == ["train", "test", "train", "train"]
    np.testing.assert_allclose(data.points.mean(1), 0, atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(data.points, axis=2).max(1), 1, rtol=1e-6)
    # Map coordinates in float32 would have collapsed these spheres.
    assert np.linalg.norm(data.points[1], axis=1).min() > 0.99
    least = [KDTree(cloud).query(cloud, k=[2])[0].min() for cloud in data.points]
    assert min(least) > (0.15 if even else 0)


def test_without_normalizing_points_stay_where_they_are(folder):
    box, same, _, large = load_folder(folder, 64, normalize=None, random_state=0).points
    np.testing.assert_allclose(np.abs(box).max(1), 1)
    assert sorted(same.tolist()) == sorted((MAP + 0.1 * even_sphere(64)).tolist())
    assert KDTree(MAP + 0.1 * even_sphere(3000)).query(large)[0].max() == 0


def test_shapes_are_kept_whole(folder):
    data = load_folder(folder, None)
    assert [len(cloud) for cloud in data.points] == [8, 64, 40, 3000]
    assert [faces.shape for faces in data.triangles] == [(12, 3), (0, 3), (0, 3), (0, 3)]
    assert trimesh.Trimesh(data.points[0], data.triangles[0]).volume == pytest.approx(8)
    np.testing.assert_array_equal(data["train"].points[1], MAP + 0.1 * even_sphere(40))
    assert data["train"].files.tolist()[1] == "round/train/s2.csv"
    assert resample(data[1:], 16, 0).shape == (3, 16, 3)
    scaled = load_folder(folder, None, normalize="sphere", pattern="*.csv")
    assert (scaled.points.shape, scaled.triangles) == ((1, 40, 3), None)
    assert np.linalg.norm(scaled.points, axis=2).max() == pytest.approx(1)


def test_a_split_is_part_of_the_whole(folder):
    whole, test = (load_folder(folder, 16, split=s, random_state=0) for s in (None, "test"))
    np.testing.assert_array_equal(test.points, whole["test"].points)
    assert (test.labels.tolist(), test.class_names) == ([1], whole.class_names)
    assert not np.array_equal(load_folder(folder, 16, random_state=1).points, whole.points)


def test_splits_may_hold_the_classes_and_links_are_followed(tmp_path, save):
    save("elsewhere/a.xyz", ROWS)
    save("set/validation/cat/deeper/a.xyz", ROWS)
    (tmp_path / "set/validation/dog").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "set/validation/cat/loop").symlink_to(tmp_path / "set")
    data = load_folder(tmp_path / "set", 3)
    assert (data.class_names, data.split.tolist()) == (("cat", "dog"), ["val", "val"])


def test_a_flat_folder_has_no_labels_and_options_reach_its_tables(tmp_path, save):
    save("a.txt", "1 0 0 0\n2 5 0 0\n3 0 5 0\n")
    save("b.off", BOX)
    save("c.las", "")
    data = load_folder(tmp_path, 3, pattern="[ab].*", columns=(1, 2, 3), normalize=None)
    assert (data.labels, data.class_names, data.split) == (None, None, None)
    assert data.points[0].sum(0).tolist() == [5, 5, 0]


def test_a_scan_of_mostly_repeats_keeps_its_own_points(tmp_path):
    cloud = np.vstack([np.zeros((5000, 3)), even_sphere(20)])
    write_cloud(tmp_path / "a.npy", cloud)
    kept = load_folder(tmp_path, 16, normalize=None, random_state=0).points[0]
    assert KDTree(cloud).query(kept)[0].max() == 0


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {}, "found none"),
        ({"a.xyz": ROWS, "b.xyz": ROWS + "1"}, {}, "b.xyz: line 4"),
        ({"a.xyz": ROWS, "b.xyz": "1 2\n3 4\n"}, {}, "b.xyz: it has 2 coordinates"),
        ({"a.xyz": "1 2 3\n" * 2}, {}, "a.xyz: expected at least two distinct"),
        ({"a.xyz": ROWS, "b.ptx": ""}, {}, "b.ptx is in a format that is not read"),
        ({"cat/a.xyz": ROWS, "dog/b.unheard": ROWS}, {}, "dog/b.unheard is in a format"),
        ({"a.xyz": ROWS, "b.mrk.json": "{}"}, {}, "b.mrk.json is in a format"),
        ({"a.xyzi": ROWS, "b.vtu": ""}, {}, "b.vtu is in a format"),
        ({"a.xyz": ROWS, "b.xyzi": "1 2 3 4\n"}, {}, "b.xyzi: expected at least two"),
        ({"a.xyz": ROWS, "b.ply.gz": ""}, {}, "b.ply.gz is in a format"),
        ({"a.xyz": ROWS, "cat/b.xyz": ROWS}, {}, "a.xyz lies in no class folder"),
        ({"cat/a.xyz": ROWS, "cat/test/b.xyz": ROWS}, {}, "a.xyz lies in no train, val or test"),
        ({"a.xyz": ROWS}, {"split": "test"}, "split must be"),
        ({"a.xyz": ROWS}, {"normalize": True}, "normalize must be"),
        ({"a.xyz": ROWS}, {"up_axis": "z"}, "up_axis must be"),
        ({f"{i}.xyz": ROWS for i in range(150)}, {"n_points": 10**7}, "but the limit is"),
    ],
)
def test_bad_folders(files, options, message, tmp_path, save):
    for name, content in files.items():
        save(name, content)
    with pytest.raises(ValueError, match=message):
        load_folder(tmp_path, **{"n_points": 3} | options)


def test_colours_are_not_trained_on_unasked(tmp_path):
    write_cloud(tmp_path / "a.npy", np.random.default_rng(0).random((20, 6)))
    with pytest.raises(ValueError, match="coordinates, colours or normals"):
        load_folder(tmp_path, 8)
    assert load_folder(tmp_path, 8, columns=range(6)).points.shape == (1, 8, 6)


def test_raw_modelnet(tmp_path, save):
    save("ModelNet10/night_stand/train/night_stand_0001.off", BOX.replace("OFF\n", "OFF"))
    save("ModelNet10/night_stand/test/night_stand_0002.off", BOX)
    save("ModelNet10/bed/train/bed_0001.off", BOX)
    save("ModelNet10/bed/.DS_Store", "\0")
    save("ModelNet10/notes.txt", "no cloud")
    data = load_modelnet(tmp_path, "test", random_state=0)
    assert (data.points.shape, data.up_axis) == ((1, 2048, 3), 2)
    assert (data.labels.tolist(), data.class_names) == ([1], ("bed", "night_stand"))
