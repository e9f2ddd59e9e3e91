"""One decoder, among threads, copies and interruptions."""

import copy
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pointcloud_manifold as pcm
from tests.surfaces import network_in_training, state

SPACE = pcm.PointCloudStatisticalManifold(10, 2, bandwidth=0.2)
A, B = np.array([0.3, -0.4]), np.array([-0.5, 0.6])
CALLS = [
    lambda m: m.dist(A, B),
    lambda m: m.exp(B / 9, A),
    lambda m: m.metric_matrix(B),
    lambda m: m.random_walk(A, 3, random_state=0),
    lambda m: m.sectional_curvature(A, B, A),
]


@pytest.fixture
def network():
    return network_in_training()


def test_threads_get_the_serial_answers_and_leave_the_decoder_alone(network):
    before = state(network)
    metrics = [pcm.LatentSpace(f, 2, SPACE).metric for f in (network, lambda z: network(z))]
    expected = [call(metric) for call in CALLS for metric in metrics]
    with ThreadPoolExecutor(4) as pool:
        found = [pool.submit(call, metric) for call in CALLS for metric in metrics]
    for index, future in enumerate(found):
        np.testing.assert_array_equal(future.result(), expected[index])
    assert state(network) == before


@pytest.mark.parametrize("call", CALLS)
def test_an_interruption_leaves_the_decoder_alone(network, call):
    before, metric = state(network), pcm.LatentSpace(network, 2, SPACE).metric
    count = itertools.count()

    def interrupt(*_):
        if next(count) == (0 if call is CALLS[2] else 2):
            raise KeyboardInterrupt

    with network[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        call(metric)
    assert state(network) == before
    assert torch.is_grad_enabled()
    with ThreadPoolExecutor(1) as pool:  # No lock is left behind.
        np.testing.assert_array_equal(pool.submit(metric.norm, A, B).result(), metric.norm(A, B))


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: f.forward, lambda f: lambda z: f(z)])
@pytest.mark.parametrize(
    "use",
    [
        lambda latent: latent.decode(A),
        lambda latent: latent.metric.metric_matrix(A),
        lambda latent: pcm.nn.IsometricRegularizer(0.2)(latent.decoder, torch.eye(2).float()),
    ],
    ids=["decode", "metric", "regularizer"],
)
def test_one_thread_trains_while_another_is_inside_the_decoder(network, wrap, use):
    network[3].p = 0.0
    latent, twin = pcm.LatentSpace(wrap(network), 2, SPACE), copy.deepcopy(network)
    codes = torch.linspace(-1, 1, 8).view(4, 2).float()
    trainer, inside, trained = threading.current_thread(), threading.Event(), threading.Event()

    def pause(*_):
        if threading.current_thread() is not trainer:
            inside.set()
            assert trained.wait(60)

    network[2].register_forward_hook(pause)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(use, latent)
        try:
            assert inside.wait(60)
            assert state(network) == state(twin)
            for module in (network, twin):
                module(codes).square().sum().backward()
        finally:
            trained.set()
        future.result()
    torch.testing.assert_close(network.state_dict(), twin.state_dict())
    torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in (network, twin)))
    assert network[0].weight.grad.any()


@pytest.mark.parametrize("twin", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_manifolds_and_errors_can_be_sent_to_workers(network, twin):
    for space, x in [(pcm.LatentSpace(network, 2, SPACE), A), (SPACE, np.eye(10, 2))]:
        manifold = pcm.to_pymanopt(space)
        expected = manifold.euclidean_to_riemannian_gradient(x, x)
        found = twin(manifold).euclidean_to_riemannian_gradient(x, x)
        np.testing.assert_array_equal(found, expected)
    error = twin(pcm.ConvergenceError("cause", A))
    assert (str(error), error.result.tolist()) == ("cause", A.tolist())


def test_pymanopt_follows_a_decoder_that_is_trained_on(network):
    latent = pcm.LatentSpace(network, 2, SPACE).equip_with_metric(pull_back="euclidean")
    manifold = pcm.to_pymanopt(latent)
    before = manifold.norm(A, B)
    with torch.no_grad():
        network[4].weight *= 2
    assert manifold.norm(A, B) == pytest.approx(2 * before)
