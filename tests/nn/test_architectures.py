import copy
import functools
import itertools

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from benchmarks.textbook import Textbook, dense_chamfer
from pointcloud_manifold import distances, nn

DGCNN = functools.partial(nn.DGCNNEncoder, 6, k=5, edge_widths=(12, 40), head_widths=(20, 7))
ENCODERS = {
    "dgcnn": DGCNN,
    "dgcnn, normalized": functools.partial(DGCNN, batch_norm=True, head_widths=()),
    "foldingnet": functools.partial(
        nn.FoldingNetEncoder, 6, k=5, point_widths=(9, 33), graph_widths=(10, 20), head_widths=(7,)
    ),
    "pointcaps": functools.partial(
        nn.PointCapsEncoder, 6, point_widths=(8, 12), n_primary=10, primary_dim=4
    ),
}
DECODERS = {
    "foldingnet": functools.partial(nn.FoldingNetDecoder, 6, 14, widths=(16, 8)),
    "pointcaps": functools.partial(nn.PointCapsDecoder, 6, 14),
}
each_encoder = pytest.mark.parametrize("make", ENCODERS.values(), ids=ENCODERS)
each_decoder = pytest.mark.parametrize("make", DECODERS.values(), ids=DECODERS)
each_mode = pytest.mark.parametrize("training", [True, False])


def draw(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


def seeded(make, *args, dtype=torch.float64, **kwargs):
    """A network whose normalizations have scales of both signs, and statistics of their own."""
    generator = torch.Generator().manual_seed(0)
    network = make(*args, dtype=dtype, generator=generator, **kwargs)
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm1d):
            for values in (norm.weight, norm.bias, norm.running_mean):
                values.data.normal_(generator=generator)
            norm.running_var.uniform_(0.5, 2, generator=generator)
    return network


def outcome(network, x):
    """The output, all gradients, and the running statistics afterwards."""
    x = x.clone().requires_grad_()
    y = network(x)
    gradients = torch.autograd.grad(y, [x, *network.parameters()], draw(*y.shape).to(y.dtype))
    return y, gradients, list(network.buffers())


def assert_textbook(network, x, **tolerances):
    textbook = Textbook(copy.deepcopy(network))
    torch.testing.assert_close(outcome(network, x), outcome(textbook, x), **tolerances)


@each_mode
@pytest.mark.parametrize("batch_norm", [False, True])
@pytest.mark.parametrize("shape", [(3, 50, 3), (2, 40, 17), (2, 4, 2)])
def test_edge_conv_equals_the_textbook_one(path, training, batch_norm, shape):
    layer = seeded(nn.EdgeConv, shape[-1], 70, 8, batch_norm=batch_norm).train(training)
    assert_textbook(layer, draw(*shape) + 3)


@each_encoder
@each_mode
@pytest.mark.parametrize("shape", [(3, 40, 3), (2, 4, 2)])
def test_encoders_equal_their_textbook_forms(path, make, training, shape):
    assert_textbook(seeded(make, shape[-1]).train(training), draw(*shape))


@each_encoder
def test_encoders_in_single_precision(make):
    assert_textbook(seeded(make, dtype=torch.float32), draw(3, 40, 3).float(), rtol=1e-3, atol=1e-4)


@each_decoder
@each_mode
@pytest.mark.parametrize("dim", [2, 3])
def test_decoders_equal_their_textbook_forms(make, training, dim):
    assert_textbook(seeded(make, dim).train(training), draw(4, 6))


def test_the_textbook_loss_is_chamfer():
    a, b = draw(2, 30, 3).split([10, 20], dim=1)
    torch.testing.assert_close(dense_chamfer(a, b), distances.chamfer(a, b))


@each_encoder
def test_encoders_ignore_order_and_the_rest_of_the_batch(make):
    encoder, clouds = seeded(make).eval(), draw(3, 20, 3).repeat(1, 2, 1)
    shuffled = clouds[1, np.random.default_rng(0).permutation(40)]
    torch.testing.assert_close(encoder(shuffled), encoder(clouds)[1])


@each_encoder
@each_mode
@pytest.mark.parametrize("shape", [(1, 3), (0, 9, 3), (2, 3, 9, 3)])
def test_encoders_take_any_batch_and_collapsed_clouds(path, make, training, shape):
    encoder = seeded(make).train(training)
    codes, gradients, statistics = outcome(encoder, torch.ones(shape, dtype=torch.float64))
    assert codes.shape == (*shape[:-2], 6)
    assert all(x.isfinite().all() for x in (codes, *gradients, *statistics))


