"""Register a group of specimens to a template, and find a template that favours none of them."""

import dataclasses
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from pointcloud_manifold.fisher.spacing import sample_spacing, surface_weights
from pointcloud_manifold.fisher.warp import SmoothWarp, build_warp
from pointcloud_manifold.learning.shapes.specimens import Specimen
from pointcloud_manifold.ops.neighbors.nearest import nearest_indices
from pointcloud_manifold.ops.runtime.chunks import map_chunks
from pointcloud_manifold.solvers.fitting.alignment import Poses, find_poses
from pointcloud_manifold.solvers.fitting.density import center_and_radius, squared_hellinger
from pointcloud_manifold.solvers.fitting.registration import Registration

#: The template is moved to the mean of at most this many specimens, this many times.
TEMPLATE_SPECIMENS, TEMPLATE_ROUNDS = 24, 2
#: Specimens that are fitted as one batch, between two updates of the progress bar.
_BATCH = 12
#: In bandwidths: how far a target's surface may lie from its fit and still shape the template.
_REACH = 4.0


@dataclass(frozen=True)
class Fits:
    """Specimens that were brought to the template's size and pose, and fitted."""

    poses: Poses
    targets: Tensor  #: (N, n, D) the specimens' samples in those poses
    codes: Tensor
    errors: Tensor  #: the Hellinger distance between each target and its warped template


def register(
    registration: Registration,
    samples: Tensor,
    align: bool,
    reflect: bool,
    advance: Callable[[int], object],
) -> Fits:
    """Fit the template to each of `samples`, and call `advance` with each count that is done.

    Without `align` the samples keep their orientation. All are fitted at the template's size, so
    that one bandwidth suits them, and each fit is independent of the others.
    """
    warp, parts = registration.warp, []
    for clouds in samples.split(_BATCH):
        poses = _poses(clouds, warp.template, align, reflect)
        targets = poses.apply(clouds)
        start = clouds.new_zeros((len(clouds), warp.dim))
        codes = registration.fit(targets, start, warp.bandwidth)
        errors = squared_hellinger(warp(codes), targets, warp.bandwidth).clamp(min=0).sqrt()
        parts.append((*poses, targets, codes, errors))
        advance(len(clouds))
    *fields, targets, codes, errors = map(torch.cat, zip(*parts, strict=True))
    return Fits(Poses(*fields), targets, codes, errors)


def _poses(clouds: Tensor, template: Tensor, align: bool, reflect: bool) -> Poses:
    n_clouds, _, dim = clouds.shape
    if align:
        return find_poses(clouds, template.expand(n_clouds, -1, -1), scale=True, reflect=reflect)
    (centers, radii), (goal, size) = map(center_and_radius, (clouds, template[None]))
    identities = torch.eye(dim).to(clouds).expand(n_clouds, -1, -1)
    scales, translations = (size / radii).flatten(), (goal - size / radii * centers)[:, 0]
    return Poses(identities, translations, scales)


def find_template(
    specimens: list[Specimen],
    samples: Tensor,
    fit: Callable[[SmoothWarp, Tensor, bool], Fits],
    n_functions: int | None,
    seed: int,
) -> tuple[Specimen, SmoothWarp]:
    """Return the template, and the warps of its sample. Neither depends on the specimens' order.

    A typical specimen is the first template. Each round fits it to the others, and moves it to the
    mean of the fits. ``fit(warp, samples, aligned)`` registers samples, which may be `aligned`.
    """
    distances = _distances_from_typical(samples)
    order = distances.argsort().tolist()
    first = _first_template(specimens, samples, order)
    template, warp = specimens[first], build_warp(samples[first], n_functions)
    # Evenly spaced ranks hold typical and unusual specimens in their true shares.
    count = min(len(order), TEMPLATE_SPECIMENS)
    targets = samples[[order[int((rank + 0.5) * len(order) / count)] for rank in range(count)]]
    if template.triangles is None:  # Spare points let it be sampled evenly again after each move.
        template = Specimen(template.name, template.sample(3 * samples.shape[1], seed).numpy())
    for index in range(TEMPLATE_ROUNDS):
        fits = fit(warp, targets, index > 0)
        moved, targets = _mean_points(warp, fits, torch.from_numpy(template.points)), fits.targets
        template = dataclasses.replace(template, points=moved.numpy())
        warp = build_warp(template.sample(samples.shape[1], seed), n_functions)
    if template.triangles is None:
        template = Specimen(template.name, warp.template.numpy())
    return template, warp


def _distances_from_typical(samples: Tensor) -> Tensor:
    """Rank shapes by features that ignore pose and size: their radial profile and their axes."""
    centers, radii = center_and_radius(samples)
    unit = (samples - centers) / radii
    profile = unit.norm(dim=2).quantile(torch.linspace(0.05, 0.95, 10).to(unit), dim=1).T
    axes = torch.linalg.svdvals(unit) / unit.shape[1] ** 0.5
    features = torch.cat([profile, axes], 1)
    # The last term only breaks ties, as between two specimens, whatever their order.
    return (features - features.mean(0)).norm(dim=1) + 1e-9 * features.sum(1)


def _first_template(specimens: list[Specimen], samples: Tensor, order: list[int]) -> int:
    """Return the smoothest of the more typical specimens: if possible a mesh without holes.

    The smoothest has the least area for its size, so its sample is the most closely spaced.
    """
    meshes = [index for index in order if specimens[index].triangles is not None]
    if meshes:
        topology = {index: specimens[index].euler_characteristic() for index in meshes}
        counts = Counter(topology.values())
        usual = max(counts, key=lambda value: (counts[value], value))
        order = [index for index in meshes if topology[index] == usual]
    radii = center_and_radius(samples)[1].flatten().tolist()
    return min(
        order[: 1 + len(order) // 2],
        key=lambda index: sample_spacing(samples[index]) / radii[index],
    )


def _mean_points(warp: SmoothWarp, fits: Fits, points: Tensor) -> Tensor:
    """Carry `points` of the template onto each target's surface, and return their mean places.

    A smooth warp cannot remove the fine detail of the specimen that the template came from. Every
    fit misses its target there in the same way, so projecting onto the targets does remove it.
    """
    weights = torch.stack([surface_weights(target) for target in fits.targets]).to(points)
    across = weights @ weights.mT
    across /= torch.linalg.eigvalsh(across)[..., -1, None, None]
    owners = torch.arange(len(across))[:, None]

    def average(some: Tensor) -> Tensor:
        fitted = warp.carry(fits.codes, some)
        nearest = owners, nearest_indices(fitted, fits.targets)
        gaps = fits.targets[nearest] - fitted
        # Long gaps lead to stray points or to the rims of holes, and get little weight.
        shares = (1 + gaps.square().sum(2, keepdim=True) / (_REACH * warp.bandwidth) ** 2) ** -2
        moves = (across[nearest] @ gaps[..., None])[..., 0]
        return fitted.mean(0) + (shares * moves).sum(0) / shares.sum(0)

    return map_chunks(average, points, entries_each=32 * len(across))
