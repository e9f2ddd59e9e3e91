"""Gaussian sums on a sparse lattice, and the Fisher forms that they integrate."""

from pointcloud_manifold.ops.lattice._coherence import keeps_step
from pointcloud_manifold.ops.lattice._cover import cover
from pointcloud_manifold.ops.lattice._forms import Integral, apply, gram
from pointcloud_manifold.ops.lattice._grid import Grid
from pointcloud_manifold.ops.lattice._matrix import matrix
from pointcloud_manifold.ops.lattice._overlap import masses, squared_gap, squared_hellinger

__all__ = [
    "Grid",
    "Integral",
    "apply",
    "cover",
    "gram",
    "keeps_step",
    "masses",
    "matrix",
    "squared_gap",
    "squared_hellinger",
]
