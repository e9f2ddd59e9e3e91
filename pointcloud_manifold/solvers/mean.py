"""The Frechet mean, solved together with its paths to all points.

The paths form a star around the mean, and L-BFGS moves its centre and all its nodes at once. That
is done on a coarse time grid first. What follows depends on the space:

- In a latent space the grid is refined until the centre stays put.
- Between clouds, a move of the centre can change which rows are paired, and with them the paths.
  So the logarithms are solved afresh, and the star is relaxed from them, until their mean vanishes.

With a `GridSolver` logarithms are cheap, so the mean simply follows theirs.
"""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from pointcloud_manifold._progress import Bar, progress
from pointcloud_manifold.solvers.boundary_value import graph
from pointcloud_manifold.solvers.boundary_value.ends import polish, velocity
from pointcloud_manifold.solvers.boundary_value.energy import StarEnergy
from pointcloud_manifold.solvers.boundary_value.geodesic import SUBDIVISIONS
from pointcloud_manifold.solvers.boundary_value.secant import (
    SECOND_SEGMENTS,
    SecantSolver,
    first_paths,
    segment_limit,
)
from pointcloud_manifold.solvers.grid.queries import join
from pointcloud_manifold.solvers.grid.solver import GridSolver
from pointcloud_manifold.solvers.lbfgs import Limits
from pointcloud_manifold.solvers.paths import (
    even_times,
    measure,
    resample,
    respace,
    within_rounding,
)
from pointcloud_manifold.solvers.protocol import Metric, PullbackMetric, SmoothMetric, solving
from pointcloud_manifold.solvers.result import ConvergenceError

#: The most times in a row that the centre is moved and its rows are paired again.
_PAIRING_ROUNDS = 10
#: Pairings are not settling if one changes no fewer coordinates than the one before, and at least
#: this share and this number of them. Fewer changes often end by chance.
_MANY_SHARE, _MANY_CHANGES = 0.1, 64
#: The most times that the logarithms of clouds are solved.
_LOG_ROUNDS = 6
#: The progress bar expects the star to be relaxed this many times, or once more than it was.
_USUAL_ROUNDS = 4
#: A first guess outside the domain moves towards the points in steps of one part in this many.
_DOMAIN_STEPS = 8
#: A latent mean is accepted when a finer grid moves it by this many `rtol` of the points' spread.
_MAX_MOVE = 10

type Solver = SecantSolver | GridSolver


@solving
def frechet_mean(metric: Metric, points: Tensor, weights: Tensor, solver: Solver) -> Tensor:
    """Return the point that minimizes the weighted squared distances to `points` ``(N, dim)``.

    The `weights` are positive. The tolerance and limits are those of `solver`. The rows of a mean
    cloud are put in the order of their partners in the first cloud of the largest weight.
    """
    # Sorting the rows and then the clouds makes even rounding errors independent of their order.
    rows_sorted, order = points.gather(1, metric.match(points, points)[0]), weights.argsort()
    distinct, index = rows_sorted[order].unique(dim=0, return_inverse=True)
    shares = weights.new_zeros(len(distinct)).index_add(0, index, weights[order])
    mean = _find_mean(metric, distinct, shares / shares.sum(), solver)
    return _paired(metric, points[weights.argmax(0, keepdim=True)], mean[None])[0, 1]


def _paired(metric: Metric, centre: Tensor, points: Tensor) -> Tensor:
    """Return the centre beside each point ``(N, 2, dim)``, with rows in the centre's order."""
    centres = centre.expand_as(points)
    own, theirs = metric.match(centres, points)
    return torch.stack([centres, points.gather(1, theirs).gather(1, own.argsort(1))], 1)


