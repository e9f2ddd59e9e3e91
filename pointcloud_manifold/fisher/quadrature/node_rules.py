r"""Quadratures for the Fisher metric whose nodes lie around the cloud's own points.

At unit bandwidth, the metric is an expectation under the cloud's density :math:`p`:

.. math:: \langle V, W \rangle = \mathbb{E}_{y \sim p}[s_V(y) s_W(y)], \qquad
    s_V(y) = \frac{\sum_j K(y - x_j) \, (y - x_j) \cdot v_j}{\sum_j K(y - x_j)}.

A draw from :math:`p` is :math:`y = x_i + z`, with :math:`i` uniform and :math:`z` standard normal.
The rules here take every :math:`i`, and replace :math:`z` by fixed offsets with fixed weights.
"""

import decimal
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from pointcloud_manifold._validation import check_positive
from pointcloud_manifold.ops.neighbors import nodes
from pointcloud_manifold.ops.neighbors.pairs import BlockFunction, Pairs, Side, negligible_beyond
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.forms import DeviceForm, Form, inner_products
from pointcloud_manifold.ops.runtime.inputs import constant_on
from pointcloud_manifold.ops.runtime.operators import pull_back

type Output = tuple[Side, tuple[int, ...]]

#: Offsets evaluated together against a point's neighbours.
_OFFSETS_AT_ONCE = 512
#: Up to this many directions, the CPU's kernel is faster than the definition's matrix products.
_MAX_FUSED = 16
#: Limits on the sampled rule's offsets, and on its nodes for one cloud.
_MIN_OFFSETS = 2**9
_MAX_OFFSETS = 2**18
_MAX_NODES = 2**28


