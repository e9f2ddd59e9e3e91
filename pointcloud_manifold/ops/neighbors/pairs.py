"""Differentiable sums over the pairs of points that a Gaussian kernel connects.

`Pairs` lists each target's close sources in blocks of bounded size, and `Pairs.map` runs a torch
function on each block. No block's intermediate results outlive it, in any order of derivative:
the derivative of a map is another map, which computes its block again.
"""

import bisect
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold.ops.neighbors._packet_tree import Trees
from pointcloud_manifold.ops.neighbors._within_numba import build, within
from pointcloud_manifold.ops.neighbors.nearest import nearest_indices
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.chunks import chunk_size, chunks
from pointcloud_manifold.ops.runtime.operators import pull_back, torch_op

type Side = Literal["target", "source"]
type BlockFunction = Callable[..., Sequence[Tensor]]

#: Targets searched at once, and the sources kept of each; those with more are searched again.
_WINDOW = 2**14
_FIRST_WIDTH = 128
#: Fewer targets are searched at once if they may have more pairs than this, so that Ctrl-C is
#: noticed soon.
_SEARCHED_PAIRS = 2**26
#: Up to this many pairs are kept between passes; more are searched for again.
_MAX_REMEMBERED = 2**23


def negligible_beyond(n_sources: int, dtype: torch.dtype) -> float:
    """Return the distance at which `n_sources` unit Gaussian weights sum to a rounding error."""
    return math.sqrt(2 * math.log(n_sources / torch.finfo(dtype).eps))


class Block(NamedTuple):
    """G targets, each with all of its sources. Rows count through the whole batch."""

    #: (G,): rows of the targets.
    targets: Tensor
    #: (G, S): rows of their sources; padding repeats the first.
    sources: Tensor
    #: (G, S): true where `sources` is padding.
    padding: Tensor


