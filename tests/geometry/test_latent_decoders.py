"""Any decoder is taken as it is, and left as it was."""

import copy
import pickle

import geomstats.backend as gs
import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import has_torch_function
from torch.utils._python_dispatch import TorchDispatchMode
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
    expected = pcm.LatentSpace(wrap(copy.deepcopy(decoder).eval()), 2, SPACE).metric.dist(A, B)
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


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda z: f(z)])
def test_the_geometry_follows_a_change_of_dtype(decoder, wrap):
    latent = pcm.LatentSpace(wrap(decoder), 2, SPACE)
    expected = copy.deepcopy(decoder.double()).eval()(torch.tensor(A)[None])[0].detach()
    np.testing.assert_allclose(latent.decode(A), expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_function_is_called_on_the_device_of_its_tensors(dtype):
    weights, seen = torch.ones(10, 2, dtype=dtype, device="meta"), []

    def decoder(z):
        seen.append((z.device, z.dtype))
        clouds = weights * z[:, None]
        if clouds.dtype != dtype:
            raise RuntimeError("expected one dtype")
        return clouds

    # The meta device stands in for a GPU, up to the first check that reads a value.
    with pytest.raises(RuntimeError, match="meta tensor"):
        pcm.LatentSpace(decoder, 2, SPACE)
    assert seen[-1] == (weights.device, dtype)


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: f.forward], ids=["module", "method"])
def test_a_module_is_decoded_without_a_mode_that_would_turn_its_kernels_off(decoder, wrap):
    latent, seen = pcm.LatentSpace(wrap(decoder), 2, SPACE), []
    decoder[0].register_forward_pre_hook(lambda _, x: seen.append(has_torch_function(x)))
    latent.decode(A)
    assert seen == [False]


def test_a_compiled_module_has_the_same_geometry(decoder):
    spaces = [pcm.LatentSpace(f, 2, SPACE) for f in (decoder, torch.compile(decoder))]
    np.testing.assert_array_equal(*(x.metric.metric_matrix(A) for x in spaces))


class RoundedProducts(TorchDispatchMode):
    """Cut the float32 inputs of convolutions and matrix products to 10 bits, as TF32 does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        allowed = torch.backends.cuda.matmul.fp32_precision == "tf32"
        if name.startswith("convolution") or (allowed and name.endswith("mm")):
            args = [self.cut(x) if getattr(x, "dtype", None) == torch.float32 else x for x in args]
        return func(*args, **(kwargs or {}))

    @staticmethod
    def cut(x):
        return (x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


@pytest.fixture(params=["ieee", "tf32"])
def products(request):
    before = torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = request.param
    yield request.param
    torch.backends.cuda.matmul.fp32_precision = before


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: lambda z: f(z)])
def test_tf32_changes_no_result(wrap, products):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        decoder = nn.Sequential(
            *(nn.Linear(2, 40), nn.Tanh(), nn.Unflatten(1, (10, 4)), nn.Conv1d(10, 10, 1)),
            *(nn.Tanh(), nn.ConvTranspose1d(10, 10, 2), nn.Conv1d(10, 10, 4)),
        ).float()

    def measure(decoder):
        latent = pcm.LatentSpace(wrap(decoder), 2, SPACE)
        return latent.decode(A), latent.metric.metric_matrix(A), latent.metric.dist(A, A + B / 20)

    expected = measure(copy.deepcopy(decoder).double())
    with RoundedProducts():
        for found, wanted in zip(measure(decoder), expected, strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-5 * abs(wanted).max())
    assert torch.backends.cuda.matmul.fp32_precision == products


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
        (lambda z: tiled(z) + 100 + 0.02 * torch.empty_like(tiled(z)).exponential_(), "is random"),
        (nn.Linear(5, 20), "is its latent dimension 2"),
        ("decoder.pt", "must be a torch module or function"),
    ],
)
def test_bad_decoders_are_refused(function, message):
    with pytest.raises(ValueError, match=message):
        pcm.LatentSpace(function, 2, SPACE)
