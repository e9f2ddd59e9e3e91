"""Random walks whose steps have a given length."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold.solvers.gaussian import DampedGaussian
from pointcloud_manifold.solvers.protocol import Metric, solving
from pointcloud_manifold.solvers.result import ConvergenceError

#: Gives the squared lengths ``(B,)`` of the straight steps from starts to ends ``(B, dim)``.
Measure = Callable[[Metric, Tensor, Tensor], Tensor]

#: A step's length is matched to this relative error.
_RTOL = 0.01
#: Directions tried for one step, and lengths tried in one direction.
_MAX_DRAWS, _MAX_TRIALS = 20, 48
#: The most that one trial rescales a step, and that all trials together enlarge it.
_MAX_FACTOR, _MAX_GROWTH = 16.0, 4096.0


@solving
def metric_walk(
    metric: Metric,
    gaussian: DampedGaussian,
    measure: Measure,
    starts: Tensor,
    n_steps: int,
    step_size: float,
    generator: np.random.Generator,
) -> Tensor:
    """Return walks ``(B, n_steps + 1, dim)`` along directions drawn from `gaussian`.

    A direction in which no step has the length `step_size`, as at the edge of the metric's domain,
    is drawn again. If none serves, the `ConvergenceError` carries the walks up to that step.
    """
    walks = starts[:, None].repeat(1, n_steps + 1, 1)
    for step in range(n_steps):
        rows = torch.arange(len(starts), device=starts.device)
        for _ in range(_MAX_DRAWS):
            if len(rows) == 0:
                break
            points = walks[rows, step]
            try:
                vectors = gaussian.draw(metric, points, 1, generator)
            except ConvergenceError as error:
                raise ConvergenceError(str(error), walks[:, : step + 1]) from None
            # The floor bounds the first trial where the metric all but vanishes.
            least = gaussian.floor * (gaussian.ceiling or 0.0) * vectors.square().sum(2)
            squares = metric.gram(points, vectors)[:, 0].maximum(least)
            moves = step_size * vectors[:, 0] / squares.where(squares > 0, 1.0).sqrt()
            walks[rows, step + 1], found = _match_length(metric, measure, points, moves, step_size)
            rows = rows[~found]
        if len(rows):
            raise ConvergenceError(
                f"step {step + 1} of walk {int(rows[0])} reached the length {step_size:g} in none "
                f"of {_MAX_DRAWS} directions: the metric vanishes or is not finite around it",
                walks[:, : step + 1],
            )
    return walks


def euclidean_walk(starts: Tensor, lengths: Tensor, generator: np.random.Generator) -> Tensor:
    """Return walks ``(B, T + 1, dim)`` whose steps have the Euclidean `lengths` ``(B, T)``."""
    moves = starts.new_tensor(generator.standard_normal((*lengths.shape, starts.shape[1])))
    moves = moves * (lengths / moves.norm(dim=2))[..., None]
    return torch.cat([starts[:, None], moves], 1).cumsum(1)


def measure_segments(metric: Metric, starts: Tensor, ends: Tensor) -> Tensor:
    """Measure each step as a path of one segment."""
    return metric.segments(torch.stack([starts, ends], 1))[:, 0]


def measure_suitably(metric: Metric, starts: Tensor, ends: Tensor) -> Tensor:
    """Do the same, with the variant of `metric` that suits each step inside its domain."""
    squares = measure_segments(metric, starts, ends)
    if len(inside := squares.isfinite().nonzero()[:, 0]):
        for mask, variant in metric.suited_to(starts[inside], ends[inside]):
            if variant is not metric and len(rows := inside[mask]):
                squares[rows] = measure_segments(variant, starts[rows], ends[rows])
    return squares


def _match_length(
    metric: Metric, measure: Measure, points: Tensor, moves: Tensor, length: float
) -> tuple[Tensor, Tensor]:
    """Rescale `moves` to `length`. Return their ends, and which of them have that length.

    Scales and misfits are logarithms, so that a length that grows as any power is found at once.
    """
    ends, found = points.clone(), points.new_zeros(len(points), dtype=torch.bool)
    rows, scale = torch.arange(len(points), device=points.device), points.new_zeros(len(points))
    # The scale and misfit of the last trial that was too short, and of the last that was too long.
    low = points.new_full((len(points), 2), -math.inf)
    high, reach = -low, math.log(_MAX_FACTOR)
    for trial in range(_MAX_TRIALS):
        ends[rows] = points[rows] + scale.exp()[:, None] * moves[rows]
        squares = measure(metric, points[rows], ends[rows])
        misfit = squares.clamp(min=0).log() / 2 - math.log(length)
        found[rows] = misfit.abs() <= math.log1p(_RTOL)
        short, latest = (misfit < 0)[:, None], torch.stack([scale, misfit], 1)
        low, high = latest.where(short, low), high.where(short, latest)
        width = high - low
        share = (-low[:, 1] / width[:, 1]).where(width[:, 1].isfinite() & (trial % 2 == 1), 0.5)
        unbracketed = scale - misfit.nan_to_num(reach).clamp(-reach, reach)
        scale = (low[:, 0] + share * width[:, 0]).where(width[:, 0].isfinite(), unbracketed)
        left = ~found[rows] & (scale <= math.log(_MAX_GROWTH))
        rows, scale, low, high = (x[left] for x in (rows, scale, low, high))
        if len(rows) == 0:
            break
    return ends, found
