"""Differentiable sums over the pairs of points that a Gaussian kernel connects.

`Pairs` lists each target's close sources in blocks of bounded size, and `Pairs.map` runs a torch
function on each block. No block's intermediate results outlive it, in any order of derivative:
the derivative of a map is another map, which computes its block again.
"""

import bisect
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pointcloud_manifold.ops.neighbors import _tree, _tree_numba
from pointcloud_manifold.ops.runtime import dispatch
from pointcloud_manifold.ops.runtime.transforms import pull_back

Side = Literal["target", "source"]
BlockFunction = Callable[..., Sequence[Tensor]]

#: Numbers in a block's largest tensor: cache-sized on the CPU, launch-saving elsewhere.
_CPU_BLOCK_ELEMENTS = 2**17
_DEVICE_BLOCK_ELEMENTS = 2**24
#: Targets searched at once, and the sources kept of each; those with more are searched again.
_WINDOW = 2**14
_FIRST_WIDTH = 128
#: Fewer targets are searched at once if they may have more pairs than this: Ctrl-C has to wait.
_SEARCHED_PAIRS = 2**26
#: Up to this many pairs are remembered between passes; more are searched for again.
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
    target's largest, so every target has at least one.

    Parameters
    ----------
    targets : Tensor, shape (B, q, D)
    sources : Tensor, shape (B, n, D)
        Finite, with n >= 1, in the dtype and on the device of `targets`.
    reach : float
    cost : int
        How many numbers per pair the mapped functions hold in their largest tensor.
    target_cost : int
        And how many per target.
    """

    def __init__(
        self, targets: Tensor, sources: Tensor, reach: float, cost: int, target_cost: int = 0
    ) -> None:
        self._search = _tree_numba if dispatch.uses_numba(sources) else _tree
        self._tree = _tree.build_tree(sources.detach()) if len(sources) else None
        self._targets = targets.detach().flatten(0, 1)
        self._per_cloud = targets.shape[1]
        self._targets_are_sources = targets is sources
        self._reach = reach
        self._first_window = min(_WINDOW, 1 + _SEARCHED_PAIRS // sources.shape[1])
        self._first_width = min(_FIRST_WIDTH, sources.shape[1])
        on_cpu = sources.device.type == "cpu"
        self._budget = _CPU_BLOCK_ELEMENTS if on_cpu else _DEVICE_BLOCK_ELEMENTS
        self._cost, self._target_cost = cost, target_cost
        self._remembered: list[Block] | None = None

    def __iter__(self) -> Iterator[Block]:
        if self._remembered is not None:
            yield from self._remembered
            return
        blocks, size, stop, window = [], 0, 0, self._first_window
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
        assert self._tree is not None
        points = self._targets[start:stop]
        clouds = torch.arange(start, stop, device=points.device) // self._per_cloud
        limits = points.new_full((len(points),), self._reach**2)
        if not self._targets_are_sources:
            # The margin keeps the nearest source in, however its distance is rounded next time.
            margin = 1 + 4 * points.shape[1] * torch.finfo(points.dtype).eps
            limits += margin * self._search.nearest(self._tree, points, clouds)
        found, counts = self._search.within(self._tree, points, clouds, limits, self._first_width)
        # Targets with like numbers of sources share a block, so that little of it is padding.
        counts, order = counts.sort(stable=True)
        widths = counts.tolist()
        for first, last in self._split(widths):
            rows, width = order[first:last], widths[last - 1]
            if width <= self._first_width:
                sources = found[:, :width].index_select(0, rows)
            else:
                sources, _ = self._search.within(
                    self._tree, points[rows], clouds[rows], limits[rows], width
                )
            padding = sources < 0
            yield Block(start + rows, torch.where(padding, sources[:, :1], sources), padding)

    def _split(self, widths: list[int]) -> Iterator[tuple[int, int]]:
        """Cut ascending `widths` into the longest runs that fit the budget, or single targets."""
        last = len(widths)
        while last:
            width = widths[last - 1]
            first = last - max(1, self._budget // (width * self._cost + self._target_cost))
            # A block is at most half padding, unless it is too small for that to matter.
            if width * self._cost * last > self._budget // 16:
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
        return _Map.apply(self, function, sides, outputs, *(tensor for _, tensor in inputs))


class _Map(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        pairs: Pairs,
        function: BlockFunction,
        sides: Sequence[Side],
        outputs: Sequence[tuple[Side, tuple[int, ...]]],
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.arguments = pairs, function, sides, outputs
        ctx.save_for_backward(*tensors)
        inputs = [tensor.detach().contiguous() for tensor in tensors]
        totals = tuple(inputs[0].new_zeros(shape) for _, shape in outputs)
        with dispatch.no_autocast():
            for block in pairs:
                rows = {"target": block.targets, "source": block.sources}
                parts = [_take(t, rows[side]) for side, t in zip(sides, inputs, strict=True)]
                results = function(block.padding, *parts)
                for (side, _), total, result in zip(outputs, totals, results, strict=True):
                    _add(total, rows[side], result)
        return totals

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        pairs, function, sides, outputs = ctx.arguments
        inputs = list(zip(sides, ctx.saved_tensors, strict=True))
        needed = ctx.needs_input_grad[-len(inputs) :]
        wanted = [index for index, need in enumerate(needed) if need]
        gradients = iter(
            pairs.map(
                pull_back(function, 1 + len(inputs), [1 + index for index in wanted]),
                inputs + [(side, c) for (side, _), c in zip(outputs, cotangents, strict=True)],
                [(sides[index], inputs[index][1].shape) for index in wanted],
            )
        )
        return None, None, None, None, *(next(gradients) if need else None for need in needed)


def _take(tensor: Tensor, rows: Tensor) -> Tensor:
    lead = tensor.shape[:-1]
    return tensor.gather(-1, rows.flatten().expand(*lead, -1)).view(*lead, *rows.shape)


def _add(total: Tensor, rows: Tensor, values: Tensor) -> None:
    index = rows.flatten().expand(*total.shape[:-1], -1)
    total.scatter_add_(-1, index, values.reshape(index.shape))
