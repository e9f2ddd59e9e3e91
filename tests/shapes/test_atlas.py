import pathlib
import pickle

import numpy as np
import pytest
import torch
import trimesh
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import pointcloud_manifold as pcm
from pointcloud_manifold.learning import ShapeAtlas
from tests.shape_data import TRIANGLES, outline, pebble, posed, sample, surface_gap, turned_over

LENGTHS = np.array([1.25, 1.55, 1.3, 1.6, 1.45, 1.35, 1.5])
BUMPS = np.array([0.3, 0.3, 0.5, 0.5, 0.4, 0.45, 0.35])
PEBBLES = [posed(pebble(*x), seed) for seed, x in enumerate(zip(LENGTHS, BUMPS, strict=True))]
MESHES = [(vertices, TRIANGLES) for vertices in PEBBLES]
OUTLINES = [
    posed(outline(length, bump, 100 + 10 * seed), seed)
    for seed, (length, bump) in enumerate(zip(LENGTHS, BUMPS, strict=True))
]


def new_atlas(n_components=2, **options):
    return ShapeAtlas(n_components, **{"progress_bar": False, "random_state": 0} | options)


@pytest.fixture(scope="module")
def fitted():
    atlas = new_atlas(n_points=500)
    return atlas, atlas.fit_transform(MESHES)


@pytest.fixture(scope="module")
def flat():
    atlas = new_atlas()
    return atlas, atlas.fit_transform(OUTLINES)


@pytest.mark.parametrize("study", ["fitted", "flat"])
def test_two_components_recover_the_two_parameters(study, request):
    atlas, scores = request.getfixturevalue(study)
    for truth in (LENGTHS, BUMPS):
        assert LinearRegression().fit(scores, truth).score(scores, truth) > 0.95
    assert atlas.explained_variance_ratio_.sum() > 0.9
    np.testing.assert_allclose(np.cov(scores.T), np.diag(atlas.explained_variance_), atol=1e-6)


def test_the_mean_mesh_is_the_mean_pebble(fitted):
    vertices, triangles = fitted[0].mean_mesh_
    truth = pebble(LENGTHS.mean(), BUMPS.mean())
    pose = pcm.align(fitted[0].mean_, sample(truth, 1000))
    assert surface_gap(pose.apply(vertices), truth) < 0.015
    np.testing.assert_array_equal(triangles, TRIANGLES)


def test_modes_and_samples_are_meshes_without_folds(fitted):
    atlas, _ = fitted
    mean = atlas.mean_mesh_[0]
    shapes = atlas.mode(0) + atlas.mode(1) + atlas.sample(5, random_state=0)
    assert [turned_over(mean, vertices) for vertices, _ in shapes] == [0] * 11
    np.testing.assert_allclose(shapes[1][0], mean)
    np.testing.assert_allclose(atlas.inverse_transform([0, 0]), atlas.mean_)


def test_scores_are_fisher_distances_near_the_mean(fitted):
    atlas, _ = fitted
    step = np.array([0.03, -0.04])
    space = pcm.PointCloudStatisticalManifold(500, 3, atlas.space_.cloud_space.bandwidth)
    move = atlas.inverse_transform(step) - atlas.mean_
    assert float(space.metric.norm(move, atlas.mean_)) == pytest.approx(0.05, rel=0.02)
    np.testing.assert_allclose(atlas.space_.decode(atlas.mean_code_), atlas.mean_)


def test_transform_agrees_with_fit_in_any_pose(fitted):
    atlas, scores = fitted
    np.testing.assert_allclose(atlas.transform(MESHES[2:4]), scores[2:4], atol=1e-3)
    clouds = [posed(sample(PEBBLES[0], 2000), 9), atlas.inverse_transform(scores[1])]
    np.testing.assert_allclose(atlas.transform(clouds), scores[:2], atol=0.2 * scores.std())


def test_registered_points_lie_on_each_shape_and_correspond(fitted):
    atlas, _ = fitted
    assert surface_gap(atlas.register(MESHES[:1])[0], PEBBLES[0]) < 0.02
    # The mean keeps its template's vertices, and the rows of all pebbles correspond.
    found = atlas.register(MESHES[:2], atlas.mean_mesh_[0])
    assert np.linalg.norm(found - PEBBLES[:2], axis=2).mean() < 0.08  # Half a sample's spacing


def test_the_order_of_the_shapes_does_not_matter(flat):
    backwards = new_atlas().fit_transform(OUTLINES[::-1])
    np.testing.assert_allclose(backwards[::-1], flat[1], atol=1e-3 * flat[1].std())


