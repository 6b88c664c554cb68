"""A merged checkpoint: what loading needs, copied, with the edited tensors overwritten where they lie.

Everything else stays bit for bit, whether or not `transformers` knows it, and only one tensor is in memory at a time.
"""

import shutil
from collections.abc import Iterable
from pathlib import Path

import torch

from deburr.errors import InputError
from deburr.export.checkpoint import Checkpoint
from deburr.export.manifest import Manifest
from deburr.model.source import ModelSource


def write_merged(manifest: Manifest, source: ModelSource, folder: Path) -> None:
    if any(projection.tensors is None for projection in manifest.projections.values()):
        raise InputError(f"an edit cannot be merged faithfully into model {source.name}; use --format lora")
    copy_files([*source.loading_files(), *(path.name for path in source.weight_files())], source, folder)
    checkpoint = Checkpoint(source)
    for writer, projection in manifest.edit().projections.items():
        for name, axis in (manifest.projections[writer].tensors or {}).items():
            stored = checkpoint.tensors[name]
            edited = projection.fold(stored.read(), axis)
            with (folder / stored.file.name).open("r+b") as stream:
                stream.seek(stored.offset)
                stream.write(edited.view(torch.uint8).numpy().data)


def copy_files(names: Iterable[str], source: ModelSource, folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, folder / name)
