"""Reading users' text files, checksums, and writing ours so that they appear whole or not at all."""

import hashlib
import json
import os
import re
import tempfile
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TextIO

from deburr.errors import InputError

_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_LONGEST_LINE = 16_000_000
_LARGE = 20_000_000  # bytes: such a file is hashed again only when it has changed


def require_file(path: Path, max_bytes: int) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // 1_000_000} MB")


def read_text(path: Path, max_bytes: int) -> str:
    require_file(path, max_bytes)
    return "".join(read_pieces(path, 1 << 20))


def read_lines(path: Path) -> Generator[str]:
    return _read(path, lambda stream: stream.readline(_LONGEST_LINE + 1))


def read_pieces(path: Path, characters: int) -> Generator[str]:
    return _read(path, lambda stream: stream.read(characters))


def _read(path: Path, next_piece: Callable[[TextIO], str]) -> Generator[str]:
    line = 1
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            while piece := next_piece(stream):
                if bad := _NOT_TEXT.search(piece):
                    line += piece.count("\n", 0, bad.start())
                    what = "holds a NUL, as UTF-16 and binary files do" if bad[0] == "\0" else "is not UTF-8 text"
                    raise InputError(f"{path}, line {line}: this {what}. Save the file as UTF-8.")
                if len(piece) > _LONGEST_LINE:
                    raise InputError(f"{path}, line {line} is too long; the limit is {_LONGEST_LINE:,} characters")
                yield piece
                line += piece.count("\n")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def digest(value: Any) -> str:
    """Of bytes, or of a JSON value."""
    content = value if isinstance(value, bytes) else json.dumps(value, sort_keys=True).encode()
    return "sha256:" + hashlib.sha256(content).hexdigest()


def checksum(path: Path) -> str:
    status = path.stat()
    if status.st_size < _LARGE:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    return _checksum_once(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def checksums(paths: Sequence[Path]) -> list[str]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(checksum, paths))


@cache
def _checksum_once(path: Path, *version: int) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def require_creatable(folder: Path) -> None:
    """Checks that the folder can be written to, or made, without making it."""
    try:
        tempfile.TemporaryFile(dir=next(path for path in (folder, *folder.parents) if os.path.lexists(path))).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error


def make_folder(folder: Path) -> None:
    require_creatable(folder)
    folder.mkdir(parents=True, exist_ok=True)


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as stream:
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)
