"""The gradient of a pulled-back metric is right whatever the decoder is made of."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

import pointcloud_manifold as pcm
from pointcloud_manifold.decoders.probing import probed_decoder
from tests.surfaces import state

SPACE = pcm.PointCloudStatisticalManifold(4, 2, bandwidth=1.0)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def add_in_place(x):
    x = x.clone()
    x += x.tanh()
    return x


def assign(x):
    x = x.clone()
    x[:, 0] = x.tanh()[:, 1]
    return x


NORMS = {
    "layer norm": lambda: nn.LayerNorm(4),
    "wide layer norm": lambda: nn.LayerNorm((4, 4), elementwise_affine=False),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True),
    "running instance norm": lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    "batch norm": lambda: nn.BatchNorm1d(4),
    "rms norm": lambda: nn.RMSNorm(4),
}
QUICK = {
    **NORMS,
    "group norm": lambda: nn.GroupNorm(2, 4),
    "convolution": lambda: nn.Conv1d(4, 4, 1),
    "relu": lambda: nn.ReLU(inplace=True),
    "leaky relu": lambda: nn.LeakyReLU(inplace=True),
    "elu": lambda: nn.ELU(inplace=True),
    "silu": lambda: nn.SiLU(inplace=True),
    "gelu": nn.GELU,
    "softplus": nn.Softplus,
    "sigmoid": nn.Sigmoid,
    "weight norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "algebra": lambda: Apply(
        lambda x: torch.einsum("bij,bjk->bik", 1 - x.sin() ** 2, x.mT @ -x.cos()) / x.square().sum()
    ),
    "shapes": lambda: Apply(lambda x: torch.cat([x[:, [1, 0]], x[:, :1].repeat(1, 2, 1)], 1)),
}
OTHERS = {
    "softmax": lambda: nn.Softmax(-1),
    "hardsigmoid": nn.Hardsigmoid,
    "glu": lambda: Apply(lambda x: nn.functional.glu(x.repeat(1, 1, 2))),
    "transformer": lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True),
    "in place": lambda: Apply(add_in_place),
    "assignment": lambda: Apply(assign),
}


def decoder_around(make_layer):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = [nn.Linear(3, 16), nn.Unflatten(1, (4, 4)), make_layer(), nn.Linear(4, 2)]
        decoder = nn.Sequential(*layers).double()
        for weights in decoder.parameters():
            weights.data += 0.3 * torch.randn_like(weights)
        decoder(torch.randn(8, 3, dtype=torch.float64))  # Running statistics move off the start.
        return decoder.eval(), torch.randn(3, 3, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("name", [*QUICK, *OTHERS])
def test_the_regularizers_gradient_matches_differences(name):
    decoder, codes = decoder_around({**QUICK, **OTHERS}[name])
    regularizer = pcm.nn.IsometricRegularizer(metric="euclidean")
    assert torch.autograd.gradcheck(lambda z: regularizer(decoder, z, 0), codes, fast_mode=True)


@pytest.mark.parametrize("name", [*NORMS, "transformer"])
def test_the_latent_metrics_gradient_matches_differences(name):
    network, codes = decoder_around({**NORMS, **OTHERS}[name])
    decoder, directions = (
        probed_decoder(network, 3, (4, 2)),
        torch.ones(3, 1, 3, dtype=torch.float64),
    )
    assert torch.autograd.gradcheck(
        lambda z: decoder.push_forward(z, directions)[1], codes, fast_mode=True
    )


@pytest.mark.parametrize("name", QUICK)
def test_common_layers_take_one_pass_of_the_decoder(name):
    """Forward mode would otherwise give up, and the decoder be called again."""
    (decoder, codes), calls = decoder_around(QUICK[name]), []
    decoder.register_forward_pre_hook(lambda *_: calls.append(1))
    pcm.nn.IsometricRegularizer(metric="euclidean")(decoder, codes)
    assert len(calls) == 1


RANDOM = {
    "dropout": nn.Dropout,
    "channel dropout": nn.Dropout1d,
    "alpha dropout": nn.AlphaDropout,
    "transformer": OTHERS["transformer"],
}


@pytest.mark.parametrize("name", [*NORMS, *RANDOM, "hardsigmoid"])
def test_layers_within_a_function_act_as_in_evaluation_mode(name):
    decoder, codes = decoder_around({**NORMS, **RANDOM, **OTHERS}[name])
    expected, before = decoder(codes).detach(), state(decoder.train())
    found = pcm.LatentSpace(lambda z: decoder(z), 3, SPACE).decode(codes.detach())
    torch.testing.assert_close(torch.as_tensor(found), expected, rtol=1e-12, atol=1e-12)
    assert state(decoder) == before


class OutsideTorch(torch.autograd.Function):
    """A sine whose backward pass leaves no graph, as that of a compiled extension."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return (ctx.saved_tensors[0].cos() * gradient).detach()


def test_a_skip_connection_does_not_hide_a_layer_with_one_derivative():
    decoder, codes = decoder_around(lambda: Apply(lambda x: x + OutsideTorch.apply(x)))
    with pytest.raises(ValueError, match=r"twice differentiable.*: \w+Backward has no"):
        pcm.nn.IsometricRegularizer(metric="euclidean")(decoder, codes)
    with pytest.raises(ValueError, match="must be twice differentiable"):
        pcm.LatentSpace(decoder, 3, SPACE)


def test_the_encoder_needs_only_one_derivative():
    decoder, codes = decoder_around(OTHERS["softmax"])
    regularizer = pcm.nn.IsometricRegularizer(metric="euclidean", mixup=None, form="probe")
    found, expected = (
        torch.autograd.grad(regularizer(decoder, encode(codes), 0), codes)
        for encode in (OutsideTorch.apply, torch.sin)
    )
    torch.testing.assert_close(found, expected)
