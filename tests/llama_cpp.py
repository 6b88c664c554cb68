"""A real llama.cpp, and base models for it. Its conda package has no converter, so this is a small one."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import gguf
import pytest
from transformers import AutoModelForCausalLM

_INSTALLED = Path(__file__).parents[1] / ".venv" / "llama.cpp" / "bin"
_ARCHITECTURES = {"llama": "llama", "mixtral": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gpt2": "gpt2"}


def program(name):
    found = shutil.which(name, path=f"{_INSTALLED}{os.pathsep}{os.environ['PATH']}")
    if found is None:
        pytest.skip(f"{name} is not installed: run `make llama.cpp`")
    return found


def convert(folder, path):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    config, architecture = model.config, _ARCHITECTURES[model.config.model_type]
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    key_heads = getattr(config, "num_key_value_heads", heads)
    file = gguf.GGUFWriter(path, architecture)
    file.add_block_count(layers)
    file.add_context_length(config.max_position_embeddings)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(getattr(config, "intermediate_size", 4 * config.hidden_size))
    file.add_head_count(heads)
    if architecture == "gpt2":
        file.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        width = getattr(config, "head_dim", None) or config.hidden_size // heads
        for add in (file.add_key_length, file.add_value_length, file.add_rope_dimension_count):
            add(width)
        file.add_head_count_kv(key_heads)
        file.add_layer_norm_rms_eps(config.rms_norm_eps)
        file.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if config.model_type == "mixtral":
        file.add_expert_count(config.num_local_experts)
        file.add_expert_used_count(config.num_experts_per_tok)
    _add_vocabulary(file, folder, config)
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, layers)
    for name, tensor in _tensors(model, architecture, heads, key_heads):
        name = name if name.endswith((".weight", ".bias")) else f"{name}.weight"
        file.add_tensor(names.get_name(name, (".weight", ".bias")), tensor.detach().contiguous().numpy())
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()
    return path


def _tensors(model, architecture, heads, key_heads):
    for name, tensor in model.named_parameters():
        if name.endswith("gate_up_proj"):
            yield from zip((name.replace("gate_up", part) for part in ("gate", "up")), tensor.chunk(2, 1))
        elif architecture == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            count = heads if "q_proj" in name else key_heads
            yield name, tensor.unflatten(0, (count, 2, -1)).transpose(1, 2).flatten(0, 2)
        else:
            yield name, tensor.T if ".c_" in name and tensor.ndim == 2 else tensor


def _add_vocabulary(file, folder, config):
    stored = json.loads((Path(folder) / "tokenizer.json").read_text())
    added = {token["content"] for token in stored["added_tokens"]}
    tokens = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get)
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(tokens)
    file.add_token_types([gguf.TokenType.CONTROL if token in added else gguf.TokenType.NORMAL for token in tokens])
    file.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in stored["model"]["merges"]])
    file.add_bos_token_id(config.bos_token_id)
    file.add_eos_token_id(config.eos_token_id)


@contextmanager
def server(model, *flags):
    """Yields `complete(tokens, **request)`, whose `url` is that of the OpenAI interface."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]

    def complete(tokens, **keys):
        body = {"prompt": tokens, "temperature": 0, "cache_prompt": False} | keys
        with opener.open(f"http://127.0.0.1:{port}/completion", json.dumps(body).encode(), 60) as reply:
            return json.load(reply)

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    command = [program("llama-server"), "-m", model, "--host", "127.0.0.1", "--port", port, "-c", 512, "-t", 1, *flags]
    log = Path(model).with_suffix(".log")
    with log.open("w") as stream, subprocess.Popen(list(map(str, command)), stdout=stream, stderr=stream) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, log.read_text()[-2000:]
                with suppress(OSError), opener.open(f"http://127.0.0.1:{port}/health", timeout=5):
                    break
                time.sleep(0.05)
            complete.url = f"http://127.0.0.1:{port}/v1"
            yield complete
        finally:
            process.kill()
