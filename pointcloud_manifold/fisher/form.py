"""The Fisher metric for one kernel, bandwidth and quadrature, on inputs already checked."""

import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold._limits import MAX_MATRIX_ENTRIES, check_size
from pointcloud_manifold._validation import as_tensor, check_choice
from pointcloud_manifold.fisher.kernels import COMPACT, KERNELS
from pointcloud_manifold.fisher.placement import CPU, make_frame, place, transform
from pointcloud_manifold.fisher.quadrature.lattice_rule import DEFAULT_RTOL, LatticeRule, check_rtol
from pointcloud_manifold.fisher.quadrature.node_rules import NodeRule, points_rule, sampled_rule
from pointcloud_manifold.fisher.quadrature.sigmoid_rules import SigmoidLatticeRule, SigmoidNodes
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunk_size
from pointcloud_manifold.ops.runtime.operators import torch_op

#: Up to this many entries, a matrix is quicker by products with unit vectors than by its kernel.
_TINY_ENTRIES = 600


class _Settings(NamedTuple):
    """What decides a quadrature rule. Unlike a rule, it can be written into a compiled graph."""

    dim: int
    n_points: int
    quadrature: str
    kernel: str
    rtol: float
    #: The fields of `LatticeRule` by these names.
    refine: bool = True
    cancels: bool = True

    @property
    def on_lattice(self) -> bool:
        return self.quadrature == "integral" and self.dim <= 3


def check_matrix_size(n_matrices: int, size: int) -> None:
    """Refuse a batch of dense ``size x size`` matrices that is past the limit."""
    advice = "use inner products, which need no matrix"
    check_size(n_matrices * size**2, "entries in dense matrices", MAX_MATRIX_ENTRIES, advice)


