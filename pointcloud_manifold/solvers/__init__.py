"""Geodesic solvers, their results and their failures."""

from pointcloud_manifold.solvers.boundary_value.geodesic import GeodesicSolver
from pointcloud_manifold.solvers.boundary_value.secant import SecantSolver
from pointcloud_manifold.solvers.boundary_value.spline import SplineAdamSolver
from pointcloud_manifold.solvers.grid.solver import GridSolver
from pointcloud_manifold.solvers.result import ConvergenceError, GeodesicResult, Status

__all__ = [
    "ConvergenceError",
    "GeodesicResult",
    "GeodesicSolver",
    "GridSolver",
    "SecantSolver",
    "SplineAdamSolver",
    "Status",
]
