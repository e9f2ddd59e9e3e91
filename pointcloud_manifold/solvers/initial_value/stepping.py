"""Step along geodesics of a smooth metric, to second order and in steps that suit the path."""

from dataclasses import dataclass

import torch
from torch import Tensor

from pointcloud_manifold.solvers.linear import DampedSolver, dot
from pointcloud_manifold.solvers.paths import energy, interpolate, locate
from pointcloud_manifold.solvers.protocol import SmoothMetric

#: Motions along eigenvalues this far below the metric's scale keep their velocity.
DAMPING = 1e-6
#: The most steps of one integration.
MAX_STEPS = 4096
#: Steps are shortened where a vector changes by more than this many times itself in unit time,
#: by up to the second factor.
_CALM, _MAX_SLOWING = 2.0, 1000.0
#: A path that goes further than this many `sigma` takes shorter steps near its start, and near
#: each meeting of its points.
_FAR = 8.0


@dataclass
class Shot:
    """Geodesics on the times 0 to 1. One that leaves the metric's domain ends in NaN."""

    nodes: Tensor  #: (B, T + 1, dim); the last may repeat
    times: Tensor  #: (B, T + 1)
    velocity: Tensor  #: (B, dim) at the end
    momentum: Tensor  #: (B, dim) at the end

    def at(self, times: Tensor) -> Tensor:
        """Return the points ``(B, S, dim)`` at `times` ``(B, S)``."""
        return interpolate(self.nodes, locate(self.times, times))

    def select(self, rows: Tensor) -> "Shot":
        """Return some of the geodesics."""
        return Shot(*(field[rows] for field in vars(self).values()))


class Clock:
    """Chooses steps ``(B, 1)`` towards time 1: of ``1 / n_steps``, or less where that is needed."""

    def __init__(self, metric: SmoothMetric, velocity: Tensor, n_steps: int) -> None:
        self.time, self._n_steps = torch.zeros_like(velocity[:, :1]), n_steps
        self._onset = metric.sigma / velocity.abs().amax(1, keepdim=True)

    def step(self, vectors: Tensor, rates: Tensor, leeway: Tensor) -> Tensor:
        """Return the next steps, for `vectors` that change at `rates`, in the metric's `leeway`."""
        haste = rates.abs().amax(1, keepdim=True) / vectors.abs().amax(1, keepdim=True)
        share = (leeway.minimum(self.time + self._onset) * _FAR).clamp(max=1.0)
        slowing = (haste * share / _CALM).nan_to_num(1.0).clamp(1.0, _MAX_SLOWING)
        return torch.minimum(share / (self._n_steps * slowing), 1 - self.time)


def leapfrog(metric: SmoothMetric, start: Tensor, velocity: Tensor, n_steps: int) -> Shot:
    """Move the point, add the force on its segment to the momentum ``G v``, and solve for v.

    Points that nearly meet turn very sharply, so each geodesic chooses its own steps.
    """
    momentum, acceleration = metric.apply(start, velocity), torch.zeros_like(velocity)
    clock, solve = Clock(metric, velocity, n_steps), DampedSolver(metric, DAMPING, True)
    goal, nodes, times = dot(velocity, momentum), [start], [clock.time]
    for step in range(-1, MAX_STEPS):  # A trial step gives the first one its acceleration.
        if not (running := clock.time < 1).any():
            break
        h = clock.step(velocity, acceleration, metric.time_to_encounter(nodes[-1], velocity))
        point = nodes[-1].addcmul(h, velocity.addcmul(h, acceleration, value=0.5))
        _, gradient = energy(metric, torch.stack([nodes[-1], point], 1))
        pace = h.reciprocal().where(running, 0.0)
        p = momentum.addcmul(gradient.sum(1), pace, value=0.5)
        v = solve(point, p, velocity)
        scale = (goal / dot(v, p)).sqrt().nan_to_num(1.0, 1.0)
        acceleration = (scale * v - velocity) * pace
        if step >= 0:
            velocity, momentum = velocity.addcmul(h, acceleration), scale * p
            clock.time = clock.time + h
            nodes.append(point)
            times.append(clock.time)
    path = torch.stack(nodes, 1).masked_fill_((clock.time < 1)[..., None], torch.nan)
    return Shot(path, torch.cat(times, 1), velocity, momentum)
