"""The engine's public face: replies, log-probabilities and residuals, all through the planner."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from deburr.batching import BatchPlanner
from deburr.batching.planner import Finish, require_positive
from deburr.data.chat import Chat, require_room
from deburr.data.conversation import Asked, Conversation
from deburr.decoding import GREEDY, Decoding
from deburr.engine import gradients, noise
from deburr.engine.beams import BeamSearch
from deburr.engine.jobs import Drawing, Job, Reading, Streaming
from deburr.engine.logits import best_tokens
from deburr.engine.memo import BYTES_KEPT
from deburr.engine.runners.selection import choose_runner
from deburr.engine.runners.static import StaticRunner
from deburr.engine.scheduler import Limits, Scheduler, tokens_held
from deburr.engine.step import Stream
from deburr.errors import InputError
from deburr.model.loading import context_length, end_tokens, load_model, load_tokenizer
from deburr.model.source import ModelSource

Prompt = Asked | Sequence[int]

_CPU_CHUNK, _ACCELERATOR_CHUNK = 512, 4096
_SMALLEST_CHUNK = 8
_CPU_LANES = 256  # more at once are no faster, and take more memory
_WAVES = 4  # batches' worth of prompts that refill each other's places before the planner looks again
_CPU_LOGITS, _ACCELERATOR_LOGITS = 32_000_000, 512_000_000  # bytes in a pass
_UNCOUNTED_BYTES = 48_000_000  # compiled matrix kernels and allocator slack


@dataclass(frozen=True)
class Reply:
    tokens: list[int]  # without the end-of-sequence token
    text: str
    finish: str  # "end", "length", or "decided" if the caller's callback stopped it


class Engine:
    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        planner: BatchPlanner | None = None,
        prefill_chunk: int | None = None,
        static: bool | None = None,
    ) -> None:
        require_positive("prefill_chunk", prefill_chunk)
        self.model, self.tokenizer = model.eval().requires_grad_(False), tokenizer
        self.planner = planner or BatchPlanner()
        self.chat = Chat(tokenizer)
        self.end_tokens = end_tokens(model, tokenizer) | self.chat.turn_ends
        self.turn_end = min(self.chat.turn_ends, default=tokenizer.eos_token_id)
        self.context_length = context_length(model.config)
        self.runner, self.footprint = choose_runner(model, static)
        self.device = self.runner.call.device
        self.prefill_chunk = prefill_chunk or (_CPU_CHUNK if self.device.type == "cpu" else _ACCELERATOR_CHUNK)
        # Freeing one large block teaches glibc to keep activations' memory, not to fetch it again for every layer.
        torch.empty(30_000_000, dtype=torch.uint8)
        # Elsewhere a batch's shape changes the rounding, so the clock must not choose it.
        self.invariant = self.planner.follows_clock = self.device.type == "cpu" and not self.runner.traits.static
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
        self._stream_bytes = hidden * model.dtype.itemsize
        self._heads = getattr(config, "num_attention_heads", None) or 1
        self._offloaded_bytes = sum(parameter.nbytes for parameter in model.parameters() if parameter.is_meta)
        self.logit_bytes = _CPU_LOGITS if self.device.type == "cpu" else _ACCELERATOR_LOGITS
        self._kept_limit = max(self.logit_bytes // self.footprint.per_logits_row, 1)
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
        static: bool | None = None,
        **loading: Any,
    ) -> Engine:
        """Load a Hub id or a folder. `loading` takes the keys of the config's `[loading]` table."""
        source = ModelSource.find(str(name), revision)
        tokenizer = load_tokenizer(source, loading.get("trust_remote_code", False))
        return cls(
            load_model(source, str(dtype).removeprefix("torch."), **loading), tokenizer, planner, prefill_chunk, static
        )

    @property
    def path(self) -> str:
        """Which path serves this model: "tuned", "static", "hybrid" or "general"."""
        return self.runner.name

    def encode(self, prompts: Sequence[Prompt], reply_tokens: int = 0) -> list[list[int]]:
        if isinstance(prompts, str):
            raise InputError("prompts must be a list of prompts, not one string")
        vocabulary = self.model.get_input_embeddings().num_embeddings
        encoded = [self._tokens_of(item, f"prompt {number}") for number, item in enumerate(prompts, 1)]
        for number, tokens in enumerate(encoded, 1):
            if not tokens or min(tokens) < 0 or max(tokens) >= vocabulary:
                raise InputError(f"prompt {number} must be one or more token ids from 0 to {vocabulary - 1}")
            require_room(f"prompt {number}", len(tokens), reply_tokens, self.context_length)
        return encoded

    def _tokens_of(self, prompt: Any, where: str) -> list[int]:
        if isinstance(prompt, Mapping):
            raise InputError(f"{where} is a mapping: a conversation is a list of messages, and prompts a list of those")
        if isinstance(prompt, str | Conversation) or (len(prompt) and isinstance(prompt[0], Mapping)):
            return self.chat.encode(Conversation.of(prompt, where))
        return list(map(int, prompt))

    def room_after(self, used: int) -> int:
        """How many more tokens the context holds."""
        return (self.context_length or sys.maxsize) - used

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
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        seed: int = 0,
        samples: Sequence[int] | None = None,
        variants: Sequence[int] | None = None,
        decided: Callable[[int, list[int]], bool] | None = None,
        earlier: Sequence[Sequence[Sequence[int]]] | None = None,
        on_reply: Callable[[int, Reply], None] | None = None,
        key: str = "generate",
    ) -> list[Reply]:
        """Greedy, sampled or beam-search replies, in input order.

        A sampled reply follows from the seed, its prompt and `samples[index]`, which by default counts the prompt's
        earlier copies. `decided(index, tokens)` ends a reply early. `earlier[index]` holds replies that this one may
        resemble, which only saves time. `on_reply(index, reply)` hears of each reply as it finishes.
        `variants[index]` chooses among edits that are applied together.
        """
        require_positive("max_new_tokens", max_new_tokens)
        require_positive("beams", beams)
        decoding = Decoding.asked(temperature, top_p, top_k, seed)
        if beams > 1 and not decoding.greedy:
            raise InputError("beam search does not sample: leave out either beams, or temperature, top_p and top_k")
        encoded = self.encode(prompts, max_new_tokens)
        if samples is not None and len(samples) != len(encoded):
            raise InputError(f"samples has {len(samples)} numbers for {len(encoded)} prompts")
        numbers = list(map(noise.Copies(), encoded)) if samples is None and not decoding.greedy else samples

        def job(index: int) -> Job:
            prompt = encoded[index]
            if beams > 1:
                return BeamSearch(prompt, max_new_tokens, self.end_tokens, beams)
            ended = None if decided is None else partial(decided, index)
            stream = b"" if numbers is None else noise.stream(seed, prompt, numbers[index])
            drawing = Drawing(prompt, max_new_tokens, self.end_tokens, ended, earlier[index] if earlier else (), stream)
            drawing.variant = variants[index] if variants else 0
            return drawing

        def deliver(index: int, result: tuple[list[int], str]) -> Reply:
            reply = Reply(result[0], self.decode(result[0]), result[1])
            if on_reply is not None:
                on_reply(index, reply)
            return reply

        key = key if beams == 1 else "beams"
        return self._run(job, len(encoded), key, deliver, batch_size, prefill_chunk, decoding)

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

        `unchanged_layers` promises that so many first layers are as loaded, so their work is kept for the next call.
        """
        encoded = self.encode(sequences)
        depth = unchanged_layers and unchanged_layers * self._may_keep(sum(map(len, encoded)) * self._stream_bytes)
        streams = self._streams(encoded, depth, batch_size, prefill_chunk)

        def job(index: int) -> Job:
            if not 1 <= keep[index] <= len(encoded[index]):
                raise InputError(f"cannot keep {keep[index]} outputs of {len(encoded[index])} tokens")
            reading = Reading(encoded[index], keep[index], partial(reduce, index))
            reading.stream = streams[index] if streams else None
            return reading

        return self._run(job, len(encoded), key, _as_it_is, batch_size, prefill_chunk, GREEDY, residuals)

    def _streams(self, sequences: Sequence[list[int]], depth: int, *batching: Any) -> list[Stream] | None:
        """After the first `depth` layers, if this model's layers can be skipped."""
        memo = self.runner.call.memo
        if not (depth and memo.layers and self.runner.traits.packs):
            return None

        def read(missing: list[list[int]]) -> list[Stream]:
            return self._run(lambda row: Streaming(missing[row]), len(missing), "streams", _as_it_is, *batching)

        # Where rounding follows the batch, a result must not depend on which calls came before.
        among = 0 if self.invariant else hash(tuple(map(tuple, sequences)))
        return memo.streams(sequences, depth, among, read, self._may_keep)

    def _may_keep(self, size: int) -> bool:
        return size <= BYTES_KEPT and self.planner.allow_cache(4 * size, self.runner.call.memo.clear)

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
        row_bytes, held = self.footprint.per_logits_row, tokens_held(job, self.runner) * self.footprint.per_token
        read = max(chunk, min(self.runner.traits.piece or 0, len(job.prompt)))
        fixed = read * self._bytes_per_token_read + 2 * (min(chunk, self._kept_limit) + job.keep) * row_bytes
        lane = self.footprint.per_lane + (self._bytes_per_token_read + 3 * row_bytes if job.reply_room else 0)
        return _UNCOUNTED_BYTES + fixed + held, held + job.width * lane

    def gradient_bytes(self, lengths: Sequence[int], keep: Sequence[int], layers: int) -> int:
        """About what `differentiable_logits` needs when gradients flow through the last `layers` layers."""
        tracked = [length - gradients.untracked(self.runner, length, count) for length, count in zip(lengths, keep)]
        read = self._bytes_per_token_read
        activations = sum(tracked) * ((layers + 2) * read + 3 * self.footprint.per_token)
        cache = sum(lengths) * self.footprint.per_token
        # A few float32 copies of a layer's scores. Ours are computed again, but leave holes in the heap.
        scores = 24 * self._heads * sum(count * length for count, length in zip(tracked, lengths))
        scores *= 3 if self.runner.traits.packs else layers
        prefill = min(self.prefill_chunk, sum(lengths) - sum(tracked)) * read
        logits = 12 * sum(keep) * self.footprint.per_logits_row
        return _UNCOUNTED_BYTES + self._offloaded_bytes + activations + cache + max(scores, prefill) + logits

    @property
    def predicts_memory(self) -> bool:
        """An accelerator raises when it is full, so only a limit of the user's needs predicting there."""
        return self.device.type == "cpu" or self.planner.max_memory is not None

    def differentiable_logits(
        self,
        sequences: Sequence[list[int]],
        keep: Sequence[int],
        recompute: bool = False,
        unchanged_layers: int = 0,
    ) -> list[Tensor]:
        """As `read`, recorded by autograd. The caller plans the batch."""
        streams = self._streams(sequences, unchanged_layers, None, None)
        return gradients.recorded_logits(self.runner, sequences, keep, self.prefill_chunk, recompute, streams)

    def _run(
        self,
        make_job: Callable[[int], Job],
        count: int,
        key: str,
        deliver: Callable[[int, Any], Any],
        batch_size: int | None,
        prefill_chunk: int | None,
        decoding: Decoding = GREEDY,
        residuals: bool = False,
    ) -> list[Any]:
        require_positive("prefill_chunk", prefill_chunk)
        if isinstance(self.runner, StaticRunner):
            self.planner.allow_cache(0, self.runner.release)
        jobs = [make_job(index) for index in range(count)]
        weights = [tokens_held(job, self.runner) for job in jobs]
        chunk = min(prefill_chunk or self.prefill_chunk, sum(weights))

        def work(indices: list[int], size: int, finish: Finish) -> float:
            for index in indices:
                if jobs[index].lanes or jobs[index].done:  # cut short by an attempt that ran out of memory
                    jobs[index] = make_job(index)
            batch = {jobs[index]: index for index in indices}
            scheduler = Scheduler(self.runner, Limits(size, chunk, self._kept_limit), decoding, residuals)
            return scheduler.run(list(batch), lambda job: finish(batch[job], deliver(batch[job], job.take_result())))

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
            enough=max(_CPU_LANES // jobs[0].width, 1) if jobs and self.device.type == "cpu" else None,
            estimate=(lambda index: self.memory_needed(jobs[index], chunk)) if self.predicts_memory else None,
            describe=lambda index: f"prompt {index + 1}, of {len(jobs[index].prompt)} tokens",
            shrink=shrink,
        )

    def _warm_up(self) -> None:
        """Compiles the last kernel now, so that no call pays for it."""
        best_tokens(torch.zeros(1, 16, dtype=self.model.dtype, device=self.device))


def _as_it_is(_: int, result: Any) -> Any:
    return result
