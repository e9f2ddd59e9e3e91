"""Rigid and similarity alignment of clouds, from any pose.

A coarse search finds a few candidate poses. The natural gradient refines those that are about as
good as the best, and the Hellinger distance picks one of them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold._validation import as_cloud, as_tensor, check_flag, flatten_batches
from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.spacing import sample_spacing
from pointcloud_manifold.ops.runtime.chunks import chunks
from pointcloud_manifold.solvers.fitting.density import (
    DensityFit,
    center_and_radius,
    gauss_newton_factor,
)
from pointcloud_manifold.solvers.fitting.motions import free_parameters, similarity, velocity_fields
from pointcloud_manifold.solvers.fitting.pose_search import candidate_poses

#: The bandwidth of the refinement, in spacings of the sparser cloud, and the least one in radii.
_BANDWIDTH, _LEAST_BANDWIDTH = 0.45, 0.05
#: The spacing is that of at most this many points.
_SPACING_POINTS = 512
#: The refinement stops when a step promises less than this share of the cost.
_TOLERANCE = 5e-3
#: Temporary numbers for each point of a pair.
_ENTRIES_PER_POINT = 64


@dataclass(frozen=True)
class Pose:
    """The result of :func:`align`: the map ``x -> scale * x @ rotation.T + translation``.

    The attributes are tensors if the cloud was one, and else NumPy arrays.

    Attributes
    ----------
    points : shape (..., n, D)
        The cloud, moved onto the target.
    rotation : shape (..., D, D)
        Orthogonal. Its determinant is -1 if the cloud was mirrored.
    translation : shape (..., D)
    scale : shape (...)

    Examples
    --------
    >>> import numpy as np
    >>> import pointcloud_manifold as pcm
    >>> cloud = np.array([[0.0, 0.0], [3.0, 0.0], [0.0, 1.0]])
    >>> pcm.align(cloud, cloud + 5).apply([[1.0, 1.0]]).round(2).tolist()
    [[6.0, 6.0]]
    """

    points: Any
    rotation: Any
    translation: Any
    scale: Any

    def apply(self, points: Any) -> Any:
        """Move other `points` ``(..., m, D)`` as the cloud was: a mesh's vertices, or landmarks."""
        points = as_tensor(points, "points")
        points = (
            points.to(self.rotation) if torch.is_tensor(self.rotation) else points.cpu().numpy()
        )
        turned = points @ self.rotation.mT
        return self.scale[..., None, None] * turned + self.translation[..., None, :]


def align(cloud: Any, target: Any, scale: bool = False, reflect: bool = False) -> Pose:
    """Turn and move a cloud onto a target, whatever their poses.

    The pose minimizes the Hellinger distance between the two kernel densities, so the clouds need
    no corresponding points and may differ in size. They should cover the same part of a shape: a
    few stray points do no harm, but a partial scan is not found within a whole one. Of a symmetric
    shape's equally good poses, any one is returned. The search is repeatable, and has no gradient.

    Parameters
    ----------
    cloud : array-like, shape (..., n, D)
    target : array-like, shape (..., m, D)
        Clouds in two or three dimensions. Their batch axes broadcast.
    scale : bool
        Whether the cloud may also be enlarged or shrunk.
    reflect : bool
        Whether it may be mirrored.

    Returns
    -------
    Pose

    Examples
    --------
    >>> import numpy as np
    >>> import pointcloud_manifold as pcm
    >>> target = np.random.default_rng(0).exponential(size=(100, 2)) * [3, 1]
    >>> pose = pcm.align(2 * target[::-1] @ [[0, 1], [-1, 0]] + 7, target, scale=True)
    >>> round(float(pose.scale), 3), bool(np.allclose(pose.points[::-1], target, atol=0.01))
    (0.5, True)
    """
    scale, reflect = check_flag(scale, "scale"), check_flag(reflect, "reflect")
    clouds, targets = as_cloud(cloud, "cloud"), as_cloud(target, "target")
    if (dim := clouds.shape[-1]) not in (2, 3) or targets.shape[-1] != dim:
        raise ValueError(
            "cloud and target must both have two or both have three coordinates, got shapes "
            f"{tuple(clouds.shape)} and {tuple(targets.shape)}"
        )
    batch, (clouds, targets) = flatten_batches(cloud=(clouds, 2), target=(targets, 2))
    # The search is made of many small steps, which the CPU takes sooner than a GPU.
    moving, fixed = (x.detach().cpu().double() for x in (clouds, targets))
    poses = find_poses(moving, fixed, scale=scale, reflect=reflect)
    fields = poses.apply(moving), *poses
    results = [x.to(clouds).view((*batch, *x.shape[1:])) for x in fields]
    return Pose(*(x if torch.is_tensor(cloud) else x.cpu().numpy() for x in results))


