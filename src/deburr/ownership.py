"""deburr replaces only bytes that it wrote. Every output goes through here.

A file is proved ours by a seal, which is a checksum of the file inside it, or by a checksum that a sealed file lists.
"""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from itertools import count
from pathlib import Path

from deburr.errors import InputError
from deburr.files import checksum, write_atomically

log = logging.getLogger(__name__)
BLANK_SEAL = "deburr-sha256:" + "0" * 64  # put it near the start of a file, and `write` fills it in
_SEAL = re.compile(rb"deburr-sha256:[0-9a-f]{64}")
_HEAD = 200


def sealed(content: bytes) -> bytes:
    found = _SEAL.search(content, 0, _HEAD)
    if found is None:
        return content
    before, after = content[: found.start()], content[found.end() :]
    return before + b"deburr-sha256:" + hashlib.sha256(before + after).hexdigest().encode() + after


def has_seal(path: Path) -> bool:
    with path.open("rb") as stream:
        return _SEAL.search(stream.read(_HEAD)) is not None


def is_ours(path: Path, checksums: Collection[str] = ()) -> bool:
    """Whether writing to the path would lose nothing of anyone else's."""
    if not os.path.lexists(path):
        return True
    if path.is_symlink() or not path.is_file():
        return False
    if has_seal(path):
        content = path.read_bytes()
        return sealed(content) == content
    return bool(checksums) and checksum(path) in checksums


def require_ours(path: Path, checksums: Collection[str] = ()) -> None:
    if not is_ours(path, checksums):
        raise refusal(path)


def refusal(path: Path, reason: str = "deburr did not write it, or it has been changed or damaged since") -> InputError:
    return InputError(f"{path} is in the way: {reason}. Move it away or delete it, or write somewhere else.")


def require_writable(path: Path, content: bytes) -> None:
    require_ours(path, [hashlib.sha256(content).hexdigest()])


def write(path: Path, content: bytes, or_set_aside: Callable[[Path], bool] = lambda path: False) -> None:
    """`or_set_aside` tells a file that is probably ours but cannot prove it: that one is renamed, not refused."""
    content = sealed(content)
    if not is_ours(path, [hashlib.sha256(content).hexdigest()]):
        if not or_set_aside(path):
            raise refusal(path)
        names = (path.with_name(f"{path.stem}.kept-{number}{path.suffix}") for number in count(1))
        kept = next(name for name in names if not os.path.lexists(name))
        os.replace(path, kept)
        log.info("The earlier %s is kept as %s", path.name, kept.name)
    write_atomically(path, content)


def replace_files(folder: Path, old: Mapping[str, str], fresh: Path, new: Mapping[str, str], ledger: str) -> None:
    """Moves the `new` files from `fresh` into the folder, in place of the `old` ones. Nothing else there is touched.

    Both map names to checksums, as each side's `ledger` file does. At every step the ledger in the folder vouches
    for all our files beside it, and old and new ones are never there together.
    """
    for name in {*old, *new, ledger}:
        require_ours(folder / name, [known[name] for known in (old, new) if name in known])
        for parent in Path(name).parents[:-1]:
            if (folder / parent).is_symlink() or (folder / parent).is_file():
                raise refusal(folder / parent, "deburr did not write it")
    for name in old.keys() - {ledger}:
        (folder / name).unlink(missing_ok=True)
    for name in (ledger, *sorted(new, key=lambda name: name.endswith("config.json"))):  # loadable only when whole
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        os.replace(fresh / name, folder / name)
