"""Random walks whose steps have a given length."""

import math

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.solvers.gaussian import DampedGaussian, white_noise
from pointcloud_manifold.solvers.linear import eigenvalue_bound
from pointcloud_manifold.solvers.protocol import Metric, solving
from pointcloud_manifold.solvers.result import ConvergenceError

#: The relative error allowed in a step's length.
_RTOL = 0.01
#: How many directions are tried for one step, and how many lengths in one direction.
_MAX_DRAWS, _MAX_TRIALS = 20, 48
#: The largest factor by which one trial rescales a step, and by which all together enlarge it.
_MAX_FACTOR, _MAX_GROWTH = 16.0, 4096.0


@solving
def metric_walk(
    metric: Metric,
    gaussian: DampedGaussian,
    starts: Tensor,
    n_steps: int,
    step_size: float,
    generator: np.random.Generator,
) -> Tensor:
    """Return walks ``(B, n_steps + 1, dim)`` along directions drawn from `gaussian`.

    If no step in some direction has the length `step_size`, as at the edge of the metric's domain,
    the direction is drawn again. A `ConvergenceError` carries the walks up to the failed step.
    """
    walks = starts[:, None].repeat(1, n_steps + 1, 1)
    with progress("Walking", n_steps) as bar:
        for step in bar.each(range(n_steps if len(starts) else 0)):
            walks[:, step + 1] = _step(metric, gaussian, walks[:, : step + 1], step_size, generator)
    return walks


def _step(
    metric: Metric,
    gaussian: DampedGaussian,
    walks: Tensor,
    length: float,
    generator: np.random.Generator,
) -> Tensor:
    """Return the next points of `walks`, a step of this `length` away."""
    # This lower bound on the eigenvalues keeps the first trial finite where the metric vanishes.
    floor = gaussian.min_damping * (eigenvalue_bound(metric) or 0.0)
    points = walks[:, -1]
    ends, rows = points.clone(), torch.arange(len(points), device=points.device)
    for _ in range(_MAX_DRAWS):
        try:
            vectors = gaussian.draw(metric, points[rows], 1, generator)
        except ConvergenceError as error:
            raise ConvergenceError(str(error), walks) from None
        squares = metric.gram(points[rows], vectors)[:, 0].maximum(floor * vectors.square().sum(2))
        moves = length * vectors[:, 0] / squares.where(squares > 0, 1.0).sqrt()
        ends[rows], found = _rescale_to_length(metric, points[rows], moves, length)
        if len(rows := rows[~found]) == 0:
            return ends
    raise ConvergenceError(
        f"step {walks.shape[1]} of walk {int(rows[0])} reached the length {length:g} in none of "
        f"{_MAX_DRAWS} directions: the metric vanishes or is not finite around it",
        walks,
    )


def euclidean_walk(starts: Tensor, lengths: Tensor, generator: np.random.Generator) -> Tensor:
    """Return walks ``(B, T + 1, dim)`` whose steps have the Euclidean `lengths` ``(B, T)``."""
    moves = white_noise(generator, (*lengths.shape, starts.shape[1]), starts)
    moves = moves * (lengths / moves.norm(dim=2))[..., None]
    return torch.cat([starts[:, None], moves], 1).cumsum(1)


def _squared_lengths(metric: Metric, starts: Tensor, ends: Tensor) -> Tensor:
    """Return the squared lengths ``(B,)`` of straight steps; infinite outside the domain."""
    steps = torch.stack([starts, ends], 1)
    squares = metric.segments(steps)[:, 0]
    if not eigenvalue_bound(metric):
        # Through a decoder a step can be lost in rounding. Another variant then measures it.
        inside = squares.isfinite()
        for mask, variant in metric.suited_to(starts, ends.where(inside[:, None], starts)):
            if variant is not metric and len(rows := (mask & inside).nonzero()[:, 0]):
                squares[rows] = variant.segments(steps[rows])[:, 0]
    return squares


def _rescale_to_length(
    metric: Metric, points: Tensor, moves: Tensor, length: float
) -> tuple[Tensor, Tensor]:
    """Rescale `moves` to `length`. Return their ends, and which of them reached that length.

    The factor is first bracketed, then found by secant and bisection steps in turn. Factors and
    errors are logarithms, so that the secant is exact if the length grows as a power of the factor.
    """
    ends, found = points.clone(), points.new_zeros(len(points), dtype=torch.bool)
    rows, scale = torch.arange(len(points), device=points.device), points.new_zeros(len(points))
    # The scale and error of the last trial that was too short, and of the last that was too long.
    low = points.new_full((len(points), 2), -math.inf)
    high, max_change = -low, math.log(_MAX_FACTOR)
    for trial in range(_MAX_TRIALS):
        ends[rows] = points[rows] + scale.exp()[:, None] * moves[rows]
        squares = _squared_lengths(metric, points[rows], ends[rows])
        error = squares.clamp(min=0).log() / 2 - math.log(length)
        found[rows] = error.abs() <= math.log1p(_RTOL)
        short, latest = (error < 0)[:, None], torch.stack([scale, error], 1)
        low, high = latest.where(short, low), high.where(short, latest)
        width = high - low
        share = (-low[:, 1] / width[:, 1]).where(width[:, 1].isfinite() & (trial % 2 == 1), 0.5)
        unbracketed = scale - error.nan_to_num(max_change).clamp(-max_change, max_change)
        scale = (low[:, 0] + share * width[:, 0]).where(width[:, 0].isfinite(), unbracketed)
        unfinished = (~found[rows] & (scale <= math.log(_MAX_GROWTH))).nonzero()[:, 0]
        rows, scale, low, high = (x[unfinished] for x in (rows, scale, low, high))
        if len(rows) == 0:
            break
    return ends, found
