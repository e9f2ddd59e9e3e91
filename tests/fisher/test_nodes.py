import re
import subprocess
import sys

import numpy as np
import pytest
import torch

from pointcloud_manifold.fisher.quadrature.node_rules import points_rule, sampled_rule

DIM = 4


@pytest.fixture(params=["points", "sampled"])
def rule(request):
    return points_rule() if request.param == "points" else sampled_rule(DIM, 50, 0.1)


def draw(n, m=2, dim=DIM, n_clouds=2, scale=1.0):
    rng = np.random.default_rng(n)
    cloud = torch.tensor(scale * rng.normal(size=(n_clouds, n, dim)))
    return cloud, torch.tensor(rng.normal(size=(n_clouds, m, n, dim)))


def dense_scores(nodes, cloud, vectors):
    steps = nodes[:, :, None] - cloud[:, None]
    shares = (-steps.square().sum(-1) / 2).softmax(-1)
    return torch.einsum("byj,byjd,bmjd->bmy", shares, steps, vectors)


def dense_gram(rule, cloud, vectors):
    """The rule's sum over all pairs; for the points rule, the paper's Listing 1 over n."""
    offsets = torch.tensor(np.zeros((1, 1)) if rule.offsets is None else rule.offsets)
    scores = dense_scores((cloud[:, :, None] + offsets).flatten(1, 2), cloud, vectors)
    return (scores * torch.tensor(rule.weights).repeat(cloud.shape[1])) @ scores.mT / cloud.shape[1]


def planar_integral(cloud, vectors):
    """The true squared norms for a cloud in the first two axes, by the trapezoid rule there."""
    grid = torch.tensor(np.mgrid[-16:16:0.4, -16:16:0.4].reshape(2, -1).T)
    steps = grid[:, None] - cloud[:, :2]
    kernel = torch.exp(-steps.square().sum(-1) / 2)
    inside = torch.einsum("yj,yjd,mjd->my", kernel, steps, vectors[..., :2])
    across = kernel @ vectors[..., 2:]
    squares = inside.square() + across.square().sum(-1)
    return (squares / kernel.sum(1)).sum(1) * 0.4**2 / (2 * np.pi * len(cloud))


@pytest.mark.parametrize("scale", [0.5, 6.0])
def test_values_and_gradients_match_the_sum_over_all_pairs(path, rule, scale):
    inputs = [t.requires_grad_() for t in draw(40, scale=scale)]
    ours, theirs = rule.gram(*inputs), dense_gram(rule, *inputs)
    torch.testing.assert_close(ours, theirs, rtol=1e-10, atol=1e-14)
    gradients = [torch.autograd.grad(gram.sum(), inputs) for gram in (ours, theirs)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-14)


@pytest.mark.parametrize("dim", [1, 2, 3])
def test_points_rule_in_several_blocks(path, dim):
    inputs = [t.requires_grad_() for t in draw(400, dim=dim, scale=5.0)]
    grams = points_rule().gram(*inputs), dense_gram(points_rule(), *inputs)
    torch.testing.assert_close(*grams, rtol=1e-10, atol=1e-14)
    torch.testing.assert_close(*(torch.autograd.grad(gram.sum(), inputs) for gram in grams))


@pytest.mark.parametrize("m", [1, 3, 40])
def test_gram_and_apply_agree_with_the_dense_matrix(rule, m):
    cloud, vectors = draw(6, m)
    identity = torch.eye(6 * DIM, dtype=torch.float64).view(1, -1, 6, DIM).expand(2, -1, -1, -1)
    matrix, flat = dense_gram(rule, cloud, identity), vectors.flatten(2)
    torch.testing.assert_close(rule.apply(cloud, vectors).flatten(2), flat @ matrix)
    torch.testing.assert_close(rule.gram(cloud, vectors), flat @ matrix @ flat.mT)


def test_two_points_have_the_closed_form_of_the_points_rule():
    cloud = torch.tensor([[[0.0], [1.5]]], dtype=torch.float64)
    vectors = torch.tensor([[[[2.0], [3.0]]]], dtype=torch.float64)
    share = 1 / (1 + np.exp(1.5**2 / 2))
    assert points_rule().gram(cloud, vectors) == pytest.approx((1.5 * share) ** 2 * 13 / 2)