def _first_guess(metric: Metric, points: Tensor, weights: Tensor) -> Tensor:
    """Pair the rows with those of the most typical point, average them, and repeat.

    For clouds, that finds a Wasserstein barycentre. The result is as that of `_paired`.
    """
    is_latent = isinstance(metric, PullbackMetric)
    features = points if is_latent else cast(SmoothMetric, metric).moments(points)
    typical = points[(features - weights @ features).norm(dim=1).argmin(0, keepdim=True)]
    pairs = _paired(metric, typical, points)
    for _ in range(_PAIRING_ROUNDS):
        average = pairs[0, 0] + weights @ pairs.diff(dim=1)[:, 0]
        before, pairs = pairs, _paired(metric, average, points)
        if pairs[:, 1].equal(before[:, 1]):
            break
    if not is_latent or _in_domain(metric, average[None]):
        return pairs
    # A decoder's domain need not be convex. Take the nearest code inside it, towards any point.
    codes = resample(pairs, _DOMAIN_STEPS).flatten(0, 1)
    gaps = (codes - average).norm(dim=1).where(_in_domain(metric, codes), math.inf)
    return _paired(metric, codes[gaps.argmin()], points)


def _in_domain(metric: Metric, points: Tensor) -> Tensor:
    return measure(metric, points[:, None].expand(-1, 2, -1), 1)[:, 0].isfinite()


@dataclass
class _Star:
    """Relaxes paths ``(N, T + 1, dim)`` from a common centre, within one budget of evaluations."""

    metric: Metric
    weights: Tensor
    rtol: float
    budget: Tensor | int
    bar: Bar
    #: L-BFGS stops when its next step would gain less than this many ``rtol**2`` of the energy.
    tolerance: float = 1 / 8
    #: How many of the last relaxations in a row gave up on a pairing that would not settle.
    n_unsettled: int = 0

    def relax(self, paths: Tensor, stall: float, patience: int = 3, first: bool = False) -> Tensor:
        """Move the centre and the paths, until their rows are paired as the solver would."""
        changed, many = math.inf, max(_MANY_CHANGES, _MANY_SHARE * paths[:, -1].numel())
        for _ in range(_PAIRING_ROUNDS):
            limits = Limits(self.tolerance * self.rtol**2, stall, patience, self.budget)
            found = StarEnergy(self.metric, paths, self.weights).minimize(limits, first)
            paths, first, self.budget = found.points, False, self.budget - found.evaluations
            if not found.converged:
                cause = "still falling at max_iterations" if self.budget <= 0 else "NaN or infinite"
                raise _failure(f"its energy was {cause}", paths[0, 0])
            ends = _paired(self.metric, paths[0, 0], paths[:, -1])[:, 1:]
            before, changed = changed, int((ends != paths[:, -1:]).sum())
            paths = paths + even_times(paths)[..., None] * (ends - paths[:, -1:])
            paths[:, -1:] = ends
            if (unsettled := changed >= max(before, many)) or not changed:
                break
        self.n_unsettled = self.n_unsettled + 1 if unsettled else 0
        self.bar.total = max(self.bar.total, self.bar.done + 2)
        self.bar.update()
        return paths


def _failure(cause: str, centre: Tensor) -> ConvergenceError:
    return ConvergenceError(f"the mean did not converge: {cause}", centre)


def _find_mean(metric: Metric, points: Tensor, weights: Tensor, solver: Solver) -> Tensor:
    pairs = _first_guess(metric, points, weights)
    if within_rounding(metric, pairs[:, 0], pairs.diff(dim=1)[:, 0]).all():
        return pairs[0, 0]
    if isinstance(solver, GridSolver):
        return _follow_logs(metric, pairs, weights, solver)
    # One variant of the metric must serve all paths: take the one that suits most of them.
    masks, variants = zip(*metric.suited_to(*pairs.unbind(1)), strict=True)
    variant = variants[int(torch.stack(masks).sum(1).argmax())]
    with progress("Frechet mean", _USUAL_ROUNDS) as bar:
        star = _Star(variant, weights, solver.rtol or variant.rtol, solver.max_iterations, bar)
        paths = first_paths(variant, pairs)
        if isinstance(metric, PullbackMetric):
            return _refine_grid(star, star.relax(paths, 10 * star.rtol, first=True), solver)
        return _cancel_logs(metric, star, star.relax(paths, star.rtol / 10, first=True), solver)