@dataclass(frozen=True, eq=False)
class NodeRule:
    """The nodes ``cloud[i] + offsets[k]`` with weights ``weights[k] / n``, at unit bandwidth.

    Clouds ``(B, n, D)`` come in the device's widest float, in which all sums are taken.
    Vectors are ``(B, m, n, D)``; results have their dtype. Both methods are differentiable to any
    order, in memory linear in n.

    Attributes
    ----------
    offsets : ndarray of shape (M, D), or None
        None stands for the single offset zero.
    weights : ndarray, shape (M,)
        They sum to one.
    """

    offsets: np.ndarray | None
    weights: np.ndarray
    #: What `_shares` computes, as `nodes.Nodes` describes it.
    _sigmoid: ClassVar = False
    _power: ClassVar = 2

    def gram(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """Return the inner products ``(B, m, m)`` of the m directions."""
        form = self._form(cloud, vectors)
        return form.gram(cloud, vectors)[0] if form else self._gram(cloud, vectors)

    def apply(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        """Return ``H v`` for each direction, of shape ``(B, m, n, D)``."""
        form = self._form(cloud, vectors)
        return form.apply(cloud, vectors)[0] if form else self._apply(cloud, vectors)

    def _form(self, cloud: Tensor, vectors: Tensor) -> Form | None:
        """Return the fused kernel for values and first derivatives, where there is one."""
        if dispatch.uses_triton(cloud) and self.offsets is None and not self._sigmoid:
            return DeviceForm(self._all_pairs, self._gram, self._apply)
        if not dispatch.uses_numba(cloud) or vectors.shape[1] > _MAX_FUSED:
            return None
        _, n_points, dim = cloud.shape
        offsets = np.zeros((1, dim)) if self.offsets is None else np.ascontiguousarray(self.offsets)
        around = nodes.Nodes(offsets, self.weights / n_points, self._sigmoid, self._power)
        anchors, reach = self._anchors(cloud, vectors.dtype)
        cost = 1 + (vectors.shape[1] + 1) * dim // 8
        pairs = Pairs(anchors, cloud, reach, cost, target_cost=16 * cost)
        kernel = functools.partial(
            nodes.fused_pass, around, pairs, None if anchors is cloud else anchors
        )
        return Form(kernel, self._gram, self._apply, max_gram=_MAX_FUSED)

    def _all_pairs(self, cloud: Tensor, vectors: Tensor, pull: bool) -> tuple[Tensor, ...]:
        def plain(cloud: Tensor, vectors: Tensor) -> tuple[Tensor, ...]:
            shape = vectors.shape
            inputs = cloud.repeat_interleave(shape[1], 0), vectors.flatten(0, 1)[:, None].detach()
            values = self._gram(*inputs)
            gradients = pull_back(self._gram, 2, [0, 1])(*inputs, torch.ones_like(values))
            return values.view(shape[:2]), *(x.reshape(shape).to(values) for x in gradients if pull)

        name = "neighbors._all_pairs_triton:estimate"
        return dispatch.run_triton(name, (pull,), plain, cloud, vectors)

    def _gram(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        n_clouds, m = vectors.shape[:2]
        if m > _MAX_FUSED:  # Each point's share of the Gram matrix would take too much memory.
            return inner_products(vectors, self._apply(cloud, vectors.to(cloud.dtype)))
        shares = self._sum(_block_gram, cloud, vectors, ("target", (m, m)))
        gram = shares.view(m, m, n_clouds, -1).sum(-1).permute(2, 0, 1)
        return ((gram + gram.mT) / 2).to(vectors.dtype)

    def _apply(self, cloud: Tensor, vectors: Tensor) -> Tensor:
        _, m, _, dim = vectors.shape
        images = self._sum(_block_images, cloud, vectors, ("source", (m, dim)))
        return images.unflatten(-1, cloud.shape[:2]).permute(2, 0, 3, 1).to(vectors).contiguous()

    def _sum(self, block: BlockFunction, cloud: Tensor, vectors: Tensor, output: Output) -> Tensor:
        _, m, _, dim = vectors.shape
        fields = vectors.permute(1, 3, 0, 2).flatten(2).to(cloud.dtype).contiguous()
        return self.total(block, cloud, fields, output, vectors.dtype, m * (dim + 1))

    def total(
        self,
        block: BlockFunction,
        cloud: Tensor,
        columns: Tensor,
        output: Output,
        precision: torch.dtype,
        per_node: int,
    ) -> Tensor:
        """Sum ``block(offsets, weights, shares, steps, columns)`` over all nodes.

        `columns` ``(..., B n)`` holds what each neighbour carries. `output` is as for `Pairs.map`,
        less its last axis. Neighbours below the rounding of `precision` are left out. `block`
        holds `per_node` numbers for each node.
        """
        anchors, reach = self._anchors(cloud, precision)
        weights = _in_groups(self.weights / cloud.shape[1], cloud)
        offsets = (None,) if self.offsets is None else _in_groups(self.offsets, cloud)
        side, shape = output
        pairs = Pairs(
            anchors,
            cloud,
            reach,
            cost=max(len(weights[0]), per_node),
            target_cost=len(weights[0]) * per_node + math.prod(shape),
        )
        targets, sources = (x.flatten(0, 1).T.contiguous() for x in (anchors, cloud))

        def run(offsets: Tensor | None, weights: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
            padding, points, neighbours, columns = tensors
            steps = points[..., None] - neighbours
            return block(offsets, weights, self._shares(offsets, padding, steps), steps, columns)

        parts = (
            pairs.map(
                functools.partial(run, *part),
                [("target", targets), ("source", sources), ("source", columns)],
                [(side, (*shape, (targets if side == "target" else sources).shape[1]))],
            )[0]
            for part in zip(offsets, weights, strict=True)
        )
        return functools.reduce(torch.add, parts)

    @property
    def _radius(self) -> float:
        """How far a node lies from its own point, at most."""
        if self.offsets is None:
            return 0.0
        return math.sqrt(np.einsum("kd,kd->k", self.offsets, self.offsets).max())

    def _anchors(self, cloud: Tensor, precision: torch.dtype) -> tuple[Tensor, float]:
        """Return the points around which the nodes lie, and how far their neighbours reach."""
        # A node needs all neighbours that are not negligible beside its own point.
        radius = self._radius
        return cloud, radius + math.hypot(radius, negligible_beyond(cloud.shape[1], precision))

    def _shares(self, offsets: Tensor | None, padding: Tensor, steps: Tensor) -> Tensor:
        """Return each neighbour's ``-K' / (r p)`` at each node: for a Gaussian, its share of p."""
        exponents = ((steps * steps).sum(0) / -2).masked_fill(padding, -math.inf)[:, None]
        if offsets is not None:
            # |offset|^2 is common to all of a node's exponents, and drops out of their softmax.
            offsets = offsets.expand(len(padding), -1, -1)
            exponents = torch.baddbmm(exponents, -offsets, steps.transpose(0, 1))
        return exponents.softmax(-1)


def _in_groups(table: np.ndarray, like: Tensor) -> tuple[Tensor, ...]:
    """Return a table of the nodes in groups, in the dtype and on the device of `like`."""
    return constant_on(torch.from_numpy(table).to(like.dtype), like.device).split(_OFFSETS_AT_ONCE)


# The functions below see a block of G points, each with S neighbours and M nodes: offsets (M, D),
# weights (M,), shares (G, M, S), steps from the neighbours (D, G, S) and fields (m, D, G, S).


def _scores(offsets: Tensor | None, shares: Tensor, steps: Tensor, fields: Tensor) -> Tensor:
    """Return the scores (G, M, m)."""
    along_steps = (steps * fields).sum(1)
    if offsets is None:
        return (shares[:, 0] * along_steps).sum(-1).T[:, None]
    columns = torch.cat([fields, along_steps[:, None]], 1)
    means = (shares @ columns.flatten(0, 1).permute(1, 2, 0)).unflatten(-1, columns.shape[:2])
    return (means * _with_ones(offsets)[:, None]).sum(-1)


def _block_gram(offsets: Tensor | None, weights: Tensor, *block: Tensor) -> tuple[Tensor]:
    scores = _scores(offsets, *block)
    return (((scores.mT * weights) @ scores).permute(1, 2, 0),)


def _block_images(
    offsets: Tensor | None, weights: Tensor, shares: Tensor, steps: Tensor, fields: Tensor
) -> tuple[Tensor]:
    weighted = _scores(offsets, shares, steps, fields).mT * weights
    if offsets is None:
        return (weighted.transpose(0, 1)[:, None] * (shares[:, 0] * steps),)
    rows = weighted[:, :, None] * _with_ones(offsets).T
    sums = (rows.flatten(1, 2) @ shares).unflatten(1, rows.shape[1:3]).permute(1, 2, 0, 3)
    return (sums[:, :-1] + sums[:, -1:] * steps,)


def _with_ones(offsets: Tensor) -> Tensor:
    return torch.nn.functional.pad(offsets, (0, 1), value=1.0)


def points_rule() -> NodeRule:
    r"""Return the paper's estimator, whose nodes are the points themselves.

    .. math:: \langle V, W \rangle \approx \frac1n \sum_i s_V(x_i) s_W(x_i)

    This is Listing 1 divided by n. It does not converge to the Fisher metric: its rank is at most
    n, and it is zero for isolated points.

    References
    ----------
    Lee, Kim, Choi and Park, "A Statistical Manifold Framework for Point Cloud Data", Appendix F.
    """
    return NodeRule(None, np.ones(1))


def sampled_rule(dim: int, n_points: int, rtol: float) -> NodeRule:
    r"""Return a quasi-Monte Carlo rule for the Fisher metric itself, for more than 3 dimensions.

    .. math:: \langle V, W \rangle \approx \frac1n \sum_i \sum_{k=1}^M w_k
        s_V(x_i + z_k) s_W(x_i + z_k)

    The offsets :math:`z_k` are fixed scrambled Sobol points and their mirror images, adjusted to
    have unit covariance. So the rule is deterministic, smooth in the cloud, blind to the order of
    its rows and exact for isolated points. It is invariant to rotations only to within its error.

    Parameters
    ----------
    dim, n_points : int
        The clouds' D and n.
    rtol : float
        The relative error to aim for in a squared norm.

    Raises
    ------
    ValueError
        If `rtol` needs too many nodes. The message gives the tightest one allowed.

    Notes
    -----
    `rtol` is an empirical target, not a bound. M follows the largest error seen over Gaussian,
    spherical and sheet-like clouds of 4 to 96 points in 4, 5, 8 and 16 dimensions, with random and
    smooth fields and bandwidths of 0.3 to 3 MED; the median error is over ten times smaller.
    Motions that hardly change the density can have larger relative errors. M stops growing at 16
    dimensions: in 32, errors reached 1.5 times the default `rtol`.

    At ``rtol=5e-3``, M is 8,192 in 4 dimensions, 32,768 in 8, and 131,072 from 12 on. Time grows as
    M n times the number of points within about 17 bandwidths of a point, and M as
    ``rtol ** (-4 / 3)``: ask for no more accuracy than you need.
    """
    rtol = check_positive(rtol, "rtol")
    n_offsets = _MIN_OFFSETS
    while _error(dim, n_offsets) > rtol:
        if 2 * n_offsets > min(_MAX_OFFSETS, _MAX_NODES // n_points):
            tightest = decimal.Context(2, decimal.ROUND_UP).create_decimal(
                repr(_error(dim, n_offsets))
            )
            raise ValueError(
                f"rtol={rtol:g} needs too many nodes for {n_points} points in {dim} dimensions: "
                f"expected rtol >= {float(tightest):g}"
            )
        n_offsets *= 2
    return _sobol_rule(dim, n_offsets)


def _error(dim: int, n_offsets: int) -> float:
    """Return a fit to the largest relative errors measured."""
    return 5e-3 * (512 * min(dim, 16) ** 2 / n_offsets) ** 0.75


@functools.lru_cache(maxsize=4)
def _sobol_rule(dim: int, n_offsets: int) -> NodeRule:
    from scipy.stats import norm, qmc  # Slow to import, and only needed here.

    # Sobol points are multiples of 2^-30: move them off zero, to the middle of their cells.
    normal = norm.ppf(qmc.Sobol(dim, bits=30, seed=0).random(n_offsets // 2) + 2.0**-31)
    # Scores are largest in the tails, so sample a wider normal and correct by importance weights.
    widening = 1 + 0.8 / dim
    weights = np.exp((1 - widening**2) / 2 * np.square(normal).sum(axis=1))
    weights /= weights.sum()
    variances, axes = np.linalg.eigh((normal.T * weights) @ normal)
    offsets = normal @ (axes / np.sqrt(variances)) @ axes.T
    return NodeRule(np.concatenate([offsets, -offsets]), np.concatenate([weights, weights]) / 2)
