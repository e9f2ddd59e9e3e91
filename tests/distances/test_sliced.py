import numpy as np
import ot
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pointcloud_manifold.distances import (
    earth_movers,
    pairwise_sliced_wasserstein,
    sliced_features,
    sliced_wasserstein,
    slicing_directions,
)


def normal(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng([seed, *shape]).normal(size=shape))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_kernel_sorts_every_length(dtype):
    for n in [*range(1, 70), 127, 128, 129, 1000]:
        clouds = (2 * normal(2, n, 3)).round().to(dtype).requires_grad_(n % 2 == 0)  # with ties
        directions = slicing_directions(1 + n % 37, 3).to(dtype)
        features = sliced_features(clouds, directions=directions) * (n * len(directions)) ** 0.5
        torch.testing.assert_close(features, (clouds @ directions.T).sort(1).values.flatten(1))


@pytest.mark.parametrize(
    ("n", "m", "dim"), [(128, 128, 2), (7, 12, 4), (1, 5, 8), (9, 6, 1), (4100, 30, 3)]
)
def test_against_pot(path, n, m, dim):
    a, b, directions = normal(2, n, dim), normal(2, m, dim, seed=1), slicing_directions(70, dim)
    expected = [
        ot.sliced_wasserstein_distance(x, y, projections=directions.numpy().T)
        for x, y in zip(a.numpy(), b.numpy(), strict=True)
    ]
    np.testing.assert_allclose(sliced_wasserstein(a, b, 70), expected, rtol=1e-12)
    found = sliced_wasserstein(a.float(), b.float(), directions=3 * directions)
    assert found.dtype == torch.float32
    np.testing.assert_allclose(found, expected, rtol=2e-6)


@pytest.mark.parametrize("dim", [1, 2, 3, 8])
def test_shifts_and_dilations(dim):
    a, shift = normal(20, dim), normal(dim)
    assert sliced_wasserstein(a, a + shift, 24) == pytest.approx(shift.norm() / dim**0.5)
    assert sliced_wasserstein(a, 3 * a, 24) == pytest.approx(2 * a.square().mean().sqrt())
    b = normal(10, dim)
    assert sliced_wasserstein(a, b, 24) <= earth_movers(a, b) / dim**0.5 + 1e-12


def test_directions_are_uniform_unit_vectors():
    for dim in (2, 3):
        rng = np.random.default_rng(0)
        firsts = torch.cat([slicing_directions(1, dim, rng) for _ in range(600)])
        np.testing.assert_allclose(firsts.norm(dim=1), 1)
        np.testing.assert_allclose(firsts.mean(0), 0, atol=0.1)
        np.testing.assert_allclose(firsts.T @ firsts / 600, np.eye(dim) / dim, atol=0.05)


@pytest.mark.parametrize("m", [4, 3])
def test_derivatives(path, m):
    inputs = [x.requires_grad_() for x in (normal(2, 4, 2), normal(2, m, 2, seed=1), normal(3, 2))]
    for function in (sliced_wasserstein, pairwise_sliced_wasserstein):

        def distance(a, b, directions, function=function):
            return function(a, b, directions=directions)

        assert torch.autograd.gradcheck(distance, inputs, fast_mode=True)
        assert torch.autograd.gradgradcheck(distance, inputs, fast_mode=True)


@pytest.mark.parametrize("function", [sliced_wasserstein, pairwise_sliced_wasserstein])
def test_equal_sets_have_distance_and_gradient_zero(function):
    for a in (normal(1, 9, 3).float(), torch.zeros(1, 4, 2)):
        a.requires_grad_()
        distance = function(a, a.detach().flip(1).repeat(1, 2, 1)).sum()
        assert distance == 0
        assert torch.equal(torch.autograd.grad(distance, a)[0], torch.zeros_like(a))


@pytest.mark.parametrize(("scale", "offset"), [(1e-12, 0), (1e12, 0), (1, 1e5)])
def test_single_precision_at_any_scale_and_place(scale, offset):
    a, b = ((normal(3, 10, 3, seed=seed) * scale + offset).float() for seed in (0, 1))
    expected = sliced_wasserstein(a.double(), b.double())
    np.testing.assert_allclose(sliced_wasserstein(a, b), expected, rtol=1e-5)
    np.testing.assert_allclose(pairwise_sliced_wasserstein(a, b).diagonal(), expected, rtol=1e-5)


