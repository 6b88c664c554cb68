"""The edit as a LoRA adapter in the layout that `peft` loads."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

from deburr.export.manifest import Manifest
from deburr.model.source import ModelSource
from deburr.model.writers import Writer


def write_lora(manifest: Manifest, source: ModelSource, writers: Sequence[Writer], folder: Path) -> None:
    edit, tensors = manifest.edit().projections, {}
    modules, parameters, rank = [], [], 1
    for writer in (writer for writer in writers if writer.name in edit):
        write, read = edit[writer.name].factors()
        rank = len(read)
        prefix = f"base_model.model.{writer.name}"
        if isinstance(writer.module, torch.nn.Linear | Conv1D):
            modules.append(writer.name)
            tensors[f"{prefix}.lora_A.weight"] = read @ next(writer.matrices()).float().cpu().T
            tensors[f"{prefix}.lora_B.weight"] = write
            continue
        # peft wraps a module once for each of its parameters, the first one innermost.
        for depth, (name, weight) in enumerate(reversed(list(writer.parameters()))):
            parameters.append(f"{writer.name}.{name}")
            pair = _parameter_factors(weight.float().cpu(), writer.axes[name], write, read, writer.module)
            for letter, factor in zip("AB", pair):
                tensors[f"{prefix}{'.base_layer' * depth}.lora_{letter}.weight"] = factor
    content = save({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, {"format": "pt"})
    (folder / "adapter_model.safetensors").write_bytes(content)
    config = {
        "peft_type": "LORA",
        **_how_to_load(source.read_json("config.json").get("model_type")),
        "base_model_name_or_path": manifest.base_model,
        "revision": manifest.base_revision,
        "r": rank,
        "lora_alpha": rank,
        "target_modules": modules,
        "target_parameters": parameters or None,
        "fan_in_fan_out": any(isinstance(writer.module, Conv1D) for writer in writers),
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _how_to_load(family: str) -> dict[str, Any]:
    """The modules have the names of the class that was studied, which a text-only class may not share."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(family)
    studied = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(family, causal)
    if studied == causal:
        return {"task_type": "CAUSAL_LM"}
    return {"task_type": None, "auto_mapping": {"base_model_class": studied, "parent_library": "transformers"}}


def _parameter_factors(weight: Tensor, axis: int, write: Tensor, read: Tensor, module: object) -> tuple[Tensor, Tensor]:
    """peft's A and B for a parameter: the change to each expert's stored matrix is B A, or its transpose."""
    stacked = weight if weight.ndim == 3 else weight[None]
    along_rows = axis == weight.ndim - 2
    amounts = read @ (stacked if along_rows else stacked.mT)  # [experts, rank, other]
    writes = write.T.expand(len(stacked), -1, -1)  # [experts, rank, hidden]
    transposed = weight.ndim == 3 and getattr(module, "is_transposed", False)
    a, b = (amounts, writes) if along_rows != transposed else (writes, amounts)
    return a.flatten(0, 1), b.permute(2, 1, 0).flatten(1)
