"""torch.func, forward mode and torch.compile against plain autograd."""

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional

from pointcloud_manifold import distances, fisher

FUNCTIONS = {
    "squared_norm": fisher.squared_norm,
    "points": lambda v, x, s: fisher.squared_norm(v, cloud=x, bandwidth=s, quadrature="points"),
    "inner_product": lambda v, x, s: fisher.inner_product(v, x, x, s),
    "gram_matrix": lambda v, x, s: fisher.gram_matrix(torch.stack([v, v * v]), x, s)[0],
    "product": lambda v, x, s: fisher.metric_vector_product(v, x, s)[0],
    "matrix": lambda v, x, s: fisher.metric_matrix(x, s)[0, :2] * v[0],
    "density": lambda v, x, s: fisher.density(v, x, s),
    "log_density": lambda v, x, s: fisher.log_density(v, x, s),
    "hellinger": distances.hellinger,
}
V, X, W = torch.randn(3, 3, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SIGMA = X.new_tensor(0.7)


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_first_derivatives_and_vmap(function):
    inputs, tangents = (V, X, SIGMA), (W, V, SIGMA)
    expected = functional.jacobian(function, inputs)
    torch.testing.assert_close(func.jacrev(function, (0, 1, 2))(*inputs), expected)
    product = sum(torch.tensordot(x, t, t.ndim) for x, t in zip(expected, tangents, strict=True))
    torch.testing.assert_close(func.jvp(function, inputs, tangents)[1], product)
    with forward_ad.dual_level():
        dual = function(*map(forward_ad.make_dual, inputs, tangents))
        torch.testing.assert_close(forward_ad.unpack_dual(dual).tangent, product)
    mapped = func.vmap(function, (None, 1, 0))(V, torch.stack([X, W], 1), X.new_tensor([0.7, 2]))
    torch.testing.assert_close(mapped, torch.stack([function(*inputs), function(V, W, 2.0)]))


def energy(cloud):
    return fisher.squared_norm(cloud.sin(), cloud, 0.7)


def test_transforms_compose():
    expected = functional.hessian(energy, X)
    torch.testing.assert_close(func.hessian(energy)(X), expected)
    torch.testing.assert_close(func.jacrev(func.grad(energy))(X), expected)
    torch.testing.assert_close(func.jacfwd(func.jacfwd(energy))(X), expected)
    outer = func.grad(lambda x: func.jvp(energy, (x,), (W,))[1])(X)
    torch.testing.assert_close(outer, torch.tensordot(expected, W))
    gradients = torch.stack([functional.jacobian(energy, x) for x in (X, W)])
    torch.testing.assert_close(func.vmap(func.grad(energy))(torch.stack([X, W])), gradients)


def test_the_bandwidth_can_be_chosen_under_a_transform():
    gradient = func.grad(lambda x: fisher.squared_norm(V, x, fisher.med_bandwidth(x)))(X)
    sigma = fisher.med_bandwidth(X)
    expected = functional.jacobian(lambda x: fisher.squared_norm(V, x, sigma), X)
    torch.testing.assert_close(gradient, expected)
    clouds = torch.stack([X, W])
    torch.testing.assert_close(func.vmap(fisher.med)(clouds), fisher.med(clouds))


@pytest.mark.parametrize("learnt", [False, True], ids=["number", "tensor"])
def test_compiled_as_one_graph(learnt):
    def total(v, x, sigma):
        return sum(f(v, 2 * x, sigma).sum() for f in FUNCTIONS.values())

    inputs = [x.clone().requires_grad_() for x in (V, X, SIGMA)]
    args, leaves = (inputs, inputs) if learnt else ([*inputs[:2], 0.7], inputs[:2])
    compiled = torch.compile(total, backend="aot_eager", fullgraph=True)
    found, expected = ((x := f(*args), torch.autograd.grad(x, leaves)) for f in (compiled, total))
    torch.testing.assert_close(found, expected)


def test_a_compiled_loss_follows_changing_sizes_and_bandwidths():
    compiled = torch.compile(fisher.squared_norm, backend="aot_eager", fullgraph=True)
    for n_clouds, n_points, sigma in (2, 3, 0.7), (3, 2, 0.5), (4, 3, 0.3):
        v, x = (y[:n_points].repeat(n_clouds, 1, 1) for y in (V, X))
        torch.testing.assert_close(compiled(v, x[0], sigma), fisher.squared_norm(v, x, sigma))


def test_the_bandwidth_can_be_chosen_in_a_compiled_function():
    def loss(x):
        return fisher.squared_norm(V, x, fisher.med_bandwidth(x))

    torch.testing.assert_close(torch.compile(loss, backend="eager")(X), loss(X))


def test_derivatives_in_inference_mode():
    expected = functional.jacobian(energy, X)
    with torch.inference_mode():
        torch.testing.assert_close(func.grad(energy)(X), expected)
        torch.testing.assert_close(func.jvp(energy, (X,), (W,))[1], (expected * W).sum())


def test_a_list_of_tensors_does_not_lose_its_derivative_in_silence():
    with pytest.raises(ValueError, match="cloud must be"):
        func.grad(lambda x: fisher.squared_norm(V, [x, x], 0.7).sum())(X)


def test_mapping_over_nothing_is_refused():
    with pytest.raises(ValueError, match="empty axis"):
        func.vmap(energy)(X[None][:0])
