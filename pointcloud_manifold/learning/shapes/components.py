"""Principal components under an inner product that is known only by its products with vectors."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold._validation import check_count
from pointcloud_manifold.fisher.form import FisherForm
from pointcloud_manifold.fisher.warp import SmoothWarp
from pointcloud_manifold.fisher.warp_metric import fisher_operator
from pointcloud_manifold.solvers.fitting.motions import velocity_fields

#: A variance below this share of the first, or below the second number, is rounding error.
_NEGLIGIBLE, _NOTHING = 1e-7, 1e-20
#: A motion that costs less than this share of the dearest, as a sphere's spin does, is left alone.
_FREE = 1e-3


class Components(NamedTuple):
    """The leading components. The scores of vectors v are ``v @ duals.T``."""

    #: ``(k, dim)``, orthonormal under the metric G.
    vectors: Tensor
    #: ``(k, dim)``, their products with G.
    duals: Tensor
    variances: Tensor
    ratios: Tensor


def principal_components(
    vectors: Tensor, apply: Callable[[Tensor], Tensor], n_components: int | None
) -> Components:
    """Return the components of centred `vectors` ``(N, dim)``; None keeps all that have variance.

    `apply` multiplies rows by the metric. It is called once, for at most N rows, and the metric is
    neither formed nor inverted.
    """
    # These rows have the data's scatter matrix, and there are no more of them than dimensions.
    spanning = torch.linalg.qr(vectors, mode="r").R
    images = apply(spanning)
    gram = spanning @ images.T
    values, mixes = (x.flip(-1) for x in torch.linalg.eigh((gram + gram.T) / 2))
    rank = min(len(vectors) - 1, int((values > max(_NEGLIGIBLE * values[0], _NOTHING)).sum()))
    count = max(1, rank) if n_components is None else n_components
    if count > rank:
        raise ValueError(
            f"the {len(vectors)} shapes vary in only {rank} directions, too few for "
            f"{count} components: pass more shapes that differ, or a smaller n_components"
        )
    mixes = (mixes[:, :count] / values[:count].sqrt()).T
    # A component's sign is arbitrary. Let the most extreme score be positive, in any order.
    scores = mixes @ images @ vectors.T
    mixes *= scores.gather(1, scores.abs().argmax(1, keepdim=True)).sign()
    variances = values[:count] / (len(vectors) - 1)
    return Components(mixes @ spanning, mixes @ images, variances, values[:count] / gram.trace())


def warp_components(
    warp: SmoothWarp, codes: Tensor, bandwidth: float, posing: Tensor, n_components: int | None
) -> Components:
    """Return the components of `codes` under the Fisher metric at their mean, without their poses.

    Warps may turn and shift a shape a little, which is no part of its variation. `posing` marks the
    motions to project out, among those of `velocity_fields`.
    """
    mean, (n_points, dim) = codes.mean(0, keepdim=True), warp.template.shape
    product = fisher_operator(warp, mean, FisherForm(n_points, dim, bandwidth).fixed(), len(codes))

    def apply(vectors: Tensor) -> Tensor:
        return torch.cat([product(vector) for vector in vectors.split(1)])

    # An affine motion is known from the velocities of the origin and of the unit vectors.
    corners = torch.eye(1 + dim)[:, 1:].to(warp.template)
    fields = velocity_fields((corners - warp.center) / warp.radius)[posing] * warp.radius
    matrices = (corners[1:] + fields[:, 1:] - fields[:, :1]).mT
    motions = warp.then_affine(mean.expand(len(fields), -1), matrices, fields[:, 0]) - mean
    images, vectors = apply(motions), codes - mean
    shares = torch.linalg.pinv(motions @ images.T, rtol=_FREE, hermitian=True) @ images
    return principal_components(vectors - vectors @ shares.T @ motions, apply, n_components)


def check_n_components(n_components: int | None, n_shapes: int) -> None:
    """Refuse too few shapes, before any work is spent on them."""
    wanted = 1 if n_components is None else check_count(n_components, "n_components")
    if n_shapes <= wanted:
        raise ValueError(f"{wanted} components need at least {wanted + 1} shapes, got {n_shapes}")
