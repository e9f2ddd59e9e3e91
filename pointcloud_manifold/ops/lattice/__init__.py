"""Gaussian sums on a sparse lattice, and the Fisher forms that they integrate."""

from pointcloud_manifold.ops.lattice._cover import cover
from pointcloud_manifold.ops.lattice._forms import Integral, apply, gram
from pointcloud_manifold.ops.lattice._grid import FLOOR, Grid
from pointcloud_manifold.ops.lattice._matrix import matrix
from pointcloud_manifold.ops.lattice._sums import kernel_sums

__all__ = ["FLOOR", "Grid", "Integral", "apply", "cover", "gram", "kernel_sums", "matrix"]
