"""The Fisher metric for one kernel, bandwidth and quadrature, on inputs already checked."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor

from pointcloud_manifold._validation import check_choice
from pointcloud_manifold.fisher._kernels import COMPACT, KERNELS
from pointcloud_manifold.fisher.placement import make_frame, place, transform
from pointcloud_manifold.fisher.quadrature.lattice_rule import DEFAULT_RTOL, LatticeRule, check_rtol
from pointcloud_manifold.fisher.quadrature.node_rules import NodeRule, points_rule, sampled_rule
from pointcloud_manifold.fisher.quadrature.sigmoid_rules import SigmoidLatticeRule, SigmoidNodes
from pointcloud_manifold.ops.runtime import dispatch

#: The most entries, over a whole batch, of a dense matrix: 4 GiB in float64.
MAX_MATRIX_ENTRIES = 2**29
_DIRECTION_ENTRIES = 2**21
#: Up to this many entries, products with unit vectors are quicker than a search for pairs.
_TINY_ENTRIES = 600


def check_matrix_size(n_matrices: int, size: int) -> None:
    """Refuse dense matrices past `MAX_MATRIX_ENTRIES`."""
    if n_matrices * size**2 > MAX_MATRIX_ENTRIES:
        raise ValueError(
            f"{n_matrices} dense {size} x {size} matrices have {n_matrices * size**2:,} entries, "
            f"expected at most {MAX_MATRIX_ENTRIES:,}: use inner products, which need no matrix"
        )


def _choose_rule(
    n_points: int, dim: int, quadrature: str, rtol: float, kernel: str
) -> LatticeRule | NodeRule:
    if check_choice(kernel, "kernel", KERNELS) in COMPACT:
        raise ValueError(
            f"kernel must be 'gaussian' or 'sigmoid' for the metric, got {kernel!r}: it ends too "
            "abruptly at the edge of its support, so a point's Fisher information is infinite"
        )
    if quadrature == "integral" and dim <= 3:
        return LatticeRule(rtol) if kernel == "gaussian" else SigmoidLatticeRule(rtol)
    rule = points_rule() if quadrature == "points" else sampled_rule(dim, n_points, rtol)
    return rule if kernel == "gaussian" else SigmoidNodes.like(rule)


class FisherForm:
    """The metric on clouds ``(B, n, D)``, for directions ``(B, m, n, D)`` of the same dtype."""

    def __init__(
        self,
        n_points: int,
        dim: int,
        bandwidth: Any,
        quadrature: str = "integral",
        rtol: float = DEFAULT_RTOL,
        kernel: str = "gaussian",
    ) -> None:
        self.quadrature = check_choice(quadrature, "quadrature", ("integral", "points"))
        rtol = check_rtol(rtol)
        self._rule = _choose_rule(n_points, dim, quadrature, rtol, kernel)
        #: Rows times this matrix are in bandwidths.
        self.frame = make_frame(bandwidth, dim, tilted=isinstance(self._rule, LatticeRule))

    @property
    def sigma(self) -> float:
        """The kernel's smallest scale: for the Gaussian, a standard deviation."""
        return 1 / float(torch.linalg.matrix_norm(self.frame.detach(), 2))

    def fixed(self, rtol: float = 1.0, strict: bool = False) -> "FisherForm":
        """Return the form on one lattice for all directions, at least as tight as `rtol`.

        It is exactly bilinear, and smooth in the cloud, as linear solves and derivatives need.
        From 128 points in 3-D its lattice is the coarse one unless `strict`. There a motion whose
        aliasing does not cancel, such as that of a few points, can err by eight times `rtol`.
        """
        form = copy.copy(self)
        if isinstance(rule := self._rule, LatticeRule):
            form._rule = dataclasses.replace(
                rule, rtol=min(rtol, rule.rtol), refine=False, cancels=rule.cancels and not strict
            )
        return form

    def inner_product(self, cloud: Tensor, u: Tensor, v: Tensor) -> Tensor:
        """Return the inner products ``(B,)`` of two fields ``(B, n, D)``."""
        return self.gram(cloud, torch.stack([u, v], 1))[:, 0, 1]

    def squared_norm(self, cloud: Tensor, v: Tensor) -> Tensor:
        """Return the squared norms ``(B,)`` of one field ``(B, n, D)``."""
        return self.gram(cloud, v[:, None]).flatten()

    def gram(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products ``(B, m, m)`` of the m directions."""
        if vectors.numel() == 0:
            return vectors.flatten(2) @ vectors.flatten(2).mT
        with dispatch.no_autocast():
            return self._rule.gram(place(cloud, self.frame), transform(vectors, self.frame))

    def apply(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """Return ``H v`` for each direction."""
        if vectors.numel() == 0:
            return vectors.clone()
        with dispatch.no_autocast():
            images = self._rule.apply(place(cloud, self.frame), transform(vectors, self.frame))
            return transform(images, self.frame.T)

    def matrix(self, cloud: Tensor) -> Tensor:
        """Return ``H``, of shape ``(B, n D, n D)``."""
        n_clouds, n_points, dim = cloud.shape
        size = n_points * dim
        check_matrix_size(n_clouds, size)
        if n_clouds == 0:
            return cloud.reshape(0, size, size)
        tiny = dim < 3 and n_clouds * size**2 <= _TINY_ENTRIES
        if type(self._rule) is LatticeRule and not tiny:
            with dispatch.no_autocast():
                placed = place(cloud, self.frame)
                return self._rule.matrix(placed, self.frame.to(placed), cloud.dtype)
        form = self.fixed()
        index, rows = torch.arange(size, device=cloud.device), []
        for part in index.split(max(1, _DIRECTION_ENTRIES // (n_clouds * size))):
            units = (part[:, None] == index).to(cloud.dtype).view(-1, n_points, dim)
            rows.append(form.apply(cloud, units.expand(n_clouds, -1, -1, -1)).flatten(2))
        matrix = torch.cat(rows, 1)
        del rows
        return (matrix + matrix.mT).div_(2)


class EuclideanForm:
    """The plain sum of products over all points, with the interface of `FisherForm`."""

    def fixed(self, rtol: float = 1.0, strict: bool = False) -> "EuclideanForm":
        """See `FisherForm.fixed`."""
        return self

    def gram(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """See `FisherForm.gram`."""
        return transform(vectors.flatten(2), vectors.flatten(2).mT)

    def apply(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """See `FisherForm.apply`."""
        return vectors