def test_the_template_loses_the_detail_of_the_specimen_that_it_came_from():
    angles = np.linspace(0, 2 * np.pi, 300, endpoint=False)
    circle = np.stack([np.cos(angles), np.sin(angles)], 1)
    # Each has a ripple of its own, which the few smooth functions cannot follow.
    rippled = [circle * (1 + 0.03 * np.sin(k * angles))[:, None] for k in range(9, 18)]
    mean = new_atlas(align=False, n_functions=8).fit(rippled).mean_
    assert np.linalg.norm(mean - mean.mean(0), axis=1).std() < 0.5 * 0.03 / np.sqrt(2)


def test_size_is_kept_unless_asked():
    sizes = np.array([1.0, 1.3, 0.8, 1.6])
    shapes = [size * posed(outline(), seed) for seed, size in enumerate(sizes)]
    kept = new_atlas(1).fit(shapes)
    assert abs(np.corrcoef(kept.transform(shapes)[:, 0], sizes)[0, 1]) > 0.999
    np.testing.assert_allclose(kept.sizes_ / sizes, kept.sizes_[0], rtol=0.01)
    removed = new_atlas(1, scale=True).fit([*shapes, outline(1.55)])
    assert removed.explained_variance_[0] < 0.01 * kept.explained_variance_[0]


@pytest.mark.parametrize("unit", [1e-6, 1e3])
def test_units_do_not_matter(flat, unit):
    scores = new_atlas().fit_transform([unit * x for x in OUTLINES])
    np.testing.assert_allclose(pdist(scores), pdist(flat[1]), atol=0.05 * pdist(flat[1]).mean())


def test_mirror_images_are_matched_on_request():
    shapes = [*OUTLINES[:4], OUTLINES[0] * [-1, 1]]
    scores = new_atlas(reflect=True).fit_transform(shapes)
    assert np.linalg.norm(scores[0] - scores[4]) < 0.1 * pdist(scores).mean()


def test_a_shape_of_another_kind_shows_as_a_bad_fit(fitted):
    atlas, _ = fitted
    ring = trimesh.creation.torus(1.0, 0.3)
    assert -atlas.score_samples([(ring.vertices, ring.faces)])[0] > 1.5 * atlas.fit_errors_.max()


