import pathlib
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from pointcloud_manifold.datasets import CloudSet, make_part_set
from pointcloud_manifold.distances import chamfer, earth_movers, pairwise_sliced_wasserstein
from pointcloud_manifold.learning import PointCloudAutoencoder, WassersteinEmbedding, surface_noise
from pointcloud_manifold.nn import Augmentation, ContrastiveLoss
from tests.learning.models import (
    CLOUDS,
    LABELS,
    Encoder,
    assert_same_model,
    busy_embedding,
    embedding,
    interrupt,
)

load = WassersteinEmbedding.load


@pytest.fixture(scope="module")
def model():
    return busy_embedding().fit(CLOUDS, LABELS)


@pytest.mark.parametrize(
    "settings", [{}, {"ground_dim": 4}, {"metric": "l2"}, {"metric": "cosine"}], ids=str
)
def test_without_a_head_the_features_have_the_distance_of_the_codes(settings):
    model = embedding(**settings, n_steps=2, projection_head=False).fit(CLOUDS)
    np.testing.assert_array_equal(model.project(CLOUDS), model.encode(CLOUDS))
    codes, features = torch.tensor(model.encode(CLOUDS)), model.transform(CLOUDS)
    if model.metric == "sw2":
        atoms = codes.view(12, -1, model.ground_dim)
        expected = pairwise_sliced_wasserstein(atoms, directions=model.directions_) ** 2
    elif model.metric == "l2":
        expected = (codes[:, None] - codes).square().mean(2)
    else:
        expected = 1 - torch.cosine_similarity(codes[:, None], codes, dim=2)
    np.testing.assert_allclose(((features[:, None] - features) ** 2).sum(2), expected, atol=1e-12)
    assert len(model.get_feature_names_out()) == features.shape[1]
    np.testing.assert_allclose(model.transform(CLOUDS[3, ::-1]), features[3], atol=1e-6)
    assert model.transform(CLOUDS[:0]).shape == (0, features.shape[1])


def test_the_loss_sees_the_heads_outputs_and_the_user_the_codes():
    model = embedding(metric="l2", batch_size=12, augmentation=Augmentation(rotate=False))
    model.fit(CLOUDS, validation_clouds=CLOUDS)
    np.testing.assert_array_equal(model.transform(CLOUDS), model.encode(CLOUDS))
    assert len(model.get_feature_names_out()) == 8
    projected = torch.tensor(model.project(CLOUDS))
    expected = ContrastiveLoss("l2")(projected, projected).item()
    assert model.validation_curve_[-1] == pytest.approx(expected, rel=1e-3)


def test_a_warm_start_keeps_the_head_or_adds_one():
    model = embedding(projection_head=False, warm_start=True).fit(CLOUDS)
    before = model.set_params(projection_head=True).fit(CLOUDS).head_.output.weight
    model.set_params(learning_rate=1e-12, random_state=1).fit(CLOUDS)
    torch.testing.assert_close(model.head_.output.weight, before)
    assert model.set_params(projection_head=False).fit(CLOUDS).head_ is None


@pytest.mark.parametrize("supervised", [False, True])
def test_training_lowers_the_held_out_loss_and_serves_an_svm(supervised):
    data = make_part_set(48, sizes=(48, 0, 32), random_state=0)
    train, test = data["train"], data["test"]
    model = embedding(n_steps=40, batch_size=12, supervised=supervised, validate_every=2)
    pipeline = make_pipeline(clone(model), LinearSVC(C=10, dual=False))
    held = {"validation_clouds": test, "validation_labels": test.labels}
    pipeline.fit(train, train.labels, **{f"wassersteinembedding__{k}": x for k, x in held.items()})
    assert pipeline[0].validation_curve_[-1] < 0.8 * pipeline[0].validation_curve_[0]
    assert pipeline.score(test, test.labels) > 0.7


def test_labels_count_only_if_supervised_and_stay_with_their_clouds():
    assert_same_model(embedding().fit(CLOUDS, LABELS), embedding().fit(CLOUDS))
    names, still = np.array(list("abc"))[LABELS], Augmentation(rotate=False)
    model = embedding(supervised=True, augmentation=still, validation_fraction=0.5, batch_size=6)
    # The clouds of a class are equal and the classes are far apart, so only a cloud with another's
    # label could make a loss exceed that of choosing among all 11 other views at random.
    model.set_params(temperature=1e-4, learning_rate=1e-12).fit(CLOUDS[LABELS], names)
    assert max(*model.loss_curve_, *model.validation_curve_) < np.log(11)
    model.fit(CLOUDS[LABELS], np.sort(names))
    assert min(*model.loss_curve_, *model.validation_curve_) > np.log(11)


