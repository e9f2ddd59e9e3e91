"""The training losses never make the host wait for the device, forward or backward."""

import collections

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import pointcloud_manifold as pcm
from pointcloud_manifold.ops.runtime import dispatch

SIGMA = 0.05


def regularizer(form):
    module = pcm.nn.IsometricRegularizer(SIGMA, form=form, random_state=0)

    def loss(x, y):
        def decoder(z):
            return y[0] + (z @ x.flatten(1)).sin().unflatten(1, (-1, 3)) / 10

        return module(decoder, y[:, :4, 0])

    return loss


LOSSES = {
    "squared_norm": lambda x, y: pcm.fisher.squared_norm(y, x, SIGMA),
    "points": lambda x, y: pcm.fisher.squared_norm(y, x, SIGMA, quadrature="points"),
    "inner_product": lambda x, y: pcm.fisher.inner_product(x, y, x, SIGMA),
    "gram_matrix": lambda x, y: pcm.fisher.gram_matrix(y[:3], x, SIGMA),
    "chamfer": pcm.distances.chamfer,
    "hellinger": lambda x, y: pcm.distances.hellinger(x, y, SIGMA),
    "sliced": lambda x, y: pcm.distances.sliced_wasserstein(x, y, 16, random_state=0),
}
FORMS = ("full", "probe", "relaxed")


@pytest.fixture(params=[*LOSSES, *FORMS])
def make_loss(request):
    """A function that returns a loss. Each regularizer starts its random draws from one seed."""
    return lambda: LOSSES.get(request.param) or regularizer(request.param)


def with_gradients(loss, x, y):
    value = loss(x, y)
    return value.detach(), *torch.autograd.grad(value.sum(), (x, y))


def clouds_on(device, n_clouds=4, n_points=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    draws = torch.rand(2, n_clouds, n_points, 3, generator=generator) / 2
    return [x.to(device).requires_grad_() for x in draws]


def test_no_value_is_read_from_tensors_that_have_none(make_loss):
    x, y = clouds_on("meta")
    assert with_gradients(make_loss(), x, y)[1].shape == x.shape


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("name", LOSSES)
def test_nor_from_fake_cuda_tensors(name):
    # Without a GPU, autograd cannot run a backward pass on them.
    with FakeTensorMode(allow_non_fake_inputs=True):
        x, y = (torch.empty(4, 64, 3, device="cuda", requires_grad=True) for _ in range(2))
        assert LOSSES[name](x, y).is_cuda


class Launches(TorchDispatchMode):
    """Counts torch's operations and Triton's launches, and the bytes of all their arrays."""

    def __init__(self):
        super().__init__()
        self.names, self.bytes = collections.Counter(), 0

    def add(self, name, *values):
        self.names[name] += 1
        self.bytes += sum(x.nbytes for x in values if isinstance(x, torch.Tensor))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        name = operation.overloadpacket.__name__
        on_device = isinstance(result, torch.Tensor) and result.is_meta
        if on_device and not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            self.add(name, result, *args)
        return result

    def __getitem__(self, programs):
        return lambda *args, **options: self.add("triton", *args)


def test_the_squared_norm_takes_few_launches_and_little_traffic(monkeypatch):
    pytest.importorskip("triton")
    from pointcloud_manifold.ops.lattice import _triton

    launches = Launches()
    monkeypatch.setattr(dispatch, "uses_triton", lambda tensor: True)
    monkeypatch.setattr(dispatch, "run_triton", lambda _, o, __, *x: _triton.integrate(*x, *o))
    monkeypatch.setattr(_triton, "list_kernel", launches)
    monkeypatch.setattr(_triton, "integrate_kernel", launches)
    inputs = clouds_on("meta", 16, 2048)
    with launches:
        with_gradients(LOSSES["squared_norm"], *inputs)
    assert launches.names["triton"] == 2
    assert launches.names.total() <= 40, launches.names
    assert launches.bytes <= 1e9


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_gpu_is_never_waited_for(cuda_target, make_loss):
    loss, inputs = make_loss(), clouds_on("cuda")
    with cuda_target.selected():
        with_gradients(loss, *inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = with_gradients(loss, *inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert all(x.isfinite().all() for x in results)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max().item())


def test_a_cuda_graph_replays_on_new_clouds(cuda_target, make_loss):
    inputs, graph, stream = clouds_on("cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    loss = make_loss()
    stream.wait_stream(torch.cuda.current_stream())
    with cuda_target.selected():
        with torch.cuda.stream(stream):
            with_gradients(loss, *inputs)
        with torch.cuda.graph(graph, stream=stream):
            replayed = with_gradients(loss, *inputs)
        others = [(7 * x.detach()).requires_grad_() for x in clouds_on("cuda", seed=1)]
        for old, new in zip(inputs, others, strict=True):
            old.detach().copy_(new.detach())
        graph.replay()
        fresh = make_loss()
        fresh(*others)  # Skips the draws of the warm-up.
        assert_same(replayed, with_gradients(fresh, *others))


@pytest.mark.parametrize("cuda_target", ["cuda_triton"], indirect=True)
def test_a_loss_compiles_as_one_graph(cuda_target, make_loss):
    inputs, eager = clouds_on("cuda"), make_loss()
    torch.compiler.reset()  # The regularizers share a function, and so its limit on compilations.
    compiled = torch.compile(make_loss(), fullgraph=True)
    with cuda_target.selected():
        for _ in range(2):
            assert_same(with_gradients(compiled, *inputs), with_gradients(eager, *inputs))
