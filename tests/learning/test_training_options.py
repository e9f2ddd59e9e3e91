import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from joblib.externals import loky
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from torch import nn

from pointcloud_manifold.distances import chamfer
from pointcloud_manifold.fisher import med_bandwidth
from pointcloud_manifold.learning import PointCloudAutoencoder
from pointcloud_manifold.nn import ARCHITECTURES, Augmentation, IsometricRegularizer, make_networks
from tests.learning.models import CLOUDS, Apply, assert_same_model, busy, own_networks, small

SPREAD = CLOUDS.reshape(-1, 3).var(axis=0).mean() ** 0.5
CENTRE = CLOUDS.mean(axis=(0, 1))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_trains_and_loads(name, tmp_path, steps):
    def check_gradients(adam):  # DDP needs one for every weight.
        assert all(weight.grad is not None for weight in adam.param_groups[0]["params"])

    steps.before[0] = check_gradients
    state = torch.get_rng_state()
    model = small(architecture=name, latent_dim=32, n_steps=2, batch_size=2, regularizer="fisher")
    codes = model.fit(CLOUDS).transform(CLOUDS[:2])
    assert torch.equal(torch.get_rng_state(), state)
    expected = make_networks(name, 32, 24, generator=torch.Generator())
    assert [repr(model.encoder_.network), repr(model.decoder_.network)] == list(map(repr, expected))
    assert model.inverse_transform(codes).shape == (2, 24, 3)
    model.save(tmp_path / "model")
    loaded = PointCloudAutoencoder.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.transform(CLOUDS[:2]), codes)
    np.testing.assert_array_equal(loaded.inverse_transform(codes), model.inverse_transform(codes))


def test_a_fully_connected_decoder_starts_as_the_datas_ellipsoid():
    model = small(architecture="dgcnn-small", n_steps=1, learning_rate=1e-12).fit(CLOUDS)
    radii = (3 * CLOUDS.reshape(-1, 3).var(axis=0, ddof=1)) ** 0.5
    on_sphere = (model.inverse_transform([1, 2]) - CENTRE) / radii
    np.testing.assert_allclose(np.linalg.norm(on_sphere, axis=1), 1, rtol=1e-5)


def test_own_modules_may_work_in_place():
    def fitted(halve):
        networks = {name: nn.Sequential(Apply(halve), x) for name, x in own_networks().items()}
        return small(**networks, regularizer="euclidean", validation_fraction=0.25).fit(CLOUDS)

    model, codes = fitted(lambda x: x.div_(2)), np.ones((1, 2), np.float32)
    assert_same_model(model, fitted(lambda x: x / 2))
    model.inverse_transform(codes)
    assert (codes == 1).all()


def test_a_clone_keeps_shared_weights_tied():
    shared = nn.Linear(2, 2)
    twin = clone(small(encoder=nn.Sequential(shared), decoder=nn.Sequential(shared)))
    assert twin.encoder[0] is twin.decoder[0] is not shared


def test_own_modules_are_copied_and_seeded():
    networks = own_networks()
    networks["encoder"].eval()
    networks["decoder"][0].requires_grad_(False)
    before = copy.deepcopy(networks)
    model = small(**networks).fit(CLOUDS)
    assert not networks["encoder"].training
    for part, network in networks.items():
        torch.testing.assert_close(network.state_dict(), before[part].state_dict(), rtol=0, atol=0)
    assert torch.equal(model.decoder_.network[0].weight, before["decoder"][0].weight)
    assert not torch.equal(model.decoder_.network[2].weight, before["decoder"][2].weight)
    assert model.encoder_.network.layers[1].num_batches_tracked == 5
    assert model.n_points_ == 10
    assert model.decoder_(model.encoder_(torch.from_numpy(CLOUDS[0]))).shape == (10, 3)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        assert_same_model(clone(model).fit(CLOUDS), model)


@pytest.mark.parametrize(
    ("name", "options", "unit"),
    [
        ("fisher", {}, None),
        ("points", {"scale_free": False}, "spread"),
        ("points", {"scale_free": False}, "bandwidth"),
        ("euclidean", {"scale_free": False}, "bandwidth"),
    ],
)
def test_the_run_is_that_of_a_plain_torch_loop(name, options, unit):
    networks = own_networks()
    del networks["encoder"].layers[1:]
    adam = {"betas": (0.8, 0.9), "weight_decay": 0.1}
    options = options | {"mixup": None}
    settings = {"regularizer": name, "regularizer_options": options}
    if unit:
        settings |= {"regularizer_weight": 0.3, "weight_unit": unit}
    model = small(**networks, **adam, **settings, batch_size=12, evenness=0, schedule="constant")
    model.set_params(precision="64-true").fit(CLOUDS)

    encoder, decoder = (network.double() for network in networks.values())
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], 2e-3, **adam)
    clouds = torch.from_numpy((CLOUDS - CENTRE) / SPREAD)
    length = med_bandwidth(clouds) if unit == "bandwidth" else 1
    kind = {"fisher": {}, "points": {"quadrature": name}, "euclidean": {"metric": name}}[name]
    regularizer = IsometricRegularizer(med_bandwidth(clouds) / length, **kind, **options)
    curves = []
    for _ in range(5):
        codes = encoder(clouds)
        error = chamfer(decoder(codes), clouds).mean()
        penalty = regularizer(lambda z: decoder(z) / length, codes)
        optimizer.zero_grad()
        (error + (0.3 * length**2 if unit else regularizer.default_weight(2)) * penalty).backward()
        optimizer.step()
        curves.append([error.item(), regularizer.distortion.item()])
    np.testing.assert_allclose(np.c_[model.loss_curve_, model.distortion_curve_], curves, rtol=1e-6)
    torch.testing.assert_close(model.decoder_.network.state_dict(), decoder.state_dict())


