"""The edit as an adapter that llama.cpp and Ollama apply to a model of any quantisation."""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import gguf
from torch import Tensor

from deburr import ownership
from deburr.changes import Judged
from deburr.edit.projection import Projection
from deburr.errors import InputError
from deburr.export.manifest import Manifest
from deburr.files import require_creatable
from deburr.model.source import ModelSource
from deburr.model.writers import Writer

# Only families whose converter leaves the rows and columns of these weights in their order.
_ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("qwen2", "qwen3", "gemma", "gemma2", "phi3", "olmo2", "olmoe", "granite", "smollm3")},
    **{name: name for name in ("gpt2", "falcon", "starcoder2", "stablelm", "cohere2")},
    **{"qwen2_moe": "qwen2moe", "qwen3_moe": "qwen3moe", "gemma3_text": "gemma3", "ministral3": "mistral3"},
    **{"phi": "phi2", "gpt_neox": "gptneox", "cohere": "command-r"},
}
_STUDY_KEY = "deburr.study"


def write_gguf(
    manifest: Manifest, source: ModelSource, writers: Callable[[], list[Writer]], path: Path, study: str
) -> None:
    """`study` tells this study's adapters, which may be replaced, from all other files."""
    architecture = _architecture(source)
    _require_replaceable(path, source, study)
    edit, found = manifest.edit().projections, writers()
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, found[-1].layer + 1)
    with tempfile.TemporaryDirectory() as folder:
        file = gguf.GGUFWriter(Path(folder) / "adapter", architecture)
        file.add_string("deburr.seal", ownership.BLANK_SEAL)
        file.add_string(_STUDY_KEY, study)
        file.add_type(gguf.GGUFType.ADAPTER)
        file.add_description(f"A deburr edit of {manifest.base_model}. {(manifest.holdout or Judged()).headline}")
        file.add_string(gguf.Keys.Adapter.TYPE, "lora")
        file.add_float32(gguf.Keys.Adapter.LORA_ALPHA, len(next(iter(edit.values())).factors()[1]))
        for writer in (writer for writer in found if writer.name in edit):
            for name, *factors in _factors(writer, edit[writer.name]):
                if (mapped := names.get_name(name.replace("language_model.", ""))) is None:
                    raise InputError(f"{name} has no counterpart in llama.cpp's {architecture}; export it merged")
                for letter, factor in zip("ab", factors):
                    file.add_tensor(f"{mapped}.weight.lora_{letter}", factor.detach().contiguous().numpy())
        file.write_header_to_file()
        file.write_kv_data_to_file()
        file.write_tensors_to_file()
        file.close()
        ownership.write(path, (Path(folder) / "adapter").read_bytes())


def _architecture(source: ModelSource) -> str:
    config = source.read_json("config.json")
    family = (config.get("text_config") or {}).get("model_type") or config.get("model_type")
    if family not in _ARCHITECTURES:
        raise InputError(
            f"the tensors of the family {family} cannot be mapped to a GGUF adapter. "
            "Export it merged, and convert that with llama.cpp's convert_hf_to_gguf.py."
        )
    return _ARCHITECTURES[family]


def _require_replaceable(path: Path, source: ModelSource, study: str) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; give the adapter's own name, such as {path / 'edit.gguf'}")
    if path.resolve().is_relative_to(source.folder):
        raise InputError(f"cannot export to {path}: it is in the base model's folder")
    ownership.require_ours(path)
    if path.exists() and study.encode() not in path.read_bytes():
        raise ownership.refusal(path, "it is not an adapter of this study")
    require_creatable(path.parent)


def _factors(writer: Writer, projection: Projection) -> Iterator[tuple[str, Tensor, Tensor]]:
    """A and B, such that B A is the change to the weight as llama.cpp holds it: [experts,] hidden, inputs."""
    write, read = projection.factors()
    if list(writer.axes) == ["weight"]:
        yield writer.name, read @ next(writer.matrices()).float().cpu().T, write
        return
    for name, weight in writer.parameters():
        stacked = weight.float().cpu().movedim(writer.axes[name], 1)
        yield f"{writer.name}.{name}", read @ stacked, write.expand(len(stacked), -1, -1)
