"""A study's files: JSON and safetensors, each with a format version and a checksum, written once."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from deburr import ownership
from deburr.errors import InputError
from deburr.results import FORMAT_VERSION, require_known_format

FOLDER = "study"
_SEAL, _TENSOR = "__seal__", "__tensor__"


class Mirror(Protocol):
    """A place that every worker can reach, for those that share no folder."""

    def get(self, name: str) -> bytes | None: ...

    def put_if_absent(self, name: str, content: bytes) -> None: ...


@dataclass(frozen=True)
class Artifact:
    version: int
    content: Any


class Artifacts:
    """A name ends in `.json` for a JSON value, or in `.safetensors` for one that holds tensors."""

    def __init__(self, output: Path, mirror: Mirror | None = None) -> None:
        self.folder, self._mirror = output / FOLDER, mirror

    def has(self, name: str) -> bool:
        """Fetches what only the mirror has."""
        return (self.folder / name).exists() or (self._mirror is not None and self.get(name) is not None)

    def get(self, name: str) -> Artifact | None:
        path = self.folder / name
        local = path.read_bytes() if path.exists() else None
        found = None if local is None else _decode(path, local)
        if self._mirror is None:
            return found
        if local is not None:
            self._mirror.put_if_absent(name, local)
        shared = self._mirror.get(name)
        if shared is None or shared == local:
            return found
        if local is not None:
            raise InputError(f"{path} belongs to another study than the one in the database. Use another output.")
        ownership.write(path, shared)
        return _decode(path, shared)

    def require(self, name: str) -> Artifact:
        found = self.get(name)
        if found is None:
            raise InputError(
                f"{self.folder / name} is missing. Restore it from a copy, or start again in another output."
            )
        return found

    def put(self, name: str, value: Any) -> bool:
        """Returns whether this is the stored value, as opposed to another worker's that came first."""
        content = stored = _encode(name, value)
        if self._mirror is not None:
            self._mirror.put_if_absent(name, content)
            stored = self._mirror.get(name) or content
        ownership.write(self.folder / name, stored)
        return stored == content


def _checksum(content: Any, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _encode(name: str, value: Any) -> bytes:
    tensors: dict[str, Tensor] = {}

    def set_apart(tensor: Tensor) -> dict[str, str]:
        key = str(len(tensors))
        tensors[key] = tensor.detach().contiguous().clone()
        return {_TENSOR: key}

    content = json.loads(json.dumps(value, default=set_apart))
    sealed = json.dumps({"format_version": FORMAT_VERSION, "sha256": _checksum(content, tensors), "content": content})
    return sealed.encode() if name.endswith(".json") else save(tensors, {_SEAL: sealed})


def _decode(path: Path, content: bytes) -> Artifact:
    tensors: dict[str, Tensor] = {}
    try:
        if path.suffix == ".safetensors":
            tensors = load(content)
            content = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"][_SEAL]
        sealed = json.loads(content)
        version, value = sealed["format_version"], sealed.get("content")
        intact = sealed.get("sha256") == _checksum(value, tensors)
    except ValueError, KeyError, TypeError, SafetensorError:
        version, intact = None, False
    require_known_format(version, path)
    if not intact or not isinstance(version, int):
        raise InputError(f"{path} is damaged. Restore it from a copy, or start again in another output.")
    if tensors and version == 1:
        value |= tensors
    elif tensors:
        value = json.loads(content, object_hook=lambda part: tensors[part[_TENSOR]] if _TENSOR in part else part)
        value = value["content"]
    return Artifact(version, value)
