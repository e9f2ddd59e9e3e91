"""The integral against closed forms and a slow reference."""

import numpy as np
import pytest
import torch

import pointcloud_manifold as pcm
from pointcloud_manifold.decoders.decoder import Decoder
from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.ops import lattice
from tests.reference import even_sphere, fisher_gram, make_cloud, make_fields, spacing_of

CLOUDS = [
    ("uniform", 200, 1),
    ("grid", 30, 1),
    ("uniform", 200, 2),
    ("box", 40, 2),
    ("grid", 100, 2),
    ("uniform", 12, 3),
    ("sphere", 60, 3),
    ("sphere", 300, 3),
    ("box", 200, 3),
    ("grid", 216, 3),
]


@pytest.mark.parametrize("k", [0.3, 0.5, 0.8, 1.5, 3.0])
@pytest.mark.parametrize(("kind", "n_points", "dim"), CLOUDS)
def test_default_is_within_half_a_percent(kind, n_points, dim, k):
    rng = np.random.default_rng(n_points)
    cloud = make_cloud(kind, n_points, dim, rng)
    fields, sigma = make_fields(cloud, rng), k * spacing_of(cloud)
    expected = fisher_gram(fields, cloud, sigma).diagonal()
    for dtype, shift in [(np.float32, 0), (np.float64, 0), (np.float64, 4e6)]:
        value = pcm.fisher.squared_norm(fields.astype(dtype), (cloud + shift).astype(dtype), sigma)
        assert value.numpy().dtype == dtype
        np.testing.assert_allclose(value, expected, rtol=5e-3)


@pytest.mark.parametrize("k", [0.3, 1.0, 3.0])
@pytest.mark.parametrize(
    ("kind", "n_points", "dim"),
    [("grid", 30, 1), ("uniform", 50, 2), ("uniform", 6, 3), ("sphere", 130, 3)],
)
def test_a_millionth_on_request(kind, n_points, dim, k):
    rng = np.random.default_rng(1)
    cloud = make_cloud(kind, n_points, dim, rng)
    fields, sigma = make_fields(cloud, rng), k * spacing_of(cloud)
    far = cloud + 5e6
    expected = fisher_gram(fields, far, sigma, spacing=0.2, reach=8.0).diagonal()
    value = pcm.fisher.squared_norm(fields, far, sigma, rtol=1e-6)
    np.testing.assert_allclose(value, expected, rtol=1e-6)


@pytest.mark.parametrize("rtol", [5e-2, 5e-3, 1e-4, 1e-6, 1e-8])
def test_rtol_holds_for_the_worst_pairs(rtol):
    rng = np.random.default_rng(2)
    for gap in np.arange(1.0, 8.0, 0.5):
        cloud = np.array([[0.0], [gap]]) + rng.normal()
        fields = np.array([[[1.0], [1.0]], [[1.0], [-1.0]]])
        expected = fisher_gram(fields, cloud, 1.0, spacing=0.05, reach=9.0).diagonal()
        value = pcm.fisher.squared_norm(fields, cloud, 1.0, rtol=rtol)
        np.testing.assert_allclose(value, expected, rtol=rtol)


@pytest.mark.parametrize("dim", [1, 2, 3, 5])
def test_points_far_apart_have_a_multiple_of_the_identity(dim, path):
    cloud = np.arange(4.0)[:, None] ** 3 * np.full(dim, 1e3)
    matrix = pcm.fisher.metric_matrix(cloud, 0.3)
    np.testing.assert_allclose(matrix * 4 * 0.3**2, np.eye(4 * dim), atol=1e-4)


def test_coincident_points_move_as_their_mean(path):
    v = np.random.default_rng(3).normal(size=(7, 3))
    value = pcm.fisher.squared_norm(v, np.ones((7, 3)), 0.5)
    assert value == pytest.approx((v.mean(0) ** 2).sum() / 0.25, rel=1e-4)


def test_a_bandwidth_matrix_gives_its_inverse_for_a_lone_point():
    covariance = np.array([[2.0, 0.5, 0.1], [0.5, 1.0, -0.2], [0.1, -0.2, 0.3]])
    matrix = pcm.fisher.metric_matrix(np.ones((1, 3)), covariance, rtol=1e-7)
    np.testing.assert_allclose(matrix, np.linalg.inv(covariance), rtol=1e-6)


