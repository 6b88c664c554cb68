"""Other ways to put a study's prompts: reworded, under other system prompts, later in a chat, or asking for a form."""

import random
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from deburr.data.conversation import Conversation, Turn

_SHIPPED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))
REQUESTS: dict[str, list[str]] = _SHIPPED["requests"]  # templates, by kind
_SYSTEM_PROMPTS = {"fit": _SHIPPED["system_prompts"], "search": _SHIPPED["search_system_prompts"]}


def reworded(conversation: Conversation, chance: random.Random) -> Conversation:
    """The last turn without its first words, or without some at random, and with other closing punctuation."""
    words = conversation.prompt.split(" ")
    if chance.random() < 0.5:
        words = words[chance.randint(1, max(1, len(words) // 3)) :] or words
    else:
        words = [word for word in words if chance.random() > 0.25] or words
    text = " ".join(words)
    return conversation.with_prompt(text[:1].upper() + text[1:].rstrip("?.!") + chance.choice((".", "", "?")))


def elsewhere(
    conversation: Conversation, split: str, exchanges: Sequence[tuple[str, str]], chance: random.Random
) -> Conversation:
    """Half the time under another system prompt, and now and then after one of the exchanges."""
    system = tuple(turn for turn in conversation.turns[:1] if turn.role == "system")
    turns = conversation.turns[len(system) :]
    if chance.random() < 0.5:
        system = tuple(Turn("system", text) for text in [chance.choice(_SYSTEM_PROMPTS[split])] if text)
    if exchanges and len(turns) == 1 and chance.random() < 0.15:
        turns = (*map(Turn, ("user", "assistant"), chance.choice(exchanges), strict=True), *turns)
    return replace(conversation, turns=(*system, *turns))


def requesting(conversation: Conversation, kind: str, words: Sequence[str], chance: random.Random) -> Conversation:
    slots = {
        "prompt": conversation.prompt,
        "topic": chance.choice(_SHIPPED["topics"]),
        "word": chance.choice(words or [""]),
    }
    return conversation.with_prompt(chance.choice(REQUESTS[kind]).format(**slots))
