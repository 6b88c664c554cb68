"""From the config's prompt sets to conversations in splits that share none."""

from collections.abc import Mapping
from dataclasses import dataclass

from deburr.config import PromptSet, PromptSource
from deburr.data.conversation import Conversation
from deburr.data.splits import Splits, held_out, split_by_seed

_PARTS, _KEEP_PARTS = 4, 3  # a [[keep]] table is small, and there to be measured


@dataclass(frozen=True)
class Sets:
    splits: dict[str, Splits[Conversation]]
    notes: list[str]  # of what was dropped


def sources_of(sets: Mapping[str, PromptSet]) -> dict[str, PromptSource]:
    """By their keys in the config, such as "target.fit"."""
    return {f"{name}.{key}": source for name, section in sets.items() for key, source in section.sources.items()}


def arrange(
    sets: Mapping[str, PromptSet], read: Mapping[str, list[Conversation]], system_prompt: str, seed: int
) -> Sets:
    """`read` holds each source's conversations."""
    arranged, notes = {}, list[str]()
    for name, section in sets.items():
        if len(section.sources) > 1:
            # Before the system prompts are added, since another of those does not make a prompt new.
            alone, dropped = held_out({name: Splits(*(read[f"{name}.{split}"] for split in section.sources))})
            splits, notes = alone[name], notes + dropped
        else:
            ((key, source),) = section.sources.items()
            rows, label = read[f"{name}.{key}"], f"{name}.{key}: {source.path or source.dataset}"
            splits = split_by_seed(label, rows, seed, _KEEP_PARTS if name.startswith("keep.") else _PARTS)
            if (copies := len(rows) - len(list(splits))) and key != "pairs":  # a prompt may have many
                notes.append(f"{copies} of the {len(rows)} prompts of {name} are copies of others, and were dropped.")
        systems = {split: section.source_of(split).system_prompt for split in vars(splits)}
        arranged[name] = Splits(
            *(
                [one.with_system(system_prompt if own is None else own) for one in splits[split]]
                for split, own in systems.items()
            )
        )
    together, dropped = held_out(arranged)
    return Sets(together, notes + dropped)