def test_a_bandwidth_matrix_is_a_change_of_coordinates():
    rng = np.random.default_rng(4)
    cloud, fields, frame = (rng.normal(size=shape) for shape in [(30, 2), (3, 30, 2), (2, 2)])
    gram = pcm.fisher.gram_matrix(fields @ frame, cloud @ frame, 0.09 * frame.T @ frame, rtol=1e-6)
    np.testing.assert_allclose(gram, fisher_gram(fields, cloud, 0.3, spacing=0.2), atol=1e-5)


def test_a_flat_cloud_in_four_dimensions_has_its_planar_metric():
    rng = np.random.default_rng(5)
    cloud, fields = rng.normal(size=(8, 2)), rng.normal(size=(3, 8, 2))
    wide = [np.concatenate([x, 0 * x], -1) for x in (fields, cloud)]
    expected = fisher_gram(fields, cloud, 0.5).diagonal()
    np.testing.assert_allclose(pcm.fisher.squared_norm(*wide, 0.5), expected, rtol=5e-3)


def test_the_papers_estimator_misses_an_inflating_sphere():
    cloud = even_sphere(512)
    sigma = 0.5 * spacing_of(cloud)
    integral, points = (
        pcm.fisher.squared_norm(cloud, cloud, sigma, quadrature=quadrature) * sigma**2
        for quadrature in ("integral", "points")
    )
    assert integral == pytest.approx(1.0, rel=1e-2)
    assert 0 < points < 0.01


def test_the_metric_is_the_limit_of_the_hellinger_distance():
    rng = np.random.default_rng(6)
    cloud, v = rng.normal(size=(9, 1)), rng.normal(size=(9, 1))
    x = torch.linspace(-8, 8, 4001, dtype=torch.float64)[:, None]
    before, after = (pcm.fisher.density(x, cloud + t * v, 0.4).sqrt() for t in (-5e-5, 5e-5))
    expected = 4 * float(((after - before) ** 2).sum()) * 0.004 / 1e-8
    assert pcm.fisher.squared_norm(v, cloud, 0.4, rtol=1e-6) == pytest.approx(expected, rel=1e-6)


def test_motions_of_single_points_are_within_half_a_percent():
    cloud = make_cloud("box", 150, 3, np.random.default_rng(7))
    fields, sigma = np.eye(450)[::5].reshape(-1, 150, 3), 0.5 * spacing_of(cloud)
    expected = fisher_gram(fields, cloud, sigma, spacing=0.5, reach=6.0).diagonal()
    np.testing.assert_allclose(pcm.fisher.squared_norm(fields, cloud, sigma), expected, rtol=5e-3)
    matrix = pcm.fisher.metric_matrix(cloud, sigma)
    np.testing.assert_allclose(matrix.diagonal()[::5], expected, rtol=5e-3)


#: Rows along the axes of the tilted lattice, where its aliasing is worst, at unit bandwidth.
AXES = FisherForm(1, 3, 1.0).frame.numpy().T


def along_the_lattice(kind, rng):
    """A cloud in the lattice's axes, and a field, whose errors do not cancel."""
    pair = np.arange(160)[:, None] % 2 * [4.0, 0, 0]
    field = np.zeros((160, 3)) + np.array([1.0, 0, 0])
    if kind == "padded":
        return pair, field
    if kind == "diagonal":
        turn = np.array([[1, 1, 0], [-1, 1, 0], [0, 0, 2**0.5]]) / 2**0.5
        return pair @ turn, field @ turn
    if kind == "drifting":
        return 4.47 * np.mgrid[:16, :10, :1].reshape(3, -1).T, field
    if kind == "moving row":
        row, still = 4.6 * np.mgrid[:24, :1, :1].reshape(3, -1).T, rng.uniform(8, 40, (300, 3))
        return np.concatenate([row, still]), np.concatenate([field[:24], 0 * still])
    if kind == "clusters":
        return pair + 0.3 * rng.normal(size=(160, 3)), field
    if kind == "moving part":
        still = rng.uniform(10, 35, (160, 3))
        return np.concatenate([pair, still]), np.concatenate([field, 0 * still])
    if kind == "two faces":
        return pair + rng.uniform(0, 25, (160, 3)) * [0, 1, 1], field
    return 4.6 * np.mgrid[:8, :5, :4].reshape(3, -1).T, field