class FisherForm:
    """The metric on clouds ``(B, n, D)``, for directions ``(B, m, n, D)`` of the same dtype.

    It works under ``torch.func`` and ``torch.compile``. A loss that makes one in each call should
    give the clouds' `device`, so that the bandwidth is never copied to the host or from it.
    """

    def __init__(
        self,
        n_points: int,
        dim: int,
        bandwidth: Any,
        quadrature: str = "integral",
        rtol: float = DEFAULT_RTOL,
        kernel: str = "gaussian",
        device: torch.device = CPU,
    ) -> None:
        self.quadrature = check_choice(quadrature, "quadrature", ("integral", "points"))
        if check_choice(kernel, "kernel", KERNELS) in COMPACT:
            raise ValueError(
                f"kernel must be 'gaussian' or 'sigmoid' for the metric, got {kernel!r}: it ends "
                "too abruptly at the edge of its support, so a point's Fisher information is "
                "infinite"
            )
        self._settings = _Settings(dim, n_points, quadrature, kernel, check_rtol(rtol))
        if not torch.compiler.is_compiling():
            _choose_rule(self._settings)  # Raises early if rtol needs too many nodes.
        #: Rows times this matrix are in bandwidths.
        self.frame = make_frame(bandwidth, dim, self._settings.on_lattice, device)

    @property
    def sigma(self) -> float:
        """The kernel's smallest scale: for the Gaussian, a standard deviation."""
        return 1 / float(torch.linalg.matrix_norm(self.frame.detach(), 2))

    def fixed(self, rtol: float = 1.0, strict: bool = False) -> "FisherForm":
        """Return the form on one lattice for all directions, at least as tight as `rtol`.

        It is exactly bilinear, and smooth in the cloud, as linear solves and derivatives need.
        From 128 points in 3-D it takes the coarse lattice, unless `strict`. On that one, a motion
        whose aliasing does not cancel, such as that of a few points, can err by eight times `rtol`.
        """
        form, old = copy.copy(self), self._settings
        if old.on_lattice:
            form._settings = old._replace(
                rtol=min(rtol, old.rtol), refine=False, cancels=old.cancels and not strict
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
        return _gram(cloud, vectors, self.frame, tuple(self._settings))

    def apply(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """Return ``H v`` for each direction."""
        return _apply(cloud, vectors, self.frame, tuple(self._settings))

    def operator(self, cloud: Tensor, n_products: int) -> Callable[[Tensor], Tensor]:
        """Return ``v -> H v`` for one field ``(B, n, D)`` at a time.

        For a `fixed` form, it is prepared so that about `n_products` calls take the least time.
        If it is prepared for more than one, it may have no derivative.
        """
        rule, frame = _choose_rule(tuple(self._settings)), self.frame
        sparse = None
        if isinstance(rule, LatticeRule) and n_products > 1 and cloud.numel():
            sparse = rule.operator(place(cloud, frame), frame, n_products)
        return sparse or (lambda v: self.apply(cloud, v[:, None])[:, 0])

    def matrix(self, cloud: Tensor) -> Tensor:
        """Return ``H``, of shape ``(B, n D, n D)``."""
        check_matrix_size(len(cloud), cloud.shape[1] * cloud.shape[2])
        return _matrix(cloud, self.frame, tuple(self._settings))


@functools.lru_cache(maxsize=8)
def _choose_rule(values: tuple) -> LatticeRule | NodeRule:
    dim, n_points, quadrature, kernel, rtol, refine, cancels = values
    if _Settings(*values).on_lattice:
        kind = LatticeRule if kernel == "gaussian" else SigmoidLatticeRule
        return kind(rtol, refine=refine, cancels=cancels)
    rule = points_rule() if quadrature == "points" else sampled_rule(dim, n_points, rtol)
    return rule if kernel == "gaussian" else SigmoidNodes.like(rule)


@torch_op(lambda cloud, vectors, *_: vectors.new_empty(*vectors.shape[:2], vectors.shape[1]))
def _gram(cloud: Tensor, vectors: Tensor, frame: Tensor, settings: tuple) -> Tensor:
    if vectors.numel() == 0:
        return vectors.flatten(2) @ vectors.flatten(2).mT
    with dispatch.no_autocast():
        return _choose_rule(settings).gram(place(cloud, frame), transform(vectors, frame))


@torch_op(lambda cloud, vectors, *_: vectors)
def _apply(cloud: Tensor, vectors: Tensor, frame: Tensor, settings: tuple) -> Tensor:
    if vectors.numel() == 0:
        return vectors.clone()
    with dispatch.no_autocast():
        images = _choose_rule(settings).apply(place(cloud, frame), transform(vectors, frame))
        return transform(images, frame.T)


@torch_op(lambda cloud, *_: cloud.new_empty(len(cloud), *[cloud.shape[1] * cloud.shape[2]] * 2))
def _matrix(cloud: Tensor, frame: Tensor, settings: tuple) -> Tensor:
    n_clouds, n_points, dim = as_tensor(cloud, "cloud").shape  # NaN is refused on all devices.
    rule, size = _choose_rule(settings), n_points * dim
    if n_clouds == 0:
        return cloud.reshape(0, size, size)
    if type(rule) is LatticeRule and (dim == 3 or n_clouds * size**2 > _TINY_ENTRIES):
        with dispatch.no_autocast():
            placed = place(cloud, frame)
            return rule.matrix(placed, frame.to(placed), cloud.dtype)

    columns = torch.arange(size, device=cloud.device)
    fixed = _Settings(*settings)._replace(refine=False)  # All rows must share one lattice.

    def rows(indices: Tensor) -> Tensor:
        units = (indices[:, None] == columns).to(cloud.dtype).view(-1, n_points, dim)
        return _apply(cloud, units.expand(n_clouds, -1, -1, -1), frame, fixed).flatten(2)

    matrix = torch.cat([rows(x) for x in columns.split(chunk_size(2 * n_clouds * size))], 1)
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


class WideForm(NamedTuple):
    """A form that sums in the widest float, whatever the precision of the decoder's clouds.

    Rounding the sums would blur a pull-back's eigenvalues by epsilon times the largest one.
    Rounding only the Jacobian blurs their square roots by as much, which is far less.
    """

    form: FisherForm | EuclideanForm

    def fixed(self, rtol: float = 1.0, strict: bool = False) -> "WideForm":
        """See `FisherForm.fixed`."""
        return WideForm(self.form.fixed(rtol, strict))

    def gram(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """See `FisherForm.gram`."""
        dtype = dispatch.widest_float(cloud.device)
        return self.form.gram(cloud.to(dtype), vectors.to(dtype))
