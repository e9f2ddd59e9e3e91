import copy
import pathlib
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

from pointcloud_manifold.datasets import make_shapes
from pointcloud_manifold.distances import chamfer
from pointcloud_manifold.fisher import med, med_bandwidth
from pointcloud_manifold.learning import PointCloudAutoencoder, class_distances, nearest_class


def small(**settings):
    defaults = {"decoder_widths": (64, 64), "n_steps": 5, "progress_bar": False, "random_state": 0}
    return PointCloudAutoencoder(**defaults | settings)


def reconstruct(model, clouds):
    return model.inverse_transform(model.transform(clouds))


@pytest.fixture(scope="module")
def data():
    return make_shapes(96, 96, classes=("cylinder", "cone"), random_state=0)


@pytest.fixture(scope="module")
def clouds(data):
    return data[0][:64]


@pytest.fixture(scope="module")
def model(clouds):
    return small(n_steps=250).fit(clouds)


def test_reconstructs_new_shapes_evenly(model, data):
    unseen = data[0][64:]
    decoded = reconstruct(model, unseen)
    best_constant = chamfer(unseen[:, None], unseen).mean(dim=1).min()
    assert chamfer(decoded, unseen).mean() < 0.5 * best_constant
    assert (med(decoded) / med(unseen)).mean() > 0.75
    assert model.loss_curve_.shape == (250,)


@pytest.mark.parametrize(("scale", "offset"), [(1e-6, 0), (1e6, 0), (1, [5e8, -4e9, 1e3])])
def test_units_and_offset_do_not_matter(clouds, scale, offset):
    expected = reconstruct(small().fit(clouds), clouds)
    moved = clouds * scale + offset
    decoded = reconstruct(small().fit(moved), moved)
    np.testing.assert_allclose((decoded - offset) / scale, expected, atol=1e-3)


def test_scattered_clouds_draw_a_warning(clouds):
    with pytest.warns(UserWarning, match="subtract each cloud's mean"):
        small().fit(clouds + 100 * np.arange(len(clouds))[:, None, None])


@pytest.mark.parametrize(
    ("given", "returned"), [("f2", "f4"), ("f4", "f4"), ("f8", "f8"), ("i4", "f8")]
)
def test_precision_follows_the_training_data(clouds, given, returned):
    clouds = (1000 * clouds[:4]).astype(given)
    model = small().fit(clouds)
    assert model.transform(clouds).dtype == reconstruct(model, clouds).dtype == returned


@pytest.mark.parametrize("dim", [1, 2, 5])
def test_other_dimensions_and_a_single_cloud(dim, path):
    cloud = np.random.default_rng(0).random((1, 20, dim))
    model = small(latent_dim=3, n_steps=30).fit(cloud)
    assert reconstruct(model, cloud).shape == cloud.shape
    assert model.loss_curve_[-1] < 0.7 * model.loss_curve_[0]


def test_batch_shapes_and_point_counts(model, clouds):
    assert model.transform(clouds[0, :50]).shape == (2,)
    assert reconstruct(model, clouds[:0]).shape == (0, 96, 3)
    many = reconstruct(model, np.broadcast_to(clouds, (6, *clouds.shape)))
    np.testing.assert_allclose(many[-1], reconstruct(model, clouds), atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_networks_work_in_the_datas_units(model, clouds, dtype):
    given = torch.from_numpy(clouds).to(dtype).requires_grad_()
    decoded = model.decoder_(model.encoder_(given).to(dtype))
    np.testing.assert_allclose(decoded.detach(), reconstruct(model, clouds), atol=1e-5)
    assert torch.autograd.grad(decoded.sum(), given)[0].any()


def test_the_seed_decides_the_model(clouds):
    first, again, other = (small(random_state=s).fit_transform(clouds) for s in (0, 0, 1))
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)


def test_the_default_dtype_grad_mode_and_autocast_do_not_matter(clouds):
    expected, default = small().fit_transform(clouds), torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float64)
        with torch.no_grad():
            with torch.autocast("cpu"):
                model = small().fit(clouds)
            codes = model.transform(clouds)
            assert not torch.is_grad_enabled()
    finally:
        torch.set_default_dtype(default)
    np.testing.assert_array_equal(codes, expected)


