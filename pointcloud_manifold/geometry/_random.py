"""Random tangent vectors and random walks, for both metrics."""

import abc
import math

import torch
from torch import Tensor

from pointcloud_manifold._validation import (
    RandomState,
    as_generator,
    as_shaped,
    check_count,
    check_positive,
)
from pointcloud_manifold.fisher.cloud_metric import CloudMetric
from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.fisher.warp_metric import WarpMetric
from pointcloud_manifold.geometry._backend import Array, Batch, flatten, widen, with_autograd
from pointcloud_manifold.geometry._metric import TensorMetric
from pointcloud_manifold.geometry._space import check_sample_size, sample_shape
from pointcloud_manifold.solvers import ConvergenceError
from pointcloud_manifold.solvers import walk as walking
from pointcloud_manifold.solvers.gaussian import DampedGaussian, RoughGaussian

#: The smallest damping. On clouds it limits the number of Lanczos iterations. On latent spaces it
#: lies above the rounding error of float32.
_MIN_CLOUD_DAMPING, _MIN_LATENT_DAMPING = 1e-4, 1e-6
#: Undamped, each of a warp's hundreds of wrinkles would take as much of a step as a broad bend.
_WARP_DAMPING = 1e-3


class RandomMixin(TensorMetric):
    """Random vectors and walks whose covariance is the inverse of the metric."""

    @property
    @abc.abstractmethod
    def _core(self) -> CloudMetric | Pullback:
        """The metric on flat batches of tensors."""

    @with_autograd
    def random_unit_tangent_vec(
        self, base_point: Array = None, n_vectors: int = 1, random_state: RandomState = None
    ) -> Array:
        r"""Draw unit vectors whose directions are uniform under the metric.

        .. math:: u = v / \sqrt{v^\top G v}, \qquad v \sim \mathcal{N}(0, (G + \epsilon I)^{-1}).

        The floor :math:`\epsilon` on the eigenvalues is :math:`10^{-4} / (n \sigma^2)` on clouds,
        and :math:`10^{-6}` of the largest eigenvalue on latent spaces.

        Parameters
        ----------
        base_point : array, shape ``(..., *shape)``
        n_vectors : int
            How many to draw at each point. One vector gets no axis of its own.
        random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

        Returns
        -------
        array, shape ``(..., n_vectors, *shape) or (..., *shape)``
            Independent draws, without gradient.

        Raises
        ------
        ValueError
            If the metric is zero at a base point.
        """
        shape = (*sample_shape(n_vectors, "n_vectors"), *self._space.shape)
        generator = as_generator(random_state)
        batch, (points,) = self._flatten(base_point=base_point)
        check_sample_size((len(points), *shape), "n_vectors")
        core, points = self._core, widen(points.detach())
        with torch.no_grad():
            vectors = _gaussian(core).draw(core, points, int(n_vectors), generator).flatten(0, 1)
            squares = core.gram(points.repeat_interleave(int(n_vectors), 0), vectors[:, None])[:, 0]
        if len(vanishing := (squares[:, 0] <= 0).nonzero()):
            raise ValueError(
                f"base_point has no unit vectors: the metric is zero at point "
                f"{int(vanishing[0]) // n_vectors} of {len(points)}, expected a positive eigenvalue"
            )
        return batch.restore(vectors / squares.sqrt(), shape)

    @with_autograd
    def random_walk(
        self,
        base_point: Array,
        n_steps: int = 100,
        step_size: float = 0.02,
        random_state: RandomState = None,
    ) -> Array:
        r"""Walk by straight steps of one length, whose covariance is the metric's inverse.

        .. math:: x_{t+1} = x_t + c \, v, \qquad
            v \sim \mathcal{N}(0, (G(x_t) + \epsilon I)^{-1}).

        The factor c gives the step the length `step_size`, to 1%, as measured at its midpoint.
        The damping :math:`\epsilon` keeps nearly free motions in bounds. On clouds it is raised
        until the points' mean squared move is below ``step_size * sigma ** 2``, or the noise is
        white; time and memory are linear in n. See :doc:`/walks`.

        Parameters
        ----------
        base_point : array, shape ``(..., *shape)``
            Each point starts an independent walk.
        n_steps : int
        step_size : float
            The length of a step under the metric.
        random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

        Returns
        -------
        array, shape ``(..., n_steps + 1, *shape)``
            The walks, from `base_point` on, without gradient.

        Raises
        ------
        ConvergenceError
            If no step of that length is found. Its ``result`` holds the walks so far.

        References
        ----------
        Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data",
        Appendix C.

        Examples
        --------
        >>> import pointcloud_manifold as pcm
        >>> metric = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=0.5).metric
        >>> walk = metric.random_walk([[0.0], [1.0]], n_steps=3, step_size=0.1, random_state=0)
        >>> metric.norm(walk[1:] - walk[:-1], (walk[1:] + walk[:-1]) / 2).round(2).tolist()
        [0.1, 0.1, 0.1]
        """
        batch, points = self._walk_starts(base_point, n_steps, step_size)
        core, shape, generator = self._core, self._space.shape, as_generator(random_state)
        try:
            gaussian = _gaussian(core, step_size)
            walks = walking.metric_walk(core, gaussian, points, n_steps, step_size, generator)
        except ConvergenceError as error:
            error.result = batch.restore(error.result.unflatten(2, shape))
            raise
        return batch.restore(walks.unflatten(2, shape))

    def euclidean_walk(
        self,
        base_point: Array,
        n_steps: int = 100,
        step_size: float = 0.02,
        random_state: RandomState = None,
    ) -> Array:
        r"""Walk as :meth:`random_walk` does, but under the Euclidean metric of the coordinates.

        .. math:: x_{t+1} = x_t + s \, v / |v|, \qquad v \sim \mathcal{N}(0, I).

        Parameters
        ----------
        base_point : array, shape ``(..., *shape)``
        n_steps : int
        step_size : float
            The Euclidean length s of a step, over all its coordinates.
        random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

        Returns
        -------
        array, shape ``(..., n_steps + 1, *shape)``
        """
        batch, points = self._walk_starts(base_point, n_steps, step_size)
        lengths = points.new_full((len(points), n_steps), step_size)
        walks = walking.euclidean_walk(points, lengths, as_generator(random_state))
        return batch.restore(walks.unflatten(2, self._space.shape))

    def euclidean_walk_like(self, walk: Array, random_state: RandomState = None) -> Array:
        """Return a :meth:`euclidean_walk` that starts where `walk` does, and moves as far.

        Each step has the Euclidean length of the same step of `walk`, so the points of two such
        clouds have the same mean squared move, and only their directions differ.

        Parameters
        ----------
        walk : array, shape ``(..., n_steps + 1, *shape)``
        random_state : int, numpy.random.Generator or numpy.random.RandomState, optional

        Returns
        -------
        array, shape ``(..., n_steps + 1, *shape)``
        """
        shape = self._space.shape
        found = tuple(as_shaped(walk, "walk", shape).shape)
        if len(found) == len(shape) or found[-len(shape) - 1] == 0:
            expected = ", ".join(map(str, shape))
            raise ValueError(f"walk must have shape (..., n_steps + 1, {expected}), got {found}")
        shape = found[-len(shape) - 1 :]
        batch, (walks,) = flatten(shape, walk=walk)
        walks = widen(walks.detach()).unflatten(1, (shape[0], -1))
        lengths = walks.diff(dim=1).norm(dim=2)
        walks = walking.euclidean_walk(walks[:, 0], lengths, as_generator(random_state))
        return batch.restore(walks, shape)

    def _walk_starts(
        self, base_point: Array, n_steps: int, step_size: float
    ) -> tuple[Batch, Tensor]:
        """Check a walk's arguments, and return its starting points ``(B, dim)``."""
        check_positive(step_size, "step_size")
        batch, (points,) = self._flatten(base_point=base_point)
        check_sample_size(
            (check_count(n_steps, "n_steps", minimum=0) + 1, *points.shape), "n_steps"
        )
        return batch, widen(points.detach())


def _gaussian(core: CloudMetric | Pullback, step_size: float = 0.0) -> DampedGaussian:
    """Return the distribution of directions for steps of `step_size`."""
    step_size /= math.sqrt(core.scale)
    if isinstance(core, CloudMetric):
        return DampedGaussian(_MIN_CLOUD_DAMPING, step_size)
    if isinstance(core, WarpMetric):
        return RoughGaussian(_WARP_DAMPING)
    # Codes have no bandwidth to compare a move with. So a move is limited to the Euclidean length
    # that has length one in the metric's strongest direction.
    return DampedGaussian(_MIN_LATENT_DAMPING, step_size**2)
