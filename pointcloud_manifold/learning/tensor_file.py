"""Versioned files of tensors and JSON: safetensors, with the JSON in its metadata."""

import contextlib
import json
import pathlib
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from pointcloud_manifold._atomic import replacing
from pointcloud_manifold._validation import PathLike, as_path

_KEY = "pointcloud_manifold"


class Format(NamedTuple):
    """What a file holds, and the version that is written. All earlier ones must stay readable."""

    kind: str
    version: int

    def write(self, path: PathLike, header: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
        """Replace `path` in one step, so that a failure leaves what was there before."""
        path = as_path(path, "path").resolve()
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"path must name a file in an existing folder, got '{path}'")
        tensors = copied(tensors)
        about = {"kind": self.kind, "version": self.version, "checksum": _checksum(tensors)}
        content = safetensors.torch.save(tensors, {_KEY: json.dumps(about | header)})
        with replacing(path) as file:
            file.write(content)

    @contextlib.contextmanager
    def reading(self, path: PathLike) -> Iterator[tuple[dict[str, Any], dict[str, Tensor]]]:
        """Yield the header and the tensors. An entry that the block misses counts as damage."""
        path = as_path(path, "path")
        if path.is_dir():
            raise ValueError(f"path must name a {self.kind} file, got the folder '{path}'")
        try:
            with safetensors.safe_open(path, "pt") as file:
                header = json.loads((file.metadata() or {}).get(_KEY, "{}"))
                self._check(header, path)
                names = file.keys()
                tensors = copied({name: file.get_tensor(name) for name in names})
            if "checksum" in header and header["checksum"] != _checksum(tensors):
                raise ValueError(
                    f"'{path}' is a damaged {self.kind} file: its tensors do not match its checksum"
                )
            yield header, tensors
        except safetensors.SafetensorError as error:
            raise ValueError(
                f"'{path}' is truncated, or is no {self.kind} file (which is safetensors): {error}"
            ) from error
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"'{path}' is a damaged {self.kind} file: {error!r}") from error

    def _check(self, header: dict[str, Any], path: pathlib.Path) -> None:
        if header.get("kind") != self.kind:
            found = f"a {header['kind']}" if "kind" in header else "another program's tensors"
            raise ValueError(f"'{path}' holds {found}, expected a {self.kind}")
        if header["version"] > self.version:
            raise ValueError(
                f"'{path}' has format version {header['version']}, and this release reads up to "
                f"{self.version}: upgrade pointcloud_manifold"
            )


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    """Return the CRC-32 of contiguous tensors on the CPU, in the order of their names."""
    value = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            value = zlib.crc32(tensors[name].view(-1).view(torch.uint8).numpy().data, value)
    return value


def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return contiguous copies on the CPU, which share no memory even where weights are tied."""
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise ValueError(f"only tensors can be saved, got a {type(value).__name__} as {name!r}")
    return {
        name: value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, value in tensors.items()
    }


def under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names start with `prefix`, by the rest of their names."""
    return {key.removeprefix(prefix): x for key, x in tensors.items() if key.startswith(prefix)}
