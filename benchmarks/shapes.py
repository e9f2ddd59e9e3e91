"""Shape studies on real meshes: alignment against Open3D, and fits and atlases against pycpd.

    python benchmarks/shapes.py FOLDER [alignment] [fitting] [sizes] [geometry] [atlas] [models]

FOLDER holds `teeth/`, the ten meshes of Auto3DGM's example, and `hippocampi/`, the 73 of
Deformetrica's, named `s<subject>_m<month>.vtk`. Lengths are in RMS radii.
"""

import functools
import pathlib
import sys

import numpy as np
import trimesh
from common import run_sections, seconds_and_mib, timed
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation
from sklearn.decomposition import PCA
from sklearn.metrics import roc_auc_score

import pointcloud_manifold as pcm

FOLDER = pathlib.Path(sys.argv.pop(1))


@functools.cache
def load(name):
    return [pcm.datasets.read_mesh(path) for path in sorted((FOLDER / name).iterdir())]


def sample(mesh, n_points, rng=0, even=False):
    return pcm.datasets.sample_mesh(*mesh, n_points, even=even, random_state=rng)


def at_unit_size(mesh):
    points = sample(mesh, 5000)
    return (mesh[0] - points.mean(0)) / points.var(0).sum() ** 0.5, mesh[1]


def surface_error(a, b):
    """The mean distance between two meshes, from 2,000 points of each to 100,000 of the other."""
    a, b = sample(a, 100_000), sample(b, 100_000)
    return np.mean([KDTree(x).query(y[:2000])[0].mean() for x, y in ((a, b), (b, a))])


def turned_over(mesh, vertices):
    before, after = (trimesh.triangles.cross(x[mesh[1]]) for x in (mesh[0], vertices))
    return int(((before * after).sum(1) < 0).sum())


def thickness(cloud):
    """The RMS distance of each point's 12 neighbours from their plane."""
    near = cloud[KDTree(cloud).query(cloud, 12)[1]]
    return np.sqrt(np.mean(np.linalg.svdvals(near - near.mean(1, keepdims=True))[:, 2] ** 2) / 12)


def by_open3d(cloud, target, voxel=0.1):
    """The global registration of Open3D's tutorial: FPFH features, RANSAC, then ICP."""
    import open3d as o3d

    reg, near = o3d.pipelines.registration, o3d.geometry.KDTreeSearchParamHybrid
    clouds = [
        o3d.geometry.PointCloud(o3d.utility.Vector3dVector(x - x.mean(0))) for x in (cloud, target)
    ]
    thinned = [x.voxel_down_sample(voxel) for x in clouds]
    for x in [*thinned, clouds[1]]:
        x.estimate_normals(near(2 * voxel, 30))
        x.orient_normals_towards_camera_location()  # FPFH needs both to face the same way.
    features = [reg.compute_fpfh_feature(x, near(5 * voxel, 100)) for x in thinned]
    checks = [
        reg.CorrespondenceCheckerBasedOnEdgeLength(0.9),
        reg.CorrespondenceCheckerBasedOnDistance(1.5 * voxel),
    ]
    estimate, stop = (
        reg.TransformationEstimationPointToPoint(),
        reg.RANSACConvergenceCriteria(100_000, 0.999),
    )
    coarse = reg.registration_ransac_based_on_feature_matching(
        *thinned, *features, True, 1.5 * voxel, estimate, 3, checks, stop
    )
    plane = reg.TransformationEstimationPointToPlane()
    return (
        reg.registration_icp(*clouds, voxel, coarse.transformation, plane)
        .transformation[:3, :3]
        .copy()
    )


def by_pycpd(template, target):
    """pycpd's deformable registration with its defaults. Returns the warp, as a function."""
    import pycpd

    fit = pycpd.DeformableRegistration(X=target, Y=template)
    fit.register()
    return lambda x: x + np.exp(-np.square(x[:, None] - template).sum(2) / 2 / fit.beta**2) @ fit.W


