"""A decoder that draws its patch points, as AtlasNet does, is held at one draw."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.stats
import torch
from torch import nn

import pointcloud_manifold as pcm

N = 6
SPACE = pcm.PointCloudStatisticalManifold(2 * N, 3, bandwidth=0.3)
A, B = np.array([0.3, -0.4]), np.array([-0.5, 0.6])
CODES = torch.linspace(-1, 1, 12).view(6, 2).float()
TEMPLATE = torch.linspace(0, 1, 100).view(2, 50).float()


def filled_in_place(z):
    grid = torch.FloatTensor(len(z), 2, N)
    grid.data.uniform_(0, 1)
    return grid


#: Each gives the patch points ``(B, 2, N)``.
HELD = {
    "rand": lambda z: torch.rand(len(z), 2, N),
    "uniform_": filled_in_place,
    "normal_": lambda z: z.new_empty(len(z), 2, N).normal_(std=0.5),
    "randn_like": lambda z: torch.randn_like(z[:, :, None].expand(-1, -1, N)),
    "shared by the batch": lambda z: torch.randn(N, 2).T.expand(len(z), -1, -1),
    "flat": lambda z: torch.rand(len(z) * N, 2, requires_grad=True).view(-1, N, 2).mT,
    "batch last": lambda z: torch.rand((N, 2, len(z))).permute(2, 1, 0),
    "distribution": lambda z: torch.distributions.Normal(0.0, 1.0).sample((len(z), 2, N)),
    "mirrored": lambda z: torch.where(torch.rand(len(z), 2, N) > 0.5, 1, -1) * TEMPLATE[:, -N:],
    "randint": lambda z: TEMPLATE[:, torch.randint(50, (len(z), N))].transpose(0, 1),
    "randperm": lambda z: TEMPLATE[:, torch.randperm(50)[:N]].expand(len(z), -1, -1),
}
GENERATOR, RNG = torch.Generator().manual_seed(0), np.random.default_rng(0)
NOT_HELD = {
    "numpy": lambda z: torch.from_numpy(RNG.random((len(z), 2, N))),
    "generator": lambda z: torch.rand(len(z), 2, N, generator=GENERATOR),
    "loop over rows": lambda z: torch.stack([torch.rand(2, N) for _ in z]),
}


class AtlasNet(nn.Module):
    def __init__(self, draw="rand"):
        super().__init__()
        self.draw, self.grids = draw, None
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.patches = nn.ModuleList(
                nn.Sequential(
                    nn.Conv1d(4, 8, 1), nn.BatchNorm1d(8), nn.Tanh(), nn.Conv1d(8, 3, 1)
                ).float()
                for _ in range(2)
            )

    def forward(self, z):
        grids = self.grids or [(HELD | NOT_HELD)[self.draw](z) for _ in self.patches]
        codes = z[:, :, None].expand(-1, -1, N)
        inputs = (torch.cat([x.to(z).expand_as(codes), codes], 1) for x in grids)
        return torch.cat([patch(x) for patch, x in zip(self.patches, inputs, strict=True)], 2).mT


def frozen_at_the_draw_of(call, decoder):
    """Return a copy of the decoder with the patch points of the first row in `call`'s last pass."""
    grids, frozen = [], copy.deepcopy(decoder)
    for patch in decoder.patches:
        patch.register_forward_pre_hook(lambda _, x: grids.append(x[0][:1, :2].detach()))
    call()
    frozen.grids = grids[-2:]
    assert not torch.equal(*frozen.grids)
    return frozen


@pytest.mark.parametrize("draw", HELD)
def test_the_metric_and_the_regularizer_are_those_of_one_draw(draw):
    decoder, state = AtlasNet(draw).eval(), torch.get_rng_state()
    latent = pcm.LatentSpace(decoder, 2, SPACE)
    plain = pcm.LatentSpace(frozen_at_the_draw_of(lambda: latent.decode(A), decoder), 2, SPACE)
    for codes in (CODES[0], CODES[:2], CODES[:3], CODES):  # Among them the sizes of other axes.
        np.testing.assert_allclose(latent.decode(codes), plain.decode(codes), atol=1e-6)
    np.testing.assert_allclose(*(x.metric.metric_matrix(B) for x in (latent, plain)), rtol=1e-4)

    regularizer = pcm.nn.IsometricRegularizer(0.3)
    frozen = frozen_at_the_draw_of(lambda: regularizer(decoder, CODES, 0), decoder)
    found, expected = (
        torch.autograd.grad(regularizer(x, CODES, 0), x.patches[0][0].weight)
        for x in (decoder, frozen)
    )
    torch.testing.assert_close(found, expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_geodesics_are_those_of_one_draw_in_every_thread():
    decoder = AtlasNet("uniform_")
    latent = pcm.LatentSpace(lambda z: decoder(z), 2, SPACE)
    frozen = frozen_at_the_draw_of(lambda: latent.decode(A), decoder)
    calls = [lambda x: x.metric.dist(A, B), lambda x: x.metric.metric_matrix(A)] * 2
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda call: call(latent), calls))
    for call, value in zip(calls, found, strict=True):
        np.testing.assert_allclose(value, call(pcm.LatentSpace(frozen, 2, SPACE)), rtol=1e-4)
    assert decoder.training


