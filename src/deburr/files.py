"""Reading users' text files, and writing ours so that they appear whole or not at all."""

import os
import tempfile
from pathlib import Path

from deburr.errors import InputError


def require_file(path: Path, max_bytes: int) -> None:
    if not path.is_file():
        raise InputError(f"{path} is not a file" if path.exists() else f"{path} does not exist")
    if path.stat().st_size > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes // 1_000_000} MB")


def read_text(path: Path, max_bytes: int) -> str:
    require_file(path, max_bytes)
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    if "\0" in text:
        raise InputError(f"{path} holds a NUL character, as UTF-16 and binary files do. Save it as UTF-8.")
    return text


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
