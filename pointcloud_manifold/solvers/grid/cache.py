"""Keep the tables of a solver, and tell whether a latent metric is still one that was tabulated.

Torch's version counters cannot tell: fused optimizers and writes through ``.data`` leave them
alone. Nor can a few decoded clouds, since a change may be confined to a small part of the region.
So one call of the decoder is watched, and all that enters it is noted: weights, buffers, and the
tensors and numbers of a closure. The clouds then cover what torch does not see.

That call costs more than the answer for one pair. For one pair it is therefore left out if the
decoder is a module that holds only tensors and plain values, and none of them has changed.
"""

import dataclasses
import threading
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pointcloud_manifold.fisher.pullback import Pullback
from pointcloud_manifold.ops.runtime.dispatch import no_autocast
from pointcloud_manifold.solvers.grid.region import Region
from pointcloud_manifold.solvers.grid.table import Table
from pointcloud_manifold.solvers.protocol import Metric, is_smooth

#: The tables that are kept, so that a few spaces can share a solver.
_MAX_TABLES = 4
#: Clouds that differ by more than this share of their extent, beyond rounding, have changed.
_CHANGE = 1e-5
#: A tensor with more entries is noted by a checksum of each row.
_MAX_ENTRIES = 2048
#: Keeps two threads from tabulating the same metric.
_TABULATING = threading.RLock()


class TableCache:
    """The tables over the region of `codes`. It holds no decoder, and so can always be pickled."""

    def __init__(self, codes: NDArray, resolution: int) -> None:
        self.region, self.resolution, self._probes = Region(codes), resolution, codes[[0, -1]]
        self._tables: list[tuple[_Fingerprint, Table]] = []
        self._last: tuple[list[Any], Table] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}  # That holds the decoder's classes.

    def check_suits(self, metric: Metric) -> None:
        """Refuse a metric that cannot be tabulated over this region."""
        if not isinstance(metric, Pullback) or is_smooth(metric):
            raise ValueError("GridSolver serves only a decoder's LatentSpace: use SecantSolver")
        if metric.decoder.dim != self.region.dim:
            raise ValueError(
                f"GridSolver was given codes of length {self.region.dim}, but those of the space "
                f"have length {metric.decoder.dim}"
            )

    def get(self, metric: Any, like: Tensor, one_pair: bool = False) -> Table:
        """Return the table of `metric` as it is now. Codes get the dtype and device of `like`."""
        state, last = _Recorder(), self._last
        state.note([vars(metric.form), metric.decoder.key, metric.decoder.function])
        is_plain = not (state.met_other_objects or metric.decoder.calls_other_modules)
        if one_pair and is_plain and last is not None and last[0] == state.inputs:
            return last[1]
        with _TABULATING, torch.no_grad(), no_autocast():
            current = _Fingerprint(metric, like.new_tensor(self._probes))
            table = next((x for known, x in self._tables if known.matches(current)), None)
            if table is None:
                unscaled = dataclasses.replace(metric, scale=1.0)
                table = Table(unscaled, self.region, self.resolution, like)
                self._tables = [(current, table), *self._tables[: _MAX_TABLES - 1]]
        self._last = (state.inputs, table) if is_plain else None
        return table


class _Fingerprint:
    """What decides `metric`, apart from its scale, as seen while `codes` are decoded."""

    def __init__(self, metric: Pullback, codes: Tensor) -> None:
        recorder, module = _Recorder(codes), metric.decoder.module
        with recorder:
            clouds = metric.decoder(codes)
        recorder.note([vars(metric.form)])
        if module is not None:  # The branches that these codes did not take went unseen.
            recorder.note([*module.parameters(), *module.buffers()])
        self._inputs, self._clouds = recorder.inputs, np.nan_to_num(clouds.cpu().numpy())

    def matches(self, other: "_Fingerprint") -> bool:
        ours, theirs = self._clouds, other._clouds
        if self._inputs != other._inputs or ours.shape != theirs.shape:
            return False
        rounding = 10 * np.finfo(ours.dtype).eps
        return np.allclose(ours, theirs, rounding, _CHANGE * np.ptp(ours, axis=(0, 1)).max())


class _Recorder(TorchFunctionMode):
    """Collect the numbers that torch functions get, and the tensors that none of them has made."""

    def __init__(self, *ignored: Tensor) -> None:
        super().__init__()
        self.inputs: list[Any] = []
        self.met_other_objects = False
        # Holding the objects keeps their ids from being reused.
        self._known: dict[int, Any] = {id(x): x for x in ignored}

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self.note([*args, *(kwargs or {}).values()])
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple | list) else [result]:
            self._known[id(value)] = value
        return result

    def note(self, values: Iterable[Any]) -> None:
        """Add `values`, and whatever they hold, to the inputs."""
        for value in values:
            if isinstance(value, dict | tuple | list | set):
                if value:  # Most of a module's attributes are empty tables of hooks.
                    self.note(value.values() if isinstance(value, dict) else value)
            elif isinstance(value, int | float | str | None):
                self.inputs.append(repr(value))  # Unlike the number, the text of NaN equals itself.
            elif isinstance(value, np.ndarray | np.generic):
                self.inputs.append(value.tobytes())
            elif not isinstance(value, Tensor | nn.Module):
                self.met_other_objects = True
            elif id(value) not in self._known:
                self._known[id(value)] = value
                if isinstance(value, Tensor):
                    self.inputs.append(_checksums(value))
                else:
                    self.inputs.append(type(value))
                    self.note([vars(value)])


def _checksums(tensor: Tensor) -> bytes:
    """Return a tensor's bits, or those of its product with an irregular vector."""
    values = tensor.detach().to_dense()
    if values.numel() > _MAX_ENTRIES and values.is_floating_point():
        rows = values.reshape(max(len(values), values.shape[-1]), -1)
        values = rows @ torch.arange(rows.shape[1], device=rows.device).cos().to(rows)
    flat = values.flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).cpu().numpy().tobytes()
