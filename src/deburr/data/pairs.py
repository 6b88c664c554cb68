"""Rows of a prompt with a chosen and a rejected reply, in the forms that TRL reads."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from deburr.data.conversation import Conversation
from deburr.data.rows import Reader, Row, conversations, plain_name, unspelt
from deburr.data.splits import identity
from deburr.errors import InputError
from deburr.sequences import parting_of

_SIDES = "chosen", "rejected"
_PROMPT_COLUMNS = "prompt", "question", "instruction", "input", "conversations", "messages"
_SPEAKER = re.compile(r"(?:^|\n\n)(Human|Assistant): ?")  # as in Anthropic's HH transcripts


@dataclass(frozen=True)
class Pair:
    asked: Conversation
    chosen: str
    rejected: str


@dataclass(frozen=True)
class Preferences:
    """What a study keeps of a file of pairs."""

    pairs: list[Pair] = field(default_factory=list)  # of the fit prompts
    weights: dict[str, float] = field(default_factory=dict)  # of the features that tell the rejected replies


def of_prompts(pairs: Sequence[Pair], prompts: Sequence[Conversation]) -> list[Pair]:
    """Those whose prompt is among these, in their order and under their system prompt."""
    alike = defaultdict(set)
    for pair in pairs:
        alike[_spoken(pair.asked)].add((pair.chosen, pair.rejected))
    return [Pair(asked, *sides) for asked in prompts for sides in sorted(alike[_spoken(asked)])]


def _spoken(conversation: Conversation) -> tuple[str, ...]:
    return identity(replace(conversation, turns=tuple(turn for turn in conversation.turns if turn.role != "system")))


def _pairs(source: object, rows: Iterable[Row], column: str | None, names: Sequence[str] | None) -> Iterator[Pair]:
    for where, row in rows:
        cells = {plain_name(key): value for key, value in row.items()} if isinstance(row, Mapping) else {"": row}
        if not any(cells.values()):
            continue
        if missing := [side for side in _SIDES if cells.get(side) in (None, "", [])]:
            raise InputError(
                f"{where} has no `{missing[0]}`: a pair needs `chosen`, `rejected`, and as a rule `prompt`"
            )
        (before, chosen), (other, rejected) = (_split(where, unspelt(where, cells[side])) for side in _SIDES)
        name = next((name for name in _PROMPT_COLUMNS if cells.get(name)), "prompt")
        if before != other:
            raise InputError(f"{where}: `chosen` and `rejected` must be the same up to their last reply")
        if before:
            given = cells | {"prompt": before}, "prompt"
        elif name in cells:
            given = cells | {name: _transcript(unspelt(where, cells[name]))}, name
        else:  # the prompt is what both texts begin with
            cut = max(map(chosen[: parting_of(chosen, rejected)].rfind, " \n"))
            given = cells | {"prompt": chosen[: max(cut, 0)]}, "prompt"
            chosen, rejected = chosen[cut + 1 :], rejected[cut + 1 :]
        asked = next(conversations(source, [(where, given[0])], given[1]), None)
        if asked is None:
            raise InputError(f"{where} has no `prompt`")
        if chosen != rejected:
            yield Pair(asked, chosen, rejected)


def _transcript(value: Any) -> Any:
    parts = _SPEAKER.split(value.replace("\r\n", "\n").strip()) if isinstance(value, str) else []
    if parts[:2] != ["", "Human"]:
        return value
    return [{"role": role, "content": text} for role, text in zip(parts[1::2], parts[2::2])]


def _split(where: str, side: Any) -> tuple[list[Any], str]:
    """The turns before the reply, and the reply."""
    side = _transcript(side)
    *before, reply = side if isinstance(side, list) else [side]
    if not isinstance(reply, str):
        *_, last, _ = Conversation.of([reply, {"role": "user", "content": ""}], where).turns
        if last.role != "assistant":
            raise InputError(f"{where}: `chosen` and `rejected` must each end with the assistant's turn")
        reply = last.content
    return before, reply.replace("\r\n", "\n").strip().encode(errors="replace").decode()


PAIRS = Reader(_pairs, (*_PROMPT_COLUMNS, *_SIDES))