def test_all_pairs_and_features_agree_with_single_pairs():
    a, b = normal(5, 8, 3), normal(4, 6, 3)
    a[1] = a[0] + 1e-9
    for other in (b, None):
        expected = sliced_wasserstein(a[:, None], a if other is None else other)
        np.testing.assert_allclose(pairwise_sliced_wasserstein(a, other), expected, rtol=1e-9)
    features = sliced_features(a)
    np.testing.assert_allclose((features[:, None] - features).norm(dim=2), expected, atol=1e-14)


def test_clusters_of_close_clouds_keep_their_digits():
    centres = normal(3, 1, 6, 2) * torch.tensor([1e6, 1, 1]).view(3, 1, 1, 1)
    a = (centres + 1e-7 * normal(3, 30, 6, 2)).flatten(0, 1)
    a[40:55] = a[39].flip(0)
    a.requires_grad_()
    expected = sliced_wasserstein(a[:, None], a, 4)
    for other in (None, a):
        found = pairwise_sliced_wasserstein(a, other, 4)
        # Projections near 1e6 are rounded to 1e-10.
        torch.testing.assert_close(found[:30], expected[:30], rtol=1e-9, atol=1e-9)
        torch.testing.assert_close(found[30:], expected[30:], rtol=1e-7, atol=0)
        slopes = (
            torch.autograd.grad(x[30:].sum(), a, retain_graph=True) for x in (found, expected)
        )
        torch.testing.assert_close(*slopes, rtol=1e-6, atol=1e-6)


def test_a_large_matrix_is_right_and_is_the_only_one_held():
    made = []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor) and not function.is_view:
                made.append(result.numel())
            return result

    a = normal(2100, 1, 2)  # On evenly spaced directions, lone points have a closed form.
    with RecordSizes():
        found = pairwise_sliced_wasserstein(a, n_projections=4)
    assert sorted(made)[-2] < 2100**2 / 3
    torch.testing.assert_close(found, (a - a[:, 0]).norm(dim=2) / 2**0.5)
    torch.testing.assert_close(pairwise_sliced_wasserstein(a[:3], a, 4), found[:3])


def test_large_clouds_and_their_gradients():
    a, b, directions = normal(40_000, 3).requires_grad_(), normal(40_000, 3, seed=1), torch.eye(3)
    found = sliced_wasserstein(a, b, directions=directions)
    expected = (a.sort(0).values - b.sort(0).values).square().mean().sqrt()
    torch.testing.assert_close(*((x, torch.autograd.grad(x, a)) for x in (found, expected)))


def test_empty_batches():
    none, some = normal(0, 4, 2), normal(3, 4, 2)
    assert sliced_wasserstein(none, some[0]).shape == (0,)
    assert pairwise_sliced_wasserstein(none, some).shape == (0, 3)
    assert sliced_features(none, 5).shape == (0, 20)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: sliced_wasserstein(a, a, 0), "n_projections must be an integer"),
        (lambda a: sliced_wasserstein(a, a, 10**9), "n_projections must be at most"),
        (lambda a: sliced_wasserstein(a, a, directions=np.ones((2, 9))), r"\(n_projections, 2\)"),
        (lambda a: sliced_wasserstein(a, a, directions=[[1, 0], [0, 0]]), "zero in row 1"),
        (lambda a: sliced_wasserstein(a, a / 0), "b must be finite"),
        (lambda a: pairwise_sliced_wasserstein(a[0]), r"shapes \(N, n, D\)"),
        (
            lambda a: pairwise_sliced_wasserstein(a.expand(50_000, 5, 2)),
            "pairs of clouds, but the limit",
        ),
        (lambda a: sliced_features(a.expand(50_000, 5, 2), 10**4), "lower n_projections"),
        (lambda a: sliced_wasserstein(a.requires_grad_().expand(10**6, 5, 2), a), "for a gradient"),
        (
            lambda a: pairwise_sliced_wasserstein(a.requires_grad_().expand(45_000, 5, 2)),
            "gradient",
        ),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call(normal(1, 5, 2))
