"""The file format of saved models and checkpoints: safetensors, with JSON in its metadata.

The JSON header names the kind of file and the format's version. Every version stays readable.

1. The header may hold a checksum, which covers only the bytes of the tensors.
2. The checksum is a metadata entry of its own. It covers the header's text, and the names, dtypes,
   shapes and bytes of the tensors.
3. The estimators have new settings and defaults: see their ``_EARLIER_SETTINGS``. A checkpoint also
   holds a whole model.
"""

import contextlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pointcloud_manifold._atomic import replacing
from pointcloud_manifold._validation import PathLike, as_path

VERSION = 3
_HEADER_KEY, _CHECKSUM_KEY = "pointcloud_manifold", "pointcloud_manifold.crc32"


def write_file(
    path: PathLike, kind: str, header: dict[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Replace `path` in one step. `kind` says what it holds, as in "saved PartSegmenter"."""
    path = as_path(path, "path").resolve()
    if path.is_dir() or not path.parent.is_dir():
        raise ValueError(f"path must name a file in an existing folder, got '{path}'")
    text, tensors = json.dumps({"kind": kind, "version": VERSION} | header), cpu_copies(tensors)
    metadata = {_HEADER_KEY: text, _CHECKSUM_KEY: _checksum(text, tensors)}
    with replacing(path) as file:
        file.write(safetensors.torch.save(tensors, metadata))


@contextlib.contextmanager
def read_file(
    path: PathLike, kind: str, *other_kinds: str
) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
    """Yield the header and the tensors. A ``KeyError`` or ``TypeError`` is reported as damage."""
    path = as_path(path, "path")
    if path.is_dir():
        raise ValueError(f"path must name a {kind} file, got the folder '{path}'")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            if _HEADER_KEY not in metadata:
                raise ValueError(f"'{path}' holds another program's tensors, expected a {kind}")
            tensors = cpu_copies({name: file.get_tensor(name) for name in names})
        header = json.loads(metadata[_HEADER_KEY])
        if header["version"] > VERSION:
            raise ValueError(
                f"'{path}' has format version {header['version']}, and this release reads up to "
                f"{VERSION}: upgrade pointcloud_manifold"
            )
        if not _is_intact(metadata, header, tensors):
            raise ValueError(f"'{path}' is a damaged {kind} file: it does not match its checksum")
        if header["kind"] not in (kind, *other_kinds):
            raise ValueError(f"'{path}' holds a {header['kind']}, expected a {kind}")
        yield header, tensors
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"'{path}' is truncated, or is no {kind} file (which is safetensors): {error}"
        ) from error
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"'{path}' is a damaged {kind} file: {error!r}") from error


def _is_intact(
    metadata: dict[str, str], header: dict[str, Any], tensors: Mapping[str, Tensor]
) -> bool:
    # Two separate marks must both say "version 1", so that damage to one cannot skip the check.
    if header["version"] == 1 and _CHECKSUM_KEY not in metadata:
        return "checksum" not in header or header["checksum"] == _crc32(tensors)
    return metadata.get(_CHECKSUM_KEY) == _checksum(metadata[_HEADER_KEY], tensors)


def _checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    layout = sorted([name, str(x.dtype), list(x.shape)] for name, x in tensors.items())
    return str(_crc32(tensors, zlib.crc32(json.dumps([text, layout]).encode())))


def _crc32(tensors: Mapping[str, Tensor], value: int = 0) -> int:
    """Continue the CRC-32 `value` over the tensors, in the order of their names."""
    for name in sorted(tensors):
        if tensors[name].numel():
            value = zlib.crc32(tensors[name].view(-1).view(torch.uint8).numpy().data, value)
    return value


def cpu_copies(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies on the CPU, which share no memory even where weights are tied."""
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"only tensors can be saved, got a {type(value).__name__} as {name!r}")
    return {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in tensors.items()
    }


def with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, by the rest of their names."""
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
