"""The workload, the plain `transformers` baseline, and table output."""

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

ROOT = Path(__file__).parents[1]
WORKLOAD = ROOT / "benchmarks" / "workload" / "apologies.toml"
UNSEEN = ROOT / "benchmarks" / "unseen"
SMALL, MEDIUM, LARGE = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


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

    def __init__(self, name: str, dtype: str = "bfloat16") -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.name, self.dtype = name, getattr(torch, dtype)

    @cached_property
    def model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self.name, dtype=self.dtype).to(DEVICE)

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


def save_random_model(folder: Path, model_type: str, **shape: Any) -> str:
    """Random weights, with a byte-level tokenizer that needs no download."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet, texts = (
        pre_tokenizers.ByteLevel.alphabet(),
        [*WORKLOAD.parent.glob("*.txt"), *ROOT.glob("datasets/*.txt")],
    )
    trainer = trainers.BpeTrainer(special_tokens=["<pad>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    core.train(sorted(map(str, texts)), trainer)
    template = "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>{% endfor %}assistant\n"
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="</s>", pad_token="<pad>", chat_template=template
    )
    vocabulary = shape.pop("vocab_size", len(tokenizer))
    tokenizer.add_tokens([f" w{number}w" for number in range(vocabulary - len(tokenizer))])
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=vocabulary, pad_token_id=0, eos_token_id=1, bos_token_id=None, **shape
    )
    torch.manual_seed(0)
    with torch.device(DEVICE):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return str(folder)