def test_the_regularizer_lowers_the_distortion():
    watched, regularized = (
        small(n_steps=80, regularizer="fisher", regularizer_weight=weight).fit(CLOUDS)
        for weight in (0, None)
    )
    assert regularized.distortion_curve_[-10:].mean() < 0.5 * watched.distortion_curve_[-10:].mean()


def test_units_do_not_matter_to_the_regularizer_or_the_augmentation():
    codes = [
        busy(precision="64-true", augmentation=Augmentation(scale=(0.5, 2), jitter=0.05 * unit))
        .fit(CLOUDS * unit + offset)
        .transform(CLOUDS * unit + offset)
        for unit, offset in [(1, 0), (1000, 5e4)]
    ]
    np.testing.assert_allclose(*codes, atol=1e-6)


def test_the_target_is_the_turned_cloud_without_its_noise():
    """A decoder that puts all points at one height on the up axis has the same loss at any turn."""
    given, networks = [], own_networks()
    networks["encoder"].register_forward_pre_hook(lambda x, args: given.extend(args * x.training))
    point = torch.tensor([0.0, 0, 1])
    networks["decoder"] = Apply(lambda codes: 0 * codes[:, :1, None] + point)
    settings = {"batch_size": 12, "evenness": 0, "n_steps": 1}
    noisy = small(**networks, **settings, augmentation=Augmentation(jitter=0.1)).fit(CLOUDS)
    expected = chamfer(point[None], (CLOUDS - CENTRE) / SPREAD).mean().item()
    assert noisy.loss_curve_[0] == pytest.approx(expected, rel=1e-5)
    seen = given[-1].numpy() * SPREAD
    small(**networks, **settings, augmentation=Augmentation()).fit(CLOUDS)
    assert (seen - given[-1].numpy() * SPREAD).std() == pytest.approx(0.1, rel=0.1)
    point[0] = 1  # Off that axis, the turn shows.
    turned = small(**networks, **settings, augmentation=Augmentation()).fit(CLOUDS)
    unturned = small(**networks, **settings).fit(CLOUDS)
    assert turned.loss_curve_[0] != pytest.approx(unturned.loss_curve_[0], rel=1e-3)


def test_each_epoch_has_every_cloud_once_in_a_new_order():
    seen, encoder = [], own_networks()["encoder"]
    encoder.register_forward_pre_hook(
        lambda module, inputs: seen.extend(inputs[0][:, 0, 0].tolist() * module.training)
    )
    small(encoder=encoder, n_steps=6).fit(CLOUDS)
    assert seen[:12] != seen[12:]
    assert len(set(seen[:12])) == 12
    assert sorted(seen[:12]) == sorted(seen[12:])


def test_epochs_and_a_held_out_fraction():
    model = small(n_steps=3000, n_epochs=3, validation_fraction=0.25).fit(CLOUDS)
    assert model.loss_curve_.shape == (6,)
    assert model.validation_steps_.tolist() == [2, 4, 6]
    assert model.distortion_curve_ is None


def test_the_held_out_cloud_takes_no_part_in_training():
    clouds = CLOUDS[:3]
    model = small(validation_fraction=0.3).fit(clouds)
    rest = [np.delete(clouds, row, axis=0) for row in range(3)]
    row = [med_bandwidth(others) for others in rest].index(model.bandwidth_)
    assert_same_model(small().fit(rest[row], validation_clouds=clouds[[row]]), model)


