"""Minimize paths on one time grid, and estimate the error that this grid leaves."""

import dataclasses
import math
from typing import NamedTuple, cast

import torch
from torch import Tensor

from pointcloud_manifold.solvers.boundary_value.energy import KinkedEnergy, PathEnergy
from pointcloud_manifold.solvers.boundary_value.geodesic import SUBDIVISIONS
from pointcloud_manifold.solvers.lbfgs import Limits, Minimum
from pointcloud_manifold.solvers.paths import measure, resample, resample_cubic
from pointcloud_manifold.solvers.protocol import Metric, PullbackMetric, is_deep, is_kinked

#: The share of its energy by which a path on the first grid may miss its minimum.
_FIRST_STALL = 1e-2
#: A path crosses sharp kinks if its segments' errors are this unevenly spread (2-norm over 1-norm).
_SHARP = 0.6
#: Halving the steps divides the error by four on a smooth path and by two at a kink. This figure
#: tells the two apart.
_SMOOTH_FALL = 2.8
#: A grid with less than this error follows its path so well that a spline can refine it.
_RESOLVED = 5e-3
#: In many dimensions, a search on up to this many segments converges only the path's length.
_COARSE = 16
#: Among many kinks, a search ends when this many iterations in a row gained little.
_KINKED_WINDOW = 3
#: On the first grid, that is `rtol` of the energy, and on later ones at most this share of `rtol`.
_GAIN = 0.25
#: The more dimensions, the longer the tail of small gains, which are cheapest on a coarse grid. So
#: a grid with fewer segments than this times the root of the dimension takes a smaller share.
_PATIENT_SEGMENTS, _PATIENT_DIMENSIONS = 2, 128
#: A search in many dimensions measures this many secants, each across at most this many segments.
_SECANTS, _MAX_SPAN = 16, 4


class Level(NamedTuple):
    """The paths on one time grid."""

    nodes: Tensor
    parts: Tensor  #: the lengths of their finely measured pieces
    length: Tensor
    error: Tensor  #: an estimate of the relative error that this grid leaves in their lengths
    sharp: Tensor  #: whether they were seen to cross sharp kinks
    converged: Tensor
    iterations: Tensor
    inverses: Tensor  #: the matrices of the preconditioner


def relax(
    metric: Metric, paths: Tensor, rtol: float, max_iterations: int, coarser: Level | None = None
) -> Level:
    """Minimize on one time grid, from `paths` that refine those of the `coarser` level."""
    spent = paths.new_zeros(len(paths), dtype=torch.long) if coarser is None else coarser.iterations
    sharp = torch.zeros_like(spent, dtype=torch.bool) if coarser is None else coarser.sharp
    descend = _descend_over_kinks if is_kinked(metric) else _descend
    minimum, inverses = descend(metric, paths, rtol, max_iterations - spent, coarser)
    nodes = minimum.points
    parts, uncut = (measure(metric, nodes, pieces) for pieces in (SUBDIVISIONS, 1))
    length = parts.sum(1)

    # The error estimate is the largest of three. Many small errors of segments leave a share of
    # their sum in the finely measured length. A few large ones leave more. And the root of the
    # energy exceeds the length if the speed is still uneven.
    errors = parts.unflatten(1, (-1, SUBDIVISIONS)).sum(2) - uncut
    total, spread = errors.abs().sum(1), errors.norm(dim=1)
    excess = minimum.values.sqrt() - uncut.sum(1)
    error = torch.stack([_share(metric, paths) * total, spread / 1.2, excess]).amax(0) / length
    error = torch.where(length == 0, 0.0, error.nan_to_num(math.inf, math.inf))
    if coarser is not None:  # On the first grid, the errors are always unevenly spread.
        uneven = (spread > _SHARP * total) & (spread > rtol * length / 20)
        if is_deep(metric, paths.shape[2]):  # There a smooth path often turns quickly at one end.
            uneven &= error > coarser.error / _SMOOTH_FALL
        sharp = sharp | uneven

    # A grid that misjudges lengths may have made a path longer. Then the old one is kept.
    suspect = (error > rtol) & (length > (0 if coarser is None else coarser.parts.sum(1)))
    if len(rows := suspect.nonzero()[:, 0]):
        old = measure(metric, paths[rows], SUBDIVISIONS)
        worse = old.sum(1) < length[rows] - total[rows].nan_to_num(0.0, 0.0) / SUBDIVISIONS
        nodes[rows] = paths[rows].where(worse[:, None, None], nodes[rows])
        parts[rows] = old.where(worse[:, None], parts[rows])

    # Among many kinks, what a secant cuts off the path falls little faster than its step. So the
    # pieces still miss about a quarter of what they added (Richardson's extrapolation).
    missed = errors.sum(1).nan_to_num(0.0, 0.0, 0.0) / SUBDIVISIONS * is_kinked(metric)
    length, iterations = parts.sum(1) + missed, spent + minimum.evaluations
    return Level(nodes, parts, length, error, sharp, minimum.converged, iterations, inverses)


