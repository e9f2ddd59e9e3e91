"""Conditional decoders: each code keeps its own condition."""

import collections

import numpy as np
import pytest
import torch
from torch import nn

import pointcloud_manifold as pcm
from pointcloud_manifold.nn import IsometricRegularizer

FORMS = ["full", "probe", "relaxed"]
Pair = collections.namedtuple("Pair", ["labels", "points"])


def draw(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape))


class Conditional(nn.Module):
    def __init__(self, dim=5):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.embedding = nn.Embedding(3, 4)
            layers = nn.Linear(dim + 4, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 30)
            self.layers = nn.Sequential(*layers, nn.Unflatten(1, (10, 3)))
        self.double()

    def forward(self, z, c):
        return self.layers(torch.cat([z, c if c.is_floating_point() else self.embedding(c)], 1))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_loss_is_that_of_each_codes_own_metric(mode):
    decoder, codes, labels = Conditional().eval(), draw(20, 5), torch.arange(20) % 3
    space, matrices = pcm.PointCloudStatisticalManifold(10, 3, 0.3), np.empty((20, 5, 5))
    for label in range(3):
        latent = pcm.LatentSpace(lambda z, c=label: decoder(z, torch.full((len(z),), c)), 5, space)
        matrices[labels == label] = latent.metric.metric_matrix(codes[labels == label])
    scale = np.trace(matrices.mean(0)) / 5
    expected = ((matrices / scale - np.eye(5)) ** 2).sum((1, 2)).mean() / 5
    with mode():
        regularizer = IsometricRegularizer(0.3, form="full", mixup=None)
        loss = regularizer(decoder, codes, context=labels + 0)
    assert loss.item() == pytest.approx(expected, rel=5e-3)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("n_codes", "n_samples"), [(5, None), (32, None), (8, 70)])
def test_a_mixture_takes_all_parts_of_the_context_of_its_nearer_code(form, n_codes, n_samples):
    codes, labels, seen = torch.eye(n_codes), torch.arange(n_codes), []
    context = {"pair": Pair(labels, [labels.view(-1, 1, 1).expand(-1, 4, 3).half()]), "n": 4}

    def decoder(z, c):
        assert (c["n"], c["pair"].points[0].dtype) == (4, z.dtype)
        assert (c["pair"].points[0] == c["pair"].labels.view(-1, 1, 1)).all()
        assert torch.equal(z.argmax(1), c["pair"].labels)
        seen.append(z.detach().amax(1))
        return z[:, :, None]

    regularizer = IsometricRegularizer(metric="euclidean", form=form, n_samples=n_samples)
    for seed in range(10):
        regularizer(decoder, codes, seed, context=context)
    assert 0.5 < torch.cat(seen).min() < 0.6
    assert 1.15 < torch.cat(seen).max() < 1.2


@pytest.mark.parametrize("form", FORMS)
def test_gradients_reach_the_context(form):
    decoder, regularizer = Conditional(), IsometricRegularizer(metric="euclidean", form=form)
    codes, context = draw(4, 5).requires_grad_(), draw(4, 4).requires_grad_()

    def loss(z, c):  # The context also depends on the codes, which the metric must not follow.
        return regularizer(decoder, z, 0, context=c + z[:, :4])

    assert torch.autograd.gradcheck(loss, (codes, context), fast_mode=True)
    fixed = regularizer(decoder, codes, 0, context=(context + codes[:, :4]).detach())
    torch.testing.assert_close(loss(codes, context), fixed)
    assert torch.autograd.grad(loss(codes, context), context)[0].all()


def test_a_conditional_step_compiles_to_one_graph():
    decoder, codes, labels = Conditional(), draw(4, 5), torch.arange(4) % 3
    regularizer = IsometricRegularizer(metric="euclidean", form="relaxed")

    def step(z, c):
        return regularizer(decoder, z, 0, context=c)

    compiled = torch.compile(step, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(codes, labels), step(codes, labels))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("n_codes", [8, 9, 16, 40])
@pytest.mark.parametrize(
    "rows",
    [
        lambda c, n: c,
        lambda c, n: c[torch.arange(n) % len(c)],
        lambda c, n: c.repeat_interleave(max(1, n // len(c)), 0),
    ],
    ids=["all", "sliced", "repeated"],
)
def test_a_closure_over_the_rows_conditions_is_sent_to_context(form, n_codes, rows):
    decoder, conditions = Conditional().eval(), draw(n_codes, 4)
    regularizer = IsometricRegularizer(metric="euclidean", form=form, n_samples=8)
    with pytest.raises(ValueError, match="context="):
        regularizer(lambda z: decoder(z, rows(conditions, len(z))), draw(n_codes, 5), 0)


def test_a_closure_is_also_found_after_a_layer_that_needs_backward_passes():
    decoder, conditions = Conditional().eval(), draw(16, 4)
    regularizer = IsometricRegularizer(metric="euclidean")
    with pytest.raises(ValueError, match="context="):
        regularizer(lambda z: decoder(z.softmax(1), conditions), draw(16, 5), 0)


def test_a_closure_is_also_found_in_clouds_far_from_the_origin():
    decoder, conditions = Conditional().eval(), draw(16, 4)
    regularizer = IsometricRegularizer(metric="euclidean")
    with pytest.raises(ValueError, match=r"in any row.*context="):
        regularizer(lambda z: decoder(z, conditions[: len(z)]) + 1e6, draw(16, 5), 0)


@pytest.mark.parametrize("rows", [lambda c, n: c, lambda c, n: c[:n]])
def test_a_latent_space_asks_for_one_condition(rows):
    decoder, space = Conditional(), pcm.PointCloudStatisticalManifold(10, 3, 0.3)
    with pytest.raises(ValueError, match="needs one condition"):
        pcm.LatentSpace(lambda z: decoder(z, rows(draw(32, 4), len(z))), 5, space)


@pytest.mark.parametrize(
    ("context", "message"),
    [
        (None, "missing 1 required.*\n.*through context="),
        (draw(4, 3), r"cannot be multiplied.*\nIts call was decoder\(z, context\)"),
        ([0, 2, 1, 0], "got list: convert labels to a tensor"),
        ({"prompts": ("chair", "table", "lamp", "sofa")}, "got tuple"),
        (draw(5, 4), r"each of the 4 codes.*shape \(5, 4\)"),
        ({"labels": np.arange(4)}, "got ndarray"),
    ],
)
def test_bad_contexts_are_named(context, message):
    with pytest.raises(ValueError, match=message):
        IsometricRegularizer(1.0)(Conditional(), draw(4, 5), context=context)