def test_random_state_decides_the_draw():
    spaces = (pcm.LatentSpace(AtlasNet(), 2, SPACE, random_state=seed) for seed in (1, 1, 2))
    first, same, other = (x.decode(A) for x in spaces)
    np.testing.assert_array_equal(first, same)
    assert abs(first - other).max() > 0.01


def test_the_draw_outlasts_pickling_and_a_change_of_dtype():
    decoder = AtlasNet("normal_")
    latent = pcm.LatentSpace(decoder, 2, SPACE)
    expected = latent.decode(A)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(latent)).decode(A), expected)
    decoder.double()
    np.testing.assert_allclose(latent.decode(A), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda n: torch.empty(n).uniform_(-1, 3), scipy.stats.uniform(-1, 4)),
        (lambda n: torch.normal(1.0, 2.0, (n,)), scipy.stats.norm(1, 2)),
        (lambda n: torch.randint(2, 5, (n,)) + torch.rand(n), scipy.stats.uniform(2, 3)),
        (lambda n: torch.randint(high=3, size=(n,)) + torch.rand(n), scipy.stats.uniform(0, 3)),
    ],
)
def test_held_draws_have_torchs_distributions(draw, law):
    space = pcm.PointCloudStatisticalManifold(2000, 1, 1.0)
    latent = pcm.LatentSpace(lambda z: (z + draw(2000))[:, :, None], 1, space)
    assert scipy.stats.kstest(np.ravel(latent.decode([0.0])), law.cdf).pvalue > 0.01


def test_the_regularizer_draws_anew_in_each_call_and_alike_when_compiled():
    decoder = AtlasNet()
    options = {"metric": "euclidean", "mixup": None, "random_state": 0}
    first, second = (pcm.nn.IsometricRegularizer(**options) for _ in range(2))
    torch.compiler.reset()
    step = torch.compile(lambda z: first(decoder, z), fullgraph=True, backend="eager")
    found = [step(CODES).item() for _ in range(2)]
    assert found == pytest.approx([second(decoder, CODES).item() for _ in range(2)], rel=1e-4)
    assert found[0] != found[1]


@pytest.mark.parametrize("draw", NOT_HELD)
def test_draws_that_cannot_be_held_are_named(draw):
    decoder = AtlasNet(draw)
    with pytest.raises(ValueError, match=r"is random.*NumPy"):
        pcm.LatentSpace(decoder, 2, SPACE)
    with pytest.raises(ValueError, match=r"is random.*NumPy.*form='probe'"):
        pcm.nn.IsometricRegularizer(0.3)(decoder, CODES, 0)
    assert pcm.nn.IsometricRegularizer(0.3, form="probe")(lambda z: decoder(z), CODES, 0) > 0


def test_dropout_that_ignores_the_modules_mode_is_off_too():
    decoder, plain = AtlasNet(), AtlasNet()
    decoder.grids = plain.grids = [TEMPLATE[:, :N], TEMPLATE[:, -N:]]
    decoder.register_forward_hook(lambda module, inputs, clouds: nn.functional.dropout(clouds))
    found, expected = (pcm.LatentSpace(x, 2, SPACE).decode(A) for x in (decoder, plain))
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_a_mask_that_is_drawn_in_training_is_sent_to_eval():
    decoder = AtlasNet()

    def decode(z):
        clouds = decoder(z)
        return clouds * torch.empty_like(clouds).bernoulli_() if decoder.training else clouds

    with pytest.raises(ValueError, match=r"is random.*\.eval\(\)"):
        pcm.LatentSpace(decode, 2, SPACE)
    decoder.eval()
    assert pcm.LatentSpace(decode, 2, SPACE).metric.dist(A, B) > 0
