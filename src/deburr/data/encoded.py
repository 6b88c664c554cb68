"""A study's prompts, in the model's tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deburr.data.chat import Chat, require_room
from deburr.data.conversation import Conversation
from deburr.data.splits import Splits


@dataclass(frozen=True)
class Prompt:
    conversation: Conversation
    tokens: list[int]


@dataclass(frozen=True)
class Prompts:
    sets: dict[str, Splits[Prompt]]  # by names such as "target", "neutral" and "keep.refusals"
    reply_prefix: str
    thinking_tags: tuple[str, str] | None = None


def encode_sets(
    chat: Chat, sets: Mapping[str, Splits[Conversation]], reply_prefix: str, reply_tokens: int, context: int | None
) -> Prompts:
    def encode(conversation: Conversation) -> Prompt:
        tokens = chat.encode(conversation, reply_prefix=reply_prefix)
        require_room(f"{conversation.where}: the prompt", len(tokens), reply_tokens, context)
        return Prompt(conversation, tokens)

    return Prompts({name: splits.map(encode) for name, splits in sets.items()}, reply_prefix, chat.style.thinking_tags)


def tokens_of(prompts: Sequence[Prompt]) -> list[list[int]]:
    return [prompt.tokens for prompt in prompts]