def test_a_mesh_with_holes_is_not_the_template_and_keeps_its_place(fitted):
    holed = TRIANGLES[np.arange(len(TRIANGLES)) // 16 % 20 != 3]
    meshes = [*MESHES[:4], (PEBBLES[4], holed), *MESHES[5:]]  # The most typical pebble
    atlas = new_atlas(n_points=500)
    scores = atlas.fit_transform(meshes)
    assert len(atlas.mean_mesh_[1]) == len(TRIANGLES)
    assert np.corrcoef(pdist(scores), pdist(fitted[1]))[0, 1] > 0.95


def test_flat_and_symmetric_shapes_in_space():
    angles = np.linspace(0, 2 * np.pi, 80, endpoint=False)
    radii = np.array([1.0, 1.1, 1.25, 1.3])
    circle = np.stack([np.cos(angles), np.sin(angles), 0 * angles], 1)
    atlas = new_atlas(None)
    scores = atlas.fit_transform([posed(r * circle, seed) for seed, r in enumerate(radii)])
    assert atlas.explained_variance_ratio_[0] > 0.99
    assert abs(np.corrcoef(scores[:, 0], radii)[0, 1]) > 0.999


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_coarse_outline_among_fine_ones_is_not_filled_in(shuffled):
    counts = [120, 16, 120, 120, 20, 120, 120]
    shapes = [outline(x, 0.3, n) for x, n in zip(LENGTHS, counts, strict=True)]
    atlas, rng = new_atlas(1), np.random.default_rng(0)
    scores = atlas.fit_transform([rng.permutation(x) if shuffled else x for x in shapes])
    assert abs(np.corrcoef(scores[:, 0], LENGTHS)[0, 1]) > 0.99
    assert atlas.fit_errors_.max() < 0.1


def test_rows_are_not_joined_to_a_stray_point_or_to_a_second_loop():
    def rings(length):
        return np.r_[outline(length, 0.3, 100), 0.4 * outline(length, 0.3, 40)]

    atlas = new_atlas(1, align=False).fit([rings(length) for length in LENGTHS[:3]])
    dense = outline(LENGTHS[:3].mean(), 0.3, 1000)
    truth, mean = np.r_[dense, 0.4 * dense], atlas.mean_
    assert KDTree(truth).query(mean - mean.mean(0) + rings(1.37).mean(0))[0].max() < 0.1

    shapes = [np.r_[OUTLINES[0], OUTLINES[0][:1] + 2], *OUTLINES[:4]]
    scores = new_atlas().fit_transform(shapes)
    assert np.linalg.norm(scores[0] - scores[1]) < 0.15 * pdist(scores[1:]).mean()


def test_stray_points_hardly_change_a_size():
    cloud = outline(1.5, 0.3, 200)
    strays = np.random.default_rng(0).uniform(-3.5, 3.5, (10, 2))
    sizes = new_atlas(1).fit([cloud, np.r_[cloud, strays], OUTLINES[0]]).sizes_
    of_points = np.linalg.norm(np.r_[cloud, strays].std(0)) / np.linalg.norm(cloud.std(0))
    assert abs(sizes[1] / sizes[0] - 1) < (of_points - 1) / 4


def test_a_folder_of_meshes_goes_in_whole_and_errors_name_the_file(tmp_path):
    for index, (vertices, triangles) in enumerate(MESHES[:3]):
        pcm.datasets.write_mesh(
            tmp_path / f"{index}.ply", vertices * 1000 ** (index == 1), triangles
        )
    data = pcm.datasets.load_folder(tmp_path, n_points=None, normalize=None)
    with pytest.raises(ValueError, match=r"shape 1 \(.*1\.ply\) is .* times as large"):
        new_atlas(n_points=200).fit(data)
    assert new_atlas(n_points=200, scale=True).fit(data).mean_mesh_[0].shape == PEBBLES[0].shape


def test_it_is_a_scikit_learn_transformer(flat):
    pipeline = make_pipeline(clone(flat[0]), LinearRegression()).fit(OUTLINES[:-1], LENGTHS[:-1])
    assert pipeline.predict(OUTLINES[-1:]) == pytest.approx(LENGTHS[-1], abs=0.03)
    assert list(flat[0].get_feature_names_out()) == ["shapeatlas0", "shapeatlas1"]


def test_it_works_in_inference_mode(flat):
    with torch.inference_mode():
        atlas = new_atlas()
        np.testing.assert_allclose(atlas.fit_transform(OUTLINES), flat[1], atol=1e-3)
    np.testing.assert_allclose(atlas.transform(OUTLINES[:1]), flat[1][:1], atol=1e-3)
    assert atlas.space_.encode(atlas.mean_).shape == atlas.mean_code_.shape


def test_a_saved_or_pickled_atlas_is_the_same(fitted, tmp_path):
    atlas, scores = fitted
    atlas.save(tmp_path / "atlas.safetensors")
    for copy in (
        ShapeAtlas.load(tmp_path / "atlas.safetensors"),
        pickle.loads(pickle.dumps(atlas)),
    ):
        assert copy.get_params() == atlas.get_params()
        np.testing.assert_allclose(copy.transform(MESHES[:1]), scores[:1], atol=1e-3)
        np.testing.assert_array_equal(copy.mean_mesh_[0], atlas.mean_mesh_[0])
        np.testing.assert_array_equal(copy.fit_errors_, atlas.fit_errors_)


def test_the_first_format_still_opens():
    atlas = ShapeAtlas.load(pathlib.Path(__file__).with_name("atlas_v2.safetensors"))
    scores = atlas.transform(OUTLINES)
    np.testing.assert_allclose(scores.var(0, ddof=1), atlas.explained_variance_, rtol=0.05)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        (OUTLINES[:2], "2 components need at least 3 shapes, got 2"),
        ([OUTLINES[0]] * 3, "vary in only 0 directions"),
        ([*OUTLINES[:2], PEBBLES[0]], r"shape 2 must have shape \(n, 2\) like the others"),
        ([*OUTLINES[:2], 1000 * OUTLINES[2]], "shape 2 is .* times as large"),
        ([*OUTLINES[:2], np.r_[OUTLINES[2], [[-9999, -9999]]]], "cloud 2, row 120"),
        ([*OUTLINES[:2], np.ones((9, 2))], "shape 2 cannot be sampled"),
        ([*MESHES[:2], (PEBBLES[2], TRIANGLES + 1)], "shape 2 is no mesh: .* vertex 642"),
        ("a/folder", "load_folder"),
    ],
)
def test_bad_shapes_are_named_and_the_fitted_atlas_is_kept(flat, shapes, message):
    atlas, mean = flat[0], flat[0].mean_
    with pytest.raises(ValueError, match=message):
        atlas.fit(shapes)
    np.testing.assert_array_equal(atlas.mean_, mean)
