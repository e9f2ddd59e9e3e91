"""A global search for poses: a few steps of ICP from rotations all over the group.

The first round tries every start on a small sample. The second takes the best distinct results
further, on a larger one. Distances count mainly across the target's surface, as in point-to-plane
ICP, which converges in a few steps where point-to-point ICP creeps.
"""

import functools

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor

from pointcloud_manifold.fisher.spacing import random_subset, surface_weights
from pointcloud_manifold.ops.neighbors.nearest import nearest_indices
from pointcloud_manifold.solvers.fitting.motions import free_parameters, similarity, velocity_fields

#: For each round: the cloud's points that take part, the steps, and the poses that go on.
_ROUNDS = (32, 4, 8), (128, 4, 4)
#: The target's points that take part.
_TARGET_POINTS = 512
#: In radii: pairs that are further apart than this get little weight.
_REACH = 0.25
#: A pose contends if its cost on a small sample is within this factor of the best.
_CONTENDING = 1.6
#: Rotation matrices that are closer than this in the Frobenius norm (20 degrees) are one pose.
_SAME_POSE = 0.5


def candidate_poses(
    clouds: Tensor, targets: Tensor, reflect: bool, translate: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return rotations ``(B, k, D, D)``, shifts and scales for clouds of unit radius, best first.

    The fourth result marks the contenders ``(B, k)``: distinct poses nearly as good as the best.
    """
    n_clouds, _, dim = clouds.shape
    targets = random_subset(targets, _TARGET_POINTS)
    weights = torch.stack([surface_weights(target) for target in targets])
    rotations = torch.from_numpy(_starts(dim, reflect)).expand(n_clouds, -1, -1, -1)
    shifts = clouds.new_zeros((*rotations.shape[:2], 1, dim))
    scales = torch.ones_like(shifts[..., :1])
    for index, (n_moving, n_steps, n_kept) in enumerate(_ROUNDS):
        moving = random_subset(clouds, n_moving)[:, None]
        # Poses that are still far from an optimum would only shrink the cloud.
        free = free_parameters(dim, translate=translate, scale=index > 0)
        for _ in range(n_steps):
            moved = moving @ (scales * rotations.mT) + shifts
            step, costs = _icp_step(moved.float(), targets.float(), weights, free)
            turn, shift, growth = similarity(step.to(clouds), dim)
            rotations, shifts = turn @ rotations, growth * shifts @ turn.mT + shift
            scales = (growth * scales).clamp(0.7, 1.4)
        costs = costs / scales[..., 0, 0] ** 2
        best = _best_distinct(rotations, costs, n_kept * (1 + reflect))
        rotations, shifts, scales = (
            x.take_along_dim(best[..., None, None], 1) for x in (rotations, shifts, scales)
        )
    costs = costs.gather(1, best)
    return rotations, shifts, scales, (costs <= _CONTENDING * costs[:, :1]) & ~_is_repeat(rotations)


def _icp_step(
    moved: Tensor, targets: Tensor, weights: Tensor, free: Tensor
) -> tuple[Tensor, Tensor]:
    """Return a Gauss-Newton step and a cost for each pose of the clouds ``(B, k, n, D)``.

    The cost is the robust one of Geman and McClure, minimized by reweighting.
    """
    nearest = nearest_indices(moved.flatten(1, 2), targets).view(moved.shape[:3])
    pairs = torch.arange(len(targets))[:, None, None], nearest
    gaps = (targets[pairs] - moved)[:, :, None]
    rows = (
        torch.cat([velocity_fields(moved) * free[:, None, None], gaps], 2).transpose(2, 3)
        @ weights[pairs]
    )
    closeness = 1 / (1 + rows[..., -1, :].square().sum(3) / _REACH**2)
    rows = (closeness[..., None, None] * rows).transpose(2, 3).flatten(3)
    products = rows @ rows.mT
    # The damping serves parameters that are not free, and the turns of a symmetric shape.
    matrices = products[..., :-1, :-1] + 1e-3 * moved.shape[2] * torch.eye(len(free)).to(rows)
    return torch.linalg.solve(matrices, products[..., :-1, -1]), 1 - closeness.mean(2)


@functools.cache
def _starts(dim: int, reflect: bool) -> np.ndarray:
    """Return the symmetries of the icosahedron, or of the regular polygon with 24 sides."""
    rotations = Rotation.create_group("I" if dim == 3 else "C24").as_matrix()[:, :dim, :dim]
    return np.concatenate([rotations, rotations * [-1, 1, 1][:dim]]) if reflect else rotations


def _is_repeat(rotations: Tensor) -> Tensor:
    """Mark the rotations ``(B, k, D, D)`` that are near an earlier one."""
    flat = rotations.flatten(2)
    return (torch.cdist(flat, flat) < _SAME_POSE).tril(-1).any(2)


def _best_distinct(rotations: Tensor, costs: Tensor, count: int) -> Tensor:
    """Return the indices ``(B, count)`` of the cheapest poses; repeats of others come last."""
    order = costs.argsort(dim=1, stable=True)
    repeats = _is_repeat(rotations.take_along_dim(order[..., None, None], 1))
    return order.gather(1, repeats.argsort(dim=1, stable=True)[:, :count])
