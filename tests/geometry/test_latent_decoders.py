"""Any decoder is taken as it is, and left as it was."""

import copy
import pickle

import geomstats.backend as gs
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import pointcloud_manifold as pcm
from tests.reference import fisher_gram
from tests.surfaces import network_in_training, state

SPACE = pcm.PointCloudStatisticalManifold(10, 2, bandwidth=0.2)
A, B = np.array([0.3, -0.4]), np.array([-0.5, 0.6])


@pytest.fixture
def decoder():
    return network_in_training()


def test_the_metric_is_the_pull_back_of_the_evaluation_mode(decoder):
    reference = copy.deepcopy(decoder).double().eval()
    code = torch.tensor(A)[None]
    jacobian = torch.autograd.functional.jacobian(reference, code)[0, :, :, 0].permute(2, 0, 1)
    expected = fisher_gram(jacobian.numpy(), reference(code)[0].detach().numpy(), 0.2)
    latent = pcm.LatentSpace(decoder, 2, SPACE)
    matrix = latent.metric.metric_matrix(gs.array(A))
    assert matrix.dtype == gs.float64
    np.testing.assert_allclose(matrix, expected, atol=1e-3 * expected.max())
    np.testing.assert_allclose(latent.metric.inner_product(A, B, A), A @ expected @ B, rtol=5e-3)
    flat = jacobian.flatten(1).numpy()
    matrix = latent.equip_with_metric(pull_back="euclidean").metric.metric_matrix(A)
    np.testing.assert_allclose(matrix, flat @ flat.T, rtol=1e-4)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: f.forward, lambda f: lambda z: f(z) + 0])
def test_the_decoder_is_left_unchanged(decoder, wrap):
    before = state(decoder)
    expected = pcm.LatentSpace(copy.deepcopy(decoder).eval(), 2, SPACE).metric.dist(A, B)
    metric = pcm.LatentSpace(wrap(decoder), 2, SPACE).metric
    assert metric.dist(A, B) == expected
    value = metric.squared_norm(A, torch.tensor(B, requires_grad=True))
    if torch.is_tensor(value):
        value.backward()
    assert state(decoder) == before


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_does_not_matter(decoder, context):
    expected = pcm.LatentSpace(decoder, 2, SPACE).metric.log(B, A)
    with context():
        log = pcm.LatentSpace(decoder, 2, SPACE).metric.log(torch.tensor(B), torch.tensor(A))
    np.testing.assert_allclose(log, expected, rtol=1e-9)


def test_the_geometry_follows_the_decoder_and_survives_pickling(decoder):
    latent = pcm.LatentSpace(decoder, 2, SPACE)
    twin = pickle.loads(pickle.dumps(latent))
    with torch.no_grad():
        decoder.double()[4].bias += 1
    np.testing.assert_allclose(latent.decode(A), twin.decode(A) + 1, atol=1e-6)


def test_a_function_of_float32_tensors_is_called_in_float32():
    weights = torch.eye(2, 20, dtype=torch.float32)
    latent = pcm.LatentSpace(lambda z: (z @ weights).view(-1, 10, 2), 2, SPACE)
    np.testing.assert_allclose(latent.decode(A)[0], A, rtol=1e-6)


class Awkward(nn.Module):
    def __init__(self, network, quirk):
        super().__init__()
        self.network, self.quirk = network, quirk
        self.attention = nn.TransformerEncoderLayer(
            2, 1, 4, batch_first=True, norm_first=True
        ).float()

    def decode(self, z):
        z = torch.nn.functional.dropout(z, 0.2, self.training)
        return QUIRKS[self.quirk](self, z)


QUIRKS = {
    "attention": lambda self, z: self.attention(self.network(z)),
    "hardsigmoid": lambda self, z: self.network(torch.nn.functional.hardsigmoid(z)),
    "squeeze": lambda self, z: self.network(z).squeeze(),
    "in place": lambda self, z: self.network(z.mul_(0.5)),
    "checkpoint": lambda self, z: checkpoint(self.network, z, use_reentrant=False),
    "float64 out": lambda self, z: self.network(z).double() + 1e6,
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_awkward_decoders_work(decoder, quirk):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = Awkward(decoder, quirk)
    before, a = state(model), A.astype(np.float32)
    metric = pcm.LatentSpace(lambda z: model.decode(z), 2, SPACE).metric
    assert 0 < metric.dist(a, B) < np.inf
    near = a + 1e-6 * B
    np.testing.assert_allclose(metric.dist(a, near), metric.norm(near - a, a), rtol=3e-3)
    np.testing.assert_array_equal(a, A.astype(np.float32))
    assert state(model) == before


def tiled(z):
    return z[:, None].expand(-1, 10, -1)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda z: tiled(z).mT, r"clouds of shape \(12, 10, 2\), got \(12, 2, 10\) .*transposed"),
        (lambda z: tiled(z).flatten(1), r"got \(12, 20\)"),
        (lambda z: (tiled(z), z), "got tuple"),
        (lambda z: tiled(z).half(), "float32 or float64"),
        (lambda z: tiled(z).detach(), "must be differentiable"),
        (lambda z: tiled(z - z.mean(0)), "depends on the rest of the batch"),
        (lambda z: tiled(z) + 100 + 0.02 * torch.randn_like(tiled(z)), "is random"),
        (nn.Linear(5, 20), "is its latent dimension 2"),
        ("decoder.pt", "must be a torch module or function"),
    ],
)
def test_bad_decoders_are_refused(function, message):
    with pytest.raises(ValueError, match=message):
        pcm.LatentSpace(function, 2, SPACE)