def _follow_logs(metric: Metric, pairs: Tensor, weights: Tensor, solver: GridSolver) -> Tensor:
    """Move the centre by the mean of the logarithms, and halve a step that raises the variance."""
    centre, step, least = pairs[0, 0].clone(), torch.zeros_like(pairs[0, 0]), math.inf
    while True:
        pairs[:, 0], step = centre + step, step / 2
        if _in_domain(metric, pairs[:1, 0]):
            result, logs = join(metric, solver._cache, pairs, paths=False, logs=True)
            if (variance := float(weights @ result.length.square())) < least:
                centre, step, least = pairs[0, 0].clone(), weights @ logs, variance
        if not metric.gram(centre[None], step[None, None]) > metric.rtol**2 * least:
            return centre


def _cancel_logs(metric: Metric, star: _Star, paths: Tensor, solver: SecantSolver) -> Tensor:
    """Return a cloud at which the mean of the logarithms is within `rtol` of their typical norm.

    A logarithm jumps where the pairing of rows changes, so there may be no such cloud nearby. Then
    the result is the one that came closest. The search ends early if the pairing twice in a row
    shows no sign of settling, since further rounds then come hardly any closer.
    """
    best, least = paths[0, 0], math.inf
    for remaining in reversed(range(_LOG_ROUNDS)):
        centre, (own, theirs) = paths[0, 0], metric.match(paths[:, 0], paths[:, -1])
        try:
            result = solver.solve(metric, centre[own], paths[:, -1].gather(1, theirs))
        except ConvergenceError as error:
            raise _failure(str(error), centre) from error
        result, back = polish(metric, result), own.argsort(1)
        logs = velocity(metric, result, 0).gather(1, back)
        drift = float(metric.gram(centre[None], (star.weights @ logs)[None, None]))
        allowed = star.rtol**2 * (star.weights @ result.length.square())
        best, least = (centre, drift) if drift < least else (best, least)
        if drift <= allowed or not remaining or star.n_unsettled > 1:
            break
        if drift <= 4 * allowed:  # So little is left to gain that L-BFGS would not take a step.
            star.tolerance /= 8
        nodes = resample(result.nodes, SECOND_SEGMENTS).take_along_dim(back[:, None], 2)
        paths = star.relax(nodes, star.rtol**2, patience=8)
        if paths[0, 0].equal(centre):  # The star was at its minimum already.
            break
    return best


def _refine_grid(star: _Star, paths: Tensor, solver: SecantSolver) -> Tensor:
    """Return the centre of the star, once a finer time grid leaves it where it is."""
    metric, weights, rtol = star.metric, star.weights, star.rtol
    if paths.shape[2] in graph.LAYOUTS:  # The routes from the first guess may not suit the mean.
        paths = star.relax(first_paths(metric, paths[:, :: paths.shape[1] - 1]), 10 * rtol)
    most = segment_limit(solver, paths[:, 0].numel())
    while (n_segments := max(SECOND_SEGMENTS, 2 * paths.shape[1] - 2)) <= most:
        coarse, parts = paths, measure(metric, paths, SUBDIVISIONS)
        allowed = _MAX_MOVE * rtol * (n_segments / (paths.shape[1] - 1) - 1)
        paths = star.relax(respace(paths, parts, n_segments), 3 * rtol)
        move = metric.gram(paths[:1, 0], (paths[0, 0] - coarse[0, 0])[None, None])
        if move <= allowed**2 * (weights @ parts.sum(1).square()):
            return paths[0, 0]
    raise _failure("it was still moving at max_segments", paths[0, 0])