def test_validation_is_the_score_and_changes_no_weight():
    held = CLOUDS[:5, :20] * 1.1
    model = small(**own_networks(), validate_every=2).fit(CLOUDS, validation_clouds=held)
    assert model.validation_steps_.tolist() == [2, 4, 5]
    error = chamfer(model.inverse_transform(model.transform(held)), held).mean().item()
    assert model.score(held) == pytest.approx(-error)
    assert model.validation_curve_[-1] == pytest.approx(error / SPREAD**2, rel=1e-5)
    plain = small(**own_networks()).fit(CLOUDS)
    np.testing.assert_array_equal(plain.transform(held), model.transform(held))


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed", "64-true"])
def test_other_precisions_train_every_weight(precision):
    start = small(learning_rate=1e-30).fit(CLOUDS)
    settings = {"n_steps": 20, "evenness": 0}  # Its counts of neighbours jump under rounding.
    single, other = (small(**settings, precision=x).fit(CLOUDS) for x in ("32-true", precision))
    assert not np.array_equal(other.loss_curve_, single.loss_curve_)
    np.testing.assert_allclose(other.loss_curve_, single.loss_curve_, rtol=0.1)
    for before, after in zip(start.encoder_.parameters(), other.encoder_.parameters(), strict=True):
        assert after.dtype == (torch.float64 if precision == "64-true" else torch.float32)
        assert (after - before).abs().max() > 1e-5
    assert np.isfinite(busy(precision=precision, n_steps=3).fit(CLOUDS).distortion_curve_).all()


@pytest.mark.parametrize("pool", [ThreadPoolExecutor, loky.ProcessPoolExecutor])
def test_grid_search_prefers_the_trained_model(pool):
    """Here, and in one of the processes that serve n_jobs."""
    model = small(n_steps=30, augmentation=Augmentation(rotate=False, jitter=0.01))
    search = GridSearchCV(model, {"learning_rate": [1e-9, 1e-2]}, cv=2, error_score="raise")
    with pool(1) as worker:
        assert worker.submit(search.fit, CLOUDS).result().best_params_ == {"learning_rate": 1e-2}


def test_pandas_output():
    model = small().set_output(transform="pandas")
    frame = model.fit_transform(CLOUDS)
    assert list(frame) == ["pointcloudautoencoder0", "pointcloudautoencoder1"]
    assert model.inverse_transform(frame).shape == CLOUDS.shape
    assert model.score(CLOUDS) < 0


def test_presets_carry_the_papers_coefficients_over():
    preset = PointCloudAutoencoder.from_preset
    fcnet, sigma = preset("fcnet"), 0.8 * 0.0356
    assert (fcnet.latent_dim, fcnet.n_epochs, fcnet.learning_rate, fcnet.k) == (512, 500, 1e-4, 0.8)
    assert fcnet.regularizer_weight * sigma**2 == pytest.approx(8000 * sigma**4)
    assert preset("fcnet", regularizer="euclidean").regularizer_weight == 1e-4 * sigma**2
    assert preset("fcnet", regularizer="fisher").regularizer_weight is None
    with pytest.raises(ValueError, match="name must be one of 'synthetic-geodesics'"):
        preset("paper")


@pytest.mark.parametrize("name", ["synthetic-clusters", "foldingnet"])
def test_presets_train(name):
    model = PointCloudAutoencoder.from_preset(name, n_steps=2, progress_bar=False, random_state=0)
    assert model.fit(CLOUDS[:2]).distortion_curve_.shape == (2,)


@pytest.mark.parametrize(
    "name",
    [
        *("architecture", "encoder", "decoder", "augmentation", "n_epochs", "schedule", "betas"),
        *("regularizer", "regularizer_weight", "regularizer_options", "weight_unit"),
        *("weight_decay", "validation_fraction", "validate_every", "precision"),
        *("checkpoint_dir", "checkpoint_every", "accelerator", "devices", "num_nodes"),
    ],
)
def test_bad_settings(name):
    with pytest.raises(ValueError, match=rf"\b{name}\b.*got.* -2"):
        small(**{name: -2}).fit(CLOUDS)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_epochs": 2}, "n_steps or n_epochs, got both"),
        ({"architecture": "fcnet", "decoder_widths": (8,)}, "decoder_widths is for"),
        ({"regularizer_options": {"bandwidth": 1}}, "keys among.*'mixup'"),
        ({"regularizer": "points", "regularizer_options": {"scale_free": False}}, "be a number"),
        ({"validation_fraction": 0.95}, "must leave clouds"),
        ({"encoder": nn.Flatten()}, r"encoder must map.*\(2, 2\), got \(2, 72\)"),
        ({"encoder": nn.Conv1d(3, 2, 1)}, r"encoder must map.*\(2, 24, 3\).*but failed"),
        ({"decoder": nn.Linear(8, 72)}, r"decoder must map.*\(2, 2\).*but failed"),
        ({"encoder": Apply(lambda x: x[:, :1, :2].squeeze())}, r"\(1, 2\), got \(2,\)"),
        ({"decoder": nn.Identity()}, r"decoder must map.*got \(2, 2\)"),
    ],
)
def test_settings_that_do_not_go_together(settings, message):
    with pytest.raises(ValueError, match=message):
        small(**settings).fit(CLOUDS)


def test_bad_validation_clouds():
    with pytest.raises(ValueError, match="got both"):
        small(validation_fraction=0.5).fit(CLOUDS, validation_clouds=CLOUDS)
    with pytest.raises(ValueError, match="validation_clouds must have the clouds' 3 dimensions"):
        small().fit(CLOUDS, validation_clouds=CLOUDS[..., :2])
