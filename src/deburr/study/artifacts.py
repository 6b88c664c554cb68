"""A study's stored values: JSON and safetensors, each with a format version and a checksum, written once."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from deburr.errors import InputError
from deburr.files import write_atomically
from deburr.results import FORMAT_VERSION, require_known_format

FOLDER = "study"
_SEAL = "__seal__"


class Mirror(Protocol):
    """A place that every worker can reach, for those that share no folder."""

    def get(self, name: str) -> bytes | None: ...

    def put_if_absent(self, name: str, content: bytes) -> None: ...


class Artifacts:
    """A name ends in `.json` for a JSON value, or in `.safetensors` for a dict of tensors and JSON values."""

    def __init__(self, output: Path, mirror: Mirror | None = None) -> None:
        self.folder, self._mirror = output / FOLDER, mirror

    def get(self, name: str) -> Any | None:
        path = self.folder / name
        local = path.read_bytes() if path.exists() else None
        value = None if local is None else _decode(path, local)
        if self._mirror is None:
            return value
        if local is not None:
            self._mirror.put_if_absent(name, local)
        shared = self._mirror.get(name)
        if shared is None or shared == local:
            return value
        if local is not None:
            raise InputError(f"{path} belongs to another study than the one in the database. Use another output.")
        write_atomically(path, shared)
        return _decode(path, shared)

    def require(self, name: str) -> Any:
        value = self.get(name)
        if value is None:
            raise InputError(
                f"{self.folder / name} is missing. Restore it from a copy, or start again in another output."
            )
        return value

    def put(self, name: str, value: Any) -> Any:
        """Returns the stored value, which is another worker's if that one came first."""
        content = _encode(name, value)
        if self._mirror is None:
            write_atomically(self.folder / name, content)
        else:
            self._mirror.put_if_absent(name, content)
        return self.require(name)


def _checksum(content: Any, tensors: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(f"{name}{tuple(tensors[name].shape)}".encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def _encode(name: str, value: Any) -> bytes:
    tensors: dict[str, Any] = {}
    if name.endswith(".safetensors"):
        tensors = {key: item.contiguous().clone() for key, item in value.items() if hasattr(item, "numpy")}
        value = {key: item for key, item in value.items() if key not in tensors}
    sealed = json.dumps({"format_version": FORMAT_VERSION, "sha256": _checksum(value, tensors), "content": value})
    if name.endswith(".json"):
        return sealed.encode()
    from safetensors.torch import save

    return save(tensors, {_SEAL: sealed})


def _decode(path: Path, content: bytes) -> Any:
    from safetensors import SafetensorError

    tensors: dict[str, Any] = {}
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load

            tensors = load(content)
            content = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])["__metadata__"][_SEAL]
        sealed = json.loads(content)
        version, value = sealed["format_version"], sealed.get("content")
        intact = sealed.get("sha256") == _checksum(value, tensors)
    except (ValueError, KeyError, TypeError, SafetensorError):
        version, intact = None, False
    require_known_format(version, path)
    if not intact:
        raise InputError(f"{path} is damaged. Restore it from a copy, or start again in another output.")
    return value | tensors if tensors else value
