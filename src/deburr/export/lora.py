"""The edit as a LoRA adapter in the layout that `peft` loads."""

import json
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from deburr.edit.projection import Projection
from deburr.export.manifest import Manifest
from deburr.model.writers import Writer


def write_lora(manifest: Manifest, writers: Sequence[Writer], folder: Path) -> None:
    edit, tensors = manifest.edit().projections, {}
    modules, parameters, rank = [], [], 1
    for writer in (writer for writer in writers if writer.name in edit):
        write, read = _factors(edit[writer.name])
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
        "task_type": "CAUSAL_LM",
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


def _factors(projection: Projection) -> tuple[Tensor, Tensor]:
    """`write` [hidden, rank] and `read` [rank, hidden], such that the edit adds `write @ read @ W` to W."""
    if projection.scale is None:
        return -projection.strengths * projection.basis.T, projection.basis
    identity = torch.eye(projection.basis.shape[1])  # rescaling every row is a change of full rank
    return projection.apply(identity).T - identity, identity


def _parameter_factors(weight: Tensor, axis: int, write: Tensor, read: Tensor, module: object) -> tuple[Tensor, Tensor]:
    """peft's A and B for a parameter: the change to each expert's stored matrix is B A, or its transpose."""
    stacked = weight if weight.ndim == 3 else weight[None]
    along_rows = axis == weight.ndim - 2
    amounts = read @ (stacked if along_rows else stacked.mT)  # [experts, rank, other]
    writes = write.T.expand(len(stacked), -1, -1)  # [experts, rank, hidden]
    transposed = weight.ndim == 3 and getattr(module, "is_transposed", False)
    a, b = (amounts, writes) if along_rows != transposed else (writes, amounts)
    return a.flatten(0, 1), b.permute(2, 1, 0).flatten(1)