class Poses(NamedTuple):
    """A batch of maps ``x -> scale * x @ rotation.T + translation``."""

    rotations: Tensor
    translations: Tensor
    scales: Tensor

    def apply(self, clouds: Tensor) -> Tensor:
        """Move `clouds` ``(B, n, D)``."""
        return self.scales[:, None, None] * clouds @ self.rotations.mT + self.translations[:, None]

    def undo(self, clouds: Tensor) -> Tensor:
        """Move them back."""
        return (clouds - self.translations[:, None]) @ self.rotations / self.scales[:, None, None]


@torch.inference_mode(False)
def find_poses(
    clouds: Tensor,
    targets: Tensor,
    *,
    scale: bool = False,
    reflect: bool = False,
    translate: bool = True,
) -> Poses:
    """Return the best poses of float64 clouds ``(B, n, D)`` on the CPU."""
    n_clouds, n_points, dim = clouds.shape
    if n_clouds == 0:
        return Poses(*(clouds.new_empty((0, *[dim] * ndim)) for ndim in (2, 1, 0)))
    clouds, centers, radii = _normalize(clouds, "cloud", translate)
    targets, goals, sizes = _normalize(targets, "target", translate)
    parts = []
    pieces = chunks(n_clouds, _ENTRIES_PER_POINT * (n_points + targets.shape[1]))
    with progress("Aligning", len(pieces)) as bar:
        for rows in bar.each(pieces):
            ratios = None if scale else (radii / sizes)[rows]
            parts.append(_unit_poses(clouds[rows], targets[rows], ratios, reflect, translate))
    rotations, shifts, ratios = map(torch.cat, zip(*parts, strict=True))
    scales = ratios * sizes / radii if scale else torch.ones_like(ratios)
    translations = goals + sizes * shifts - scales * centers @ rotations.mT
    return Poses(rotations, translations[:, 0], scales.flatten())


def _unit_poses(
    clouds: Tensor, targets: Tensor, ratios: Tensor | None, reflect: bool, translate: bool
) -> tuple[Tensor, ...]:
    """Return rotations, shifts and scales for clouds of unit radius. `ratios` fix the scales."""
    turns, moves, scales, contenders = candidate_poses(clouds, targets, reflect, translate)
    spacings = [
        max(sample_spacing(x, _SPACING_POINTS) for x in pair)
        for pair in zip(clouds, targets, strict=True)
    ]
    sigmas = (_BANDWIDTH * clouds.new_tensor(spacings)).clamp(min=_LEAST_BANDWIDTH).view(-1, 1, 1)
    if ratios is not None:
        # The sizes may differ, and the kernels must reach across the difference.
        sigmas = sigmas.maximum((ratios / scales[:, 0] - 1).abs())
        scales = ratios[:, None].expand_as(scales)
    # These lengths are in each pair's own bandwidth, so that all pairs share one kernel.
    starts = (scales * clouds[:, None] @ turns.mT + moves) / sigmas[:, None]
    targets = targets / sigmas
    owners = contenders.nonzero()[:, 0]
    *refined, values = _refine(starts[contenders], targets[owners], ratios is None, translate)
    costs = values.new_full(contenders.shape, torch.inf).masked_scatter(contenders, values)
    best = torch.arange(len(costs)), costs.argmin(1)
    rows = contenders.flatten().cumsum(0).view_as(contenders)[best] - 1
    turn, shift, growth = (x[rows] for x in refined)
    return (
        turn @ turns[best],
        growth * moves[best] @ turn.mT + sigmas * shift,
        growth * scales[best],
    )


def _normalize(clouds: Tensor, name: str, translate: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the clouds at unit radius, and their centres and radii: zero unless `translate`."""
    centers, radii = center_and_radius(clouds)
    if (radii == 0).any():
        raise ValueError(
            f"{name} has no extent at index {int(radii.argmin())}: nearly all its points coincide"
        )
    if not translate:
        centers, radii = torch.zeros_like(centers), radii.hypot(centers.norm(dim=2, keepdim=True))
    return (clouds - centers) / radii, centers, radii


def _refine(clouds: Tensor, targets: Tensor, scale: bool, translate: bool) -> tuple[Tensor, ...]:
    """Return the best small rotations, shifts and scales at unit bandwidth, and their costs."""
    n_clouds, n_points, dim = clouds.shape
    free = free_parameters(dim, translate=translate, scale=scale)

    def model(rows: Tensor, parameters: Tensor) -> tuple[Tensor, float]:
        rotations, shifts, scales = similarity(free * parameters, dim)
        return torch.baddbmm(shifts, clouds[rows], scales * rotations.mT), 0.0

    fields = velocity_fields(clouds) * free[:, None, None]
    matrices = FisherForm(n_points, dim, 1.0).fixed().gram(clouds, fields.float())
    fit = DensityFit(model, lambda rows, x: gauss_newton_factor(matrices[rows].to(x)), targets, 1.0)
    found = fit.solve(clouds.new_zeros((n_clouds, len(free))), _TOLERANCE)
    return *similarity(found.points, dim), found.values
