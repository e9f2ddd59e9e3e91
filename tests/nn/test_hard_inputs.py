import copy
import functools
import math

import numpy as np
import pytest
import torch
from torch import nn

from pointcloud_manifold import nn as pcm_nn
from pointcloud_manifold.nn import ContrastiveLoss, IsometricRegularizer


def draw(*shape, seed=0):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


CLOUDS = draw(3, 24, 3).float()
NETWORKS = {
    "PointNetEncoder": {},
    "SharedMLPEncoder": {},
    "DGCNNEncoder": {"edge_widths": (8, 16), "head_widths": (16,), "batch_norm": True},
    "FoldingNetEncoder": {"point_widths": (8,), "graph_widths": (8, 16), "head_widths": (8,)},
    "PointCapsEncoder": {"n_primary": 8},
    "MLPDecoder": {"n_points": 10, "widths": (16,)},
    "FoldingNetDecoder": {"n_points": 10, "widths": (16, 16)},
    "PointCapsDecoder": {"n_points": 10},
}
ENCODERS = [name for name in NETWORKS if "Encoder" in name]
FORMS = [("full", 2), ("probe", 6), ("relaxed", 6)]


@functools.cache
def _built(name):
    return getattr(pcm_nn, name)(4, **NETWORKS[name], generator=torch.Generator().manual_seed(0))


def network(name):
    return copy.deepcopy(_built(name))


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("training", [True, False])
def test_degenerate_clouds_give_finite_codes_gradients_and_statistics(name, training):
    line = CLOUDS * torch.tensor([1, 0, 0])
    few, same = CLOUDS[:, :3], torch.ones_like(CLOUDS)
    for clouds in (CLOUDS[:0], CLOUDS[:1], CLOUDS[:1, :1], few, same, line, CLOUDS + 1e5):
        encoder = network(name).train(training)
        codes = encoder(clouds)
        assert codes.shape == (len(clouds), 4)
        gradients = torch.autograd.grad(codes.sum(), list(encoder.parameters()))
        assert all(x.isfinite().all() for x in (codes, *gradients, *encoder.buffers()))


@pytest.mark.parametrize("name", ENCODERS)
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_point_that_is_not_finite_shows_in_its_own_code_alone(name, value):
    encoder, clouds = network(name).eval(), CLOUDS.clone()
    clouds[0, 5, 1] = value
    codes = encoder(clouds)
    assert not codes[0].isfinite().all()
    torch.testing.assert_close(codes[1:], encoder(CLOUDS[1:]))