def _share(metric: Metric, paths: Tensor) -> float:
    """Return how much of the segments' summed errors a finer grid could take off the length."""
    if not is_kinked(metric):
        return 1 / 6
    # With enough dimensions, a path can straighten all that its secants cut off.
    return 1 + 1 / SUBDIVISIONS if is_deep(metric, paths.shape[2]) else 1 / 3


def _descend(
    metric: Metric, paths: Tensor, rtol: float, budget: Tensor, coarser: Level | None
) -> tuple[Minimum, Tensor]:
    """Return the minimum of paths with few kinks or none, and the preconditioner's matrices."""
    sharp, stall = torch.zeros_like(budget).bool(), paths.new_full((len(paths),), _FIRST_STALL)
    if coarser is not None:  # There is no use in converging further than the grid can resolve.
        sharp, stall = coarser.sharp, stall.minimum(coarser.error / 4)
    # The more dimensions, the longer the tail of small gains. Over sharp kinks, gains come in
    # bursts with pauses between them.
    tail, inverses = min(4, max(1, paths.shape[2] / 3)), None
    patience = torch.where(sharp, 10, round(2 * tail))
    limits = Limits(rtol**2 / 8, stall.clamp(min=rtol) / tail, patience, budget)
    if is_deep(metric, paths.shape[2]):
        # A tight tolerance also fixes the path's direction, but in many dimensions that takes most
        # of the time. So it is left to `ends`, for the calls that need it. All further steps
        # together gain about `dim / 4` times as much as the next one. That does not hold for a
        # path that bends enough to need a finer grid.
        if paths.shape[1] - 1 <= _COARSE:
            limits.tolerance = min(125 * rtol**2, rtol / min(20, max(4, paths.shape[2] / 4)))
        if coarser is not None:
            resolved = ((coarser.error < _RESOLVED) & ~sharp)[:, None, None]
            paths = resample_cubic(coarser.nodes, paths.shape[1] - 1).where(resolved, paths)
            inverses = coarser.inverses
    problem = PathEnergy(metric, paths, inverses, spaced=coarser is not None)
    return problem.minimize(limits, test_saddles=coarser is None), problem.inverses


def _descend_over_kinks(
    metric: Metric, paths: Tensor, rtol: float, budget: Tensor, coarser: Level | None
) -> tuple[Minimum, Tensor]:
    """Do the same for paths that cross kinks all along. Those leave no symmetry, and no saddle.

    After its first large gains, a search only moves nodes to where their secants cut the most off
    the kinks, which shortens no path. So it ends early, and starts again with the nodes elsewhere.
    """
    n_segments, inverses = paths.shape[1] - 1, None if coarser is None else coarser.inverses
    grids, span, spent = [n_segments], 1, torch.zeros_like(budget)
    if coarser is not None and is_deep(metric, paths.shape[2]):
        # Finer grids only straighten the decoded path, which takes few evaluations of the metric.
        span = min(n_segments // _SECANTS, _MAX_SPAN)
        if span == 1:
            grids.insert(0, 3 * n_segments // 4)
    rough = cast(PullbackMetric, metric).spanning(span)
    patient = _PATIENT_SEGMENTS * math.sqrt(min(paths.shape[2], _PATIENT_DIMENSIONS))
    # A tolerance below the default also needs the long tail of small gains on the finer grids.
    patience, window = (10, None) if rtol < metric.rtol and span > 1 else (2, _KINKED_WINDOW)
    for grid in grids:
        problem = KinkedEnergy(rough, resample(paths, grid), inverses, coarser is not None)
        stall = rtol * (1 if coarser is None else _GAIN * min(1, grid / patient) / span)
        found = problem.minimize(Limits(stall / 20, stall, patience, budget - spent, window))
        paths, inverses, spent = found.points, problem.inverses, spent + found.evaluations
    return dataclasses.replace(found, evaluations=spent), problem.inverses