def alignment():
    rng, cases = np.random.default_rng(1), []
    for trial in range(200):
        meshes = load("hippocampi" if trial % 2 else "teeth")
        mesh, turn = at_unit_size(meshes[rng.integers(len(meshes))]), Rotation.random(rng=rng)
        a, b = (
            sample(mesh, n, rng) + rng.normal(0, 0.01, (n, 3)) for n in rng.integers(1000, 2000, 2)
        )
        cases.append((turn.apply(a) + rng.normal(size=3), b, turn))
    for name, method in {
        "align": lambda a, b: pcm.align(a, b).rotation,
        "Open3D": by_open3d,
    }.items():
        method(*cases[0][:2])
        times, found = zip(
            *(timed(functools.partial(method, a, b)) for a, b, _ in cases), strict=True
        )
        errors = [
            (Rotation.from_matrix(x) * case[2]).magnitude()
            for x, case in zip(found, cases, strict=True)
        ]
        right = np.mean(np.degrees(errors) < 3)
        print(f"{name}: {1e3 * np.mean(times):.0f} ms a pair, {right:.1%} within 3 degrees")


def aligned_pair(name, i, j, n_points=1000):
    """Two meshes, the second turned onto the first, and a sample of each."""
    first, second = (at_unit_size(load(name)[k]) for k in (i, j))
    a, b = (sample(x, n_points, even=True) for x in (first, second))
    pose = pcm.align(b, a, reflect=name == "teeth")
    return first, (pose.apply(second[0]), second[1]), a, pose.points


def fitting():
    pairs = [("teeth", i, (i + 3) % 10) for i in range(10)]
    pairs += [("hippocampi", i, (i + 31) % 73) for i in range(3, 73, 14)]
    rng, rows = np.random.default_rng(0), []
    for pair in pairs:
        first, second, a, b = aligned_pair(*pair)
        pcm.DeformationSpace(a).encode(b)
        build, space = timed(functools.partial(pcm.DeformationSpace, a))
        (cold, _), (warm, code) = (timed(functools.partial(space.encode, b)) for _ in range(2))
        strays = space.encode(np.r_[b, rng.uniform(-2, 2, (50, 3))])
        theirs, warp = timed(functools.partial(by_pycpd, a, b))
        fits = space.warp(code, first[0]), space.warp(strays, first[0]), warp(first[0])
        errors = [surface_error((x, first[1]), second) for x in fits]
        rows.append([warm, build + cold, theirs, *errors, *(turned_over(first, x) for x in fits)])
    for name, part in {"teeth": rows[:10], "hippocampi": rows[10:]}.items():
        warm, cold, theirs, error, with_strays, their_error = np.mean(part, 0)[:6]
        print(
            f"{name}: {1e3 * warm:.0f} ms, {theirs / warm:.0f}x pycpd; "
            f"{theirs / cold:.0f}x with a new space. "
            f"Error {error:.4f}, {with_strays:.4f} with 5% strays; pycpd {their_error:.4f}. "
            f"Triangles turned over: {np.sum(part, 0)[6:].astype(int)}"
        )


def sizes():
    for n_points in (1000, 10_000, 100_000):
        _, _, a, b = aligned_pair("teeth", 0, 3, n_points)
        pcm.DeformationSpace(a[:1000]).encode(b[:1000])
        seconds, mib = seconds_and_mib(lambda a=a, b=b: pcm.DeformationSpace(a).encode(b))
        print(f"{n_points:,} points: {seconds:.2f} s, {mib:.0f} MiB")


def geometry():
    study = pcm.learning.ShapeAtlas(reflect=True, scale=True, random_state=0)
    scores, space = study.fit_transform(load("teeth")), study.space_
    metric, mean, mesh = space.metric, study.mean_code_, study.mean_mesh_
    codes = mean + scores @ study.components_
    mode = 2 * study.explained_variance_[0] ** 0.5 * study.components_[0]
    metric.dist(mean, mean + 0.01 * mode)
    jobs = {
        "geodesic's midpoint": lambda: metric.geodesic(codes[0], codes[9])(0.5)[0],
        "exp by two deviations": lambda: metric.exp(mode, mean),
        "walk of 100 steps": lambda: metric.random_walk(mean, 100, 0.1, random_state=0)[-1],
        "mean of four": lambda: metric.frechet_mean(codes[:4]),
    }
    ends = np.mean([thickness(x) for x in space.decode(codes[[0, 9]])])
    for name, job in jobs.items():
        seconds, code = timed(job)
        print(
            f"{name}: {seconds:.1f} s, {thickness(space.decode(code)) / ends:.2f} times as thick, "
            f"{turned_over(mesh, space.warp(code, mesh[0]))} triangles turned over"
        )


def posed_hippocampi(seed):
    """Clouds of 600 to 3,000 points in random poses, and their subjects."""
    rng = np.random.default_rng(seed)
    clouds = [sample(mesh, rng.integers(600, 3000), rng) for mesh in load("hippocampi")]
    subjects = [path.name[:3] for path in sorted((FOLDER / "hippocampi").iterdir())]
    posed = [Rotation.random(rng=rng).apply(x) + rng.normal(0, 50, 3) for x in clouds]
    return posed, np.unique(subjects, return_inverse=True)[1]


