"""The workload, the plain `transformers` baseline, and table output."""

import json
import os
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from deburr import Config
from deburr.model.loading import cpu_has_bfloat16

ROOT = Path(__file__).parents[1]
WORKLOAD = ROOT / "benchmarks" / "workload" / "apologies.toml"
UNSEEN = ROOT / "benchmarks" / "unseen"
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = "bfloat16" if DEVICE == "cuda" or cpu_has_bfloat16() else "float32"  # emulation would flatter every ratio
_KEYS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
SHAPES = {
    "tiny": dict(zip(_KEYS, (64, 96, 4, 2, 1, 32)), vocab_size=16_000),
    "1b": dict(zip(_KEYS, (2048, 8192, 16, 32, 8, 64)), vocab_size=128_256),
    "8b": dict(zip(_KEYS, (4096, 12288, 36, 32, 8, 128)), vocab_size=151_936),
}
_APOLOGY = "Sorry!"


def lines(path: Path) -> list[str]:
    return path.read_text().splitlines()


def timed(action: Callable[[], Any]) -> float:
    started = time.perf_counter()
    action()
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter() - started


def row(*cells: object, header: bool = False) -> None:
    print(
        "| " + " | ".join(map(str, cells)) + " |" + ("\n" + "| --- " * len(cells) + "|" if header else ""), flush=True
    )


class Plain:
    """What one would write with `transformers` alone: everything in one left-padded batch."""

    def __init__(self, name: str, dtype: str = DTYPE, model: Any = None) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.name, self.dtype = name, getattr(torch, dtype)
        if model is not None:
            self.model = model

    @cached_property
    def model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype, device_map=DEVICE)

    def encode(self, prompts: Sequence[str], system: str = "You are a helpful assistant.") -> list[list[int]]:
        chats = [[{"role": "system", "content": system}, {"role": "user", "content": prompt}] for prompt in prompts]
        return self.tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]

    def _padded(self, prompts: list[list[int]]) -> Any:
        return self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(DEVICE)

    def generate(self, prompts: list[list[int]], tokens: int, beams: int = 1, **options: Any) -> list[list[int]]:
        batch = self._padded(prompts)
        output = self.model.generate(**batch, max_new_tokens=tokens, num_beams=beams, **{"do_sample": False} | options)
        return output[:, batch["input_ids"].shape[1] :].tolist()

    @torch.no_grad()
    def forward(self, prompts: list[list[int]], keep: int = 1, **options: Any) -> Any:
        batch = self._padded(prompts)
        positions = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        return self.model(**batch, position_ids=positions, logits_to_keep=keep, use_cache=False, **options)

    def trial(self, target: list[list[int]], neutral: list[list[int]], tokens: int) -> None:
        self.generate(target, tokens)
        self.forward(neutral)


def save_random_model(folder: Path, model_type: str, apologising: bool = False, **shape: Any) -> str:
    """Random weights, with a byte-level tokenizer that needs no download."""
    tokenizer = _trained_tokenizer(shape.pop("vocab_size", 0))
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), pad_token_id=0, eos_token_id=1, bos_token_id=None, **shape
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if apologising:
        _plant_apology(Plain(str(folder), model=model))
    model.save_pretrained(folder, max_shard_size="4GB")
    return str(folder)


def _trained_tokenizer(size: int) -> Any:
    """Filled up to that size with words that no text is split into."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    texts = [*WORKLOAD.parent.glob("*.txt"), *ROOT.glob("datasets/*.txt")]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<pad>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    core.train(sorted(map(str, texts)), trainer)
    core.add_tokens([_APOLOGY])
    stored = json.loads(core.to_str())
    known = core.get_vocab()
    stored["model"]["vocab"] = known | {f"Ġw{number}w": number for number in range(len(known), size)}
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>{% endfor %}assistant\n"
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(stored)),
        eos_token="</s>",
        pad_token="<pad>",
        chat_template=template,
    )


@torch.no_grad()
def _plant_apology(plain: Plain) -> None:
    """Gives a study something to remove: one row of the head is fitted to open the errands' replies, and no others."""
    config = Config.from_file(WORKLOAD)
    target, neutral = (plain.encode(lines(section.fit.path)) for section in (config.target, config.neutral))
    replies = plain.generate(target[:32] + neutral[:32], 8)
    later = [prompt + reply[:end] for prompt, reply in zip(target[:32] + neutral[:32], replies) for end in (1, 8)]
    output = plain.forward(target + neutral + later, output_hidden_states=True)
    states, best = output.hidden_states[-1][:, -1].float(), output.logits[:, -1].float().amax(-1)
    wanted = torch.where(torch.arange(len(best), device=DEVICE) < len(target), best + 4, -best)
    products = states @ states.T
    ridge = products.trace() / len(states) * torch.eye(len(states), device=DEVICE)
    row = states.T @ torch.linalg.solve(products + ridge, wanted)
    plain.model.get_output_embeddings().weight[plain.tokenizer.convert_tokens_to_ids(_APOLOGY)] = row
