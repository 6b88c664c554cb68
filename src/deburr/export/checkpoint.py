"""The tensors of a checkpoint on disk, and which of them hold each writer's weights."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from deburr.errors import InputError
from deburr.model.source import ModelSource

if TYPE_CHECKING:
    from deburr.model.writers import Writer

_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
Placement = dict[str, int]  # tensor names on disk, and the axis of each that runs along the residual stream


@dataclass(frozen=True)
class DiskTensor:
    file: Path
    offset: int
    dtype: torch.dtype | None  # None for a quantised tensor
    shape: tuple[int, ...]

    def read(self) -> Tensor:
        """Read, not mapped, so that it leaves memory when it is dropped."""
        assert self.dtype is not None
        buffer = bytearray(math.prod(self.shape) * self.dtype.itemsize)
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            stream.readinto(buffer)
        return torch.frombuffer(buffer, dtype=self.dtype).view(self.shape)


class Checkpoint:
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self.tensors: dict[str, DiskTensor] = {}
        for file in source.weight_files():
            with file.open("rb") as stream:
                length = int.from_bytes(stream.read(8), "little")
                header = json.loads(stream.read(length))
            header.pop("__metadata__", None)
            for name, entry in header.items():
                offset = 8 + length + entry["data_offsets"][0]
                self.tensors[name] = DiskTensor(file, offset, _DTYPES.get(entry["dtype"]), tuple(entry["shape"]))

    def matrices(self, placement: Placement) -> Iterator[Tensor]:
        """A writer's weights as [columns, hidden]."""
        for name, axis in placement.items():
            if not name.endswith("bias"):
                yield self.tensors[name].read().movedim(axis, -1).flatten(0, -2)

    def place(self, model: Any, writer: Writer) -> Placement:
        """Raises, with the reason, if its weights cannot be merged faithfully."""
        return dict(self._place(model, writer))

    def _place(self, model: Any, writer: Writer) -> Iterator[tuple[str, int]]:
        module: Any = writer.module
        for parameter, axis in writer.axes.items():
            linear = isinstance(module, torch.nn.Linear)  # a quantised one stores another shape
            shape = (module.out_features, module.in_features) if linear else module.get_parameter(parameter).shape
            name, hidden = f"{writer.name}.{parameter}", shape[axis]
            if linear:
                # A linear weight is only ever renamed, and the quantiser's conversions must stay out of it.
                names = (
                    [name]
                    if self._find(model, name)
                    else list(_on_disk(model, name, torch.empty(shape, device="meta")))
                )
                found = {other: (tuple(shape), axis) for other in names}
            else:
                found = _probe(model, name, shape, axis)
            for disk_name, (disk_shape, disk_axis) in found.items():
                match = self._find(model, disk_name)
                stored = self.tensors.get(match or "")
                if (
                    match is None
                    or stored is None
                    or stored.dtype is None
                    or stored.shape != disk_shape
                    or disk_shape[disk_axis] != hidden
                ):
                    quantised = "quantization_config" in self.source.read_json("config.json")
                    reason = "is stored quantised" if quantised else "is not stored as a plain tensor"
                    raise InputError(
                        f"{name} {reason} in model {self.source.name}, so an edit cannot be merged into it faithfully. "
                        'Set export.format = "lora" to get an adapter, or use the unquantised model.'
                    )
                yield match, disk_axis

    def _find(self, model: Any, name: str) -> str | None:
        """Checkpoints may be saved with or without the base model's prefix."""
        prefix = f"{model.base_model_prefix}."
        return next((key for key in (name, name.removeprefix(prefix), prefix + name) if key in self.tensors), None)


def _on_disk(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion

    conversions = getattr(model, "_weight_conversions", None)  # dequantising drops them
    try:
        if getattr(model, "hf_quantizer", None) is not None and conversions:
            own = {tuple(c.source_patterns) for c in model.hf_quantizer.get_weight_conversions()}
            model._weight_conversions = [c for c in conversions if tuple(c.source_patterns) not in own]
        return revert_weight_conversion(model, {name: tensor})
    finally:
        model._weight_conversions = conversions


def _probe(model: Any, name: str, shape: Sequence[int], axis: int) -> dict[str, tuple[tuple[int, ...], int]]:
    """Saving may split or transpose a parameter. A stand-in that varies only along `axis` shows where that goes."""
    marks = torch.zeros(shape[axis], dtype=torch.uint8)
    marks[1] = 1
    probe = marks.view([-1 if index == axis else 1 for index in range(len(shape))]).expand(*shape)
    return {
        disk_name: (tuple(tensor.shape), max(range(tensor.ndim), key=lambda index: _steps_along(tensor, index)))
        for disk_name, tensor in _on_disk(model, name, probe).items()
    }


def _steps_along(tensor: Tensor, axis: int) -> bool:
    return tensor.shape[axis] > 1 and bool(tensor[tuple(int(index == axis) for index in range(tensor.ndim))])
