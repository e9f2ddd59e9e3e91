import json

import h5py
import numpy as np
import pytest

from pointcloud_manifold.datasets import (
    CloudSet,
    load_archive,
    load_hdf5,
    load_scanobjectnn,
    load_shapenet_part,
)

CLOUDS = np.random.default_rng(0).normal(size=(12, 5, 3)).astype(np.float32)


def shard(path, **arrays):
    path.parent.mkdir(exist_ok=True)
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def test_sets_index_by_split_and_by_row_and_stand_for_their_points():
    data = CloudSet(CLOUDS[:3], [1, 0, 1], ("a", "b"), 1, ["train", "test", "train"])
    np.testing.assert_array_equal(data["train"], CLOUDS[[0, 2]])
    assert (data[1].labels.tolist(), data[data.labels == 1].up_axis) == ([0], 1)
    with pytest.raises(ValueError, match=r"\['test', 'train'\], got 'val'"):
        data["val"]
    with pytest.raises(ValueError, match=r"labels must have shape \(3,\)"):
        CloudSet(CLOUDS[:3], [0, 1])
    with pytest.raises(ValueError, match="must index the 1 class_names"):
        CloudSet(CLOUDS[:2], [0, 1], ("a",))


def test_archives_are_joined(tmp_path):
    paths, half = [tmp_path / "train.npz", tmp_path / "test.npz"], CLOUDS.astype(np.float16)
    for path, points in zip(paths, (half[:8], half[8:]), strict=True):
        labels, split = np.arange(len(points), dtype=np.int16) % 2, [path.stem] * len(points)
        np.savez(path, points=points, labels=labels, class_names=["bed", "cup"], split=split)
    data = load_archive(paths)
    np.testing.assert_array_equal(data.points, half.astype(np.float32), strict=True)
    assert (data.up_axis, data.class_names, data.labels.dtype) == (2, ("bed", "cup"), np.int64)
    np.testing.assert_array_equal(load_archive(paths, "test").points, half[8:])


def test_an_archives_points_need_no_name(tmp_path, refused):
    np.savez(tmp_path / "a.npz", CLOUDS, labels=np.arange(12))
    np.testing.assert_array_equal(load_archive(tmp_path / "a.npz").points, CLOUDS)
    np.save(tmp_path / "a.npy", CLOUDS)
    refused(tmp_path / "a.npy", "expected an NPZ file", load_archive)


def test_an_archives_labels_may_be_text(tmp_path):
    np.savez(tmp_path / "a.npz", points=CLOUDS[:3], labels=[["cup"], ["bed"], ["cup"]])
    data = load_archive(tmp_path / "a.npz")
    assert (data.labels.tolist(), data.class_names) == ([1, 0, 1], ("bed", "cup"))


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"clouds": CLOUDS, "normals": CLOUDS}, "named 'points'"),
        ({"points": CLOUDS[0]}, r"shape \(N, n_points, D\)"),
        ({"points": np.ones((2, 3, 100))}, "transposed"),
        ({"points": CLOUDS * np.nan}, "cloud 0 of 'points' holds NaN"),
        ({"points": CLOUDS, "labels": np.full(12, 0.5)}, "whole numbers"),
        ({"points": CLOUDS, "labels": np.full(12, None)}, "never unpickled"),
    ],
)
def test_bad_archives(arrays, cause, tmp_path, refused):
    np.savez(tmp_path / "a.npz", **arrays)
    refused(tmp_path / "a.npz", cause, load_archive)


def test_shards_are_sorted_by_number_and_named_by_their_lists(tmp_path, save):
    for number, name in enumerate([*(f"train{i}" for i in range(11)), "val0"]):
        parts = np.full((1, 5), number, np.uint8)
        shard(tmp_path / f"{name}.h5", data=CLOUDS[[number]], label=[[number % 2]], seg=parts)
        save(f"{name}_id2name.json", json.dumps([["bag", "cap"][number % 2]]))
    data = load_hdf5(tmp_path)
    np.testing.assert_array_equal(data.points, CLOUDS)
    assert (data.up_axis, data.parts[:, 0].tolist()) == (1, list(range(12)))
    val = load_hdf5(tmp_path, "val")
    assert (val.labels.tolist(), val.class_names) == ([1], ("bag", "cap"))
    (tmp_path / "train4.h5").unlink()
    with pytest.raises(ValueError, match="numbered from 0 on"):
        load_hdf5(tmp_path)


def test_pointnets_shards(tmp_path, save):
    shard(tmp_path / "ply_data_test0.h5", data=CLOUDS, label=np.ones((12, 1), np.uint8))
    save("shape_names.txt", "bed\r\nnight_stand\r\n")
    data = load_hdf5(tmp_path)
    assert data.class_names[data.labels[0]] == "night_stand"
    assert (set(data.split), data.parts) == ({"test"}, None)


