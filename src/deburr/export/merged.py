"""A merged checkpoint: what loading needs, copied, with the edited tensors overwritten where they lie.

Everything else stays bit for bit, whether or not `transformers` knows it, and only one tensor is in memory at a time.
"""

import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor

from deburr.edit.projection import Projection
from deburr.errors import InputError
from deburr.export.checkpoint import Checkpoint
from deburr.export.manifest import Manifest
from deburr.model.source import ModelSource

_COPIES_AT_ONCE = 4


def write_merged(manifest: Manifest, source: ModelSource, folder: Path) -> None:
    if any(projection.tensors is None for projection in manifest.projections.values()):
        raise InputError(f"an edit cannot be merged faithfully into model {source.name}; use --format lora")
    copy_files(source.loading_files(), source, folder)
    checkpoint = Checkpoint(source)
    with ThreadPoolExecutor(_COPIES_AT_ONCE) as pool:  # copies while tensors are folded
        copies = {file: pool.submit(shutil.copyfile, file, folder / file.name) for file in source.weight_files()}
        try:
            for writer, projection in manifest.edit().projections.items():
                for name, axis in (manifest.projections[writer].tensors or {}).items():
                    stored = checkpoint.tensors[name]
                    edited = _folded(projection, stored.read(), axis)
                    with copies[stored.file].result().open("r+b") as stream:
                        stream.seek(stored.offset)
                        stream.write(edited.view(torch.uint8).numpy().data)
            for copy in copies.values():
                copy.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _folded(projection: Projection, weight: Tensor, axis: int) -> Tensor:
    """On the GPU, if this process uses one and it has room."""
    if torch.cuda.is_initialized():
        with suppress(torch.OutOfMemoryError):
            return projection.fold(weight.cuda(), axis).cpu()
    return projection.fold(weight, axis)


def copy_files(names: Iterable[str], source: ModelSource, folder: Path) -> None:
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source.folder / name, folder / name)
