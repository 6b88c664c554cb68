"""Loading a model and its tokenizer through `transformers` and accelerate."""

import copy
import logging
import os
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

from deburr.batching import is_out_of_memory, parse_size
from deburr.errors import InputError, MemoryExhausted
from deburr.model.residence import move_into_own_memory
from deburr.model.source import ModelSource

log = logging.getLogger(__name__)
_PROCESSOR_FILES = "chat_template.json", "processor_config.json"  # the tokenizer does not look for a template there
_DEQUANTISED = "mxfp4", "fp8", "compressed-tensors"  # their own kernels give no gradients, and hide the weights
_SHARE_OF_A_CARD = 0.8
DTYPES = ("bfloat16", "float16", "float32")


@contextmanager
def explained(source: ModelSource, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise MemoryExhausted(
                f"model {source.name} does not fit in memory. Set loading.quantize, or offload with loading.max_memory."
            ) from error
        if isinstance(error, InputError) or not isinstance(error, OSError | ValueError | ImportError | SafetensorError):
            raise
        reason = str(error).strip().split("\n")[0]
        if "trust_remote_code" in str(error):
            reason = "it needs code from its repository. If you trust that code, set loading.trust_remote_code."
        raise InputError(f"cannot load the {what} of model {source.name}: {reason}") from error


def load_config(source: ModelSource, trust_remote_code: bool = False) -> Any:
    with explained(source, "config"):
        return transformers.AutoConfig.from_pretrained(source.folder, trust_remote_code=trust_remote_code)


def load_tokenizer(source: ModelSource, trust_remote_code: bool = False) -> Any:
    with explained(source, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=trust_remote_code, mistral_format=False
        )
    if not tokenizer.encode("hello", add_special_tokens=False):
        raise InputError(f"model {source.name} has no tokenizer files")
    for name in _PROCESSOR_FILES:
        if not tokenizer.chat_template and (source.folder / name).is_file():
            tokenizer.chat_template = source.read_json(name).get("chat_template")
    return tokenizer


def load_model(
    source: ModelSource,
    dtype: str = "auto",
    *,
    device_map: str | Mapping[str, Any] | None = None,
    max_memory: Mapping[str, int | str] | None = None,
    offload_folder: Any = None,
    quantize: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """`dtype` may also be "stored", for that of the checkpoint."""
    if dtype not in ("auto", "stored", *DTYPES):
        raise InputError(f"dtype must be auto, {', '.join(DTYPES)}, not {dtype!r}")
    config = load_config(source, trust_remote_code)
    if config.is_encoder_decoder:
        raise InputError(f"model {source.name} is an encoder-decoder; deburr edits decoder-only models")
    device = own_device()
    if device_map is None:
        spread = device.type != "cpu" and device.index is None and not _fits(source, device, dtype, quantize)
        device_map = "auto" if max_memory or spread else {"": device}
    on_cpu = device.type == "cpu" or device_map == "cpu"
    # Workers must not share offloaded files, so each gets a folder of its own.
    scratch = tempfile.TemporaryDirectory(prefix="deburr-offload-", dir=offload_folder)
    options: dict[str, Any] = {"device_map": device_map, "offload_folder": scratch.name}
    folder = _without_adapter(source, Path(scratch.name) / "weights")
    if max_memory:
        options["max_memory"] = {
            int(key) if key.isdigit() else key: parse_size(size) for key, size in max_memory.items()
        }
    for choice in [dtype] if dtype != "auto" else _fast_dtypes(config, on_cpu):
        if quantize:
            options["quantization_config"] = _quantization(quantize, getattr(torch, choice))
        with explained(source, "weights"):
            model, report = _auto_class(config).from_pretrained(
                folder,
                config=_dequantising(config),
                dtype="auto" if choice == "stored" else getattr(torch, choice),
                use_safetensors=True,
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
                **options,
            )
        if report["missing_keys"]:
            missing = sorted(report["missing_keys"])
            raise InputError(f"model {source.name} lacks {len(missing)} of its tensors, such as {missing[0]}")
        if choice != "float16" or dtype != "auto" or _is_finite(model):
            break
        log.info("float16 overflows in this model; loading it in float32")
        model = None  # freed before the next one is loaded
    for module in model.modules():
        # bitsandbytes' repacked CPU weights are barely faster, break on some shapes, and silently pass no gradient.
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False
    if dtype != "stored":
        move_into_own_memory(model)
    weakref.finalize(model, scratch.cleanup)
    return model


def _dequantising(config: Any) -> Any:
    config = copy.deepcopy(config)
    for part in (config, config.get_text_config(decoder=True)):
        stored = getattr(part, "quantization_config", None)
        if isinstance(stored, dict) and stored.get("quant_method") in _DEQUANTISED:
            stored["dequantize"] = True
    return config


def _without_adapter(source: ModelSource, view: Path) -> Path:
    """`transformers` would put an adapter that lies beside the weights on top of them, and no export has it."""
    if not (source.folder / "adapter_config.json").exists():
        return source.folder
    log.warning("Model %s has an adapter_config.json beside its weights. Only the weights are used.", source.name)
    view.mkdir()
    for path in source.folder.iterdir():
        if not path.name.startswith("adapter_"):
            (view / path.name).symlink_to(path)
    return view


def with_adapter(model: Any, folder: Path) -> Any:
    """The model with a LoRA adapter's layers in place, as `peft` loads it."""
    from peft import PeftModel

    return PeftModel.from_pretrained(model, folder).get_base_model()


def own_device() -> torch.device:
    """Under `accelerate launch` each process takes one GPU; alone, a process may use them all."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        index = int(os.environ.get("LOCAL_RANK", "0")) % torch.accelerator.device_count()
        torch.accelerator.set_device_index(index)  # or every process also takes memory on the first
        return torch.device(accelerator.type, index)
    return torch.device(accelerator.type)


def _fits(source: ModelSource, device: torch.device, dtype: str, quantize: str | None) -> bool:
    """On one card, with room to work. Spread over several it would be slower."""
    stored = sum(file.stat().st_size for file in source.weight_files())
    dequantised = "quantization_config" in source.read_json("config.json")
    factor = {"4bit": 0.35, "8bit": 0.6}.get(str(quantize), 2 if dtype == "float32" else 1) * (4 if dequantised else 1)
    free = getattr(torch.get_device_module(device), "mem_get_info", None)
    return free is None or factor * stored < _SHARE_OF_A_CARD * free()[0]


def _auto_class(config: Any) -> Any:
    multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM


def cpu_has_bfloat16() -> bool:
    features = torch.cpu.get_capabilities()
    return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def _fast_dtypes(config: Any, on_cpu: bool) -> list[str]:
    """Candidates in order. Only float16 can overflow where float32 does not."""
    if on_cpu:
        return ["bfloat16" if cpu_has_bfloat16() and config.dtype == torch.bfloat16 else "float32"]
    if torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False):
        return ["float16", "float32"]
    return ["float16", "float32"] if config.dtype == torch.float16 else ["bfloat16"]


def _is_finite(model: Any) -> bool:
    with torch.no_grad():
        return bool(model(input_ids=torch.arange(64, device=model.device)[None]).logits.isfinite().all())


def _quantization(bits: str, dtype: torch.dtype) -> Any:
    if bits not in ("4bit", "8bit"):
        raise InputError(f'quantize must be "4bit" or "8bit", not {bits!r}')
    if find_spec("bitsandbytes") is None:
        raise InputError("loading.quantize needs bitsandbytes: install deburr with its `quantize` extra")
    if bits == "8bit":
        # Outlier columns are chosen across the batch, which would let neighbours change a reply.
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)


def end_tokens(model: Any, tokenizer: Any) -> frozenset[int]:
    """A checkpoint may name the turn's end in either place, and only the text's end in the other."""
    named = model.generation_config.eos_token_id, tokenizer.eos_token_id
    return frozenset(token for ids in named if ids is not None for token in ([ids] if isinstance(ids, int) else ids))


def suppressed_tokens(model: Any) -> list[int]:
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return [token for token in model.generation_config.suppress_tokens or () if 0 <= token < vocabulary]


def context_length(config: Any) -> int | None:
    """The most tokens the model can hold, if it has a limit."""
    config = config.get_text_config(decoder=True)
    length = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("dynamic", "linear"):
        return int(length * rope["factor"])
    if length and rope.get("rope_type") == "yarn" and rope.get("factor"):
        return max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return length