def test_pointnets_part_labels(tmp_path):
    parts = np.arange(60, dtype=np.uint8).reshape(12, 5) % 50
    shard(tmp_path / "ply_data_train0.h5", data=CLOUDS, label=np.zeros((12, 1)), pid=parts)
    np.testing.assert_array_equal(load_hdf5(tmp_path).parts, parts)


@pytest.mark.parametrize("fault", ["cut short", "promises 1,000 chunks", "links are not followed"])
def test_bad_shards(fault, tmp_path):
    path = shard(tmp_path / "train0.h5", label=np.zeros(12))
    with h5py.File(path, "a") as file:
        if "chunks" in fault:
            file.create_dataset("data", (10**6, 2048, 3), "f4", chunks=(1000, 2048, 3))
        else:
            file["data"] = h5py.ExternalLink(str(shard(tmp_path / "b.h5", data=CLOUDS)), "data")
    if fault == "cut short":
        path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(ValueError, match=f"train0.h5: .*{fault}"):
        load_hdf5(tmp_path)


def test_scanobjectnn(tmp_path):
    arrays = {"label": [14] * 6, "mask": np.tile([-1.0, 14, 14, -1, 0], (6, 1))}
    for prefix, clouds in {"training": CLOUDS[:6], "test": CLOUDS[6:]}.items():
        for suffix, factor in {"": 1, "_augmentedrot_scale75": 2}.items():
            path = tmp_path / "main_split" / f"{prefix}_objectdataset{suffix}.h5"
            shard(path, data=factor * clouds, **arrays)
    data = load_scanobjectnn(tmp_path)
    np.testing.assert_array_equal(data.points, CLOUDS)
    assert (data.class_names[14], data.up_axis) == ("toilet", 1)
    assert data.parts[0].tolist() == [0, 1, 1, 0, 1]
    hardest = load_scanobjectnn(tmp_path / "main_split", "test", variant="PB_T50_RS")
    np.testing.assert_array_equal(hardest.points, 2 * CLOUDS[6:])


@pytest.fixture(params=["original", "normal"])
def shapenet(request, tmp_path, save):
    """A bag and a table, each of two parts that lie far apart."""
    save("synsetoffset2category.txt", "Bag\t02773838\nTable\t04379243\n")
    lists = {"train": ["shape_data/04379243/t"], "val": [], "test": ["shape_data/02773838/b"]}
    for split, entries in lists.items():
        save(f"train_test_split/shuffled_{split}_file_list.json", json.dumps(entries))
    for synset, name, first, n_points in [("04379243", "t", 47, 100), ("02773838", "b", 4, 20)]:
        parts = np.arange(n_points) % 2
        points = np.random.default_rng(0).random((n_points, 3)) + 100 * parts[:, None]
        if request.param == "original":
            np.savetxt(save(f"{synset}/points/{name}.pts", ""), points)
            np.savetxt(save(f"{synset}/points_label/{name}.seg", ""), parts + 1, "%d")
        else:
            np.savetxt(save(f"{synset}/{name}.txt", ""), np.c_[points, -points, parts + first])
    return tmp_path


def test_shapenets_parts_stay_with_their_points(shapenet):
    data = load_shapenet_part(shapenet, n_points=40, random_state=0)
    assert [data.class_names[label] for label in data.labels] == ["table", "bag"]
    assert (data.split.tolist(), data.up_axis) == (["train", "test"], 1)
    np.testing.assert_array_equal(data.parts, (data.points[..., 0] > 0) + np.array([[47], [4]]))
    test = load_shapenet_part(shapenet, "test", n_points=40, random_state=0)
    np.testing.assert_array_equal(test.points, data["test"].points)


def test_shapenet_with_only_some_lists(shapenet):
    (shapenet / "train_test_split/shuffled_train_file_list.json").unlink()
    assert load_shapenet_part(shapenet, n_points=8).split.tolist() == ["test"]


def test_bad_shapenets(shapenet, save):
    save("02773838/points_label/b.seg", "1\n" * 19)
    save("02773838/b.txt", "0 0 0 0 0 1 6\n")
    with pytest.raises(ValueError, match=r"b\.seg: .* 20 points, got 19|b\.txt: .* 4 to 5, got 6"):
        load_shapenet_part(shapenet, "test")
    save("train_test_split/shuffled_val_file_list.json", '["shape_data/../b"]')
    with pytest.raises(ValueError, match=r"val_file_list\.json: expected entries"):
        load_shapenet_part(shapenet, "val")
