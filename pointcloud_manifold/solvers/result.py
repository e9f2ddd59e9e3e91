"""What a solver returns, and what it raises."""

import enum
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any


class Status(enum.IntEnum):
    """How the solver ended for one pair of points.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> metric = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=0.5).metric
    >>> result = metric.solve_geodesic([[0.0], [1.0]], [[0.0], [2.0]])
    >>> pcm.solvers.Status(int(result.status)).name
    'CONVERGED'
    """

    #: The energy is at a minimum, and refining the path no longer changes its length.
    CONVERGED = 0
    #: A solver without a convergence test took all its steps.
    UNCHECKED = 1
    #: The energy was still falling after ``max_iterations``.
    MAX_ITERATIONS = 2
    #: The length was still changing at ``max_segments``.
    MAX_SEGMENTS = 3
    #: No path was found on which the metric is finite.
    NOT_FINITE = 4


@dataclass(frozen=True)
class GeodesicResult:
    """The paths between pairs of points. Each field has the pairs' batch shape in front.

    Attributes
    ----------
    nodes : array, shape (..., T + 1, dim)
        The path at evenly spaced times. It runs straight from node to node.
    length : array, shape (...)
        The length of that path, measured on a finer grid than it was optimized on.
    status : array of int, shape (...)
        A :class:`Status`.
    iterations : array of int, shape (...)
        Evaluations of the energy and its gradient.
    n_segments : array of int, shape (...)
        The segments that the path was optimized on; T is the largest of them.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> metric = pcm.PointCloudStatisticalManifold(2, 1, bandwidth=0.5).metric
    >>> result = metric.solve_geodesic([[0], [9]], [[[1], [10]], [[2], [11]]])
    >>> result.length.round(2).tolist(), result.nodes.shape
    ([2.0, 4.0], (2, 33, 2, 1))
    """

    nodes: Any
    length: Any
    status: Any
    iterations: Any
    n_segments: Any

    def map(self, function: Callable[[Any], Any]) -> "GeodesicResult":
        """Return a result with `function` applied to each field."""
        return GeodesicResult(*(function(getattr(self, field.name)) for field in fields(self)))


class ConvergenceError(RuntimeError):
    """A solver did not reach its tolerance.

    Attributes
    ----------
    result
        What it had when it stopped, for all problems of the batch.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> space = pcm.PointCloudStatisticalManifold(1, 1, bandwidth=1.0)
    >>> latent = pcm.LatentSpace(lambda z: z.sinh()[:, None], 1, space)
    >>> metric = latent.equip_with_metric(solver=pcm.solvers.SecantSolver(max_iterations=1)).metric
    >>> try:
    ...     metric.dist([0.0], [3.0])
    ... except pcm.ConvergenceError as error:
    ...     print(pcm.solvers.Status(int(error.result.status)).name)
    MAX_ITERATIONS
    """

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
