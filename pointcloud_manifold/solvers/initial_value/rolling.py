"""Geodesics of a pull-back, found by rolling the tangent plane along the decoder's image.

The decoded clouds form a surface. From one step to the next, tangent vectors are carried by the
smallest rotation that takes the old tangent plane to the new one. That is exact for a ReLU's kink
anywhere in the step and at any angle, whereas Christoffel symbols would err by the angle squared.
The curvature of the clouds' own metric acts as a force, half before each rotation and half after.
"""

import torch
from torch import Tensor

from pointcloud_manifold._progress import progress
from pointcloud_manifold.solvers.initial_value.stepping import DAMPING, Shot
from pointcloud_manifold.solvers.linear import damping_diagonal
from pointcloud_manifold.solvers.paths import even_times
from pointcloud_manifold.solvers.protocol import PullbackMetric


class Plane:
    """The tangent planes at moving points ``(B, dim)``. Vectors are columns ``(B, dim, 1)``.

    The metric is damped by a constant diagonal, so that a singular decoder has planes too. After
    each `advance`, index 0 of a pair refers to the old plane and index 1 to the new one. Both are
    measured with the clouds' metric at the `middle` of the `secant` between the two clouds.
    """

    def __init__(self, metric: PullbackMetric, points: Tensor) -> None:
        self._metric, self.points = metric, points
        image, jacobian = metric.linearize(points)
        #: The decoder's dtype. The planes use that of the points, as they may be nearly singular.
        self.precision = image.dtype
        self._image, self._jacobian = image.to(points), jacobian.to(points)
        self.matrix = metric.image_gram(self._image, self._jacobian)
        self.damping = damping_diagonal(self.matrix, DAMPING).diag_embed()
        #: Marks the points that have left the decoder's domain.
        self.lost = points.new_zeros(len(points), dtype=torch.bool)

    def advance(self, move: Tensor) -> None:
        """Move the points, and find the `rotation` between the planes' orthonormal `frames`."""
        self.points, dim = self.points + move[..., 0], move.shape[1]
        image, jacobian = (x.to(move) for x in self._metric.linearize(self.points))
        self.jacobians = self._jacobian, jacobian
        self.middle = torch.lerp(self._image, image, 0.5)
        if self._metric.tangents:  # The difference of the two clouds would be lost in rounding.
            self.secant = move.mT @ (self._jacobian + jacobian) / 2
        else:
            self.secant = (image - self._image)[:, None]
        self._image, self._jacobian = image, jacobian

        gram = self._metric.image_gram(self.middle, torch.cat([*self.jacobians, self.secant], 1))
        self.lost = self.lost | ~gram.sum((1, 2)).isfinite()
        gram = gram.masked_fill(self.lost[:, None, None], 0.0)
        self.matrix = gram[:, dim:-1, dim:-1]
        blocks = gram[:, :-1, :-1].view(-1, 2, dim, 2, dim) + self.damping[:, None, :, None]
        frames = torch.linalg.cholesky_ex(blocks.diagonal(0, 1, 3).permute(0, 3, 1, 2)).L
        identity = torch.eye(dim, dtype=move.dtype, device=move.device)
        inverses = torch.linalg.solve_triangular(frames, identity, upper=False)
        #: With ``G = L L'``, vectors v and covectors p have the orthonormal coordinates ``L' v``
        #: and ``inverse(L) p``.
        self.frames, self.inverses = frames.unbind(1), inverses.unbind(1)

        # The singular values are the cosines of the principal angles between the planes.
        overlap = self.inverses[1] @ blocks[:, 1, :, 0] @ self.inverses[0].mT
        left, cosines, right = torch.linalg.svd(overlap.nan_to_num_(0.0, 0.0, 0.0))
        # A fold by more than a right angle would otherwise come out as a reflection.
        sign = torch.linalg.det(left @ right).sign()
        left[:, :, -1].mul_(sign[:, None])
        cosines[:, -1].mul_(sign)
        self.rotation = left @ right
        # Wherever the fold lies, the secant's projections on the two planes add up to (1 + cos)
        # times the length of the path over the fold.
        products = gram[:, :-1, -1:].view(-1, 2, dim, 1) + (self.damping @ move)[:, None]
        first, second = (inverses @ products).unbind(1)
        projections = right @ first + left.mT @ second
        #: The secant in the new frame, after the fold has been flattened.
        self.unfolded = left @ (projections / (1 + cosines[..., None]).clamp(min=DAMPING))

    def carry(self, vectors: Tensor) -> Tensor:
        """Return `vectors` of the old plane in the orthonormal coordinates of the new one."""
        return self.rotation @ (self.frames[0].mT @ vectors)


def roll(metric: PullbackMetric, start: Tensor, velocity: Tensor, n_steps: int) -> Shot:
    """Follow geodesics, which are straight lines in the rolling plane, to second order.

    Each plane is computed at a prediction of the next node. The node's `offset` from that
    prediction is then known, and is added to the following move.
    """
    plane, nodes, heading = Plane(metric, start), [start], velocity[..., None]
    momentum, offset = (plane.matrix + plane.damping) @ heading, torch.zeros_like(heading)
    speed = (heading.mT @ momentum).sqrt()
    steps = [1 / n_steps] * n_steps + [0.0]  # The last one takes the plane to the end itself.
    with progress("Following geodesics", len(steps)) as bar:
        for h in bar.each(steps):
            plane.advance(offset.add(heading, alpha=h))
            kick = _force(metric, plane) / (4 * h) if h else torch.zeros_like(plane.secant.mT)
            unit = plane.rotation @ (plane.inverses[0] @ momentum.baddbmm(plane.jacobians[0], kick))
            unit *= (speed / unit.norm(dim=1, keepdim=True)).nan_to_num(1.0, 1.0)
            ahead = (plane.carry(offset) - plane.unfolded).add_(unit, alpha=h)
            offset, heading = plane.inverses[1].mT @ ahead, plane.inverses[1].mT @ unit
            momentum = (plane.frames[1] @ unit).baddbmm_(plane.jacobians[1], kick)
            nodes.append(plane.points + offset[..., 0])
    path = torch.stack(nodes[:n_steps] + nodes[-1:], 1)
    path.masked_fill_(plane.lost[:, None, None], torch.nan)
    return Shot(path, even_times(path), heading[..., 0], (plane.matrix @ heading)[..., 0])


def _force(metric: PullbackMetric, plane: Plane) -> Tensor:
    """Return the gradient ``(B, N, 1)`` of each secant's squared length in its middle."""
    with torch.enable_grad():
        middle = plane.middle.detach().requires_grad_()
        squares = metric.image_gram(middle, plane.secant.to(plane.precision))
        if not squares.requires_grad:  # The clouds' metric is Euclidean.
            return torch.zeros_like(plane.secant.mT)
        return torch.autograd.grad(squares, middle, torch.ones_like(squares))[0][..., None]
