"""The fused kernels do not get in the way of what torch lets users do with a module."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from pointcloud_manifold.nn import FoldingNetDecoder, MLPDecoder, PointNetEncoder

RANDOM = {"generator": torch.Generator().manual_seed(0)}
CODES, CLOUDS = torch.randn(4, 3, **RANDOM), torch.randn(5, 4096, 3, **RANDOM)
ENCODER = PointNetEncoder(2, point_widths=(4, 8), **RANDOM)
DECODERS = {
    "mlp": MLPDecoder(3, 20, widths=(16, 16), **RANDOM),
    "folding": FoldingNetDecoder(3, 256, widths=(128, 128), **RANDOM),
}


@pytest.fixture(params=DECODERS)
def decoder(request):
    return copy.deepcopy(DECODERS[request.param])


def last_stage(decoder):
    return decoder if isinstance(decoder, MLPDecoder) else decoder.folds[-1]


def test_an_exported_encoder_takes_other_batches():
    sizes = [{0: torch.export.Dim("batch")}]
    exported = torch.export.export(ENCODER, (CLOUDS[:2],), dynamic_shapes=sizes).module()
    torch.testing.assert_close(exported(CLOUDS), ENCODER(CLOUDS))


def test_layers_are_torchs_own(decoder):
    """Quantization and torch.fx go by a layer's exact type."""
    assert {type(x) for x in decoder.modules() if isinstance(x, nn.Linear)} == {nn.Linear}


def test_a_replaced_activation_is_used(decoder):
    stage = last_stage(decoder)
    stage.hidden[-1] = nn.Threshold(torch.inf, 0)
    clouds = decoder(CODES).reshape(-1, stage.output.out_features)
    torch.testing.assert_close(clouds, stage.output.bias.expand_as(clouds))


def test_backward_and_global_hooks_are_called(decoder):
    seen, layer = [], last_stage(decoder).output
    with layer.register_full_backward_hook(lambda module, *_: seen.append(module)):
        decoder(CODES).sum().backward()
    with nn.modules.module.register_module_forward_hook(lambda module, *_: seen.append(module)):
        decoder(CODES)
    assert seen.count(layer) == 2


def test_forward_mode_in_a_bias_alone():
    decoder, name = DECODERS["folding"], "folds.1.hidden.0.bias"
    bias = decoder.get_parameter(name).detach()

    def decode(value):
        return torch.func.functional_call(decoder, {name: value}, CODES)

    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(decode(forward_ad.make_dual(bias, bias))).tangent
    torch.testing.assert_close(found, torch.func.jvp(decode, (bias,), (bias,))[1])
