"""The directions along which clouds are sliced."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pointcloud_manifold._validation import (
    MAX_AMBIENT_DIM,
    RandomState,
    as_generator,
    check_count,
)
from pointcloud_manifold.ops.runtime.inputs import as_input, constant_on, is_readable
from pointcloud_manifold.ops.runtime.operators import torch_op

MAX_PROJECTIONS = 10**6


def slicing_directions(n_projections: int, dim: int, random_state: RandomState = 0) -> Tensor:
    """Return unit vectors that are each uniform on the sphere, and spread out among themselves.

    In the plane they are evenly spaced over half a turn, from a random angle. In other dimensions
    they come in random orthonormal frames. Averages over them are unbiased, as over independent
    directions.

    Parameters
    ----------
    n_projections : int
        At most a million.
    dim : int
        At most 64.
    random_state : int, numpy.random.Generator, numpy.random.RandomState or None, default=0

    Returns
    -------
    Tensor of float64, shape (n_projections, dim)

    Examples
    --------
    Whole frames weigh every axis alike:

    >>> from pointcloud_manifold.distances import slicing_directions
    >>> directions = slicing_directions(6, 3)
    >>> directions.square().mean(0).round(decimals=6).tolist()
    [0.333333, 0.333333, 0.333333]
    """
    count, dim = check_projections(n_projections), check_count(dim, "dim", maximum=MAX_AMBIENT_DIM)
    rng = as_generator(random_state)
    if dim == 2:
        angles = np.pi * (np.arange(count) / count + 2 * rng.random())
        return torch.from_numpy(np.column_stack([np.cos(angles), np.sin(angles)]))
    frames, triangles = np.linalg.qr(rng.standard_normal((-(-count // dim), dim, dim)))
    # The frames are uniform only once the signs that QR chose are undone.
    frames *= np.copysign(1, triangles.diagonal(0, 1, 2))[:, None]
    return torch.from_numpy(frames.reshape(-1, dim)[:count])


def check_projections(n_projections: int) -> int:
    """Return `n_projections` as an int within its limit."""
    return check_count(n_projections, "n_projections", maximum=MAX_PROJECTIONS)


def directions_for(
    clouds: Tensor, n_projections: int, given: Tensor | ArrayLike | None, random_state: RandomState
) -> Tensor:
    """Return the `given` directions as unit vectors, or else new ones, typed like `clouds`."""
    clouds, dim = clouds.detach(), clouds.shape[-1]
    if given is None:
        # A compiled graph can hold a seed. A generator draws anew in each call, outside of it.
        if isinstance(random_state, int):
            return _from_seed(clouds, check_projections(n_projections), random_state)
        given = slicing_directions(n_projections, dim, random_state)
    directions = as_input(given, "directions")
    if directions.shape[1:] != (dim,) or len(directions) == 0:
        raise ValueError(
            f"directions must have shape (n_projections, {dim}), one in each row and at least "
            f"one, got {tuple(directions.shape)}"
        )
    return _normalized(clouds, directions)


@torch_op(lambda clouds, count, seed: clouds.new_empty(count, clouds.shape[-1]))
def _from_seed(clouds: Tensor, count: int, seed: int) -> Tensor:
    directions = slicing_directions(count, clouds.shape[-1], seed)
    return constant_on(directions.to(clouds.dtype), clouds.device)


@torch_op(lambda clouds, directions: clouds.new_empty(directions.shape))
def _normalized(clouds: Tensor, directions: Tensor) -> Tensor:
    directions = directions.to(torch.promote_types(directions.dtype, clouds.dtype))
    lengths = torch.linalg.vector_norm(directions, dim=1, keepdim=True)
    if is_readable(lengths) and not lengths.all():
        raise ValueError(f"directions must not be zero, got zero in row {int(lengths.argmin())}")
    return constant_on((directions / lengths).to(clouds.dtype), clouds.device)
