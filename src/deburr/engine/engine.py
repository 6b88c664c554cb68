"""The engine's public face: replies, log-probabilities and residuals, all through the planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deburr.batching import BatchPlanner, is_out_of_memory
from deburr.batching.planner import Finish, require_positive
from deburr.engine.beams import BeamSearch
from deburr.engine.jobs import Greedy, Job, Reading
from deburr.engine.logits import top_tokens
from deburr.engine.scheduler import Scheduler, tokens_held
from deburr.engine.selection import choose_backend
from deburr.errors import InputError
from deburr.model.loading import context_length, end_tokens, load_model, load_tokenizer
from deburr.model.source import ModelSource
from deburr.prompts.chat import Chat, require_room

Prompt = str | Sequence[int]

_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 4096
_SMALLEST_CHUNK = 8
_WAVES = 4  # batches' worth of prompts that refill each other's places before the planner looks again
_LOGITS_PER_PASS = 32_000_000
_UNCOUNTED_BYTES = 48_000_000  # compiled matrix kernels and allocator slack


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # without the end-of-sequence token
    text: str
    finish: str  # "end", "length", or "decided" if the caller's callback stopped it


class Engine:
    def __init__(
        self, model: Any, tokenizer: Any, planner: BatchPlanner | None = None, prefill_chunk: int | None = None
    ) -> None:
        require_positive("prefill_chunk", prefill_chunk)
        self.model, self.tokenizer = model.eval().requires_grad_(False), tokenizer
        self.planner = planner or BatchPlanner()
        self.chat = Chat(tokenizer)
        self.end_tokens = end_tokens(model, tokenizer)
        self.context_length = context_length(model.config)
        self.backend, self.footprint = choose_backend(model)
        self.device = self.backend.device
        self.prefill_chunk = prefill_chunk or (_CPU_CHUNK if self.device.type == "cpu" else _ACCELERATOR_CHUNK)
        # Freeing one large block teaches glibc to keep activations' memory, not to fetch it again for every layer.
        torch.empty(30_000_000, dtype=torch.uint8)
        if self.device.type in ("cuda", "xpu"):
            accelerator, device = torch.get_device_module(self.device), self.device
            self.planner.used_bytes = used = partial(accelerator.memory_allocated, device)
            self.planner.free_bytes = lambda: (
                accelerator.mem_get_info(device)[0] + accelerator.memory_reserved(device) - used()
            )
        config = model.config.get_text_config(decoder=True)
        hidden = model.get_input_embeddings().embedding_dim
        # The widest activations of a layer, a few times over for temporaries, in float32.
        inner = getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * hidden
        self._bytes_per_token_read = 4 * (4 * inner + 8 * hidden)
        self._kept_limit = max(_LOGITS_PER_PASS // self.footprint.per_logits_row, 1)
        self._packed = False
        self.pack_weights()
        self._warm_up()

    @classmethod
    def load(
        cls,
        name: str | Path,
        dtype: str | torch.dtype = "auto",
        *,
        revision: str | None = None,
        planner: BatchPlanner | None = None,
        prefill_chunk: int | None = None,
        **loading: Any,
    ) -> "Engine":
        """Load a Hub id or a folder. `loading` takes the keys of the config's `[loading]` table."""
        source = ModelSource.find(str(name), revision)
        tokenizer = load_tokenizer(source, loading.get("trust_remote_code", False))
        return cls(load_model(source, str(dtype).removeprefix("torch."), **loading), tokenizer, planner, prefill_chunk)

    @property
    def path(self) -> str:
        """Which path serves this model: "tuned", "hybrid" or "general"."""
        return self.backend.name

    def encode(self, prompts: Sequence[Prompt], reply_tokens: int = 0) -> list[list[int]]:
        if isinstance(prompts, str):
            raise InputError("prompts must be a list of prompts, not one string")
        vocabulary = self.model.get_input_embeddings().num_embeddings
        encoded = [self.chat.encode(item) if isinstance(item, str) else list(map(int, item)) for item in prompts]
        for number, tokens in enumerate(encoded, 1):
            if not tokens or min(tokens) < 0 or max(tokens) >= vocabulary:
                raise InputError(f"prompt {number} must be one or more token ids from 0 to {vocabulary - 1}")
            require_room(f"prompt {number}", len(tokens), reply_tokens, self.context_length)
        return encoded

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, skip_special_tokens=True)

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 100,
        batch_size: int | None = None,
        prefill_chunk: int | None = None,
        beams: int = 1,
        *,
        decided: Callable[[int, list[int]], bool] | None = None,
        earlier: Sequence[Sequence[Sequence[int]]] | None = None,
        on_reply: Callable[[int, Reply], None] | None = None,
        key: str = "generate",
    ) -> list[Reply]:
        """Greedy or beam-search replies, in input order.

        `decided(index, tokens)` ends a greedy reply early. `earlier[index]` holds replies that this one may resemble,
        which only saves time. `on_reply(index, reply)` hears of each reply as it finishes.
        """
        require_positive("max_new_tokens", max_new_tokens)
        require_positive("beams", beams)
        encoded = self.encode(prompts, max_new_tokens)

        def job(index: int) -> Job:
            if beams > 1:
                return BeamSearch(encoded[index], max_new_tokens, self.end_tokens, beams)
            ended = None if decided is None else partial(decided, index)
            return Greedy(encoded[index], max_new_tokens, self.end_tokens, ended, earlier[index] if earlier else ())

        def deliver(index: int, result: tuple[list[int], str]) -> Reply:
            reply = Reply(result[0], self.decode(result[0]), result[1])
            if on_reply is not None:
                on_reply(index, reply)
            return reply

        return self._run(job, len(encoded), key if beams == 1 else "beams", deliver, batch_size, prefill_chunk)

    def read(
        self,
        sequences: Sequence[Prompt],
        keep: Sequence[int],
        reduce: Callable[[int, Tensor], Any],
        *,
        residuals: bool = False,
        unchanged_layers: int = 0,
        batch_size: int | None = None,
        prefill_chunk: int | None = None,
        key: str = "read",
    ) -> list[Any]:
        """`reduce(index, logits)` for the logits after each sequence's last `keep[index]` tokens.

        `unchanged_layers` promises that so many first layers are as loaded, so their work is kept for the same call.
        """
        encoded = self.encode(sequences)

        def job(index: int) -> Job:
            if not 1 <= keep[index] <= len(encoded[index]):
                raise InputError(f"cannot keep {keep[index]} outputs of {len(encoded[index])} tokens")
            return Reading(encoded[index], keep[index], partial(reduce, index))

        with self.backend.memo.below(unchanged_layers, self.planner):
            return self._run(job, len(encoded), key, lambda _, result: result, batch_size, prefill_chunk, residuals)

    def logprobs(self, prompts: Sequence[Prompt], **batching: Any) -> Tensor:
        """Log-probabilities of each reply's first token: [prompts, vocabulary]."""
        rows = self.read(prompts, [1] * len(prompts), lambda _, row: row.float().log_softmax(-1).cpu(), **batching)
        return torch.cat(rows) if rows else torch.empty(0, 0)

    def residuals(self, prompts: Sequence[Prompt], **batching: Any) -> Tensor:
        """The residual stream after each layer, at each prompt's last token: [prompts, layers, hidden]."""
        rows = self.read(prompts, [1] * len(prompts), lambda _, row: row, residuals=True, key="residuals", **batching)
        return torch.cat(rows) if rows else torch.empty(0, 0, 0)

    def memory_needed(self, job: Job, chunk: int) -> tuple[int, int]:
        """Bytes for a batch of such jobs: whatever its size, and for each job."""
        row_bytes, held = self.footprint.per_logits_row, tokens_held(job, self.backend) * self.footprint.per_token
        read = max(chunk, min(self.backend.piece or 0, len(job.prompt)))
        fixed = read * self._bytes_per_token_read + 2 * (min(chunk, self._kept_limit) + job.keep) * row_bytes
        lane = self.footprint.per_lane + (self._bytes_per_token_read + 3 * row_bytes if job.reply_room else 0)
        return _UNCOUNTED_BYTES + fixed + held, held + job.width * lane

    def gradient_bytes(self, tokens: int, kept: int, layers: int) -> int:
        """About what `differentiable_logits` needs when gradients flow through the last `layers` layers."""
        offloaded = sum(parameter.nbytes for parameter in self.model.parameters() if parameter.is_meta)
        activations = tokens * ((layers + 2) * self._bytes_per_token_read + 4 * self.footprint.per_token)
        return _UNCOUNTED_BYTES + offloaded + activations + 12 * kept * self.footprint.per_logits_row

    @property
    def predicts_memory(self) -> bool:
        """An accelerator raises when it is full, so only a limit of the user's needs predicting there."""
        return self.device.type == "cpu" or self.planner.max_memory is not None

    def differentiable_logits(self, sequences: Sequence[list[int]], keep: Sequence[int]) -> list[Tensor]:
        """As `read`, in one pass that autograd records. The caller plans the batch."""
        jobs = [Reading(tokens, count, lambda logits: logits) for tokens, count in zip(sequences, keep)]
        everything = sum(map(len, sequences))
        Scheduler(self.backend, len(jobs), everything, everything, False).run(jobs, lambda _: None, gradients=True)
        return [job.result for job in jobs]

    def _run(
        self,
        make_job: Callable[[int], Job],
        count: int,
        key: str,
        deliver: Callable[[int, Any], Any],
        batch_size: int | None,
        prefill_chunk: int | None,
        residuals: bool = False,
    ) -> list[Any]:
        require_positive("prefill_chunk", prefill_chunk)
        self.pack_weights()
        shapes = [make_job(index) for index in range(count)]
        weights = [tokens_held(job, self.backend) for job in shapes]
        chunk = min(prefill_chunk or self.prefill_chunk, sum(weights))

        def work(indices: list[int], size: int, finish: Finish) -> float:
            jobs = {make_job(index): index for index in indices}
            scheduler = Scheduler(self.backend, size, chunk, self._kept_limit, residuals)
            return scheduler.run(list(jobs), lambda job: finish(jobs[job], deliver(jobs[job], job.result)))

        def shrink() -> bool:
            nonlocal chunk
            chunk, before = min(chunk, max(chunk // 2, _SMALLEST_CHUNK)), chunk
            return chunk < before

        return self.planner.run(
            work,
            weights,
            key,
            waves=_WAVES,
            batch_size=batch_size,
            estimate=(lambda index: self.memory_needed(shapes[index], chunk)) if self.predicts_memory else None,
            shrink=shrink,
        )

    def _warm_up(self) -> None:
        """Compiles the last kernel now, so that no call pays for it."""
        top_tokens(torch.zeros(1, 16, dtype=self.model.dtype, device=self.device), 1, normalise=False)

    def pack_weights(self) -> None:
        """Makes the faster copy of the weights, if there is room for it."""
        fusions = self.backend.fusions
        if fusions is None or self._packed:
            return
        if self.planner.allow_cache(sum(product.packed_bytes for product in fusions.products), self._unpack_weights):
            self._packed = True
            try:
                fusions.pack()
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                self._unpack_weights()

    def _unpack_weights(self) -> None:
        assert self.backend.fusions is not None
        self.backend.fusions.unpack()
        self._packed = False
