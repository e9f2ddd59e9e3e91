"""The Fisher form at nodes placed around anchor points, with its gradient, in one CPU kernel.

A node ``anchor + z`` sees a neighbour at ``u = step + z``. With ``s = -K' / r`` it sums
``p = sum K`` and ``q_a = sum s u . v_a``, and adds ``weight q_a q_b / p ** power`` to the form.
Both ``|u|^2 - |z|^2`` and ``u . v_a`` are affine in z. A *channel* holds the D + 1 coefficients of
one of them, each as a vector with a lane for each of a *group* of neighbours.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pointcloud_manifold.ops.neighbors.pairs import Pairs
from pointcloud_manifold.ops.runtime.jit import inline, kernel
from pointcloud_manifold.ops.runtime.simd import (
    WIDE,
    address,
    advance,
    full,
    load,
    store,
    sums,
    zeros,
)
from pointcloud_manifold.ops.runtime.simd_math import at_least, exp, sqrt
from pointcloud_manifold.ops.runtime.threads import parallel_for

#: The squared distance of the lanes that hold no neighbour.
_FAR = 1e6
#: Below this squared distance, the sigmoid kernel's terms are treated as constant.
_NEAR = 1e-10


class Nodes(NamedTuple):
    """The nodes around each anchor, and their integrand."""

    offsets: NDArray  #: (M, D)
    weights: NDArray  #: (M,)
    sigmoid: bool  #: the kernel is ``sech r``, and else ``exp(-r^2 / 2)``
    power: int


def fused_pass(
    nodes: Nodes,
    pairs: Pairs,
    anchors: Tensor | None,
    clouds: Tensor,
    vectors: Tensor,
    mix: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the Gram matrices and their gradients as a `Form.kernel` does, summed in float64.

    Without `anchors`, the points are the anchors, so the nodes move with them.
    """
    n_clouds, m, n_points, dim = vectors.shape
    pull = mix is not None
    targets, points = (
        x.detach().flatten(0, 1).contiguous().numpy()
        for x in (clouds if anchors is None else anchors, clouds)
    )
    fields = vectors.detach().transpose(1, 2).flatten(0, 1).double().contiguous().numpy()
    mixes = np.full((n_clouds, m, m), 0 if mix is None else mix.detach().numpy(), np.float64)
    gram, gradients = np.zeros((n_clouds, m, m)), np.zeros((len(points) * pull, m + 1, dim))
    inputs, per_node = (targets, points, fields, mixes), (m + 1) * (dim + 1) * (1 + pull) * 1.5e-10
    for rows, sources, padding in pairs:
        block = rows.numpy(), sources.contiguous().numpy(), (~padding).sum(1).numpy()
        n_groups = -(-sources.shape[1] // WIDE) * pull
        parts = np.zeros((len(rows), m, m)), np.empty((len(rows), n_groups, m + 1, dim, WIDE))
        task = functools.partial(_run, tuple(nodes), inputs, block, parts)
        parallel_for(task, len(rows), sources.numel() * (len(nodes.weights) + 4) * per_node)
        _collect(block, parts, anchors is None, n_points, gram, gradients)
    both = torch.from_numpy(gradients).view(n_clouds, n_points * pull, m + 1, dim)
    d_vectors = both[:, :, 1:].transpose(1, 2).to(vectors.dtype).contiguous()
    return torch.from_numpy(gram).to(vectors.dtype), both[:, :, 0].contiguous(), d_vectors


@inline
def _total(vector: Any) -> float:
    low, high = sums(vector)
    return low + high


@inline
def _affine(channel: Any, z: Any, dim: int) -> Any:
    """Return a channel's values at the offset `z`."""
    total = load(channel, dim * WIDE)
    for axis in range(dim):
        total += load(channel, axis * WIDE) * z[axis]
    return total


@inline
def _add_affine(channel: Any, z: Any, dim: int, factor: Any) -> None:
    """Add `factor` times the derivative of `_affine` to the channel."""
    store(channel, dim * WIDE, load(channel, dim * WIDE) + factor)
    for axis in range(dim):
        store(channel, axis * WIDE, load(channel, axis * WIDE) + factor * z[axis])


@inline
def _profile(squared: Any, sigmoid: bool) -> tuple[Any, Any, Any]:
    """Return ``K``, ``s = -K' / r`` and ``-s' / r``."""
    if not sigmoid:
        value = exp(squared * -0.5)
        return value, value, value
    radius = sqrt(at_least(squared, _NEAR))
    decay = exp(radius * -1.0)
    divisor = decay * decay + 1.0
    both = full(radius, 1.0) / (divisor * radius)
    value, inverse = decay * radius * both * 2.0, both * divisor
    tanh = full(radius, 1.0) - value * decay
    slope = value * tanh * inverse
    return value, slope, (slope + value * (tanh * tanh * 2.0 - 1.0)) * inverse * inverse


@inline
def _integrate(
    nodes: Any, work: Any, n_groups: int, m: int, dim: int, mix: Any, pull: bool, share: Any
) -> None:
    """Add one anchor's nodes to `share`. If `pull`, also sum the gradients in the channels.

    `work` is scratch space. For the present node, `kept` holds each group's s, ``-s' / r`` and
    ``u . v_a``. `rates` holds the sums q_a, and `pulls` the form's derivatives in those.
    """
    offsets, weights, sigmoid, power = nodes
    channels, d_channels, kept, rates, pulls = work
    size = (dim + 1) * WIDE
    for node in range(len(weights)):
        z, length = advance(address(offsets), node * dim), 0.0
        for axis in range(dim):
            length += z[axis] * z[axis]
        density = zero = full(load(channels, 0), 0.0)
        for group in range(n_groups):
            squared = _affine(advance(channels, group * (m + 1) * size), z, dim) + length
            value, slope, curve = _profile(squared, sigmoid)
            density += value
            store(kept, group * (m + 2) * WIDE, slope)
            store(kept, (group * (m + 2) + 1) * WIDE, curve)
        for a in range(m):
            total = zero
            for group in range(n_groups):
                along = _affine(advance(channels, (group * (m + 1) + a + 1) * size), z, dim)
                store(kept, (group * (m + 2) + a + 2) * WIDE, along)
                total += along * load(kept, group * (m + 2) * WIDE)
            rates[a] = _total(total)
        inverse = 1 / _total(density)
        weight, d_density = weights[node] * (inverse * inverse if power == 2 else inverse), 0.0
        for a in range(m):
            mixed = 0.0
            for b in range(m):
                share[a * m + b] += rates[a] * rates[b] * weight
                mixed += mix[a * m + b] * rates[b] * weight
            pulls[a] = 2 * mixed
            d_density -= power * mixed * rates[a] * inverse
        for group in range(n_groups if pull else 0):
            here = advance(kept, group * (m + 2) * WIDE)
            there = advance(d_channels, group * (m + 1) * size)
            slope, d_slope = load(here, 0), zero
            for a in range(m):
                d_slope += load(here, (a + 2) * WIDE) * pulls[a]
                _add_affine(advance(there, (a + 1) * size), z, dim, slope * pulls[a])
            _add_affine(there, z, dim, (slope * d_density + load(here, WIDE) * d_slope) * -0.5)


@inline
def _set_group(group: Any, anchor: Any, inputs: Any, sources: Any, m: int, dim: int) -> None:
    """Write the channels of the `sources`: a pointer to rows, and how many are left."""
    (points, fields), (rows, count), size = inputs, sources, (dim + 1) * WIDE
    zero = full(load(group, 0), 0.0)
    for index in range(0, (m + 1) * size, WIDE):
        store(group, index, zero)
    store(group, dim * WIDE, full(zero, _FAR))
    for lane in range(min(count, WIDE)):
        row, group[dim * WIDE + lane] = rows[lane], 0.0
        for axis in range(dim):
            group[axis * WIDE + lane] = 2 * (anchor[axis] - points[row * dim + axis])
            for a in range(m):
                group[(a + 1) * size + axis * WIDE + lane] = fields[(row * m + a) * dim + axis]
    for a in range(m + 1):
        channel = advance(group, a * size)
        total = load(channel, dim * WIDE)
        for axis in range(dim):
            total += load(channel, axis * WIDE) * load(group, axis * WIDE) * (0.5 if a else 0.25)
        store(channel, dim * WIDE, total)


@inline
def _pull_group(group: Any, d_group: Any, pulls: Any, m: int, dim: int) -> None:
    """Turn the derivatives in a group's channels into those in its points and their fields."""
    size = (dim + 1) * WIDE
    for axis in range(dim):
        step = load(group, axis * WIDE) * 0.5
        total = (load(d_group, axis * WIDE) + load(d_group, dim * WIDE) * step) * -2.0
        for a in range(1, m + 1):
            d_constant = load(d_group, a * size + dim * WIDE)
            d_field = load(d_group, a * size + axis * WIDE) + d_constant * step
            store(pulls, (a * dim + axis) * WIDE, d_field)
            total -= d_constant * load(group, a * size + axis * WIDE)
        store(pulls, axis * WIDE, total)


@inline
def _visit(
    nodes: Any, inputs: Any, block: Any, parts: Any, work: Any, g: int, m: int, dim: int
) -> None:
    """Write anchor g's share of the Gram matrix, and of its neighbours' gradients."""
    (targets, points, fields, mixes), (rows, sources, counts) = inputs, block
    shares, pulls = parts
    n_groups, size = -(-counts[g] // WIDE), (m + 1) * (dim + 1) * WIDE
    anchor, columns = advance(address(targets), rows[g] * dim), (address(points), address(fields))
    for group in range(n_groups):
        near = advance(address(sources), g * sources.shape[1] + group * WIDE)
        channels = advance(work[0], group * size)
        _set_group(channels, anchor, columns, (near, counts[g] - group * WIDE), m, dim)
        for index in range(group * size, (group + 1) * size):
            work[1][index] = 0.0
    mix = advance(address(mixes), sources[g, 0] * len(mixes) // len(points) * m * m)
    share, pull = advance(address(shares), g * m * m), pulls.shape[1] > 0
    _integrate(nodes, work, n_groups, m, dim, mix, pull, share)
    for group in range(n_groups if pull else 0):
        there = advance(address(pulls), (g * pulls.shape[1] + group) * (m + 1) * dim * WIDE)
        _pull_group(advance(work[0], group * size), advance(work[1], group * size), there, m, dim)


@kernel
def _run(nodes: Any, inputs: Any, block: Any, parts: Any, begin: int, end: int) -> int:
    """Visit a block's anchors from `begin` to `end`."""
    _, m, dim = inputs[2].shape
    size = -(-block[1].shape[1] // WIDE) * (m + 1) * (dim + 1) * WIDE
    memory = zeros((3 * size + 2 * m,), np.float64)
    start, rates = address(memory), advance(address(memory), 3 * size)
    work = start, advance(start, size), advance(start, 2 * size), rates, advance(rates, m)
    for g in range(begin, end):
        if m == 1 and dim == 3:  # The compiler unrolls the loops of the usual sizes.
            _visit(nodes, inputs, block, parts, work, g, 1, 3)
        else:
            _visit(nodes, inputs, block, parts, work, g, m, dim)
    return len(memory)  # This last use keeps `memory` alive until here.


@kernel
def _collect(
    block: Any, parts: Any, moving: bool, n_points: int, gram: NDArray, gradients: NDArray
) -> None:
    """Add a block's `parts` to the totals, on one thread so that the order is fixed."""
    (rows, sources, counts), (shares, pulls) = block, parts
    _, n_groups, n_channels, dim, _ = pulls.shape
    size, totals = n_channels * dim, address(gradients)
    for g in range(len(rows)):
        for a in range(gram.shape[1]):
            for b in range(gram.shape[1]):
                gram[sources[g, 0] // n_points, a, b] += shares[g, a, b]
        for group in range(min(n_groups, -(-counts[g] // WIDE))):
            part = advance(address(pulls), (g * n_groups + group) * size * WIDE)
            near = advance(address(sources), g * sources.shape[1] + group * WIDE)
            for lane in range(min(WIDE, counts[g] - group * WIDE)):
                total = advance(totals, near[lane] * size)
                for index in range(size):
                    total[index] += part[index * WIDE + lane]
            for axis in range(dim if moving else 0):  # Moving all points alike changes nothing.
                totals[rows[g] * size + axis] -= _total(load(part, axis * WIDE))
