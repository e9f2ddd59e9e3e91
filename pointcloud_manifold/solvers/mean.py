"""The Frechet mean, solved together with its paths to all points."""

import torch
from torch import Tensor

from pointcloud_manifold.solvers.boundary_value.energy import StarEnergy
from pointcloud_manifold.solvers.boundary_value.geodesic import SUBDIVISIONS
from pointcloud_manifold.solvers.boundary_value.secant import (
    SECOND_SEGMENTS,
    SecantSolver,
    first_paths,
    segment_limit,
)
from pointcloud_manifold.solvers.lbfgs import Limits, minimize
from pointcloud_manifold.solvers.paths import measure, respace, within_rounding
from pointcloud_manifold.solvers.protocol import Metric, solving
from pointcloud_manifold.solvers.result import ConvergenceError

#: Rounds of matching and averaging for the first guess.
_AVERAGING_ROUNDS = 10
#: The mean holds when a finer grid moves it by this many `rtol` of the points' spread.
_HOLDS = 10


def _matched(metric: Metric, centre: Tensor, points: Tensor) -> Tensor:
    """Return the pairs ``(N, 2, dim)`` of the centre and each point, in the centre's order."""
    centres = centre.expand_as(points)
    own, theirs = metric.match(centres, points)
    return torch.stack([centres, points.gather(1, theirs).gather(1, own.argsort(1))], 1)


@solving
def frechet_mean(metric: Metric, points: Tensor, weights: Tensor, solver: SecantSolver) -> Tensor:
    """Return the point that minimizes the weighted squared distances to `points` ``(N, dim)``.

    The `weights` are positive and sum to one. The tolerance and limits are those of `solver`.
    """
    centre = heaviest = points[weights.argmax()]
    for _ in range(_AVERAGING_ROUNDS):
        before, centre = (
            centre,
            centre + weights @ (_matched(metric, centre, points)[:, 1] - centre),
        )
        if torch.equal(before, centre):
            break
    if not metric.segments(centre.expand(1, 2, -1)).isfinite():  # The domain is not convex.
        centre = heaviest
    pairs = _matched(metric, centre, points)
    if within_rounding(metric, pairs[:, 0], pairs.diff(dim=1)[:, 0]).all():
        return centre
    # One variant must serve all paths: that of most of them.
    variant = max(metric.suited_to(*pairs.unbind(1)), key=lambda pair: int(pair[0].sum()))[1]
    rtol, budget = solver.rtol or variant.rtol, solver.max_iterations

    def relax(paths: Tensor, stall: float) -> Tensor:
        nonlocal budget
        problem = StarEnergy(variant, paths, weights)
        limits = Limits(rtol**2 / 8, *(paths.new_tensor([x]) for x in (stall, 3, budget)))
        minimum = minimize(problem, problem.start, limits)
        budget -= int(minimum.evaluations)
        nodes = problem.nodes(minimum.points)
        if not minimum.converged:
            cause = "still falling at max_iterations" if budget <= 0 else "NaN or infinite"
            raise ConvergenceError(
                f"the mean did not converge: its energy was {cause}", nodes[0, 0]
            )
        return nodes

    # The rows and routes that suited the first guess may not suit the mean: choose them again.
    paths = relax(first_paths(variant, pairs), 10 * rtol)
    paths = relax(first_paths(variant, _matched(metric, paths[0, 0], points)), 10 * rtol)
    most = segment_limit(solver, points.numel())
    settled = False
    while (n_segments := max(SECOND_SEGMENTS, 2 * paths.shape[1] - 2)) <= most:
        coarse, parts = paths, measure(variant, paths, SUBDIVISIONS)
        allowed = _HOLDS * rtol * (n_segments / (paths.shape[1] - 1) - 1)
        paths = relax(respace(paths, parts, n_segments), 3 * rtol)
        move = variant.gram(paths[:1, 0], (paths[0, 0] - coarse[0, 0])[None, None])
        if move <= allowed**2 * (weights @ parts.sum(1).square()):
            return paths[0, 0]
        errors = parts.unflatten(1, (-1, SUBDIVISIONS)).sum(2) - measure(variant, coarse, 1)
        if not settled and weights @ errors.abs().sum(1) <= rtol * (weights @ parts.sum(1)):
            # The coarser grid was fine enough, so the mean is merely slow: settle it where that
            # is cheap, or it would move on with every finer grid.
            paths, settled = relax(coarse, (_HOLDS * rtol) ** 2 / 10), True
    raise ConvergenceError(
        "the mean did not converge: it was still moving at max_segments", paths[0, 0]
    )
