import copy

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from pointcloud_manifold.nn import IsometricRegularizer, PointCapsDecoder
from tests.reference import fisher_gram

SIGMA = 0.3
FORMS = ["full", "probe", "relaxed"]


def network(dim=2, *middle, seed=0, dtype=torch.float64):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = [nn.Linear(dim, 16), *middle, nn.Tanh(), nn.Linear(16, 30)]
        return nn.Sequential(*layers, nn.Unflatten(1, (10, 3))).to(dtype)


def some_codes(n_codes, dim, dtype=torch.float64):
    return torch.from_numpy(np.random.default_rng(1).normal(size=(n_codes, dim))).to(dtype)


def gradients(loss, *inputs):
    found = torch.autograd.grad(loss, inputs, allow_unused=True, materialize_grads=True)
    return torch.cat([x.flatten() for x in found])


def slow_matrix(decoder, code, metric):
    fields = torch.autograd.functional.jacobian(lambda z: decoder(z[None])[0], code)
    fields, cloud = fields.permute(2, 0, 1).numpy(), decoder(code[None])[0].detach().numpy()
    if metric == "integral":
        return fisher_gram(fields, cloud, SIGMA)
    if metric == "euclidean":
        return np.einsum("aid,bid->ab", fields, fields)
    steps = (cloud[:, None] - cloud) / SIGMA
    kernel = np.exp(-(steps**2).sum(2) / 2)
    scores = np.einsum("xi,xid,aid->ax", kernel / kernel.sum(1, keepdims=True), steps, fields)
    return scores @ scores.T / (len(cloud) * SIGMA**2)


def options_of(metric):
    return {"metric": metric} if metric == "euclidean" else {"quadrature": metric}


@pytest.mark.parametrize("metric", ["integral", "points", "euclidean"])
def test_the_full_form_is_equation_9(metric):
    decoder, codes = network(3), some_codes(4, 3)
    matrices = np.stack([slow_matrix(decoder, code, metric) for code in codes])
    scale = np.trace(matrices.mean(0)) / 3
    equation_9 = ((matrices - scale * np.eye(3)) ** 2).sum((1, 2)).mean()
    relaxed = 3 * (matrices**2).sum((1, 2)).mean() / (3 * scale) ** 2 - 1

    def value(**options):
        regularizer = IsometricRegularizer(SIGMA, mixup=None, **options_of(metric), **options)
        return regularizer(decoder, codes).item(), regularizer

    rel = 5e-3 if metric == "integral" else 1e-9
    assert value(scale_free=False)[0] == pytest.approx(equation_9, rel=rel)
    assert value()[0] == pytest.approx(equation_9 / (3 * scale**2), rel=rel)
    assert value(form="relaxed")[0] == pytest.approx(relaxed, rel=rel)
    condition = np.sort(np.linalg.cond(matrices))[1]
    assert value()[1].condition_number.item() == pytest.approx(condition, rel=rel)
    assert value(scale_free=False)[1].distortion.item() == pytest.approx(value()[0])