@each_encoder
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_nan_reaches_its_clouds_code_alone(path, make, dtype):
    clouds = draw(2, 40, 3).to(dtype)
    clouds[1, 17, 0] = np.nan
    codes = seeded(make, dtype=dtype).eval()(clouds)
    assert codes[0].isfinite().all()
    assert codes[1].isnan().all()


@each_decoder
@each_mode
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_decoders_take_any_batch(make, training, batch):
    clouds, gradients, statistics = outcome(seeded(make).train(training), draw(*batch, 6))
    assert clouds.shape == (*batch, 14, 3)
    assert all(x.isfinite().all() for x in (clouds, *gradients, *statistics))


@each_decoder
@each_mode
def test_decoders_have_forward_and_second_derivatives(make, training):
    decoder, codes = seeded(make).train(training), draw(2, 6).requires_grad_()
    assert torch.autograd.gradgradcheck(decoder, codes, fast_mode=True)
    step = codes.detach().flip(1)
    with forward_ad.dual_level():
        slope = forward_ad.unpack_dual(decoder(forward_ad.make_dual(codes, step))).tangent
    secant = (decoder(codes + 1e-6 * step) - decoder(codes - 1e-6 * step)) / 2e-6
    torch.testing.assert_close(slope, secant, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("n_points", [1, 2, 1000, 2025])
def test_the_folded_grid_has_distinct_nodes(n_points):
    grid = nn.FoldingNetDecoder(2, n_points, widths=(1,)).grid
    assert len(grid.unique(dim=0)) == len(grid) == n_points
    assert len(grid[:, 0].unique()) == np.ceil(np.sqrt(n_points))


def autoencoder(name):
    decoder = DECODERS.get(name, DECODERS["foldingnet"])
    parts = (seeded(make, dtype=torch.float32) for make in (ENCODERS[name], decoder))
    return torch.nn.Sequential(*parts)


@pytest.mark.parametrize("name", ENCODERS)
def test_autocast(path, name):
    model, clouds = autoencoder(name), draw(4, 30, 3).float()
    expected = model(clouds)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        found = model(clouds)
    assert (found - expected).norm() < 0.1 * expected.norm()
    gradients = torch.autograd.grad(found.square().sum(), list(model.parameters()))
    assert all(x.isfinite().all() for x in gradients)


@pytest.mark.parametrize("name", ENCODERS)
def test_weights_in_half_precision(name):
    clouds = autoencoder(name).bfloat16()(draw(4, 30, 3).bfloat16())
    assert clouds.dtype == torch.bfloat16
    assert clouds.isfinite().all()


@pytest.mark.parametrize("name", ["dgcnn", "foldingnet"])
def test_compiles_to_one_graph(name):
    model, clouds = autoencoder(name), draw(4, 30, 3).float()
    compiled = torch.compile(copy.deepcopy(model), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(outcome(compiled, clouds), outcome(model, clouds))


@each_encoder
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.jvp(f, (x,), (x.flip(1),)),
        lambda f, x: torch.func.vmap(torch.func.grad(lambda c: f(c).square().sum()))(x[:, None]),
        lambda f, x: torch.autograd.functional.vhp(lambda c: f(c).square().sum(), x, x.flip(1)),
    ],
    ids=["jvp", "vmap of grad", "second derivative"],
)
def test_encoders_have_all_derivatives_on_the_cpu(make, transform):
    encoder, clouds = seeded(make).eval(), draw(2, 12, 3)
    torch.testing.assert_close(transform(encoder, clouds), transform(Textbook(encoder), clouds))


def mlp(*sizes):
    return [(n_out, n_in) for n_in, n_out in itertools.pairwise(sizes)]


EDGES = [(64, 6), (64, 128), (128, 128), (256, 256)]
GRAPH = mlp(12, 64, 64, 64, 128, 1024, 512, 512)
WIDE = mlp(512, 1024, 2048, 3 * 2048)
FOLDS = [shape for dim in (2, 3) for shape in [(512, 512), (512, dim), (512, 512), (3, 512)]]
PATCHES = [(64, *shape) for shape in mlp(18, 18, 9, 4, 3)]