@pytest.mark.parametrize(
    ("settings", "views"),
    [
        ({}, {"stretch": (0.55, 1.45), "n_points": 8}),
        ({"architecture": "foldingnet"}, {"stretch": (0.55, 1.45)}),
        ({"reconstruction_weight": 0.5}, {}),
    ],
    ids=str,
)
def test_the_default_views_follow_the_networks_and_the_units(settings, views):
    clouds = CLOUDS - CLOUDS.mean(1, keepdims=True)
    clouds /= np.linalg.norm(clouds, axis=2).max(1)[:, None, None]
    model = embedding(**settings, n_steps=2, precision="64-true")
    found = model.fit(1e-4 * clouds).encode(1e-4 * clouds)
    model.set_params(augmentation=Augmentation(rotate=False, jitter=0.01, **views))
    np.testing.assert_allclose(found, model.fit(clouds).encode(clouds), atol=1e-6)


def test_the_loss_weighs_contrast_and_chamfer():
    still = Augmentation(rotate=False)
    settings = {"n_steps": 1, "batch_size": 12, "learning_rate": 1e-12, "augmentation": still}
    settings["projection_head"] = False
    model = busy_embedding(
        **settings, metric="l2", validation_fraction=0, architecture="foldingnet"
    )
    codes = torch.tensor(model.fit(CLOUDS, LABELS).encode(CLOUDS))
    radius = np.linalg.norm(CLOUDS - CLOUDS.mean(1, keepdims=True), axis=2).max(1).mean()
    error = chamfer(model.decode(codes), CLOUDS).mean() / radius**2
    contrast = ContrastiveLoss("l2")(codes, codes, torch.tensor(LABELS))
    assert model.chamfer_curve_[0] == pytest.approx(error)
    assert model.loss_curve_[0] == pytest.approx(0.2 * contrast + 0.8 * error)


def test_critical_points_alone_give_the_code(model):
    counts = model.critical_points(CLOUDS)
    assert (counts.sum(1) == model.latent_dim).all()
    for cloud, critical in zip(CLOUDS, counts > 0, strict=True):
        np.testing.assert_allclose(model.encode(cloud[critical]), model.encode(cloud))


def test_the_three_interpolations(model):
    a, b = model.encode(CLOUDS[:2])
    times = np.linspace(0, 1, 5)
    np.testing.assert_allclose(model.interpolate(a, b, times), np.linspace(a, b, 5))
    shuffled = b.reshape(-1, 2)[::-1].ravel()
    path = model.interpolate(a, [b, shuffled], times, "barycentric")
    np.testing.assert_array_equal(path[:, [0, -1]], [[a, b], [a, shuffled]])
    atoms = path.reshape(2, 5, -1, 2)
    whole = earth_movers(atoms[0, 0], atoms[0, -1]).item()
    for end, share in [(0, times), (-1, 1 - times)]:
        np.testing.assert_allclose(earth_movers(atoms, atoms[0, end]), [share * whole] * 2)
    found = model.interpolate(a, b, times, "fisher")
    np.testing.assert_allclose(found, model.latent_space_.metric.geodesic(a, end_point=b)(times))
    np.testing.assert_allclose(found[[0, -1]], [a, b])


def test_surface_noise_estimates_the_noise_of_a_plane():
    rng = np.random.default_rng(0)
    plane = np.c_[rng.random((1000, 2)), rng.normal(size=1000)] * [[[1, 1, 0]], [[1, 1, 1e-3]]]
    turn = np.linalg.qr(rng.normal(size=(3, 3)))[0]
    np.testing.assert_allclose(surface_noise(plane @ turn + 50), [0, 1e-3], rtol=0.06, atol=1e-12)
    for k in (3, 1001):
        with pytest.raises(ValueError, match="k must be"):
            surface_noise(plane, k)


def test_a_saved_model_is_whole(model, tmp_path):
    for each in (model, embedding(metric="cosine").fit(CLOUDS).set_params(metric="sw2")):
        each.save(tmp_path / "model")
        for loaded in (load(tmp_path / "model"), pickle.loads(pickle.dumps(each))):
            assert repr(loaded.get_params()) == repr(each.get_params())
            assert_same_model(loaded, each)
    with pytest.raises(ValueError, match="holds a saved WassersteinEmbedding"):
        PointCloudAutoencoder.load(tmp_path / "model")