def stretching(speeds):
    """Each pair of latent axes moves a lone point: G is diag(speeds^2) / (n sigma^2)."""
    places = 100.0 * torch.arange(len(speeds) // 2)[:, None]
    return lambda z: (z * speeds).unflatten(1, (-1, 2)) + places


def test_the_probe_forms_have_the_known_means():
    squares = torch.tensor([1.0, 1, 2, 3, 5, 6], dtype=torch.float64)
    decoder, codes = stretching(squares.sqrt()), some_codes(40_000, 6)
    full = ((squares / squares.mean() - 1) ** 2).mean().item()

    def value(**options):
        return IsometricRegularizer(1.0, random_state=0, **options)(decoder, codes).item()

    assert value() == value(form="probe") == pytest.approx(2 * full / 8, rel=0.05)
    assert value(form="relaxed") == pytest.approx(full, rel=0.05)
    equation_10 = 2 * ((squares - squares.mean()) ** 2).sum().item() / 3**2
    assert value(scale_free=False) == pytest.approx(equation_10, rel=0.05)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("dim", [2, 6])
def test_an_isometry_costs_nothing(form, dim):
    decoder = stretching(torch.full((dim,), 3.0, dtype=torch.float64))
    assert IsometricRegularizer(0.5, form=form, random_state=0)(decoder, some_codes(8, dim)) < 1e-7


@pytest.mark.parametrize("form", FORMS)
def test_inflating_the_codes_or_changing_units_gains_nothing(form):
    decoder, codes = network(6), some_codes(8, 6)
    plain = IsometricRegularizer(SIGMA, form=form)(decoder, codes, 0)
    other = IsometricRegularizer(1e3 * SIGMA, form=form)(
        lambda z: 1e3 * decoder(z / 4), 4 * codes, 0
    )
    assert other.item() == pytest.approx(plain.item(), rel=1e-8)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("metric", ["integral", "points", "euclidean"])
def test_gradients_match_differences(form, metric):
    decoder, codes = network(5), some_codes(3, 5).requires_grad_()
    regularizer = IsometricRegularizer(SIGMA, form=form, **options_of(metric))
    inputs = [codes, *decoder.parameters()]
    found = gradients(regularizer(decoder, codes, 0), *inputs)
    start = nn.utils.parameters_to_vector(inputs).detach()
    step = 1e-6 * some_codes(1, len(start))[0]

    def value(vector):
        nn.utils.vector_to_parameters(vector, inputs)
        with torch.no_grad():
            return regularizer(decoder, codes, 0).item()

    change = (value(start + step) - value(start - step)) / 2
    assert (found @ step).item() == pytest.approx(change, rel=1e-3)


@pytest.mark.parametrize("reach", [0.0, 0.2])
def test_mixup_draws_on_the_line_between_codes(reach):
    seen = []

    def decoder(z):
        seen.append(z.detach()[:8])
        return z[:, None]

    regularizer = IsometricRegularizer(
        metric="euclidean", form="probe", mixup=reach, random_state=0
    )
    for _ in range(200):
        regularizer(decoder, torch.tensor([[0.0, 0.0], [1.0, 2.0]]))
    shares, others = torch.cat(seen).T
    assert torch.allclose(others, 2 * shares)
    assert -reach <= shares.min() < 0.03 - reach
    assert 0.97 + reach < shares.max() <= 1 + reach


@pytest.mark.parametrize(
    ("n_codes", "n_samples", "drawn"), [(32, None, 16), (3, None, 8), (6, 20, 20)]
)
def test_every_code_takes_part_in_the_samples(n_codes, n_samples, drawn):
    decoder, codes, sizes = network(6), some_codes(n_codes, 6).requires_grad_(), []
    decoder.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    IsometricRegularizer(SIGMA, n_samples=n_samples)(decoder, codes, 0).backward()
    assert sizes == [drawn]
    assert codes.grad.norm(dim=1).min() > 0


def test_probes_are_independent_and_standard_normal():
    seen = []

    def decoder(z):
        seen.append(forward_ad.unpack_dual(z).tangent.detach()[:4000])
        return z[:, :, None]

    regularizer = IsometricRegularizer(metric="euclidean", mixup=None, random_state=0)
    for seed in (None, None, 2, 3):  # The module's own stream, and neighbouring seeds.
        regularizer(decoder, some_codes(4000, 5), seed)
    probes = torch.cat(seen, 1).numpy()
    assert scipy.stats.kstest(probes.ravel(), "norm").pvalue > 0.01
    np.testing.assert_allclose(np.cov(probes.T), np.eye(20), atol=0.08)


def test_the_seed_decides_and_torchs_own_is_untouched():
    decoder, codes, state = network(6), some_codes(8, 6), torch.get_rng_state()
    first, second = (IsometricRegularizer(SIGMA, random_state=3) for _ in range(2))
    values = [first(decoder, codes), first(decoder, codes)]
    assert values[0] == second(decoder, codes) != values[1]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("size", [0.0, 1e-12, 1e-30])
def test_a_collapsed_decoder_gives_finite_gradients(form, size):
    decoder, codes = network(6, dtype=torch.float32), some_codes(8, 6, torch.float32)
    with torch.no_grad():
        decoder[-2].weight.mul_(size)
        decoder[-2].bias.zero_()
    loss = IsometricRegularizer(SIGMA, form=form)(decoder, codes, 0)
    assert loss == 0 if size == 0 else 0 < loss < 10
    assert gradients(loss, *decoder.parameters()).isfinite().all()


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: lambda z: x(z)], ids=["module", "lambda"])
def test_batch_norm_and_dropout_are_left_as_they_were(wrap):
    decoder, codes = network(2, nn.BatchNorm1d(16), nn.Dropout(), nn.Dropout()), some_codes(8, 2)
    decoder[3].eval()
    decoder(codes)
    before, modes = copy.deepcopy(decoder), [module.training for module in decoder.modules()]
    loss = IsometricRegularizer(SIGMA)(wrap(decoder), codes, 0)
    assert [module.training for module in decoder.modules()] == modes
    torch.testing.assert_close(decoder.state_dict(), before.state_dict(), rtol=0, atol=0)

    decoder(5 * codes)  # A reconstruction after the regularizer moves the statistics on.
    expected = IsometricRegularizer(SIGMA)(before, codes, 0)
    torch.testing.assert_close(
        gradients(loss, *decoder.parameters()), gradients(expected, *before.parameters())
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("last", [nn.Identity(), nn.Softmax(1)], ids=["forward", "backward"])
def test_batch_norm_in_training_has_the_batchs_statistics_and_their_gradient(form, last):
    decoder, codes = network(5, nn.BatchNorm1d(16), last), some_codes(4, 5).requires_grad_()
    regularizer, fixed = IsometricRegularizer(SIGMA, form=form, mixup=None), copy.deepcopy(decoder)
    hidden = decoder[0](codes).detach()
    fixed[1].running_var, fixed[1].running_mean = torch.var_mean(hidden, 0, correction=0)
    torch.testing.assert_close(regularizer(decoder, codes, 0), regularizer(fixed.eval(), codes, 0))
    assert torch.autograd.gradcheck(lambda z: regularizer(decoder, z, 0), codes, fast_mode=True)


def test_no_gradient_asks_for_a_change_that_batch_norm_undoes():
    generator = torch.Generator().manual_seed(0)
    decoder = PointCapsDecoder(2, 10, dtype=torch.float64, generator=generator)
    for norm in decoder.norms:
        norm.eps = 1e-12
    weights = decoder.weights[0]
    loss = IsometricRegularizer(SIGMA)(decoder, some_codes(8, 2), 0)
    changes = torch.autograd.grad(loss, weights)[0] * weights
    assert changes.sum(2).abs().max() < 1e-5 * changes.abs().max()  # Of each row's scale.


class Square(torch.autograd.Function):
    """It has no forward-mode derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "variant",
    [
        lambda decoder: lambda z: decoder(Square.apply(z)),
        lambda decoder: lambda z: decoder(z.mul_(z.clone())),
        lambda decoder: lambda z: checkpoint(decoder, z * z, use_reentrant=False),
        lambda decoder: torch.compile(lambda z: decoder(z * z), backend="aot_eager"),
    ],
    ids=["custom", "in place", "checkpointed", "compiled"],
)
def test_decoders_of_any_make_give_the_same_gradients(form, variant):
    decoder, codes = network(5, nn.BatchNorm1d(16)), some_codes(4, 5).requires_grad_()
    regularizer, inputs = IsometricRegularizer(SIGMA, form=form), [codes, *decoder.parameters()]
    expected = gradients(regularizer(lambda z: decoder(z * z), codes, 0), *inputs)
    found = gradients(regularizer(variant(decoder), codes, 0), *inputs)
    torch.testing.assert_close(found, expected)
    assert decoder[1].num_batches_tracked == 0


def check_compiled_steps(decoder, weights, form, fullgraph):
    codes = some_codes(4, 5).requires_grad_()
    first, second = (IsometricRegularizer(SIGMA, form=form, random_state=0) for _ in range(2))
    torch.compiler.reset()
    step = torch.compile(lambda z: first(decoder, z), fullgraph=fullgraph, backend="aot_eager")
    for _ in range(2):  # Each step draws anew, and draws what an eager one does.
        found, expected = step(codes), second(decoder, codes)
        torch.testing.assert_close(first.distortion, expected.detach())
        torch.testing.assert_close(*(gradients(x, codes, *weights) for x in (found, expected)))


@pytest.mark.parametrize("form", FORMS)
def test_a_step_compiles_to_one_graph(form):
    decoder = network(5, nn.BatchNorm1d(16), nn.Dropout())
    check_compiled_steps(decoder, list(decoder.parameters()), form, fullgraph=True)
    assert decoder[1].num_batches_tracked == 0


@pytest.mark.parametrize(
    "variant",
    [
        lambda decoder: lambda z: decoder(z + Square.apply(z)),
        lambda decoder: lambda z: checkpoint(decoder, z, use_reentrant=False),
        torch.compiler.disable,
    ],
    ids=["custom", "checkpointed", "graph break"],
)
def test_a_decoder_that_cannot_be_traced_runs_eagerly_in_a_compiled_step(variant):
    decoder = network(5, nn.BatchNorm1d(16), nn.Dropout())
    check_compiled_steps(variant(decoder), list(decoder.parameters()), "probe", fullgraph=False)
    assert decoder[1].num_batches_tracked == 0


@pytest.mark.parametrize("form", FORMS)
def test_no_value_is_read_on_other_devices(form):
    """Tensors on the meta device have shapes but no values."""
    decoder = network(5, nn.BatchNorm1d(16)).to("meta")
    codes = some_codes(4, 5).to("meta").requires_grad_()
    IsometricRegularizer(metric="euclidean", form=form)(decoder, codes).backward()
    assert codes.grad.shape == codes.shape


def test_a_recorded_step_draws_anew_when_it_is_replayed():
    """Like a CUDA graph, a compiled one repeats the tensor operations and none of the Python."""
    decoder, codes = network(6).requires_grad_(False), some_codes(8, 6)
    first, second = (IsometricRegularizer(metric="euclidean", random_state=0) for _ in range(2))
    step = torch.compile(lambda z: first(decoder, z), fullgraph=True, backend="aot_eager")
    found = [step(codes).item()]
    with torch.compiler.set_stance("fail_on_recompile"):
        found += [step(codes).item() for _ in range(2)]
    assert found == pytest.approx([second(decoder, codes).item() for _ in range(3)])
    assert len(set(found)) == 3


@pytest.mark.parametrize("form", FORMS)
def test_autocast_changes_nothing(form):
    decoder, codes = network(6, dtype=torch.float32), some_codes(8, 6, torch.bfloat16)
    regularizer = IsometricRegularizer(SIGMA, form=form)
    with torch.autocast("cpu", torch.bfloat16):
        loss = regularizer(decoder, codes, 0)
    expected = regularizer(decoder, codes.float(), 0)
    assert loss.dtype == torch.float32
    assert torch.equal(
        gradients(loss, *decoder.parameters()), gradients(expected, *decoder.parameters())
    )


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_gives_the_same_value(form, mode):
    decoder, codes = network(6), some_codes(20, 6)
    regularizer = IsometricRegularizer(SIGMA, form=form)
    with mode():
        loss = regularizer(decoder, codes + 0, 0)
    assert not loss.requires_grad
    assert loss.item() == pytest.approx(regularizer(decoder, codes, 0).item(), rel=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bandwidth": None}, "bandwidth must be a positive"),
        ({"form": "exact"}, "form must be one of"),
        ({"n_samples": 1}, "n_samples must be an integer of at least 2"),
        ({"n_samples": 4, "mixup": None}, "n_samples needs mixup"),
        ({"mixup": -1}, "mixup must be"),
        ({"form": "relaxed", "scale_free": False}, "needs scale_free"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        IsometricRegularizer(**{"bandwidth": 1.0, **options})


@pytest.mark.parametrize(
    ("decoder", "codes", "message"),
    [
        (network(), torch.zeros(2), "codes must have shape"),
        (network(), torch.zeros(0, 2), "not empty"),
        (network(), torch.full((3, 2), torch.nan), "codes must be finite"),
        (lambda z: z, torch.zeros(3, 2), "decoder must map"),
        (lambda z: z[:, None].log(), -torch.ones(3, 2), "decoder's output must be finite"),
        (lambda z: z[:, None].detach(), torch.ones(3, 2), "decoder must be twice differentiable"),
        (network(2, nn.BatchNorm1d(16, track_running_stats=False)), torch.eye(2), "on its own"),
        (lambda z: z[:, None] + torch.arange(len(z)).view(-1, 1, 1), torch.eye(2), "in any row"),
        (None, torch.zeros(3, 2), "decoder must be a torch module"),
        (network(), torch.zeros(128, 512), "64 codes x 512"),
    ],
)
def test_bad_calls_are_named(decoder, codes, message):
    with pytest.raises(ValueError, match=message):
        IsometricRegularizer(SIGMA, form="full")(decoder, codes)


def test_the_default_weight_has_the_chamfer_distances_units_and_offsets_a_forms_growth():
    for form, large in [("auto", 10), ("probe", 10), ("full", 0.125), ("relaxed", 0.125)]:
        regularizer = IsometricRegularizer(2.0, form=form)
        assert [regularizer.default_weight(dim) / 4 for dim in (2, 4, 400)] == [10, 10, large]
    with pytest.raises(ValueError, match="has a default weight: give one"):
        IsometricRegularizer(1.0, scale_free=False).default_weight(2)