def test_clone_and_pipeline(data):
    clouds, labels = data
    pipeline = clone(make_pipeline(small(n_steps=100), KNeighborsClassifier(1)))
    assert pipeline.fit(clouds[:64], labels[:64]).score(clouds[64:], labels[64:]) > 0.9


def test_latent_space_has_the_decoders_fisher_metric(clouds):
    import geomstats.backend as gs

    from pointcloud_manifold.fisher import squared_norm

    model = small(k=0.8).fit(clouds)
    assert model.bandwidth_ == med_bandwidth(clouds, k=0.8)
    space = model.latent_space_
    assert model.latent_space_ is space

    code, direction = model.transform(clouds[:2])
    cloud, velocity = torch.func.jvp(
        model.decoder_, (torch.from_numpy(code),), (torch.from_numpy(direction),)
    )
    expected = squared_norm(velocity, cloud, model.bandwidth_).item()
    found = space.metric.squared_norm(gs.array(direction), gs.array(code))
    assert float(found) == pytest.approx(expected, rel=1e-3)
    assert b"geometry" not in pickle.dumps(model)
    assert model.fit(clouds).latent_space_ is not space


def test_either_network_can_move_to_another_device_alone(model, clouds):
    first, second, codes = copy.deepcopy(model), copy.deepcopy(model), model.transform(clouds)
    first.decoder_.to("meta")
    second.encoder_.to("meta")
    np.testing.assert_array_equal(first.transform(clouds), codes)
    np.testing.assert_array_equal(second.inverse_transform(codes), model.inverse_transform(codes))


def test_pickles(model, clouds):
    loaded = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(reconstruct(loaded, clouds), reconstruct(model, clouds))


def test_divergence_raises_and_leaves_the_model_unfitted(clouds):
    model = small(learning_rate=1e12)
    with pytest.raises(FloatingPointError, match=r"NaN or infinite.*learning_rate"):
        model.fit(clouds)
    for use in (lambda: model.transform(clouds), lambda: model.latent_space_):
        with pytest.raises(NotFittedError):
            use()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda clouds: clouds * np.nan, "clouds must be finite, got NaN"),
        (lambda clouds: clouds[:0], "at least one cloud"),
        (lambda clouds: clouds[:, :0], "clouds is empty"),
        (lambda clouds: clouds[0], r"\(n_clouds, n_points, D\).*got \(96, 3\)"),
        (lambda clouds: clouds.transpose(0, 2, 1), "clouds looks transposed"),
        (np.ones_like, "all identical"),
        (lambda clouds: [clouds[0], clouds[1, :9, :2]], r"clouds\[1\] must have shape"),
    ],
)
def test_bad_clouds(clouds, spoil, message):
    with pytest.raises(ValueError, match=message):
        small().fit(spoil(clouds))


@pytest.mark.parametrize(
    "name",
    [
        "latent_dim",
        "decoder_widths",
        "n_steps",
        "batch_size",
        "learning_rate",
        "evenness",
        "k",
        "random_state",
    ],
)
def test_bad_settings(clouds, name):
    with pytest.raises(ValueError, match=rf"\b{name}\b.*got -1"):
        small(**{name: -1}).fit(clouds)


def test_bad_input_after_fit(model, clouds):
    with pytest.raises(ValueError, match=r"\(..., n_points, 3\) as in fit"):
        model.transform(clouds[..., :2])
    with pytest.raises(ValueError, match=r"codes must have shape \(..., 2\)"):
        model.inverse_transform(np.zeros((4, 3)))


def test_the_default_decoder_is_smooth(model, clouds):
    """Third differences fall with the cube of the step. At a kink they fall linearly."""
    decoder = copy.deepcopy(model.decoder_).double()
    ends = model.transform(clouds[:2])
    coarse, fine = (
        decoder(torch.from_numpy(np.linspace(*ends, n + 1))).diff(n=3, dim=0).abs().max()
        for n in (100, 200)
    )
    assert coarse / fine > 7