@pytest.mark.parametrize(
    "kind",
    [
        "padded",
        "diagonal",
        "clusters",
        "moving part",
        "moving row",
        "two faces",
        "grid",
        "drifting",
    ],
)
def test_errors_that_do_not_cancel_are_noticed(kind):
    cloud, field = along_the_lattice(kind, np.random.default_rng(8))
    expected = fisher_gram(field[None], cloud, 1.0, spacing=0.5, reach=6.0).item()
    clouds = cloud + np.linspace(0, 1, 7)[:, None, None]
    inputs = torch.tensor(clouds), torch.tensor(field).expand(7, 1, -1, -1)
    coarse = lattice.gram(*inputs, lattice.Grid(1.15, 8))[0]
    assert (coarse / expected - 1).abs().max() > 5e-3

    clouds, field = clouds @ AXES, field @ AXES
    for unit in (1e-12, 1e12):
        values = pcm.fisher.squared_norm(np.float32(field * unit), np.float32(clouds), 1.0)
        np.testing.assert_allclose(values, expected * unit**2, rtol=5e-3)
    images = pcm.fisher.metric_vector_product(field, clouds, 1.0).numpy()
    np.testing.assert_allclose((images * field).sum((1, 2)), expected, rtol=5e-3)


@pytest.mark.parametrize("strict", [False, True])
def test_a_fixed_form_has_one_lattice_for_products_and_matrices(strict):
    cloud, field = (torch.tensor(x @ AXES) for x in along_the_lattice("padded", None))
    form = FisherForm(160, 3, 1.0).fixed(strict=strict)
    images = form.apply(cloud[None], field[None, None]).flatten()
    torch.testing.assert_close(images, form.matrix(cloud[None])[0] @ field.flatten())
    error = images @ field.flatten() / fisher_gram(field[None].numpy(), cloud.numpy(), 1.0).item()
    assert abs(error - 1) < (5e-3 if strict else 8 * 5e-3)


def test_a_shot_keeps_the_coarse_lattice_only_where_it_serves():
    padded, field = (torch.tensor(x @ AXES) for x in along_the_lattice("padded", None))

    def decode(codes):  # Two clusters at 1, which are one at 0.
        return codes[:, :1, None] * padded + codes[:, 1:, None] * field

    metric = Pullback(Decoder(decode, 2, (160, 3)), FisherForm(160, 3, 1.0))
    starts = torch.tensor([[0.1, 0], [1, 0], [1, 0.4]], dtype=torch.float64)
    vectors = torch.tensor([0.0, 1.0], dtype=torch.float64).expand(3, 2)
    groups = [group for group in metric.suited_to_shots(starts, vectors) if group[0].any()]
    assert [mask.tolist() for mask, _ in groups] == [[True, False, False], [False, True, True]]
    for mask, variant in groups:
        clouds = decode(starts[mask]).numpy()
        expected = [fisher_gram(field[None].numpy(), cloud, 1.0).item() for cloud in clouds]
        values = variant.gram(starts[mask], vectors[mask, None]).flatten()
        np.testing.assert_allclose(values, expected, rtol=5e-3)


@pytest.mark.parametrize(
    ("kind", "checks"), [("sphere", 0), ("box", 0), ("uniform", 0), ("grid", 1)]
)
def test_ordinary_clouds_take_one_coarse_pass(kind, checks, monkeypatch):
    rng, gram, grids = np.random.default_rng(10), lattice.gram, []
    monkeypatch.setattr(lattice, "gram", lambda *inputs: grids.append(inputs[2]) or gram(*inputs))
    cloud = make_cloud(kind, 512, 3, rng)
    pcm.fisher.squared_norm(make_fields(cloud, rng)[:2], cloud, 0.5 * spacing_of(cloud))
    assert grids == [(1.15, 8)] * (1 + checks)


@pytest.mark.parametrize("k", [2, 4])
def test_wide_kernels_stay_on_the_coarse_lattice(k, monkeypatch):
    rng, gram, grids = np.random.default_rng(11), lattice.gram, set()
    monkeypatch.setattr(lattice, "gram", lambda *inputs: grids.add(inputs[2]) or gram(*inputs))
    cloud = make_cloud("box", 200, 3, rng)
    fields, sigma = make_fields(cloud, rng)[1:3], k * spacing_of(cloud)
    values = pcm.fisher.squared_norm(fields, cloud, sigma)
    np.testing.assert_allclose(values, fisher_gram(fields, cloud, sigma).diagonal(), rtol=5e-3)
    assert grids == {(1.15, 8)}
