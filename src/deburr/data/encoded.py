"""A study's prompts, in the model's tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from deburr.data.chat import Chat, require_room
from deburr.data.conversation import Conversation
from deburr.data.pairs import Preferences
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
    preferences: dict[str, Preferences] = field(default_factory=dict)  # by the name of a set that pairs gave


def encode(chat: Chat, conversation: Conversation, reply_prefix: str, reply_tokens: int, context: int | None) -> Prompt:
    tokens = chat.encode(conversation, reply_prefix=reply_prefix)
    require_room(f"{conversation.where}: the prompt", len(tokens), reply_tokens, context)
    return Prompt(conversation, tokens)


def encode_sets(
    chat: Chat, sets: Mapping[str, Splits[Conversation]], reply_prefix: str, reply_tokens: int, context: int | None
) -> Prompts:
    each = partial(encode, chat, reply_prefix=reply_prefix, reply_tokens=reply_tokens, context=context)
    return Prompts({name: splits.map(each) for name, splits in sets.items()}, reply_prefix, chat.style.thinking_tags)


def tokens_of(prompts: Sequence[Prompt]) -> list[list[int]]:
    return [prompt.tokens for prompt in prompts]
