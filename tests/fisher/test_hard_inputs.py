"""Every function of the metric and the densities, on the inputs that users really bring."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from scipy.stats import ortho_group

from pointcloud_manifold import distances, fisher

#: Functions of a field, a cloud and a bandwidth, and the power of the unit of length in the result.
#: The scalars do not depend on the order of the rows or on a rigid motion.
SCALARS = {
    "squared_norm": (fisher.squared_norm, 0),
    "inner_product": (lambda v, *rest: fisher.inner_product(v, v, *rest), 0),
    "points": (lambda *inputs: fisher.squared_norm(*inputs, quadrature="points"), 0),
    "sigmoid": (lambda *inputs: fisher.squared_norm(*inputs, kernel="sigmoid"), 0),
    "gram_matrix": (lambda v, *rest: fisher.gram_matrix(stacked(v), *rest)[..., 0, 0], 0),
    "product": (lambda *inputs: length(fisher.metric_vector_product(*inputs)), -1),
    "matrix": (lambda _, *rest: length(fisher.metric_matrix(*rest)), -2),
}
OF_TWO_CLOUDS = {
    "density": (lambda *inputs: fisher.density(*inputs).sum(-1), -2),
    "log_density": (lambda *inputs: fisher.log_density(*inputs).double().exp().sum(-1), -2),
    "hellinger": (distances.hellinger, 0),
}
CASES = SCALARS | OF_TWO_CLOUDS
every_function = pytest.mark.parametrize("name", CASES)
V, X = np.random.default_rng(0).integers(-4, 5, (2, 12, 2)).astype(float)


def stacked(v):
    return v.unsqueeze(-3) if torch.is_tensor(v) else np.expand_dims(v, -3)


def length(matrices):
    return torch.linalg.matrix_norm(matrices.double())


def call(name, v=V, cloud=X, bandwidth=1.5):
    return CASES[name][0](v, cloud, bandwidth).detach().numpy()


def read_only(array):
    return np.broadcast_to(array, array.shape)


FORMS = [
    np.ndarray.tolist,
    read_only,
    np.asfortranarray,
    lambda x: x[::-1].copy()[::-1],
    lambda x: x.astype(">f8"),
    lambda x: x.astype(np.int8),
    lambda x: x.astype(np.float16),
    lambda x: torch.tensor(x).bfloat16(),
    lambda x: torch.tensor(x.repeat(2, 1))[:, ::2],
    lambda x: torch.nn.Parameter(torch.tensor(x)),
]


@every_function
def test_any_kind_of_array(name):
    expected = call(name)
    for form in FORMS:
        np.testing.assert_allclose(call(name, form(V), form(X)), expected, rtol=1e-5)
    with torch.inference_mode():
        np.testing.assert_array_equal(call(name, torch.tensor(V), torch.tensor(X)), expected)


def test_med_of_any_kind_of_array_in_any_unit():
    for form in FORMS:
        assert fisher.med(form(X)) == pytest.approx(float(fisher.med(X)))
    for unit in (1e-200, 1e200):
        assert fisher.med(X * unit) / unit == pytest.approx(float(fisher.med(X)))


@every_function
@pytest.mark.parametrize("unit", [1e-60, 1, 1e60])
def test_row_order_rigid_motion_and_units(name, unit):
    rng = np.random.default_rng(1)
    order, frame = rng.permutation(len(X)), unit * ortho_group.rvs(2, random_state=rng)
    v, cloud = (V + 1e6 * (name in OF_TWO_CLOUDS))[order] @ frame, (X + 1e6)[order] @ frame
    moved = call(name, v, cloud, 1.5 * unit) / unit ** CASES[name][1]
    np.testing.assert_allclose(moved, call(name), rtol=1e-2)


@every_function
@pytest.mark.parametrize("dim", [1, 3, 4])
def test_single_repeated_and_collinear_points(name, dim):
    line = np.arange(4.0)[:, None] * np.ones(dim)
    for points in (line[:1], 0 * line, line):
        inputs = [torch.tensor(x, requires_grad=True) for x in (points + 1, points)]
        value = CASES[name][0](*inputs, 0.8)
        gradients = torch.autograd.grad(value, inputs, materialize_grads=True)
        assert value >= 0
        assert all(x.isfinite().all() for x in (value, *gradients))


@every_function
def test_empty_batches(name):
    cloud = torch.zeros(2, 0, 5, 3, requires_grad=True)
    value = CASES[name][0](cloud, cloud, 1.0)
    assert value.shape == (2, 0)
    assert torch.autograd.grad(value.sum(), cloud)[0].shape == cloud.shape


@every_function
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("bandwidth", [1e-320, 1e-200, 1e-30, 1e-12, 1e12, 1e30, 1e200, 1.7e308])
def test_extreme_bandwidths_give_a_number_or_name_the_cause(name, dtype, bandwidth):
    for v, cloud in ((V, X), (V[:1], 0 * X[:1])):
        try:
            value = call(name, v.astype(dtype), cloud.astype(dtype), bandwidth)
        except ValueError as error:
            value = str(error)
        if isinstance(value, str):
            assert bandwidth < 1e-12
            assert value.startswith("bandwidth is too small")
        else:
            assert value >= 0


def test_the_limits_of_small_and_large_bandwidths():
    cloud = X + np.arange(12)[:, None] / 100
    assert call("squared_norm", V, cloud, 1e-12) * 1e-24 == pytest.approx(2 * (V**2).mean(), 5e-3)
    assert call("squared_norm", V, cloud, 1e12) * 1e24 == pytest.approx(V.mean(0) @ V.mean(0), 5e-3)
    assert call("hellinger", V, cloud + 0.5, 1e-12) == pytest.approx(1, 5e-3)
    with pytest.raises(ValueError, match=r"too small for the velocities.*float32"):
        call("squared_norm", np.float32(V * 1e25), np.float32(X))


@every_function
def test_bad_arrays_are_named(name):
    for bad, cause in ((X * [1, np.nan], "NaN"), (X + np.inf, "infinity"), (X[:0], "empty")):
        with pytest.raises(ValueError, match=rf"^(cloud|b) .*{cause}"):
            call(name, V, bad)
    if name != "matrix":
        with pytest.raises(ValueError, match="must have shape"):
            call(name, V[:, :1])
        with pytest.raises(ValueError, match="do not broadcast"):
            call(name, np.stack([V] * 2), np.stack([X] * 3))


def test_a_gram_matrix_too_large_is_refused():
    with pytest.raises(ValueError, match="dense 30000 x 30000"):
        fisher.gram_matrix(np.zeros((30_000, 1, 1)), [[0.0]], 1.0)


def test_calls_from_threads():
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(call, [*CASES] * 2)), [*map(call, CASES)] * 2)