def test_no_unit_of_the_encoder_is_dead(model, clouds):
    standardized = torch.tensor((clouds - clouds.mean((0, 1))) / clouds.std()).float()
    initial, trained = (x.encoder_.network for x in (small(learning_rate=1e-30).fit(clouds), model))
    for depth in (1, 3):
        assert (initial.pointwise[:depth](standardized).amax((0, 1)) > 0).all()
        inputs = initial.head[:depth](initial.pool(standardized))
        assert (inputs.amin(0) < 0).all()
        assert (inputs.amax(0) > 0).all()
        assert (trained.head[: depth + 1](trained.pool(standardized)).std(0) > 1e-3).all()


def test_a_large_latent_space_has_no_direction_that_the_decoder_ignores(clouds):
    model = small(latent_dim=80).fit(clouds[:8])  # Its hidden layers have only 64 units.
    code = torch.from_numpy(model.transform(clouds[0]))
    assert torch.linalg.cond(torch.func.jacfwd(model.decoder_)(code).flatten(0, 1)) < 10


@pytest.mark.parametrize("seed", [0, 1])
def test_few_latent_dimensions_start_as_a_map_of_the_data(seed):
    """A bar that turns by half a turn traces a closed loop, which random codes would fold."""
    angles = np.linspace(0, np.pi, 120, endpoint=False)
    bars = np.linspace(-1, 1, 12)[:, None] * np.c_[np.cos(angles), np.sin(angles)][:, None]
    codes = small(n_steps=40, random_state=seed).fit_transform(bars)
    around = (codes - codes.mean(0)) @ [1, 1j]
    steps = np.angle(np.roll(around, 5) / around)
    assert abs(np.sign(steps).mean()) == 1
    assert abs(steps.sum()) == pytest.approx(5 * 2 * np.pi)


def test_copies_of_one_cloud_need_no_map(clouds):
    assert np.isfinite(small().fit_transform(clouds[[0] * 100])).all()


def test_samples_are_new_shapes_of_the_datas_classes(model, data):
    clouds, labels = (x[:64] for x in data)
    samples = model.sample(60, random_state=0)
    np.testing.assert_array_equal(model.sample(60, random_state=0), samples)
    distances, of_unseen = (class_distances(x, clouds, labels) for x in (samples, data[0][64:]))
    assert distances.min(1).mean() < of_unseen.min(1).mean()
    assert 0.3 < distances.argmin(1).mean() < 0.7
    assert len(np.unique(samples, axis=0)) == 60
    cones = model.sample(20, like=clouds[labels == 1], random_state=0)
    assert nearest_class(cones, clouds, labels).mean() >= 0.9


def test_samples_like_one_cloud_are_its_reconstruction(model, clouds):
    pooling = copy.copy(model).set_params(n_turns=4)  # Pooled codes would decode to other shapes.
    expected = reconstruct(model, clouds[[0, 0]])
    np.testing.assert_allclose(pooling.sample(2, like=clouds[:1]), expected, atol=1e-5)


def test_the_seed_decides_the_samples_of_a_decoder_that_draws_its_points(clouds):
    class Patch(torch.nn.Linear):
        def forward(self, codes):
            return super().forward(codes)[:, None] + torch.rand(len(codes), 8, 3)

    model = small(decoder=Patch(2, 3), decoder_widths=(256, 512)).fit(clouds[:4])
    state = torch.get_rng_state()
    np.testing.assert_array_equal(*(model.sample(2, random_state=0) for _ in range(2)))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_saved_without_codes_samples_like_given_clouds():
    path = pathlib.Path(__file__).with_name("autoencoder_v2.safetensors")
    model = PointCloudAutoencoder.load(path)
    with pytest.raises(ValueError, match="give its clouds as like"):
        model.sample()
    clouds = model.inverse_transform(np.eye(model.latent_dim_))
    assert model.sample(3, like=clouds).shape == (3, *clouds.shape[1:])


def test_bad_requests_for_samples(model, clouds):
    with pytest.raises(NotFittedError):
        small().sample()
    with pytest.raises(ValueError, match=r"n_samples.*got 0"):
        model.sample(0)
    with pytest.raises(ValueError, match="like"):
        model.sample(like=clouds[:0])
