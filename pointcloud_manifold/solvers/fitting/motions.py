"""Rotations, translations and scalings of clouds, and their velocity fields.

A small similarity has the parameters (angles, shift, logarithm of the scale), in that order.
"""

import functools
import itertools

import numpy as np
import torch
from torch import Tensor


@functools.cache
def _generators(dim: int) -> np.ndarray:
    """Return the skew matrices ``(k, D, D)`` that generate the rotations."""
    basis = np.zeros((dim * (dim - 1) // 2, dim, dim))
    for skew, (i, j) in zip(basis, itertools.combinations(range(dim), 2), strict=True):
        skew[j, i], skew[i, j] = 1, -1
    return basis


def free_parameters(
    dim: int, rotate: bool = True, translate: bool = True, scale: bool = False
) -> Tensor:
    """Return the mask of the parameters that a group of motions has."""
    return torch.tensor(
        [rotate] * (dim * (dim - 1) // 2) + [translate] * dim + [scale], device="cpu"
    )


def velocity_fields(clouds: Tensor) -> Tensor:
    """Return how each parameter moves the points of `clouds`, as fields ``(..., k, n, D)``."""
    dim, clouds = clouds.shape[-1], clouds[..., None, :, :]
    shifts = torch.eye(dim).to(clouds)[:, None].expand(*clouds.shape[:-3], -1, *clouds.shape[-2:])
    return torch.cat([clouds @ clouds.new_tensor(_generators(dim)).mT, shifts, clouds], -3)


def similarity(parameters: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return rotations ``(..., D, D)``, shifts ``(..., 1, D)`` and scales ``(..., 1, 1)``."""
    skews, identity = parameters.new_tensor(_generators(dim)), torch.eye(dim).to(parameters)
    angles, shifts, logarithms = parameters.split([len(skews), dim, 1], -1)
    half = torch.tensordot(angles / 2, skews, 1)
    rotations = torch.linalg.solve(identity - half, identity + half)  # Cayley's transform
    return rotations, shifts[..., None, :], logarithms[..., None].exp()


def best_rotations(covariances: Tensor) -> Tensor:
    """Return the rotations R that maximize ``trace(R' C)``, by Kabsch's method."""
    left, _, right = torch.linalg.svd(covariances)
    left[..., -1] *= torch.linalg.det(left @ right).sign()[..., None]
    return left @ right
