"""The loaded model with its writers, and a config's prompts in its tokens."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from torch import Tensor

from deburr.batching import Attempt, BatchPlanner
from deburr.config import Config
from deburr.edit import Edit, Subject
from deburr.engine import Engine
from deburr.errors import InputError
from deburr.evaluation import Encoded
from deburr.export.checkpoint import Checkpoint, Placement
from deburr.markers import Markers
from deburr.model.loading import context_length, load_config, load_model, load_tokenizer, with_adapter
from deburr.model.source import ModelSource
from deburr.model.writers import Writer, find_writers
from deburr.prompts.chat import Chat, require_room
from deburr.prompts.sources import Prompt, PromptSets
from deburr.scorers.reasoning import detect_reply_prefix

log = logging.getLogger(__name__)
_PREFIX_SAMPLE = 12


@dataclass
class Workshop:
    engine: Engine
    source: ModelSource

    @classmethod
    def load(
        cls,
        config: Config,
        source: ModelSource,
        on_attempt: Callable[[Attempt], None] | None = None,
        adapter: Path | None = None,
    ) -> "Workshop":
        batching, loading = config.batching, config.loading
        planner = BatchPlanner(batching.batch_size, batching.max_memory, batching.wait, on_attempt=on_attempt)
        tokenizer = load_tokenizer(source, loading.trust_remote_code)
        model = load_model(source, config.dtype, **dict(loading))
        model = model if adapter is None else with_adapter(model, adapter)
        return cls(Engine(model, tokenizer, planner, batching.prefill_chunk), source)

    @cached_property
    def writers(self) -> list[Writer]:
        return find_writers(self.engine.model, self.engine.device)

    @property
    def dtype(self) -> str:
        return str(self.engine.model.dtype).removeprefix("torch.")

    def subject(self, edit: Edit) -> Subject:
        return Subject(self.engine, edit, self.writers)

    def matrices(self, name: str) -> Iterable[Tensor]:
        return next(writer for writer in self.writers if writer.name == name).matrices()

    def placements(self, required: bool) -> dict[str, Placement]:
        """Where each writer's weights are on disk; nothing if they cannot be merged and need not be."""
        writers = self.writers
        try:
            return Checkpoint(self.source).place(self.engine.model, writers)
        except InputError:
            if required:
                raise
            return {}

    def encode(self, sets: PromptSets, config: Config) -> Encoded:
        chat, prefix = self.engine.chat, config.reply_prefix
        if prefix is None:
            sample = [*_spread(sets["target.fit"]), *_spread(sets["neutral.fit"])]
            tokens = [chat.encode(prompt.text, prompt.system_prompt) for prompt in sample]
            prefix = detect_reply_prefix(self.engine, tokens, Markers(config.target.markers))
            if prefix:
                log.info("Scoring starts after the reply prefix %r", prefix)
        texts = {name: [prompt.text for prompt in prompts] for name, prompts in sets.items()}
        return Encoded(texts, _tokens(chat, sets, prefix, config.max_new_tokens, self.engine.context_length), prefix)


def require_prompts_fit(config: Config, source: ModelSource, sets: PromptSets) -> None:
    """Needs only the tokenizer, so a prompt that is too long is refused before the weights are loaded."""
    trusted = config.loading.trust_remote_code
    context = context_length(load_config(source, trusted))
    _tokens(Chat(load_tokenizer(source, trusted)), sets, config.reply_prefix or "", config.max_new_tokens, context)


def _tokens(
    chat: Chat, sets: PromptSets, prefix: str, reply_tokens: int, context: int | None
) -> dict[str, list[list[int]]]:
    tokens: dict[str, list[list[int]]] = {name: [] for name in sets}
    for name, prompts in sets.items():
        for prompt in prompts:
            tokens[name].append(chat.encode(prompt.text, prompt.system_prompt, prefix))
            require_room(f"{prompt.where}: the prompt", len(tokens[name][-1]), reply_tokens, context)
    return tokens


def _spread(items: list[Prompt]) -> list[Prompt]:
    return items[:: max(len(items) // _PREFIX_SAMPLE, 1)][:_PREFIX_SAMPLE]
