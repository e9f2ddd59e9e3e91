"""Gaussian sums on a sparse lattice. The manual's page on the lattice explains the method."""

from pointcloud_manifold.ops.lattice._coherence import is_aligned
from pointcloud_manifold.ops.lattice._cover import cover
from pointcloud_manifold.ops.lattice._forms import (
    apply,
    gram,
    hellinger_with_nodes,
    masses,
    squared_gap,
    squared_hellinger,
)
from pointcloud_manifold.ops.lattice._grid import Grid
from pointcloud_manifold.ops.lattice._matrix import matrix
from pointcloud_manifold.ops.lattice._sparse import SparseMatrix

__all__ = [
    "Grid",
    "SparseMatrix",
    "apply",
    "cover",
    "gram",
    "hellinger_with_nodes",
    "is_aligned",
    "masses",
    "matrix",
    "squared_gap",
    "squared_hellinger",
]