@pytest.mark.parametrize(
    ("name", "latent_dim", "n_points", "shapes"),
    [
        ("pointnet", 2, 512, mlp(3, 32, 64, 128, 128, 64, 2, 256, 512, 1536)),
        ("dgcnn-small", 2, 512, EDGES + mlp(512, 1024, 512, 256, 2, 256, 512, 1536)),
        ("dgcnn-fcnet", 512, 2048, [*EDGES, (512, 512), *WIDE]),
        ("fcnet", 512, 2048, GRAPH + WIDE),
        ("foldingnet", 512, 2025, GRAPH + FOLDS),
        ("pointcapsnet", 512, 2048, [(1024, 16, 512), *mlp(3, 64, 128, 16384), *PATCHES]),
    ],
)
def test_the_papers_sizes(name, latent_dim, n_points, shapes):
    model = torch.nn.Sequential(*nn.make_networks(name, latent_dim, n_points))
    assert [p.shape for key, p in model.named_parameters() if p.ndim > 1 and "bias" not in key] == (
        shapes
    )


@pytest.mark.parametrize(
    ("make", "keys"),
    [
        (DGCNN, "edges.0.linear edges.1.linear channels head.1 head.3"),
        (
            ENCODERS["dgcnn, normalized"],
            "edges.0.linear edges.0.norm edges.1.linear edges.1.norm channels norm",
        ),
        (ENCODERS["foldingnet"], "pointwise.0 pointwise.1 graph.0 graph.1 head.0 head.2"),
        (
            ENCODERS["pointcaps"],
            "votes pointwise.0 pointwise.1 pointwise.2 norms.0 norms.1 norms.2",
        ),
        (
            DECODERS["foldingnet"],
            "grid folds.0.of_code folds.0.of_point folds.0.hidden.0 folds.0.output "
            "folds.1.of_code folds.1.of_point folds.1.hidden.0 folds.1.output",
        ),
        (DECODERS["pointcaps"], "bias grid weights norms.0 norms.1 norms.2"),
    ],
)
def test_the_names_that_saved_models_rely_on(make, keys):
    assert {key.rsplit(".", 1)[0] for key in make().state_dict()} == set(keys.split())


@pytest.mark.parametrize("name", nn.ARCHITECTURES)
def test_named_networks_use_every_weight_and_only_their_generator(name):
    state = torch.get_rng_state()
    first, second = (
        torch.nn.Sequential(*nn.make_networks(name, 5, 11, 2, generator=torch.Generator()))
        for _ in range(2)
    )
    clouds, gradients, _ = outcome(first, draw(3, 25, 2).float())
    assert clouds.shape == (3, 11, 2)
    assert all(x.any() for x in gradients)
    assert torch.equal(second(draw(3, 25, 2).float()), clouds)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.make_networks("dgcnn", 2, 8), "name must be one of .*'dgcnn-small'"),
        (lambda: nn.EdgeConv(3, 8, k=0), "k must be"),
        (lambda: nn.EdgeConv(3, 4, k=10**5)(torch.ones(10**5, 3)), "10,000,000,000 edges"),
        (lambda: nn.MLPDecoder(2, 10**7), "15,360,000,000 weights in one layer.*foldingnet"),
        (lambda: nn.PointCapsEncoder(10**6), "weights in one layer, but the limit is"),
        (lambda: nn.FoldingNetDecoder(2, 10**10), "n_points must be at most 10,000,000"),
        (lambda: nn.PointCapsDecoder(16, 10**10), "n_points must be at most 10,000,000"),
        (lambda: nn.DGCNNEncoder(2, edge_widths=()), "edge_widths must hold"),
        (lambda: nn.FoldingNetEncoder(2, graph_widths=()), "graph_widths must hold"),
        (lambda: nn.PointCapsDecoder(10, 8, capsule_dim=4), "must divide latent_dim=10, got 4"),
        (lambda: seeded(nn.EdgeConv, 4, 8)(draw(9, 3)), r"features .*n_points, 4\).*\(9, 3\)"),
        (lambda: seeded(DGCNN)(draw(2, 0, 3)), "at least one point"),
        (lambda: DGCNN()(draw(9, 3)), "one dtype, got torch.float32 and torch.float64"),
        (lambda: seeded(DECODERS["pointcaps"])(draw(2, 3)), r"codes must have shape \(..., 6\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