def test_an_own_encoder(tmp_path):
    model = embedding(latent_dim=2, encoder=Encoder()).fit(CLOUDS)
    model.save(tmp_path / "model")
    assert_same_model(load(tmp_path / "model", encoder=Encoder()), model)
    with pytest.raises(ValueError, match="must have a method point_features"):
        model.critical_points(CLOUDS)
    with pytest.raises(NotFittedError, match="no decoder"):
        model.decode([0, 0])


def test_an_own_decoder_may_work_in_place():
    layers = [torch.nn.Linear(8, 30), torch.nn.Unflatten(1, (10, 3))]
    decoders = (torch.nn.Sequential(torch.nn.ReLU(inplace), *layers) for inplace in (True, False))
    assert_same_model(*(busy_embedding(decoder=x).fit(CLOUDS, LABELS) for x in decoders))


def test_no_held_out_cloud_is_scored_alone():
    """Among B clouds with equal codes, the loss is log(2B - 1)."""
    model = embedding(batch_size=2, augmentation=Augmentation(rotate=False))
    model.fit(CLOUDS, validation_clouds=CLOUDS[[0, 0, 0]])
    np.testing.assert_allclose(model.validation_curve_, np.log(5), rtol=1e-4)


def test_cross_validation_keeps_the_up_axis_of_a_set():
    data, folds = CloudSet(CLOUDS, up_axis=1), [(np.arange(8), np.arange(8, 12))]
    pipeline = make_pipeline(embedding(), LinearSVC())
    result = cross_validate(pipeline, data, LABELS, cv=folds, return_estimator=True)
    assert_same_model(result["estimator"][0][0], embedding().fit(data[:8]))


@pytest.mark.parametrize("version", [1, 2])
def test_files_of_every_format_version_open(version):
    """These files are never written again: a new version of the format gets its own."""
    model = load(pathlib.Path(__file__).with_name(f"embedding_v{version}.safetensors"))
    np.testing.assert_allclose(
        model.transform(np.eye(3))[:3], [-0.630419, -0.761104, -0.130684], atol=1e-5
    )
    np.testing.assert_allclose(
        model.decode([1, 2, 3, 4])[0], [1.189603, -0.597171, 1.913911], atol=1e-5
    )
    assert (model.head_, model.projection_head) == (None, False)
    assert (model.supervised, model.validation_steps_.tolist()) == (True, [2, 4, 6])


def test_a_stopped_run_ends_where_an_unbroken_one_does(model, tmp_path, steps):
    steps.before[4] = interrupt
    with pytest.raises(KeyboardInterrupt):
        busy_embedding(checkpoint_dir=tmp_path).fit(CLOUDS, LABELS)
    with pytest.raises(ValueError, match="another run: y is"):
        busy_embedding(checkpoint_dir=tmp_path).fit(CLOUDS, np.roll(LABELS, 1))
    assert_same_model(busy_embedding(checkpoint_dir=tmp_path).fit(CLOUDS, LABELS), model)
    assert steps.count == 4 + 3


def test_mixed_precision_and_no_draw_from_torchs_own_generator():
    before = torch.get_rng_state()
    found = busy_embedding(precision="bf16-mixed", n_steps=1).fit(CLOUDS, LABELS)
    expected = busy_embedding(precision="32-true", n_steps=1).fit(CLOUDS, LABELS)
    np.testing.assert_allclose(found.loss_curve_, expected.loss_curve_, rtol=0.1)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("settings", "data", "message"),
    [
        ({"ground_dim": 3}, [CLOUDS], "latent_dim must be a multiple of ground_dim=3"),
        ({"supervised": True}, [CLOUDS], "y must be labels.*got None"),
        ({"supervised": True}, [CLOUDS, LABELS[1:]], r"y must have shape \(12,\)"),
        ({"supervised": True}, [CLOUDS, 0 * LABELS], "2 classes or more"),
        ({"projection_head": "no"}, [CLOUDS], "projection_head must be"),
        ({"batch_size": 1}, [CLOUDS], "at least 2"),
        ({"validation_fraction": 0.05}, [CLOUDS], "hold out at least 2 clouds"),
        ({"reconstruction_weight": 2}, [CLOUDS], "reconstruction_weight must be at most 1"),
        ({"decoder": torch.nn.Identity()}, [CLOUDS], "reconstruction_weight must be positive"),
        ({"architecture": "pointnet"}, [CLOUDS], "architecture must be one of 'mlp'"),
        ({}, [0 * CLOUDS], "clouds must have distinct points"),
    ],
)
def test_bad_input(settings, data, message):
    model = embedding(**settings)
    with pytest.raises(ValueError, match=message):
        model.fit(*data)
    with pytest.raises(NotFittedError):
        model.transform(CLOUDS)
