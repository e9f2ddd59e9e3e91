import numpy as np
import pytest
import torch

import pointcloud_manifold as pcm
from pointcloud_manifold.learning import (
    class_distances,
    class_retention,
    nearest_class,
)
from pointcloud_manifold.learning.evaluation._chamfer_bounds import ChamferBounds


def all_chamfers(a, b):
    squares = np.square(a[:, None, :, None] - b[None, :, None]).sum(-1)
    return squares.min(2).mean(2) + squares.min(3).mean(2)


@pytest.mark.parametrize("dim", [1, 2, 3, 5])
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-9, 0), (1, 5e6)])
def test_the_search_is_exact(dim, scale, shift):
    rng = np.random.default_rng(dim)
    train, clouds = (
        rng.normal(size=(count, n, dim)) * rng.uniform(0, 1, (count, 1, dim)) * scale + shift
        for count, n in [(60, 12), (10, 17)]
    )
    clouds[0] += 40 * scale  # far outside the training clouds' box
    labels, names = np.arange(60) % 3, np.array(list("xyz"))
    expected = all_chamfers(clouds, train)
    bounds = ChamferBounds(torch.tensor(train))(torch.tensor(clouds)).numpy()
    assert (bounds <= expected).all()
    found = class_distances(clouds.reshape(2, 5, 17, dim), train, labels)
    np.testing.assert_allclose(found, expected.reshape(2, 5, 20, 3).min(2), rtol=1e-9)
    found = nearest_class(torch.tensor(clouds, requires_grad=True), train, names[labels])
    np.testing.assert_array_equal(found, names[labels[expected.argmin(1)]])


def test_flat_identical_and_no_clouds():
    train = np.zeros((2, 4, 3), np.float32)
    assert class_distances(np.ones((5, 3)), train, [0, 1]).tolist() == [6, 6]
    train[1, :, 0] = 1
    assert nearest_class(train, train, [4, 2]).tolist() == [4, 2]
    assert class_distances(train[:0], train, [0, 1]).shape == (0, 2)


def test_the_bounds_rule_out_most_pairs():
    clouds = torch.from_numpy(pcm.datasets.make_shapes(110, 256, random_state=0)[0])
    nearest = pcm.distances.chamfer(clouds[100:, None], clouds[:100]).amin(1, keepdim=True)
    assert (ChamferBounds(clouds[:100])(clouds[100:]) < nearest).double().mean() < 0.25


def test_many_clouds_are_searched_in_chunks():
    train, clouds = np.arange(20_000.0).reshape(-1, 1, 1), np.arange(0.2, 300).reshape(-1, 1, 1)
    np.testing.assert_array_equal(nearest_class(clouds, train, train.ravel()), np.arange(300))


def test_retention_counts_the_interpolants_in_either_ends_class():
    def at(x):
        return np.array(x, float)[..., None, None] + np.zeros((2, 2))

    train, paths = (at([0, 10, 20]), list("abc")), at([[20, 1, 2, 20], [0, 9, 19, 20]])
    result = class_retention(paths, [["a", "a"], ["a", "c"]], *train)
    assert (result.share, result.whole_paths) == (0.75, 0.5)
    assert result.labels.tolist() == [["a", "a"], ["b", "c"]]
    assert class_retention(paths, ["b", "b"], *train).share == 0.25
    for arguments, message in [
        ((paths[0], ["a"] * 4, *train), r"paths must be decoded clouds of shape \(P, T, n, D\)"),
        ((paths, ["a", "d"], *train), "end_labels must be among train_labels, got 'd'"),
        ((paths, ["a"], *train), r"end_labels must have shape \(2,\) or \(2, 2\)"),
        ((paths[..., :1], ["a", "a"], *train), "paths must have the 2 coordinates"),
        ((paths, ["a", "a"], paths, ["a", "a"]), r"train_clouds must have shape \(N, m, D\)"),
    ]:
        with pytest.raises(ValueError, match=message):
            class_retention(*arguments)
