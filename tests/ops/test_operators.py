"""Toy kernels that hand their arrays to NumPy, against the same formulas in torch."""

import numpy as np
import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional

from pointcloud_manifold.ops.runtime.operators import torch_op


def by_definition(x, y, power):
    return (x**power * y).sum()


def _backward(weight, saved, x, y, power):
    return weight * saved[0] if x.requires_grad else None, weight * x**power


@torch_op(lambda x, y, power: x.new_empty(()), backward=_backward, definition=by_definition)
def fused(x, y, power):
    a, b = x.detach().numpy(), y.detach().numpy()
    saved = (torch.from_numpy(power * a ** (power - 1) * b),) if x.requires_grad else ()
    return x.new_tensor(np.sum(a**power * b)), saved


def _branching(x, y, power):
    order = torch.from_numpy(x.detach().numpy().argsort())
    return fused(x[order], y[order], power), order


branching = torch_op(lambda x, y, power: (x.new_empty(()), x.long()))(_branching)


@torch_op()
def without_fake(x, y, options):
    return _branching(x, y, options["power"])[0]


KERNELS = {
    "fused": lambda x, y: fused(x, y, 3),
    "branching": lambda x, y: branching(x, y, 3)[0],
    "without_fake": lambda x, y: without_fake(x, y, {"power": 3}),
}
X, Y = torch.rand(2, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def _dual(f):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(X, Y))).tangent


TRANSFORMS = {
    "autograd": lambda f: functional.jacobian(f, X),
    "batched_gradients": lambda f: functional.jacobian(f, X, vectorize=True),
    "autograd_twice": lambda f: functional.hessian(f, X),
    "dual": _dual,
    "jvp": lambda f: func.jvp(f, (X,), (Y,))[1],
    "hessian": lambda f: func.hessian(f)(X),
    "third": lambda f: func.jacrev(func.hessian(f))(X),
    "forward_twice": lambda f: func.jacfwd(func.jacfwd(f))(X),
    "vmap_of_grad": lambda f: func.vmap(func.grad(f))(torch.stack([X, Y])),
    "constant_input": lambda f: func.vmap(func.grad(lambda x: x.sum() * f(X)))(X[None]),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_derivatives_are_those_of_the_definition(kernel, transform):
    expected = transform(lambda x: by_definition(x, x.sin(), 3))
    torch.testing.assert_close(transform(lambda x: kernel(x, x.sin())), expected)


@pytest.mark.parametrize("name", KERNELS)
def test_compiled_values_and_gradients(name):
    x = X.clone().requires_grad_()
    compiled = torch.compile(KERNELS[name], backend="aot_eager", fullgraph=name != "without_fake")
    found, expected = compiled(x, Y), by_definition(x, Y, 3)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))


@pytest.mark.parametrize("name", ["jvp", "hessian", "vmap_of_grad"])
def test_transforms_inside_a_compiled_function(name):
    def derivative(kernel):
        return TRANSFORMS[name](lambda x: kernel(x, x.sin(), 3))

    torch.compiler.reset()
    compiled = torch.compile(derivative, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(fused), derivative(by_definition))


def test_a_compiled_kernel_follows_changing_options_and_sizes():
    compiled = torch.compile(lambda x, p: fused(x, x, p), backend="aot_eager", fullgraph=True)
    for size, power in (3, 2.5), (4, 3.5), (5, 1.5), (5, 2), (5, 3):
        x = torch.linspace(1, 2, size)
        torch.testing.assert_close(compiled(x, power), by_definition(x, x, power))
