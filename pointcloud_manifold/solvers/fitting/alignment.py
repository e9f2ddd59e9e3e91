"""Rigid and similarity alignment of clouds, from any pose.

A coarse search finds a few candidate poses. The natural gradient refines those that are about as
good as the best, and the Hellinger distance picks one of them.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold._validation import as_cloud, as_tensor, check_flag, flatten_batches
from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.spacing import sample_spacing
from pointcloud_manifold.ops.runtime.chunks import chunks
from pointcloud_manifold.solvers.fitting.density import (
    DensityFit,
    center_and_radius,
    squared_hellinger,
)
from pointcloud_manifold.solvers.fitting.motions import free_parameters, similarity, velocity_fields
from pointcloud_manifold.solvers.fitting.pose_search import candidate_poses, is_repeat

#: The bandwidth of the refinement, in spacings of the sparser cloud, and the least one in radii.
_BANDWIDTH, _LEAST_BANDWIDTH = 0.6, 0.05
#: A candidate is refined if its squared Hellinger distance is at most this many times the best.
_RIVALRY = 1.5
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
    poses = find_poses(moving, fixed, scale=scale, reflect=reflect).best()
    fields = poses.apply(moving), poses.rotations, poses.translations, poses.scales
    results = [x.to(clouds).view((*batch, *x.shape[1:])) for x in fields]
    return Pose(*(x if torch.is_tensor(cloud) else x.cpu().numpy() for x in results))


class Candidates(NamedTuple):
    """Poses that are locally best for a batch of clouds: one or more for each, in their order."""

    owners: Tensor  #: (K,) the cloud that each pose is for
    rotations: Tensor
    translations: Tensor
    scales: Tensor
    costs: Tensor

    def apply(self, clouds: Tensor) -> Tensor:
        """Return each pose's cloud ``(K, n, D)``, moved."""
        turned = clouds[self.owners] @ self.rotations.mT
        return self.scales[:, None, None] * turned + self.translations[:, None]

    def best_rows(self) -> Tensor:
        """Return the row of each cloud's cheapest pose."""
        order = self.costs.argsort(stable=True)
        order = order[self.owners[order].argsort(stable=True)]
        return order[self.owners.diff(prepend=self.owners.new_tensor([-1])) > 0]

    def best(self) -> "Candidates":
        """Keep each cloud's cheapest pose."""
        rows = self.best_rows()
        return Candidates(*(field[rows] for field in self))


@torch.inference_mode(False)
def find_poses(
    clouds: Tensor,
    targets: Tensor,
    *,
    scale: bool = False,
    reflect: bool = False,
    translate: bool = True,
) -> Candidates:
    """Return the best poses of float64 clouds ``(B, n, D)`` on the CPU, and their close rivals."""
    n_clouds, n_points, dim = clouds.shape
    if n_clouds == 0:
        return Candidates(
            torch.arange(0), *(clouds.new_empty((0, *[dim] * x)) for x in (2, 1, 0, 0))
        )
    clouds, centers, radii = _normalize(clouds, "cloud", translate)
    targets, goals, sizes = _normalize(targets, "target", translate)
    parts = []
    for rows in chunks(n_clouds, _ENTRIES_PER_POINT * (n_points + targets.shape[1])):
        ratios = None if scale else (radii / sizes)[rows]
        owners, *found = _unit_poses(clouds[rows], targets[rows], ratios, reflect, translate)
        parts.append((owners + rows.start, *found))
    owners, rotations, shifts, ratios, costs = map(torch.cat, zip(*parts, strict=True))
    scales = ratios * (sizes / radii)[owners] if scale else torch.ones_like(ratios)
    translations = goals[owners] + sizes[owners] * shifts - scales * centers[owners] @ rotations.mT
    return Candidates(owners, rotations, translations[:, 0], scales.flatten(), costs)


def _unit_poses(
    clouds: Tensor, targets: Tensor, ratios: Tensor | None, reflect: bool, translate: bool
) -> tuple[Tensor, ...]:
    """Return the fields of `Candidates` for clouds of unit radius. `ratios` fix their scales."""
    turns, moves, scales = candidate_poses(clouds, targets, reflect, translate)
    spacings = [max(map(sample_spacing, pair)) for pair in zip(clouds, targets, strict=True)]
    sigmas = (_BANDWIDTH * clouds.new_tensor(spacings)).clamp(min=_LEAST_BANDWIDTH).view(-1, 1, 1)
    if (
        ratios is not None
    ):  # The sizes may differ, and the kernels must reach across the difference.
        sigmas = sigmas.maximum((ratios / scales[:, 0] - 1).abs())
        scales = ratios[:, None].expand_as(scales)
    # These lengths are in each pair's own bandwidth, so that all pairs share one kernel.
    starts = (scales * clouds[:, None] @ turns.mT + moves) / sigmas[:, None]
    targets = targets / sigmas
    costs = torch.stack([squared_hellinger(x, targets, 1.0) for x in starts.unbind(1)], 1)
    costs[is_repeat(turns)] = torch.inf
    owners, _ = rivals = (costs <= _RIVALRY * costs.amin(1, keepdim=True)).nonzero(as_tuple=True)
    turn, shift, growth, costs = _refine(starts[rivals], targets[owners], ratios is None, translate)
    shifts = growth * moves[rivals] @ turn.mT + sigmas[owners] * shift
    return owners, turn @ turns[rivals], shifts, growth * scales[rivals], costs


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
    fit = DensityFit(model, lambda rows, _: matrices[rows], targets, 1.0)
    found = fit.solve(clouds.new_zeros((n_clouds, len(free))))
    return *similarity(found.points, dim), found.values
