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
    for unit in (1e-9, 1e9):
        assert fisher.med(X * unit) / unit == pytest.approx(float(fisher.med(X)))


@every_function
@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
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
@pytest.mark.parametrize("unit", [2.0**-40, 1e-6, 1e3, 2.0**39], ids=["least", "um", "mm", "most"])
def test_values_scale_with_the_units_up_to_the_limits(name, dtype, unit):
    v, cloud = (V * unit).astype(dtype), (X * unit).astype(dtype)
    value = float(call(name, v, cloud, 1.5 * unit)) / unit ** CASES[name][1]
    assert value == pytest.approx(float(call(name)), rel=1e-4)


@every_function
@pytest.mark.parametrize("bandwidth", [1e-320, 9e-13, 2e12, 1.7e308, 1e-26 * np.eye(2)])
def test_bandwidths_past_the_limits_are_refused(name, bandwidth):
    with pytest.raises(ValueError, match=r"bandwidth must be between 1e-12 and 1e\+12"):
        call(name, bandwidth=bandwidth)


@every_function
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_map_coordinates(name, dtype):
    origin = np.array([500_000, 5_400_000])  # Single precision holds these whole numbers exactly.
    v, cloud = (V + origin * (name in OF_TWO_CLOUDS)).astype(dtype), (X + origin).astype(dtype)
    np.testing.assert_allclose(call(name, v, cloud), call(name), rtol=1e-2)


def test_the_limits_of_small_and_large_bandwidths():
    cloud = X + np.arange(12)[:, None] / 100
    assert call("squared_norm", V, cloud, 1e-9) * 1e-18 == pytest.approx(2 * (V**2).mean(), 5e-3)
    assert call("squared_norm", V, cloud, 1e12) * 1e24 == pytest.approx(V.mean(0) @ V.mean(0), 5e-3)
    assert call("hellinger", V, cloud + 0.5, 1e-9) == pytest.approx(1, 5e-3)
    with pytest.raises(ValueError, match=r"too small for the cloud, which spans .*e\+15"):
        call("squared_norm", V, 1e6 * cloud, 1e-9)


@pytest.mark.parametrize(
    "sigma", [2, 2.0, np.float32(2), np.int64(2), np.array(2.0), torch.tensor(2.0), [[4.0]]]
)
def test_any_kind_of_number_is_a_bandwidth(sigma):
    assert fisher.squared_norm([[3.0]], [[0.0]], sigma) == pytest.approx(9 / 4, rel=5e-3)


@pytest.mark.parametrize(
    ("bandwidth", "cause"),
    [
        (0.0, "positive"),
        (-1, "positive"),
        (True, "number"),
        (torch.tensor(0.0), "positive"),
        (float("nan"), "nan"),
        (float("inf"), "inf"),
        ([[1.0, 0.0], [0.0, float("nan")]], "NaN"),
        ([[1.0, 0.5], [0.0, 1.0]], "symmetric"),
        ([[1.0, 2.0], [2.0, 1.0]], "positive definite"),
        (np.zeros((2, 2)), "positive definite"),
        ([1.0, 1.0], r"shape \(2, 2\), got shape \(2,\)"),
        (np.eye(3), r"shape \(2, 2\), got shape \(3, 3\)"),
        ("wide", "numbers"),
        (None, "numbers"),
    ],
)
def test_bad_bandwidths_are_refused(bandwidth, cause):
    with pytest.raises(ValueError, match=f"bandwidth.*{cause}"):
        call("squared_norm", bandwidth=bandwidth)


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
    with pytest.raises(ValueError, match="900,000,000 entries in dense matrices"):
        fisher.gram_matrix(np.zeros((30_000, 1, 1)), [[0.0]], 1.0)


def test_calls_from_threads():
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(call, [*CASES] * 2)), [*map(call, CASES)] * 2)
