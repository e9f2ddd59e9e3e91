"""The paper's geodesic solver, kept for comparison."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.interpolate import CubicSpline
from torch import Tensor

from pointcloud_manifold._progress import Bar, progress
from pointcloud_manifold._validation import check_count, check_positive
from pointcloud_manifold.ops.runtime.dispatch import from_host
from pointcloud_manifold.solvers.boundary_value.geodesic import SUBDIVISIONS, GeodesicSolver
from pointcloud_manifold.solvers.paths import measure, resample
from pointcloud_manifold.solvers.protocol import Metric
from pointcloud_manifold.solvers.result import GeodesicResult, Status

#: The spline is returned as a polyline of this many segments.
_N_SEGMENTS = 128


@dataclass(frozen=True)
class SplineAdamSolver(GeodesicSolver):
    r"""The paper's solver: Adam on the control points of a cubic spline.

    Each step estimates :math:`\int_0^1 \dot z^\top G(z) \dot z \, dt` at random times. There is no
    convergence test, so the status is ``Status.UNCHECKED``. The gradient cannot see a ReLU's
    kinks, and on such decoders the path stays near the straight line. The defaults are the paper's.

    Parameters
    ----------
    n_steps : int
        Steps of Adam.
    n_control_points : int
        Free points of the spline, between its two ends.
    n_samples : int
        Random times for each step.
    learning_rate : float
        Adam's step, in latent units.
    random_state : int or None
        The seed of the times.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data",
    Equation 8 and Appendix D.2.

    Examples
    --------
    >>> import pointcloud_manifold as pcm
    >>> space = pcm.PointCloudStatisticalManifold(1, 1, bandwidth=1.0)
    >>> latent = pcm.LatentSpace(lambda z: z.sinh()[:, None], 1, space)
    >>> metric = latent.equip_with_metric(solver=pcm.solvers.SplineAdamSolver(n_steps=10)).metric
    >>> round(float(metric.dist([0.0], [1.0])), 2)  # sinh(1)
    1.18
    """

    n_steps: int = 5000
    n_control_points: int = 10
    n_samples: int = 40
    learning_rate: float = 1e-3
    random_state: int | None = 0

    def __post_init__(self) -> None:
        for name in ("n_steps", "n_control_points", "n_samples"):
            check_count(getattr(self, name), name)
        check_positive(self.learning_rate, "learning_rate")

    def _solve(self, metric: Metric, pairs: Tensor) -> GeodesicResult:
        with progress("Geodesics", len(pairs) * self.n_steps) as bar:
            nodes = torch.stack([self._fit(metric, pair, bar) for pair in pairs])
        length = measure(metric, nodes, SUBDIVISIONS).sum(1)
        status = torch.where(length.isfinite(), Status.UNCHECKED, Status.NOT_FINITE)
        counts = (torch.full_like(status, count) for count in (self.n_steps, _N_SEGMENTS))
        return GeodesicResult(nodes, length, status, *counts)

    def _fit(self, metric: Metric, pair: Tensor, bar: Bar) -> Tensor:
        n_knots = self.n_control_points + 2
        basis = CubicSpline(np.linspace(0, 1, n_knots), np.eye(n_knots), bc_type="natural")
        control = resample(pair[None], n_knots - 1)[0, 1:-1].clone().requires_grad_()
        optimizer = torch.optim.Adam([control], lr=self.learning_rate)
        generator = np.random.default_rng(self.random_state)

        def spline(times: np.ndarray, derivative: int = 0) -> Tensor:
            weights = torch.from_numpy(basis(times, derivative)).to(pair.dtype)
            return from_host(weights, pair.device) @ torch.cat([pair[:1], control, pair[1:]])

        for _ in bar.each(range(self.n_steps)):
            times = generator.random(self.n_samples)
            with torch.enable_grad():
                loss = metric.gram(spline(times), spline(times, 1)[:, None]).mean()
                (control.grad,) = torch.autograd.grad(loss, control)
            optimizer.step()
        return torch.cat([pair[:1], spline(np.linspace(0, 1, _N_SEGMENTS + 1)[1:-1]), pair[1:]])
