"""The folder that an export goes to. It gets all of the export or none, and loses only what deburr wrote."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from filelock import FileLock

from deburr import ownership
from deburr.errors import InputError
from deburr.export import format1
from deburr.export.card import licence_of, model_card
from deburr.export.manifest import MANIFEST_FILE, Manifest
from deburr.export.merged import copy_files, write_merged
from deburr.files import checksums, make_folder, require_creatable
from deburr.model.source import ModelSource
from deburr.results import FORMAT_VERSION

if TYPE_CHECKING:
    from deburr.model.writers import Writer

log = logging.getLogger(__name__)
_CARD, _BASE_CARD = "README.md", "README.base.md"
_NAMES_LISTED = 12
_REFUSED_BY_PEFT = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def require_adapter_possible(source: ModelSource) -> None:
    kind = source.read_json("config.json").get("model_type")
    if kind in _REFUSED_BY_PEFT:
        raise InputError(f"peft takes no adapter on the output of a {kind} model's Mamba layers; export it merged")


class Destination:
    """`belongs` tells an export that this one may replace. `writers` gives the base model's, for an adapter."""

    def __init__(
        self,
        folder: Path,
        source: ModelSource,
        belongs: Callable[[Manifest], bool],
        writers: Callable[[], list[Writer]],
    ) -> None:
        self.folder, self._source, self._belongs, self._writers = folder.resolve(), source, belongs, writers
        self.name = folder.name
        self._of_format_1: dict[str, str] = {}

    def require_replaceable(self) -> dict[str, str]:
        """Returns the checksums of the earlier export's files."""
        folder, base = self.folder, self._source.folder
        if folder.is_relative_to(base) or base.is_relative_to(folder):
            raise InputError(f"cannot export to {folder}: it overlaps the base model's folder")
        earlier = self._earlier()
        if earlier is None and folder.exists():
            if not folder.is_dir() or any(not path.name.startswith((".git", ".deburr-")) for path in folder.iterdir()):
                raise ownership.refusal(folder, "it is not empty, and deburr did not write it")
        elif earlier is not None and not self._belongs(earlier):
            raise ownership.refusal(folder, "it holds the export of another study or edit")
        require_creatable(folder)
        if earlier is None:
            return {}
        if earlier.format_version == 1:
            self._of_format_1 = self._of_format_1 or format1.checksums(
                earlier, self._source, folder, self.write_weights
            )
        known = self._of_format_1 if earlier.format_version == 1 else earlier.checksums
        for name in {*known, MANIFEST_FILE}:
            ownership.require_ours(folder / name, [known.get(name, "")])
        return known

    def intact(self) -> Manifest | None:
        """The export that is there, if it is in today's format and every byte is as it was written."""
        self.require_replaceable()
        earlier = self._earlier()
        whole = earlier and earlier.checksums and all((self.folder / name).exists() for name in earlier.checksums)
        return earlier if whole else None

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """A folder to fill and `describe`, whose files take their place if all goes well."""
        self.require_replaceable()
        beside = self.folder if self.folder.exists() else self.folder.parent
        make_folder(beside)
        fresh, lock = (beside / f".deburr-{self.folder.name}.{kind}" for kind in ("partial", "lock"))
        with FileLock(lock):
            try:
                shutil.rmtree(fresh, ignore_errors=True)
                fresh.mkdir()
                yield fresh
                new = Manifest.read(fresh / MANIFEST_FILE).checksums
                for name in new:
                    with (fresh / name).open("r+b") as stream:
                        os.fsync(stream.fileno())
                if self.folder.exists():
                    ownership.replace_files(self.folder, self.require_replaceable(), fresh, new, MANIFEST_FILE)
                else:
                    fresh.rename(self.folder)
            finally:
                shutil.rmtree(fresh, ignore_errors=True)
                with suppress(OSError):
                    lock.unlink()

    def write_weights(self, manifest: Manifest, folder: Path) -> None:
        if manifest.format == "merged":
            write_merged(manifest, self._source, folder)
        else:
            from deburr.export.lora import write_lora

            write_lora(manifest, self._source, self._writers(), folder)

    def describe(self, manifest: Manifest, folder: Path) -> None:
        """Adds the licences, the card and the manifest. Examples are left out: prompts may be private."""
        source = self._source
        copy_files(source.licence_files(), source, folder)
        if licence_of(source):  # a README that states no licence may be anyone's notes
            first = _BASE_CARD if manifest.ancestors and (source.folder / _BASE_CARD).is_file() else _CARD
            shutil.copyfile(source.folder / first, folder / _BASE_CARD)
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        if manifest.format == "merged":
            _name_what_is_left_out(source, {_CARD if name == _BASE_CARD else name for name in names})
        ownership.write(folder / _CARD, model_card(manifest, source).encode())
        names = sorted((*names, _CARD))
        update = {
            "format_version": FORMAT_VERSION,
            "holdout": manifest.holdout and manifest.holdout.without_prompts(),
            "files": sorted((*names, MANIFEST_FILE)),
            "checksums": dict(zip(names, checksums([folder / name for name in names]))),
        }
        ownership.write(folder / MANIFEST_FILE, manifest.model_copy(update=update).model_dump_json().encode())

    def amend(self, manifest: Manifest) -> None:
        """Writes the card and the manifest of the export that is there again, and no weights."""
        card, old = model_card(manifest, self._source).encode(), self.require_replaceable()[_CARD]
        new = {_CARD: hashlib.sha256(card).hexdigest()}
        amended = manifest.model_copy(update={"checksums": manifest.checksums | new})
        with tempfile.TemporaryDirectory(prefix=".deburr-", dir=self.folder) as fresh:
            ownership.write(Path(fresh) / _CARD, card)
            ownership.write(Path(fresh) / MANIFEST_FILE, amended.model_dump_json().encode())
            ownership.replace_files(self.folder, {_CARD: old}, Path(fresh), new, MANIFEST_FILE)

    def _earlier(self) -> Manifest | None:
        file = self.folder / MANIFEST_FILE
        return Manifest.read(file) if file.is_file() else None


def _name_what_is_left_out(source: ModelSource, copied: set[str]) -> None:
    taken = {name.partition("/")[0] for name in copied}
    left = sorted(path.name + "/" * path.is_dir() for path in source.folder.iterdir() if path.name not in taken)
    if left:
        more = f", and {len(left) - _NAMES_LISTED} more" * (len(left) > _NAMES_LISTED)
        log.info("Left out of the export, as loading does not need them: %s%s", ", ".join(left[:_NAMES_LISTED]), more)
