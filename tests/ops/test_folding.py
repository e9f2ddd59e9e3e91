import copy
import math

import pytest
import torch
from torch.nn.utils import prune

from benchmarks.textbook import Textbook
from pointcloud_manifold.nn import FoldingNetDecoder, IsometricRegularizer
from pointcloud_manifold.ops.layers.folding import fold_along


def draw(*shapes):
    options = {"generator": torch.Generator().manual_seed(0), "dtype": torch.float64}
    return [torch.randn(shape, **options, requires_grad=True) for shape in shapes]


def plain(points, first, shifts, second, bias, last):
    return ((points @ first.T + shifts[:, None]).relu() @ second.T + bias).relu() @ last.T


def with_gradients(values, inputs):
    (direction,) = draw(values.shape)
    return values, *torch.autograd.grad(values, inputs, direction.to(values))


@pytest.fixture
def decoder():
    generator = torch.Generator().manual_seed(0)
    return FoldingNetDecoder(3, 260, widths=(128, 128), dtype=torch.float64, generator=generator)


@pytest.mark.parametrize(
    ("points", "n_clouds", "n_out"),
    [((1, 1), 1, 1), ((515, 2), 2, 3), ((19, 30, 3), 19, 2)],
)
def test_any_order_gives_the_plain_network(points, n_clouds, n_out):
    inputs = draw(points, (128, points[-1]), (n_clouds, 128), (48, 128), 48, (n_out, 48))
    order = torch.randperm(points[-2], generator=torch.Generator().manual_seed(0))
    found, expected = (
        with_gradients(y, inputs) for y in (fold_along(order, *inputs), plain(*inputs))
    )
    torch.testing.assert_close(found, expected)


def test_a_decoder_equals_its_textbook_form_in_either_precision(decoder):
    (codes,) = draw((2, 3))
    expected = with_gradients(Textbook(decoder)(codes), [codes, *decoder.parameters()])
    torch.testing.assert_close(
        with_gradients(decoder(codes), [codes, *decoder.parameters()]), expected
    )
    single, rounded = copy.deepcopy(decoder).float(), codes.float()
    found = with_gradients(single(rounded), [rounded, *single.parameters()])
    assert all((x - y).norm() < 1e-5 * y.norm() for x, y in zip(found, expected, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_decoder_stores_no_activations(decoder, dtype):
    sizes, (codes,) = [], draw((2, 3))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        decoder.to(dtype)(codes.to(dtype))
    assert max(sizes) < 260 * 128


def test_batch_shapes_and_nan(decoder):
    (codes,) = draw((2, 1, 3))
    torch.testing.assert_close(decoder(codes)[1, 0], decoder(codes[1, 0]))
    assert decoder(codes[:0]).shape == (0, 1, 260, 3)
    clouds = decoder(codes * torch.tensor([math.nan, 1])[:, None, None])
    assert clouds[0].isnan().all()
    assert clouds[1].isfinite().all()


def _second_derivatives(decode, codes):
    (gradient,) = torch.autograd.grad(decode(codes).square().sum(), codes, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), codes)


@pytest.mark.parametrize(
    "use",
    [
        _second_derivatives,
        lambda f, z: torch.func.jacfwd(f)(z),
        lambda f, z: torch.func.vmap(f)(z[:, None]),
        lambda f, z: torch.autograd.functional.jacobian(lambda x: f(x)[0, 9], z, vectorize=True),
        lambda f, z: torch.compile(f, backend="eager")(z),
        lambda f, z: IsometricRegularizer(metric="euclidean", random_state=0)(f, z),
    ],
)
def test_whatever_a_plain_decoder_allows_still_works(decoder, use):
    (codes,) = draw((2, 3))
    torch.testing.assert_close(use(decoder, codes), use(Textbook(decoder), codes))


def test_a_pruned_layer_is_still_called(decoder):
    (codes,), layer = draw((1, 3)), decoder.folds[0].hidden[0]
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.weight_orig.detach().mul_(2)
    torch.testing.assert_close(decoder(codes), Textbook(decoder)(codes))