@pytest.mark.parametrize(("n", "dim"), [(1, 4), (5, 5), (5, 9)])
def test_sampled_rule_is_exact_for_isolated_points(n, dim):
    cloud, vectors = draw(n, dim=dim, scale=1e3)
    images = sampled_rule(dim, n, 0.05).apply(cloud, vectors)
    torch.testing.assert_close(images, vectors / n, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("dim", [4, 5, 8])
@pytest.mark.parametrize("rtol", [5e-2, 5e-3])
@pytest.mark.parametrize("scale", [0.7, 2.5])
def test_sampled_rule_meets_rtol_on_a_tilted_plane(dim, rtol, scale):
    (cloud,), (vectors,) = draw(12, m=3, dim=dim, n_clouds=1, scale=scale)
    cloud[:, 2:] = 0
    vectors[1], vectors[2] = 1.0, cloud
    turn = torch.tensor(np.linalg.qr(np.random.default_rng(0).normal(size=(dim, dim)))[0])
    gram = sampled_rule(dim, 12, rtol).gram((cloud @ turn)[None], (vectors @ turn)[None])
    np.testing.assert_allclose(gram[0].diagonal(), planar_integral(cloud, vectors), rtol=rtol)


def test_row_order_and_position_do_not_matter(rule):
    cloud, vectors = draw(40, scale=2.0)
    cloud = (cloud + 1e7) - 1e7
    order = np.random.default_rng(0).permutation(40)
    moved = rule.apply(cloud[:, order] + 1e7, vectors[:, :, order])
    torch.testing.assert_close(moved, rule.apply(cloud, vectors)[:, :, order], rtol=0, atol=1e-14)


@pytest.mark.parametrize("method", ["gram", "apply"])
def test_two_derivatives_with_repeated_and_distant_points(path, rule, method):
    cloud, vectors = draw(4, n_clouds=1)
    cloud[0, 1] = cloud[0, 0]
    cloud[0, 3] += 100
    inputs = cloud.requires_grad_(), vectors.requires_grad_()
    assert torch.autograd.gradcheck(getattr(rule, method), inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(getattr(rule, method), inputs, fast_mode=True)


def test_second_derivatives_in_the_vectors_alone(rule):
    cloud, vectors = draw(3, m=1, n_clouds=1)
    assert torch.autograd.gradgradcheck(lambda v: rule.apply(cloud, v), vectors.requires_grad_())


@pytest.mark.parametrize("method", ["gram", "apply"])
def test_float32_vectors_under_autocast(rule, method):
    cloud, vectors = draw(40, scale=2.0)
    vectors = vectors.float()
    with torch.autocast("cpu"):
        result = getattr(rule, method)(cloud, vectors)
    exact = getattr(rule, method)(cloud, vectors.double())
    torch.testing.assert_close(result, exact.float(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("dim", "n"), [(4, 10), (5, 10), (8, 100_000), (4, 10**7)])
def test_a_refused_rtol_names_the_tightest_allowed(dim, n):
    with pytest.raises(ValueError, match="rtol=1e-09 needs too many nodes") as error:
        sampled_rule(dim, n, 1e-9)
    tightest = float(re.search(r"rtol >= (\S+)", str(error.value))[1])
    assert sampled_rule(dim, n, tightest).weights.sum() == pytest.approx(1)
    with pytest.raises(ValueError, match="too many nodes"):
        sampled_rule(dim, n, 0.9 * tightest)


MEMORY_SCRIPT = """
import re, numpy as np, torch
from pointcloud_manifold.fisher.quadrature.node_rules import points_rule
rng = np.random.default_rng(0)
cloud = torch.tensor(rng.uniform(0, 150, size=(1, 200_000, 3)))
cloud[0, 0] = 1e9
vectors = torch.tensor(rng.normal(size=(1, 1, 200_000, 3)), dtype=torch.float32)
points_rule().gram(cloud.requires_grad_(), vectors.requires_grad_()).backward()
assert cloud.grad.isfinite().all() and vectors.grad.isfinite().all()
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_200_000_points_and_an_outlier_fit_in_memory():
    kibibytes = int(subprocess.check_output([sys.executable, "-c", MEMORY_SCRIPT]))
    assert kibibytes < 1.5 * 2**20