def same_subject_auc(features, subjects):
    return roc_auc_score(pdist(subjects[:, None]) == 0, -pdist(features.reshape(len(subjects), -1)))


def atlas():
    for seed in range(3):
        clouds, subjects = posed_hippocampi(seed)
        study = pcm.learning.ShapeAtlas(random_state=seed, progress_bar=False)
        seconds, scores = timed(functools.partial(study.fit_transform, clouds))
        every, ten = (same_subject_auc(x, subjects) for x in (scores, scores[:, :10]))
        print(f"Atlas of 73: {seconds:.1f} s, AUC {every:.3f}; {ten:.3f} from ten components")
    change = pdist(study.fit_transform(clouds[::-1])[::-1]) / pdist(scores) - 1
    print(f"Reversing the input changes distances by at most {np.abs(change).max():.2%}")
    pairs = [aligned_pair("hippocampi", 0, j)[2:] for j in range(5, 73, 7)]
    print(f"pycpd, ten fits: {timed(lambda: [by_pycpd(*x) for x in pairs])[0]:.1f} s")

    # Let the corresponding points slide along each fitted surface, in a smooth way of its own.
    rng, mean, fits = np.random.default_rng(0), study.mean_, study.inverse_transform(scores)
    radius, slid = study.sizes_.mean(), []
    for fit in fits:
        waves = np.sin(mean @ rng.normal(0, 1.5 / radius, (3, 8)) + rng.uniform(0, 7, 8))
        moved, dense = (
            fit + waves @ rng.normal(0, 0.03 * radius, (8, 3)),
            pcm.datasets.resample(fit, 20_000),
        )
        slid.append(dense[KDTree(dense).query(moved)[1]])
    for name, points in {"as fitted": fits, "sliding": np.array(slid)}.items():
        gram = pcm.fisher.gram_matrix(
            points - mean, mean, study.space_.cloud_space.bandwidth
        ).numpy()
        values, axes = np.linalg.eigh(gram)
        fisher, plain = (
            same_subject_auc(x, subjects) for x in (axes * values.clip(0) ** 0.5, points)
        )
        print(
            f"Correspondences {name}: AUC {fisher:.3f} under the Fisher metric, {plain:.3f} plain"
        )


def models(n_modes=10):
    """Compare with a point distribution model on pycpd's correspondences, on held-out subjects."""
    clouds, subjects = posed_hippocampi(0)
    train, test = (
        [x for x, s in zip(clouds, subjects, strict=True) if (s % 3 == 0) == held]
        for held in (False, True)
    )
    study = pcm.learning.ShapeAtlas(n_modes, random_state=0, progress_bar=False).fit(train)
    center, radius = study.mean_.mean(0), study.sizes_.mean()
    template = (study.mean_ - center) / radius
    aligned = [
        [pcm.align(pcm.datasets.resample(x, 1000, 0) / radius, template).points for x in part]
        for part in (train, test)
    ]
    points = [np.array([by_pycpd(template, x)(template).ravel() for x in part]) for part in aligned]
    pca, noise = PCA(n_modes).fit(points[0]), np.random.default_rng(0).normal(size=(20, n_modes))

    def ours(scores):
        return (study.inverse_transform(scores) - center) / radius

    def theirs(scores):
        return pca.inverse_transform(scores).reshape(len(scores), -1, 3)

    def gap(a, b):
        return (
            float(
                pcm.distances.nearest_distances(a, b).mean()
                + pcm.distances.nearest_distances(b, a).mean()
            )
            / 2
        )

    for name, model, decode, scores in [
        ("ShapeAtlas", study, ours, study.transform(test)),
        ("pycpd and PCA", pca, theirs, pca.transform(points[1])),
    ]:
        fits = zip(decode(scores), aligned[1], strict=True)
        general = np.mean([gap(pcm.align(x, y).points, y) for x, y in fits])
        samples = decode(noise * model.explained_variance_**0.5)
        specific = np.mean([min(gap(x, y) for y in aligned[0]) for x in samples])
        print(
            f"{name}: {n_modes} modes hold {model.explained_variance_ratio_.sum():.0%}; "
            f"generalization {general:.4f}, specificity {specific:.4f}"
        )


if __name__ == "__main__":
    run_sections(alignment, fitting, sizes, geometry, atlas, models)
