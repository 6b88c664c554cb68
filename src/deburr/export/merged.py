"""A merged checkpoint: the source's files, copied, with the edited tensors overwritten where they lie.

Everything else stays bit for bit, whether or not `transformers` knows it, and only one tensor is in memory at a time.
"""

import shutil
from pathlib import Path

import torch

from deburr.errors import InputError
from deburr.export.checkpoint import Checkpoint
from deburr.export.manifest import MANIFEST_FILE, Manifest
from deburr.model.source import ModelSource

BASE_CARD = "README.base.md"


def write_merged(manifest: Manifest, source: ModelSource, folder: Path) -> None:
    if any(projection.tensors is None for projection in manifest.projections.values()):
        raise InputError(f"an edit cannot be merged faithfully into model {source.name}; use --format lora")
    for file in (*source.side_files(), *(path.relative_to(source.folder) for path in source.weight_files())):
        if file != Path(MANIFEST_FILE):
            target = folder / (BASE_CARD if file == Path("README.md") else file)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source.folder / file, target)
    checkpoint = Checkpoint(source)
    for writer, projection in manifest.edit().items():
        for name, axis in (manifest.projections[writer].tensors or {}).items():
            stored = checkpoint.tensors[name]
            edited = projection.fold(stored.read(), axis)
            with (folder / stored.file.name).open("r+b") as stream:
                stream.seek(stored.offset)
                stream.write(edited.view(torch.uint8).numpy().data)