class Pairs:
    """Each target with the sources at squared distance at most ``nearest**2 + reach**2``.

    These are the sources whose unit Gaussian weight is at least ``exp(-reach**2 / 2)`` times the
    target's largest, so every target has at least one. Only the CPU searches for them. On other
    devices a search would make the host wait, so each target gets all the sources of its cloud.

    Parameters
    ----------
    targets : Tensor, shape (B, q, D)
    sources : Tensor, shape (B, n, D)
        With n >= 1, in the dtype and on the device of `targets`. On the CPU, both are finite.
    reach : float
    cost : int
        How many numbers per pair the mapped functions hold in their largest tensor.
    target_cost : int
        And how many per target.
    """

    def __init__(
        self, targets: Tensor, sources: Tensor, reach: float, cost: int, target_cost: int = 0
    ) -> None:
        self._targets, self._sources = targets.detach().flatten(0, 1), sources.detach()
        self._per_cloud, self._targets_are_sources = targets.shape[1], targets is sources
        self._reach, self._cost, self._target_cost = reach, cost, target_cost
        self._remembered: list[Block] | None = None

    @functools.cached_property
    def _trees(self) -> Trees:
        return build(self._sources)

    @functools.cached_property
    def _limits(self) -> Tensor:
        """The largest squared distance ``(B q,)`` of each target's sources."""
        targets, (n_clouds, _, dim) = self._targets, self._sources.shape
        if self._targets_are_sources:
            return targets.new_full((len(targets),), self._reach**2)
        rows = nearest_indices(targets.reshape(n_clouds, -1, dim), self._sources)
        gaps = targets - self._sources.take_along_dim(rows[..., None], 1).flatten(0, 1)
        # The margin keeps the nearest source in, however the search rounds its distance.
        margin = 1 + 4 * dim * torch.finfo(targets.dtype).eps
        return margin * gaps.square().sum(1) + self._reach**2

    def __iter__(self) -> Iterator[Block]:
        if not dispatch.uses_numba(self._sources):
            return self._all_pairs()
        return self._search() if self._remembered is None else iter(self._remembered)

    def _all_pairs(self) -> Iterator[Block]:
        n, device = self._sources.shape[1], self._sources.device
        parts = chunks(len(self._targets), 4 * (n * self._cost + self._target_cost), device)
        for part in parts if len(self._targets) else ():
            rows = torch.arange(part.start, part.stop, device=device)
            sources = (rows // self._per_cloud * n)[:, None] + torch.arange(n, device=device)
            yield Block(rows, sources, torch.zeros_like(sources, dtype=torch.bool))

    def _search(self) -> Iterator[Block]:
        window = min(_WINDOW, 1 + _SEARCHED_PAIRS // self._sources.shape[1])
        blocks, size, stop = [], 0, 0
        while stop < len(self._targets):
            start, stop, before = stop, min(stop + window, len(self._targets)), size
            for block in self._find(start, stop):
                size += block.sources.numel()
                if size <= _MAX_REMEMBERED:
                    blocks.append(block)
                yield block
            window = min(_WINDOW, 1 + _SEARCHED_PAIRS * (stop - start) // (size - before))
        if size <= _MAX_REMEMBERED:
            self._remembered = blocks

    def _find(self, start: int, stop: int) -> Iterator[Block]:
        points, first_width = self._targets[start:stop], min(_FIRST_WIDTH, self._sources.shape[1])
        clouds = torch.arange(start, stop, device=points.device) // self._per_cloud
        limits = self._limits[start:stop]
        found, counts = within(self._trees, points, clouds, limits, first_width)
        # Targets with similar numbers of sources share a block, so that little of it is padding.
        counts, order = counts.sort(stable=True)
        widths = counts.tolist()
        for first, last in self._split(widths):
            rows, width = order[first:last], widths[last - 1]
            if width <= first_width:
                sources = found[:, :width].index_select(0, rows)
            else:
                sources, _ = within(self._trees, points[rows], clouds[rows], limits[rows], width)
            padding = sources < 0
            yield Block(start + rows, torch.where(padding, sources[:, :1], sources), padding)

    def _split(self, widths: list[int]) -> Iterator[tuple[int, int]]:
        """Cut ascending `widths` into the longest runs that fit the budget, or single targets."""
        last, budget = len(widths), chunk_size(2, in_cache=True)
        while last:
            width = widths[last - 1]
            first = last - max(1, budget // (width * self._cost + self._target_cost))
            # A block is at most half padding, unless it is too small for that to matter.
            if width * self._cost * last > budget // 16:
                first = max(first, bisect.bisect_left(widths, width / 2))
            first = max(first, 0)
            yield first, last
            last = first

    def map(
        self,
        function: BlockFunction,
        inputs: Sequence[tuple[Side, Tensor]],
        outputs: Sequence[tuple[Side, tuple[int, ...]]],
    ) -> tuple[Tensor, ...]:
        """Sum the results of `function` over all blocks, differentiably to any order.

        The last axis of each input and output runs over the B * q targets or the B * n sources,
        as its side says. `function` sees that axis as ``(G,)`` or as ``(G, S)``.

        Parameters
        ----------
        function : callable
            ``function(padding, *inputs)`` returns a sequence of outputs for one block. It must
            neither depend on the inputs where ``padding`` ``(G, S)`` is true, nor be nonzero there.
        inputs : sequence of (side, Tensor)
            Of one dtype, which the outputs share.
        outputs : sequence of (side, shape)

        Returns
        -------
        tuple of Tensor
        """
        sides = [side for side, _ in inputs]
        totals = _map(self, function, sides, outputs, *(tensor for _, tensor in inputs))
        return (totals,) if isinstance(totals, Tensor) else totals


def _map_backward(*arguments: Any) -> tuple[Tensor | None, ...]:
    """Return the gradients of `_map`, which are a map of the function's own gradients."""
    split = next(index for index, x in enumerate(arguments) if not isinstance(x, Tensor))
    cotangents, (_, pairs, function, sides, outputs, *tensors) = (
        arguments[:split],
        arguments[split:],
    )
    wanted = [index for index, x in enumerate(tensors) if x.requires_grad]
    all_sides = [*sides, *(side for side, _ in outputs)]
    gradients = iter(
        pairs.map(
            pull_back(function, 1 + len(tensors), [1 + index for index in wanted]),
            list(zip(all_sides, [*tensors, *cotangents], strict=True)),
            [(sides[index], tensors[index].shape) for index in wanted],
        )
    )
    return *[None] * 4, *(next(gradients) if x.requires_grad else None for x in tensors)


@torch_op(backward=_map_backward)
def _map(
    pairs: Pairs,
    function: BlockFunction,
    sides: Sequence[Side],
    outputs: Sequence[tuple[Side, tuple[int, ...]]],
    *tensors: Tensor,
) -> tuple[tuple[Tensor, ...], tuple]:
    inputs = [tensor.detach().contiguous() for tensor in tensors]
    totals = tuple(inputs[0].new_zeros(shape) for _, shape in outputs)
    with dispatch.no_autocast():
        for block in pairs:
            rows = {"target": block.targets, "source": block.sources}
            parts = [_take(t, rows[side]) for side, t in zip(sides, inputs, strict=True)]
            results = function(block.padding, *parts)
            for (side, _), total, result in zip(outputs, totals, results, strict=True):
                _add(total, rows[side], result)
    return totals, ()


def _take(tensor: Tensor, rows: Tensor) -> Tensor:
    lead = tensor.shape[:-1]
    return tensor.gather(-1, rows.flatten().expand(*lead, -1)).view(*lead, *rows.shape)


def _add(total: Tensor, rows: Tensor, values: Tensor) -> None:
    index = rows.flatten().expand(*total.shape[:-1], -1)
    total.scatter_add_(-1, index, values.reshape(index.shape))
