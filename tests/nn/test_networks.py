import numpy as np
import pytest
import torch

from pointcloud_manifold.nn import MLPDecoder, PointNetEncoder


def draw(*shape):
    return torch.from_numpy(np.random.default_rng(0).normal(size=shape))


def seeded(network, *args, **kwargs):
    return network(*args, dtype=torch.float64, generator=torch.Generator().manual_seed(0), **kwargs)


@pytest.mark.parametrize("point_widths", [(32, 64, 128), (5,), (4, 1)])
@pytest.mark.parametrize("shape", [(3, 200, 3), (2, 2, 7, 2), (1, 3)])
def test_encoder_equals_the_textbook_pointnet(point_widths, shape):
    encoder = seeded(PointNetEncoder, 4, shape[-1], point_widths=point_widths)
    clouds = draw(*shape).requires_grad_()
    codes = encoder(clouds)
    textbook = encoder.head(encoder.channels(encoder.pointwise(clouds)).relu().amax(dim=-2))
    torch.testing.assert_close(codes, textbook)
    inputs = [clouds, *encoder.parameters()]
    torch.testing.assert_close(
        torch.autograd.grad(codes.square().sum(), inputs),
        torch.autograd.grad(textbook.square().sum(), inputs),
    )


def test_encoder_takes_large_clouds_in_parts():
    encoder, clouds = seeded(PointNetEncoder, 2, point_widths=(8, 256)), draw(2, 20_001, 3)
    textbook = encoder.head(encoder.channels(encoder.pointwise(clouds)).amax(dim=-2).relu())
    torch.testing.assert_close(encoder(clouds), textbook)


def test_encoder_ignores_order_and_repeats():
    encoder, clouds = seeded(PointNetEncoder, 2), draw(2, 50, 3)
    torch.testing.assert_close(encoder(clouds.flip(1).repeat(1, 2, 1)), encoder(clouds))


def test_encoder_keeps_no_features_of_all_points():
    sizes = []
    clouds = draw(1, 5000, 3)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()), lambda t: t):
        seeded(PointNetEncoder, 2)(clouds)
    assert max(sizes) <= 128 * 128


def test_decoder_has_the_papers_sizes():
    decoder = seeded(MLPDecoder, 2, 512)
    weights = [tuple(p.shape) for p in decoder.parameters() if p.ndim == 2]
    assert weights == [(256, 2), (512, 256), (3 * 512, 512)]


def test_a_skip_connection_moves_the_cloud_along_every_latent_direction():
    decoder = seeded(MLPDecoder, 20, 500, widths=(4,), skip=0.3)
    jacobian = torch.func.jacfwd(decoder)(draw(20)).flatten(0, 1)
    least = torch.linalg.svdvals(jacobian).min().item()
    assert least == pytest.approx(0.3 * (1500 / 20) ** 0.5, rel=0.15)


def test_the_skip_connection_is_saved_with_the_weights():
    saved, loaded = (seeded(MLPDecoder, 3, 5, widths=(4,), skip=x) for x in (0.3, 1))
    loaded.load_state_dict(saved.state_dict())
    torch.testing.assert_close(loaded(draw(2, 3)), saved(draw(2, 3)))


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_any_batch_shape(batch):
    clouds = seeded(MLPDecoder, 4, 10, 2)(draw(*batch, 4))
    assert clouds.shape == (*batch, 10, 2)
    assert seeded(PointNetEncoder, 4, 2)(clouds).shape == (*batch, 4)


@pytest.mark.parametrize("network", [PointNetEncoder, MLPDecoder])
def test_weights_ignore_the_default_dtype_and_generator(network):
    def build():
        return network(2, 3, generator=torch.Generator().manual_seed(0)).state_dict()

    state, default = torch.get_rng_state(), torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)
        first = build()
    finally:
        torch.set_default_dtype(default)
    assert {weights.dtype for weights in first.values()} == {torch.float32}
    torch.testing.assert_close(build(), first, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: PointNetEncoder(0), "latent_dim"),
        (lambda: PointNetEncoder(2, point_widths=()), "point_widths"),
        (lambda: MLPDecoder(2, 8, activation="tanh"), "activation must be one of"),
        (lambda: MLPDecoder(2, 8, skip=-1), "skip"),
        (lambda: MLPDecoder(2, 8, widths=64), "widths must be a sequence"),
        (lambda: MLPDecoder(2, 8, widths=(64, 0)), "each of widths"),
        (lambda: seeded(PointNetEncoder, 2)(draw(2, 3, 50)), r"n_points, 3\).*got \(2, 3, 50\)"),
        (lambda: seeded(PointNetEncoder, 2)(draw(2, 0, 3)), "at least one point"),
        (lambda: seeded(MLPDecoder, 2, 8)(draw(2, 5)), r"codes must have shape \(..., 2\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