@pytest.mark.parametrize("name", NETWORKS)
def test_inputs_of_other_kinds(name):
    module = network(name).eval()
    whole = (4 * (CLOUDS if name in ENCODERS else draw(3, 4).float())).round()
    strided = whole.repeat_interleave(2, -1)[..., ::2]
    for given in (whole.long(), whole.half(), whole.bfloat16(), strided):
        torch.testing.assert_close(module(given), module(whole))
    for given, message in [
        (whole.numpy(), "must be a torch tensor, got ndarray"),
        (whole.tolist(), "must be a torch tensor, got list"),
        (whole.double(), "one dtype, got torch.float32 and torch.float64"),
        (whole.to("meta"), "on the weights' cpu, got meta"),
    ]:
        with pytest.raises(ValueError, match=message):
            module(given)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: IsometricRegularizer(1, n_samples=10**10), "n_samples must be at most"),
        (lambda: IsometricRegularizer(1, scale_free="no"), "scale_free must be True or False"),
        (lambda: pcm_nn.SegmentationHead(3)(CLOUDS[:1, :1]), "two points or more"),
        (lambda: ContrastiveLoss()(*torch.ones(2, 2**15 + 1, 2)), "limit is 32,768"),
        (lambda: ContrastiveLoss()(draw(2, 2), draw(2, 2).to("meta")), "one device"),
        (lambda: ContrastiveLoss("l2")(*1e25 * draw(2, 3, 4).float()), "as must their squares"),
        (
            lambda: IsometricRegularizer(1)(
                lambda z: CLOUDS[:1].expand(len(z), -1, -1), draw(2, 2)
            ),
            "ignore its codes",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("metric", ["sw2", "l2", "cosine"])
def test_degenerate_codes_in_the_contrastive_loss(metric):
    loss, codes = ContrastiveLoss(metric, random_state=0), draw(2, 4, 8).float()
    for given, expected in [(codes[:, :1].clone(), 0), (0 * codes, math.log(7))]:
        value = loss(*given.requires_grad_())
        assert value.item() == pytest.approx(expected, abs=1e-5)
        assert torch.autograd.grad(value, given)[0].isfinite().all()
    with pytest.raises(ValueError, match="must be finite"):
        loss(codes[0], codes[1] * math.nan)


@pytest.mark.parametrize("inside", [True, False])
def test_a_scaler_skips_a_step_that_overflows_in_half_precision(inside):
    weight, loss = nn.Parameter(draw(4, 8).float()), ContrastiveLoss(random_state=0)
    optimizer, scaler = torch.optim.SGD([weight], 1), torch.amp.GradScaler("cpu")
    with torch.autocast("cpu", torch.half):
        codes = (1e6 * draw(2, 3, 4).float()) @ weight
    with torch.autocast("cpu", torch.half, enabled=inside):
        value = loss(*codes.float() if inside else codes)
        with torch.no_grad(), pytest.raises(ValueError, match="must be finite"):
            loss(*codes)
    scaler.scale(value).backward()
    scaler.step(optimizer)
    assert value.isnan()
    assert weight.equal(draw(4, 8).float())


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_the_cosine_ignores_the_codes_size(size):
    loss, codes = ContrastiveLoss("cosine"), draw(2, 4, 8).float()
    torch.testing.assert_close(loss(*size * codes), loss(*codes))


def regularized(decode, form, dim, bandwidth=0.5, n_codes=3, **options):
    """Return the loss of a linear decoder followed by `decode`, and its weights' gradient."""
    weights = draw(dim, 72).requires_grad_()
    regularizer = IsometricRegularizer(bandwidth, form=form, random_state=0, **options)
    loss = regularizer(lambda z: decode(z, weights).view(-1, 24, 3), draw(n_codes, dim, seed=1))
    return loss, torch.autograd.grad(loss, weights)[0]


@pytest.mark.parametrize(("form", "dim"), FORMS)
@pytest.mark.parametrize(
    ("metric", "dtype", "unit"),
    [
        ("fisher", torch.float32, 2.0**36),
        ("fisher", torch.float32, 2.0**-36),
        ("euclidean", torch.float32, 2.0**36),
        ("euclidean", torch.float32, 2.0**-36),
    ],
)
def test_the_regularizer_ignores_the_units(form, dim, metric, dtype, unit):
    found, expected = (
        regularized(lambda z, w, x=x: x * (z @ w).to(dtype), form, dim, 0.5 * x, metric=metric)
        for x in (unit, 1)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("quadrature", ["integral", "points"])
def test_a_huge_bandwidth_gives_the_limit_or_is_refused(quadrature):
    def at(bandwidth, dtype=torch.float32):
        options = {"bandwidth": bandwidth, "quadrature": quadrature}
        return regularized(lambda z, w: (z @ w).to(dtype), "full", 2, **options)

    torch.testing.assert_close(at(1e11), at(1e7, torch.float64), rtol=1e-3, atol=1e-4)
    with pytest.raises(ValueError, match="bandwidth must be between"):
        at(1e20)


def test_an_unscaled_loss_that_overflows_is_refused():
    with pytest.raises(ValueError, match=r"fits in torch\.float64"):
        regularized(lambda z, w: 1e100 * z @ w, "full", 2, metric="euclidean", scale_free=False)


@pytest.mark.parametrize(("form", "dim"), FORMS)
@pytest.mark.parametrize("n_codes", [1, 3])
@pytest.mark.parametrize(
    "decode",
    [lambda z, w: z[:, :1] @ w[:1], lambda z, w: (z @ w[:, :3]).repeat(1, 24)],
    ids=["rank one", "coincident points"],
)
def test_singular_decoders_have_the_gradient_of_differences(form, dim, n_codes, decode):
    loss, gradient = regularized(decode, form, dim, n_codes=n_codes)
    step = 1e-6 * draw(dim, 72, seed=2)
    ahead, behind = (
        regularized(lambda z, w, x=x: decode(z, w + x), form, dim, n_codes=n_codes)[0]
        for x in (step, -step)
    )
    assert loss > 0
    torch.testing.assert_close((gradient * step).sum(), (ahead - behind) / 2, rtol=1e-2, atol=1e-12)


def test_a_metric_of_rank_one_has_its_known_distortion():
    loss, _ = regularized(lambda z, w: z[:, :1] @ w[:1], "full", 4, metric="euclidean")
    assert loss.item() == pytest.approx(4 - 1)


def test_no_weight_meets_autocast_without_gradients():
    """Older torch would cache its copy, and the weight would then get no gradient."""

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func in (nn.functional.linear, torch.matmul) and not torch.is_grad_enabled():
                cached = torch.is_autocast_enabled("cpu") and torch.is_autocast_cache_enabled()
                assert not (cached and any(isinstance(x, nn.Parameter) for x in args))
            return func(*args, **(kwargs or {}))

    encoder = network("PointNetEncoder")
    with torch.autocast("cpu"), Watch():
        codes = encoder(CLOUDS)
    assert all(x.any() for x in torch.autograd.grad(codes.sum(), list(encoder.parameters())))
