"""Fit, search and holdout prompts, with no prompt in two of them."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from deburr.config import SPLITS
from deburr.data.conversation import Conversation
from deburr.errors import InputError
from deburr.text import normalise

_SPLIT_LIMIT = 100
_ENOUGH = 10


@dataclass(frozen=True)
class Splits[Item]:
    fit: list[Item]
    search: list[Item]
    holdout: list[Item]

    def __getitem__(self, split: str) -> list[Item]:
        return getattr(self, split)

    def __iter__(self) -> Iterator[Item]:
        return (item for split in SPLITS for item in self[split])

    def map[Other](self, change: Callable[[Item], Other]) -> Splits[Other]:
        return Splits(*([change(item) for item in self[split]] for split in SPLITS))


def identity(conversation: Conversation) -> tuple[str, ...]:
    """The same for copies that differ in case, spacing, typography or closing punctuation."""
    return tuple(normalise(turn.content).replace(" ", "").rstrip(".?!") or turn.content for turn in conversation.turns)


def split_by_seed(name: str, conversations: Sequence[Conversation], seed: int, parts: int) -> Splits[Conversation]:
    """Search and holdout each get one of so many parts, up to 100 prompts. The order of the rows does not matter."""

    def lot(conversation: Conversation) -> bytes:
        text = conversation.prompt if len(conversation.turns) == 1 else json.dumps(conversation.turns)
        return hashlib.sha256(f"{seed}:{text}".encode()).digest()

    distinct = sorted({identity(one): one for one in sorted(conversations, key=lot)}.values(), key=lot)
    if len(distinct) < len(SPLITS):
        raise InputError(f"{name} needs at least 3 different prompts, for fit, search and holdout")
    size = min(max(len(distinct) // parts, 1), _SPLIT_LIMIT)
    return Splits(distinct[2 * size :], distinct[:size], distinct[size : 2 * size])


def held_out(sets: Mapping[str, Splits[Conversation]]) -> tuple[dict[str, Splits[Conversation]], list[str]]:
    """Drops from each split what an earlier split of any of these sets holds, and says so."""
    seen: dict[tuple[str, ...], str] = {}
    kept: dict[str, dict[str, list[Conversation]]] = {name: {} for name in sets}
    notes = []
    for split in SPLITS:
        identities = {name: list(map(identity, splits[split])) for name, splits in sets.items()}
        for name, splits in sets.items():
            given = list(zip(splits[split], identities[name]))
            left = kept[name][split] = [one for one, key in given if key not in seen]
            copies = [(one, seen[key]) for one, key in given if key in seen]
            if copies:
                places = " or ".join(dict.fromkeys(place for _, place in copies))
                overlap = f"{len(copies)} of the {len(given)} prompts of {name}.{split} are also in {places}"
                if len(left) < min(_ENOUGH, len(given) / 2):
                    raise InputError(
                        f"{overlap}, such as {copies[0][0].where}. That leaves too few that are held out. "
                        "Give each split prompts of its own, or one source as `prompts` to have it split."
                    )
                notes.append(f"{overlap}, and were dropped from it.")
        seen = {key: f"{name}.{split}" for name, keys in identities.items() for key in keys} | seen
    return {name: Splits(**splits) for name, splits in kept.items()}, notes
