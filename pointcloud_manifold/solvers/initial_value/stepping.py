"""Integrate the geodesic equation of a smooth metric by the leapfrog method, in adaptive steps."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from pointcloud_manifold._progress import Bar, progress
from pointcloud_manifold.solvers.linear import DampedSolver, dot
from pointcloud_manifold.solvers.paths import energy, interpolate, locate
from pointcloud_manifold.solvers.protocol import SmoothMetric

#: Solves are damped by this share of the metric's scale. Weaker motions keep their velocity.
DAMPING = 1e-6
#: The most steps in one integration.
MAX_STEPS = 4096
#: Steps are shortened where a vector's relative rate of change exceeds the first number, by a
#: factor of at most the second.
_CALM_RATE, _MAX_SHORTENING = 2.0, 1000.0
#: They are also shortened within ``1 / _APPROACH`` in time of the start or of a close encounter.
_APPROACH = 8.0
#: An integration is abandoned if its steps are shortened by more than this factor on average. That
#: happens once points race along the metric's weak directions, and then it is wrong anyway. The
#: average allows for a difficult start, by adding the second number to the elapsed time.
_MAX_MEAN_SHORTENING, _HEAD_START = 16, 0.25


@dataclass
class Shot:
    """Geodesics over the times 0 to 1. One that could not be followed to its end is NaN."""

    nodes: Tensor  #: (B, T + 1, dim); the last node may be repeated as padding
    times: Tensor  #: (B, T + 1)
    velocity: Tensor  #: (B, dim), at the end
    momentum: Tensor  #: (B, dim), ``G v`` at the end

    def at(self, times: Tensor) -> Tensor:
        """Return the points ``(B, S, dim)`` at `times` ``(B, S)``."""
        return interpolate(self.nodes, locate(self.times, times))

    def count_steps(self) -> Tensor:
        """Return the number of steps ``(B,)`` that each geodesic took."""
        return (self.times.diff() > 0).sum(1)

    def select(self, rows: Tensor) -> "Shot":
        """Return the geodesics with the indices `rows`."""
        return Shot(*(field[rows] for field in vars(self).values()))


def doublings(bar: Bar, n_steps: int) -> Iterator[int]:
    """Yield `n_steps`, twice as many, and so on. The `bar` counts each integration's steps."""
    return bar.each((n_steps << level for level in itertools.count()), float)


def expected_steps(n_steps: int, excess: Tensor) -> int:
    """Estimate the steps of all `doublings`, if the errors at `n_steps` are `excess` too large."""
    worst = float(excess.nan_to_num(4.0, 4.0).clamp(min=4).max())  # A doubling divides it by 4.
    return 2 * min(n_steps << math.ceil(math.log(worst, 4)), max(2 * n_steps, MAX_STEPS))


class StepControl:
    """Chooses each geodesic's time steps: ``1 / n_steps``, or less where the path needs it."""

    def __init__(self, metric: SmoothMetric, velocity: Tensor, n_steps: int) -> None:
        self.time, self._n_steps = torch.zeros_like(velocity[:, :1]), n_steps
        self._time_per_bandwidth = metric.sigma / velocity.abs().amax(1, keepdim=True)

    def step(self, vectors: Tensor, rates: Tensor, time_to_encounter: Tensor) -> Tensor:
        """Return the next steps ``(B, 1)``, for `vectors` that change at `rates`.

        Fast points could jump over each other's kernels in one step. So steps shrink geometrically
        towards an encounter, and grow again after it and after the start.
        """
        clearance = time_to_encounter.minimum(self.time + self._time_per_bandwidth)
        share = (clearance * _APPROACH).clamp(max=1.0)
        rate = rates.abs().amax(1, keepdim=True) / vectors.abs().amax(1, keepdim=True)
        shortening = (rate * share / _CALM_RATE).nan_to_num(1.0).clamp(1.0, _MAX_SHORTENING)
        return torch.minimum(share / (self._n_steps * shortening), 1 - self.time)


def leapfrog(metric: SmoothMetric, start: Tensor, velocity: Tensor, n_steps: int) -> Shot:
    """Follow geodesics to second order in the step.

    A step moves the point, adds the force on that segment to the momentum ``G v``, and solves for
    the new velocity, which is rescaled to conserve the energy. Points that nearly meet turn very
    sharply, so each geodesic chooses its own steps.
    """
    momentum, acceleration = metric.apply(start, velocity), torch.zeros_like(velocity)
    control = StepControl(metric, velocity, n_steps)
    solve = DampedSolver(metric, DAMPING, repeated=True)
    squared_speed, nodes, times = dot(velocity, momentum), [start], [control.time]
    with progress("Following geodesics", 1) as bar:
        for step in range(-1, MAX_STEPS):  # Step -1 is a trial that finds the initial acceleration.
            budget = _MAX_MEAN_SHORTENING * n_steps * (control.time + _HEAD_START)
            running = (control.time < 1) & (step < budget)
            bar.reach(float(control.time.where(running, 1.0).min()))
            if bar.done == 1:
                break
            h = control.step(velocity, acceleration, metric.time_to_encounter(nodes[-1], velocity))
            h, inverse_h = h.where(running, 0.0), h.reciprocal().where(running, 0.0)
            point = nodes[-1].addcmul(h, velocity.addcmul(h, acceleration, value=0.5))
            _, gradient = energy(metric, torch.stack([nodes[-1], point], 1))
            p = momentum.addcmul(gradient.sum(1), inverse_h, value=0.5)
            v = solve(point, p, velocity)
            scale = (squared_speed / dot(v, p)).sqrt().nan_to_num(1.0, 1.0)
            acceleration = (scale * v - velocity) * inverse_h
            if step >= 0:
                velocity, momentum = velocity.addcmul(h, acceleration), scale * p
                control.time = control.time + h
                nodes.append(point)
                times.append(control.time)
    path = torch.stack(nodes, 1).masked_fill_((control.time < 1)[..., None], torch.nan)
    return Shot(path, torch.cat(times, 1), velocity, momentum)
