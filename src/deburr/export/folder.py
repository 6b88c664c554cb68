"""An export appears whole or not at all, and never in place of what deburr did not write."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from deburr.errors import InputError
from deburr.export.card import model_card
from deburr.export.manifest import MANIFEST_FILE, Manifest
from deburr.files import make_folder, require_creatable
from deburr.model.source import ModelSource

log = logging.getLogger(__name__)


def require_ours(destination: Path, source: ModelSource) -> None:
    destination = destination.resolve()
    if destination.is_relative_to(source.folder) or source.folder.is_relative_to(destination):
        raise InputError(f"cannot export to {destination}: it overlaps the base model's folder")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        if not (destination / MANIFEST_FILE).is_file():
            raise InputError(f"{destination} exists and deburr did not write it. Move it away, or export elsewhere.")
        Manifest.read(destination / MANIFEST_FILE)
    require_creatable(destination.parent)


@contextmanager
def _alone_with(destination: Path) -> Iterator[None]:
    file = destination.with_name(f".{destination.name}.lock")
    with FileLock(file):
        try:
            yield
        finally:
            with suppress(OSError):
                file.unlink()


@contextmanager
def staged(destination: Path, source: ModelSource) -> Iterator[Path]:
    """A folder to fill, which takes the destination's place if all goes well."""
    require_ours(destination, source)
    destination = destination.resolve()
    make_folder(destination.parent)
    fresh, replaced = (destination.with_name(f".{destination.name}.{suffix}") for suffix in ("partial", "replaced"))
    with _alone_with(destination):
        if replaced.exists() and not destination.exists():  # killed between the two renames below
            replaced.rename(destination)
        for leftover in (fresh, replaced):
            shutil.rmtree(leftover, ignore_errors=True)
        try:
            fresh.mkdir()
            yield fresh
            for file in _files(fresh):
                with (fresh / file).open("r+b") as stream:
                    os.fsync(stream.fileno())
            if destination.exists():
                _carry_over(destination, fresh)
                destination.rename(replaced)
            fresh.rename(destination)
        finally:
            shutil.rmtree(fresh, ignore_errors=True)
        shutil.rmtree(replaced, ignore_errors=True)


def describe(manifest: Manifest, source: ModelSource, folder: Path) -> None:
    """Writes the card and the manifest. Examples are left out: an export gets shared, and prompts may be private."""
    (folder / "README.md").write_text(model_card(manifest, source), "utf-8")
    holdout = manifest.holdout and manifest.holdout.model_copy(update={"examples": []})
    described = manifest.model_copy(update={"files": sorted({*_files(folder), MANIFEST_FILE}), "holdout": holdout})
    (folder / MANIFEST_FILE).write_text(described.model_dump_json(), "utf-8")


def intact_export(folder: Path) -> Manifest | None:
    """The manifest of the export in this folder, if none of its files is missing."""
    if not (folder / MANIFEST_FILE).is_file():
        return None
    manifest = Manifest.read(folder / MANIFEST_FILE)
    return manifest if set(manifest.files) <= set(_files(folder)) else None


def _files(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file() or path.is_symlink()]


def _carry_over(old: Path, new: Path) -> None:
    """Files that the user added to an earlier export are theirs."""
    ours = Manifest.read(old / MANIFEST_FILE).files if (old / MANIFEST_FILE).exists() else []
    for file in sorted(set(_files(old)) - set(ours) - set(_files(new))):
        log.warning("Keeping %s, which was added to the earlier export and does not reflect this one", file)
        (new / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(old / file, new / file, follow_symlinks=False)
