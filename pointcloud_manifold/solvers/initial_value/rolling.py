"""Roll the tangent plane of a map's image along a path, as a sheet is rolled over a surface.

The least rotation from one plane to the next carries vectors. That is exact for a kink anywhere
in a step and at any angle, where forces and Christoffel symbols err by the square of the angle.
The curvature of the images' own metric acts half before each rotation, and half after it.
"""

import math

import torch
from torch import Tensor

from pointcloud_manifold.solvers.initial_value.stepping import DAMPING, Shot
from pointcloud_manifold.solvers.paths import even_times
from pointcloud_manifold.solvers.protocol import PullbackMetric


class Plane:
    """The tangent planes at points ``(B, dim)`` that move. Vectors are columns ``(B, dim, 1)``.

    The metric is damped by a constant diagonal, so that singular maps have planes too. After each
    `advance`, index 0 of a pair is for the old plane and 1 for the new one; both are measured
    with the images' metric at the `middle` of the `secant` between them.
    """

    def __init__(self, metric: PullbackMetric, points: Tensor) -> None:
        self._metric, self.points = metric, points
        image, jacobian = metric.linearize(points)
        #: That of the map. The planes need more, if they are nearly singular.
        self.precision = image.dtype
        self._image, self._jacobian = image.to(points), jacobian.to(points)
        self.matrix = metric.image_gram(self._image, self._jacobian)
        diagonal = self.matrix.diagonal(0, 1, 2)
        typical = diagonal.mean(1, keepdim=True)
        diagonal = diagonal.where(diagonal > 0, typical.where(typical > 0, 1.0))
        self.damping = DAMPING * diagonal.diag_embed()
        #: The points that have been outside the map's domain.
        self.lost = points.new_zeros(len(points), dtype=torch.bool)

    def advance(self, move: Tensor) -> None:
        """Move the points, and find the `rotation` between the planes' orthonormal `frames`."""
        self.points, dim = self.points + move[..., 0], move.shape[1]
        image, jacobian = (x.to(move) for x in self._metric.linearize(self.points))
        self.jacobians, self.middle = (
            (self._jacobian, jacobian),
            torch.lerp(self._image, image, 0.5),
        )
        if self._metric.tangents:
            self.secant = move.mT @ (self._jacobian + jacobian) / 2
        else:
            self.secant = (image - self._image)[:, None]
        self._image, self._jacobian = image, jacobian

        gram = self._metric.image_gram(self.middle, torch.cat([*self.jacobians, self.secant], 1))
        if not math.isfinite(gram.sum()):
            self.lost = self.lost | ~gram.sum((1, 2)).isfinite()
            gram = gram.masked_fill(self.lost[:, None, None], 0.0)
        self.matrix = gram[:, dim:-1, dim:-1]
        blocks = gram[:, :-1, :-1].view(-1, 2, dim, 2, dim) + self.damping[:, None, :, None]
        frames = torch.linalg.cholesky_ex(blocks.diagonal(0, 1, 3).permute(0, 3, 1, 2)).L
        inverses = torch.linalg.solve_triangular(frames, torch.eye(dim).to(move), upper=False)
        #: ``G = L L'``, so ``L' v`` and ``inverse(L) p`` are orthonormal coordinates.
        self.frames, self.inverses = frames.unbind(1), inverses.unbind(1)

        overlap = self.inverses[1] @ blocks[:, 1, :, 0] @ self.inverses[0].mT
        left, cosines, right = torch.linalg.svd(overlap.nan_to_num_(0.0, 0.0, 0.0))
        sign = torch.linalg.det(left @ right).sign()  # An acute fold looks like a reflection.
        left[:, :, -1].mul_(sign[:, None])
        cosines[:, -1].mul_(sign)
        self.rotation = left @ right
        # Wherever the fold lies, the secant's two shadows add up to (1 + cos) times its length.
        products = gram[:, :-1, -1:].view(-1, 2, dim, 1) + (self.damping @ move)[:, None]
        first, second = (inverses @ products).unbind(1)
        shadows = right @ first + left.mT @ second
        #: The secant in the new frame, with the fold flattened.
        self.unfolded = left @ (shadows / (1 + cosines[..., None]).clamp(min=DAMPING))

    def carry(self, vectors: Tensor) -> Tensor:
        """Return `vectors` of the old plane in the orthonormal coordinates of the new one."""
        return self.rotation @ (self.frames[0].mT @ vectors)


def roll(metric: PullbackMetric, start: Tensor, velocity: Tensor, n_steps: int) -> Shot:
    """Follow geodesics, which are straight lines in the rolling plane, to second order.

    The plane is taken at a guess of each node, and carries the node's offset from that guess.
    """
    plane, nodes, heading = Plane(metric, start), [start], velocity[..., None]
    momentum, offset = (plane.matrix + plane.damping) @ heading, torch.zeros_like(heading)
    speed = (heading.mT @ momentum).sqrt()
    for h in [1 / n_steps] * n_steps + [0.0]:  # The last step takes the plane to the end itself.
        plane.advance(offset.add(heading, alpha=h))
        if plane.lost.all():
            break
        kick = _force(metric, plane) / (4 * h) if h else torch.zeros_like(plane.secant.mT)
        unit = plane.rotation @ (plane.inverses[0] @ momentum.baddbmm(plane.jacobians[0], kick))
        unit *= (speed / unit.norm(dim=1, keepdim=True)).nan_to_num(1.0, 1.0)
        ahead = (plane.carry(offset) - plane.unfolded).add_(unit, alpha=h)
        offset, heading = plane.inverses[1].mT @ ahead, plane.inverses[1].mT @ unit
        momentum = (plane.frames[1] @ unit).baddbmm_(plane.jacobians[1], kick)
        nodes.append(plane.points + offset[..., 0])
    inner = nodes[:n_steps]
    path = torch.stack(inner + nodes[-1:] * (n_steps + 1 - len(inner)), 1)
    path.masked_fill_(plane.lost[:, None, None], torch.nan)
    return Shot(path, even_times(path), heading[..., 0], (plane.matrix @ heading)[..., 0])


def _force(metric: PullbackMetric, plane: Plane) -> Tensor:
    """Return the gradient ``(B, N, 1)`` of the secants' squared lengths in their middles."""
    with torch.enable_grad():
        middle = plane.middle.detach().requires_grad_()
        squares = metric.image_gram(middle, plane.secant.to(plane.precision))
        if not squares.requires_grad:  # The images' metric is constant.
            return torch.zeros_like(plane.secant.mT)
        return torch.autograd.grad(squares, middle, torch.ones_like(squares))[0][..., None]
